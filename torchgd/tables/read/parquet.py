"""Parquet: one file, or a folder of them as Spark, pandas and polars write."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from torchgd.tables.messages import option
from torchgd.tables.read import files
from torchgd.tables.read.column import SAMPLE_ROWS
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.frames import arrow_schema, arrow_table
from torchgd.tables.read.schema import Reading, Schema
from torchgd.tables.read.table import Batches, Table

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

SUFFIXES = (".parquet", ".pq")
MAX_CELLS = 2_000_000_000
NO_KEY = "__HIVE_DEFAULT_PARTITION__"  # names the subfolder of the rows whose key is missing


def is_parquet(path: Path) -> bool:
    """By its name or its first bytes. For a folder, by its files' names or the first bytes of the first."""
    if path.is_dir():
        inside = _files_in(path)
        return any(file.suffix.lower() in SUFFIXES for file in inside) or any(map(is_parquet, inside[:1]))
    if not path.is_file():  # a pipe's first bytes cannot be read twice
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(5) == b"PAR1\x15"


def count_rows(path: Path) -> int:
    return _Dataset(path).rows


def open_parquet(path: Path, reading: Reading, whole: bool) -> Batches[Table]:
    if (path / "_delta_log").is_dir():  # whose files hold deleted rows too
        raise ValueError(f"{path} is a Delta Lake table, which torchgd does not read. Save it as plain Parquet")
    dataset = _Dataset(path)
    file_notes = FileNotes()
    if others := dataset.others:
        file_notes.add(str(path), f"skipped {len(others):,} file(s) that are not Parquet, as {others[0]}")
    size = dataset.rows * len(dataset.types)
    if whole and size > MAX_CELLS:
        limit = f"{path} has {size:,} cells, and the limit is {MAX_CELLS:,}. Training with "
        raise ValueError(limit + option("stream", True) + " has none")
    parts = Batches(partial(dataset.parts, whole), f"{path} has no rows of data")
    schema = arrow_schema(str(path), parts.first, reading, dataset.categorical)
    return Batches(partial(_tables, parts, schema, file_notes))


def _tables(parts: Batches[pa.Table], schema: Schema, file_notes: FileNotes) -> Iterator[Table]:
    first_row = 1
    for cells in parts:
        yield arrow_table(cells, schema, first_row, file_notes)
        first_row += len(cells)


def _files_in(folder: Path) -> list[Path]:
    """Spark's own files, such as _SUCCESS, are not data."""
    inside = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return [folder / file for file in inside if not any(name.startswith((".", "_")) for name in file.parts)]


class _Dataset:
    """The files as one table. They may differ in their columns, and a subfolder such as year=2024 gives its own one.

    Attributes:
        others: the files in the folder that are not Parquet.
        types: of all the columns.
        categorical: the columns that were stored as categories.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        inside = _files_in(path) if path.is_dir() else [path]
        self._keys = {file: _folder_keys(file.relative_to(path)) for file in inside if is_parquet(file)}
        self.others = [file.relative_to(path) for file in inside if file not in self._keys]
        self.rows = 0
        self.categorical: set[str] = set()
        schemas = []
        with self._blaming():
            for file in self._keys:
                with _opened(file) as opened:
                    schemas.append(opened.schema_arrow)
                    self.rows += opened.metadata.num_rows
                    self.categorical.update(_categorical_columns(opened))
            self.types = pa.unify_schemas(schemas, promote_options="permissive") if schemas[1:] else schemas[0]
        for name in dict.fromkeys(name for keys in self._keys.values() for name in keys):
            if name not in self.types.names:  # polars keeps it in the files too
                values = [keys[name] for keys in self._keys.values() if keys.get(name)]
                are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values)  # and not 01234
                self.types = self.types.append(pa.field(name, pa.int64() if are_numbers else pa.string()))

    def parts(self, whole: bool) -> Iterator[pa.Table]:
        with self._blaming():
            parts = (self._completed(cells, file) for file in self._keys for cells in _file_parts(file, whole))
            yield from filter(len, [pa.concat_tables(parts)] if whole else parts)

    def _completed(self, cells: pa.Table, file: Path) -> pa.Table:
        if cells.schema == self.types:
            return cells
        for name, value in self._keys[file].items():
            if name not in cells.column_names:
                key = pa.scalar(value or None, pa.string()).cast(self.types.field(name).type)
                cells = cells.append_column(name, pa.repeat(key, len(cells)))
        return pa.concat_tables([self.types.empty_table(), cells], promote_options="permissive").cast(self.types)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self._path} is damaged, or is not a Parquet file: {error}") from error


def _folder_keys(file: Path) -> dict[str, str]:
    """The columns that a file's subfolders give it. A missing value is ""."""
    pairs = (folder.split("=", 1) for folder in file.parent.parts if "=" in folder)
    return {unquote(name): "" if value == NO_KEY else unquote(value) for name, value in pairs}


def _categorical_columns(file: "ParquetFile") -> list[str]:
    """Arrow reads categories of numbers back as plain numbers, but the file keeps the schema that it was given."""
    stored = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ()
    return [field.name for field in schema if pa.types.is_dictionary(field.type)]


def _opened(path: Path, whole: bool = True) -> "ParquetFile":
    from pyarrow.parquet import ParquetFile

    # Unbuffered, Arrow would take in a whole row group, which may be all of the file. And in nanoseconds, Spark's
    # timestamps would wrap round after the year 2262.
    return ParquetFile(path, buffer_size=0 if whole else 2**16, pre_buffer=whole, coerce_int96_timestamp_unit="us")


def _file_parts(path: Path, whole: bool) -> Iterator[pa.Table]:
    with _opened(path, whole) as file:
        if whole:
            yield file.read()
            return
        # The file's own sizes are those of its encoded cells, so the size of a row is taken from the first few.
        for top in islice(file.iter_batches(SAMPLE_ROWS), 1):
            rows = max(1, len(top) * files.PART_BYTES // max(top.nbytes, 8 * len(top) * top.num_columns, 1))
            for batch in file.iter_batches(rows, use_threads=False):
                yield pa.Table.from_batches([batch])

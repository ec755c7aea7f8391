"""Parquet: one file, or a folder of them as Spark and pandas write."""

import base64
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from torchgd.tables.read import files
from torchgd.tables.read.column import SAMPLE_ROWS
from torchgd.tables.read.frames import table_from_arrow
from torchgd.tables.read.layout import Reading
from torchgd.tables.read.table import Table

SUFFIXES = (".parquet", ".pq")
MAX_CELLS = 2_000_000_000


def is_parquet(path: Path) -> bool:
    """By its name or its first bytes, or those of a folder's first file."""
    if path.is_dir():
        return any(map(is_parquet, islice(_members(path), 1)))
    if not path.is_file():  # a pipe's first bytes cannot be read twice
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(5) == b"PAR1\x15"


def read_parquet(path: Path, reading: Reading, whole: bool) -> Iterator[Table]:
    if (path / "_delta_log").is_dir():  # whose files hold deleted rows too
        raise ValueError(f"{path} is a Delta Lake table, which torchgd does not read. Save it as plain Parquet")
    first = 1
    try:
        rows, columns, parts = _open(path, whole)
        categorical = _categorical_columns(next(_members(path)) if path.is_dir() else path)
        if whole and (size := rows * columns) > MAX_CELLS:
            raise ValueError(f"{path} has {size:,} cells, and the limit is {MAX_CELLS:,}. train --stream has none")
        for cells in [pa.concat_tables(parts)] if whole else parts:
            table = table_from_arrow(str(path), cells, reading, first)
            table.not_numbers = [*table.not_numbers, *categorical]
            first += len(table)
            yield table
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _members(folder: Path) -> Iterator[Path]:
    """Spark's own files, such as _SUCCESS, are not data."""
    inside = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return (folder / file for file in inside if not any(name.startswith((".", "_")) for name in file.parts))


def _categorical_columns(path: Path) -> list[str]:
    """Arrow reads categories of numbers back as plain numbers, but the file keeps the schema that it was given."""
    import pyarrow.parquet

    stored = (pyarrow.parquet.read_metadata(path).metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ()
    return [field.name for field in schema if pa.types.is_dictionary(field.type)]


def _open(path: Path, whole: bool) -> tuple[int, int, Iterator[pa.Table]]:
    """The numbers of rows and columns, and the parts."""
    import pyarrow.parquet

    if not path.is_dir():
        metadata = pyarrow.parquet.read_metadata(path)
        return metadata.num_rows, metadata.num_columns, _file_parts(path, whole)
    import pyarrow.dataset

    # A folder such as year=2024 gives its files a column. The files may differ in their columns, too.
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    # Arrow would take zip=01234 for a number.
    if codes := {name for file in dataset.files for name in re.findall(r"([^/]+)=0\d+/", file)}:
        keys = [key.with_type(pa.string()) if key.name in codes else key for key in dataset.partitioning.schema]
        as_written = pyarrow.dataset.partitioning(pa.schema(keys), flavor="hive")
        dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning=as_written)
    members = list(dataset.get_fragments())
    schemas = [dataset.schema, *(member.physical_schema for member in members)]
    schema = pa.unify_schemas(schemas, promote_options="permissive")

    def parts() -> Iterator[pa.Table]:
        for member in members:
            for cells in _file_parts(Path(member.path), whole):
                for name, value in pyarrow.dataset.get_partition_keys(member.partition_expression).items():
                    if name not in cells.column_names:
                        cells = cells.append_column(name, pa.repeat(value, len(cells)))
                yield pa.concat_tables([schema.empty_table(), cells], promote_options="permissive").cast(schema)

    return dataset.count_rows(), len(schema), parts()


def _file_parts(path: Path, whole: bool) -> Iterator[pa.Table]:
    import pyarrow.parquet

    # Unbuffered, Arrow would take in a whole row group, which may be all of the file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=0 if whole else 2**16, pre_buffer=whole) as file:
        if whole:
            yield file.read()
        # The file's own sizes are those of its encoded cells, so the size of a row is taken from the first few.
        for top in () if whole else islice(file.iter_batches(SAMPLE_ROWS), 1):
            rows = max(1, len(top) * files.PART_BYTES // max(top.nbytes, 8 * len(top) * top.num_columns, 1))
            for batch in file.iter_batches(rows, use_threads=False):
                yield pa.Table.from_batches([batch])

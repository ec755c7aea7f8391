"""Opening any of a user's files as batches of cells."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchgd.tables.read import files
from torchgd.tables.read.delimited import open_delimited
from torchgd.tables.read.files import Part, joined_parts, text_parts
from torchgd.tables.read.libsvm import is_libsvm, open_libsvm, read_whole_libsvm
from torchgd.tables.read.parquet import is_parquet, open_parquet
from torchgd.tables.read.schema import DEFAULTS, FILE, LABEL, TEXT, Reading, Schema
from torchgd.tables.read.table import Batches, Table
from torchgd.tables.read.totals import without_totals

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WORKBOOK_STARTS = {b"PK\3\4": "an .xlsx or .ods workbook, or a ZIP archive", b"\xd0\xcf\x11\xe0": "an .xls workbook"}
OTHER_FORMATS = {
    ".arff": "ARFF",
    ".feather": "Feather",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".npy": "NumPy's format",
    ".npz": "NumPy's format",
    ".pkl": "a pickle",
    ".zip": "a ZIP archive",
}


def read_table(path: str | os.PathLike[str], reading: Reading | None = None) -> Table:
    """Read CSV, TSV or LIBSVM text (compressed too), Parquet, a workbook, or a folder with a folder for each class.

    Show the user the table's `notes`: they name every row that was skipped.

    Raises:
        ValueError: the file is malformed, ambiguous or has no rows. The message names the place and the way out.
    """
    (table,) = open_file(path, reading, whole=True)
    if padding := {name for name in table.unnamed() if table.is_empty(name)}:
        return replace(table, columns={name: cells for name, cells in table.columns.items() if name not in padding})
    return table


def open_file(path: str | os.PathLike[str], reading: Reading | None = None, whole: bool = False) -> Iterable[Table]:
    """Find how the file is written. Then give its rows a few megabytes at a time, as often as they are gone through.

    A workbook or a folder of texts comes `whole`, in one batch, and so does a pipe, which cannot be read twice.
    """
    path = Path(path)
    reading = reading or DEFAULTS
    suffix = (Path(path.stem) if path.suffix.lower() in files.OPENERS else path).suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if is_parquet(path):
        return open_parquet(path, reading, whole)
    if path.is_dir():
        return [_with_rows(_read_folder(path, reading))]
    if suffix in WORKBOOKS:
        from torchgd.tables.read.workbook import read_workbook  # calamine loads only for these

        return [_with_rows(read_workbook(path, reading))]
    if suffix in OTHER_FORMATS:
        raise _not_read(path, OTHER_FORMATS[suffix])
    return _open_text(path, reading, whole or not path.is_file())


def _open_text(path: Path, reading: Reading, whole: bool) -> Iterable[Table]:
    if path.is_file():
        with path.open("rb") as file:
            if kind := WORKBOOK_STARTS.get(file.read(4)):
                raise ValueError(f"{path} is not text but {kind}. Give its name the right ending, or save it as CSV")
    else:
        reading = replace(reading, float32=False)  # a wrong guess would take a second reading
    read = partial(text_parts, path, reading.encoding, whole)
    parts: Iterable[Part] = read() if whole else Batches(read)
    first = next(iter(parts))
    if whole:
        parts = chain([first], parts)
    if re.match(rb"(?i)(?:\s*%.*\n)*\s*@relation\s", first.text):
        raise _not_read(path, "ARFF")
    if reading.separator is None and is_libsvm(first.text):
        schema = Schema(str(path), "libsvm", reading)
        return [_with_rows(read_whole_libsvm(parts, schema))] if whole else open_libsvm(parts, schema)
    tables = open_delimited(str(path), list(joined_parts(parts)) if whole else parts, reading)
    return Batches(partial(without_totals, tables), f"{path} has no rows of data")


def _with_rows(table: Table) -> Table:
    if not len(table):
        raise ValueError(f"{table.source} has no rows of data")
    return table


def _not_read(path: Path, format_name: str) -> ValueError:
    return ValueError(f"{path} is {format_name}, which torchgd does not read. Save the table as CSV or Parquet")


def _read_folder(path: Path, reading: Reading) -> Table:
    """A row for each file. Its label is the folder just below `path`, and is empty for a file in `path` itself."""
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    shown = [file for file in found if not any(map(_is_hidden, file.parts))]
    texts = (next(joined_parts(text_parts(path / file, reading.encoding, whole=True))).text for file in shown)
    cells = {
        FILE: [file.as_posix() for file in shown],
        LABEL: [file.parts[0] if file.parent.name else "" for file in shown],
        TEXT: [text.decode() for text in texts],
    }
    columns = {name: pa.chunked_array([values], pa.large_string()) for name, values in cells.items()}
    table = Table(Schema(str(path), "folder", reading), columns, np.arange(len(shown)))
    if hidden := len(found) - len(shown):
        table.file_notes.add(str(path), f"{hidden:,} hidden or system file(s) skipped")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")

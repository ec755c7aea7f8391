"""Reading any of a user's files as a `Table`."""

import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchgd.tables.read import files
from torchgd.tables.read.delimited import read_delimited
from torchgd.tables.read.files import joined, text_parts
from torchgd.tables.read.layout import Reading
from torchgd.tables.read.libsvm import LABEL, is_libsvm, read_libsvm, read_whole_libsvm
from torchgd.tables.read.parquet import is_parquet, read_parquet
from torchgd.tables.read.table import Table
from torchgd.tables.read.totals import without_totals

TEXT, FILE = "text", "file"  # a folder's columns, beside its label
LIBSVM_PARTS = 4  # are joined into one: numbers need less memory than words, and fewer parts mean fewer thread switches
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
    (table,) = read_parts(path, reading, whole=True)
    return table


def read_parts(path: str | os.PathLike[str], reading: Reading | None = None, whole: bool = False) -> Iterator[Table]:
    """The rows of `read_table`, a few megabytes at a time. The parts share their `notes`, which grow as they are read.

    A workbook or a folder of texts comes `whole`, and so does a pipe, which cannot be read twice.
    """
    path, reading = Path(path), reading or Reading()
    suffix = (Path(path.stem) if path.suffix.lower() in files.OPENERS else path).suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if is_parquet(path):
        tables = read_parquet(path, reading, whole)
    elif path.is_dir():
        tables = iter([_read_folder(path, reading)])
    elif suffix in WORKBOOKS:
        from torchgd.tables.read.workbook import read_workbook  # calamine loads only for these

        tables = iter([read_workbook(path, reading)])
    elif suffix in OTHER_FORMATS:
        raise _not_read(path, OTHER_FORMATS[suffix])
    else:
        tables = _read_lines(path, reading, whole or not path.is_file())
    # A part without rows is passed over, so each is held back until it is known whether it is the last with any.
    held = None
    for table in filter(len, tables):
        if held is not None:
            held.top_marks()  # while the first rows are at hand
            held.is_last, table.part, table.findings = False, held.part + 1, held.findings
            yield held
        held = table
    if held is None:
        raise ValueError(f"{path} has no rows of data")
    held.is_last = True
    yield held


def _read_lines(path: Path, reading: Reading, whole: bool) -> Iterator[Table]:
    if path.is_file():  # a pipe's first bytes cannot be read twice
        with path.open("rb") as file:
            if kind := WORKBOOK_STARTS.get(file.read(4)):
                raise ValueError(f"{path} is not text but {kind}. Give its name the right ending, or save it as CSV")
    parts = text_parts(path, reading.encoding, whole)
    first = next(parts)
    if re.match(rb"(?i)(?:\s*%.*\n)*\s*@relation\s", first.text):
        raise _not_read(path, "ARFF")
    if reading.separator is None and is_libsvm(first.text):
        parts = chain([first], joined(parts, LIBSVM_PARTS))
        float32 = reading.float32 if path.is_file() else False  # a wrong guess takes a second reading
        return iter([read_whole_libsvm(str(path), parts, float32)]) if whole else read_libsvm(str(path), parts, float32)
    parts = joined(chain([first], parts), None if whole else 1)
    return without_totals(read_delimited(str(path), parts, reading, partial(text_parts, path, reading.encoding)))


def _not_read(path: Path, format_name: str) -> ValueError:
    return ValueError(f"{path} is {format_name}, which torchgd does not read. Save the table as CSV or Parquet")


def _read_folder(path: Path, reading: Reading) -> Table:
    """A row for each file. Its label is the folder just below `path`, and is empty for a file in `path` itself."""
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    shown = [file for file in found if not any(map(_is_hidden, file.parts))]
    cells = {
        FILE: [file.as_posix() for file in shown],
        LABEL: [file.parts[0] if file.parent.name else "" for file in shown],
        TEXT: [next(joined(text_parts(path / file, reading.encoding, whole=True))).text.decode() for file in shown],
    }
    columns = {name: pa.chunked_array([values], pa.large_string()) for name, values in cells.items()}
    table = Table(str(path), columns, np.array(cells[FILE]), FILE)
    if hidden := len(found) - len(shown):
        table.notes.append(f"{path}: {hidden:,} hidden or system file(s) skipped")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")

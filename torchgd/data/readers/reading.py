"""Reading any of a user's files as a `Table`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchgd.data.readers import files
from torchgd.data.readers.delimited import read_delimited
from torchgd.data.readers.files import Part, read_text, text_parts
from torchgd.data.readers.findings import Findings
from torchgd.data.readers.layout import (
    TITLE_ROWS,
    Reading,
    column_names,
    find_header,
    note_title,
    row_naming,
    tidy,
    usual_width,
)
from torchgd.data.readers.libsvm import LABEL, is_libsvm, read_libsvm
from torchgd.data.readers.spelling import find_name
from torchgd.data.readers.table import SAMPLE_ROWS, Table, listed

TEXT, FILE = "text", "file"  # a folder's columns, beside its label
MAX_CELLS = 2_000_000_000
LIBSVM_PARTS = 4  # are taken as one: they do not swell as words do, and fewer calls wait less for other threads
PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")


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

    A workbook or a folder comes `whole`, and so does a pipe, which cannot be read twice.
    """
    path, reading = Path(path), reading or Reading()
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        tables = iter([_read_folder(path, reading)])
    elif suffix in PARQUET:
        tables = _read_parquet(path, reading, whole)
    elif suffix in WORKBOOKS:
        tables = iter([_read_workbook(path, reading)])
    else:
        tables = _read_lines(path, reading, whole or not path.is_file())
    # A part without rows is passed over, so each is held back until it is known whether it is the last with any.
    held = None
    for table in tables:
        if len(table):
            if held is not None:
                held.top_mark()
                yield held
            held = table
    if held is None:
        raise ValueError(f"{path} has no rows of data")
    held.is_last = True
    yield held


def _read_lines(path: Path, reading: Reading, whole: bool) -> Iterator[Table]:
    parts = iter([Part(read_text(path, reading.encoding))]) if whole else text_parts(path, reading.encoding)
    first = next(parts)
    if reading.separator is None and is_libsvm(first.text):
        return read_libsvm(str(path), chain([first], files.joined(parts, LIBSVM_PARTS)))
    return read_delimited(str(path), chain([first], parts), reading, partial(text_parts, path, reading.encoding))


def _read_parquet(path: Path, reading: Reading, whole: bool) -> Iterator[Table]:
    import pyarrow.parquet

    try:
        # Unbuffered, Arrow would take in a whole row group, which may be all of the file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=0 if whole else 2**16, pre_buffer=whole) as file:
            rows, findings, before = file.metadata.num_rows, Findings(), 0
            if whole and (size := rows * file.metadata.num_columns) > MAX_CELLS:
                raise ValueError(f"{path} has {size:,} cells, and the limit is {MAX_CELLS:,}. train --stream has none")
            for part, cells in enumerate([file.read()] if whole else _parquet_parts(file)):
                table = table_from_arrow(str(path), cells, reading.decimal)
                findings.notes += [] if part else table.notes
                table.places += before
                before += len(table)
                yield replace(table, findings=findings, part=part, is_last=before == rows)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _parquet_parts(file: Any) -> Iterator[pa.Table]:
    """The file's own sizes are those of its encoded cells, so the size of a row is taken from the first few."""
    for top in islice(file.iter_batches(SAMPLE_ROWS), 1):
        rows = max(1, len(top) * files.PART_BYTES // max(top.nbytes, 8 * len(top) * top.num_columns, 1))
        for batch in file.iter_batches(rows, use_threads=False):
            yield pa.Table.from_batches([batch])


def table_from_arrow(source: str, cells: pa.Table, decimal: str | None = None) -> Table:
    """Numbers stay numbers, and all else becomes text."""
    table = Table(source, {}, np.arange(1, len(cells) + 1), "row", decimal=decimal)
    for name, column in zip(column_names(cells.column_names, cells.num_columns), cells.columns, strict=True):
        try:
            number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            table.columns[name] = column if number else column.cast(pa.large_string())
        except pa.ArrowException:
            table.notes.append(f"{source}: column {name!r} holds {column.type}, not numbers or text, and is left out")
    return table


def _read_workbook(path: Path, reading: Reading) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            chosen = [find_name(reading.sheet, names)] if reading.sheet else names
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in chosen if name]
    except CalamineError as error:
        raise ValueError(f"{path} is damaged, or is not a workbook: {error}") from error
    if not (sheets := [sheet for sheet in sheets if sheet.start]):
        raise ValueError(f"{path} has no rows in {reading.sheet or 'any sheet'}. Its sheets are {listed(names)}")
    naming = (sheet for sheet in sheets if row_naming(_rows(sheet, TITLE_ROWS), reading.names) is not None)
    sheet = next(naming, sheets[0])
    rows, top = _rows(sheet), (sheet.start or (0, 0))[0]
    if not usual_width(rows[:SAMPLE_ROWS])[0]:
        raise ValueError(f"{path} has no rows of data")
    header, first = find_header(rows[:SAMPLE_ROWS], reading)
    columns = {
        name: pa.chunked_array([[row[index] or None for row in rows[first:]]], pa.string())
        for index, name in enumerate(column_names(header, len(rows[0])))
    }
    places = top + 1 + np.arange(first, len(rows))
    table = Table(str(path), columns, places, "row", header=bool(header), decimal=reading.decimal)
    if len(names) > 1 and not reading.sheet:
        table.notes.append(f"{path}: read the sheet {sheet.name!r}. --sheet chooses among {listed(names)}")
    note_title(table, rows[: first - bool(header)])
    return tidy(table, header)


def _rows(sheet: Any, count: int | None = None) -> list[list[str]]:
    return [[_cell_text(value) for value in row] for row in sheet.to_python(nrows=count)]


def _cell_text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    # A fourth decimal keeps a true 1.234 from being read as thousands among numbers typed with decimal commas.
    text = repr(value).removesuffix(".0")
    return text + "0" if text[-4:-3] == "." and "e" not in text else text


def _read_folder(path: Path, reading: Reading) -> Table:
    """A row for each file. Its label is the folder just below `path`, and is empty for a file in `path` itself."""
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    shown = [file for file in found if not any(map(_is_hidden, file.parts))]
    cells = {
        FILE: [file.as_posix() for file in shown],
        LABEL: [file.parts[0] if file.parent.name else "" for file in shown],
        TEXT: [read_text(path / file, reading.encoding).decode() for file in shown],
    }
    columns = {name: pa.chunked_array([values], pa.large_string()) for name, values in cells.items()}
    table = Table(str(path), columns, np.array(cells[FILE]), FILE)
    if hidden := len(found) - len(shown):
        table.notes.append(f"{path}: {hidden:,} hidden or system file(s) skipped")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")

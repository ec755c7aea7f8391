"""Reading any of a user's files as a `Table`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchgd.data.delimited import read_delimited
from torchgd.data.files import read_text
from torchgd.data.layout import (
    TITLE_ROWS,
    Reading,
    column_names,
    find_header,
    note_title,
    row_naming,
    tidy,
    usual_width,
)
from torchgd.data.libsvm import LABEL, is_libsvm, read_libsvm
from torchgd.data.spelling import find_name
from torchgd.data.table import SAMPLE_ROWS, Table, listed

TEXT, FILE = "text", "file"  # a folder's columns, beside its label
MAX_CELLS = 2_000_000_000


def read_table(path: str | os.PathLike[str], reading: Reading | None = None) -> Table:
    """Read CSV, TSV or LIBSVM text (compressed too), Parquet, a workbook, or a folder with a folder for each class.

    Show the user the table's `notes`: they name every row that was skipped.

    Raises:
        ValueError: the file is malformed, ambiguous or has no rows. The message names the place and the way out.
    """
    path, reading = Path(path), reading or Reading()
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        table = _read_folder(path, reading)
    elif suffix in (".parquet", ".pq"):
        table = _read_parquet(path, reading)
    elif suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        table = _read_workbook(path, reading)
    else:
        text = read_text(path, reading.encoding)
        libsvm = reading.separator is None and is_libsvm(text)
        table = read_libsvm(str(path), text) if libsvm else read_delimited(str(path), text, reading)
    if not len(table):
        raise ValueError(f"{path} has no rows of data")
    return table


def _read_parquet(path: Path, reading: Reading) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if (size := file.metadata.num_rows * file.metadata.num_columns) > MAX_CELLS:
                raise ValueError(f"{path} has {size:,} cells, and the limit is {MAX_CELLS:,}")
            cells = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from error
    return table_from_arrow(str(path), cells, reading.decimal)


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
    files = [file for file in found if not any(map(_is_hidden, file.parts))]
    cells = {
        FILE: [file.as_posix() for file in files],
        LABEL: [file.parts[0] if file.parent.name else "" for file in files],
        TEXT: [read_text(path / file, reading.encoding).decode() for file in files],
    }
    columns = {name: pa.chunked_array([values], pa.large_string()) for name, values in cells.items()}
    table = Table(str(path), columns, np.array(cells[FILE]), FILE)
    if hidden := len(found) - len(files):
        table.notes.append(f"{path}: {hidden:,} hidden or system file(s) skipped")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")

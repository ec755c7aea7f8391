"""A sheet of a workbook. Its layout is found as a CSV file's is, and its cells keep their types."""

import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from torchgd.tables.read.column import SAMPLE_ROWS, is_text
from torchgd.tables.read.frames import column_of, mixed_column
from torchgd.tables.read.layout import TITLE_ROWS, Reading, column_names, find_layout, row_naming, usual_width
from torchgd.tables.read.spelling import find_name
from torchgd.tables.read.table import Table, listed
from torchgd.tables.read.tidying import tidy
from torchgd.tables.read.totals import without_totals


def read_workbook(path: Path, reading: Reading) -> Table:
    has_merges = path.suffix.lower() != ".ods"  # that calamine can list
    sheet, sheets = _choose_sheet(path, reading, has_merges)
    (top, left), rows = sheet.start or (0, 0), _cells(sheet)
    if not usual_width(first_rows := _shown(rows[:SAMPLE_ROWS]))[0]:
        raise ValueError(f"{path} has no rows of data")
    layout = find_layout(first_rows, reading)
    top, names, rows = top + layout.start, column_names(layout.header, len(rows[0])), rows[layout.start :]
    # Only the first of merged cells holds their value, which is meant for each row that they span.
    for (start, column), (end, _) in sheet.merged_cell_ranges if has_merges else ():
        if start >= top and 0 <= column - left < len(names):
            for row in rows[start - top : end - top + 1]:
                row[column - left] = rows[start - top][column - left]

    # The rows that are not data are found in the cells as text. Only the others decide a column's type.
    shown = _shown(rows)
    texts = {name: pa.chunked_array([[row[at] for row in shown]], pa.string()) for at, name in enumerate(names)}
    table = Table(str(path), texts, top + 1 + np.arange(len(rows)), "row", reading, bool(layout.header))
    if len(sheets) > 1 and not reading.sheet:
        table.notes.append(f"{path}: read the sheet {sheet.name!r}. --sheet chooses among {listed(sheets)}")
    _note_errors(table, sheet.to_python(preserve_errors=True)[layout.start :])
    (table,) = without_totals(iter([tidy(table, layout, is_record=lambda empty: np.ones(len(empty), bool))]))

    rows, percent = [rows[place - top - 1] for place in table.places], _percent_columns(path, sheet.name, top)
    typed = {
        name: _typed([row[at] for row in rows], left + at in percent)
        for at, name in enumerate(names)
        if name in table.columns
    }
    return replace(table, columns=typed, not_numbers=[name for name, column in typed.items() if is_text(column)])


def _choose_sheet(path: Path, reading: Reading, has_merges: bool) -> tuple[CalamineSheet, list[str]]:
    """The sheet that was asked for, or else the first visible one with the columns; and the names of all."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            chosen = [find_name(reading.sheet, names)] if reading.sheet else visible
            sheets = [book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in chosen if name]
    except CalamineError as error:
        raise ValueError(f"{path} is damaged, or is not a workbook: {error}") from error
    if not (sheets := [sheet for sheet in sheets if sheet.start]):
        raise ValueError(
            f"{path} has no rows in {reading.sheet or 'any visible sheet'}. Its sheets are {listed(names)}"
        )
    naming = (sheet for sheet in sheets if row_naming(_shown(_cells(sheet, TITLE_ROWS)), reading.names) is not None)
    return next(naming, sheets[0]), names


def _cells(sheet: CalamineSheet, rows: int | None = None) -> list[list[object]]:
    """A workbook stores whole numbers as floats too."""
    return [
        [int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell for cell in row]
        for row in sheet.to_python(nrows=rows, empty_as_none=True)
    ]


def _note_errors(table: Table, rows: Sequence[Sequence[object]]) -> None:
    """Name the cells whose formula failed, which `_cells` gives as empty."""
    for name, cells in zip(table.columns, zip(*rows, strict=True), strict=False):
        if errors := {row: cell.value for row, cell in enumerate(cells) if isinstance(cell, CellError)}:
            table.note(np.array([*errors]), f"the error {errors[min(errors)]} is taken as missing", name)


def _shown(rows: Sequence[Sequence[object]]) -> list[list[str]]:
    return [["" if cell is None else str(cell) for cell in row] for row in rows]


def _typed(cells: list[object], percent: bool) -> pa.ChunkedArray:
    if percent:
        shown = [f"{100 * cell:.15g}%" if isinstance(cell, int | float) else cell and str(cell) for cell in cells]
        return mixed_column(cells, shown)  # type: ignore[arg-type]
    column = column_of(cells)
    return column.cast(pa.string()) if pa.types.is_null(column.type) else column


def _percent_columns(path: Path, sheet: str, skipped: int) -> set[int]:
    """The columns of an xlsx sheet whose first numbers are shown as percentages. Calamine gives no formats."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
    if not re.search(rb'numFmtId="(9|10)"|formatCode="[^"]*%', styles):  # to spare loading openpyxl
        return set()
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about features that it does not keep
        rows = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet].iter_rows(
            skipped + 1, skipped + SAMPLE_ROWS
        )
        numbers = (cell for row in rows for cell in row if isinstance(cell.value, int | float))
        # A sign in quotation marks is only shown, and does not multiply by 100.
        return {cell.column - 1 for cell in numbers if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)}

"""A sheet of a workbook. Its heading is found as a CSV file's is, and its cells keep their types."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from torchgd.tables.messages import option
from torchgd.tables.read import xlsx
from torchgd.tables.read.column import SAMPLE_ROWS
from torchgd.tables.read.frames import column_of, mixed_column
from torchgd.tables.read.heading import TITLE_ROWS, column_names, find_heading, index_columns, is_filled, row_naming
from torchgd.tables.read.schema import Reading, Schema
from torchgd.tables.read.spelling import NameIndex
from torchgd.tables.read.table import Table, listed
from torchgd.tables.read.tidying import tidy
from torchgd.tables.read.totals import without_totals

# A sheet's empty cells take memory too, so it may have only so many, and so many more for each that is filled.
EMPTY_CELLS, EMPTY_PER_FILLED = 2_000_000, 50


def read_workbook(path: Path, reading: Reading) -> Table:
    has_merges = path.suffix.lower() != ".ods"  # that calamine can list
    sheet, sheets = _choose_sheet(path, reading, has_merges)
    top, left = sheet.start or (0, 0)
    rows = _cells(sheet)
    first_rows = _shown(rows[:SAMPLE_ROWS])
    if not any(map(is_filled, first_rows)):
        raise ValueError(f"{path} has no rows of data")
    heading = find_heading(first_rows, reading).with_units(first_rows)
    names = column_names(heading.header, len(rows[0]))
    top += heading.start
    rows = rows[heading.start :]
    # Only the first of merged cells holds their value, which is meant for each row that they span.
    for (start, column), (end, _) in sheet.merged_cell_ranges if has_merges else ():
        if start >= top and 0 <= column - left < len(names):
            for row in rows[start - top : end - top + 1]:
                row[column - left] = rows[start - top][column - left]

    # The rows that are not data are found in the cells as text. Only the others decide a column's type.
    shown = _shown(rows)
    texts = {name: pa.chunked_array([[row[at] for row in shown]], pa.string()) for at, name in enumerate(names)}
    index = index_columns(heading.header, names)
    schema = Schema(str(path), "workbook", reading, has_header=bool(heading.header), index=index)
    table = Table(schema, texts, top + 1 + np.arange(len(rows)))
    if len(sheets) > 1 and not reading.sheet:
        choice = option("sheet") + f" chooses among {listed(sheets)}"
        table.file_notes.add(str(path), f"read the sheet {sheet.name!r}. " + choice)
    heading.note(table.file_notes, str(path), names, f"row {top}")
    _note_errors(table, sheet.to_python(preserve_errors=True)[heading.start :])
    table = tidy(table, heading, is_record=lambda empty: np.ones(len(empty), bool))
    table = next(without_totals([table]), table)

    rows = [rows[place - top - 1] for place in table.places]
    percent = xlsx.percent_columns(path, sheet.name, range(top, top + SAMPLE_ROWS)) if xlsx.is_xlsx(path) else ()
    typed = {name: _typed([row[at] for row in rows], left + at in percent) for at, name in enumerate(names)}
    return replace(table, columns=typed)


def _choose_sheet(path: Path, reading: Reading, has_merges: bool) -> tuple[CalamineSheet, list[str]]:
    """The sheet that was asked for, or else the first visible one with the columns; and the names of all."""
    first_filled = None
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [own for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]  # and no charts
            names = [own.name for own in sheets]
            visible = [own.name for own in sheets if own.visible == SheetVisibleEnum.Visible]
            for name in filter(None, [NameIndex(names).find(reading.sheet)] if reading.sheet else visible):
                if xlsx.is_xlsx(path):
                    _refuse_stray_cells(path, name, *xlsx.extent(path, name))
                sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
                if not sheet.start:
                    continue
                if not xlsx.is_xlsx(path):  # a filled cell takes a byte at least
                    _refuse_stray_cells(path, name, sheet.height, sheet.width, path.stat().st_size)
                if not reading.names or row_naming(_shown(_cells(sheet, TITLE_ROWS)), reading.names) is not None:
                    return sheet, names
                first_filled = first_filled or sheet
    except CalamineError as error:
        raise ValueError(f"{path} is damaged, or is not a workbook: {error}") from error
    if first_filled is None:
        wanted = reading.sheet or "any visible sheet"
        raise ValueError(f"{path} has no rows in {wanted}. Its sheets are {listed(names)}")
    return first_filled, names


def _refuse_stray_cells(path: Path, sheet: str, rows: int, columns: int, filled: int) -> None:
    if rows * columns - filled > EMPTY_CELLS + EMPTY_PER_FILLED * filled:
        raise ValueError(
            f"{path}: the sheet {sheet!r} reaches row {rows:,} and column {columns:,}, but is nearly all empty. Delete "
            "the stray cells far below or beside the table, or save the table as CSV"
        )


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


def _typed(cells: list[object], is_percent: bool) -> pa.ChunkedArray:
    if is_percent:
        return mixed_column(cells, [None if cell is None else _as_percentage(cell) for cell in cells])
    column = column_of(cells)
    return column.cast(pa.string()) if pa.types.is_null(column.type) else column


def _as_percentage(cell: object) -> str:
    return f"{100 * cell:.15g}%" if isinstance(cell, int | float) else str(cell)

"""Taking out the rows and columns of a sheet or CSV file that are not data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.read.column import Mask, Rows, blank_cells
from torchgd.tables.read.layout import FEW_ROWS, Layout, index_columns, is_word, numeric_columns
from torchgd.tables.read.numbers import is_number
from torchgd.tables.read.spelling import name_key
from torchgd.tables.read.table import Table


def tidy(table: Table, layout: Layout, is_record: Callable[[Rows], Mask]) -> Table:
    """The table without empty rows, a row of units, repeats of its header, and unnamed empty columns.

    Args:
        is_record: says which of some empty rows are more than a blank line. They stay, if every record is to.
    """
    header = layout.header
    if not table.part:
        _note_top(table, layout)
    empty = np.setdiff1d(table.empty_rows(), table.broken)
    records = empty[is_record(empty)] if table.reading.every_record and len(empty) else empty[:0]
    blank, filled = np.setdiff1d(empty, records), np.delete(np.arange(len(table)), empty)
    table.note(blank[blank < filled.max(initial=0)] if table.is_last else blank, "an empty row, skipped")
    table.note(records, "an empty row, whose cells all count as missing")
    repeats = _repeated_headers(table, header)
    table.note(repeats, "the header again, skipped")
    top = np.setdiff1d(filled[: FEW_ROWS + 1], repeats)
    units = top[:1] if header and not table.part and _begins_with_units(table, top, len(repeats) > 0) else top[:0]
    table.note(units, "a row of units and not of numbers, skipped")

    named = {name for name, cell in zip(table.columns, header, strict=False) if cell.strip()}
    columns = table.columns
    if header and table.is_whole:
        columns = {name: cells for name, cells in columns.items() if name in named or not blank_cells(cells).all()}
    table = replace(table, columns=columns, index=index_columns(header, table.columns))
    return table.without(np.concatenate([blank, repeats, units]))


def _note_top(table: Table, layout: Layout) -> None:
    if titles := [title for row in layout.above if (title := " ".join(row).strip())]:
        table.notes.append(
            f"{table.source}: skipped {len(titles)} row(s) above the table, beginning {titles[0][:30]!r}"
        )
    for name, cell in zip(table.columns, layout.header, strict=False):
        if cell.strip() and name != " ".join(cell.split()):
            table.notes.append(f"{table.source}: the header repeats {cell.strip()!r}, so that column is named {name!r}")


def _repeated_headers(table: Table, header: Sequence[str]) -> Rows:
    """Where another export was appended. If its columns are not the same ones in the same order, that is an error."""

    def places_in_header(cells: pa.ChunkedArray) -> Rows:
        return pc.index_in(pc.ascii_lower(pc.utf8_trim(cells, ' "\ufeff')), names).fill_null(-1).to_numpy()

    names = pc.ascii_lower(pa.array([cell.strip() for cell in header if is_word(cell)], pa.string())).unique()
    columns = list(table.columns.values())
    if len(names) < 2 or not (named := (places_in_header(columns[0]) >= 0) | (places_in_header(columns[1]) >= 0)).any():
        return np.empty(0, np.intp)
    # A header has many different names, where a row of data may hold the same word as its column's name.
    found = [places_in_header(column.filter(named)) for column in columns]
    distinct = np.count_nonzero(np.diff(np.sort(found, axis=0), axis=0, prepend=-1), axis=0)
    rows = np.flatnonzero(named)[2 * distinct > len(names)]
    for row in rows:
        if any(name_key(a.strip('"\ufeff')) != name_key(b) for a, b in zip(table.row(row), header, strict=False)):
            raise ValueError(
                f"{table.where(row)}: a second header, whose columns differ from the first's or are in another order. "
                "Give both parts of the file the same columns"
            )
    return rows


def _begins_with_units(table: Table, rows: Rows, is_joined: bool) -> bool:
    """Whether the first of these rows has words where the others have numbers.

    A unit, unlike a word such as "unknown", stands in its column only once, unless several exports were joined.
    """
    if len(rows) < 4:
        return False
    first, *below = map(table.row, rows[:-1])  # the last may be of totals
    cells = dict(zip(table.columns, first, strict=True))
    over_numbers = {name: cells.pop(name) for name in compress(table.columns, numeric_columns(below))}
    # A dash stands for a missing number as well.
    units = {name: cell for name, cell in over_numbers.items() if is_word(cell.strip("-–—"))}
    if any(map(is_number, over_numbers.values())) or len(units) < (2 if any(cells.values()) else 1):
        return False
    return is_joined or all(table.column(name).count(unit) == 1 for name, unit in units.items())

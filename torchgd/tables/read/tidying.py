"""Taking out the rows of a sheet or CSV file that are empty, or that repeat its heading."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.read.cells import Mask, blank_cells, is_word
from torchgd.tables.read.column import Rows
from torchgd.tables.read.heading import Heading, Row
from torchgd.tables.read.spelling import name_key
from torchgd.tables.read.table import Table


def tidy(table: Table, heading: Heading, is_record: Callable[[Rows], Mask]) -> Table:
    """The table of text without those rows.

    Args:
        is_record: says which of some empty rows are more than a blank line. They stay, if every record is to.
    """
    empty = np.setdiff1d(_empty_rows(table), table.broken)
    if table.schema.reading.every_record and len(empty):
        stays = is_record(empty)
        table.note(empty[stays], "an empty row, whose cells all count as missing")
        empty = empty[~stays]
    table.note(empty, "an empty row, skipped")
    headers = _repeated_headers(table, heading.header)
    table.note(headers, "the header again, skipped")
    units = np.array([row for row in headers + 1 if row < len(table) and table.row(row) == heading.units], np.intp)
    return table.without(np.concatenate([empty, headers, units]))


def _empty_rows(table: Table) -> Rows:
    first, *others = table.columns.values()
    empty = blank_cells(first)
    for cells in others:
        if not empty.any():
            break
        empty[empty] = blank_cells(cells.filter(empty))
    return np.flatnonzero(empty)


def _repeated_headers(table: Table, header: Row) -> Rows:
    """Where another export was appended. If its columns are not the same ones in the same order, that is an error."""

    def places_in_header(cells: pa.ChunkedArray, names: pa.Array) -> Rows:
        return pc.index_in(pc.ascii_lower(pc.utf8_trim(cells, ' "\ufeff')), names).fill_null(-1).to_numpy()

    def distinct_lower(cells: Iterable[str]) -> pa.Array:
        return pc.ascii_lower(pa.array([cell.strip() for cell in cells], pa.string())).unique()

    columns = list(table.columns.values())
    if len(columns) < 2:
        return np.empty(0, np.intp)
    names = distinct_lower(filter(str.strip, header))
    candidates = (places_in_header(columns[0], names) >= 0) | (places_in_header(columns[1], names) >= 0)
    if not candidates.any():
        return np.empty(0, np.intp)
    names = distinct_lower(filter(is_word, header))
    rows = np.flatnonzero(candidates)
    if len(names) < 2:  # as "region,2019,2020"
        return np.array([row for row in rows.tolist() if _is_header(table.row(row), header)], np.intp)
    # A header has many different names, where a row of data may hold the same word as its column's name.
    found = [places_in_header(column.filter(candidates), names) for column in columns]
    distinct = np.count_nonzero(np.diff(np.sort(found, axis=0), axis=0, prepend=-1), axis=0)
    rows = rows[2 * distinct > len(names)]
    for row in rows.tolist():
        if not _is_header(table.row(row), header):
            raise ValueError(
                f"{table.where(row)}: a second header, whose columns differ from the first's or are in another order. "
                "Give both parts of the file the same columns"
            )
    return rows


def _is_header(row: Row, header: Row) -> bool:
    return all(name_key(cell.strip('"\ufeff')) == name_key(name) for cell, name in zip(row, header, strict=False))

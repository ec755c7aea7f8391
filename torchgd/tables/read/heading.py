"""Finding what stands above the data in a sheet or CSV file: titles, the header, and a row of units."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from torchgd.tables.read.cells import is_word
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.numbers import is_number
from torchgd.tables.read.schema import Reading
from torchgd.tables.read.spelling import MISSING, name_key

TITLE_ROWS = 30  # the most that may stand above the header
MAX_COLUMNS = 100_000
INDEX_NAME = re.compile(r"|Unnamed: [\d.]+|level_\d|__index_level_\d+__|\.\.\.1")  # as pandas and R name row labels

Row = Sequence[str]
Grid = Sequence[Row]


class Heading(NamedTuple):
    """The rows above the data. The header and the units are empty if the file has none.

    Attributes:
        start: the index of the row where the data begin.
    """

    titles: Grid
    header: Row
    start: int
    units: Row = ()

    def with_units(self, rows: Grid) -> "Heading":
        """Take in the row below the header, if it holds units."""
        filled = [index for index in range(self.start, len(rows)) if is_filled(rows[index])]
        if self.header and _begins_with_units([rows[index] for index in filled], self.header):
            return self._replace(start=filled[0] + 1, units=[cell.strip() for cell in rows[filled[0]]])
        return self

    def note(self, file_notes: FileNotes, source: str, names: Sequence[str], last_place: str) -> None:
        """`last_place` names the heading's last row, as "line 2"."""
        if titles := [" ".join(row).strip() for row in self.titles if is_filled(row)]:
            file_notes.add(source, f"skipped {len(titles)} row(s) above the table, beginning {titles[0][:30]!r}")
        for name, cell in zip(names, self.header, strict=False):
            if cell.strip() and name != " ".join(cell.split()):
                file_notes.add(source, f"the header repeats {cell.strip()!r}, so that column is named {name!r}")
        if self.units:
            file_notes.add(f"{source}, {last_place}", "a row of units and not of numbers, skipped")


def find_heading(rows: Grid, reading: Reading) -> Heading:
    """From a file's first rows."""
    named = None if reading.header is False else row_naming(rows, reading.names)
    if named is not None:
        return Heading(rows[:named], rows[named], named + 1)
    counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    width = min(usual_width(rows)[0], max(counts))
    usual = median(filter(None, counts))
    first = next((index for index, row in enumerate(rows) if len(row) >= width and counts[index] > usual / 2), 0)
    if reading.header or (reading.header is None and looks_like_names(rows[first], rows[first + 1 :], reading)):
        return Heading(rows[:first], rows[first], first + 1)
    # Without a header, a thin row is a title only if an empty row sets it apart. Else it is data, and is reported.
    if first and not counts[first - 1]:
        return Heading(rows[:first], [], first)
    return Heading([], [], 0)


def usual_width(rows: Grid) -> tuple[int, float]:
    """The commonest number of fields among rows that are not empty, and the share of them that have it."""
    widths = Counter(len(row) for row in rows if is_filled(row))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / (widths.total() or 1)


def row_naming(rows: Grid, names: Sequence[str]) -> int | None:
    """The first of the top rows with the most of `names`. A number could be a value, so it shows nothing here."""
    keys = {name_key(name) for name in names if not is_number(name)} - {""}
    longest = 100 + max(map(len, names), default=0)  # to pass over prose quickly
    best, best_rank = None, (0, True)
    for index, row in enumerate(rows[:TITLE_ROWS] if keys else ()):
        if len(row) > 1 and set(row).issuperset(names) and all(map(str.strip, row)):  # as is usual, and quick to see
            return index
        found = keys.intersection(name_key(cell) for cell in row if len(cell.strip()) < longest)
        # A title may well repeat a column's name, but stands alone in its row.
        rank = len(found), sum(bool(cell.strip()) for cell in row) > 1
        if rank > best_rank:
            best, best_rank = index, rank
        if best_rank == (len(keys), True):
            break
    return best


def looks_like_names(row: Row, below: Grid, reading: Reading) -> bool:
    """Names are words, also over columns of numbers, and are not among their columns' values."""
    cells = [cell.strip() for cell in row]
    if len(cells) > 3 and cells == [str(index) for index in range(len(cells))]:  # pandas' names for an array's columns
        return True
    below = [other for other in below if other != row and len(other) >= len(row)]
    pairs = [(cell, _values(below, index)) for index, cell in enumerate(cells)]
    # A number that is asked for and is no column's position, such as 2020, can only be a name.
    asked = {name for name in reading.names if is_number(name)} - set(map(str, range(len(cells) + 2)))
    if any(cell in asked and cell not in column for cell, column in pairs):
        return True
    over_numbers = [cell for cell, column in pairs if _mostly_numbers(column)]
    words = sum(map(is_word, over_numbers))
    if words < 2 and any(is_word(cell) and cell in column for cell, column in pairs):
        return False
    if over_numbers:
        return 2 * words >= len(over_numbers)
    return not any(map(is_number, [*cells, *reading.names]))


def column_names(header: Row, width: int) -> list[str]:
    """Distinct names: a column without one has its number, and a repeated name has that number added."""
    if width > MAX_COLUMNS:
        raise ValueError(f"the table has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    names: dict[str, None] = {}
    for index, cell in enumerate([*header, *[""] * width][:width], 1):
        name = " ".join(cell.split()) or str(index)
        while name in names:
            name += f" ({index})"
        names[name] = None
    return list(names)


def index_columns(header: Row, names: Iterable[str]) -> list[str]:
    """Those of the `column_names` that hold a data frame's row labels: the first, if the header leaves them unnamed."""
    leading = takewhile(lambda pair: INDEX_NAME.fullmatch(pair[0].strip()), zip(header, names, strict=False))
    return [name for _, name in leading]


def is_filled(row: Row) -> bool:
    return any(map(str.strip, row))


def _begins_with_units(rows: Grid, header: Row) -> bool:
    """Whether the first row has words where the others have numbers.

    A unit, unlike a word such as "unknown", stands in its column only once, unless several exports were joined.
    """
    if len(rows) < 4:
        return False
    first = rows[0]
    is_joined = header in rows
    below = [row for row in rows[1:] if len(row) >= len(first) and not (is_joined and row in (header, first))]
    units = 0
    has_other_cells = False
    for index, cell in enumerate(map(str.strip, first)):
        column = _values(below, index)
        if not _mostly_numbers(column[:-1]):  # the last may be "Total"
            has_other_cells |= bool(cell)
        elif is_number(cell) or cell in column:
            return False
        elif is_word(cell.strip("-–—")):  # a dash stands for a missing number
            units += 1
    return units >= (2 if has_other_cells else 1)


def _values(rows: Grid, index: int) -> list[str]:
    """A column's cells that are not missing."""
    cells = (row[index].strip() for row in rows)
    return [cell for cell in cells if cell.lower() not in MISSING]


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > len(cells)

"""The user's options for reading a file, and finding the header among the first rows of a sheet or CSV file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from torchgd.tables.read.dates import ORDERS
from torchgd.tables.read.numbers import MARKS, is_number
from torchgd.tables.read.spelling import MISSING, name_key

TITLE_ROWS = 30  # the most that may stand above the header
FEW_ROWS = 20  # are enough to show which columns hold numbers
MAX_COLUMNS = 100_000
SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "point": ".", "comma": ","}
INDEX_NAME = re.compile(r"|Unnamed: [\d.]+|level_\d|__index_level_\d+__|\.\.\.1")  # as pandas and R name row labels

Grid = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Reading:
    """How to read a file. What is None is found from the file.

    Attributes:
        encoding: of a text file without a byte-order mark.
        separator: between a CSV file's fields: a character, "tab" or "space".
        decimal: "." or ",", or "point" or "comma".
        header: whether a row names the columns.
        quotes: whether quotation marks enclose a CSV file's fields.
        sheet: a workbook's.
        names: columns that the caller will ask for. The row that holds them is the header.
        labels: None, unless one column is all that the caller needs. Then the file is split at a separator only if
            that brings out one of `names`, one of these classes or a column of numbers.
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/03.
        every_record: keep a record whose cells are all empty, so that it gets a prediction too.
        keep_totals: take every row for data, also one that seems to add up others.
        float32: keep a LIBSVM file's values so, as suits classes. None does if its first rows have at most two labels.
    """

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    sheet: str | None = None
    names: Sequence[str] = ()
    labels: Sequence[str] | None = None
    dates: str | None = None
    every_record: bool = False
    keep_totals: bool = False
    float32: bool | None = False

    def __post_init__(self) -> None:
        for option in ("separator", "decimal"):
            object.__setattr__(self, option, SPELLED_OUT.get(value := getattr(self, option), value))
        if (mark := self.separator) is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\n\r\0'):
            raise ValueError(f"--separator takes one ASCII character, tab or space, and not {mark!r}")
        if self.decimal not in (None, *MARKS) or self.dates not in (None, *ORDERS):
            raise ValueError("--decimal takes point or comma, and --dates takes dmy, mdy or ymd")


DEFAULTS = Reading()


class Layout(NamedTuple):
    """What a file's first rows show.

    Attributes:
        above: the rows above the header, such as a title.
        header: empty if there is none.
    """

    above: Grid
    header: Sequence[str]

    @property
    def start(self) -> int:
        """The index of the row where the data begin."""
        return len(self.above) + bool(self.header)


def find_layout(rows: Grid, reading: Reading) -> Layout:
    if reading.header is not False and (named := row_naming(rows, reading.names)) is not None:
        return Layout(rows[:named], rows[named])
    filled = [_filled(row) for row in rows if _filled(row)]
    width, usual = min(usual_width(rows)[0], max(filled)), median(filled)
    wide = (index for index, row in enumerate(rows) if len(row) >= width and _filled(row) > usual / 2)
    first = next(wide, 0)
    if reading.header or (reading.header is None and looks_like_names(rows[first], rows[first + 1 :], reading)):
        return Layout(rows[:first], rows[first])
    # Without a header, a thin row is a title only if an empty row sets it apart. Else it is data, and is reported.
    return Layout(rows[:first] if first and not _filled(rows[first - 1]) else [], [])


def usual_width(rows: Grid) -> tuple[int, float]:
    """The commonest number of fields among rows that are not empty, and the share of them that have it."""
    widths = Counter(len(row) for row in rows if _filled(row))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / (widths.total() or 1)


def row_naming(rows: Grid, names: Sequence[str]) -> int | None:
    """The first of the top rows with the most of `names`. A number could be a value, so it shows nothing."""
    keys = {name_key(name) for name in names if not is_number(name)} - {""}
    longest = 100 + max(map(len, names), default=0)  # to pass over prose quickly
    top = [[cell for cell in row if len(cell.strip()) < longest] for row in rows[:TITLE_ROWS] if keys]
    found = [len(keys.intersection(map(name_key, row))) for row in top]
    # A title may well repeat a column's name, but stands alone in its row.
    ranks = [(count, _filled(row) > 1) for count, row in zip(found, rows, strict=False)]
    return ranks.index(max(ranks)) if any(found) else None


def looks_like_names(row: Sequence[str], below: Grid, reading: Reading) -> bool:
    """Names are words, also over columns of numbers, and are not among their columns' values."""
    cells = [cell.strip() for cell in row]
    if len(cells) > 3 and cells == [str(index) for index in range(len(cells))]:  # pandas' names for an array's columns
        return True
    pairs = list(zip(cells, _columns([other for other in below if other != row], len(cells)), strict=True))
    over_numbers = [cell for cell, column in pairs if _mostly_numbers(column)]
    words = sum(map(is_word, over_numbers))
    if words < 2 and any(is_word(cell) and cell in column for cell, column in pairs):
        return False
    return 2 * words >= len(over_numbers) if over_numbers else not any(map(is_number, [*cells, *reading.names]))


def numeric_columns(rows: Grid) -> list[bool]:
    """Whether each column of these rows holds mostly numbers."""
    return list(map(_mostly_numbers, _columns(rows, max(map(len, rows), default=0))))


def column_names(header: Sequence[str], width: int) -> list[str]:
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


def index_columns(header: Sequence[str], names: Iterable[str]) -> list[str]:
    """Those of the `column_names` that hold a data frame's row labels: the first, if the header leaves them unnamed."""
    leading = takewhile(lambda pair: INDEX_NAME.fullmatch(pair[0].strip()), zip(header, names, strict=False))
    return [name for _, name in leading]


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _columns(rows: Grid, width: int) -> list[list[str]]:
    """The cells of each column that are not missing."""
    rows = [row for row in rows if len(row) >= width]
    return [[cell for row in rows if (cell := row[index].strip()).lower() not in MISSING] for index in range(width)]


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > len(cells)


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.strip().lower() not in MISSING

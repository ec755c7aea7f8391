"""Finding the table in a sheet or CSV file: its header, and the rows around it that are not data."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.data.readers.column import SAMPLE_ROWS, Rows, as_mask, is_blank, may_match
from torchgd.data.readers.dates import ORDERS
from torchgd.data.readers.numbers import MARKS, as_floats, is_number
from torchgd.data.readers.spelling import MISSING, name_key, value_key
from torchgd.data.readers.table import Table

TITLE_ROWS = 30  # the most that may stand above the header
MAX_COLUMNS = 100_000
LABEL_COLUMNS = 3  # at the left, where a subtotal's label is looked for
TOTAL = re.compile(
    r"(grand |sub-?|sous-)?totals?|sum|(zwischen)?summe|gesamt|(sub)?(totale|totaal)|suma|итого|всего|"
    r"合计|合計|总计|小计|小計|합계|소계"
)
TOTAL_LABEL = rf"(?i)^\s*((\S+ ){{0,3}}({TOTAL.pattern})|({TOTAL.pattern}):?( \S+){{1,3}}):?\s*$"  # as "North Total"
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

    def __post_init__(self) -> None:
        for option in ("separator", "decimal"):
            object.__setattr__(self, option, SPELLED_OUT.get(value := getattr(self, option), value))
        if (mark := self.separator) is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\n\r\0'):
            raise ValueError(f"--separator takes one ASCII character, tab or space, and not {mark!r}")
        if self.decimal not in (None, *MARKS) or self.dates not in (None, *ORDERS):
            raise ValueError("--decimal takes point or comma, and --dates takes dmy, mdy or ymd")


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


def find_header(rows: Grid, reading: Reading) -> tuple[Sequence[str], int]:
    """The header among a file's first rows, empty if it has none; and the index of the row where the data begin."""
    if reading.header is not False and (named := row_naming(rows, reading.names)) is not None:
        return rows[named], named + 1
    filled = [_filled(row) for row in rows if _filled(row)]
    width, usual = min(usual_width(rows)[0], max(filled)), np.median(filled)
    wide = (index for index, row in enumerate(rows) if len(row) >= width and _filled(row) > usual / 2)
    first = next(wide, 0)
    if reading.header or (reading.header is None and looks_like_names(rows[first], rows[first + 1 :], reading)):
        return rows[first], first + 1
    # Without a header, a thin row is a title only if an empty row sets it apart. Else it is data, and is reported.
    return [], first if first and not _filled(rows[first - 1]) else 0


def note_title(table: Table, above: Grid) -> None:
    """Say so, if something above the table was skipped."""
    if titles := [row for row in above if _filled(row)]:
        start = " ".join(titles[0]).strip()[:TITLE_ROWS]
        table.notes.append(f"{table.source}: skipped {len(titles)} row(s) above the table, beginning {start!r}")


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _columns(rows: Grid, width: int) -> list[list[str]]:
    """The cells of each column that are not missing."""
    rows = [row for row in rows if len(row) >= width]
    return [[cell for row in rows if (cell := row[index].strip()).lower() not in MISSING] for index in range(width)]


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > len(cells)


def _is_word(cell: str) -> bool:
    return not is_number(cell) and cell.strip().lower() not in MISSING


def looks_like_names(row: Sequence[str], below: Grid, reading: Reading) -> bool:
    cells = [cell.strip() for cell in row]
    if len(cells) > 3 and cells == [str(index) for index in range(len(cells))]:  # pandas' names for an array's columns
        return True
    pairs = list(zip(cells, _columns([other for other in below if other != row], len(cells)), strict=True))
    over_numbers = [cell for cell, column in pairs if _mostly_numbers(column)]
    if sum(map(_is_word, over_numbers)) < 2 and any(_is_word(cell) and cell in column for cell, column in pairs):
        return False
    if over_numbers:
        return 2 * sum(map(_is_word, over_numbers)) >= len(over_numbers)
    return not any(map(is_number, [*cells, *reading.names]))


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


def tidy(table: Table, header: Sequence[str], is_record: Callable[[Rows], NDArray[np.bool_]] | None) -> Table:
    """The table without empty rows, rows of units or totals, repeats of its header, and unnamed empty columns.

    Args:
        is_record: says which of some empty rows are records, and stay. None keeps no empty row.
    """
    named = [bool(cell.strip()) for cell in [*header, *[""] * len(table.columns)]]
    columns = {
        name: column
        for (name, column), has_name in zip(table.columns.items(), named, strict=False)
        if has_name or not (table.header and table.is_whole and is_blank(column))
    }
    for name, cell in zip(table.columns, header, strict=False):
        if not table.part and cell.strip() and name != " ".join(cell.split()):
            table.notes.append(f"{table.source}: the header repeats {cell.strip()!r}, so that column is named {name!r}")
    table.index = index_columns(header, table.columns)
    keep = np.ones(len(table), bool)
    empty = np.setdiff1d(_empty_rows(table), table.broken)
    keep[empty] = False
    end = np.flatnonzero(keep).max(initial=0) if table.is_last else len(table)
    records = empty[is_record(empty)] if is_record and len(empty) else empty[:0]
    table.note(np.setdiff1d(empty[empty < end], records), "an empty row, skipped")
    table.note(records, "an empty row, whose cells all count as missing")
    repeats = _repeated_headers(table, header)
    table.note(repeats, "the header again, skipped")
    keep[repeats] = False
    rows = np.flatnonzero(keep)
    if len(rows) > 3 and (table.is_last or not table.part):
        sample = [_row(table, row) for row in rows[: min(len(rows) - 1, SAMPLE_ROWS // 10)]]
        numeric = [_mostly_numbers(column) for column in _columns(sample[1:], len(table.columns))]
        if (
            header
            and not table.part
            and _is_units(sample[0], numeric)
            and (len(repeats) or not _recurs(table, sample[0], numeric))
        ):
            table.note(rows[:1], "a row of units and not of numbers, skipped")
            keep[rows[0]] = False
        if table.is_last and _is_total(table, rows[-1], numeric):
            table.note(rows[-1:], "a row of totals, skipped")
            keep[rows[-1]] = False
    _note_subtotals(table, keep)
    keep[records] = True
    if keep.all():
        return replace(table, columns=columns)
    mask, places = pa.array(keep), np.cumsum(keep) - 1
    columns = {name: column.filter(mask) for name, column in columns.items()}
    return replace(table, columns=columns, places=table.places[keep], broken=places[table.broken])


def _row(table: Table, row: int) -> list[str]:
    return [(column[row].as_py() or "").strip() for column in table.columns.values()]


def _empty_rows(table: Table) -> Rows:
    rows = np.ones(len(table), bool)
    for column in table.columns.values():
        trimmed = pc.utf8_trim_whitespace(column if rows.all() else column.filter(rows))
        rows[np.flatnonzero(rows)] = ~as_mask(pc.not_equal(trimmed, ""))
        if not rows.any():
            break
    return np.flatnonzero(rows)


def _repeated_headers(table: Table, header: Sequence[str]) -> Rows:
    """Where another export was appended. If its columns are not the same ones in the same order, that is an error."""

    def places_in_header(cells: pa.ChunkedArray) -> NDArray[np.float64]:
        return as_floats(pc.index_in(pc.ascii_lower(pc.utf8_trim(cells, ' "\ufeff')), names).fill_null(-1))

    names = pc.ascii_lower(pa.array([cell.strip() for cell in header if _is_word(cell)], pa.string())).unique()
    columns = list(table.columns.values())
    if len(names) < 2 or not (named := (places_in_header(columns[0]) >= 0) | (places_in_header(columns[1]) >= 0)).any():
        return np.empty(0, np.intp)
    # A header has many different names, where a row of data may hold the same word as its column's name.
    rows, found = np.flatnonzero(named), [places_in_header(column.filter(named)) for column in columns]
    distinct = np.count_nonzero(np.diff(np.sort(found, axis=0), axis=0, prepend=-1), axis=0)
    rows = rows[2 * distinct > len(names)]
    for row in rows:
        if any(name_key(a.strip('"\ufeff')) != name_key(b) for a, b in zip(_row(table, row), header, strict=False)):
            raise ValueError(
                f"{table.where(row)}: a second header, whose columns differ from the first's or are in another order. "
                "Give both parts of the file the same columns"
            )
    return rows


def _is_units(row: Sequence[str], numeric: Sequence[bool]) -> bool:
    cells = [cell for cell, number in zip(row, numeric, strict=True) if number]
    alone = not any(cell for cell, number in zip(row, numeric, strict=True) if not number)
    units = sum(_is_word(cell.strip("-–—")) for cell in cells)  # a dash stands for a missing number as well
    return not any(map(is_number, cells)) and units >= (1 if alone else 2)


def _recurs(table: Table, row: Sequence[str], numeric: Sequence[bool]) -> bool:
    """Whether a word among numbers stands in its column again, as "unknown" does and a unit does not."""
    cells = zip(table.columns.values(), row, numeric, strict=True)
    return any(_count(column, cell) > 1 for column, cell, number in cells if number and _is_word(cell))


def _count(column: pa.ChunkedArray, word: str) -> int:
    return int(pc.sum(pc.equal(pc.utf8_trim_whitespace(column), word)).as_py() or 0)


def _note_subtotals(table: Table, kept: NDArray[np.bool_]) -> None:
    """Amid the rows, "Total" may as well be a category or a name, so dropping its row would be a guess."""
    labelled = np.zeros(len(table), bool)
    for column in islice(table.columns.values(), LABEL_COLUMNS):
        if may_match(column, f"(?i){TOTAL.pattern}"):
            labelled |= as_mask(pc.match_substring_regex(column, TOTAL_LABEL))
    rows = np.flatnonzero(labelled & kept)
    if len(rows) and any(map(is_number, _row(table, rows[0]))):
        table.note(rows, "labelled like a total, but read as data. Delete such rows if they add up others")


def _is_total(table: Table, row: int, numeric: Sequence[bool]) -> bool:
    """A word for "total" that its column has nowhere else, beside nothing but numbers and empty cells."""
    words = [(name, cell) for name, cell in zip(table.columns, _row(table, row), strict=True) if _is_word(cell)]
    if len(words) != 1 or not any(numeric):
        return False
    name, word = words[0]
    if not TOTAL.fullmatch(value_key(word).removesuffix(":")):
        return False
    return _count(table.columns[name], word) == 1

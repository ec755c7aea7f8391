"""Deciding how a CSV file is written: its separator, its quotation marks, and what stands above its data."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import regex

from torchgd.tables.messages import option
from torchgd.tables.read import quoting
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.files import Part, first_lines, with_short_start
from torchgd.tables.read.heading import (
    Grid,
    Heading,
    column_names,
    find_heading,
    looks_like_names,
    row_naming,
    usual_width,
)
from torchgd.tables.read.numbers import is_number
from torchgd.tables.read.schema import Reading
from torchgd.tables.read.spelling import value_key
from torchgd.tables.read.table import SINGLE_QUOTES

SEPARATORS = "\t;,|"  # on a tie the first wins: with decimal commas, a comma splits every line evenly too
DECLARED = re.compile(r'"?sep=(.)"?\n')  # a first line that Excel obeys


class Dialect(NamedTuple):
    """What it takes to split any part of the file into cells.

    Attributes:
        quotes: whether quotation marks enclose fields.
        heading: its `start` counts lines.
    """

    separator: str
    quotes: bool
    heading: Heading
    names: list[str]


def sniff_dialect(source: str, parts: Iterable[Part], reading: Reading, file_notes: FileNotes) -> Dialect:
    """From the file's first lines. Where quotation marks may be ordinary text, it takes all the parts to tell."""
    separator = _separator(source, first_lines(next(iter(parts)).text), reading)
    quotes = reading.quotes is not False
    if reading.quotes is None and separator in ("\t", quoting.WHOLE_LINES):  # often written with no quoting at all
        line = quoting.line_left_open(parts, separator)
        if line is not None:
            file_notes.add(
                f"{source}, line {line}", f"{quoting.LEFT_OPEN}, so quotation marks are read as ordinary text"
            )
            quotes = False
    lines = first_lines(next(standard_parts(source, with_short_start(parts), separator, quotes)).text)
    if DECLARED.fullmatch(lines[0]):
        lines[0] = "\n"
    heading, names = _heading(source, lines, separator, quotes, reading)
    heading.note(file_notes, source, names, f"line {heading.start}")
    return Dialect(separator, quotes, heading, names)


def standard_parts(source: str, parts: Iterable[Part], separator: str, quotes: bool) -> Iterator[Part]:
    """The text as a CSV parser expects it: in parts of whole rows, with no padding, and with standard quoting."""
    if separator == " ":
        parts = map(_without_padding, parts)
    if not quotes:
        return iter(parts)
    return (quoting.standard(source, part, separator) for part in quoting.whole_rows(parts, separator))


def split_lines(lines: Iterable[str], separator: str, quotes: bool) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line on which each ends."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    pairs = [(row, reader.line_num) for row in reader]
    return [row for row, _ in pairs], [end for _, end in pairs]


def _without_padding(part: Part) -> Part:
    """One space between fields, for all the spaces and tabs that it took to line the columns up."""
    text = regex.sub(rb'"[^"\n]*"(*SKIP)(*FAIL)|[ \t]{2,}|\t', b" ", part.text)
    return part._replace(text=bytearray(text.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")))


def _separator(source: str, lines: Sequence[str], reading: Reading) -> str:
    if "\0" in lines[0][:2] or sum(line.count("\0") for line in lines) > sum(map(len, lines)) / 4:
        raise ValueError(
            f"{source} is not text, or is UTF-16 without a byte-order mark: try " + option("encoding", "utf-16le")
        )
    if reading.separator:
        return reading.separator
    if declared := DECLARED.fullmatch(lines[0]):
        return declared[1]
    return _best_separator(lines, reading)


def _best_separator(lines: Sequence[str], reading: Reading) -> str:
    """The one that brings out the expected names, and then the one that splits the lines most evenly."""
    lines = [line.removeprefix("# ").replace('\\"', "") for line in lines[max(0, _comment_lines(lines) - 1) :]]
    quotings = (True, False) if any('"' in line for line in lines) else (False,)
    ranks: dict[str, tuple[bool, float]] = {}
    for separator in SEPARATORS:
        unpadded = [line.replace(f'{separator} "', f'{separator}"') for line in lines]
        for quotes in quotings:
            rows, _ = split_lines(unpadded, separator, quotes)
            header = row_naming(rows, reading.names)
            width, share = usual_width(rows[header:])
            is_named = header is not None and len(rows[header]) > 1
            if is_named or (width > 1 and share >= 0.5 and _brings_out_labels(rows, width, reading, header)):
                ranks[separator] = max(ranks.get(separator, (False, 0.0)), (is_named, share))
    if not ranks:
        return " " if _is_split_by_spaces(lines, reading) else quoting.WHOLE_LINES
    best = max(ranks, key=ranks.__getitem__)
    if best == "\t" and not ranks[best][0]:  # a tab may be only some of the padding between lined-up columns
        is_padded = 2 * sum(bool(re.search(r"\S  +\S", line)) for line in lines) > len(lines)
        if is_padded and _is_split_by_spaces(lines, reading):
            return " "
    return best


def _is_split_by_spaces(lines: Sequence[str], reading: Reading) -> bool:
    """Prose has spaces too, so they must split nearly every line alike, and many lines if one column is enough."""
    rows = [re.findall(r'"[^"]*"|\S+', line) for line in lines]
    below = rows[1:] or rows
    width, share = usual_width(below)
    if width < 2 or share <= 0.9:
        return False
    if reading.labels is None:
        return True
    header = row_naming(rows, reading.names)
    is_named = header is not None and len(rows[header]) > 1
    is_sure = len(rows) >= 10 or 2 * sum(is_number(cell) for row in below for cell in row) > width * len(below)
    return is_sure and (is_named or _brings_out_labels(rows, width, reading, header))


def _brings_out_labels(rows: Grid, width: int, reading: Reading, header: int | None) -> bool:
    """Where one column is all that is needed, a line is split only if that shows a column of labels or numbers."""
    if reading.labels is None:
        return True
    if header is not None:  # in which the column stands alone
        return False
    labels = {"", *map(value_key, reading.labels)}
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return any(
        2 * sum(value_key(cell) in labels or is_number(cell) for cell in cells) > len(cells) for cells in columns
    )


def _comment_lines(lines: Sequence[str]) -> int:
    """How many lines at the top begin with #. If they all do, they are data."""
    count = len(list(takewhile(lambda line: line.startswith("#") or line.isspace(), lines)))
    return count if count < len(lines) else 0


def _heading(
    source: str, lines: Sequence[str], separator: str, quotes: bool, reading: Reading
) -> tuple[Heading, list[str]]:
    """The heading, and the columns' names."""
    comments = _comment_lines(lines)
    rows, ends = split_lines(lines[comments:], separator, quotes)
    width, share = usual_width(rows)
    if not width:
        raise ValueError(f"{source} has no rows")
    if reading.quotes is not False and share < 1:
        single = list(csv.reader(lines[comments:], delimiter=separator, quotechar="'", skipinitialspace=True))
        has_marks = any(cell.lstrip().startswith("'") for row in rows for cell in row)
        if has_marks and len(single) == len(rows) and usual_width(single)[1] > share:
            raise ValueError(f"{source}: a {separator!r} inside a field splits it. {SINGLE_QUOTES}")

    # A line that begins with # and is as wide as the table is its header, as NumPy writes it, or else a row of it.
    while comments:
        line = lines[comments - 1]
        (row,), _ = split_lines([line.removeprefix("# ")], separator, quotes)
        if len(row) != width or (line.startswith("# ") and not _is_commented_header(row, rows, reading)):
            break
        comments -= 1
        rows = [row, *rows]
        ends = [1, *(end + 1 for end in ends)]

    heading = find_heading(rows, reading)
    may_be_short = heading.start <= 1 and (heading.header or width > 2) and len(heading.header) != width
    if may_be_short and _lacks_first_name(rows, reading):
        heading = Heading([], ["", *rows[0]], 1)
    heading = heading.with_units(rows)
    width = usual_width(rows[heading.start :])[0]
    if heading.header:  # which may end in separators that the rows lack
        named = max((index for index, name in enumerate(heading.header, 1) if name.strip()), default=1)
        width = max(named, min(width, len(heading.header)))
    titles = [*([line] for line in lines[:comments]), *heading.titles]
    start = comments + [0, *ends][heading.start]
    return heading._replace(titles=titles, start=start), column_names(heading.header, width)


def _is_commented_header(row: Sequence[str], below: Grid, reading: Reading) -> bool:
    if len(row) > 1 and find_heading(below, reading).header:
        return False
    return row_naming([row], reading.names) == 0 if reading.names else looks_like_names(row, below, reading)


def _lacks_first_name(rows: Grid, reading: Reading) -> bool:
    """R writes no name over its row names, which all differ, so that its header is one field short."""
    first, *below = filter(None, rows)
    if reading.header is False or not below or usual_width(below)[0] != len(first) + 1:
        return False
    is_names = row_naming([first], reading.names) == 0 or looks_like_names(["", *first], below, reading)
    return is_names and len({row[0] for row in below}) == len(below) and any(row[-1].strip() for row in below)

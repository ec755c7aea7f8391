"""CSV, TSV and their kin. Python's `csv` reads the first lines to find the layout, and Arrow reads the rest."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import regex

from torchgd.tables.read import quoting
from torchgd.tables.read.column import SAMPLE_ROWS, Mask, Rows, contains
from torchgd.tables.read.files import MAX_ROW_BYTES, Part, first_lines, too_long
from torchgd.tables.read.findings import Findings
from torchgd.tables.read.layout import (
    Grid,
    Layout,
    Reading,
    column_names,
    find_layout,
    looks_like_names,
    row_naming,
    usual_width,
)
from torchgd.tables.read.numbers import is_number
from torchgd.tables.read.spelling import value_key
from torchgd.tables.read.table import SINGLE_QUOTES, Table
from torchgd.tables.read.tidying import tidy

SEPARATORS = "\t;,|"  # on a tie the first wins: with decimal commas, a comma splits every line evenly too
BROKEN_SHARE = 0.05  # past it, the file as a whole has been misread


def read_delimited(
    source: str, parts: Iterator[Part], reading: Reading, again: Callable[[], Iterator[Part]]
) -> Iterator[Table]:
    """Split each part of a text into a table.

    Args:
        again: gives the parts anew, where it takes them all to know how to read the first.
    """
    first, findings = next(parts), Findings()
    separator, asked = _separator(source, first.text, reading), reading.quotes
    if not first.last and quoting.is_optional(separator, asked):
        for part in quoting.whole_rows(again(), separator):
            quoting.settle(source, part, separator, asked, findings.notes)
            if findings.notes:
                asked = False
                break
    parts = map(_without_padding, chain([first], parts)) if separator == " " else chain([first], parts)
    for number, part in enumerate(parts if asked is False else quoting.whole_rows(parts, separator)):
        text, quotes = quoting.settle(source, part, separator, asked, findings.notes)
        if not number:
            layout, names, top_lines = _read_top(source, first_lines(text, SAMPLE_ROWS), separator, quotes, reading)
        skipped = max(0, top_lines - part.before)
        body = pa.py_buffer(text)[sum(len(line.encode()) for line in first_lines(text, skipped)) :]
        try:
            cells, spans, broken = _parse(body, names, separator, quotes)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{too_long(source)} ({error})") from error
        table = Table(
            source,
            dict(zip(names, cells.columns, strict=True)),
            places=part.before + skipped + 1 + np.cumsum(spans) - spans,
            reading=reading,
            header=bool(layout.header),
            broken=np.array(list(broken), np.intp),
            separator=separator,
            findings=findings,
            part=number,
            is_last=part.last,
        )
        table.note(np.flatnonzero(spans > 1), "a quoted cell runs over several lines, which make one row")
        _judge_broken(table, f"{next(iter(broken.values()), 0)} field(s) where the table has {len(names)}")
        yield tidy(table, layout, partial(_is_written, table, text, part.before))


def _separator(source: str, text: bytearray, reading: Reading) -> str:
    """From the start of a file, in which a line that declares it is made empty."""
    lines = first_lines(text, SAMPLE_ROWS)
    if "\0" in lines[0][:2] or sum(line.count("\0") for line in lines) > sum(map(len, lines)) / 4:
        raise ValueError(f"{source} is not text, or is UTF-16 without a byte-order mark: try --encoding utf-16le")
    if declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0]):  # as Excel reads it
        text[: len(lines[0].encode())] = b"\n"
    return reading.separator or (declared[1] if declared else _sniff(lines, reading))


def _without_padding(part: Part) -> Part:
    """One space between fields, for all the spaces and tabs that it took to line the columns up."""
    text = regex.sub(rb'"[^"\n]*"(*SKIP)(*FAIL)|[ \t]{2,}|\t', b" ", part.text)
    return part._replace(text=bytearray(text.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")))


def _is_written(table: Table, text: bytearray, before: int, rows: Rows) -> Mask:
    """Whether each of these rows has separators or quotation marks, and so is more than a blank line."""
    lines = text.split(b"\n")
    return np.array([bool(lines[place - before - 1].strip(b" ")) for place in table.places[rows]])


def _comment_lines(lines: Sequence[str]) -> int:
    """How many lines at the top begin with #. If they all do, they are data."""
    count = len(list(takewhile(lambda line: line.startswith("#") or line.isspace(), lines)))
    return count if count < len(lines) else 0


def _read_top(
    source: str, lines: Sequence[str], separator: str, quotes: bool, reading: Reading
) -> tuple[Layout, list[str], int]:
    """From a file's first lines: its layout, its columns' names, and the number of lines before its data."""
    top = _comment_lines(lines)
    rows, ends = _split(lines[top:], separator, quotes)
    if not (width := usual_width(rows)[0]):
        raise ValueError(f"{source} has no rows")
    if reading.quotes is not False and any(cell.lstrip().startswith("'") for row in rows for cell in row):
        single = list(csv.reader(lines[top:], delimiter=separator, quotechar="'", skipinitialspace=True))
        if len(single) == len(rows) and usual_width(single)[1] > usual_width(rows)[1]:
            raise ValueError(f"{source}: a {separator!r} inside a field splits it. {SINGLE_QUOTES}")
    # A line that begins with # and is as wide as the table is its header, as NumPy writes it, or else a row of it.
    while top and len(row := _split([lines[top - 1].removeprefix("# ")], separator, quotes)[0][0]) == width:
        is_names = row_naming([row], reading.names) == 0 if reading.names else looks_like_names(row, rows, reading)
        if lines[top - 1].startswith("# ") and ((find_layout(rows, reading).header and width > 1) or not is_names):
            break
        top, rows, ends = top - 1, [row, *rows], [1, *(end + 1 for end in ends)]
    above, header = layout = find_layout(rows, reading)
    if layout.start <= 1 and _lacks_first_name(rows, reading) and (header or width > 2) and len(header) != width:
        above, header = layout = Layout([], ["", *rows[0]])
    width = usual_width(rows[layout.start :])[0]
    if header:  # which may end in separators that the rows lack
        named = max((index for index, name in enumerate(header, 1) if name.strip()), default=1)
        width = max(named, min(width, len(header)))
    comments = [[line] for line in lines[:top]]
    return Layout([*comments, *above], header), column_names(header, width), top + [0, *ends][layout.start]


def _lacks_first_name(rows: Grid, reading: Reading) -> bool:
    """R writes no name over its row names, which all differ, so that its header is one field short."""
    first, *below = filter(None, rows)
    if reading.header is False or not below or usual_width(below)[0] != len(first) + 1:
        return False
    is_names = row_naming([first], reading.names) == 0 or looks_like_names(["", *first], below, reading)
    return is_names and len({row[0] for row in below}) == len(below) and any(row[-1].strip() for row in below)


def _judge_broken(table: Table, fault: str) -> None:
    """Note the rows that could not be split, or stop if they are many. If most are, the rest need not be read."""
    broken, rows = table.found("uneven", table.broken, text=fault), table.total("lines", len(table))
    if broken.count > max(1, (BROKEN_SHARE if table.is_last else 0.5) * rows):
        raise ValueError(
            f"{broken.first.where}: {broken.first.text}, and {broken.count:,} of {rows:,} rows are uneven. Put cells "
            f"that hold {table.separator!r} in quotation marks, or name another separator with --separator"
        )
    table.note(table.broken, f"malformed and not used: {fault}", topic="malformed")


def _split(lines: Iterable[str], separator: str, quotes: bool) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line on which each ends."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    pairs = [(row, reader.line_num) for row in reader]
    return [row for row, _ in pairs], [end for _, end in pairs]


def _sniff(lines: Sequence[str], reading: Reading) -> str:
    """The separator that brings out the expected names, and then the one that splits the lines most evenly."""
    lines = [line.removeprefix("# ").replace('\\"', "") for line in lines[max(0, _comment_lines(lines) - 1) :]]
    ranks: dict[str, tuple[bool, float]] = {}
    for separator in SEPARATORS:
        for quotes in (True, False):
            rows, _ = _split((line.replace(f'{separator} "', f'{separator}"') for line in lines), separator, quotes)
            at = row_naming(rows, reading.names)
            width, share = usual_width(rows[at:])
            named = at is not None and len(rows[at]) > 1
            if named or (width > 1 and share >= 0.5 and _brings_out_labels(rows, width, reading, at)):
                ranks[separator] = max(ranks.get(separator, (False, 0.0)), (named, share))
    best = max(ranks, key=ranks.__getitem__, default=quoting.WHOLE_LINES)
    padded = 2 * sum(bool(re.search(r"\S  +\S", line)) for line in lines) > len(lines)
    may_be_spaces = not ranks or (best == "\t" and padded and not ranks[best][0])
    return " " if may_be_spaces and _is_split_by_spaces(lines, reading) else best


def _is_split_by_spaces(lines: Sequence[str], reading: Reading) -> bool:
    """Prose has spaces too, so they must split nearly every line alike, and many lines if one column is enough."""
    rows = [re.findall(r'"[^"]*"|\S+', line) for line in lines]
    at = row_naming(rows, reading.names)
    width, share = usual_width(below := rows[1:] or rows)
    if width < 2 or share <= 0.9:
        return False
    if reading.labels is None:
        return True
    is_sure = len(rows) >= 10 or 2 * sum(is_number(cell) for row in below for cell in row) > width * len(below)
    return is_sure and (_brings_out_labels(rows, width, reading, at) or (at is not None and len(rows[at]) > 1))


def _brings_out_labels(rows: Grid, width: int, reading: Reading, header: int | None) -> bool:
    if reading.labels is None or header is not None:  # in which the one column needed stands alone
        return reading.labels is None
    labels = {"", *map(value_key, reading.labels)}
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return any(
        2 * sum(value_key(cell) in labels or is_number(cell) for cell in cells) > len(cells) for cells in columns
    )


def _parse(body: pa.Buffer, names: list[str], separator: str, quotes: bool) -> tuple[pa.Table, Rows, dict[int, int]]:
    """The rows as text; how many lines each takes; and by their index, the width of those that do not fit the names."""
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    schema = pa.schema(dict.fromkeys(names, pa.string()))
    if not body.size:
        return schema.empty_table(), np.empty(0, np.intp), {}
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # With threads, Arrow cannot tell which row is ragged.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_ROW_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quotes else False,
            newlines_in_values=quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True, check_utf8=False),
    )
    rows = dict(zip(ragged, _split(ragged.values(), separator, quotes)[0], strict=True))
    cells, broken = _with_ragged_rows(cells, rows) if rows else (cells, {})
    spans = np.ones(len(cells), np.intp)
    for column in cells.columns:
        if quotes and contains(column, "\n"):
            spans += pc.count_substring(column, "\n").fill_null(0).to_numpy()
    for index in broken:
        spans[index] += ragged[index].count("\n")
    return cells, spans, broken


def _with_ragged_rows(cells: pa.Table, ragged: dict[int, list[str]]) -> tuple[pa.Table, dict[int, int]]:
    """Put the ragged rows back in place. Those that are more than blank or padded come back empty, and are listed."""
    width, rows, broken = cells.num_columns, [], {}
    for index, row in ragged.items():
        padded = len(row) > width and not "".join(row[width:]).strip()
        if not padded and "".join(row).strip():
            broken[index] = len(row)
        rows.append([cell or None for cell in row[:width]] if padded else [None] * width)
    extra = pa.table(list(map(list, zip(*rows, strict=True))), schema=cells.schema)
    order = np.insert(np.arange(len(cells)), list(ragged) - np.arange(len(rows)), len(cells) + np.arange(len(rows)))
    wide = pa.schema(dict.fromkeys(cells.column_names, pa.large_string()))  # `take` joins a column's chunks
    return pa.concat_tables([cells, extra]).cast(wide).take(order), broken

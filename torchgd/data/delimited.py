"""CSV, TSV and their kin. Python's `csv` reads the first lines to find the layout, and Arrow reads the rest."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from torchgd.data.files import first_lines
from torchgd.data.layout import Grid, Reading, column_names, find_header, note_title, row_naming, tidy, usual_width
from torchgd.data.numbers import is_number
from torchgd.data.spelling import value_key
from torchgd.data.table import SAMPLE_ROWS, Table

SEPARATORS = "\t;,|"  # on a tie the first wins: with decimal commas, a comma splits every line evenly too
WHOLE_LINES = "\x1f"  # a separator that text does not hold, for a file of one column
BROKEN_SHARE = 0.05  # past it, the file as a whole has been misread
BLOCK_BYTES = 2**24  # and so the longest row
QUOTED = rb'"(?:[^"]++|"")*+"'


def read_delimited(source: str, text: bytearray, reading: Reading) -> Table:
    """Split text from `read_text` into a table."""
    lines = first_lines(text, SAMPLE_ROWS)
    if "\0" in lines[0][:2] or sum(line.count("\0") for line in lines) > sum(map(len, lines)) / 4:
        raise ValueError(f"{source} is not text, or is UTF-16 without a byte-order mark: try --encoding utf-16le")
    if declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0]):  # as Excel reads it
        text[: len(lines[0].encode())] = b"\n"
    separator = reading.separator or (declared[1] if declared else _sniff(lines, reading))
    if separator == " ":  # as many as it takes to line the columns up
        text = bytearray(re.sub(rb"(?m)^ +| +$|(?<= ) +", b"", text))
    notes: list[str] = []
    text, quotes = _settle_quotes(source, text, separator, reading.quotes, notes)

    lines = first_lines(text, SAMPLE_ROWS)
    rows, ends = _split(lines, separator, quotes)
    if not usual_width(rows)[0]:
        raise ValueError(f"{source} has no rows")
    header, first = find_header(rows, reading)
    skipped, width = ends[first - 1] if first else 0, usual_width(rows[first:])[0]
    if header:  # which may end in separators that the rows lack
        named = max((index for index, name in enumerate(header, 1) if name.strip()), default=1)
        width = max(named, min(width, len(header)))

    body = pa.py_buffer(text)[sum(len(line.encode()) for line in lines[:skipped]) :]
    try:
        cells, ragged = _parse(body, column_names(header, width), separator, quotes)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{source} has a row longer than the limit of {BLOCK_BYTES >> 20} MiB ({error})") from error
    cells, broken = _with_ragged_rows(cells, ragged, separator, quotes)
    spans = _line_spans(cells, ragged, broken) if quotes else np.ones(len(cells), np.int64)
    table = Table(
        source,
        dict(zip(cells.column_names, cells.columns, strict=True)),
        places=skipped + 1 + np.cumsum(spans) - spans,
        header=bool(header),
        broken=np.array(list(broken), np.intp),
        separator=separator,
        decimal=reading.decimal,
        notes=notes,
    )
    note_title(table, rows[: first - bool(header)])
    table.note(np.flatnonzero(spans > 1), "a quoted cell runs over several lines, which make one row")
    if broken:
        fault = f"{next(iter(broken.values()))} field(s) where the table has {width}"
        if len(broken) > max(1, BROKEN_SHARE * len(table)):
            raise ValueError(
                f"{table.where(table.broken[0])}: {fault}, and {len(broken):,} of {len(table):,} rows are uneven. "
                f"Put cells that hold {separator!r} in quotation marks, or name another separator with --separator"
            )
        table.note(table.broken, f"malformed and not used: {fault}")
    return tidy(table, header)


def _split(lines: Iterable[str], separator: str, quotes: bool) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line on which each ends."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    pairs = [(row, reader.line_num) for row in reader]
    return [row for row, _ in pairs], [end for _, end in pairs]


def _sniff(lines: Sequence[str], reading: Reading) -> str:
    """The separator that brings out the expected names, and then the one that splits the lines most evenly."""
    ranks: dict[str, tuple[bool, float]] = {}
    for separator in SEPARATORS:
        for quotes in (True, False):
            rows, _ = _split((line.replace(f'{separator} "', f'{separator}"') for line in lines), separator, quotes)
            at = row_naming(rows, reading.names)
            width, share = usual_width(rows[at:])
            named = at is not None and len(rows[at]) > 1
            if named or (width > 1 and share >= 0.5 and _brings_out_labels(rows, width, reading, at)):
                ranks[separator] = max(ranks.get(separator, (False, 0.0)), (named, share))
    if ranks:
        return max(ranks, key=ranks.__getitem__)
    words = [line.split() for line in lines]
    width, share = usual_width(words)
    if width > 2 and share > 0.9 and 2 * sum(is_number(word) for row in words for word in row) > width * len(words):
        return " "
    return WHOLE_LINES


def _brings_out_labels(rows: Grid, width: int, reading: Reading, header: int | None) -> bool:
    if reading.labels is None or header is not None:  # in which the one column needed stands alone
        return reading.labels is None
    labels = {"", *map(value_key, reading.labels)}
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return any(
        2 * sum(value_key(cell) in labels or is_number(cell) for cell in cells) > len(cells) for cells in columns
    )


def _settle_quotes(
    source: str, text: bytearray, separator: str, asked: bool | None, notes: list[str]
) -> tuple[bytearray, bool]:
    """Whether quotation marks enclose fields. One that is never closed would swallow the rows after it unseen."""
    if asked is False or b'"' not in text:
        return text, False
    mark = re.escape(separator.encode())
    if separator not in "\t " and f'{separator} "'.encode() in text:
        text = bytearray(re.sub(rb"(?<![^%b\n]) *+(%b) *+(?=[%b\n])" % (mark, QUOTED, mark), rb"\1", text))
    # Tab-separated text is often written with no quoting at all, so there a "field" that takes in a row is none.
    unquoted_is_usual = separator in ("\t", WHOLE_LINES) and not asked
    field = rb'"(?:[^"\n]++|"")*+(?:[^"\t]++|"")*+"' if unquoted_is_usual else QUOTED
    sound = re.match(rb'(?:[^"]++|(?<![^%b\n])%b *+(?=[%b\n])|(?<=[^%b\n])")*+' % (mark, field, mark, mark), text)
    if sound is None or sound.end() == len(text):
        return text, True
    line = text.count(b"\n", 0, sound.end()) + 1
    fault = f"{source}, line {line}: a quotation mark opens a field and does not close it"
    if not unquoted_is_usual:
        raise ValueError(f"{fault}. Mend it, or add --no-quotes to read quotation marks as ordinary text")
    notes.append(f"{fault}, so quotation marks are read as ordinary text")
    return text, False


def _parse(body: pa.Buffer, names: list[str], separator: str, quotes: bool) -> tuple[pa.Table, dict[int, str]]:
    """The rows with the right number of fields, as text; and the others, by their index among all rows."""
    ragged: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    schema = pa.schema(dict.fromkeys(names, pa.string()))
    if not body.size:
        return schema.empty_table(), ragged
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # With threads, Arrow cannot tell which row is ragged.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quotes else False,
            newlines_in_values=quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True, check_utf8=False),
    )
    return cells, ragged


def _with_ragged_rows(
    cells: pa.Table, ragged: dict[int, str], separator: str, quotes: bool
) -> tuple[pa.Table, dict[int, int]]:
    """Put the ragged rows back in place. Those that are more than blank or padded come back empty, and are listed."""
    if not ragged:
        return cells, {}
    width, rows, broken = cells.num_columns, [], {}
    for index, row in zip(ragged, _split(ragged.values(), separator, quotes)[0], strict=True):
        padded = len(row) > width and not "".join(row[width:]).strip()
        if not padded and "".join(row).strip():
            broken[index] = len(row)
        rows.append([cell or None for cell in row[:width]] if padded else [None] * width)
    extra = pa.table(list(map(list, zip(*rows, strict=True))), schema=cells.schema)
    order = np.insert(np.arange(len(cells)), list(ragged) - np.arange(len(rows)), len(cells) + np.arange(len(rows)))
    wide = pa.schema(dict.fromkeys(cells.column_names, pa.large_string()))  # `take` joins a column's chunks
    return pa.concat_tables([cells, extra]).cast(wide).take(order), broken


def _line_spans(cells: pa.Table, ragged: dict[int, str], broken: dict[int, int]) -> NDArray[np.int64]:
    """How many lines each row takes."""
    spans = np.ones(len(cells), np.int64)
    for column in cells.columns:
        if any(b"\n" in chunk.buffers()[2].to_pybytes() for chunk in column.chunks if chunk.buffers()[2]):
            spans += pc.count_substring(column, "\n").fill_null(0).to_numpy()
    for index in broken:
        spans[index] += ragged[index].count("\n")
    return spans

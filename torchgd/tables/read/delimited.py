"""Splitting the parts of a CSV file into cells, with Arrow, once its dialect is known."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchgd.runtime.limits import parts_at_once
from torchgd.runtime.parallel import thread_count
from torchgd.tables.messages import option
from torchgd.tables.read.cells import Mask, has_character
from torchgd.tables.read.column import STRAY_SHARE, Rows
from torchgd.tables.read.dialect import Dialect, sniff_dialect, split_lines, standard_parts
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.files import MAX_ROW_BYTES, Part, end_of_lines, too_long
from torchgd.tables.read.heading import index_columns, is_filled
from torchgd.tables.read.schema import Reading, Schema
from torchgd.tables.read.table import Batches, Table
from torchgd.tables.read.tidying import tidy


def open_delimited(source: str, parts: Iterable[Part], reading: Reading) -> Batches[Table]:
    """A table for each of the parts, which it must be possible to go through again."""
    file_notes = FileNotes()
    dialect = sniff_dialect(source, parts, reading, file_notes)
    header = dialect.heading.header
    index = index_columns(header, dialect.names)
    schema = Schema(source, "delimited", reading, has_header=bool(header), separator=dialect.separator, index=index)
    return Batches(partial(_tables, parts, dialect, schema, file_notes), f"{source} has no rows of data")


def _tables(parts: Iterable[Part], dialect: Dialect, schema: Schema, file_notes: FileNotes) -> Iterator[Table]:
    rows_read = 0
    rows_broken = 0
    first_broken = ""
    for part in standard_parts(schema.source, parts, dialect.separator, dialect.quotes):
        table, fault = _table(part, dialect, schema, file_notes)
        rows_read += len(table)
        rows_broken += len(table.broken)
        first_broken = first_broken or fault
        # If most rows so far are broken, the rest need not be read.
        if rows_broken > max(1, (STRAY_SHARE if part.ends_file else 0.5) * rows_read):
            raise ValueError(
                f"{first_broken}, and {rows_broken:,} of {rows_read:,} rows are uneven. Put cells that hold "
                f"{dialect.separator!r} in quotation marks, or name another separator with " + option("separator")
            )
        table = tidy(table, dialect.heading, partial(_is_written, table, part))
        if len(table):
            yield table


def _table(part: Part, dialect: Dialect, schema: Schema, file_notes: FileNotes) -> tuple[Table, str]:
    """The part's rows, and what is wrong with the first broken one."""
    skipped = max(0, dialect.heading.start - part.before)
    body = pa.py_buffer(part.text)[end_of_lines(part.text, skipped) :]
    dialect = dialect._replace(quotes=dialect.quotes and b'"' in part.text)  # Arrow is quicker without them
    try:
        cells, ragged = _parse(body, dialect)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{too_long(schema.source)} ({error})") from error
    cells, broken = _with_ragged_rows(cells, ragged, dialect) if ragged else (cells, {})

    spans = np.ones(len(cells), np.int64)  # the lines that each row takes
    for column in cells.columns if dialect.quotes else ():
        if has_character(column, "\n"):
            spans += pc.count_substring(column, "\n").fill_null(0).to_numpy()
    for index in broken:
        spans[index] += ragged[index].count("\n")
    places = part.before + skipped + 1 + np.cumsum(spans) - spans
    columns = dict(zip(dialect.names, cells.columns, strict=True))
    table = Table(schema, columns, places, np.array(list(broken), np.intp), file_notes=file_notes)
    table.note(np.flatnonzero(spans > 1), "a quoted cell runs over several lines, which make one row")
    if not broken:
        return table, ""
    fault = f"{broken[min(broken)]} field(s) where the table has {len(columns)}"
    table.note(table.broken, f"malformed and not used: {fault}", topic="malformed")
    return table, f"{table.where(min(broken))}: {fault}"


def _is_written(table: Table, part: Part, rows: Rows) -> Mask:
    """Whether each of these rows has separators or quotation marks, and so is more than a blank line."""
    lines = part.text.split(b"\n")
    return np.array([bool(lines[place - part.before - 1].strip(b" ")) for place in table.places[rows]])


def _parse(body: pa.Buffer, dialect: Dialect) -> tuple[pa.Table, dict[int, str]]:
    """The rows that have a field for each name, as text; and the others' lines, by their index."""
    types = pa.schema(dict.fromkeys(dialect.names, pa.string()))
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    def read(use_threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=dialect.names, use_threads=use_threads, block_size=MAX_ROW_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.quotes else False,
                newlines_in_values=dialect.quotes,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False
            ),
        )

    if not body.size:
        return types.empty_table(), ragged
    if body.size > MAX_ROW_BYTES and min(thread_count(), parts_at_once()) > 1:
        with suppress(pa.ArrowInvalid):  # with threads, Arrow cannot tell which row is ragged
            return read(use_threads=True), ragged
    return read(use_threads=False), ragged


def _with_ragged_rows(cells: pa.Table, ragged: dict[int, str], dialect: Dialect) -> tuple[pa.Table, dict[int, int]]:
    """Put the ragged rows back in place. Those that are more than blank or padded are broken, and come back empty.

    Returns:
        All the rows, and the number of fields in each broken one, by its index.
    """
    width = cells.num_columns
    rows: list[list[str | None]] = []
    broken = {}
    for index, row in zip(ragged, split_lines(ragged.values(), dialect.separator, dialect.quotes)[0], strict=True):
        if len(row) > width and not is_filled(row[width:]):
            rows.append([cell or None for cell in row[:width]])
            continue
        rows.append([None] * width)
        if is_filled(row):
            broken[index] = len(row)
    extra = pa.table(list(map(list, zip(*rows, strict=True))), schema=cells.schema)
    order = np.insert(np.arange(len(cells)), list(ragged) - np.arange(len(rows)), len(cells) + np.arange(len(rows)))
    wide = pa.schema(dict.fromkeys(cells.column_names, pa.large_string()))  # `take` joins a column's chunks
    return pa.concat_tables([cells, extra]).cast(wide).take(order), broken

"""LIBSVM files: a label and then index:value pairs on each line."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchgd.runtime.limits import parts_at_once
from torchgd.runtime.parallel import map_on_threads, read_ahead
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.files import Part, count_of, first_lines, joined_parts
from torchgd.tables.read.schema import LABEL, Schema
from torchgd.tables.read.table import Batches, Table

JOINED_PARTS = 4  # make a batch: numbers need less memory than words, and fewer batches mean fewer thread switches
MAX_INDEX = 100_000_000
LARGEST = float(np.finfo(np.float32).max)
LABEL_WEIGHTS = "If the lines begin with label:weight, remove the weights, which torchgd does not read"
_LINE = re.compile(r"\s*(?:[^\s:;]+\s+)?(?:qid:\d+\s+)?-?\d+:[^\s:;,]+(?:\s+[^\s:]+:\S+)*\s*")
_ENDS_IN_A_TIME = re.compile(r"(?:[^\s:]+\t|[^\s:]*[^\s\d:.+-][^\s:]* |\S+-\S+ |)\d\d?:[0-5]\d(?:\.\d+)?\s*")


def is_libsvm(text: bytearray) -> bool:
    """Whether the first line and most others have index:value pairs, not counting lines that may be a label alone."""
    lines = [line.partition("#")[0] for line in first_lines(text)]
    lines = [line for line in lines if not re.fullmatch(r"\s*[\d.eE+-]*\s*", line)]
    matches = [bool(_LINE.fullmatch(line)) for line in lines]
    return 2 * sum(matches) > len(matches) and ":" in lines[0] and not all(map(_ENDS_IN_A_TIME.fullmatch, lines))


def has_long_values(matrix: sparse.csr_matrix) -> bool:
    """Whether float32 would lose whole units of some values, as it would seconds of a timestamp."""
    largest = max(matrix.data.max(initial=0), -matrix.data.min(initial=0))
    return bool(largest * np.finfo(np.float32).eps >= 2)


def open_libsvm(parts: Iterable[Part], schema: Schema) -> Batches[Table]:
    """Tables with the one column "label", empty on lines that have none, and a `matrix`."""
    file_notes = FileNotes()
    return Batches(
        lambda: filter(len, _tables(_longer(parts), schema, file_notes)), f"{schema.source} has no rows of data"
    )


def _longer(parts: Iterable[Part]) -> Iterator[Part]:
    """The first stays as it is, since the memory that a file will need is judged by it."""
    parts = iter(parts)
    yield next(parts)
    yield from joined_parts(parts, JOINED_PARTS)


def _tables(parts: Iterable[Part], schema: Schema, file_notes: FileNotes) -> Iterator[Table]:
    parts = iter(parts)
    first = _parse(next(parts), schema, file_notes)
    float32 = schema.reading.float32
    if float32 is None:
        float32 = len(first.columns[LABEL].unique()) <= 2

    def narrowed(table: Table) -> Table:
        if float32:
            matrix = cast(sparse.csr_matrix, table.matrix)
            matrix.data = matrix.data.astype(np.float32)
        return table

    yield narrowed(first)
    yield from map_on_threads(lambda part: narrowed(_parse(part, schema, file_notes)), parts, parts_at_once())


def read_whole_libsvm(parts: Iterable[Part], schema: Schema) -> Table:
    """One table. Reading, parsing and appending overlap, and the text is never in memory at once."""
    labels, places, lengths = [], [], [[0]]
    values, indices = bytearray(), bytearray()
    width = 0
    for table in read_ahead(_tables(_longer(parts), schema, FileNotes())):
        matrix = cast(sparse.csr_matrix, table.matrix)
        labels += table.columns[LABEL].chunks
        places.append(table.places)
        lengths.append(np.diff(matrix.indptr))
        values += matrix.data.data
        indices += matrix.indices.data
        width = max(width, matrix.shape[1])
    ends = np.concatenate(lengths).cumsum()
    entries = np.frombuffer(values, matrix.dtype), np.frombuffer(indices, np.int32)
    matrix = sparse.csr_matrix((*entries, ends), (len(ends) - 1, width))
    return Table(schema, {LABEL: pa.chunked_array(labels)}, np.concatenate(places), matrix=matrix)


def _parse(part: Part, schema: Schema, file_notes: FileNotes) -> Table:
    """The labels stay text, as in any other table."""
    from torchgd.tables.read.libsvm_scanner import scan_libsvm  # Numba is slow to import, and only these files need it

    text, entries = np.frombuffer(part.text, np.uint8), count_of(":", part.text)
    values, indices, letters = np.empty(entries), np.empty(entries, np.int32), np.empty(len(text), np.uint8)
    rows = np.zeros((count_of("\n", part.text) + 1, 3), np.int64)
    count, fault = scan_libsvm(text, MAX_INDEX, LARGEST, values, indices, letters, rows)
    if fault >= 0:
        line = part.before + part.text.count(b"\n", 0, fault) + 1
        pair = bytes(part.text[fault : part.text.index(b"\n", fault)]).split()[0].decode()
        raise ValueError(f"{schema.source}, line {line}, at {pair[:40]!r}: {_fault_of(pair)}")
    lines, ends, label_ends = rows[: count + 1].T.copy()
    buffers = map(pa.py_buffer, (label_ends, letters[: label_ends[-1]].copy()))
    labels = pa.chunked_array([pa.LargeStringArray.from_buffers(count, *buffers)])
    values, indices = values[: ends[-1]], indices[: ends[-1]]
    matrix = sparse.csr_matrix((values, indices, ends), (count, indices.max(initial=0) + 1))
    table = Table(schema, {LABEL: labels}, part.before + lines[1:], matrix=matrix, file_notes=file_notes)
    if not matrix.has_canonical_format:  # some line's indices do not rise
        matrix.sum_duplicates()
        if len(shorter := np.flatnonzero(matrix.indptr[1:] < rows[1 : count + 1, 1])):
            raise ValueError(f"{table.where(shorter[0])}: has the same index twice. {LABEL_WEIGHTS}")
    if (row := pc.index(pc.match_substring(labels, ","), True).as_py()) >= 0:
        raise ValueError(f"{table.where(row)}: {table.cell(row, LABEL)} is several labels, and a row can have one")
    return table


def _fault_of(pair: str) -> str:
    index, _, value = pair.partition(":")
    with suppress(ValueError):
        if int(index) > MAX_INDEX:
            return f"the limit for a feature index is {MAX_INDEX:,}. Number the features from 1, without gaps"
        if not abs(float(value)) <= LARGEST:
            return "a value must be a finite number below 3.4e38"
        if int(index) < 0:
            return f"an index cannot be negative. {LABEL_WEIGHTS}"
    return "expected index:value pairs"

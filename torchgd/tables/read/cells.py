"""Quick questions about Arrow's cells of text: which are empty, and what characters they hold."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.tables.read import numbers
from torchgd.tables.read.spelling import MISSING

Mask = NDArray[np.bool_]


def is_word(cell: str) -> bool:
    return not numbers.is_number(cell) and cell.strip().lower() not in MISSING


def is_text(cells: pa.ChunkedArray) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def blank_cells(text: pa.ChunkedArray) -> Mask:
    return ~as_mask(pc.and_not(pc.not_equal(text, ""), pc.utf8_is_space(text)))


def contains(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Whether the cells' joined text has a match, which is far quicker to find than one in each cell."""
    for offsets, text in text_buffers(cells):
        ends = pa.py_buffer(offsets[[0, -1]].astype(np.int64))
        joined = pa.LargeStringArray.from_buffers(1, ends, pa.py_buffer(text))
        if pc.match_substring_regex(joined, pattern)[0].as_py():
            return True
    return False


def has_character(cells: pa.ChunkedArray, character: str) -> bool:
    """The same for one ASCII character, and quicker still."""
    return any((text[offsets[0] : offsets[-1]] == ord(character)).any() for offsets, text in text_buffers(cells))


def may_begin_with_zeros(cells: pa.ChunkedArray) -> bool:
    """Whether a cell of several characters begins with a zero, or with white space."""
    for offsets, text in text_buffers(cells):
        firsts = text[offsets[:-1][offsets[1:] - offsets[:-1] > 1]]
        if ((firsts == ord("0")) | (firsts <= ord(" "))).any():
            return True
    return False


def text_buffers(cells: pa.ChunkedArray) -> Iterator[tuple[NDArray[np.integer], NDArray[np.uint8]]]:
    """For each chunk of text: where its cells begin and end, and its bytes."""
    for chunk in filter(len, cells.chunks):
        _, offsets, text = chunk.buffers()
        dtype: type[np.integer] = np.int32 if pa.types.is_string(chunk.type) else np.int64
        ends = np.frombuffer(offsets, dtype, chunk.offset + len(chunk) + 1)[chunk.offset :]
        yield ends, np.frombuffer(text or b"", np.uint8)


def as_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def filled_cells(text: pa.Array | pa.ChunkedArray) -> Mask:
    """Those that are neither empty nor a word for "missing"."""
    is_word_for_missing = pc.is_in(pc.ascii_lower(pc.utf8_trim_whitespace(text)), pa.array(MISSING, text.type))
    return pc.and_not(text.is_valid(), is_word_for_missing).to_numpy(zero_copy_only=False)


def without_missing(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)), None, cells)

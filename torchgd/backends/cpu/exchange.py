"""Traced loops that pass a block's scores or slopes from one part to the others.

A part posts them in a mailbox of its own, the parts meet, and then each collects what it needs. A mailbox has two
halves, which are written after even and after odd numbers of meetings, so that none is written while it is read.

Between cores that share no cache, a line takes as long as from memory. So a message has no gaps, and all its lines
are asked for before any is used.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.records import RowBlock, row_range
from torchgd.runtime.jit.records import Reals, Word
from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, loop, register_lanes


class Transfer(NamedTuple):
    """Some rows and columns of a part's own scores, and the message that holds them, row after row."""

    share: Word  # of the block's rows,
    shares: Word  # of so many
    columns: Word  # whole vectors
    own: Reals
    pitch: Word
    message: Reals  # in the mailbox's first half
    half: Word  # elements from one half of the mailbox to the other
    adds: Word = 0  # whether what is collected adds to the part's own, or replaces them


def _vectors(transfer: Transfer, block: RowBlock, posting: bool) -> Iterator[tuple[Pointer, Pointer]]:
    """The place of each vector in the part's own scores, and in the message."""
    meetings = block.meetings if posting else block.meetings - 1
    dtype = transfer.own.dtype
    message = transfer.message + (meetings & 1) * transfer.half
    start, stop = row_range(transfer.share, transfer.shares, block.size)
    for at in loop(start * transfer.columns, stop * transfer.columns, LINE_BYTES // dtype.itemsize):
        (message + at).prefetch(write=posting)
    for i in loop(start, stop):
        for column in loop(0, transfer.columns, register_lanes(dtype)):
            yield transfer.own + i * transfer.pitch + column, message + i * transfer.columns + column


def post(dtype: np.dtype, transfer_at: Value, block_at: Value) -> None:
    """Before a meeting: copy the columns to the mailbox."""
    transfer = transfer_at.read(Transfer, dtype=dtype)
    block = block_at.read(RowBlock)
    for own, posted in _vectors(transfer, block, posting=True):
        posted.store(own.load(register_lanes(dtype)))


def collect(dtype: np.dtype, transfer_at: Value, block_at: Value) -> None:
    """After the meeting: fetch the columns from the mailbox."""
    transfer = transfer_at.read(Transfer, dtype=dtype)
    block = block_at.read(RowBlock)
    for own, posted in _vectors(transfer, block, posting=False):
        own.add(posted.load(register_lanes(dtype)), afresh=transfer.adds == 0)

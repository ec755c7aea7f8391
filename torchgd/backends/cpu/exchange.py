"""Traced loops that pass a block's scores or slopes from one part to the others.

A part posts them in a mailbox of its own, the parts meet, and then each collects what it needs. A mailbox has two
halves, which are written after even and after odd numbers of meetings, so that none is written while it is read.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.records import Block
from torchgd.runtime.jit.records import Reals, Word
from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, loop, register_lanes


class Transfer(NamedTuple):
    """Some columns of a part's own scores, and where they lie in a mailbox."""

    columns: Word
    own: Reals
    mailbox: Reals
    pitch: Word  # of both
    half: Word  # elements from one half of the mailbox to the other
    adds: Word = 0  # whether what is collected adds to the part's own, or replaces them


def _places(transfer: Transfer, block: Block, meetings: Value, step: int) -> Iterator[tuple[Pointer, Pointer]]:
    """Places in the part's own scores, so far apart, each with its place in the mailbox."""
    mailbox = transfer.mailbox + (meetings & 1) * transfer.half
    for column in loop(0, transfer.columns, step):
        for i in loop(0, block.size):
            yield transfer.own + i * transfer.pitch + column, mailbox + i * transfer.pitch + column


def post(dtype: np.dtype, transfer_at: Value, block_at: Value) -> None:
    """Before a meeting: copy the columns to the mailbox."""
    transfer, block, lanes = transfer_at.read(Transfer, dtype=dtype), block_at.read(Block), register_lanes(dtype)
    for _, posted in _places(transfer, block, block.meetings, LINE_BYTES // dtype.itemsize):
        posted.prefetch(write=True)  # the other threads hold copies
    for own, posted in _places(transfer, block, block.meetings, lanes):
        posted.store(own.load(lanes))


def collect(dtype: np.dtype, transfer_at: Value, block_at: Value) -> None:
    """After the meeting: fetch the columns from the mailbox."""
    transfer, block, lanes = transfer_at.read(Transfer, dtype=dtype), block_at.read(Block), register_lanes(dtype)
    for own, posted in _places(transfer, block, block.meetings - 1, lanes):
        own.add(posted.load(lanes), afresh=transfer.adds == 0)

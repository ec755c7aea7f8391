"""The records through which Python hands a run of steps to the kernels. An absent array or kernel is 0."""

from typing import NamedTuple

import numpy as np

from torchgd.runtime.jit.records import Doubles, Integers, Reals, Word
from torchgd.runtime.jit.simd import Pointer, Value, Variable, when


class Job(NamedTuple):
    """A run of steps. Step i takes sizes[i] rows from order[starts[i]] on, a block at a time."""

    parts: Word  # an array of `ThreadPart`
    part_count: Word
    threads: Word
    meetings: Word  # that each part comes to, in all the steps
    block_size: Word
    steps: Word
    order: Integers
    order_size: Word
    starts: Integers
    sizes: Integers
    losses: Doubles  # zeros, with a row for each part and a column for each step
    counters: Integers  # zeros, in which the threads keep track of each part's progress


class ThreadPart(NamedTuple):
    """The work of one thread at a time: a program of calls, for one share of each batch's rows."""

    calls: Word  # an array of `Call`
    block_calls: Word  # so many of them are made for each block, and the others after a batch's last block
    call_count: Word
    shard: Word
    shards: Word


class Call(NamedTuple):
    """`kernel(record, block)`, which returns a term of the step's loss, or 0."""

    kernel: Word
    record: Word


MEETING = Call(kernel=0, record=0)  # no part goes on until all have come this far


class RowBlock(NamedTuple):
    """The rows that a part works on together."""

    rows: Integers  # their numbers, within the job's order
    size: Word
    step: Word
    batch_size: Word
    done: Word  # rows of the part's share of the batch that came before. If none, the gradient starts from zero
    left: Word  # rows of that share from here on
    visible: Word  # entries of the order from here on
    meetings: Word  # that the job has had so far

    def upcoming(self, i: Value) -> Value:
        """For prefetching: the row that the part will take so far on, which may be in its share of the next batch."""
        for_other_shards = self.batch_size - self.done - self.left
        return self.rows[(i < self.left).choose(i, i + for_other_shards).at_most(self.visible - 1)]


def row_range(share: Value, shares: Value, rows: Value) -> tuple[Value, Value]:
    """The start and the stop of one share of so many rows. The first share always has a row, and others may not."""
    start, stop = Variable(rows.like(0)), Variable(rows)
    with when(shares > 1):  # divisions are slow enough to matter to the smallest steps
        start.set((rows * share + shares - 1) // shares)
        stop.set((rows * (share + 1) + shares - 1) // shares)
    return start.value, stop.value


class Layer(NamedTuple):
    """A part's share of a layer: the weights of some outputs for some features."""

    # Its features of the rows. Packed row i is the entries starts[i] up to stops[i].
    X: Reals
    features: Word
    row_stride: Word  # elements from one dense row to the next

    weight: Reals
    weight_stride: Word  # elements from one output's weights to the next's, or one feature's, as they lie
    width: Word  # in outputs
    scores: Reals  # of a block, and then their slopes
    pitch: Word  # elements from one row's scores to the next row's

    own_rows: Integers = 0  # 0, 1, 2, …, if X is not the data but a block that another layer has written
    columns: Word = 0
    starts: Integers = 0
    stops: Integers = 0

    weight_gradient: Reals = 0
    weight_size: Word = 0
    scale: Doubles = 0  # the true weights are the stored ones times this: see `packed.update_touched`
    bias: Reals = 0
    bias_gradient: Reals = 0
    updates: Word = 0  # four of `UpdateCall`: for the weight, its average, the bias and its average
    scratch: Word = 0

    # What the last layer's scores are compared with: each row's class index, or its targets from `first_output` on.
    y: Word = 0
    y_stride: Word = 0  # in bytes
    has_classes: Word = 0
    first_output: Word = 0
    row_weights: Reals = 0
    mean: Word = 0  # whether a batch's loss is divided by its number of rows
    loss_share: Word = 0  # the part compares this share of each block's rows,
    loss_shares: Word = 1  # of so many

    @property
    def dtype(self) -> np.dtype:
        return self.scores.dtype

    @property
    def reads_data(self) -> Value:
        """Whether this is the first layer."""
        return self.own_rows.address == 0

    def dense_row(self, row: Value) -> Pointer:
        return self.X + row * self.row_stride

    def scores_of(self, i: Value) -> Pointer:
        """Of the block's row i."""
        return self.scores + i * self.pitch

    def own_block(self, block: RowBlock) -> RowBlock:
        """The block, with its rows numbered as they are in this layer's X."""
        rows = self.reads_data.choose(block.rows.address, self.own_rows.address).pointer(np.int64)
        return block._replace(rows=rows, visible=self.reads_data.choose(block.visible, block.size))


class UpdateCall(NamedTuple):
    """An update that a part makes at each step."""

    tensors: Word  # the addresses of what is updated, and of its state
    gradient: Word
    size: Word
    t: Word  # the step number of the job's first step
    settings: Word
    settings_stride: Word  # bytes from one step's settings to the next's; 0 when they stay the same

"""The records through which Python hands a run of steps to the kernels. An absent array or kernel is 0."""

from typing import NamedTuple

import numpy as np

from torchgd.runtime.jit.records import Doubles, Integers, Reals, Word
from torchgd.runtime.jit.simd import Pointer, Value


class Job(NamedTuple):
    """A run of steps. Step i takes sizes[i] rows from order[starts[i]] on, a block at a time."""

    parts: Word  # an array of `Part`
    part_count: Word
    threads: Word
    score: Word  # these three kernels take a `Part` and a `Block`
    compare: Word
    accumulate: Word
    update: Integers  # a kernel for each of a part's `updates`, which takes that record and the step
    block_size: Word
    blocks: Word  # in all the steps
    steps: Word
    order: Integers
    order_size: Word
    starts: Integers
    sizes: Integers
    losses: Doubles  # out: a row for each part and a column for each step
    counters: Integers  # zeros, through which threads wait for each other


class Part(NamedTuple):
    """One thread's work: the weights of some outputs for some features, and one share of each batch's rows."""

    # Its features of the rows. Packed row i is the entries starts[i] up to stops[i].
    X: Reals
    columns: Word
    starts: Integers
    stops: Integers
    features: Word
    row_stride: Word  # elements from one dense row to the next

    # What the scores are compared with: a class index for each row, or else its targets from `first_output` on.
    y: Word
    y_stride: Word  # in bytes
    has_classes: Word
    row_weights: Reals
    mean: Word  # whether a batch's loss is divided by its number of rows

    first_output: Word
    width: Word  # in outputs
    shard: Word
    shards: Word

    weight: Reals
    weight_gradient: Reals
    weight_size: Word
    output_stride: Word  # elements from one output's weights to the next's
    scale: Doubles  # the true weights are the stored ones times this: see `packed.update_touched`
    bias: Reals
    bias_gradient: Reals
    weight_shard_stride: Word  # elements from one shard's gradient to the next shard's
    bias_shard_stride: Word
    updates: Word  # four of `UpdateCall`: for the weight, its average, the bias and its average

    scores: Reals  # of a block, and then its slopes. Two blocks of partial scores follow, if the features are split
    pitch: Word  # elements from one row's scores to the next row's: the width, rounded up to whole vectors
    scratch: Word

    @property
    def dtype(self) -> np.dtype:
        return self.scores.dtype

    def dense_row(self, row: Value) -> Pointer:
        return self.X + row * self.row_stride

    def scores_of(self, i: Value) -> Pointer:
        """Of the block's row i."""
        return self.scores + i * self.pitch


class Block(NamedTuple):
    """The rows that a part works on together."""

    rows: Integers  # their numbers, within the job's order
    size: Word
    step: Word
    batch_size: Word
    done: Word  # rows of the part's share of the batch that came before. If none, the gradient starts from zero
    left: Word  # rows of that share from here on
    visible: Word  # entries of the order from here on

    def upcoming(self, i: Value) -> Value:
        """For prefetching: the row that the part will take so far on, which may be in its share of the next batch."""
        for_other_shards = self.batch_size - self.done - self.left
        return self.rows[(i < self.left).choose(i, i + for_other_shards).at_most(self.visible - 1)]


class UpdateCall(NamedTuple):
    """An update that a part makes at each step."""

    tensors: Word  # the addresses of what is updated, and of its state
    gradient: Word
    size: Word
    t: Word  # the step number of the job's first step
    settings: Word
    settings_stride: Word  # bytes from one step's settings to the next's; 0 when they stay the same

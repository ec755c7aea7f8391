"""The records through which Python hands a run of steps to the kernels. Every field is an integer or an address."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torchgd.jit.simd import Value

Word: TypeAlias = Any  # an int where Python fills a record in, and a `Value` where traced code reads it


class RowArrays(NamedTuple):
    """A part's features of the training rows. Packed row i is the entries starts[i] up to stops[i]."""

    features: Word
    stride: Word  # elements from one dense row to the next
    values: Word
    columns: Word = 0
    starts: Word = 0
    stops: Word = 0


class Labels(NamedTuple):
    """What the scores are compared with: class indices, or else a matrix of targets. Absent arrays are 0."""

    outputs: Word
    classes: Word
    targets: Word
    weights: Word
    mean: Word  # whether a batch's loss is divided by its number of rows


class Part(NamedTuple):
    """One thread's work: a block of the weights, and of each batch's rows one share out of `shards`."""

    rows: Word
    labels: Word
    first: Word  # output
    width: Word  # in outputs
    pitch: Word  # elements from one row's scores to the next row's: the width, rounded up to whole vectors
    shard: Word
    shards: Word
    weight: Word
    weight_gradient: Word
    bias: Word
    bias_gradient: Word
    scores: Word  # of one block of rows; the loss kernel replaces them with the slopes
    partial_scores: Word  # two blocks of them, for the parts that have the other features to read
    scratch: Word
    output_stride: Word  # elements from one output's weights to the next's
    weight_size: Word
    weight_stride: Word  # elements from one shard's gradient to the next shard's
    bias_stride: Word


class UpdateCall(NamedTuple):
    """One call to an update kernel that a part makes at each step."""

    kernel: Word
    tensors: Word
    gradient: Word
    size: Word  # in elements; 0 for a kernel that takes the part and the batch's rows instead of these last two


class Schedule(NamedTuple):
    """The step number and settings of one `UpdateCall` of each part, over the run of steps."""

    t: Word
    settings: Word
    stride: Word  # bytes from one step's settings to the next's; 0 when they stay the same


class Job(NamedTuple):
    """A run of steps. Step i takes sizes[i] rows from order[starts[i]] on, a block at a time."""

    parts: Word
    part_count: Word
    differentiate: Word  # a kernel, which may do without the next three
    score: Word
    compare: Word
    accumulate: Word  # 0 where the weight's update works from the rows
    block: Word  # in rows
    updates: Word  # a matrix of `UpdateCall`, a row for each block of the weights
    update_count: Word  # in a row
    schedules: Word
    order: Word
    starts: Word
    sizes: Word
    scales: Word  # a double for each step, by which the stored weights are multiplied (see lazy_decay)
    losses: Word  # out: a matrix of doubles, a row for each part and a column for each step
    counters: Word  # zeros, through which threads wait for each other
    scale_stride: Word  # in bytes; 0 when they stay the same
    threads: Word
    order_size: Word
    steps: Word
    blocks: Word  # of rows, in all the steps


def upcoming(order_at: Value, visible: Value, left: Value, skip: Value) -> Callable[[Value], Value]:
    """A traced function from a distance to the row that a thread will take that far on, for prefetching.

    Args:
        visible: how many entries of the order may be read.
        left, skip: after this many rows, so many belong to other shards.
    """
    order = order_at.pointer(np.int64)
    return lambda i: order[(i < left).choose(i, i + skip).at_most(visible - 1)]

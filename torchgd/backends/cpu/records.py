"""The records through which Python hands a run of steps to the kernels. Every field is an integer or an address."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchgd.jit.simd import Value


class RowArrays(NamedTuple):
    """A part's features of the training rows. Packed row i is the entries starts[i] up to stops[i]."""

    features: int
    stride: int  # elements from one dense row to the next
    values: int
    columns: int = 0
    starts: int = 0
    stops: int = 0


class Labels(NamedTuple):
    """What the scores are compared with: class indices, or else a matrix of targets. Absent arrays are 0."""

    outputs: int
    classes: int
    targets: int
    weights: int
    mean: int  # whether a batch's loss is divided by its number of rows


class Part(NamedTuple):
    """One thread's work: a block of the weights, and of each batch's rows one share out of `shards`."""

    rows: int
    labels: int
    first: int  # output
    width: int  # in outputs
    pitch: int  # elements from one row's scores to the next row's: the width, rounded up to whole vectors
    shard: int
    shards: int
    weight: int
    weight_gradient: int
    bias: int
    bias_gradient: int
    scores: int  # of one block of rows; the loss kernel replaces them with the slopes
    partial_scores: int  # two blocks of them, for the parts that have the other features to read
    scratch: int
    output_stride: int  # elements from one output's weights to the next's
    weight_size: int
    weight_stride: int  # elements from one shard's gradient to the next shard's
    bias_stride: int


class UpdateCall(NamedTuple):
    """One call to an update kernel that a part makes at each step."""

    kernel: int
    tensors: int
    gradient: int
    size: int  # in elements; 0 for a kernel that takes the part and the batch's rows instead of these last two


class Schedule(NamedTuple):
    """The step number and settings of one `UpdateCall` of each part, over the run of steps."""

    t: int
    settings: int
    stride: int  # bytes from one step's settings to the next's; 0 when they stay the same


class Job(NamedTuple):
    """A run of steps. Step i takes sizes[i] rows from order[starts[i]] on, a block at a time."""

    parts: int
    part_count: int
    differentiate: int  # a kernel, which may do without the next three
    score: int
    compare: int
    accumulate: int  # 0 where the weight's update works from the rows
    block: int  # in rows
    updates: int  # a matrix of `UpdateCall`, a row for each block of the weights
    update_count: int  # in a row
    schedules: int
    order: int
    starts: int
    sizes: int
    scales: int  # a double for each step, by which the stored weights are multiplied (see lazy_decay)
    losses: int  # out: a matrix of doubles, a row for each part and a column for each step
    counters: int  # zeros, through which threads wait for each other
    scale_stride: int  # in bytes; 0 when they stay the same
    threads: int
    order_size: int
    steps: int
    blocks: int  # of rows, in all the steps


def upcoming(order_at: Value, visible: Value, left: Value, skip: Value) -> Callable[[Value], Value]:
    """A traced function from a distance to the row that a thread will take that far on, for prefetching.

    Args:
        visible: how many entries of the order may be read.
        left, skip: after this many rows, so many belong to other shards.
    """
    order = order_at.pointer(np.int64)
    return lambda i: order[(i < left).choose(i, i + skip).at_most(visible - 1)]

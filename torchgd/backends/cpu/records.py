"""The records through which Python hands a run of steps to the epoch kernels. Every field is an integer."""

from typing import NamedTuple


class RowArrays(NamedTuple):
    """The training data. Dense rows need `values` alone; packed row i is entries starts[i] up to stops[i]."""

    features: int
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
    """One thread's work: a range of outputs, and of each batch's rows one share out of `shards`."""

    rows: int
    labels: int
    first: int
    width: int
    pitch: int  # elements from one row's scores to the next row's: the width, rounded up to whole vectors
    shard: int
    shards: int
    weight: int
    weight_gradient: int
    bias: int
    bias_gradient: int
    scores: int  # of one block of rows; the loss kernel replaces them with the slopes
    scratch: int
    weight_size: int
    weight_stride: int  # elements from one shard's gradient to the next shard's
    bias_stride: int


class Change(NamedTuple):
    """One call to an update kernel that a part makes at each step."""

    kernel: int
    tensors: int
    gradient: int
    size: int  # in elements; 0 for a kernel that takes the part and the batch's rows instead of these last two


class Schedule(NamedTuple):
    """The step number and settings of one `Change` of each part, over the run of steps."""

    t: int
    settings: int
    stride: int  # bytes from one step's settings to the next's; 0 when they stay the same


class Job(NamedTuple):
    """A run of steps. Step i takes sizes[i] rows from order[starts[i]] on, a block at a time."""

    parts: int
    differentiate: int  # which may do without the next three
    score: int
    compare: int
    accumulate: int  # 0 where the weight's update works from the rows
    block: int
    changes: int  # a matrix of `Change`, a row for each range of outputs
    change_count: int  # in a row
    schedules: int
    order: int
    starts: int
    sizes: int
    factors: int  # a double for each step, by which the stored weights are multiplied
    losses: int  # out: a matrix of doubles, a row for each part and a column for each step
    counters: int  # zeros, through which the threads of a sharded job take turns
    factor_stride: int  # in bytes; 0 when they stay the same
    part_count: int
    threads: int
    order_size: int
    steps: int

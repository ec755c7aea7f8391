"""The ways to lay out a problem: which to use, and how to split it between threads."""

from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.cpu import dense_by_feature, dense_by_output, one_output, packed, slopes, training_loop
from torchgd.backends.cpu.records import RowArrays
from torchgd.backends.cpu.workspace import Shape, round_up
from torchgd.backends.operands import LinearProblem, Memo
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.rules import Update
from torchgd.jit.compiler import Stage
from torchgd.jit.simd import VECTOR_BYTES, lanes_of
from torchgd.jit.threads import available_threads
from torchgd.matrix.packing import pack_rows

CACHE_BYTES = 384 << 10  # what a core can count on keeping in its second-level cache
PARALLEL_WORK = 1 << 20  # multiply-adds in a fit, below which one thread is as quick
# Measured cycles: to fetch a vector of a row, to update one of weights, to pass one of a gradient to another thread and
# its weights back, and for the threads to meet.
FETCH, UPDATE, PASS, MEET = 4, 3, 60, 2800
PACKING_PASSES = 4  # packing costs about as much as this many passes save
PACKING_FEATURES = 48  # the fewest at which it pays


class Stages(NamedTuple):
    """The kernels of a step, as in `Job`, and one that updates the weights from the batch's rows, if that pays."""

    differentiate: Stage
    score: Stage | None = None
    compare: Stage | None = None
    accumulate: Stage | None = None
    from_rows: Stage | None = None


class Layout:
    """How the rows and a part's weights lie, and the kernels for that.

    Outputs do not interact, so each thread takes a range of them through many steps without waiting for another.
    The threads can also split each batch by rows, into `shards`, and then meet at every step.
    """

    rows: RowArrays
    bounds: tuple[int, ...]  # of the ranges of outputs
    width: int  # the outputs that a part has room for
    shape: Shape  # of a part's weights
    block: int
    _row_cycles: float  # of a part's arithmetic on one row, as measured
    scratch_bytes = 0
    few_touched = False  # whether a batch has far fewer entries than there are features
    single = False  # whether each step takes one row, and needs no gradient in memory

    def __init__(self, problem: LinearProblem, batch_size: int, threads: int, shards: int, entries: int) -> None:
        self._loss, self._dtype, self._features = problem.loss, numpy_dtype(problem.X.dtype), problem.X.shape[1]
        self._batch_size, self._row_entries = batch_size, entries / len(problem.X)
        self.shards, self._threads = shards, threads // shards

    def step_cycles(self) -> float:
        """An estimate, good enough to compare layouts by."""
        lanes, ranges = lanes_of(self._dtype), len(self.bounds) - 1
        row = 30 + self._row_cycles + FETCH * self._row_entries / lanes
        turns, vectors = ceil(ranges / self._threads), self.shape.size / lanes
        if self.shards == 1:
            return turns * (self._batch_size * row + UPDATE * vectors)
        meeting = MEET + ranges * vectors * (UPDATE + PASS * (self.shards - 1))
        return turns * ceil(self._batch_size / self.shards) * row + meeting

    def _split(self, outputs: int, parts: int) -> None:
        self.bounds = tuple(outputs * part // parts for part in range(parts + 1))

    def _in_blocks(self, score: Stage, accumulate: Stage | None = None, from_rows: Stage | None = None) -> Stages:
        compare = Stage(slopes.compare, (self._loss, self._dtype))
        return Stages(Stage(training_loop.differentiate, ()), score, compare, accumulate, from_rows)

    def stages(self, update: Update | None) -> Stages:
        raise NotImplementedError


class ByFeatureLayout(Layout):
    """Vectors run along the features."""

    def __init__(self, problem: LinearProblem, batch_size: int, threads: int, shards: int) -> None:
        X, outputs = problem.X, problem.outputs
        super().__init__(problem, batch_size, threads, shards, X.numel())
        self.rows, self.single = RowArrays(self._features, X.data_ptr()), batch_size == 1
        padded = round_up(self._features, lanes_of(self._dtype))
        self._group = min(lanes_of(self._dtype), 1 << (batch_size - 1).bit_length())
        row_bytes = padded * X.dtype.itemsize

        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        cached_width = max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size)
        parts = min(outputs, round_up(ceil(outputs / cached_width), self._threads))
        self._split(outputs, parts)
        self.width = ceil(outputs / parts)
        self.shape = Shape(self._features, self.width * padded, (padded, 1))
        self._row_cycles = self.width * (12 + 1.36 * padded / lanes_of(self._dtype))
        self.scratch_bytes = row_bytes if self.width == 1 else dense_by_feature.scratch_bytes(self.width)
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        block = max(CACHE_BYTES // 3 // row_bytes, 2 * self.width)
        self.block = min(dense_by_feature.MAX_BLOCK, round_up(block, dense_by_feature.TILE_ROWS))

    def stages(self, update: Update | None) -> Stages:
        if self.width == 1:
            return Stages(Stage(one_output.differentiate, (self._loss, self._dtype, self._group)))
        return self._in_blocks(
            Stage(dense_by_feature.score, (self._dtype,)), Stage(dense_by_feature.accumulate, (self._dtype,))
        )


class ByOutputLayout(Layout):
    """Vectors run across the outputs, and the rows are dense."""

    block = dense_by_output.BLOCK

    def __init__(self, problem: LinearProblem, batch_size: int, threads: int, shards: int) -> None:
        X, outputs, lanes = problem.X, problem.outputs, lanes_of(numpy_dtype(problem.X.dtype))
        super().__init__(problem, batch_size, threads, shards, X.numel())
        self.rows, vectors = RowArrays(self._features, X.data_ptr()), ceil(outputs / lanes)
        cached_vectors = max(CACHE_BYTES // (2 * VECTOR_BYTES * self._features), dense_by_output.TILE_VECTORS)
        self._split(outputs, min(vectors, round_up(ceil(vectors / cached_vectors), self._threads)))
        self.width = round_up(ceil(outputs / (len(self.bounds) - 1)), lanes)
        self.shape = Shape(self._features, self._features * self.width, (1, self.width))
        self._row_cycles = self.width / lanes * (10 + 1.45 * self._features) + self._features / 2

    def stages(self, update: Update | None) -> Stages:
        return self._in_blocks(
            Stage(dense_by_output.score, (self._dtype,)), Stage(dense_by_output.accumulate, (self._dtype,))
        )


class PackedLayout(Layout):
    """Vectors run along the outputs, and a row is a list of entries.

    Args:
        arrays: the entries' values and columns, and each row's start and stop.
    """

    def __init__(self, problem: LinearProblem, batch_size: int, threads: int, shards: int, *arrays: Tensor) -> None:
        X, outputs, lanes = problem.X, problem.outputs, lanes_of(numpy_dtype(problem.X.dtype))
        super().__init__(problem, batch_size, threads, shards, int((arrays[3] - arrays[2]).sum()))
        self._arrays = arrays
        self.rows = RowArrays(self._features, *(tensor.data_ptr() for tensor in arrays))

        # A part is up to four vectors wide, and not split below one, which would save nothing.
        self._split(outputs, min(round_up(ceil(outputs / (4 * lanes)), self._threads), ceil(outputs / lanes)))
        widest = ceil(outputs / (len(self.bounds) - 1))
        self.width = min(round_up(widest, lanes), 1 << (widest - 1).bit_length())
        self.shape = Shape(self._features, self._features * self.width, (1, self.width))
        distant = self.shape.size * X.dtype.itemsize > CACHE_BYTES
        self._packing = packed.Packing(self._dtype, numpy_dtype(arrays[1].dtype), self.width, distant)
        self._row_cycles = self._row_entries * (2 + 1.5 * ceil(self.width / lanes))
        touched = batch_size * self._row_entries * max(1, lanes / self.width)
        self.few_touched = shards == 1 and 2 * touched < self._features < packed.MOST_LISTED
        # An update from the rows needs all the batch's slopes.
        self.block = batch_size if self.few_touched else 16
        self.scratch_bytes = packed.scratch_bytes(self._packing, self._features) * self.few_touched

    def stages(self, update: Update | None) -> Stages:
        score = Stage(packed.score, (self._packing,))
        if update is None:
            return self._in_blocks(score)
        if update.rests and self.few_touched:
            return self._in_blocks(score, from_rows=Stage(packed.update_touched, (self._packing, update)))
        return self._in_blocks(score, Stage(packed.accumulate, (self._packing,)))


def _non_zeros(problem: LinearProblem, passes: float) -> tuple[Tensor, ...] | None:
    """The arrays of a `PackedLayout`, if X is sparse or is worth packing."""
    X = problem.X
    if X.is_sparse_csr:
        bounds = X.crow_indices().to(torch.int64).contiguous()
        return X.values().contiguous(), X.col_indices().contiguous(), bounds[:-1], bounds[1:]
    large = X.numel() >= PARALLEL_WORK and X.shape[1] > PACKING_FEATURES
    if large and passes >= PACKING_PASSES and problem.outputs >= 4:  # fewer would leave most lanes empty
        column_type = np.uint16 if X.shape[1] <= 1 << 16 else np.uint32
        rows = (problem.memo or Memo()).get("packed", lambda: pack_rows(X.numpy(), column_type))
        return rows and tuple(map(torch.from_numpy, rows))
    return None


def choose_layout(problem: LinearProblem, batch_size: int, passes: float) -> Layout:
    """The quickest layout for about this many passes over the rows."""
    X, non_zeros = problem.X, _non_zeros(problem, passes)
    entries = X.values().numel() if X.is_sparse_csr else X.numel()
    threads = available_threads() if entries * problem.outputs * passes >= PARALLEL_WORK else 1
    splits = [(threads, shards) for shards in range(1, min(threads, batch_size) + 1)]
    layouts: list[Layout]
    if non_zeros:
        layouts = [PackedLayout(problem, batch_size, *split, *non_zeros) for split in splits]
    else:
        layouts = [ByFeatureLayout(problem, batch_size, *split) for split in splits]
        if problem.outputs > 1 and (batch_size > 1 or 2 * X.shape[1] <= layouts[0].width):
            layouts += [ByOutputLayout(problem, batch_size, *split) for split in splits]
    return min(layouts, key=Layout.step_cycles)

"""The two ways to lay out a problem, dense and packed: which to use, and how to split it between threads."""

from array import array
from math import ceil

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.cpu import dense, packed
from torchgd.backends.cpu.compiler import Stage, traced_kernel
from torchgd.backends.cpu.job import Rows
from torchgd.backends.cpu.lanes import lanes_of
from torchgd.backends.cpu.threads import available_threads, run_parts
from torchgd.backends.cpu.workspace import Shape, round_up
from torchgd.backends.operands import Problem
from torchgd.formulas.rules import Update

CACHE_BYTES = 384 << 10  # what a core can count on keeping in its second-level cache
PARALLEL_WORK = 1 << 20  # multiply-adds in a fit, below which one thread is as quick
# A thread's share of a batch is worth meeting after each step at this many entries, and adding up the gradients at
# this many for each feature. Where the outputs alone keep the threads busy, it takes far more.
SHARD_ENTRIES, SHARD_DEPTH, BUSY_FACTOR = 8192, 16, 16
NARROW_FEATURES = 48  # up to here, summing a vector's lanes costs dense rows more than their products do
PACKING_PASSES = 4  # packing costs about as much as this many passes save
PACKING_DENSITY = 0.3


class Format:
    """How the rows and a part's weights lie, and the kernels for that.

    Outputs do not interact, so each thread takes a range of them through many steps without waiting for another.
    Large batches, and those for few outputs, are split by rows instead, into `shards`, which meet at every step.
    """

    rows: Rows
    bounds: tuple[int, ...]  # of the ranges of outputs
    width: int  # the outputs that a part has room for
    shape: Shape  # of a part's weights
    block: int
    scratch_bytes = 0
    few_touched = False  # whether a batch has far fewer entries than there are features
    single = False  # whether each step takes one row, and needs no gradient in memory

    def __init__(self, problem: Problem, batch_size: int, threads: int, entries: int) -> None:
        self._dtype, self._features = problem.X.dtype, problem.X.shape[1]
        self._batch_entries = batch_size * entries / len(problem.X)
        needed = max(SHARD_ENTRIES, SHARD_DEPTH * self._features) * (BUSY_FACTOR if problem.outputs >= threads else 1)
        shards = int(min(threads, self._batch_entries // needed))
        self.shards = shards if shards == threads or shards > problem.outputs else 1
        self._threads = threads // self.shards

    def _split(self, outputs: int, parts: int) -> None:
        self.bounds = tuple(outputs * part // parts for part in range(parts + 1))

    def stages(self, update: Update | None) -> tuple[Stage, Stage | None, Stage | None]:
        """The one that scores, then either one that accumulates or one that updates the weights from the rows."""
        raise NotImplementedError


class DenseFormat(Format):
    """Vectors run along the features."""

    def __init__(self, problem: Problem, batch_size: int, threads: int) -> None:
        X, outputs = problem.X, problem.outputs
        super().__init__(problem, batch_size, threads, X.numel())
        self.rows, self.single = Rows(self._features, X.data_ptr()), batch_size == 1
        padded = round_up(self._features, lanes_of(X.dtype))
        row_bytes = padded * X.dtype.itemsize

        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        cached_width = max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size)
        parts = min(outputs, round_up(ceil(outputs / cached_width), self._threads))
        self._split(outputs, parts)
        self.width = ceil(outputs / parts)
        self.shape = Shape(self._features, self.width * padded, (padded, 1))
        self.scratch_bytes = dense.scratch_bytes(self.width)
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        block = max(CACHE_BYTES // 3 // row_bytes, 2 * self.width)
        self.block = min(dense.MAX_BLOCK, round_up(block, dense.TILE_ROWS))

    def stages(self, update: Update | None) -> tuple[Stage, Stage | None, Stage | None]:
        return Stage(dense.score, (self._dtype,)), Stage(dense.accumulate, (self._dtype,)), None


class PackedFormat(Format):
    """Vectors run along the outputs, and a row is a list of entries.

    Args:
        arrays: the entries' values and columns, and each row's start and stop; none to take all of a dense X.
    """

    def __init__(self, problem: Problem, batch_size: int, threads: int, *arrays: Tensor) -> None:
        X, outputs, lanes = problem.X, problem.outputs, lanes_of(problem.X.dtype)
        super().__init__(problem, batch_size, threads, int((arrays[3] - arrays[2]).sum()) if arrays else X.numel())
        self._arrays = arrays
        self.rows = Rows(self._features, *(tensor.data_ptr() for tensor in arrays or [X]))

        # A part is up to four vectors wide, and not split below one, which would save nothing.
        self._split(outputs, min(round_up(ceil(outputs / (4 * lanes)), self._threads), ceil(outputs / lanes)))
        widest = ceil(outputs / (len(self.bounds) - 1))
        self.width = min(round_up(widest, lanes), 1 << (widest - 1).bit_length())
        self.shape = Shape(self._features, self._features * self.width, (1, self.width))
        distant = self.shape.size * X.dtype.itemsize > CACHE_BYTES
        self._packing = packed.Packing(X.dtype, arrays[1].dtype if arrays else None, self.width, distant)
        self.few_touched = 2 * self._batch_entries * max(1, lanes / self.width) < self._features < packed.MOST_LISTED
        # An update from the rows needs all the batch's slopes.
        self.block = batch_size if self.few_touched else 16
        self.scratch_bytes = packed.scratch_bytes(self._packing, self._features) * self.few_touched

    def stages(self, update: Update | None) -> tuple[Stage, Stage | None, Stage | None]:
        score = Stage(packed.score, (self._packing,))
        if update is None:
            return score, None, None
        if update.rests and self.few_touched:
            return score, None, Stage(packed.update_touched, (self._packing, update))
        return score, Stage(packed.accumulate, (self._packing,)), None


def pack_rows(X: Tensor, column_type: type) -> tuple[Tensor, ...] | None:
    """The values, columns, starts and stops of a dense matrix's non-zeros; None if there are too many."""
    (rows, features), threads = X.shape, available_threads()
    sample = X[:: max(1, rows // 64)]
    if int(sample.count_nonzero()) > PACKING_DENSITY * sample.numel():
        return None
    capacity = ceil(rows / threads) * (int(1.5 * PACKING_DENSITY * features) + packed.UNROLL) + 2 * features
    # NumPy asks for huge pages, which are quicker to fill and to read at random. Unwritten ones take no memory.
    values = torch.from_numpy(np.empty(threads * capacity, X[:0].numpy().dtype))
    columns = torch.from_numpy(np.empty(threads * capacity, column_type))
    starts, stops = torch.full((2, rows), -1, device="cpu")
    arrays = (values, columns, starts, stops)
    job = packed.PackJob(X.data_ptr(), rows, features, threads, capacity, *(tensor.data_ptr() for tensor in arrays))
    run_parts(traced_kernel(packed.pack, X.dtype, columns.dtype), array("q", job).tobytes(), threads)
    return arrays if int(stops.min()) >= 0 else None


def choose_format(problem: Problem, batch_size: int, passes: float) -> Format:
    """The quicker format for about this many passes over the rows."""
    X, outputs = problem.X, problem.outputs
    entries = X.values().numel() if X.is_sparse_csr else X.numel()
    threads = available_threads() if entries * outputs * passes >= PARALLEL_WORK else 1
    if X.is_sparse_csr:
        bounds = X.crow_indices().to(torch.int64).contiguous()
        arrays = X.values().contiguous(), X.col_indices().contiguous(), bounds[:-1], bounds[1:]
        return PackedFormat(problem, batch_size, threads, *arrays)
    if outputs < 4:  # which would leave most lanes empty
        return DenseFormat(problem, batch_size, threads)
    if X.shape[1] <= min(NARROW_FEATURES, 3 * outputs):
        return PackedFormat(problem, batch_size, threads)
    column_type = np.uint16 if X.shape[1] <= 1 << 16 else np.uint32
    if passes >= PACKING_PASSES and entries >= PARALLEL_WORK and (non_zeros := pack_rows(X, column_type)):
        return PackedFormat(problem, batch_size, threads, *non_zeros)
    return DenseFormat(problem, batch_size, threads)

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


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Format:
    """How the rows and a part's weights lie, and the kernels for that.

    Outputs do not interact, so each thread takes a range of them through many steps without waiting for another.
    Large batches, and those for few outputs, are split by rows instead, into `shards`, which meet at every step.
    """

    rows: Rows
    bounds: list[int]  # of the ranges of outputs
    width: int  # the outputs that a part has room for
    weight_size: int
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
        self.bounds = [outputs * part // parts for part in range(parts + 1)]

    def weight_view(self, memory: Tensor, width: int) -> Tensor:
        """A part's memory as (outputs, features)."""
        raise NotImplementedError

    def stages(self, update: Update | None) -> tuple[Stage, Stage, Stage | None]:
        """Those that score and accumulate, and one that updates the weights from the batch's rows, if that pays."""
        raise NotImplementedError


class DenseFormat(Format):
    """Vectors run along the features."""

    def __init__(self, problem: Problem, batch_size: int, threads: int) -> None:
        X, outputs = problem.X, problem.outputs
        super().__init__(problem, batch_size, threads, X.numel())
        self.rows, self.single = Rows(self._features, X.data_ptr()), batch_size == 1
        self._padded = round_up(self._features, lanes_of(X.dtype))
        row_bytes = self._padded * X.dtype.itemsize

        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        cached_width = max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size)
        parts = min(outputs, round_up(ceil(outputs / cached_width), self._threads))
        self._split(outputs, parts)
        self.width = ceil(outputs / parts)
        self.weight_size, self.scratch_bytes = self.width * self._padded, dense.scratch_bytes(self.width)
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        block = max(CACHE_BYTES // 3 // row_bytes, 2 * self.width)
        self.block = min(dense.MAX_BLOCK, round_up(block, dense.TILE_ROWS))

    def weight_view(self, memory: Tensor, width: int) -> Tensor:
        return memory[: self.weight_size].view(self.width, self._padded)[:width, : self._features]

    def stages(self, update: Update | None) -> tuple[Stage, Stage, Stage | None]:
        from_row = Stage(dense.update_from_row, (self._dtype, update)) if self.single else None
        return Stage(dense.score, (self._dtype,)), Stage(dense.accumulate, (self._dtype,)), from_row


class PackedFormat(Format):
    """Vectors run along the outputs, and a row is a list of entries.

    Args:
        arrays: the entries' values and columns, and each row's start and stop; none to take all of a dense X.
    """

    block = 16

    def __init__(self, problem: Problem, batch_size: int, threads: int, *arrays: Tensor) -> None:
        X, outputs, lanes = problem.X, problem.outputs, lanes_of(problem.X.dtype)
        super().__init__(problem, batch_size, threads, int((arrays[3] - arrays[2]).sum()) if arrays else X.numel())
        self._arrays = arrays
        self.rows = Rows(self._features, *(tensor.data_ptr() for tensor in arrays or [X]))

        # A part is a power of two wide: up to four vectors, and not split below one, which would save nothing.
        wanted = min(max(ceil(outputs / self._threads), min(outputs, lanes)), 4 * lanes)
        self.width = 1 << (wanted - 1).bit_length()
        self._split(outputs, ceil(outputs / self.width))
        self.weight_size = self._features * self.width
        self._packing = packed.Packing(X.dtype, arrays[1].dtype if arrays else None, self.width)
        self.few_touched = 2 * self._batch_entries * max(1, lanes / self.width) < self._features

    def weight_view(self, memory: Tensor, width: int) -> Tensor:
        return memory[: self.weight_size].view(self._features, self.width)[:, :width].T

    def stages(self, update: Update | None) -> tuple[Stage, Stage, Stage | None]:
        lazy = update is not None and update.rests and self.few_touched
        touched = Stage(packed.update_touched, (self._packing, update)) if lazy else None
        return Stage(packed.score, (self._packing,)), Stage(packed.accumulate, (self._packing, not lazy)), touched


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

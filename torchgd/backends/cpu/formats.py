"""The two ways to hold the rows, dense and packed: which to use, how to split the outputs, and how weights lie."""

from array import array
from math import ceil

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.cpu import dense, packed
from torchgd.backends.cpu.compiler import Kernel, traced_kernel
from torchgd.backends.cpu.job import Rows
from torchgd.backends.cpu.lanes import lanes_of
from torchgd.backends.cpu.threads import available_threads, run_parts
from torchgd.backends.operands import Problem
from torchgd.formulas.rules import Update

LOOK_AHEAD = max(dense.LOOK_AHEAD, 2 * packed.LOOK_AHEAD)
CACHE_BYTES = 384 << 10  # what a core can count on keeping in its second-level cache
PARALLEL_WORK = 1 << 20  # multiply-adds in a fit, below which one thread is as quick
PACKING_PASSES = 4  # packing costs about as much as this many passes save
PACKING_DENSITY = 0.3


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class DenseRows:
    """Rows read where they are."""

    def __init__(self, problem: Problem, batch_size: int, threads: int) -> None:
        X, outputs = problem.X, problem.outputs
        self._dtype, self._features = X.dtype, X.shape[1]
        self._padded = round_up(self._features, lanes_of(X.dtype))
        self.rows = Rows(self._features, X.data_ptr())
        row_bytes = self._padded * X.dtype.itemsize

        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        cached_width = max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size)
        parts = min(outputs, round_up(ceil(outputs / cached_width), threads))
        self.bounds = [outputs * part // parts for part in range(parts + 1)]
        self.width = ceil(outputs / parts)
        self.weight_size = self.width * self._padded
        self.scratch_bytes = dense.scratch_bytes(self.width)
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        block = max(CACHE_BYTES // 3 // row_bytes, 2 * self.width)
        self.block = min(dense.MAX_BLOCK, round_up(block, dense.TILE_ROWS))

    def weight_view(self, memory: Tensor, width: int) -> Tensor:
        """A part's memory as (outputs, features)."""
        return memory[: self.weight_size].view(self.width, self._padded)[:width, : self._features]

    def kernels(self, update: Update | None) -> tuple[Kernel, Kernel, Kernel | None]:
        """Those that score and accumulate, and one that updates the batch's features alone if that pays."""
        return traced_kernel(dense.score, self._dtype), traced_kernel(dense.accumulate, self._dtype), None


class PackedRows:
    """Rows as lists of their non-zeros."""

    block = 16
    scratch_bytes = 0

    def __init__(self, problem: Problem, batch_size: int, threads: int, *arrays: Tensor) -> None:
        self._arrays = values, columns, starts, stops = arrays
        self._features, outputs, lanes = problem.X.shape[1], problem.outputs, lanes_of(values.dtype)
        self.rows = Rows(self._features, *(tensor.data_ptr() for tensor in arrays))

        # A part is a power of two wide: up to four vectors, and not split below one, which would save nothing.
        wanted = min(max(ceil(outputs / threads), min(outputs, lanes)), 4 * lanes)
        self.width = 1 << (wanted - 1).bit_length()
        parts = ceil(outputs / self.width)
        self.bounds = [outputs * part // parts for part in range(parts + 1)]
        self.weight_size = self._features * self.width
        self._packing = packed.Packing(values.dtype, columns.dtype, self.width)
        entries_per_batch = batch_size * int((stops - starts).sum()) / len(starts)
        self._few_touched = 2 * entries_per_batch * max(1, lanes / self.width) < self._features

    def weight_view(self, memory: Tensor, width: int) -> Tensor:
        """A part's memory as (outputs, features)."""
        return memory[: self.weight_size].view(self._features, self.width)[:, :width].T

    def kernels(self, update: Update | None) -> tuple[Kernel, Kernel, Kernel | None]:
        """Those that score and accumulate, and one that updates the batch's features alone if that pays."""
        lazy = update is not None and update.rests and self._few_touched
        return (
            traced_kernel(packed.score, self._packing),
            traced_kernel(packed.accumulate, self._packing, not lazy),
            traced_kernel(packed.update_touched, self._packing, update) if lazy else None,
        )


def _pack(X: Tensor, threads: int) -> tuple[Tensor, ...] | None:
    """The values, columns, starts and stops of a dense matrix's non-zeros; None if there are too many."""
    rows, features = X.shape
    sample = X[:: max(1, rows // 64)]
    if int(sample.count_nonzero()) > PACKING_DENSITY * sample.numel():
        return None
    capacity = ceil(rows / threads) * (int(1.5 * PACKING_DENSITY * features) + packed.UNROLL) + 2 * features
    # NumPy asks for huge pages, which are quicker to fill and to read at random. Unwritten ones take no memory.
    values = torch.from_numpy(np.empty(threads * capacity, X[:0].numpy().dtype))
    columns = torch.from_numpy(np.empty(threads * capacity, np.uint16 if features <= 1 << 16 else np.uint32))
    starts, stops = torch.full((2, rows), -1)
    arrays = (values, columns, starts, stops)
    job = packed.PackJob(X.data_ptr(), rows, features, threads, capacity, *(tensor.data_ptr() for tensor in arrays))
    run_parts(traced_kernel(packed.pack, X.dtype, columns.dtype), array("q", job).tobytes(), threads)
    return arrays if int(stops.min()) >= 0 else None


def choose_format(problem: Problem, batch_size: int, passes: float) -> DenseRows | PackedRows:
    """The quicker format for about this many passes over the rows."""
    X = problem.X
    entries = X.values().numel() if X.is_sparse_csr else X.numel()
    threads = available_threads() if entries * problem.outputs * passes >= PARALLEL_WORK else 1
    if X.is_sparse_csr:
        bounds = X.crow_indices().to(torch.int64).contiguous()
        arrays = X.values().contiguous(), X.col_indices().contiguous(), bounds[:-1], bounds[1:]
        return PackedRows(problem, batch_size, threads, *arrays)
    # Dense vectors run along the features and waste no lanes on few outputs, so they win there.
    may_pay = passes >= PACKING_PASSES and X.shape[1] >= 64 and problem.outputs >= 4 and entries >= PARALLEL_WORK
    if may_pay and (packed_arrays := _pack(X, threads)):
        return PackedRows(problem, batch_size, threads, *packed_arrays)
    return DenseRows(problem, batch_size, threads)

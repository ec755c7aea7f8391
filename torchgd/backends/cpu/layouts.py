"""The ways that a layer's inputs and weights can lie in memory, each with its kernels and an estimate of their cost."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu import dense_by_feature, dense_by_output, packed
from torchgd.backends.cpu.workspace import WeightBlock, round_up
from torchgd.backends.operands import Memo, TrainingProblem
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.rules import Update
from torchgd.matrix.packing import PackedRows, pack_rows
from torchgd.runtime.jit.compiler import NativeFunction, traced_kernel
from torchgd.runtime.jit.simd import HAS_AVX512, LINE_BYTES, register_lanes

CACHE_BYTES = 384 << 10  # what a core can count on keeping in its second-level cache
BLOCK_SIZE = 64  # rows: enough to repay a pass over the weights and their gradient
ROUND_WEIGHT_LINES = 16  # for `pitch_of`. Padding is updated too, which costs shorter rows more than it saves
# Cycles to fetch 64 bytes of a row from memory, on a Zen 5 and on a Zen 3. Like the factors in each layout's
# `product_cycles`, this is a rough figure from timings: see `plans`.
FETCH_LINE = 7 if HAS_AVX512 else 14


class RowArrays(NamedTuple):
    """A part's features of the data, as in `Layer`."""

    X: NDArray | int
    columns: NDArray | int = 0
    starts: NDArray | int = 0
    stops: NDArray | int = 0


def pitch_of(width: int, dtype: np.dtype, round_lines: int = 4) -> int:
    """The elements from one row of a matrix to the next: whole vectors, but no multiple of so many cache lines.

    At such a round distance, the rows would all compete for a few places in the cache.
    """
    pitch = round_up(width, register_lanes(dtype))
    is_round = pitch * dtype.itemsize % (round_lines * LINE_BYTES) == 0
    return pitch + LINE_BYTES // dtype.itemsize if is_round else pitch


class Layout:
    """How one layer lies in memory, given the block of its weights that each part has."""

    width: int  # the outputs that a part has room for
    size: int  # of a part's weights, and
    strides: tuple[int, int]  # how they lie, as in `Geometry`
    product_cycles: float  # to score one row and to accumulate its gradient
    block_size = BLOCK_SIZE  # the rows that a linear model should work on together
    few_touched = False  # whether a batch has so few entries that it pays to update their features alone

    def __init__(self, problem: TrainingProblem, blocks: Sequence[WeightBlock]) -> None:
        self._problem = problem
        self.blocks = tuple(blocks)
        self.dtype = numpy_dtype(problem.X.dtype)
        self.lanes = register_lanes(self.dtype)
        self.features = max(len(block.features) for block in blocks)
        self._outputs = max(len(block.outputs) for block in blocks)

    @classmethod
    def cached_outputs(cls, problem: TrainingProblem, batch_size: int) -> tuple[int, int]:
        """For a linear model: about the most outputs that a part should have, and the fewest that are worth one."""
        raise NotImplementedError

    @property
    def pitch(self) -> int:
        return pitch_of(self.width, self.dtype)

    @property
    def fetch_cycles(self) -> float:
        """To bring one row of the data from memory."""
        return FETCH_LINE * self.features * self.dtype.itemsize / LINE_BYTES

    def scratch_bytes(self, block_size: int) -> int:
        return dense_by_output.scratch_bytes(block_size)

    def rows(self) -> list[RowArrays] | None:
        """For the first layer: each block's; None if the rows turn out not to suit this layout."""
        X = self._problem.X
        return [RowArrays(X.data_ptr() + block.features.start * X.itemsize) for block in self.blocks]

    def score(self) -> NativeFunction:
        """The kernel for scores = inputs · weights."""
        raise NotImplementedError

    def accumulate(self) -> NativeFunction:
        """The kernel for gradient += inputsᵀ · slopes."""
        raise NotImplementedError

    def score_transposed(self) -> NativeFunction:
        """For a later layer: the kernel for the inputs' slopes = slopes · weightsᵀ."""
        raise NotImplementedError

    def update_touched(self, update: Update | None, averaged: bool) -> NativeFunction | None:
        """A kernel in place of `accumulate` and the weight's update, if the rule allows one and it pays."""
        return None


class ByFeatureLayout(Layout):
    """Dense rows, with vectors along the features."""

    def __init__(self, problem: TrainingProblem, blocks: Sequence[WeightBlock]) -> None:
        super().__init__(problem, blocks)
        padded = pitch_of(self.features, self.dtype, ROUND_WEIGHT_LINES)
        self.width = self._outputs
        self.size = self.width * padded
        self.strides = padded, 1
        most_slopes_are_zero = not problem.hidden and (problem.loss.margin or not problem.loss.curvature)
        vector_cycles = 0.6 if most_slopes_are_zero else 1.3  # rows without a slope skip the second product
        self.product_cycles = self.width * (8 + vector_cycles * padded / self.lanes)  # 8 for each output's sum
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        rows = max(CACHE_BYTES // (3 * padded * self.dtype.itemsize), 2 * self.width)
        self.block_size = min(BLOCK_SIZE, round_up(rows, dense_by_feature.TILE_ROWS))

    @classmethod
    def cached_outputs(cls, problem: TrainingProblem, batch_size: int) -> tuple[int, int]:
        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        row_bytes = problem.X.shape[1] * problem.X.itemsize
        return max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size), 1

    def scratch_bytes(self, block_size: int) -> int:
        one_row = self.strides[0] * self.dtype.itemsize  # for `one_output`
        return max(one_row, super().scratch_bytes(block_size), dense_by_feature.scratch_bytes(self.width, block_size))

    def score(self) -> NativeFunction:
        return traced_kernel(dense_by_feature.score, self.dtype)

    def accumulate(self) -> NativeFunction:
        return traced_kernel(dense_by_feature.accumulate, self.dtype)

    def score_transposed(self) -> NativeFunction:
        return traced_kernel(dense_by_output.score, self.dtype)


class ByOutputLayout(Layout):
    """Dense rows, with vectors along the outputs."""

    def __init__(self, problem: TrainingProblem, blocks: Sequence[WeightBlock]) -> None:
        super().__init__(problem, blocks)
        self.width = round_up(self._outputs, self.lanes)
        padded = pitch_of(self.width, self.dtype, ROUND_WEIGHT_LINES)
        self.size = self.features * padded
        self.strides = 1, padded
        self.product_cycles = self.features * (0.4 + 1.1 * self.width / self.lanes)

    @classmethod
    def cached_outputs(cls, problem: TrainingProblem, batch_size: int) -> tuple[int, int]:
        lanes = register_lanes(numpy_dtype(problem.X.dtype))
        row_bytes = problem.X.shape[1] * problem.X.itemsize
        return max(CACHE_BYTES // (2 * lanes * row_bytes), 2 * dense_by_output.TILE_VECTORS) * lanes, lanes

    @property
    def fetch_cycles(self) -> float:
        scoring = self.product_cycles / 2 if self.width > self.lanes else 0  # one vector's tiles keep the loads busy
        return max(0, super().fetch_cycles - scoring)  # rows arrive while those before them are scored

    def score(self) -> NativeFunction:
        return traced_kernel(dense_by_output.score, self.dtype)

    def accumulate(self) -> NativeFunction:
        return traced_kernel(dense_by_output.accumulate, self.dtype)

    def score_transposed(self) -> NativeFunction:
        return traced_kernel(dense_by_feature.score, self.dtype)


class PackedLayout(Layout):
    """Each row of the data is a list of its non-zeros, and vectors run along the outputs.

    Args:
        density: the share of X that is not zero.
        whole_batch: the size of a batch, if a part gets all the rows and features of one, and nothing clips it.
    """

    def __init__(
        self, problem: TrainingProblem, blocks: Sequence[WeightBlock], density: float, whole_batch: int | None
    ) -> None:
        super().__init__(problem, blocks)
        X = problem.X
        lanes = self.lanes
        entries = density * self.features  # of a row
        tiles = ceil(self._outputs / (lanes * packed.TILE_VECTORS))
        tile = min(round_up(ceil(self._outputs / tiles), lanes), 1 << (self._outputs - 1).bit_length())
        self.width = tiles * tile
        self.size = self.features * self.width
        self.strides = 1, self.width
        self.product_cycles = 40 + entries * (1 + 3 * ceil(self.width / lanes))
        if X.is_sparse_csr:
            column_dtype = numpy_dtype(X.col_indices().dtype)
        else:
            column_dtype = np.dtype(np.uint16 if X.shape[1] <= 1 << 16 else np.uint32)
        rows_share_features = density * packed.BLOCK_SIZE >= 1
        distant = self.size * self.dtype.itemsize > CACHE_BYTES and not rows_share_features
        self._packing = packed.Packing(self.dtype, column_dtype, width=tile, tiled=tiles > 1, distant=distant)
        self._lines = self.features * tiles
        self.block_size = packed.BLOCK_SIZE
        if whole_batch is not None and self._lines < packed.MOST_LISTED:
            touched = whole_batch * entries * max(1, lanes / self.width)
            self.few_touched = 2 * touched < self.features

    @classmethod
    def cached_outputs(cls, problem: TrainingProblem, batch_size: int) -> tuple[int, int]:
        lanes = register_lanes(numpy_dtype(problem.X.dtype))
        return packed.TILE_VECTORS * lanes, lanes

    @property
    def fetch_cycles(self) -> float:
        return 0  # they pass while the products are made

    def scratch_bytes(self, block_size: int) -> int:
        return packed.scratch_bytes(self._packing, self._lines) if self.few_touched else 0

    def _packed(self, features: range) -> PackedRows | None:
        X = self._problem.X
        if X.is_sparse_csr:
            return PackedRows.of_csr(X.values().numpy(), X.col_indices().numpy(), X.crow_indices().numpy())
        dense = X.numpy()[:, features.start : features.stop]
        return (self._problem.memo or Memo()).get(features, lambda: pack_rows(dense, self._packing.column_dtype))

    def rows(self) -> list[RowArrays] | None:
        slices = {block.features for block in self.blocks}
        made = {features: RowArrays(*rows) for features in slices if (rows := self._packed(features))}
        return [made[block.features] for block in self.blocks] if len(made) == len(slices) else None

    def score(self) -> NativeFunction:
        return traced_kernel(packed.score, self._packing)

    def accumulate(self) -> NativeFunction:
        return traced_kernel(packed.accumulate, self._packing)

    def update_touched(self, update: Update | None, averaged: bool) -> NativeFunction | None:
        if self.few_touched and update and (update.rests or (update.rule.proportional and not averaged)):
            return traced_kernel(packed.update_touched, self._packing, update)
        return None

"""The ways to lay out a problem's rows and weights and to split it between threads, and which is quickest."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, product
from math import ceil
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu import dense_by_feature, dense_by_output, losses, one_output, one_row, packed
from torchgd.backends.cpu.tiles import LONE_VECTORS
from torchgd.backends.cpu.training_loop import train_by_features, train_by_outputs, train_by_rows
from torchgd.backends.cpu.updates import Updates, update_all
from torchgd.backends.cpu.workspace import Geometry, WeightBlock, round_up
from torchgd.backends.operands import Memo, TrainingProblem
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.rules import Update
from torchgd.matrix.packing import MAX_DENSITY, PackedRows, pack_rows, sampled_density
from torchgd.runtime.jit.compiler import NativeFunction, traced_kernel
from torchgd.runtime.jit.simd import register_lanes
from torchgd.runtime.jit.threads import available_threads

RowArrays: TypeAlias = tuple[NDArray | int, NDArray | int, NDArray | int, NDArray | int]  # the first fields of a `Part`

CACHE_BYTES = 384 << 10  # what a core can count on keeping in its second-level cache
PARALLEL_WORK = 1 << 20  # multiply-adds in a fit, below which one thread is as quick, and packing does not pay

# Measured cycles, for comparing layouts:
FETCH_LINE = 7  # to fetch 64 bytes of a row from memory
LOSS_VECTOR = 20  # to apply a loss to a vector of scores
UPDATE_VECTOR, STATE_VECTOR = 3, 6  # to update a vector of weights, and more for each state tensor of the rule
PASS_LINE = 40  # to pass 64 bytes to another thread
MEETING = 3500  # for the threads to wait for each other, where their cores share no cache
PACK_ELEMENT, PACK_ENTRY = 1, 26  # to pack a dense row: for each element, and for each non-zero's fresh memory


class Split(NamedTuple):
    """Into how many pieces the threads cut the outputs (at least), each batch's rows, and the features."""

    ranges: int = 1
    shards: int = 1
    slices: int = 1


class Kernels(NamedTuple):
    """A training loop, and the addresses of the kernels that it calls, as in `Job`."""

    train: NativeFunction
    score: int = 0
    compare: int = 0
    accumulate: int = 0
    update: tuple[int, ...] = ()


def _address(function: Callable, *constants: object) -> int:
    return traced_kernel(function, *constants).address


def _spans(length: int, pieces: int, multiple: int = 1) -> list[range]:
    """About equal pieces of a range, which start on multiples."""
    units = ceil(length / multiple)
    bounds = [min(length, units * piece // pieces * multiple) for piece in range(pieces + 1)]
    return [range(*pair) for pair in pairwise(bounds)]


class Layout:
    """How the rows and a part's weights lie in memory, and the kernels for that."""

    blocks: tuple[WeightBlock, ...]
    width: int  # the outputs that a part has room for
    size: int  # of a part's weights, and
    strides: tuple[int, int]  # how they lie, as in `Geometry`
    block_size: int  # rows that are worked on together
    _row_cycles: float  # of a part's work on one row
    scratch_bytes = 0
    few_touched = False  # whether a batch has far fewer entries than there are features

    def __init__(self, problem: TrainingProblem, batch_size: int, split: Split) -> None:
        self._problem, self._batch_size, self.split = problem, batch_size, split
        self.dtype = numpy_dtype(problem.X.dtype)
        self._lanes = register_lanes(self.dtype)
        self._slices = _spans(problem.X.shape[1], split.slices, self._lanes)
        self._features = max(map(len, self._slices))

    def _cut_outputs(self, wanted: int, most: int) -> int:
        """Make the blocks, with about as many ranges of outputs as wanted. Returns the outputs in the widest."""
        whole = self._problem.loss.tied or self.split.slices > 1
        ranges = 1 if whole else min(round_up(wanted, self.split.ranges), most)
        self.blocks = tuple(
            WeightBlock(*spans) for spans in product(_spans(self._problem.outputs, ranges), self._slices)
        )
        return ceil(self._problem.outputs / ranges)

    @property
    def pitch(self) -> int:
        return round_up(self.width, self._lanes)

    @property
    def scores_size(self) -> int:
        """The room that a `Part` needs for its scores."""
        return self.block_size * self.pitch * (3 if self.split.slices > 1 else 1)

    @cached_property
    def geometries(self) -> tuple[Geometry, Geometry]:
        """The weight's and the bias's."""
        weight = Geometry(self.blocks, self.size, self.strides, self.dtype, self.split.shards)
        biases = tuple(WeightBlock(block.outputs, range(1)) for block in self.blocks)
        return weight, weight._replace(blocks=biases, size=self.pitch if self.width > 1 else 1, strides=(1, 1))

    def step_cycles(self) -> float:
        """An estimate, good enough to compare layouts by."""
        (ranges, shards, slices), lines = self.split, self.dtype.itemsize / 64
        turns = ceil(len(self.blocks) / (ranges * slices))
        rows = ceil(self._batch_size / shards) * (self._row_cycles + LOSS_VECTOR * self.pitch / self._lanes)
        update = self.size / self._lanes * (UPDATE_VECTOR + STATE_VECTOR * self._problem.state_tensors)
        exchange = 0.0
        if shards > 1:  # a gradient goes one way and the weights the other
            exchange = MEETING + 2 * PASS_LINE * turns * (shards - 1) * self.size * lines
        if slices > 1:
            exchange = MEETING * ceil(self._batch_size / self.block_size)
            exchange += PASS_LINE * (slices - 1) * self._batch_size * self.pitch * lines
        return turns * (rows + update) + exchange

    def rows(self) -> list[RowArrays] | None:
        """Each block's; None if the rows turn out not to suit this layout."""
        X = self._problem.X
        return [(X.data_ptr() + block.features.start * X.itemsize, 0, 0, 0) for block in self.blocks]

    def updates_touched(self, update: Update, averaged: bool) -> bool:
        """Whether a step updates only the weights of the features that its batch has."""
        return self.few_touched and (update.rests or (update.rule.proportional and not averaged))

    def _compare(self) -> int:
        lanes = min(self._lanes, 1 << (self.width - 1).bit_length())
        return _address(losses.compare, self._problem.loss, self.dtype, lanes, self.width <= lanes)

    def _in_loop(self, score: int, compare: int, accumulate: int, updates: Updates) -> Kernels:
        _, shards, slices = self.split
        train = train_by_features if slices > 1 else train_by_rows if shards > 1 else train_by_outputs
        addresses = tuple(_address(update_all, update, self.dtype) if update else 0 for update in updates)
        return Kernels(traced_kernel(train, self.dtype), score, compare, accumulate, addresses)

    def kernels(self, updates: Updates) -> Kernels:
        """Compile or load them."""
        raise NotImplementedError


class ByFeatureLayout(Layout):
    """Dense rows, with vectors along the features."""

    def __init__(self, problem: TrainingProblem, batch_size: int, split: Split) -> None:
        super().__init__(problem, batch_size, split)
        padded = round_up(self._features, self._lanes)
        row_bytes = padded * self.dtype.itemsize

        # Small batches go over the weights often, and gain from parts narrow enough for weights, gradient and
        # state to stay in cache. Each part reads the rows again, though, which costs more as the batch grows.
        cached_width = max(CACHE_BYTES // (3 * row_bytes), 4 * batch_size)
        self.width = self._cut_outputs(ceil(problem.outputs / cached_width), problem.outputs)
        self.size, self.strides = self.width * padded, (padded, 1)
        products = 0.6 if problem.loss.margin or not problem.loss.curvature else 1.3  # zero slopes are skipped
        self._row_cycles = self.width * (8 + products * padded / self._lanes) + FETCH_LINE * row_bytes / 64
        self.scratch_bytes = max(row_bytes, dense_by_feature.scratch_bytes(self.width))
        # A block of rows is read twice and should stay in cache in between, but each block revisits the gradient.
        block = max(CACHE_BYTES // 3 // row_bytes, 2 * self.width)
        self.block_size = min(dense_by_feature.MAX_BLOCK, round_up(block, dense_by_feature.TILE_ROWS))
        self._one_output = self.width == 1 and split.slices == 1
        if self._one_output:
            self.block_size = min(one_output.BLOCK, batch_size)

    def kernels(self, updates: Updates) -> Kernels:
        loss, dtype = self._problem.loss, self.dtype
        if self._batch_size == 1 and self.split.slices == 1 and not loss.tied:
            long = self._features >= LONE_VECTORS * self._lanes
            return Kernels(traced_kernel(one_row.train_row_by_row, loss, updates, long, dtype))
        if self._one_output:
            group = min(self._lanes, one_output.MAX_GROUP, 1 << (self._batch_size - 1).bit_length())
            return self._in_loop(0, _address(one_output.differentiate, loss, dtype, group), 0, updates)
        score, accumulate = _address(dense_by_feature.score, dtype), _address(dense_by_feature.accumulate, dtype)
        return self._in_loop(score, self._compare(), accumulate, updates)


class ByOutputLayout(Layout):
    """Dense rows, with vectors along the outputs."""

    block_size = dense_by_output.BLOCK

    def __init__(self, problem: TrainingProblem, batch_size: int, split: Split) -> None:
        super().__init__(problem, batch_size, split)
        vectors, row_bytes = ceil(problem.outputs / self._lanes), self._features * self.dtype.itemsize
        cached_vectors = max(CACHE_BYTES // (2 * self._lanes * row_bytes), dense_by_output.TILE_VECTORS)
        self.width = round_up(self._cut_outputs(ceil(vectors / cached_vectors), vectors), self._lanes)
        self.size, self.strides = self._features * self.width, (1, self.width)
        self._row_cycles = self._features * (0.5 + 1.2 * self.width / self._lanes) + FETCH_LINE * row_bytes / 64

    def kernels(self, updates: Updates) -> Kernels:
        score, accumulate = (_address(loop, self.dtype) for loop in (dense_by_output.score, dense_by_output.accumulate))
        return self._in_loop(score, self._compare(), accumulate, updates)


class PackedLayout(Layout):
    """Each row is a list of its non-zeros, and vectors run along the outputs.

    Args:
        density: the share of X that is not zero.
        passes: over the rows, which share the cost of packing dense ones.
    """

    def __init__(self, problem: TrainingProblem, batch_size: int, split: Split, density: float, passes: float) -> None:
        super().__init__(problem, batch_size, split)
        X, lanes, entries = problem.X, self._lanes, density * self._features
        # A part is not split below one vector, which would save nothing.
        vectors = ceil(problem.outputs / lanes)
        widest = self._cut_outputs(ceil(vectors / packed.TILE_VECTORS), vectors)
        tiles = ceil(widest / (lanes * packed.TILE_VECTORS))
        tile = min(round_up(ceil(widest / tiles), lanes), 1 << (widest - 1).bit_length())
        self.width = tiles * tile
        self.size, self.strides = self._features * self.width, (1, self.width)
        small = np.dtype(np.uint16 if X.shape[1] <= 1 << 16 else np.uint32)
        column_dtype = numpy_dtype(X.col_indices().dtype) if X.is_sparse_csr else small
        distant = self.size * self.dtype.itemsize > CACHE_BYTES
        self._packing = packed.Packing(self.dtype, column_dtype, tile, tiles, distant)
        self._row_cycles = 40 + entries * (2.5 + 1.5 * ceil(self.width / lanes))
        if not X.is_sparse_csr and not problem.memo:
            packing = X.shape[1] * (PACK_ELEMENT + PACK_ENTRY * density)
            self._row_cycles += packing / available_threads() / passes * split.shards
        touched = batch_size * entries * max(1, lanes / self.width)
        self.few_touched = (
            split.shards == split.slices == 1 and 2 * touched < self._features < packed.MOST_LISTED // tiles
        )
        # An update from the rows needs all the batch's slopes.
        self.block_size = batch_size if self.few_touched else 16 if split.slices == 1 else 64
        self.scratch_bytes = packed.scratch_bytes(self._packing, self._features) * self.few_touched

    def _packed(self, features: range) -> PackedRows | None:
        X = self._problem.X
        if X.is_sparse_csr:
            return PackedRows.of_csr(X.values().numpy(), X.col_indices().numpy(), X.crow_indices().numpy())
        dense = X.numpy()[:, features.start : features.stop]
        return (self._problem.memo or Memo()).get(features, lambda: pack_rows(dense, self._packing.column_dtype))

    def rows(self) -> list[RowArrays] | None:
        made = {features: rows for features in self._slices if (rows := self._packed(features))}
        return [made[block.features] for block in self.blocks] if len(made) == len(self._slices) else None

    def kernels(self, updates: Updates) -> Kernels:
        update = updates.weight
        if update and self.updates_touched(update, updates.weight_average is not None):
            accumulate, updates = _address(packed.update_touched, self._packing, update), updates._replace(weight=None)
        else:
            accumulate = _address(packed.accumulate, self._packing) if update else 0
        return self._in_loop(_address(packed.score, self._packing), self._compare(), accumulate, updates)


def _splits(problem: TrainingProblem, batch_size: int, threads: int) -> list[Split]:
    X, counts = problem.X, range(2, threads + 1)
    splits = [Split(1 if problem.loss.tied else threads // shards, shards) for shards in (1, *counts[: batch_size - 1])]
    # A slice of a dense row is a few cache lines at least. Sparse rows would have to be copied.
    return splits + [Split(slices=slices) for slices in counts if not X.is_sparse_csr and X.shape[1] >= 64 * slices]


def candidates(problem: TrainingProblem, batch_size: int, passes: float) -> list[Layout]:
    """The layouts that could take the problem, quickest first, for about this many passes over the rows."""
    X = problem.X
    entries = X.values().numel() if X.is_sparse_csr else X.numel()
    splits = _splits(
        problem, batch_size, available_threads() if entries * problem.outputs * passes >= PARALLEL_WORK else 1
    )
    layouts: list[Layout] = []
    if X.is_sparse_csr:
        layouts += [PackedLayout(problem, batch_size, split, entries / X.numel(), passes) for split in splits]
    else:
        kinds = [ByFeatureLayout, ByOutputLayout] if problem.outputs > 1 else [ByFeatureLayout]
        layouts += [kind(problem, batch_size, split) for kind, split in product(kinds, splits)]
        if entries >= PARALLEL_WORK and passes > 1 and (density := sampled_density(X.numpy())) <= MAX_DENSITY:
            layouts += [PackedLayout(problem, batch_size, split, density, passes) for split in splits]
    return sorted(layouts, key=Layout.step_cycles)


def choose_layout(problem: TrainingProblem, batch_size: int, passes: float) -> tuple[Layout, list[RowArrays]]:
    """The quickest layout that the rows suit, and the rows in it."""
    return next((layout, rows) for layout in candidates(problem, batch_size, passes) if (rows := layout.rows()))

"""The ways to split a step's work between threads, and the choice of the quickest.

A linear model is split by its outputs, by each batch's rows, or by its features. A chain is split by rows, or else
each part takes a share of every hidden layer's units, with the next layer's weights *from* those units. Its scores
for that next layer are then partial sums, which the parts exchange; no weight or gradient ever leaves its core.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from math import ceil
from typing import NamedTuple

from torchgd.backends.cpu import one_output
from torchgd.backends.cpu.layouts import BLOCK_SIZE, ByFeatureLayout, ByOutputLayout, Layout, PackedLayout, RowArrays
from torchgd.backends.cpu.workspace import Geometry, WeightBlock, round_up
from torchgd.backends.operands import TrainingProblem
from torchgd.backends.precision import numpy_dtype
from torchgd.matrix.packing import MAX_DENSITY, sampled_density
from torchgd.runtime.jit.simd import LINE_BYTES, register_lanes
from torchgd.runtime.jit.threads import available_threads

PARALLEL_WORK = 1 << 20  # multiply-adds in a fit, below which one thread is as quick, and packing does not pay
NARROWEST_SLICE = 64  # features of a dense row: a few cache lines

# Costs in processor cycles, from which `WorkPlan.step_cycles` ranks the plans, together with those in `layouts`. All
# plans take the same steps, so a wrong cost loses only time. They are rough figures from timings on two cores of an
# AMD EPYC: a Zen 5 for the first five, and a Zen 3 for packing. No script derives them. To check them on another
# processor, time each of a problem's `candidates`: the first should be about the quickest.
LOSS_VECTOR = 20  # to apply a loss to one vector of scores
UPDATE_VECTOR = 3  # to update one vector of weights by a rule without state,
STATE_VECTOR = 6  # and so many more for each state tensor of the rule
PASS_LINE = 40  # to pass a cache line of 64 bytes to another thread
MEETING = 3500  # for all the threads to wait for each other once, where their cores share no cache
PACK_ELEMENT = 0.7  # to pack a dense row: for each element that is read,
PACK_ENTRY = 12  # and for each non-zero that is written, mostly to get fresh memory


class Split(NamedTuple):
    """Into how many pieces the threads cut the first layer's outputs (at least), the batch, and the features."""

    ranges: int = 1
    shards: int = 1
    slices: int = 1


def _spans(length: int, pieces: int, multiple: int = 1) -> list[range]:
    """About equal pieces of a range, which start on multiples. Some are empty if there are too few of those."""
    units = ceil(length / multiple)
    bounds = [min(length, units * piece // pieces * multiple) for piece in range(pieces + 1)]
    return [range(*pair) for pair in pairwise(bounds)]


def _widths(problem: TrainingProblem) -> list[int]:
    """The number of each layer's outputs."""
    return [*(width for width, _ in problem.hidden), problem.outputs]


class WorkPlan:
    """A split of the work, and a layout for each layer. There is a part for each shard and each *piece* of the model.

    Args:
        first: the first layer's layout, with a block of weights for each piece.
        packing_cycles: each row's share of the time to pack the data.

    Attributes:
        units: each piece's range of the units of each hidden layer.
    """

    def __init__(
        self, problem: TrainingProblem, batch_size: int, split: Split, first: Layout, packing_cycles: float = 0
    ) -> None:
        self.problem = problem
        self.batch_size = batch_size
        self.split = split
        self.dtype = first.dtype
        self.pieces = len(first.blocks)
        self._packing_cycles = packing_cycles
        self.units = [_spans(width, self.pieces, first.lanes) for width, _ in problem.hidden]
        self.layouts = [first]
        for inputs, width in zip(self.units, _widths(problem)[1:], strict=True):
            # One of a layer's three products adds up the lanes of vectors, and should run along its longer side.
            kind = ByOutputLayout if width >= max(map(len, inputs)) else ByFeatureLayout
            self.layouts.append(kind(problem, [WeightBlock(range(width), features) for features in inputs]))

    @property
    def _is_linear_by_feature(self) -> bool:
        """Whether each part has a linear model of its own, which reads whole dense rows."""
        return isinstance(self.layouts[0], ByFeatureLayout) and not self.problem.hidden and self.split.slices == 1

    @property
    def is_one_output(self) -> bool:
        """Whether `one_output` finds the gradient."""
        return self._is_linear_by_feature and self.layouts[0].width == 1

    @property
    def is_one_row(self) -> bool:
        """Whether `one_row` takes the steps."""
        outputs_are_apart = not self.problem.loss.tied and self.problem.clip_norm is None
        return self._is_linear_by_feature and self.batch_size == 1 and outputs_are_apart

    @cached_property
    def block_size(self) -> int:
        """The rows that are worked on together."""
        first = self.layouts[0]
        if first.few_touched:  # an update from the rows needs all the batch's slopes
            return self.batch_size
        if self.is_one_output:
            return min(self.batch_size, one_output.BLOCK)
        if self.problem.hidden or (self.split.slices > 1 and isinstance(first, PackedLayout)):
            return min(self.batch_size, BLOCK_SIZE)
        return min(self.batch_size, first.block_size)

    def exchanges(self, layer: int) -> bool:
        """Whether each part's scores for a layer are partial sums."""
        return self.pieces > 1 and (layer > 0 or self.split.slices > 1)

    @property
    def _loss_cycles(self) -> int:
        """To compare one row."""
        return LOSS_VECTOR * ceil(self.layouts[-1].width / self.layouts[-1].lanes)

    @cached_property
    def shares_loss(self) -> bool:
        """Whether parts that exchange the last scores share out the rows to compare, which takes one more meeting."""
        saved = self.block_size * self._loss_cycles * (1 - 1 / self.pieces)
        return self.exchanges(len(self.units)) and saved > MEETING

    @property
    def repeats_loss(self) -> bool:
        """Whether every part finds the whole loss."""
        return self.exchanges(len(self.units)) and not self.shares_loss

    def biases(self, layer: int) -> list[range]:
        """The outputs whose bias each piece has. Where the last layer exchanges scores, each has a copy of all."""
        return self.units[layer] if layer < len(self.units) else [block.outputs for block in self.layouts[layer].blocks]

    @cached_property
    def geometries(self) -> list[Geometry]:
        """Each parameter's."""
        geometries = []
        for layer, layout in enumerate(self.layouts):
            weight = Geometry(layout.blocks, layout.size, layout.strides, self.dtype, self.split.shards)
            blocks = tuple(WeightBlock(outputs, range(1)) for outputs in self.biases(layer))
            widest = max(len(block.outputs) for block in blocks)
            size = round_up(widest, layout.lanes) if widest > 1 else 1
            geometries += [weight, weight._replace(blocks=blocks, size=size, strides=(1, 1))]
        return geometries

    def step_cycles(self) -> float:
        """An estimate, good enough to compare plans by."""
        first = self.layouts[0]
        row = self._packing_cycles + first.fetch_cycles + first.product_cycles
        row += 1.5 * sum(layout.product_cycles for layout in self.layouts[1:])  # these have a third product
        row += self._loss_cycles / (self.pieces if self.shares_loss else 1)
        size = sum(layout.size for layout in self.layouts)
        update = size / first.lanes * (UPDATE_VECTOR + STATE_VECTOR * self.problem.state_tensors)
        turns = ceil(self.pieces / (self.split.ranges * self.split.slices))  # the pieces that one thread takes in turn
        return turns * (ceil(self.batch_size / self.split.shards) * row + update) + self._exchange_cycles(turns * size)

    def _exchange_cycles(self, weights: int) -> float:
        element_cycles = PASS_LINE * self.dtype.itemsize / LINE_BYTES
        if self.split.shards > 1:  # a gradient goes one way and the weights the other
            return MEETING + 2 * (self.split.shards - 1) * weights * element_cycles
        cycles = 0.0
        for layer, layout in enumerate(self.layouts):
            if self.exchanges(layer):
                meetings = 1
                columns = float(round_up(layout.width, layout.lanes))
                if layer < len(self.units) or self.shares_loss:  # a part collects its own scores, and others' slopes
                    meetings = 2
                    columns = 2 * columns / self.pieces
                cycles += MEETING * meetings * ceil(self.batch_size / self.block_size)
                cycles += (self.pieces - 1) * self.batch_size * columns * element_cycles
        return cycles


def _splits(problem: TrainingProblem, batch_size: int, threads: int) -> list[Split]:
    X = problem.X
    counts = range(2, threads + 1)
    shard_counts = range(1, min(threads, batch_size) + 1)
    if problem.hidden:
        vectors = ceil(_widths(problem)[0] / register_lanes(numpy_dtype(X.dtype)))
        splits = [Split(shards=shards) for shards in shard_counts]
        splits += [Split(ranges=ranges) for ranges in counts if ranges <= vectors]
    elif problem.loss.tied:
        splits = [Split(shards=shards) for shards in shard_counts]
    else:
        splits = [Split(ranges=threads // shards, shards=shards) for shards in shard_counts]
    if X.is_sparse_csr:  # slices of its rows would have to be copied
        return splits
    return splits + [Split(slices=slices) for slices in counts if X.shape[1] >= NARROWEST_SLICE * slices]


def _first_blocks(problem: TrainingProblem, batch_size: int, split: Split, kind: type[Layout]) -> list[WeightBlock]:
    """Cut up the first layer's weights. Independent outputs may be cut into more pieces than there are threads."""
    lanes = register_lanes(numpy_dtype(problem.X.dtype))
    outputs = _widths(problem)[0]
    if problem.hidden:
        ranges = _spans(outputs, split.ranges, lanes)
    elif problem.loss.tied or split.slices > 1:
        ranges = [range(outputs)]
    else:
        most, fewest = kind.cached_outputs(problem, batch_size)
        ranges = _spans(outputs, min(round_up(ceil(outputs / most), split.ranges), ceil(outputs / fewest)))
    return [WeightBlock(*spans) for spans in product(ranges, _spans(problem.X.shape[1], split.slices, lanes))]


def _dense_plans(problem: TrainingProblem, batch_size: int, splits: list[Split]) -> Iterator[WorkPlan]:
    kinds = [ByFeatureLayout, ByOutputLayout] if _widths(problem)[0] > 1 else [ByFeatureLayout]
    for kind, split in product(kinds, splits):
        yield WorkPlan(problem, batch_size, split, kind(problem, _first_blocks(problem, batch_size, split, kind)))


def _packed_plans(
    problem: TrainingProblem, batch_size: int, splits: list[Split], density: float, passes: float
) -> Iterator[WorkPlan]:
    X = problem.X
    packing_cycles = 0.0
    if not X.is_sparse_csr and not problem.memo:
        packing_cycles = X.shape[1] * (PACK_ELEMENT + PACK_ENTRY * density) / available_threads() / passes
    for split in splits:
        is_whole = split.shards == split.slices == 1 and problem.clip_norm is None
        blocks = _first_blocks(problem, batch_size, split, PackedLayout)
        first = PackedLayout(problem, blocks, density, batch_size if is_whole else None)
        yield WorkPlan(problem, batch_size, split, first, packing_cycles * split.shards)


def candidates(problem: TrainingProblem, batch_size: int, passes: float) -> list[WorkPlan]:
    """The plans that could take the problem, quickest first, for about this many passes over the rows."""
    X = problem.X
    widths = _widths(problem)
    entries = X.values().numel() if X.is_sparse_csr else X.numel()
    work = entries * widths[0] + len(X) * sum(inputs * outputs for inputs, outputs in pairwise(widths))
    splits = _splits(problem, batch_size, available_threads() if work * passes >= PARALLEL_WORK else 1)
    if X.is_sparse_csr:
        plans = list(_packed_plans(problem, batch_size, splits, entries / X.numel(), passes))
    else:
        plans = list(_dense_plans(problem, batch_size, splits))
        # Rows that get less than one pass may be a whole file, which must not be copied into memory.
        may_pay = entries >= PARALLEL_WORK and (passes >= 1 if problem.hidden else passes > 1)
        if may_pay and (density := sampled_density(X.numpy())) <= MAX_DENSITY:
            plans += _packed_plans(problem, batch_size, splits, density, passes)
    return sorted(plans, key=WorkPlan.step_cycles)


def choose_plan(problem: TrainingProblem, batch_size: int, passes: float) -> tuple[WorkPlan, list[RowArrays]]:
    """The quickest plan that the rows suit, and the rows in its first layer's layout."""
    plans = candidates(problem, batch_size, passes)
    return next((plan, rows) for plan in plans if (rows := plan.layouts[0].rows()))

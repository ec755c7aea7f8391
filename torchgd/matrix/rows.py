"""The rows of a linear problem, wherever they lie: in memory, in shards on disk, across processes or on a device.

A solver sees them through `Rows.sum` alone, which adds something up over all their blocks. So a solver that works by
such passes gives the same answer for each source. A *shard* is the rows that are read at once, and a *block* is the
part of a shard that one thread takes at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache, partial
from itertools import chain
from math import ceil, inf
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np
import scipy.sparse

from torchgd.formulas.losses import Loss
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import (
    Features,
    Indices,
    Targets,
    Vector,
    Weights,
    evenly_spaced,
    moved,
    row_view,
    stored_values,
)
from torchgd.matrix.block import BLOCK_ENTRIES, BLOCK_SCORES, FEW_OUTPUTS, Block
from torchgd.matrix.outline import Outline, glance, sample_size
from torchgd.runtime.parallel import kept, map_on_threads, one_blas_thread
from torchgd.runtime.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from torchgd.matrix.design import Design

Result = TypeVar("Result")
Shard: TypeAlias = tuple[Features, Targets, Vector | None]  # X, y and the rows' weights
Sums: TypeAlias = Sequence[Any]  # of any types that have +=: arrays add up, and lists are joined
BlockMaker: TypeAlias = Callable[[], Block]  # called by the thread that will use the block

DEVICE_FACTOR = 256  # a device's blocks are this much larger: a gigabyte of float32, so that it gets few, long calls
# Entries times outputs. SciPy takes about a nanosecond for each, twice a pass, so that from here on a fit's dozen or
# two passes take as long as Numba does to load.
COMPILED_WORK = 1 << 24
MOST_THREADS = 16  # a limit on memory, as each thread holds a shard


def _add_up(parts: Iterable[Sums]) -> Sums:
    totals: list[Any] = []
    for part in parts:
        if not totals:
            totals = list(part)
            continue
        for total, array in zip(totals, part, strict=False):
            total += array
    return totals


def _between(shard: Shard, start: int, stop: int) -> Shard:
    X, y, weights = shard
    if stop - start == len(y):
        return shard
    if weights is not None:
        weights = weights[start:stop]
    return row_view(X, start, stop), y[start:stop], weights


def _selected(shard: Shard, taken: Indices | slice) -> Shard:
    X, y, weights = shard
    if weights is not None:
        weights = weights[taken]
    return X[taken], y[taken], weights


def _compiled_block() -> type[Block]:
    from torchgd.matrix.sparse_block import SparseBlock  # which loads Numba

    return SparseBlock


class Rows:
    """Rows with their targets and weights, read a shard at a time. `MemoryRows` holds them all at once.

    Args:
        read: gives the shard with this index, of this process's `shards`.
        ranks: the processes that hold the other shards, if there are any.

    Attributes:
        offset, dtype, device: how the blocks are made; see `prepared`.
    """

    def __init__(
        self, read: Callable[[int], Shard], shards: int, features: int, outputs: int, ranks: Ranks = ALONE
    ) -> None:
        self.read = read
        self.shards = shards
        self.features = features
        self.outputs = outputs
        self.ranks = ranks
        self.offset = np.zeros(0)
        self.dtype = np.dtype(float)
        self.device = "cpu"

    def prepared(self, offset: Vector, dtype: np.dtype, device: str) -> Self:
        """The same rows less an offset, with products in this precision on this device."""
        rows = copy(self)
        rows.offset = offset
        rows.dtype = dtype
        rows.device = device
        return rows

    def _block_rows(self, entries: float) -> float:
        """How many rows with this many entries a block should have."""
        entries = max(entries, 1)
        is_dense = entries == self.features
        room = BLOCK_ENTRIES if is_dense else BLOCK_ENTRIES / 4  # a sparse entry has its index too
        in_cache = min(room / entries, BLOCK_SCORES / self.outputs)
        # A block gives a sum for each weight, which must cost much less than its entries do.
        worth_its_sums = max(64, 8 * self.features / entries)
        return max(in_cache, worth_its_sums)

    def _is_compiled(self, X: Features) -> bool:
        """Whether compiled products would save more time than it takes to load them."""
        return scipy.sparse.issparse(X) and X.size * self.shards * self.outputs >= COMPILED_WORK

    def weighty(self, index: int) -> Shard:
        """A shard without its rows of weight 0."""
        shard = self.read(index)
        _, _, weights = shard
        if weights is None or weights.all():
            return shard
        return _selected(shard, np.flatnonzero(weights))

    def _block_makers(self, index: int) -> list[BlockMaker]:
        """One for each of a shard's blocks."""
        shard = self.weighty(index)
        X, y, _ = shard
        count = len(y)
        kind: Callable[..., Block] = Block
        size = self._block_rows(stored_values(X).size / max(1, count))
        if self.device != "cpu":
            from torchgd.matrix.device import DeviceBlock

            kind = partial(DeviceBlock, device=self.device)
            size *= DEVICE_FACTOR
        elif self._is_compiled(X):
            kind = _compiled_block()
            if self.shards > 1 or not scipy.sparse.issparse(X):  # other shards keep the threads busy, or X will shrink
                size *= 4
        # `MemoryRows` keeps the makers. If they held it in turn, only the garbage collector would free X's copies.
        offset, outputs, dtype = self.offset, self.outputs, self.dtype

        def make(start: int, stop: int) -> Block:
            X, y, weights = _between(shard, start, stop)
            return kind(moved(X, offset), y, weights, outputs, dtype)

        blocks = ceil(count / size)
        if blocks > 1 and self.shards == 1:  # two threads get equal shares
            blocks += blocks % 2
        return [partial(make, count * block // blocks, count * (block + 1) // blocks) for block in range(blocks)]

    def sum(self, task: Callable[[Block], Sums]) -> Sums:
        """One pass: the sums of what the task makes of each block, which must be arrays of its own.

        Every thread takes blocks, but the sums are added in the blocks' order, and so are the same on any number.
        """

        @np.errstate(over="ignore", invalid="ignore")  # a solver looks for both in the sums
        def of_block(make: BlockMaker) -> Sums:
            return task(make())

        makers = chain.from_iterable(map(self._block_makers, range(self.shards)))
        most_threads = MOST_THREADS if self.shards > 1 else inf
        if self.device != "cpu":
            most_threads = 1
        with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
            return self._over_ranks(_add_up(map_on_threads(of_block, makers, most_threads)))

    def thinned(self, factor: int) -> "Rows":
        """One row in `factor`. Shards are random samples, so these are the first rows of the first few."""
        shards = ceil(self.shards / factor)

        def read(index: int) -> Shard:
            shard = self.read(index)
            _, y, _ = shard
            return _between(shard, 0, ceil(len(y) * self.shards / (shards * factor)))

        return self._as_sample(Rows(read, shards, self.features, self.outputs, self.ranks), factor)

    def _as_sample(self, rows: "Rows", factor: int) -> "Rows":
        rows.outline = self.outline._replace(rows=self.outline.rows / factor)
        return rows

    def sum_targets(self, task: Callable[[Targets, Vector | None], Sums]) -> Sums:
        """The sums of what the task makes of each shard's targets and weights."""
        return self._over_ranks(_add_up(task(*self.read(index)[1:]) for index in range(self.shards)))

    @property
    def has_classes(self) -> bool:
        """Whether the targets are class indices, which a squared loss takes too, and not numbers."""
        return any(self._of_first_shards(lambda y, weights: y.dtype.kind != "f"))

    def first_targets(self) -> tuple[Targets, Vector | None]:
        """The targets and weights of every process's first shard."""
        targets, weights = zip(*self._of_first_shards(lambda y, weights: (y, weights)), strict=True)
        return np.concatenate(targets), None if weights[0] is None else np.concatenate(weights)

    def _of_first_shards(self, task: Callable[[Targets, Vector | None], Result]) -> list[Result]:
        """What the task makes of the first shard's targets and weights, in every process that has one."""
        results = []
        if self.shards:
            _, y, weights = self.read(0)
            results.append(task(y, weights))
        return self._over_ranks([results])[0]

    def _over_ranks(self, sums: Sums) -> Sums:
        """Every rank adds the same parts in the same order, and so takes the very same steps."""
        return _add_up(self.ranks.gather(sums)) if self.ranks.size > 1 else sums

    def sample(self, rows: int) -> Shard:
        """At most this many rows, spread evenly over this process's first shard."""
        shard = self.read(0)
        _, y, weights = shard
        usable = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
        if len(usable) == len(y) <= rows:
            return shard
        return _selected(shard, usable[evenly_spaced(len(usable), rows)])

    @kept
    def outline(self) -> Outline:
        sums: Sums = []
        if self.shards:
            first_X, _, _ = self.read(0)
            X, y, _ = self.sample(sample_size(first_X))
            rows = first_X.shape[0] * self.shards
            entries = stored_values(first_X).size * self.shards
            sums = glance(X, y, self.outputs, rows, entries)
        return Outline.of(self._over_ranks(sums))

    def loss(self, loss: Loss, found: Weights) -> Vector:
        """Σ cᵢ·loss for each output."""
        weights, bias = found
        by_feature = np.ascontiguousarray(weights.T)

        def of_block(block: Block) -> Sums:
            losses = loss.value(block.scores(by_feature, bias), block.targets())
            return [block.total(block.weighted(losses))]

        return self.sum(of_block)[0]

    def objective(self, objective: Objective, found: Weights) -> float:
        """Its value at these weights, as it is reported."""
        weights, _ = found
        return objective.scale * float(self.loss(objective.loss, found).sum() + objective.penalty.value(weights).sum())


class MemoryRows(Rows):
    """Rows in one array or CSR matrix.

    Args:
        y: class indices, or numbers (rows,) or (rows, outputs) as floats.
        weights: each row's factor in the loss, or None for 1.
    """

    def __init__(self, X: Features, y: Targets, outputs: int, weights: Vector | None = None) -> None:
        super().__init__(lambda index: (X, y, weights), 1, X.shape[1], outputs)
        self.X = X
        self.y = y
        self.weights = weights
        self._cached_makers: list[BlockMaker] = []
        self._designs: dict[bool, Design] = {}  # with and without an intercept

    def reweighted(self, weights: Vector | None) -> "MemoryRows":
        """The same rows with other weights. They share what has been prepared of X."""
        rows = MemoryRows(self.X, self.y, self.outputs, weights)
        rows._designs = self._designs
        return rows

    def design(self, intercept: bool) -> "Design":
        """X, prepared for compiled loops. This loads Numba."""
        from torchgd.matrix.design import Design

        if intercept not in self._designs:
            self._designs[intercept] = Design(self.X, intercept)
        return self._designs[intercept]

    def whole(self) -> Block:
        """All the rows as one block, on the CPU."""
        make = _compiled_block() if Rows._is_compiled(self, self.X) else Block
        return make(moved(self.X, self.offset), self.y, self.weights, self.outputs, self.dtype)

    def _is_compiled(self, X: Features) -> bool:
        """Dense rows that are mostly zeros are worth packing too, as that is done once."""
        if scipy.sparse.issparse(X) or X.size * self.outputs < 8 * COMPILED_WORK:
            return super()._is_compiled(X)
        some_rows = X[:: max(1, len(X) // 64)]
        return self.outputs <= FEW_OUTPUTS and np.mean(some_rows != 0) <= 0.25

    def _block_makers(self, index: int) -> list[BlockMaker]:
        """Each block is made once, and kept for the later passes."""
        if not self._cached_makers:
            self._cached_makers = [cache(make) for make in super()._block_makers(index)]
        return self._cached_makers

    def thinned(self, factor: int) -> Rows:
        X, y, weights = _selected(self.read(0), slice(None, None, factor))
        if isinstance(X, np.ndarray) and X.strides[1] != X.itemsize:  # BLAS needs either the rows or the columns whole
            X = np.ascontiguousarray(X)
        return self._as_sample(MemoryRows(X, y, self.outputs, weights), factor)

    def prepared(self, offset: Vector, dtype: np.dtype, device: str) -> Self:
        rows = super().prepared(offset, dtype, device)
        rows._cached_makers = []
        return rows

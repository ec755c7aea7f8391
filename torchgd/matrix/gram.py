"""Gram matrices: the sums of products between columns, or between rows, and the same about the rows' mean."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from torchgd.matrix.arrays import Features, Floats, Vector, as_dense, is_rounding, require_finite, stored_values
from torchgd.runtime.parallel import over_blocks

Float = TypeVar("Float", bound=np.floating)

BLOCK_ELEMENTS = 1 << 18  # so that a block stays in cache
NARROW = 256  # columns, up to which it does not pay to look for those that are zero throughout a block
THREADS_BYTES = 1 << 30
FLOAT32_WORK = 1 << 31  # multiply-adds above which float32 data has float32 products, summed by blocks in float64
SAMPLED_ROWS = 32  # for an origin
FEW_VECTORS = 5  # a matrix product first copies its operands, which costs as much as so many products with a vector
SCIPY_TERM, COMPILED_TERM = 80, 20  # a term of each sparse product takes as long as so many of a dense one
LOST_DIGITS = 1e-4  # a difference of sums that is a smaller share of them is added up afresh


def thin_product(vectors: NDArray[Float], X: Features) -> NDArray[Float]:
    """vectors·X, for vectors as rows that are usually few."""
    if len(vectors) > FEW_VECTORS or scipy.sparse.issparse(X):
        return vectors @ X
    return np.matmul(vectors[:, None], X)[:, 0]


def sparse_gram_work(X: Features, may_compile: bool) -> float:
    """Of XᵀX from its entries alone, in a dense product's terms."""
    if not scipy.sparse.issparse(X):
        return np.inf
    return (COMPILED_TERM if may_compile else SCIPY_TERM) * X.nnz**2 / X.shape[0]


def origin_of(data: Features, weights: Vector | None) -> Floats:
    """A point near the rows' mean, from which sums of products keep their digits; zero if that is near enough.

    For a constant column it is exactly its value.
    """
    if weights is None:
        sample = as_dense(data[:: max(1, data.shape[0] // SAMPLED_ROWS)])
    else:
        used = np.flatnonzero(weights)
        sample = as_dense(data[used[:: max(1, len(used) // SAMPLED_ROWS)]])
    if (sample <= 0).any(0).all() and (sample >= 0).any(0).all():
        return np.zeros(data.shape[1], data.dtype)
    return sample[0] + (sample - sample[0]).sum(0) / len(sample)


class Moments(NamedTuple):
    """All that least squares needs of the rows: weighted sums of products about the means, or without a bias, zero.

    Attributes:
        gram, right, squares: XᵀX, XᵀY, and each target's sum of squares. A constant column has zeros.
    """

    gram: Vector
    right: Vector
    squares: Vector
    mean: Vector
    target_mean: Vector


@dataclass
class Augmented:
    """The matrix A of rows √c·(1, x − origin, y − target_origin). It is made in blocks, so X is never copied whole.

    Any origin near the mean keeps the sums in AᵀA from cancelling, and the column of ones then gives the exact mean.

    Attributes:
        Y: (rows, outputs), where there may be no outputs.
        weights: each row's c, or None for 1.
        may_compile: whether quicker products of sparse rows are worth loading Numba.
    """

    X: Features
    Y: Vector
    weights: Vector | None
    origin: Floats
    target_origin: Floats
    may_compile: bool = False

    @classmethod
    def of(cls, X: Features, Y: Vector, weights: Vector | None, intercept: bool) -> "Augmented":
        """With the origins that suit. Only a bias makes up for them."""
        if not intercept:
            return cls(X, Y, weights, np.zeros(X.shape[1], X.dtype), np.zeros(Y.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            return cls(X, Y, weights, origin_of(X, weights), origin_of(Y, weights))

    @property
    def width(self) -> int:
        return 1 + len(self.origin) + self.Y.shape[1]

    @property
    def block_rows(self) -> int:
        return min(len(self.Y), max(BLOCK_ELEMENTS // self.width, 2 * self.width))

    def parts(self, slices: Iterable[slice], dtype: DTypeLike) -> Iterator[tuple[Floats, Floats]]:
        """For each block of A: its features' columns, and as rows, its other columns. Each overwrites the last."""
        is_moved = self.origin.any()
        is_ready = self.weights is None and self.X.dtype == dtype and not is_moved
        memory = np.empty((0 if is_ready else self.block_rows, len(self.origin)), dtype)
        if is_moved:  # NumPy starts a loop for each row, unless both arrays have the same shape
            origins = np.tile(self.origin.astype(dtype), (self.block_rows, 1))
        for taken in slices:
            rows = as_dense(self.X[taken])
            others = np.ones((1 + self.Y.shape[1], len(rows)), dtype)
            np.subtract(self.Y[taken].T, self.target_origin[:, None], out=others[1:], casting="same_kind")
            if is_moved:
                rows = np.subtract(rows, origins[: len(rows)], out=memory[: len(rows)])
            elif not is_ready:
                memory[: len(rows)] = rows
                rows = memory[: len(rows)]
            if self.weights is not None:
                roots = np.sqrt(self.weights[taken]).astype(dtype)
                rows *= roots[:, None]
                others *= roots
            yield rows, others

    def blocks(self, slices: Iterable[slice], dtype: DTypeLike) -> Iterator[Floats]:
        for rows, others in self.parts(slices, dtype):
            yield np.hstack([others[:1].T, rows, others[1:].T])

    def gram(self, dtype: DTypeLike) -> Vector:
        """AᵀA. Each block's products are in this precision, and their sum in float64."""
        X, count = self.X, len(self.Y)
        if sparse_gram_work(X, self.may_compile) < count * X.shape[1] ** 2 and not self.origin.any():
            roots = np.ones(count) if self.weights is None else np.sqrt(self.weights)
            rows = X.astype(float, copy=False) if self.weights is None else scipy.sparse.diags_array(roots) @ X
            return self._products([(rows, roots * np.vstack([np.ones(count), (self.Y - self.target_origin).T]))])

        def share(slices: Iterator[slice]) -> Vector:
            return self._products(self.parts(slices, dtype))

        return reduce(iadd, over_blocks(share, count, self.block_rows, _most_threads(self.width)))

    def _sparse_products(self, rows: Features) -> Vector:
        if not self.may_compile:
            return (rows.T @ rows).toarray()
        from torchgd.matrix.compiled import sparse_outer_products

        return sparse_outer_products(rows, np.ones(rows.shape[0]))

    @np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
    def _products(self, parts: Iterable[tuple[Features, Floats]]) -> Vector:
        features, ends = len(self.origin), 1 + self.Y.shape[1]
        own, mixed, rest = np.zeros((features, features)), np.zeros((ends, features)), np.zeros((ends, ends))
        for rows, others in parts:
            own += self._sparse_products(rows) if scipy.sparse.issparse(rows) else _column_products(rows)
            mixed += thin_product(others, rows)
            rest += thin_product(others, others.T)
        sums = np.empty((self.width, self.width))
        x, y = slice(1, 1 + features), slice(1 + features, None)
        sums[x, x] = own
        sums[0, x] = sums[x, 0] = mixed[0]
        sums[y, x] = mixed[1:]
        sums[x, y] = mixed[1:].T
        sums[0, 0] = rest[0, 0]
        sums[0, y] = sums[y, 0] = rest[0, 1:]
        sums[y, y] = rest[1:, 1:]
        return sums

    def moments(self, sums: Vector, intercept: bool) -> Moments:
        """From AᵀA."""
        features = len(self.origin)
        centred, means = about_mean(sums, intercept)
        gram, right = centred[:features, :features], centred[:features, features:]
        constant = is_rounding(np.abs(gram.diagonal()) / sums[0, 0], self.origin, self.X.dtype)
        if constant.any():
            gram[constant] = gram[:, constant] = right[constant] = 0
        squares = np.maximum(centred.diagonal()[features:], 0)
        return Moments(gram, right, squares, self.origin + means[:features], self.target_origin + means[features:])


class FoldMoments:
    """The `Moments` of the rows, and of folds that give them other weights. A fold costs the rows it leaves out."""

    def __init__(self, X: Features, Y: Vector, weights: Vector | None, intercept: bool) -> None:
        self._rows = Augmented.of(X, Y, weights, intercept)
        self._intercept = intercept
        self._sums = self._rows.gram(np.float64)
        require_finite(self._sums.trace(), stored_values(X))

    def of(self, weights: Vector | None) -> Moments:
        rows = self._rows
        if weights is rows.weights:
            return rows.moments(self._sums, self._intercept)
        assert weights is not None
        removed = (1.0 if rows.weights is None else rows.weights) - weights
        changed = np.flatnonzero(removed)
        if removed.min() >= 0 and 0 < len(changed) < np.count_nonzero(weights):
            factors = None if (removed[changed] == 1).all() else removed[changed]
            left_out = replace(rows, X=rows.X[changed], Y=rows.Y[changed], weights=factors)
            moments = rows.moments(self._sums - left_out.gram(np.float64), self._intercept)
            if (np.append(moments.gram.diagonal(), moments.squares) >= LOST_DIGITS * self._sums.diagonal()[1:]).all():
                return moments
        kept = np.flatnonzero(weights)
        fold = Augmented.of(rows.X[kept], rows.Y[kept], weights[kept], self._intercept)
        return fold.moments(fold.gram(np.float64), self._intercept)


def _most_threads(width: int) -> int:
    return max(1, THREADS_BYTES // (32 * width * width))  # each holds a matrix of sums and a block


def _column_products(block: Floats) -> Floats:
    """blockᵀ·block. Rare features are zero throughout most blocks, and the product's cost is the square of the rest."""
    width = block.shape[1]
    if width <= NARROW or block[:8].any(0).mean() >= 0.85:
        return block.T @ block
    used = (block != 0).any(0)
    live = np.flatnonzero(used)
    if len(live) >= 0.9 * width:
        return block.T @ block
    narrow = block.take(np.append(live, used.argmin()), 1)
    places = np.full(width, len(live))  # the other columns share one that is zero
    places[live] = np.arange(len(live))
    return (narrow.T @ narrow).take(places, 1)[places]


def summed_gram(blocks: Callable[[Iterator[slice]], Iterable[Floats]], length: int, size: int, width: int) -> Vector:
    """Σ blockᵀ·block in float64, over the blocks of this width that are made from the slices of a range."""

    @np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
    def share(slices: Iterator[slice]) -> Vector:
        sums = np.zeros((width, width))
        for block in blocks(slices):
            sums += _column_products(block)
        return sums

    return reduce(iadd, over_blocks(share, length, size, _most_threads(width)))


def about_mean(gram: Vector, intercept: bool = True) -> tuple[Vector, Vector]:
    """From Σ c·aaᵀ for rows a = (1, v): Σ c·(v − μ)(v − μ)ᵀ and μ, the mean of v. Without an intercept, μ is 0."""
    mean = gram[0, 1:] / gram[0, 0] if intercept and gram[0, 0] else np.zeros(len(gram) - 1)
    return gram[1:, 1:] - gram[1:, :1] * mean, mean


def centred_row_products(products: Floats, shares: Vector) -> Vector:
    """From XXᵀ, the same for the rows less their mean, in which each row has this share."""
    with_mean = products @ shares
    return products - with_mean[:, None] + (shares @ with_mean - with_mean)


def transposed(X: Floats) -> Floats:
    """A contiguous copy of Xᵀ. By blocks that stay in cache, it takes a fraction of NumPy's time."""
    result = np.empty(X.shape[::-1], X.dtype)
    size = max(64, BLOCK_ELEMENTS // X.shape[1])

    def copy(slices: Iterator[slice]) -> None:
        for taken in slices:
            result[:, taken] = X[taken].T

    over_blocks(copy, len(X), size)
    return result

"""Least squares by factorisation: the normal equations where they can be trusted, and QR where they cannot.

The rows are read in blocks, so no copy of X is made. Where many weights fit equally well, the shortest is returned.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.linalg import lapack

from torchgd.matrix.arrays import Features, Vector, as_dense, require_finite, rounding_of
from torchgd.parallel import over_blocks

BLOCK_ELEMENTS = 1 << 17
NARROW = 64  # columns
THREADS_BYTES = 1 << 30
FLOAT32_WORK = 1 << 31  # multiply-adds above which float32 data has float32 products, summed by blocks in float64
# A column that the others explain but for this share of its variance is beyond what a Gram matrix resolves.
SMALLEST_PIVOT = {4: 1e-4, 8: 1e-8}
FAINT = 1e-5  # of a column's spread: only a direction with less may be taken for the data's rounding
NULL_LENGTH = {4: 1e-5, 8: 1e-11}  # of X times a unit direction, for that direction to count as having no effect


@dataclass
class _Centred:
    """The problem, with its rows in blocks that are measured from a point near their mean."""

    X: Features
    Y: Vector
    weights: Vector | None
    alpha: float
    intercept: bool

    def __post_init__(self) -> None:
        # Any point near the mean keeps the sums from cancelling; the column of ones then gives the exact mean.
        used: Any = range(len(self.Y)) if self.weights is None else np.flatnonzero(self.weights)
        rows = np.array(used[:: max(1, len(used) // 32)])
        self.origin = [self._near_mean(as_dense(data[rows])) for data in (self.X, self.Y)]

    def _near_mean(self, sample: Any) -> Any:
        """For a constant column, exactly its value."""
        return (sample[0] + (sample - sample[0]).mean(0)) * self.intercept

    @property
    def width(self) -> int:
        return 1 + self.X.shape[1] + self.Y.shape[1]

    @property
    def block_rows(self) -> int:
        return min(len(self.Y), max(BLOCK_ELEMENTS // self.width, 2 * self.width))

    def blocks(self, slices: Iterable[slice], dtype: Any) -> Iterator[Any]:
        """Rows of √c·[1, x − origin, y − origin]. Each block overwrites the one before."""
        memory, features = np.empty((self.block_rows, self.width), dtype), self.X.shape[1]
        for taken in slices:
            block = memory[: len(self.Y) - taken.start]
            block[:, 0] = self.intercept
            np.subtract(as_dense(self.X[taken]), self.origin[0], out=block[:, 1 : 1 + features], dtype=dtype)
            np.subtract(self.Y[taken], self.origin[1], out=block[:, 1 + features :], casting="same_kind")
            if self.weights is not None:
                block *= np.sqrt(self.weights[taken, None]).astype(dtype)
            yield block

    @np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
    def products(self, slices: Iterable[slice], dtype: Any) -> Vector:
        """Σ blockᵀ·block. NumPy starts a loop for each row, so narrow ones are moved as one long vector instead."""
        X, features = self.X, self.X.shape[1]
        if not (isinstance(X, np.ndarray) and X.flags.c_contiguous and self.width < NARROW and self.weights is None):
            return _sum_of_products(self.blocks(slices, dtype))
        origins = np.tile(self.origin[0].astype(dtype), (self.block_rows, 1))
        moved, ends = np.empty_like(origins), np.full((self.width - features, self.block_rows), self.intercept, dtype)
        own, mixed, rest = np.zeros((features, features)), np.zeros((len(ends), features)), np.zeros((len(ends),) * 2)
        for taken in slices:
            count = len(X[taken])
            rows, others = np.subtract(X[taken], origins[:count], out=moved[:count]), ends[:, :count]
            np.subtract(self.Y[taken].T, self.origin[1][:, None], out=others[1:], casting="same_kind")
            own += rows.T @ rows
            mixed += others @ rows
            rest += np.vecdot(others[:, None], others)
        order = [features, *range(features), *range(features + 1, self.width)]
        return np.vstack([np.hstack([own, mixed.T]), np.hstack([mixed, rest])])[order][:, order]

    def over_rows(self, task: Callable[[Iterator[Any]], Any], dtype: Any, most_threads: int) -> list[Any]:
        return over_blocks(lambda slices: task(self.blocks(slices, dtype)), len(self.Y), self.block_rows, most_threads)

    def is_constant(self, squares: Vector, total: float) -> Any:
        """For each column, from its sum of squares about its mean: whether its values differ by rounding alone."""
        return np.sqrt(np.abs(squares) / (total or 1.0)) <= rounding_of(self.X.dtype) * np.abs(self.origin[0])

    def last_digits(self) -> Vector:
        """For each column, the unit of the last decimal that it is written with; 0 for whole or unrounded numbers."""
        sample = as_dense(self.X[:: max(1, len(self.Y) // 100)])
        units = np.zeros(sample.shape[1])
        for decimals in range(12, -1, -1):
            error = np.abs(sample.astype(float).round(decimals) - sample)
            units[(error <= np.spacing(np.abs(sample))).all(0)] = 10.0**-decimals * (decimals > 0)
        return units

    def with_bias(self, w: Vector, means: Vector) -> tuple[Vector, Vector]:
        """From weights (features, outputs), and the means of x − origin and y − origin."""
        return w.T, (self.origin[1] + means[len(w) :]) - (self.origin[0] + means[: len(w)]) @ w


@np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
def _sum_of_products(blocks: Iterator[Any]) -> Vector:
    """Σ blockᵀ·block in float64."""
    sums = None
    for block in blocks:
        sums = np.zeros((block.shape[1],) * 2) if sums is None else sums
        # Rare features are zero throughout most blocks, and the product's cost is the square of the rest.
        idle = block.shape[1] > 256 and block[:8].any(0).mean() < 0.85
        if idle and len(live := np.flatnonzero(used := (block != 0).any(0))) < 0.9 * block.shape[1]:
            narrow, places = block.take(np.append(live, used.argmin()), 1), np.full(len(used), len(live))
            places[live] = np.arange(len(live))  # and the other columns share one that is zero
            sums += (narrow.T @ narrow).take(places, 1)[places]
        else:
            sums += block.T @ block
    return sums  # type: ignore[return-value]


def _most_threads(side: int) -> int:
    """Each holds a matrix of sums and a block."""
    return max(1, THREADS_BYTES // (32 * side * side))


def _pivoted_solve(gram: Vector, right: Vector, precision: int) -> tuple[Vector, Vector, Vector]:
    """A solution that uses independent columns alone, a basis of the directions left out, and the columns' scales."""
    scale = np.sqrt(np.maximum(gram.diagonal(), 0))
    used = np.flatnonzero(scale)
    solution = np.zeros_like(right)
    if not len(used):
        return solution, solution[:, :0], scale
    scaled = (gram if len(used) == len(gram) else gram[used][:, used]) / scale[used] / scale[used, None]
    factor, order, rank, _ = lapack.dpstrf(scaled.T, tol=SMALLEST_PIVOT[precision], overwrite_a=True)
    kept, left = used[order[:rank] - 1], used[order[rank:] - 1]
    triangle, null = factor[:rank, :rank], np.zeros((len(gram), len(left)))
    solution[kept] = lapack.dpotrs(triangle, right[kept] / scale[kept, None])[0] / scale[kept, None]
    if len(left):
        null[kept] = lapack.dtrtrs(triangle, factor[:rank, rank:])[0] / -scale[kept, None]
        null[left, np.arange(len(left))] = 1 / scale[left]
    return solution, null, scale


def _by_normal_equations(problem: _Centred, dtype: Any) -> tuple[Vector, Vector, float] | None:
    d = problem.X.shape[1]
    threads = _most_threads(problem.width)
    sums = reduce(
        iadd, over_blocks(partial(problem.products, dtype=dtype), len(problem.Y), problem.block_rows, threads)
    )
    if not np.isfinite(sums.trace()):
        return None
    means = sums[0, 1:] / (sums[0, 0] or 1.0)
    centred = sums[1:, 1:] - sums[0, 1:, None] * means
    gram, right = centred[:d, :d], centred[:d, d:]
    constant = problem.is_constant(gram.diagonal(), sums[0, 0])
    gram[constant], gram[:, constant], right[constant] = 0, 0, 0
    gram[np.diag_indices(d)] += problem.alpha
    w, null, scale = _pivoted_solve(gram, right, np.dtype(dtype).itemsize)
    if null.size:
        # The Gram matrix cannot tell a direction without effect from one with a faint effect, but the rows can.
        probes = np.vstack([-means[:d] @ null, null, np.zeros((w.shape[1], null.shape[1]))]).astype(dtype)
        shares = problem.over_rows(lambda blocks: _sum_of_products(block @ probes for block in blocks), dtype, threads)
        effects = reduce(iadd, shares).diagonal()
        limit = NULL_LENGTH[problem.X.dtype.itemsize] ** 2 * np.square(null * scale[:, None]).sum(0)
        if problem.alpha or not (effects <= limit).all():
            return None
        w -= null @ np.linalg.lstsq(null, w, rcond=0)[0]
    return *problem.with_bias(w, means), max(0.0, 0.5 * float(centred[d:, d:].trace() - (w * right).sum()))


def _by_row_products(problem: _Centred, dtype: Any) -> tuple[Vector, Vector, float] | None:
    """For more features than rows: w = Xᵀa, with (XXᵀ + alpha·I)a = y."""
    X, (n, d) = problem.X, problem.X.shape
    roots = np.ones(n) if problem.weights is None else np.sqrt(problem.weights)
    unit = roots / np.linalg.norm(roots) * problem.intercept  # centring removes this direction
    shares, width = roots**2 / (roots @ roots) * problem.intercept, max(BLOCK_ELEMENTS // n, n)

    def columns(taken: slice) -> Any:
        return np.subtract(as_dense(X[:, taken]), problem.origin[0][taken], dtype=dtype).T

    products = reduce(
        iadd, over_blocks(lambda slices: _sum_of_products(map(columns, slices)), d, width, _most_threads(n))
    )
    if not np.isfinite(products.trace()):
        return None
    row_means, targets = products @ shares, problem.Y - problem.origin[1]
    products += (shares @ row_means - row_means) - row_means[:, None]
    products *= roots * roots[:, None]
    products += unit * (unit * products.trace() / n)[:, None]
    products[np.diag_indices(n)] += problem.alpha
    right = roots[:, None] * (targets - shares @ targets)
    a, null, _ = _pivoted_solve(products, right, np.dtype(dtype).itemsize)
    if null.size:
        return None
    factors = np.column_stack([roots[:, None] * a - shares[:, None] * (roots @ a), shares]).astype(dtype)
    sums = np.empty((d, factors.shape[1]))

    def combine(slices: Iterator[slice]) -> None:
        for taken in slices:
            sums[taken] = columns(taken) @ factors

    over_blocks(combine, d, max(64, BLOCK_ELEMENTS // n))
    means = np.concatenate([sums[:, -1], shares @ targets])
    return *problem.with_bias(sums[:, :-1], means), 0.5 * problem.alpha * float((a * right).sum())


def _by_qr(problem: _Centred) -> tuple[Vector, Vector, float]:
    """Reduce the rows to a triangle R, find the directions in which it has an effect, and solve within those."""
    d, first = problem.X.shape[1], 0 if problem.intercept else 1
    R, size = np.empty((0, problem.width - first)), problem.block_rows
    for block in problem.blocks((slice(start, start + size) for start in range(0, len(problem.Y), size)), np.float64):
        require_finite(np.square(block).sum(), block)
        R = np.asarray(np.linalg.qr(np.vstack([R, block[:, first:]]), mode="r"))
    total = R[0, 0] ** 2 if problem.intercept else float(len(problem.Y))
    means, R = (R[0, 1:] / R[0, 0], R[1:, 1:]) if problem.intercept else (np.zeros(R.shape[1]), R)
    A, right = R[:, :d], R[:, d:]
    A[:, problem.is_constant(np.square(A).sum(0), total)] = 0
    scale = np.linalg.norm(A, axis=0)

    _, sizes, directions = np.linalg.svd(A / np.where(scale, scale, 1), full_matrices=False)
    # Columns that repeat each other, and were then rounded, differ by that rounding. A fit to it would be wild.
    errors = np.linalg.norm(directions * problem.last_digits() / np.where(scale, scale, 1), axis=1) * np.sqrt(total)
    noise = np.maximum(np.minimum(errors, FAINT), max(4 * np.finfo(problem.X.dtype).eps, 1e-13) * sizes.max(initial=0))
    directions = directions[sizes > noise]
    rank = len(directions)
    basis = np.eye(d) if rank == d else np.empty((d, rank))
    if rank < d:
        order = np.argsort(-scale)  # with the large rows first, the small ones keep their digits
        basis[order] = scipy.linalg.qr((directions * scale).T[order], mode="economic", pivoting=True)[0]
    stacked = np.vstack([A @ basis, np.sqrt(problem.alpha) * np.eye(rank)])
    lengths = np.linalg.norm(stacked, axis=0)
    within = np.linalg.lstsq(stacked / lengths, np.pad(right, ((0, rank), (0, 0))), rcond=0)[0]
    w = basis @ (within / lengths[:, None])
    return *problem.with_bias(w, means), 0.5 * float(np.square(A @ w - right).sum() + problem.alpha * (w * w).sum())


def solve_directly(
    X: Features, Y: Vector, weights: Vector | None, alpha: float, intercept: bool
) -> tuple[Vector, Vector, float]:
    """The weights (outputs, features), the biases, and the objective's value."""
    with np.errstate(over="ignore", invalid="ignore"):
        problem, (rows, features) = _Centred(X, Y, weights, alpha, intercept), X.shape
        quick = _by_normal_equations if features <= rows else _by_row_products
        large = rows * features * min(rows, features) > FLOAT32_WORK
        result = quick(problem, X.dtype) if large and X.dtype == np.float32 else None
        return result or quick(problem, np.float64) or _by_qr(problem)

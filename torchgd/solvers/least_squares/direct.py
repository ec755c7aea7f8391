"""Least squares by factorisation: the normal equations where they can be trusted, and QR where they cannot.

Where many weights fit equally well, the shortest is returned.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from torchgd.matrix.arrays import Features, Floats, Vector, as_dense, is_rounding, require_finite
from torchgd.matrix.gram import BLOCK_ELEMENTS, Augmented, about_mean, centred_row_products, summed_gram
from torchgd.runtime.parallel import over_blocks

FLOAT32_WORK = 1 << 31  # multiply-adds above which float32 data has float32 products, summed by blocks in float64
# A column that the others explain but for this share of its variance is beyond what a Gram matrix resolves.
SMALLEST_PIVOT = {4: 1e-4, 8: 1e-8}
FAINT = 1e-5  # of a column's spread: only a direction with less may be taken for the data's rounding
NULL_LENGTH = {4: 1e-5, 8: 1e-11}  # of X times a unit direction, for that direction to count as having no effect


@dataclass
class _Problem(Augmented):
    alpha: float
    intercept: bool

    def with_bias(self, w: Vector, means: Vector) -> tuple[Vector, Vector]:
        """From weights (features, outputs), and the means of x and y as measured from their origins."""
        return w.T, (self.target_origin + means[len(w) :]) - (self.origin + means[: len(w)]) @ w


def _mean(sample: Floats) -> Floats:
    """For a constant column, exactly its value."""
    return sample[0] + (sample - sample[0]).mean(0)


def _last_digits(X: Features) -> Vector:
    """For each column, the unit of the last decimal that it is written with; 0 for whole or unrounded numbers."""
    sample = as_dense(X[:: max(1, X.shape[0] // 100)])
    units = np.zeros(sample.shape[1])
    for decimals in range(12, -1, -1):
        error = np.abs(sample.astype(float).round(decimals) - sample)
        units[(error <= np.spacing(np.abs(sample))).all(0)] = 10.0**-decimals * (decimals > 0)
    return units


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


def _by_normal_equations(problem: _Problem, dtype: Any) -> tuple[Vector, Vector, float] | None:
    d, sums = problem.X.shape[1], problem.gram(dtype)
    if not np.isfinite(sums.trace()):
        return None
    centred, means = about_mean(sums, problem.intercept)
    gram, right = centred[:d, :d], centred[:d, d:]
    constant = is_rounding(np.abs(gram.diagonal()) / sums[0, 0], problem.origin, problem.X.dtype)
    gram[constant], gram[:, constant], right[constant] = 0, 0, 0
    gram[np.diag_indices(d)] += problem.alpha
    w, null, scale = _pivoted_solve(gram, right, np.dtype(dtype).itemsize)
    if null.size:
        # The Gram matrix cannot tell a direction without effect from one with a faint effect, but the rows can.
        probes = np.vstack([-means[:d] @ null, null, np.zeros((w.shape[1], null.shape[1]))]).astype(dtype)

        def blocks(slices: Iterator[slice]) -> Iterator[Floats]:
            return (block @ probes for block in problem.blocks(slices, dtype))

        effects = summed_gram(blocks, len(problem.Y), problem.block_rows, null.shape[1]).diagonal()
        limit = NULL_LENGTH[problem.X.dtype.itemsize] ** 2 * np.square(null * scale[:, None]).sum(0)
        if problem.alpha or not (effects <= limit).all():
            return None
        w -= null @ np.linalg.lstsq(null, w, rcond=0)[0]
    return *problem.with_bias(w, means), max(0.0, 0.5 * float(centred[d:, d:].trace() - (w * right).sum()))


def _by_row_products(problem: _Problem, dtype: Any) -> tuple[Vector, Vector, float] | None:
    """For more features than rows: w = Xᵀa, with (XXᵀ + alpha·I)a = y."""
    X, (n, d) = problem.X, problem.X.shape
    roots = np.ones(n) if problem.weights is None else np.sqrt(problem.weights)
    unit = roots / np.linalg.norm(roots) * problem.intercept  # centring removes this direction
    shares, width = roots**2 / (roots @ roots) * problem.intercept, max(BLOCK_ELEMENTS // n, n)

    def columns(taken: slice) -> Any:
        return np.subtract(as_dense(X[:, taken]), problem.origin[taken], dtype=dtype).T

    products = summed_gram(lambda slices: map(columns, slices), d, width, n)
    if not np.isfinite(products.trace()):
        return None
    products, targets = centred_row_products(products, shares), problem.Y - problem.target_origin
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


def _by_qr(problem: _Problem) -> tuple[Vector, Vector, float]:
    """Reduce the rows to a triangle R, find the directions in which it has an effect, and solve within those."""
    d, first = problem.X.shape[1], 0 if problem.intercept else 1
    R, size = np.empty((0, problem.width - first)), problem.block_rows
    for block in problem.blocks((slice(start, start + size) for start in range(0, len(problem.Y), size)), np.float64):
        require_finite(np.square(block).sum(), block)
        R = np.asarray(np.linalg.qr(np.vstack([R, block[:, first:]]), mode="r"))
    total = R[0, 0] ** 2 if problem.intercept else float(len(problem.Y))
    means, R = (R[0, 1:] / R[0, 0], R[1:, 1:]) if problem.intercept else (np.zeros(R.shape[1]), R)
    A, right = R[:, :d], R[:, d:]
    A[:, is_rounding(np.square(A).sum(0) / total, problem.origin, problem.X.dtype)] = 0
    scale = np.linalg.norm(A, axis=0)

    _, sizes, directions = np.linalg.svd(A / np.where(scale, scale, 1), full_matrices=False)
    # Columns that repeat each other, and were then rounded, differ by that rounding. A fit to it would be wild.
    errors = np.linalg.norm(directions * _last_digits(problem.X) / np.where(scale, scale, 1), axis=1) * np.sqrt(total)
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
        used: Any = range(len(Y)) if weights is None else np.flatnonzero(weights)
        sampled = np.array(used[:: max(1, len(used) // 32)])
        origin, target_origin = (_mean(as_dense(data[sampled])) * intercept for data in (X, Y))
        problem, (rows, features) = _Problem(X, Y, weights, origin, target_origin, alpha, intercept), X.shape
        quick = _by_normal_equations if features <= rows else _by_row_products
        large = rows * features * min(rows, features) > FLOAT32_WORK
        result = quick(problem, X.dtype) if large and X.dtype == np.float32 else None
        return result or quick(problem, np.float64) or _by_qr(problem)

"""Least squares by factorisation: the normal equations where they can be trusted, and QR where they cannot.

Where many weights fit equally well, the shortest is returned.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike
from scipy.linalg import lapack

from torchgd.formulas.objective import allowed_gap
from torchgd.matrix.arrays import Features, Floats, Vector, as_dense, is_rounding, require_finite
from torchgd.matrix.gram import (
    BLOCK_ELEMENTS,
    FLOAT32_WORK,
    Augmented,
    Moments,
    centred_row_products,
    summed_gram,
    thin_product,
)
from torchgd.runtime.parallel import over_blocks

# By the bytes of a number. A column that the others explain but for this share of its variance is beyond what a Gram
# matrix resolves.
SMALLEST_PIVOT = {4: 1e-4, 8: 1e-8}
NULL_LENGTH = {4: 1e-5, 8: 1e-11}  # of X times a unit direction, for that direction to count as having no effect
FAINT = 1e-5  # of a column's spread: only a direction with less may be taken for the data's rounding
FLOAT32_ERROR = 4 * float(np.finfo(np.float32).eps)  # of a sum of products, as a share of the two vectors' lengths


class Fit(NamedTuple):
    """The weights (outputs, features), the biases and the objective.

    Attributes:
        gap: what float32 products may have added to the objective.
        constant: the best constant model's objective, against which that gap is judged.
    """

    weights: Vector
    bias: Vector
    value: float
    gap: float = 0.0
    constant: float = np.inf


class Cholesky:
    """The pivoted factor of gram + alpha·I, over those of its columns that are independent.

    Args:
        itemsize: of the numbers whose products the matrix holds.
    """

    def __init__(self, gram: Vector, alpha: float, itemsize: int) -> None:
        self.lengths = np.sqrt(np.maximum(gram.diagonal() + alpha, 0))
        self._scale = np.where(self.lengths, self.lengths, 1.0)[:, None]
        scaled = gram / self._scale
        scaled /= self._scale.T
        np.fill_diagonal(scaled, self.lengths > 0)
        self._factor, order, rank, _ = lapack.dpstrf(scaled.T, tol=SMALLEST_PIVOT[itemsize], overwrite_a=True)
        self._triangle = self._factor[:rank, :rank]
        self._kept = order[:rank] - 1
        self._left = order[rank:] - 1

    @property
    def is_singular(self) -> bool:
        """Columns of zeros do not count."""
        return bool(len(self._left) and self.lengths[self._left].any())

    def solve(self, right: Vector) -> Vector:
        solution = np.zeros(right.shape)
        if len(self._kept):
            solution[self._kept] = lapack.dpotrs(self._triangle, (right / self._scale)[self._kept])[0]
        return solution / self._scale

    def null_space(self) -> Vector:
        """A basis of the directions that were left out, as columns."""
        rank, used = len(self._kept), np.flatnonzero(self.lengths[self._left])
        null = np.zeros((len(self.lengths), len(used)))
        null[self._kept] = -lapack.dtrtrs(self._triangle, self._factor[:rank, rank + used])[0]
        null[self._left[used], np.arange(len(used))] = 1
        return null / self._scale

    def inverse_diagonal(self) -> Vector:
        diagonal = np.zeros(len(self.lengths))
        if len(self._kept):
            diagonal[self._kept] = np.square(np.triu(lapack.dtrtri(self._triangle)[0])).sum(1)
        return diagonal / self._scale[:, 0] ** 2


def fit_of(moments: Moments, w: Vector) -> Fit:
    """From the solution (features, outputs) of the normal equations."""
    value = max(0.0, float(moments.squares.sum() - (w * moments.right).sum()) / 2)
    return Fit(w.T, moments.target_mean - moments.mean @ w, value)


def _has_no_effect(rows: Augmented, directions: Vector, mean: Vector, lengths: Vector, dtype: np.dtype) -> bool:
    """The Gram matrix cannot tell a direction without effect from one with a faint effect, but the rows can."""
    probes, along_mean = directions.astype(dtype), ((mean - rows.origin) @ directions).astype(dtype)

    def blocks(slices: Iterator[slice]) -> Iterator[Floats]:
        return (block @ probes - others[0, :, None] * along_mean for block, others in rows.parts(slices, dtype))

    effects = summed_gram(blocks, len(rows.Y), rows.block_rows, directions.shape[1]).diagonal()
    limits = NULL_LENGTH[rows.X.dtype.itemsize] ** 2 * np.square(directions * lengths[:, None]).sum(0)
    return bool((effects <= limits).all())


def _by_normal_equations(rows: Augmented, alpha: float, intercept: bool, dtype: np.dtype) -> Fit | None:
    sums = rows.gram(dtype)
    if not np.isfinite(sums.trace()):
        return None
    moments = rows.moments(sums, intercept)
    factor = Cholesky(moments.gram, alpha, dtype.itemsize)
    w = factor.solve(moments.right)
    if factor.is_singular:
        null = factor.null_space()
        if alpha or not _has_no_effect(rows, null, moments.mean, factor.lengths, dtype):
            return None
        w -= null @ np.linalg.lstsq(null, w, rcond=0)[0]
    if dtype == np.float64:
        return fit_of(moments, w)
    # The products' errors leave each column a gradient, which costs its square over the curvature.
    columns, targets = np.split(sums.diagonal()[1:], [len(w)])
    variances = FLOAT32_ERROR**2 * columns * (columns @ np.square(w).sum(1) + targets.sum())
    gap = variances @ factor.inverse_diagonal() / 2 + FLOAT32_ERROR * targets.sum() / 2
    return fit_of(moments, w)._replace(gap=float(gap), constant=float(moments.squares.sum()) / 2)


class RowProducts:
    """For more features than rows: w = Xᵀa, with (XXᵀ + alpha·I)a = y, for rows that are centred and weighted.

    Attributes:
        matrix, right: XXᵀ and y.
        unit: the direction that centring removes from both. The matrix has `filling` there, to keep it regular.
    """

    def __init__(self, rows: Augmented, intercept: bool, dtype: DTypeLike) -> None:
        count, features = rows.X.shape
        self._rows = rows
        self._dtype = np.dtype(dtype)
        self._roots = roots = np.ones(count) if rows.weights is None else np.sqrt(rows.weights)
        self.unit = roots / np.linalg.norm(roots) if intercept else np.zeros(count)
        self._shares = self.unit**2
        width = max(BLOCK_ELEMENTS // count, 2 * count)
        products = summed_gram(lambda slices: map(self._columns, slices), features, width, count)
        self._squares = products.diagonal() * roots**2
        self.matrix = centred_row_products(products, self._shares)
        if rows.weights is not None:
            self.matrix *= roots * roots[:, None]
        self.filling = float(self.matrix.trace()) / count
        self.matrix += np.outer(self.filling * self.unit, self.unit)
        targets = rows.Y - rows.target_origin
        self._target_mean = rows.target_origin + self._shares @ targets
        self.right = roots[:, None] * (targets - self._shares @ targets)

    def _columns(self, taken: slice) -> Floats:
        columns, origin = as_dense(self._rows.X[:, taken]), self._rows.origin[taken]
        if origin.any():
            return np.subtract(columns, origin, dtype=self._dtype).T
        return columns.astype(self._dtype, copy=False).T

    def weights_of(self, a: Vector) -> tuple[Vector, Vector]:
        """For any number of solutions as columns: their weights as rows, and their products with the rows' mean."""
        features, shares = self._rows.X.shape[1], self._shares[:, None]
        factors = np.vstack([(self._roots[:, None] * a - shares * (self._roots @ a)).T, shares.T]).astype(self._dtype)
        sums = np.empty((len(factors), features))

        def combine(slices: Iterator[slice]) -> None:
            for taken in slices:
                sums[:, taken] = thin_product(factors, self._columns(taken).T)

        over_blocks(combine, features, max(64, BLOCK_ELEMENTS // len(a)))
        return sums[:-1], sums[:-1] @ (self._rows.origin + sums[-1])

    def fits(self, alphas: list[float]) -> list[Fit | None]:
        """None where the matrix does not resolve the answer."""
        if not np.isfinite(self.filling):
            return [None] * len(alphas)
        factors = (Cholesky(self.matrix, alpha, self._dtype.itemsize) for alpha in alphas)
        solutions, singular = zip(*((own.solve(self.right), own.is_singular) for own in factors), strict=True)
        weights, along_mean = (np.split(part, len(alphas)) for part in self.weights_of(np.hstack(solutions)))
        constant = float(np.square(self.right).sum()) / 2
        fits: list[Fit | None] = []
        for k, a in enumerate(solutions):
            value = alphas[k] * float((a * self.right).sum()) / 2
            fit = Fit(weights[k], self._target_mean - along_mean[k], value, self._gap(a), constant)
            fits.append(None if singular[k] else fit)
        return fits

    def _gap(self, a: Vector) -> float:
        """The products' errors leave each row a residual, and half the sum of their squares is the duality gap."""
        if self._dtype == np.float64:
            return 0.0
        return FLOAT32_ERROR**2 * float(self._squares.sum() * (self._squares @ np.square(a).sum(1))) / 2


def _last_digits(X: Features) -> Vector:
    """For each column, the unit of the last decimal that it is written with; 0 for whole or unrounded numbers."""
    sample = as_dense(X[:: max(1, X.shape[0] // 100)])
    units = np.zeros(sample.shape[1])
    for decimals in range(12, -1, -1):
        error = np.abs(sample.astype(float).round(decimals) - sample)
        units[(error <= np.spacing(np.abs(sample))).all(0)] = 10.0**-decimals if decimals else 0.0
    return units


def _effective_basis(A: Vector, X: Features, total_weight: float) -> Vector:
    """Orthonormal columns that span the directions in which A, which has the Gram matrix of X, has an effect."""
    features, lengths = A.shape[1], np.linalg.norm(A, axis=0)
    scale = np.where(lengths, lengths, 1)
    _, sizes, directions = np.linalg.svd(A / scale, full_matrices=False)
    # Columns that repeat each other, and were then rounded, differ by that rounding. A fit to it would be wild.
    errors = np.linalg.norm(directions * _last_digits(X) / scale, axis=1) * np.sqrt(total_weight)
    noise = np.maximum(np.minimum(errors, FAINT), max(4 * np.finfo(X.dtype).eps, 1e-13) * sizes.max(initial=0))
    directions = directions[sizes > noise]
    if len(directions) == features:
        return np.eye(features)
    basis = np.empty((features, len(directions)))
    order = np.argsort(-lengths)  # with the large rows first, the small ones keep their digits
    basis[order] = scipy.linalg.qr((directions * lengths).T[order], mode="economic", pivoting=True)[0]
    return basis


def _by_qr(rows: Augmented, alpha: float, intercept: bool) -> Fit:
    """Reduce the rows to a triangle R, find the directions in which it has an effect, and solve within those."""
    (count, features), size = rows.X.shape, rows.block_rows
    first = 0 if intercept else 1
    R = np.empty((0, rows.width - first))
    for block in rows.blocks((slice(start, start + size) for start in range(0, count, size)), np.float64):
        require_finite(np.square(block).sum(), block)
        R = np.asarray(np.linalg.qr(np.vstack([R, block[:, first:]]), mode="r"))
    total_weight, means = float(count), np.zeros(rows.width - 1)
    if intercept:
        total_weight, means, R = R[0, 0] ** 2, R[0, 1:] / R[0, 0], R[1:, 1:]
    A, right = R[:, :features], R[:, features:]
    A[:, is_rounding(np.square(A).sum(0) / total_weight, rows.origin, rows.X.dtype)] = 0

    basis = _effective_basis(A, rows.X, total_weight)
    rank = basis.shape[1]
    stacked = np.vstack([A @ basis, np.sqrt(alpha) * np.eye(rank)])
    lengths = np.linalg.norm(stacked, axis=0)
    within = np.linalg.lstsq(stacked / lengths, np.pad(right, ((0, rank), (0, 0))), rcond=0)[0]
    w = basis @ (within / lengths[:, None])
    bias = rows.target_origin + means[features:] - (rows.origin + means[:features]) @ w
    return Fit(w.T, bias, float(np.square(A @ w - right).sum() + alpha * np.square(w).sum()) / 2)


def _by_products(rows: Augmented, alpha: float, intercept: bool, dtype: np.dtype) -> Fit | None:
    if rows.X.shape[1] <= rows.X.shape[0]:
        return _by_normal_equations(rows, alpha, intercept, dtype)
    return RowProducts(rows, intercept, dtype).fits([alpha])[0]


def has_float32_products(X: Features) -> bool:
    """Large float32 data does, unless their rounding may cost more than the tolerance allows."""
    return bool(X.dtype == np.float32 and X.shape[0] * X.shape[1] * min(X.shape) > FLOAT32_WORK)


@np.errstate(over="ignore", invalid="ignore")
def solve_directly(rows: Augmented, alpha: float, intercept: bool, tol: float) -> Fit:
    if has_float32_products(rows.X):
        fit = _by_products(rows, alpha, intercept, rows.X.dtype)
        if fit and fit.gap <= allowed_gap(fit.value, tol, fit.constant, 0.0):
            return fit
    return _by_products(rows, alpha, intercept, np.dtype(float)) or _by_qr(rows, alpha, intercept)

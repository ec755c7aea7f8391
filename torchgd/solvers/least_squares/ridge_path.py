"""Ridge regression at many penalties from one matrix of products: on folds, or leaving out each row in turn."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from torchgd.matrix.arrays import Vector, require_finite, stored_values
from torchgd.matrix.gram import Augmented, FoldMoments
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import over_blocks
from torchgd.solvers.least_squares import LARGEST_MATRIX, targets_of
from torchgd.solvers.least_squares.direct import Cholesky, Fit, RowProducts, fit_of, solve_directly
from torchgd.solvers.models import Models


class RidgePaths:
    """For folds of the rows. Narrow ones share a Gram matrix."""

    def __init__(self, rows: MemoryRows, intercept: bool) -> None:
        self._X = rows.X
        self._Y = targets_of(rows)
        self._intercept = intercept
        self._moments = FoldMoments(rows.X, self._Y, rows.weights, intercept) if rows.features <= len(rows.y) else None

    def _rows(self, weights: Vector | None) -> Augmented:
        if weights is None:
            return Augmented.of(self._X, self._Y, None, self._intercept)
        kept = np.flatnonzero(weights)
        return Augmented.of(self._X[kept], self._Y[kept], weights[kept], self._intercept)

    @np.errstate(over="ignore", invalid="ignore")
    def of_fold(self, weights: Vector | None, alphas: list[float]) -> Models:
        fits: list[Fit | None]
        if self._moments is None:
            fits = RowProducts(self._rows(weights), self._intercept, np.float64).fits(alphas)
        else:
            moments = self._moments.of(weights)
            factors = (Cholesky(moments.gram, alpha, itemsize=8) for alpha in alphas)
            fits = [None if factor.is_singular else fit_of(moments, factor.solve(moments.right)) for factor in factors]
        found = [
            fit or solve_directly(self._rows(weights), alpha, self._intercept, tol=0.0)
            for fit, alpha in zip(fits, alphas, strict=True)
        ]
        return Models.of([(fit.weights, fit.bias) for fit in found], [0.0] * len(found))


def _by_columns(rows: Augmented, intercept: bool, alphas: Vector) -> Vector:
    """With X = USVᵀ, the fit is U·S²/(S² + alpha)·Uᵀy. A row's residual without it is its own over 1 − its leverage."""
    sums = rows.gram(np.float64)
    require_finite(sums.trace(), stored_values(rows.X))
    moments = rows.moments(sums, intercept)
    # A root of the Gram matrix has X's singular values, and unlike that matrix keeps those of the small columns.
    lengths = np.sqrt(np.maximum(moments.gram.diagonal(), 0))
    scale = np.where(lengths, lengths, 1)
    factor, order, rank, _ = lapack.dpstrf(moments.gram / scale / scale[:, None])
    root = np.triu(factor)[: max(rank, 1), np.argsort(order)] * lengths
    _, sizes, directions = np.linalg.svd(root, full_matrices=False)
    inverses = 1 / (sizes[:, None] ** 2 + alphas)
    coefficients = ((directions @ moments.right)[:, :, None] * inverses[:, None]).reshape(len(sizes), -1)
    along_mean = directions @ (moments.mean - rows.origin)
    target_mean = moments.target_mean - rows.target_origin
    residuals = np.empty((*rows.Y.shape, len(alphas)))

    def fill(slices: Iterator[slice]) -> None:
        own = list(slices)
        for taken, (block, others) in zip(own, rows.parts(own, np.float64), strict=True):
            roots = others[0, :, None]
            projected = block @ directions.T - roots * along_mean
            targets = others[1:].T - roots * target_mean
            errors = targets[:, :, None] - (projected @ coefficients).reshape(*targets.shape, -1)
            leverages = np.square(projected) @ inverses + (roots**2 / sums[0, 0] if intercept else 0)
            residuals[taken] = errors / (1 - leverages[:, None])

    over_blocks(fill, len(rows.Y), rows.block_rows)
    return residuals


def _by_rows(rows: Augmented, intercept: bool, alphas: Vector) -> Vector:
    """With G = (XXᵀ + alpha·I)⁻¹, a row's residual without it is its entry of Gy over its entry of G's diagonal."""
    products = RowProducts(rows, intercept, np.float64)
    require_finite(products.filling, stored_values(rows.X))
    values, vectors = scipy.linalg.eigh(products.matrix, driver="evd", overwrite_a=True, check_finite=False)
    inverses = 1 / (np.maximum(values, 0)[:, None] + alphas)
    diagonals = np.square(vectors) @ inverses - products.unit[:, None] ** 2 / (products.filling + alphas)
    solutions = vectors @ ((vectors.T @ products.right)[:, :, None] * inverses[:, None]).reshape(len(values), -1)
    return solutions.reshape(*rows.Y.shape, -1) / diagonals[:, None]


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def leave_one_out(rows: MemoryRows, intercept: bool, alphas: Vector) -> Vector:
    """Each row's residual in the fit to all the other rows, as (rows, outputs, alphas) (Rifkin and Lippert, 2007).

    A row without weight gets zeros.
    """
    if min(rows.X.shape) > LARGEST_MATRIX:
        raise ValueError(f"Leaving out each row of a {rows.X.shape} matrix would not fit in memory. Use cv=5.")
    X, Y, weights = rows.X, targets_of(rows), rows.weights
    residuals = np.zeros((*Y.shape, len(alphas)))
    kept = slice(None) if weights is None or weights.all() else np.flatnonzero(weights)
    if not isinstance(kept, slice) and weights is not None:
        X, Y, weights = X[kept], Y[kept], weights[kept]
    if len(Y) < 2:
        raise ValueError("Leaving out each row in turn needs at least 2 rows, but there is 1 sample with a weight.")
    method = _by_columns if X.shape[1] < len(Y) - 1 else _by_rows
    found = method(Augmented.of(X, Y, weights, intercept), intercept, alphas)
    residuals[kept] = found if weights is None else found / np.sqrt(weights)[:, None, None]
    return residuals

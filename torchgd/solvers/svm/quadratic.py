"""Solve (ridge·I + Σ cᵢ(xᵢ − μ)(xᵢ − μ)ᵀ) p = r over a list of rows: Newton's step once the bias is eliminated.

μ is the rows' weighted mean, or zero for a model without a bias. It is never subtracted from a row.
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import Matrix, add_moments, add_row, assign, dot, inner_product, prefetch_row
from torchgd.runtime.jit.loops import inner
from torchgd.solvers.conjugate_gradients import Search, advance, begin

FORCING = 1e-3  # the share of the squared residual that conjugate gradients may leave
# The share of the diagonal that preconditions, as in LIBLINEAR (Hsia, Chiang and Lin, 2018). Where few rows are free,
# most directions have the ridge's curvature alone, and the whole diagonal would spread those apart.
DIAGONAL_SHARE = 0.01


class System(NamedTuple):
    """A system's vectors, each as long as a row."""

    mean: Vector
    diagonal: Vector
    residual: Vector  # in: r
    solution: Vector
    direction: Vector
    product: Vector


def new_system(features: int) -> System:
    return System(*np.zeros((len(System._fields), features)))


@inner
def describe(X: Matrix, rows: Indices, weights: Vector, intercept: bool, system: System) -> float:
    """Set the system's mean, and its diagonal without the ridge. Returns the rows' total weight."""
    mean, diagonal = system.mean, system.diagonal
    mean[:] = 0.0
    diagonal[:] = 0.0
    total = 0.0
    for row in rows:
        total += weights[row]
        add_moments(X, row, weights[row], mean, diagonal)
    for j in range(len(mean)):
        mean[j] = mean[j] / total if intercept and total > 0 else 0.0
        diagonal[j] = max(diagonal[j] - total * mean[j] * mean[j], 1e-12 * diagonal[j])  # what rounding may hide
    return total


@inner
def _multiply(X: Matrix, rows: Indices, weights: Vector, ridge: float, system: System) -> None:
    """Set the product to the system's matrix times its direction."""
    direction, product = system.direction, system.product
    assign(product, direction, ridge)
    along_mean = inner_product(system.mean, direction)
    total = 0.0
    for k in range(len(rows)):
        coming = rows[min(k + 2, len(rows) - 1)]
        if coming > rows[k] + 2:  # the processor follows neighbours by itself
            prefetch_row(X, coming)
        factor = weights[rows[k]] * (dot(X, rows[k], direction) - along_mean)
        add_row(X, rows[k], factor, product)
        total += factor
    for j in range(len(product)):
        product[j] -= total * system.mean[j]


@inner
def solve_iteratively(X: Matrix, rows: Indices, weights: Vector, ridge: float, system: System, most: int) -> int:
    """By conjugate gradients, to within `FORCING`. Returns the number of iterations, which is `most` if it gave up."""
    for j in range(len(system.diagonal)):
        system.diagonal[j] = DIAGONAL_SHARE * system.diagonal[j] + ridge
    search = Search(system.solution, system.residual, system.direction, system.diagonal)
    norm = begin(search)
    target = FORCING * norm
    for iteration in range(most):
        if norm <= target:
            return iteration
        _multiply(X, rows, weights, ridge, system)
        norm, _ = advance(search, system.product, norm)
    return most


@inner
def solve_directly(gram: Vector, total: float, ridge: float, system: System, factor: Vector) -> None:
    """By Cholesky's factorisation, from the lower triangle of Σ cᵢxᵢxᵢᵀ and the total weight."""
    mean, solution = system.mean, system.solution
    for i in range(len(mean)):
        for j in range(i + 1):
            rest = gram[i, j] - total * mean[i] * mean[j] - inner_product(factor[i, :j], factor[j, :j])
            if j < i:
                factor[i, j] = rest / factor[j, j]
            else:  # rounding must not make a pivot negative
                factor[i, i] = np.sqrt(max(rest, 1e-14 * abs(gram[i, i]) - ridge, 0.0) + ridge)
        solution[i] = (system.residual[i] - inner_product(factor[i, :i], solution[:i])) / factor[i, i]
    for i in range(len(mean) - 1, -1, -1):
        solution[i] /= factor[i, i]
        for j in range(i):
            solution[j] -= factor[i, j] * solution[i]

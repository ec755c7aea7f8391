"""Solve (ridge·I + Σ cᵢ(xᵢ − μ)(xᵢ − μ)ᵀ) p = r over a list of rows: Newton's step once the bias is eliminated.

μ is the rows' weighted mean, or zero for a model without a bias. It is never subtracted from a row.
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.compiled import Indices, Matrix, Vector, add_moments, add_row, dot, inner_product, prefetch_row
from torchgd.runtime.jit.loops import entry, inner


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


@entry
def describe(X: Matrix, rows: Indices, weights: Vector, intercept: bool, system: System) -> float:
    """Set the system's mean, and its diagonal without the ridge. Returns the rows' total weight."""
    mean, diagonal, total = system.mean, system.diagonal, 0.0
    mean[:], diagonal[:] = 0.0, 0.0
    for row in rows:
        total += weights[row]
        add_moments(X, row, weights[row], mean, diagonal)
    for j in range(len(mean)):
        mean[j] = mean[j] / total if intercept and total > 0 else 0.0
        diagonal[j] = max(diagonal[j] - total * mean[j] * mean[j], 1e-12 * diagonal[j])
    return total


@entry
def add_normal_product(
    X: Matrix, rows: Indices, weights: Vector, p: Vector, along_mean: float, result: Vector
) -> float:
    """result += Σ cᵢ(xᵢ·p − μ·p)xᵢ. Returns the sum of those factors."""
    total = 0.0
    for k in range(len(rows)):
        if rows[min(k + 2, len(rows) - 1)] > rows[k] + 2:  # the processor follows neighbours by itself
            prefetch_row(X, rows[min(k + 2, len(rows) - 1)])
        factor = weights[rows[k]] * (dot(X, rows[k], p) - along_mean)
        add_row(X, rows[k], factor, result)
        total += factor
    return total


@inner
def conjugate_gradients(
    X: Matrix, rows: Indices, weights: Vector, ridge: float, system: System, target: float, most: int
) -> int:
    """Improve the solution until the residual's squared norm is at most `target`, dividing by the system's diagonal.

    Returns:
        The number of iterations.
    """
    mean, diagonal, residual, solution, direction, product = system
    norm = np.inf
    for iteration in range(most):
        previous, norm = norm, 0.0
        for j in range(len(mean)):
            norm += residual[j] * residual[j] / diagonal[j]
        if norm <= target:
            return iteration
        for j in range(len(mean)):
            direction[j] = residual[j] / diagonal[j] + norm / previous * direction[j]
            product[j] = ridge * direction[j]
        along_mean = inner_product(mean, direction)
        total = add_normal_product(X, rows, weights, direction, along_mean, product)
        curvature = inner_product(direction, product) - total * along_mean
        if not curvature > 0:
            return iteration  # only rounding is left
        for j in range(len(mean)):
            solution[j] += norm / curvature * direction[j]
            residual[j] -= norm / curvature * (product[j] - total * mean[j])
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

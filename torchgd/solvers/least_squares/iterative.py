"""Least squares for one output at a time, without forming a matrix: conjugate gradients and coordinate descent.

Both eliminate the bias by working with centred rows, and neither ever subtracts the mean from the data.
"""

import threading
from math import inf
from typing import Any

import numpy as np
import scipy.linalg

from torchgd.solvers.compiled import entry
from torchgd.solvers.design import Design
from torchgd.solvers.matrix import Matrix, Vector, add_row, add_weighted_row, dot
from torchgd.solvers.quadratic import System, conjugate_gradients, describe, new_system

# Dividing by the diagonal slows conjugate gradients on text, and changes which of several solutions they reach.
# So a column is rescaled only by as much as its size lies outside this range, relative to the usual one.
EVEN_RANGE = 1e-4, 1e2


@entry
def _describe(X: Matrix, rows: Any, weights: Vector, intercept: bool, system: System) -> float:
    return describe(X, rows, weights, intercept, system)


@entry
def _transposed_product(X: Matrix, factors: Vector, result: Vector) -> None:
    for row in range(len(factors)):
        add_row(X, row, factors[row], result)


@entry
def _iterate(X: Matrix, rows: Any, weights: Vector, alpha: float, system: System, norm: float, target: float) -> tuple:
    return conjugate_gradients(X, rows, weights, alpha, system, norm, target, 1)


@entry
def _sweep(
    columns: Matrix, weights: Vector, alpha: float, mean: Vector, diagonal: Vector, w: Vector, errors: Vector
) -> float:
    """Jump to the minimum along each axis in turn. Returns the sum of slope²/curvature, twice the gain.

    Args:
        errors: cᵢ(xᵢ·w − yᵢ), which is kept up to date.
    """
    total, weight, gain = errors.sum(), weights.sum(), 0.0
    for j in range(len(w)):
        if diagonal[j] + alpha > 0:
            slope = dot(columns, j, errors) - mean[j] * total + alpha * w[j]
            step = -slope / (diagonal[j] + alpha)
            w[j], gain = w[j] + step, gain - slope * step
            add_weighted_row(columns, j, step, weights, errors)
            total += step * mean[j] * weight
    return gain


class Columns:
    """What all outputs share: the rows' weights, and each column's weighted mean and sum of squares about it."""

    def __init__(self, design: Design, weights: Vector, alpha: float, tol: float, max_iter: int) -> None:
        self.design, self.weights, self.alpha, self.tol, self.max_iter = design, weights, alpha, tol, max_iter
        self.rows, system = np.flatnonzero(weights), new_system(design.features)
        _describe(design.matrix, self.rows, weights, design.intercept, system)
        self.mean, self.diagonal = system.mean, system.diagonal


class _Output:
    """Iterates until the gradient has shrunk by the factor `tol`."""

    def __init__(self, shared: Columns, y: Vector) -> None:
        self._shared, self.finished, self.converged = shared, False, False
        self._y_mean = shared.weights @ y / shared.weights.sum() * shared.design.intercept
        # Targets of length 1 keep every square within range, whatever their size and the features'.
        self._unit = float(scipy.linalg.norm(np.sqrt(shared.weights) * (self._y_mean - y), check_finite=False)) or 1.0
        self._errors = shared.weights * ((self._y_mean - y) / self._unit)
        self._start, self._gain = 0.5 * bool(self._errors.any()), 0.0
        self.trace: list[float] = []
        self._w = np.zeros(shared.design.features)

    def _iterate(self) -> None:
        """Set `converged`, and `_gain` to twice the objective's fall so far."""
        raise NotImplementedError

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        while not self.finished and len(self.trace) < iterations and not cancelled.is_set():
            self._iterate()
            self.trace.append((self._start - 0.5 * self._gain) * self._unit * self._unit)
            self.finished = self.converged or len(self.trace) >= self._shared.max_iter

    def weights(self) -> tuple[Vector, float]:
        w = self._w * self._unit
        return w, self._y_mean - np.einsum("i,i", self._shared.mean, w)

    def release(self) -> None:
        self._errors = np.empty(0)


class ConjugateGradients(_Output):
    def __init__(self, shared: Columns, y: Vector, divisors: Vector) -> None:
        super().__init__(shared, y)
        residual, direction, product = np.zeros((3, len(self._w)))
        _transposed_product(shared.design.matrix, -self._errors, residual)
        self._system: Any = System(shared.mean, divisors, residual, self._w, direction, product)
        self._right, self._norm = residual.copy(), inf
        self._target = shared.tol**2 * float((residual**2 / divisors).sum())

    @staticmethod
    def divisors(shared: Columns) -> Vector:
        sizes = shared.diagonal + shared.alpha
        ratios = sizes / (np.median(sizes[sizes > 0]) if sizes.any() else 1.0)
        return np.where(sizes > 0, sizes / ratios.clip(*EVEN_RANGE), 1.0)

    def _iterate(self) -> None:
        shared, system = self._shared, self._system
        arguments = shared.rows, shared.weights, shared.alpha, system, self._norm, self._target
        self._norm, _ = _iterate(shared.design.matrix, *arguments)
        self.converged = self._norm <= self._target
        self._gain = float(sum(np.einsum("i,i", self._w, vector) for vector in (self._right, system.residual)))

    def release(self) -> None:
        super().release()
        self._system = self._right = np.empty(0)


class CoordinateDescent(_Output):
    def __init__(self, shared: Columns, y: Vector, transposed: Matrix) -> None:
        super().__init__(shared, y)
        self._transposed = transposed

    def _iterate(self) -> None:
        shared = self._shared
        gain = _sweep(
            self._transposed, shared.weights, shared.alpha, shared.mean, shared.diagonal, self._w, self._errors
        )
        self._gain += gain
        self.converged = gain <= shared.tol**2 * self._gain

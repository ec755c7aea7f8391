"""Coordinate descent on a quadratic with an elastic-net penalty, as in glmnet (Friedman, Hastie and Tibshirani, 2010).

minimise  g·d + ½ Σ hᵢ((xᵢ − μ)·d)² + penalty(w + d)  over the step d

μ is the rows' mean under h, which eliminates the bias. It is never subtracted from the data, so sparse columns stay so.
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Vector
from torchgd.matrix.compiled import Matrix, add_weighted_row, dot, score_rows
from torchgd.matrix.products import sums_and_squares
from torchgd.runtime.jit.loops import entry
from torchgd.solvers.l1.optimality import Iterates, Terms, axis_gain, axis_minimum, values_and_gaps

ROUND = 5  # sweeps between extrapolations, as in Bertrand and Massias (2021)


class Quadratic(NamedTuple):
    columns: Matrix  # its rows are X's columns
    curvatures: Vector  # h
    mean: Vector  # μ
    diagonal: Vector  # each column's Σ hᵢ(xᵢ − μ)²
    gradient: Vector  # g


def centred_sums(sums: Vector, squares: Vector, curvatures: Vector, intercept: bool) -> tuple[Vector, Vector]:
    """A quadratic's mean and diagonal, from each column's Σ hᵢxᵢ and Σ hᵢxᵢ². Rounding may not cancel the latter."""
    total = curvatures.sum()
    mean = sums / total if intercept and total > 0 else np.zeros(len(sums))
    return mean, np.maximum(squares - sums * mean, 1e-12 * squares)


def moments_under(X: Matrix, curvatures: Vector, intercept: bool) -> tuple[Vector, Vector]:
    """The same, from the rows."""
    sums, squares, _ = sums_and_squares(X, curvatures)
    return centred_sums(sums, squares, curvatures, intercept)


@entry
def sweep(model: Quadratic, penalty: Terms, w: Vector, changes: Vector, every: bool) -> float:
    """Jump to the minimum along each axis in turn. Returns how far the objective fell.

    Args:
        changes: hᵢ·xᵢ·d for the step so far, which is kept up to date.
        every: whether the weights that are zero get a turn too. Most of them stay zero.
    """
    total, weight, gain = changes.sum(), model.curvatures.sum(), 0.0
    for j in range(len(w)):
        if model.diagonal[j] + penalty.l2 > 0 and (every or w[j] != 0):
            slope = model.gradient[j] + dot(model.columns, j, changes) - model.mean[j] * total
            new = axis_minimum(w[j], slope, model.diagonal[j], penalty)
            if new != w[j]:
                gain += axis_gain(w[j], new, slope, model.diagonal[j], penalty)
                add_weighted_row(model.columns, j, new - w[j], model.curvatures, changes)
                total += (new - w[j]) * model.mean[j] * weight
                w[j] = new
    return gain


class Descent:
    """Sweeps from the weights w, which it moves in place."""

    def __init__(self, model: Quadratic, w: Vector, loss: float, penalty: Terms) -> None:
        self._model = model
        self._penalty = penalty
        self._w = w
        self._start = w.copy()
        self._first_loss = loss
        self._changes = np.zeros(len(model.curvatures))
        self._lengths = np.sqrt(model.diagonal)
        self.sweeps = 0

    def gradient_and_loss(self) -> tuple[Vector, float]:
        model = self._model
        gradient = model.gradient - model.mean * self._changes.sum()
        products = np.empty(len(gradient))
        score_rows(model.columns, self._changes, 0.0, products, 0)
        gradient += products
        change = float((gradient + model.gradient) @ (self._w - self._start)) / 2
        return gradient, max(self._first_loss + change, 0.0)

    def run(self, tolerance: float, share: float, most_sweeps: float) -> bool:
        """Says whether it reached the tolerance or the share of a `PathGoal`, with about this many sweeps at most."""
        w, changes, total_gain = self._w, self._changes, 0.0
        while True:
            iterates, their_changes = [w.copy()], []
            for number in range(ROUND):
                gain = sweep(self._model, self._penalty, w, changes, number == 0)
                self.sweeps += 1
                total_gain += gain
                if gain <= share * total_gain and share > 0:
                    return True
                iterates.append(w.copy())
                their_changes.append(changes.copy())
            if tolerance >= 0 and self._gap() <= tolerance:
                return True
            if self.sweeps >= most_sweeps:
                return False
            self._extrapolate(np.array(iterates), np.array(their_changes))

    def _gap(self) -> float:
        gradient, loss = self.gradient_and_loss()
        iterates = Iterates(self._w[None], gradient[None], np.array([loss]))
        return float(values_and_gaps(iterates, self._lengths, self._penalty, np.ones(1))[1, 0])

    def _extrapolate(self, iterates: Vector, their_changes: Vector) -> None:
        """Try the combination of the iterates whose steps cancel most (Anderson acceleration)."""
        steps = np.diff(iterates, axis=0) * self._lengths
        shares = np.linalg.lstsq(steps @ steps.T, np.ones(len(steps)), rcond=1e-12)[0]
        if not shares.sum() > 0:
            return
        shares /= shares.sum()
        w, changes = shares @ iterates[1:], shares @ their_changes
        is_allowed = not self._penalty.positive or w.min() >= 0
        if is_allowed and self._value(w, changes) < self._value(self._w, self._changes):
            self._w[:] = w
            self._changes[:] = changes

    def _value(self, w: Vector, changes: Vector) -> float:
        model, step = self._model, w - self._start
        h = model.curvatures
        scores = np.divide(changes, h, out=np.zeros(len(h)), where=h > 0)
        loss = model.gradient @ step + (scores @ changes - changes.sum() * (model.mean @ step)) / 2
        return float(loss + self._penalty.l1 * np.abs(w).sum() + self._penalty.l2 * (w @ w) / 2)

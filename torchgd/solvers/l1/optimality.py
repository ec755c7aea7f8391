"""What the penalty asks of the weights: the best value for one of them, and the duality gap of them all."""

from typing import NamedTuple

import numpy as np

from torchgd.formulas.penalties import Penalty, proximal_step
from torchgd.matrix.arrays import Vector, rounding_of
from torchgd.runtime.jit.loops import entry, inner

ROUNDING = rounding_of(float)


class Terms(NamedTuple):
    """A `Penalty` as compiled code takes it."""

    l1: float
    l2: float
    positive: bool

    def times(self, strength: float) -> "Terms":
        return Terms(float(strength * self.l1), float(strength * self.l2), self.positive)


class PathGoal(NamedTuple):
    """Several problems that are solved in turn, each from the last one's solution.

    Attributes:
        strengths: the multiple of the penalty in each.
        tolerances: the duality gap at which each is done.
        share: each is also done once a sweep gains only this share of what all its sweeps have gained.
    """

    penalty: Terms
    strengths: Vector
    tolerances: Vector
    share: float


class Iterates(NamedTuple):
    """Weights, as a row for each of several penalties, with the loss and its gradient there."""

    weights: Vector
    gradients: Vector
    losses: Vector


def terms_of(penalty: Penalty) -> Terms:
    return Terms(float(penalty.l1), float(penalty.l2), bool(penalty.positive))


@inner
def axis_minimum(w: float, slope: float, curvature: float, penalty: Terms) -> float:
    """Where one weight does best, while the others stay as they are."""
    best = proximal_step(w, slope, curvature, penalty.l1, penalty.l2)
    return 0.0 if penalty.positive and best < 0 else best


@inner
def axis_gain(w: float, new: float, slope: float, curvature: float, penalty: Terms) -> float:
    """How far the objective falls when one weight moves from `w` to `new`."""
    step = new - w
    smooth = step * (slope + 0.5 * curvature * step + 0.5 * penalty.l2 * (new + w))
    return -smooth - penalty.l1 * (abs(new) - abs(w))


@entry
def dual_points(
    w: Vector, gradient: Vector, lengths: Vector, noise: float, loss: float, penalty: Terms
) -> tuple[float, float]:
    """The loss's slopes give a bound below the optimum in two ways, where the gradient exceeds the L1 penalty.

    Args:
        lengths: of the columns. Up to `noise` times its length, a column's gradient is put down to rounding.

    Returns:
        The factor that scales the slopes down until it no longer does; and the penalty's conjugate, which is taken off
        the bound if they are left as they are.
    """
    largest = squares = steepest = size = 0.0
    for j in range(len(w)):
        magnitude = (-gradient[j] if penalty.positive else abs(gradient[j])) - noise * lengths[j]
        size += lengths[j] * abs(w[j])
        if magnitude > penalty.l1 and lengths[j] > 0:
            largest = max(largest, magnitude)
            squares += (magnitude - penalty.l1) ** 2
            steepest = max(steepest, magnitude / lengths[j])
    if largest == 0:
        return 1.0, 0.0
    if penalty.l2 > 0:
        return penalty.l1 / largest, squares / (2 * penalty.l2)
    if penalty.l1 > 0:
        return penalty.l1 / largest, np.inf
    # Nothing holds the weights back, so this is an estimate: for an optimum of at most twice their size.
    return 0.0, steepest * (2 * size + np.sqrt(2 * loss))


@entry
def value_and_gap(w: Vector, gradient: Vector, lengths: Vector, loss: float, penalty: Terms) -> tuple[float, float]:
    """The objective of least squares with this loss and gradient, and its duality gap beyond rounding."""
    loss = max(loss, 0.0)
    cost = along = size = 0.0
    for j in range(len(w)):
        cost += penalty.l1 * abs(w[j]) + 0.5 * penalty.l2 * w[j] * w[j]
        along += w[j] * gradient[j]
        size += lengths[j] * abs(w[j])
    noise = ROUNDING * (size + np.sqrt(2 * loss))
    factor, conjugate = dual_points(w, gradient, lengths, noise, loss, penalty)
    gap = cost + min((1 - factor) ** 2 * loss + factor * along, along + conjugate)
    return loss + cost, max(gap - noise * size, 0.0)


@entry
def _measure(iterates: Iterates, lengths: Vector, penalty: Terms, strengths: Vector, results: Vector) -> None:
    for k in range(len(strengths)):
        own = Terms(strengths[k] * penalty.l1, strengths[k] * penalty.l2, penalty.positive)
        value, gap = value_and_gap(iterates.weights[k], iterates.gradients[k], lengths, iterates.losses[k], own)
        results[0, k] = value
        results[1, k] = gap


def values_and_gaps(iterates: Iterates, lengths: Vector, penalty: Terms, strengths: Vector) -> Vector:
    """`value_and_gap` at these multiples of the penalty, as two rows."""
    results = np.empty((2, len(strengths)))
    _measure(iterates, lengths, penalty, strengths, results)
    return results

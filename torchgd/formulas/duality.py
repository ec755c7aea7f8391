"""The SVM's two objectives, for any kernel.

Primal: minimise ½‖w‖² + C Σ loss(z, y).
Dual: maximise Σα − ½‖Σ αyφ(x)‖² − softness/2 · Σα², with 0 ≤ α ≤ limit and Σαy = 0.
The hinge has limit C and no softness, the squared hinge softness 1/(2C) and no limit, and the hard margin neither.
Any primal value lies above the optimum and any feasible dual value below it, so their gap bounds the error.
"""

from math import inf

from torchgd.formulas.operations import Number, where


def dual_step(alpha: Number, shortfall: Number, curvature: Number, softness: Number, limit: Number) -> Number:
    """The best α for one row whose margin is short by 1 − yz, and rises by `curvature` for each unit of α."""
    alpha = (curvature * alpha + shortfall) / (curvature + softness)
    return where(alpha < 0, 0.0, where(alpha > limit, limit, alpha))


def row_gap(alpha: Number, shortfall: Number, loss: Number, C: Number, softness: Number, curvature: Number) -> Number:
    """One row's share of the gap. A hard margin has no C, and a loss is then priced at a little over its α."""
    price = where(inf > C, C, 2 * alpha + shortfall / curvature)
    return where(loss > 0, price * loss, 0.0) - alpha * shortfall + 0.5 * softness * alpha * alpha


def balancing(own: Number, other: Number) -> Number:
    """The factor on one class's α that makes Σαy = 0, given each class's sum: the heavier is scaled down."""
    return where(own > other, other / own, 1.0)


def dual_objective(total: Number, norm: Number, squares: Number, softness: Number) -> Number:
    """From Σα, ‖Σ αyφ(x)‖² and Σα²."""
    return total - 0.5 * norm - 0.5 * softness * squares


def soft_objective(norm: Number, loss: Number, C: Number) -> Number:
    """From ‖w‖² and the sum of the losses."""
    return 0.5 * norm + where(loss > 0, C * loss, 0.0)


def hard_objective(norm: Number, lowest: Number) -> Number:
    """That of (w, b)/lowest, which has no loss, given the lowest margin yz; infinite if a row is on the wrong side."""
    return where(lowest > 0, 0.5 * norm / (lowest * lowest), inf)


def relative_gap(primal: Number, dual: Number) -> Number:
    """At most this share of the primal value is above the optimum."""
    return where(primal > dual, 1 - dual / primal, 0.0)

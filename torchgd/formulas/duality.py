"""The dual of ½‖w‖² + Σ price·loss(z, y), where a row's price is C times its weight.

Each row has a coefficient a for each output, and w = Σ a·x. The dual is −½‖w‖² − Σ price·conjugate(−a/price), and a
free bias adds the constraint Σa = 0. At the optimum a = −price·slope. Any primal value lies above the optimum and any
feasible dual value below it, so their gap bounds the error.

An SVM's coefficients are written a = αy, and its dual is Σα − ½‖w‖² − softness/2 · Σα², with 0 ≤ α ≤ limit. The hinge
has limit C and no softness, the squared hinge softness 1/(2C) and no limit, and the hard margin neither.
"""

from math import inf

from torchgd.formulas.losses import HINGE, LOGISTIC, SOFTMAX, SQUARED_HINGE, Loss
from torchgd.formulas.operations import Number, maximum, positive_part, row_sum, where


def over_outputs(loss: Loss, values: Number) -> Number:
    """The sum over the outputs that the loss ties."""
    return row_sum(values) if loss.tied else values


def least_divergence(p: Number, q: Number) -> Number:
    """At most p·ln(p/q) − p + q, whose second derivative by p is 1/p."""
    return 0.5 * (p - q) * (p - q) / (maximum(p, q) + 1e-300)


def row_gap(loss: Loss, a: Number, z: Number, y: Number, price: Number) -> Number:
    """One row's share of the gap, which is zero where a = −price·slope (Fenchel and Young).

    Under the logistic loss and softmax it is a divergence between two sets of probabilities. For speed, a lower bound
    that needs no logarithm stands for that, and near the optimum they agree.
    """
    assert loss.conjugate
    u = a * (-1 / price)
    if loss == SOFTMAX:
        return price * row_sum(least_divergence(u + positive_part(y), loss.slope(z, y) + positive_part(y)))
    if loss == LOGISTIC:
        p, q = -y * u, -y * loss.slope(z, y)
        return price * (least_divergence(p, q) + least_divergence(1 - p, 1 - q))
    return price * over_outputs(loss, loss.value(z, y) + loss.conjugate(u, y) - u * z)


def ascent_step(loss: Loss, a: Number, z: Number, y: Number, price: Number, curvature: Number) -> Number:
    """Better coefficients for one row, whose scores rise by `curvature` for each unit of them.

    They move towards −price·slope. But for the change in the scores, the dual would peak there, and gain the row's gap.
    Taking that rise for a parabola gives the step's length. It never lowers the dual, as that is concave.
    """
    if loss in (HINGE, SQUARED_HINGE):  # the exact step, which puts α at its bounds and not only near them
        softness, limit = softness_and_limit(loss, price)
        return y * margin_step(y * a, 1 - y * z, curvature, softness, limit)
    direction = -price * loss.slope(z, y) - a
    gap = row_gap(loss, a, z, y, price)
    length = gap / (gap + 0.5 * curvature * over_outputs(loss, direction * direction))
    return a + where(gap > 0, length, 0.0) * direction


def softness_and_limit(loss: Loss, price: Number) -> tuple[Number, Number]:
    """Of the hinge or the squared hinge."""
    return (0.5 / price, inf) if loss.curvature else (0.0, price)


def margin_step(alpha: Number, shortfall: Number, curvature: Number, softness: Number, limit: Number) -> Number:
    """The best α for one row whose margin is short by 1 − yz, and rises by `curvature` for each unit of α."""
    alpha = (curvature * alpha + shortfall) / (curvature + softness)
    return where(alpha < 0, 0.0, where(alpha > limit, limit, alpha))


def balancing(own: Number, other: Number) -> Number:
    """The factor on one class's α that makes Σαy = 0, given each class's sum: the heavier is scaled down."""
    return where(own > other, other / own, 1.0)


def dual_objective(total: Number, norm: Number, squares: Number, softness: Number) -> Number:
    """An SVM's, from Σα, ‖w‖² and Σα²."""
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

"""How near the optimum is near enough, for every linear solver.

Much of an objective may be beyond any model's reach: the noise of a weak signal, or the loss of one wild target. So a
gap is held against what the fit has gained over the best constant model, as well as against the objective. Near the
optimum, the gap over that gain is the square of the weights' relative error, in the Hessian's norm.

Values here are Σ cᵢ·loss + penalty, without `Objective.scale`.
"""

from typing import NamedTuple

import numpy as np

from torchgd.formulas.losses import SQUARED, Loss
from torchgd.formulas.objective import EXACT, Objective, allowed_gap, wanted_gap
from torchgd.formulas.operations import Number
from torchgd.matrix.arrays import Targets, Vector, evenly_spaced
from torchgd.matrix.rows import Rows, Sums
from torchgd.solvers.solution import PERFECT_FIT, Task

SAMPLED_TARGETS = 1 << 14  # their best bias is within about 1/this of the objective of the best for all


class Yardstick(NamedTuple):
    """The last three arguments of `allowed_gap`. `constant` and `floor` are numbers, or have one for each output."""

    tol: float
    constant: Number
    floor: Number

    def allowed_gap(self, value: Number) -> Number:
        return allowed_gap(value, self.tol, self.constant, self.floor)

    def wanted_gap(self, value: Number) -> Number:
        """The aim of a solver that judges by gradients, which show a gap that the objective's rounding hides."""
        return wanted_gap(value, self.tol, self.constant, self.floor)

    def of_output(self, output: int) -> "Yardstick":
        """For one output that is solved by itself, in plain numbers."""
        return Yardstick(self.tol, float(self.constant[output]), float(self.floor[output]))

    def of_sum(self) -> "Yardstick":
        """For the sum of all the outputs' objectives, in plain numbers."""
        return Yardstick(self.tol, float(np.sum(self.constant)), float(np.sum(self.floor)))

    def by_problem(self, tied: bool) -> list[tuple[slice, "Yardstick"]]:
        """The outputs that must be solved together, each group with its own."""
        if tied:
            return [(slice(0, len(self.constant)), self.of_sum())]
        return [(slice(output, output + 1), self.of_output(output)) for output in range(len(self.constant))]

    def relative(self, gap: float, value: float) -> float:
        """The gap as it is reported: as a share of the objective."""
        return gap / (max(value, self.floor) or 1.0)


class ConstantModel(NamedTuple):
    """The best model without weights: each output's bias, and its objective."""

    bias: Vector
    values: Vector


def yardstick_for(task: Task, constant: ConstantModel | None = None) -> Yardstick:
    """With a `constant` and a `floor` for each output. Outputs that the loss ties need `of_sum`."""
    values = (constant or best_constant(task.objective, task.rows)).values
    share = 0.0 if task.objective.loss.takes_classes else PERFECT_FIT
    return Yardstick(float(task.tol), values, share * values)


def best_constant(objective: Objective, rows: Rows) -> ConstantModel:
    """It reads the rows' targets and weights, and none of their features."""
    with np.errstate(all="ignore"):  # a class may have no rows; a solver refuses targets that overflow
        return _of_classes(objective, rows) if rows.has_classes else _of_numbers(objective, rows)


def _of_classes(objective: Objective, rows: Rows) -> ConstantModel:
    """The rows of a class have the same loss, so only their total weight counts."""
    loss, classes = objective.loss, max(rows.outputs, 2)

    def class_weights(y: Targets, weights: Vector | None) -> Sums:
        return [np.bincount(y, weights, classes).astype(float)]

    (totals,) = rows.sum_targets(class_weights)
    whole = totals.sum()
    own = totals[-rows.outputs :]
    shares = (own / whole).clip(EXACT, 1 - EXACT)
    if loss.tied:  # softmax
        if not objective.intercept:
            shares = np.full(classes, 1 / classes)
        logarithms = np.log(shares)
        return ConstantModel(logarithms - logarithms.mean(), -own * logarithms)
    if objective.intercept:  # the optima of the logistic loss, of a squared one, and of the hinge
        candidates = np.array([np.log(shares / (1 - shares)), 2 * shares - 1, np.sign(2 * shares - 1)])
    else:
        candidates = np.zeros((1, rows.outputs))
    positive, negative = loss.value(candidates, np.array([[[1.0]], [[-1.0]]]))
    values = own * positive + (whole - own) * negative
    return ConstantModel(np.choose(values.argmin(0), candidates), values.min(0))


def _of_numbers(objective: Objective, rows: Rows) -> ConstantModel:
    """Shards are random samples, so the best bias for each process's first one is nearly that for all."""
    bias = np.zeros(rows.outputs)
    if objective.intercept:
        y, weights = rows.first_targets()
        bias = _best_bias(objective.loss, y.reshape(len(y), -1).astype(float, copy=False), weights)

    def losses(y: Targets, weights: Vector | None) -> Sums:
        values = objective.loss.value(bias, y.reshape(len(y), -1))
        return [values.sum(0) if weights is None else weights[weights > 0] @ values[weights > 0]]

    return ConstantModel(bias, *rows.sum_targets(losses))


def _best_bias(loss: Loss, targets: Vector, weights: Vector | None) -> Vector:
    """Where the slopes add up to zero. For the squared loss that is the mean."""
    if loss is SQUARED:
        return np.average(targets, 0, weights)

    usable = np.arange(len(targets)) if weights is None else np.flatnonzero(weights)
    taken = usable[evenly_spaced(len(usable), SAMPLED_TARGETS)]
    targets = targets[taken]
    row_weights = np.ones(len(taken)) if weights is None else weights[taken]

    def slope_at(bias: Vector) -> Vector:
        return row_weights @ loss.slope(bias, targets)

    # Bisection among the sorted targets, which takes no longer if some are wild; then the secant between two of them.
    ordered, outputs = np.sort(targets, axis=0), np.arange(targets.shape[1])
    low, high = np.zeros(len(outputs), int), np.full(len(outputs), len(ordered) - 1)
    while (high - low > 1).any():
        middle = (low + high) // 2
        beyond = slope_at(ordered[middle, outputs]) > 0
        low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
    below, above = ordered[low, outputs], ordered[high, outputs]
    falling, rising = slope_at(below), slope_at(above)
    return below + (above - below) * np.where(rising > falling, falling / (falling - rising), 0.0)

"""One pass over the rows: the objective and its gradient at a model, and whatever else is wanted of the same rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.formulas.operations import Number
from torchgd.matrix.arrays import Floats, Vector
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Rows, Sums
from torchgd.solvers.curvature import bounded_curvature

Measure: TypeAlias = Callable[[Block, Number], Sums]  # of a block, and its rows' curvatures


class Evaluation(NamedTuple):
    """What a pass found. The vectors have a number for each output.

    Attributes:
        values: the objective.
        totals: the sum of the rows' curvatures.
        measured: the sums that `measure` made.
        slope_changes: the most that the last step changed a row's slope, which for log loss is its probability.
    """

    values: Vector
    gradient: Floats
    totals: Vector
    measured: Sums
    slope_changes: Vector | None


def _weights_and_bias(model: Floats) -> tuple[Floats, Floats]:
    return np.ascontiguousarray(model[:, :-1].T), model[:, -1]


def evaluate(
    objective: Objective, rows: Rows, model: Floats, measure: Measure | None = None, last_step: Floats | None = None
) -> Evaluation:
    """`slope_changes` cost another product, and are found only if the step that led to the model is given."""
    loss, penalty, intercept = objective
    weights, bias = _weights_and_bias(model)
    step = None if last_step is None else _weights_and_bias(last_step)

    is_constant = not weights.any()

    def of_block(block: Block) -> Sums:
        z = block.constant_scores(bias) if is_constant else block.scores(weights, bias)
        y = block.targets()
        slopes = loss.slope(z, y)
        curvature = bounded_curvature(loss, z, y, slopes)
        changes = [block.largest(abs(curvature * block.scores(*step)))] if step else []
        slopes = block.weighted(slopes)
        curvature = block.weighted(curvature)
        return [
            block.total(block.weighted(loss.value(z, y))),
            block.column_sums(slopes),
            block.total(slopes),
            block.total(curvature),
            changes,
            *(measure(block, curvature) if measure else ()),
        ]

    losses, by_weight, by_bias, totals, changes, *measured = rows.sum(of_block)
    gradient = model * penalty.l2
    gradient[:, :-1] += by_weight.T
    gradient[:, -1] = by_bias if intercept else 0
    values = losses + 0.5 * penalty.l2 * np.square(model[:, :-1]).sum(1).astype(float)
    return Evaluation(values, gradient, totals, measured, np.max(changes, axis=0) if step else None)

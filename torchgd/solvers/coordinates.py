"""Coordinate descent on a quadratic with an elastic-net penalty, as in glmnet (Friedman, Hastie and Tibshirani, 2010).

minimise  g·d + ½ Σ hᵢ((xᵢ − μ)·d)² + penalty(w + d)  over the step d

μ is the rows' mean under h, which eliminates the bias. It is never subtracted from the data, so sparse columns stay so.
"""

from typing import NamedTuple

from torchgd.formulas.penalties import proximal_step
from torchgd.jit.loops import entry
from torchgd.matrix.arrays import Vector
from torchgd.matrix.compiled import Matrix, add_weighted_row, dot


class Quadratic(NamedTuple):
    columns: Matrix  # its rows are X's columns
    curvatures: Vector  # h
    mean: Vector  # μ
    diagonal: Vector  # each column's Σ hᵢ(xᵢ − μ)²
    gradient: Vector  # g


@entry
def sweep(model: Quadratic, l1: float, l2: float, w: Vector, changes: Vector, sweeps: int, enough: float) -> float:
    """Jump to the minimum along each axis in turn, until a sweep gains at most `enough`. Returns the whole gain.

    Args:
        changes: hᵢ·xᵢ·d for the step so far, which is kept up to date.
    """
    total, weight, whole = changes.sum(), model.curvatures.sum(), 0.0
    for number in range(sweeps):
        gain = 0.0
        for j in range(len(w)):
            # Most weights that are zero stay so, and get a turn in only some of the sweeps.
            if model.diagonal[j] + l2 > 0 and (w[j] != 0 or number % 4 == 0):
                slope = model.gradient[j] + dot(model.columns, j, changes) - model.mean[j] * total
                new = proximal_step(w[j], slope, model.diagonal[j], l1, l2)
                step = new - w[j]
                if step != 0:
                    gain -= step * (slope + 0.5 * model.diagonal[j] * step + 0.5 * l2 * (new + w[j]))
                    gain -= l1 * (abs(new) - abs(w[j]))
                    add_weighted_row(model.columns, j, step, model.curvatures, changes)
                    w[j], total = new, total + step * model.mean[j] * weight
        whole += gain
        if gain <= enough and number % 4 == 0:
            break
    return whole

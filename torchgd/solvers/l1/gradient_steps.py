"""Proximal gradient steps on all the features at once, with the step lengths of Barzilai and Borwein (1988).

A step is one pass over the rows as they lie. So where most of the features get a weight and the
columns are nearly independent, the fit is done before they could be copied or multiplied together. The steps need not
lower the objective, so the best point is kept. On correlated columns they creep, so they are given up once the gap
falls behind the steady rate that would close it in time.
"""

import numpy as np

from torchgd.matrix.arrays import Vector
from torchgd.matrix.design import Design
from torchgd.matrix.products import normal_product
from torchgd.runtime.jit.loops import entry
from torchgd.solvers.l1.coordinates import moments_under
from torchgd.solvers.l1.optimality import Terms, axis_minimum, value_and_gap

FIRST_STEPS = 5  # in which the step lengths find the largest curvatures, and the gap may not fall yet


@entry
def _find_step(w: Vector, gradient: Vector, curvatures: Vector, penalty: Terms, step: Vector) -> None:
    for j in range(len(w)):
        new = axis_minimum(w[j], gradient[j], curvatures[j], penalty) if curvatures[j] > 0 else 0.0
        step[j] = new - w[j]


def take_gradient_steps(
    design: Design,
    row_weights: Vector,
    start: tuple[Vector, Vector, float],
    penalty: Terms,
    tolerance: float,
    most: int,
) -> Vector:
    """The weights after at most so many steps from the `start`: weights, with the loss's gradient and value there."""
    w, gradient, loss = start
    mean, diagonal = moments_under(design.matrix, row_weights, design.intercept)
    lengths = np.sqrt(diagonal)
    step = np.empty(len(w))
    best = w
    lowest, first_gap = value_and_gap(w, gradient, lengths, loss, penalty)
    least_gap = first_gap
    stiffness = 1.0  # the last step's curvature, as a multiple of what the diagonal alone would give
    for taken in range(1, most + 1):
        _find_step(w, gradient, stiffness * diagonal, penalty, step)
        product = normal_product(design.matrix, step, -float(mean @ step), row_weights)
        curvature = float(step @ product)
        if not curvature > 0:
            break
        stiffness = curvature / float(step * diagonal @ step)
        loss += float(step @ gradient) + curvature / 2
        w = w + step
        gradient = gradient + product
        value, gap = value_and_gap(w, gradient, lengths, loss, penalty)
        if gap <= tolerance:
            return w
        if value < lowest:
            best = w
            lowest = value
        least_gap = min(least_gap, gap)
        if taken >= FIRST_STEPS and least_gap > first_gap ** (1 - taken / most) * tolerance ** (taken / most):
            break
    return best

"""Dual coordinate ascent: maximise the dual over one α at a time, keeping w = Σαyx.

The constraint Σαy = 0 is met by the method of multipliers, with the bias as the multiplier: rows are scored with
b + ρΣαy, ρ joins each row's curvature, and b += ρΣαy after each pass. Rows are taken as x − centre, which shortens
them and so lengthens the steps; that is done by bookkeeping, and sparse rows stay sparse.
"""

from typing import Any

import numpy as np

from torchgd.formulas.duality import dual_step, row_gap
from torchgd.formulas.losses import hinge, squared_hinge
from torchgd.matrix.compiled import (
    Indices,
    Matrix,
    Vector,
    add_row,
    dot,
    inner_product,
    length,
    prefetch_row,
    score_rows,
)
from torchgd.runtime.jit.loops import entry, inner, prefetch
from torchgd.solvers.svm.state import State, combine, evaluate

RHO = 0.05  # of the rows' mean squared length
ROW_COST = 20  # visiting a row takes as long as this many entries


@inner
def shuffle(rows: Indices, numbers: Any) -> None:
    for k in range(len(rows) - 1, 0, -1):
        numbers.seed = numbers.seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = np.int64((numbers.seed >> np.uint64(32)) * np.uint64(k + 1) >> np.uint64(32))
        rows[k], rows[other] = rows[other], rows[k]


@inner
def is_settled(alpha: float, limit: float, shortfall: float, clearance: float) -> bool:
    """Whether a row is at a bound, and far enough from the margin to be likely to stay there."""
    return (alpha == 0 and shortfall < -clearance) or (alpha == limit and shortfall > clearance)


@entry
def ascend(
    X: Matrix,
    state: State,
    numbers: Any,
    centre: Vector,
    along_centre: Vector,
    lengths: Vector,
    active: Indices,
    target: float,
    budget: float,
) -> None:
    """Pass over the unsettled rows, then score all the rows, for the bounds and for the next call.

    The passes end when those rows' share of the relative gap is about `target`, or the work reaches `budget`.
    """
    w, signs, weights = state.w, state.signs, state.weights
    count, centre_norm, imbalance = 0, inner_product(centre, centre), numbers.imbalance
    rho = RHO * (state.spread.sum() or 1.0) * numbers.intercept
    for row in range(len(signs)):
        shortfall = 1 - signs[row] * state.scores[row]
        if weights[row] > 0 and not is_settled(
            state.alpha[row], weights[row] * numbers.limit, shortfall, numbers.violation
        ):
            active[count] = row
            count += 1
    # From here w holds Σαyx, and the centred rows' weights are w − Σαy·centre.
    for j in range(len(w)):
        w[j] = state.positive[j] - state.negative[j]
    w_centre = inner_product(w, centre)
    bias = numbers.bias + w_centre - imbalance * centre_norm

    clearance, total = 0.2, state.alpha.sum()
    while True:
        shuffle(active[:count], numbers)
        kept, gap, moved, squares, work = 0, 0.0, 0.0, 0.0, 1.0
        for k in range(count):
            far, row = active[min(k + 6, count - 1)], active[k]
            for array in (signs, weights, state.alpha, along_centre, lengths):
                prefetch(array, far)
            prefetch(X.starts, far)
            prefetch(X.stops, far)
            prefetch_row(X, active[min(k + 2, count - 1)])

            y, weight, alpha = signs[row], weights[row], state.alpha[row]
            z = dot(X, row, w) - w_centre + imbalance * (centre_norm - along_centre[row] + rho) + bias
            work += length(X, row) + ROW_COST
            if is_settled(alpha, weight * numbers.limit, 1 - y * z, clearance):
                continue
            active[kept] = row
            kept += 1
            curvature = max(lengths[row] - 2 * along_centre[row] + centre_norm + rho, 1e-12 * lengths[row], 1e-100)
            new = dual_step(alpha, 1 - y * z, curvature, numbers.softness / weight, weight * numbers.limit)
            if new != alpha:
                loss = squared_hinge(z, y) if numbers.squared else hinge(z, y)
                price = numbers.C * weight
                gap += row_gap(alpha, 1 - y * z, loss, price, numbers.softness / weight, curvature)
                moved, squares = moved + 1, squares + ((new - alpha) * curvature) ** 2
                state.alpha[row], total = new, total + new - alpha
                add_row(X, row, (new - alpha) * y, w)
                imbalance += (new - alpha) * y * numbers.intercept
                w_centre += (new - alpha) * y * along_centre[row]
                work += length(X, row)
        count, clearance = kept, 2 * np.sqrt(squares / max(moved, 1.0))
        bias += rho * imbalance
        numbers.work += work
        # At the optimum Σα is between one and two times the objective.
        if gap <= 0.5 * target * total or numbers.work >= budget:
            break

    for j in range(len(w)):
        w[j] -= imbalance * centre[j]
    numbers.bias, numbers.violation = bias - inner_product(w, centre), clearance + 0.05
    score_rows(X, w, numbers.bias, state.scores, 0)
    evaluate(state, numbers)
    combine(X, state, numbers)

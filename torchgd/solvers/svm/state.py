"""A two-class linear SVM in the making, and the bounds on its optimum that each iterate gives."""

from typing import Any, NamedTuple

import numpy as np

from torchgd.formulas.duality import balancing, dual_objective, hard_objective, soft_objective
from torchgd.formulas.losses import hinge, squared_hinge
from torchgd.matrix.compiled import Matrix, Vector, add_row, assign, inner_product, length
from torchgd.runtime.jit.loops import inner

# Compiled code changes these in place, as the fields of one record.
NUMBERS = np.dtype(
    (
        np.record,
        [
            *((name, float) for name in ("C", "softness", "limit")),  # for a row of weight 1
            *((name, bool) for name in ("squared", "intercept")),
            *((name, float) for name in ("bias", "imbalance")),  # the iterate's b and Σαy
            *((name, float) for name in ("primal", "best_bias", "dual")),  # the best so far
            ("hull_distance", float),  # between the classes, in standard deviations: no margin can be wider
            ("work", float),  # entries visited
            ("seed", np.uint64),
            *((name, float) for name in ("smoothing", "violation", "decrement", "gap_before")),
            *((name, np.int64) for name in ("stage_steps", "idle_stages")),
            ("direct", bool),
            ("rho", float),
        ],
    )
)


class State(NamedTuple):
    """Vectors with an element for each row, then vectors with one for each feature."""

    signs: Vector
    weights: Vector  # a factor on each row's C
    scores: Vector
    alpha: Vector
    best_scores: Vector
    best_alpha: Vector
    w: Vector
    best_w: Vector
    positive: Vector  # Σαx over one class
    negative: Vector
    spread: Vector


@inner
def combine(X: Matrix, state: State, numbers: Any) -> None:
    """Add up each class's αx, and keep α if its balanced form has the best dual value so far."""
    positive, negative = state.positive, state.negative
    positive[:], negative[:] = 0.0, 0.0
    sums, squares = (0.0, 0.0), (0.0, 0.0)
    for row in range(len(state.alpha)):
        alpha, side = state.alpha[row], state.signs[row] > 0
        if alpha > 0:
            add_row(X, row, alpha, positive if side else negative)
            square = alpha * alpha / state.weights[row]
            sums = sums[0] + alpha * side, sums[1] + alpha * (not side)
            squares = squares[0] + square * side, squares[1] + square * (not side)
            numbers.work += length(X, row)
    numbers.imbalance = sums[0] - sums[1] if numbers.intercept else 0.0
    up, down = (balancing(sums[0], sums[1]), balancing(sums[1], sums[0])) if numbers.intercept else (1.0, 1.0)

    total, norm, distance = up * sums[0] + down * sums[1], 0.0, 0.0
    for j in range(len(positive)):
        element = up * positive[j] - down * negative[j]
        norm += element * element
        distance += element * element / state.spread[j] if state.spread[j] > 0 else 0.0
    if total > 0:
        numbers.hull_distance = min(numbers.hull_distance, 2 * np.sqrt(distance) / total)
    dual = dual_objective(total, norm, up * up * squares[0] + down * down * squares[1], numbers.softness)
    if dual >= numbers.dual:
        numbers.dual = dual
        for row in range(len(state.alpha)):
            state.best_alpha[row] = state.alpha[row] * (up if state.signs[row] > 0 else down)


@inner
def evaluate(state: State, numbers: Any) -> None:
    """Keep w and b, or the multiple of them that has no loss, if that is the best primal value so far."""
    loss, lowest = 0.0, np.inf
    for row in range(len(state.scores)):
        z, y = state.scores[row], state.signs[row]
        if state.weights[row] > 0:
            loss += state.weights[row] * (squared_hinge(z, y) if numbers.squared else hinge(z, y))
            lowest = min(lowest, y * z)
    norm = inner_product(state.w, state.w)
    soft, hard = soft_objective(norm, loss, numbers.C), hard_objective(norm, lowest)
    # The slightly larger factor keeps rounding from leaving a margin just under 1, which a huge C would magnify.
    primal, factor = (soft, 1.0) if soft <= hard else (hard, (1 + 1e-14) / lowest)
    if primal <= numbers.primal * (1 + 1e-15):  # at a tie, the later iterate is the closer
        numbers.primal, numbers.best_bias = primal, factor * numbers.bias
        assign(state.best_w, state.w, factor)
        assign(state.best_scores, state.scores, factor)

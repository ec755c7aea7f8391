"""Newton's method on a smoothed primal, which no scaling of the features can slow down.

Each row's α is the dual step from an anchor, with the smoothing τ as its curvature. That makes the objective
piecewise quadratic, with gradient w − Σαyx. Once a stage has minimised it, the anchors move to α and τ shrinks if the
margins need it (the method of multipliers), so the exact optimum is reached at a finite τ. The squared hinge is smooth
already, and takes τ = 0 as soon as that is no great leap.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import extending
from numpy.typing import NDArray

from torchgd.formulas.duality import dual_step, relative_gap
from torchgd.matrix.compiled import (
    Indices,
    Matrix,
    Vector,
    add_outer_products,
    assign,
    inner_product,
    length,
    score_rows,
)
from torchgd.runtime.jit.loops import entry, inner
from torchgd.solvers.svm.margins import TOUCHING
from torchgd.solvers.svm.quadratic import System, conjugate_gradients, describe, solve_directly
from torchgd.solvers.svm.state import State, combine, evaluate

SHRINK = 0.2
IDLE_STAGES = 12  # without a better bound, after which only rounding is left
MOST_ITERATIONS = 500  # of conjugate gradients in one step


class Newton(NamedTuple):
    """Newton's own memory. The matrices are empty where there are too many features for them."""

    anchors: Vector
    changes: Vector  # of the scores along the step
    free: Indices  # the rows whose α is between its bounds: they alone have curvature
    counted: NDArray[np.bool_]  # whether a row is in `gram`
    gram: Vector
    factor: Vector
    system: System


@extending.register_jitable
def factoring_work(squares: float, features: int, dense: bool) -> float:
    """Of a direct solution, in entries visited, from the sum of the squares of the rows' numbers of entries."""
    return squares / (8 if dense else 2) + features / 16 * features * features


@inner
def alpha_at(state: State, numbers: Any, newton: Newton, row: int, t: float) -> tuple[float, bool]:
    """A row's α at t times the step, and whether it is free."""
    weight, z = state.weights[row], state.scores[row] + t * newton.changes[row]
    if weight == 0:
        return 0.0, False
    limit = weight * numbers.limit
    alpha = dual_step(
        newton.anchors[row], weight * (1 - state.signs[row] * z), numbers.smoothing, numbers.softness, limit
    )
    return alpha, 0 < alpha < limit


@inner
def set_alpha(X: Matrix, state: State, numbers: Any, newton: Newton) -> None:
    for row in range(len(state.alpha)):
        state.alpha[row] = alpha_at(state, numbers, newton, row, 0.0)[0]
    combine(X, state, numbers)


@inner
def find_direction(X: Matrix, state: State, numbers: Any, newton: Newton) -> float:
    """Leave the step for w in the system's solution, and return the one for b."""
    system, weights, ridge = newton.system, state.weights, numbers.smoothing + numbers.softness
    count, entries, changing, rebuilding = 0, 1.0, 0.0, 0.0
    for row in range(len(weights)):
        is_free = 0 < state.alpha[row] < weights[row] * numbers.limit
        newton.free[count], size = row, float(length(X, row))
        count, entries = count + is_free, entries + size * is_free
        changing += size * size * (is_free != newton.counted[row])
        rebuilding += size * size * is_free
    free, features = newton.free[:count], len(state.w)
    total = describe(X, free, weights, numbers.intercept, system)

    # Conjugate gradients get as much work as a factorisation would take, and once that is not enough, no more turns.
    direct_cost = factoring_work(min(changing, rebuilding), features, X.dense) if len(newton.gram) else np.inf
    most = int(min(direct_cost / (2 * entries + 4 * features), MOST_ITERATIONS))
    for direct in (False, True):
        start = 0.0
        for j in range(features):
            descent = state.positive[j] - state.negative[j] - state.w[j]
            system.residual[j], system.solution[j] = ridge * (descent - system.mean[j] * numbers.imbalance), 0.0
            system.diagonal[j] += ridge
            start += system.residual[j] ** 2 / system.diagonal[j]
        if direct:
            afresh = rebuilding <= 4 * changing  # which also clears the rounding that removing rows leaves behind
            if afresh:
                newton.gram[:], newton.counted[:] = 0.0, False
            count = 0  # the list of free rows, and the changes, are not needed again before they are rewritten
            for row in range(len(weights)):
                is_free = 0 < state.alpha[row] < weights[row] * numbers.limit
                if is_free != newton.counted[row]:
                    newton.free[count], newton.changes[count] = row, weights[row] if is_free else -weights[row]
                    newton.counted[row], count = is_free, count + 1
            add_outer_products(X, count, newton.free, newton.changes, newton.gram)
            solve_directly(newton.gram, total, ridge, system, newton.factor)
            numbers.work, numbers.direct = numbers.work + direct_cost, True
        elif not len(newton.gram) or (most >= 8 and not numbers.direct):
            taken = conjugate_gradients(X, free, weights, ridge, system, 1e-3 * start, most)
            numbers.work += taken * (2 * entries + 4 * features)
            if taken < most or not len(newton.gram):
                break
    # With no free row the bias has no curvature, and the line search finds its step.
    return ridge * numbers.imbalance / (total or 1.0) - inner_product(system.mean, system.solution)


@inner
def search_line(state: State, numbers: Any, newton: Newton) -> tuple[float, float]:
    """Where the slope along the step is zero, by Newton's method inside a bracket; and the slope at the start."""
    step = newton.system.solution
    w_step, step_step = inner_product(state.w, step), inner_product(step, step)
    t, low, high, first = 0.0, 0.0, np.inf, 0.0
    for trial in range(60):
        slope, curvature = w_step + t * step_step, 0.0
        for row in range(len(state.alpha)):
            alpha, is_free = alpha_at(state, numbers, newton, row, t)
            slope -= alpha * state.signs[row] * newton.changes[row]
            curvature += is_free * state.weights[row] * newton.changes[row] ** 2
        numbers.work += 4 * len(state.alpha)
        first = first if trial else slope
        if not first < 0 or abs(slope) <= -1e-3 * first:
            break
        low, high = (t, high) if slope < 0 else (low, t)
        t = t - slope / (step_step + curvature / (numbers.smoothing + numbers.softness)) if trial else 1.0
        if not low < t < high:
            t = 0.5 * (low + high) if high < np.inf else 4 * low
    return t, first


@inner
def end_stage_if_done(X: Matrix, state: State, numbers: Any, newton: Newton) -> None:
    violation = 0.0
    for row in range(len(state.alpha)):
        if state.weights[row] > 0:
            violation += (numbers.smoothing * (state.alpha[row] - newton.anchors[row])) ** 2 / state.weights[row]
    gradient = 0.0
    for j in range(len(state.w)):
        gradient += (state.positive[j] - state.negative[j] - state.w[j]) ** 2
    # The stage is solved well enough when what is left of it is small beside what moving the anchors will gain.
    gain = violation / (numbers.smoothing or 1.0)
    close = max(numbers.decrement, gradient) <= 0.2 * gain
    if not (close or numbers.decrement <= 1e-12 * (gain + numbers.dual) or numbers.stage_steps >= 50):
        return
    gap = numbers.primal - numbers.dual
    numbers.idle_stages = numbers.idle_stages + 1 if numbers.gap_before <= gap < np.inf else 0
    numbers.gap_before, numbers.stage_steps = gap, 0
    if violation > max(0.01 * numbers.violation, 1e-20):
        numbers.smoothing *= SHRINK if numbers.smoothing > 10 * numbers.softness else 0.0
    numbers.violation = violation
    assign(newton.anchors, state.alpha, 1.0)
    set_alpha(X, state, numbers, newton)


@entry
def newton_steps(
    X: Matrix, state: State, numbers: Any, newton: Newton, pass_work: float, tol: float, budget: float, trace: Vector
) -> int:
    """Step until the gap is at most `tol`, the work reaches `budget` or the trace of primal values is full."""
    if numbers.stage_steps < 0:  # the first call
        numbers.stage_steps = 0
        set_alpha(X, state, numbers, newton)
    for done in range(len(trace)):
        bias_step = find_direction(X, state, numbers, newton)
        score_rows(X, newton.system.solution, bias_step, newton.changes, 0)
        t, slope = search_line(state, numbers, newton)
        if not np.isfinite(slope * t):
            numbers.idle_stages, trace[done] = IDLE_STAGES, numbers.primal
            return done + 1
        for j in range(len(state.w)):
            state.w[j] += t * newton.system.solution[j]
        for row in range(len(state.scores)):
            state.scores[row] += t * newton.changes[row]
        numbers.bias, numbers.decrement = numbers.bias + t * bias_step, -slope * min(t, 1.0)
        numbers.work, numbers.stage_steps = numbers.work + pass_work, numbers.stage_steps + 1
        evaluate(state, numbers)
        set_alpha(X, state, numbers, newton)
        end_stage_if_done(X, state, numbers, newton)
        trace[done] = numbers.primal
        if relative_gap(numbers.primal, numbers.dual) <= tol or numbers.work >= budget:
            return done + 1
        if numbers.idle_stages >= IDLE_STAGES or (numbers.primal == np.inf and numbers.hull_distance < TOUCHING):
            return done + 1
    return len(trace)

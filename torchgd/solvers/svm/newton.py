"""Newton's method on a smoothed primal, which no scaling of the features can slow down.

Each row's α is the dual step from an anchor, with the smoothing τ as its curvature. That makes the objective
piecewise quadratic, with gradient w − Σαyx. Once a stage has minimised it, the anchors move to α and τ shrinks if the
margins need it (the method of multipliers), so the exact optimum is reached at a finite τ. The squared hinge is smooth
already, and takes τ = 0 as soon as that is no great leap.
"""

from typing import NamedTuple

import numpy as np
from numba import extending
from numpy.typing import NDArray

from torchgd.formulas.duality import margin_step
from torchgd.formulas.line_search import UNBOUNDED, Trial, next_length
from torchgd.formulas.objective import allowed_gap
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import Matrix, add_outer_products, add_row, assign, inner_product, length, score_rows
from torchgd.matrix.design import Design
from torchgd.runtime.jit.loops import entry, inner
from torchgd.solvers.dual.state import DualState, Fields, bound_above, bound_below
from torchgd.solvers.line_search import MOST_TRIALS
from torchgd.solvers.svm.margins import TOUCHING
from torchgd.solvers.svm.quadratic import System, describe, new_system, solve_directly, solve_iteratively
from torchgd.solvers.yardstick import Yardstick

WELL_CONDITIONED = 100  # a row's squared length over the smoothing, or over the softness, up to which few steps will do
# The factor on the smoothing, after a stage that did not cut the margins' violation by as much. Less smoothing costs a
# factorisation nothing, but conjugate gradients more iterations.
DIRECT_SHRINK, ITERATIVE_SHRINK = 0.1, 0.5
FLATNESS = 0.01  # the share of its first slope that a line search may leave
STAGE_STEPS = 50  # the most
IDLE_STAGES = 12  # without a better bound, after which only rounding is left
MOST_DIRECT_FEATURES = 4096  # for which the Hessian is kept and factorised
MOST_ITERATIONS = 500  # of conjugate gradients in one step

# Compiled code changes these in place.
STAGE = np.dtype(
    [
        ("softness", float),  # with the limit, for a row of weight 1: see `formulas.duality`
        ("limit", float),
        ("smoothing", float),
        ("steps", np.int64),  # taken in this stage
        ("last_violation", float),  # of the margins, at the end of the last stage
        ("last_gap", float),
        ("idle_stages", np.int64),
        ("is_direct", bool),  # whether conjugate gradients have lost to a factorisation
    ],
)


class Newton(NamedTuple):
    """Newton's own memory. The matrices are empty where there are too many features for them."""

    stage: Fields  # a `STAGE`
    anchors: Vector
    changes: Vector  # of the scores along the step
    listed: Indices  # rows: the free ones, or those that enter or leave `gram`
    counted: NDArray[np.bool_]  # whether a row is in `gram`
    descent: Vector  # Σαyx − w
    gram: Vector
    factor: Vector
    system: System


def new_newton(design: Design) -> Newton:
    side = design.features if design.features <= MOST_DIRECT_FEATURES else 0
    return Newton(
        stage=np.zeros(1, STAGE)[0],
        anchors=np.zeros(design.rows),
        changes=np.zeros(design.rows),
        listed=np.zeros(design.rows, np.int64),
        counted=np.zeros(design.rows, bool),
        descent=np.zeros(design.features),
        gram=np.zeros((side, side)),
        factor=np.zeros((side, side)),
        system=new_system(design.features),
    )


def begin_stages(state: DualState, newton: Newton, softness: float, limit: float, squared_length: float) -> None:
    """Start as smooth as a well-conditioned problem is, and leave a huge C or huge features to the stages.

    Args:
        squared_length: the rows' mean, times their weight.
    """
    smoothing = max(squared_length / WELL_CONDITIONED, 1 / state.progress["C"]) or 1.0
    np.abs(state.coefficients, out=newton.anchors)
    stage = newton.stage
    stage["softness"] = softness
    stage["limit"] = limit
    stage["smoothing"] = 0.0 if smoothing <= WELL_CONDITIONED * softness else smoothing
    stage["steps"] = 0
    stage["last_violation"] = 0.0
    stage["last_gap"] = np.inf
    stage["idle_stages"] = 0


@extending.register_jitable
def factoring_work(squares: float, features: int, dense: bool) -> float:
    """Of a direct solution, in entries visited, from the sum of the squares of the rows' numbers of entries."""
    return squares / (8 if dense else 2) + features / 16 * features * features


@inner
def _alpha_at(state: DualState, newton: Newton, row: int, t: float) -> float:
    """A row's α at t times the step."""
    stage, weight = newton.stage, state.weights[row]
    if weight == 0:
        return 0.0
    shortfall = 1 - state.targets[row] * (state.scores[row] + t * newton.changes[row])
    return margin_step(newton.anchors[row], weight * shortfall, stage.smoothing, stage.softness, weight * stage.limit)


@inner
def _is_free(alpha: float, limit: float) -> bool:
    """Only the rows whose α is between its bounds have curvature."""
    return (alpha > 0) & (alpha < limit)


@inner
def _set_coefficients(X: Matrix, state: DualState, newton: Newton) -> None:
    """From the scores, and with them the gradient."""
    assign(newton.descent, state.w, -1.0)
    imbalance, entries = 0.0, 0
    for row in range(len(state.scores)):
        a = state.targets[row] * _alpha_at(state, newton, row, 0.0)
        state.coefficients[row] = a
        if a != 0:
            add_row(X, row, a, newton.descent)
            imbalance += a
            entries += length(X, row)
    state.imbalance[0] = imbalance if state.intercept else 0.0
    state.progress.work += entries


@inner
def _set_residual(state: DualState, newton: Newton, ridge: float) -> None:
    """The system's right side, with the bias eliminated."""
    system = newton.system
    for j in range(len(state.w)):
        system.residual[j] = ridge * (newton.descent[j] - system.mean[j] * state.imbalance[0])
        system.solution[j] = 0.0


@inner
def _update_gram(X: Matrix, state: DualState, newton: Newton, afresh: bool) -> None:
    """Add the rows that have become free, and take out those that no longer are."""
    if afresh:
        newton.gram[:] = 0.0
        newton.counted[:] = False
    factors = newton.changes  # which are not needed again before they are rewritten
    count = 0
    for row in range(len(state.weights)):
        weight = state.weights[row]
        free = _is_free(abs(state.coefficients[row]), weight * newton.stage.limit)
        if free != newton.counted[row]:
            newton.counted[row] = free
            newton.listed[count] = row
            factors[count] = weight if free else -weight
            count += 1
    add_outer_products(X, count, newton.listed, factors, newton.gram)


@inner
def _find_direction(X: Matrix, state: DualState, newton: Newton) -> float:
    """Leave the step for w in the system's solution, and return the one for b."""
    stage, system, features = newton.stage, newton.system, len(state.w)
    ridge = stage.smoothing + stage.softness
    count, entries = 0, 1.0
    updating, rebuilding = 0.0, 0.0  # the products between entries that each way to the Gram matrix takes
    for row in range(len(state.weights)):
        free = _is_free(abs(state.coefficients[row]), state.weights[row] * stage.limit)
        size = float(length(X, row))
        if free:
            newton.listed[count] = row
            count += 1
            entries += size
            rebuilding += size * size
        if free != newton.counted[row]:
            updating += size * size
    free_rows = newton.listed[:count]
    total = describe(X, free_rows, state.weights, state.intercept, system)

    # Conjugate gradients get as much work as a factorisation would take, and once that is not enough, no more turns.
    # Where that is a great deal, a rough step that they break off is the better buy.
    can_factorise = len(newton.gram) > 0
    direct_work = factoring_work(min(updating, rebuilding), features, X.dense) if can_factorise else np.inf
    iteration_work = 2 * entries + 4 * features
    most = int(min(direct_work / iteration_work, MOST_ITERATIONS))
    solved = False
    if most == MOST_ITERATIONS or (most >= 8 and not stage.is_direct):
        _set_residual(state, newton, ridge)
        taken = solve_iteratively(X, free_rows, state.weights, ridge, system, most)
        state.progress.work += taken * iteration_work
        solved = taken < most or most == MOST_ITERATIONS
    if not solved:
        _set_residual(state, newton, ridge)
        # Starting afresh also clears the rounding that taking rows out leaves behind, and is worth more work.
        _update_gram(X, state, newton, rebuilding <= 4 * updating)
        solve_directly(newton.gram, total, ridge, system, newton.factor)
        state.progress.work += direct_work
        stage.is_direct = True
    # With no free row the bias has no curvature, and the line search finds its step.
    return ridge * state.imbalance[0] / (total or 1.0) - inner_product(system.mean, system.solution)


@inner
def _try_length(state: DualState, newton: Newton, t: float) -> Trial:
    """A row's smoothed loss is the maximum over its α of a parabola, so its rise follows from its α at both ends."""
    stage, step = newton.stage, newton.system.solution
    along_w = inner_product(state.w, step)
    squared_length = inner_product(step, step)
    rise = t * (along_w + t * squared_length / 2)
    slope = along_w + t * squared_length
    for row in range(len(state.scores)):
        first = abs(state.coefficients[row])
        alpha = _alpha_at(state, newton, row, t)
        margin_change = state.targets[row] * newton.changes[row]
        slope -= alpha * margin_change
        rise -= t * alpha * margin_change
        middle = (alpha + first) / 2
        pull = stage.softness * middle + stage.smoothing * (middle - newton.anchors[row])
        shortfall = 1 - state.targets[row] * state.scores[row]
        rise += (alpha - first) * (shortfall - pull / state.weights[row]) if alpha != first else 0.0
    state.progress.work += 4 * len(state.scores)
    return Trial(t, rise, slope)


@inner
def _search_line(state: DualState, newton: Newton) -> tuple[float, float]:
    """The step's length, and the slope at its start. This is `search_line`, which cannot be compiled for a closure.

    It goes on to nearly the lowest point, as that decides which rows are free in the next step.
    """
    slope = inner_product(state.w, newton.system.solution) - inner_product(state.coefficients, newton.changes)
    if not slope < 0:
        return 0.0, slope
    short = Trial(0.0, 0.0, slope)
    long = UNBOUNDED
    t = 1.0
    for _ in range(MOST_TRIALS):
        trial = _try_length(state, newton, t)
        if abs(trial.slope) <= -FLATNESS * slope:
            break
        if trial.slope < 0:
            short = trial
        else:
            long = trial
        t = next_length(short, long)
    return t, slope


@inner
def _violation(state: DualState, newton: Newton) -> float:
    """The sum of the squares of the distances by which the smoothing lets the free rows miss their margins."""
    total = 0.0
    for row in range(len(state.weights)):
        if state.weights[row] > 0:
            total += (abs(state.coefficients[row]) - newton.anchors[row]) ** 2 / state.weights[row]
    return newton.stage.smoothing**2 * total


@inner
def _begin_next_stage(X: Matrix, state: DualState, newton: Newton, violation: float) -> None:
    stage = newton.stage
    gap = state.progress.primal - state.progress.dual
    stage.idle_stages = stage.idle_stages + 1 if stage.last_gap <= gap < np.inf else 0
    shrink = DIRECT_SHRINK if stage.is_direct else ITERATIVE_SHRINK
    if violation > max(shrink**2 * stage.last_violation, 1e-20):  # the anchors alone gain too little
        stage.smoothing *= shrink if stage.smoothing > 10 * stage.softness else 0.0
    stage.last_gap = gap
    stage.last_violation = violation
    stage.steps = 0
    for row in range(len(newton.anchors)):
        newton.anchors[row] = abs(state.coefficients[row])
    _set_coefficients(X, state, newton)


@entry
def take_steps(
    X: Matrix, state: DualState, newton: Newton, yardstick: Yardstick, pass_work: float, budget: float, trace: Vector
) -> int:
    """Step until the yardstick is met, the work reaches `budget` or the trace of primal values is full."""
    stage, progress = newton.stage, state.progress
    if stage.steps == 0:
        _set_coefficients(X, state, newton)
    for done in range(len(trace)):
        bias_step = _find_direction(X, state, newton)
        score_rows(X, newton.system.solution, bias_step, newton.changes, 0)
        t, slope = _search_line(state, newton)
        if not np.isfinite(slope * t):
            stage.idle_stages = IDLE_STAGES
            trace[done] = progress.primal
            return done + 1
        for j in range(len(state.w)):
            state.w[j] += t * newton.system.solution[j]
        for row in range(len(state.scores)):
            state.scores[row] += t * newton.changes[row]
        state.bias[0] += t * bias_step
        progress.work += pass_work
        stage.steps += 1
        bound_above(state)
        trace[done] = progress.primal
        _set_coefficients(X, state, newton)

        # A stage is solved well enough when what is left of it is less than what moving the anchors will gain.
        violation = _violation(state, newton) if stage.smoothing else 0.0
        gain = violation / (stage.smoothing or 1.0)
        decrement = -slope * min(t, 1.0)
        gradient = inner_product(newton.descent, newton.descent)
        is_rounding = decrement <= 1e-12 * (gain + progress.dual)
        ends_stage = max(decrement, gradient) <= gain or is_rounding or stage.steps >= STAGE_STEPS

        # The dual bound costs a pass, and its gap is at least about half the gradient's squared length.
        allowed = allowed_gap(progress.primal, yardstick.tol, yardstick.constant, yardstick.floor)
        ends_call = progress.work >= budget or done == len(trace) - 1
        may_be_near = gradient <= 2 * allowed or decrement <= 1e-12 * progress.primal
        if ends_stage or ends_call or may_be_near:
            bound_below(state)
        if ends_stage:
            _begin_next_stage(X, state, newton, violation)
        if ends_call or progress.primal - progress.dual <= allowed < np.inf:
            return done + 1
        if stage.idle_stages >= IDLE_STAGES or (progress.primal == np.inf and progress.hull_distance < TOUCHING):
            return done + 1
    return len(trace)

"""Fit a smooth loss by dual ascent, and hand over to another solver where ascent proves slow."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchgd.formulas.duality import relative_gap
from torchgd.matrix.arrays import Weights, signs_of
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.dual.ascent import CHEAP_ASCENT, Ascent
from torchgd.solvers.dual.state import for_weights, form_of, is_near, new_state, set_C
from torchgd.solvers.solution import Solution, Task
from torchgd.solvers.yardstick import Yardstick, best_constant, yardstick_for

SINGLE_PRECISION_TOL = 1e-4  # down to which several outputs' weights are float32, as reading them is most of the work


def solve_dual(task: Task, otherwise: Callable[[Task], Solution]) -> Solution:
    """For one output, or for outputs that the loss ties."""
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    loss, design = objective.loss, rows.design(objective.intercept)
    C = 1 / objective.penalty.l2
    constant = best_constant(objective, rows)
    tol, value, floor = yardstick_for(task, constant).of_sum()
    yardstick = Yardstick(tol, C * value, C * floor)

    is_single = loss.tied and tol >= SINGLE_PRECISION_TOL
    form = form_of(loss, design, rows.outputs, np.float32 if is_single else np.float64)
    targets = signs_of(rows.y, 0, 1) if loss.takes_classes and not loss.tied else rows.y.reshape(-1)
    row_weights = np.ones(design.rows) if rows.weights is None else rows.weights
    state = new_state(form, design, targets, row_weights, constant.bias)
    set_C(state, C)
    ascent = Ascent(form, design, state, task.settings.seed)
    if task.start:
        ascent.start_from(task.start)

    def best_model() -> Weights:
        weights = state.best_w.reshape(-1, form.width)[:, : rows.outputs].T
        weights, bias = design.as_given(weights, state.best_bias[: rows.outputs])
        return weights, bias - bias.mean() if loss.tied else bias  # a shift of all the classes changes nothing

    # If all of a gap of tol is in the bias, a probability near ½ is off by √(tol/2), which is just too much.
    aim = first_aim = yardstick._replace(tol=tol / 2)

    def present_aim() -> Yardstick:
        return aim._replace(tol=0.0) if state.progress["work"] * rows.outputs < CHEAP_ASCENT else aim

    history: list[float] = []
    while True:
        ascent.take_round(present_aim())
        if not task.settings.scores_only:
            aim = for_weights(first_aim, state)
        primal, dual = float(state.progress["primal"]), float(state.progress["dual"])
        history.append(primal / C * objective.scale)
        stopped = task.watcher.record(history[-1:], best_model)
        is_done = is_near(primal, dual, present_aim()) and not ascent.has_stragglers(aim)
        if is_done or stopped or len(history) >= task.limit:
            converged = is_near(primal, dual, yardstick)
            return Solution(*best_model(), relative_gap(primal, dual), converged, "dual", history)
        if ascent.is_slow(aim):
            break

    start = best_model() if primal < yardstick.constant else task.start
    solution = otherwise(task.limited_to(task.limit - len(history))._replace(start=start))
    return replace(solution, history=history + solution.history)

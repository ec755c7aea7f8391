"""Drive one two-class linear SVM to its goal, by dual ascent, by Newton's method, or by one and then the other."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from torchgd.formulas.duality import softness_and_limit
from torchgd.formulas.objective import EXACT, Objective
from torchgd.matrix.arrays import Vector, Weights, signs_of
from torchgd.matrix.design import Design
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.dual.ascent import CALL_WORK, CHEAP_ASCENT, Ascent, pass_work
from torchgd.solvers.dual.choice import STIFF
from torchgd.solvers.dual.state import for_weights, form_of, is_near, new_state, set_C
from torchgd.solvers.outputs import run_solvers, weights_of
from torchgd.solvers.solution import Settings, Solution, Task, default_tol
from torchgd.solvers.svm.margins import LEAST_GAIN, gap_of, require_separable
from torchgd.solvers.svm.newton import IDLE_STAGES, Newton, begin_stages, factoring_work, new_newton, take_steps
from torchgd.solvers.yardstick import ConstantModel, Yardstick, best_constant

CHEAP_WORK = 1 << 25  # entries visited, some hundredths of a second, during which Newton aims for the optimum itself


def _C(objective: Objective) -> float:
    return objective.scale if objective.penalty.l2 else inf


def _row_weights(rows: MemoryRows) -> Vector:
    return np.ones(len(rows.y)) if rows.weights is None else rows.weights


def _squared_length(objective: Objective, rows: MemoryRows) -> float:
    """Of the centred rows, on average, times their weight."""
    weight = 1.0 if rows.weights is None else rows.weights.mean()
    return float(weight * rows.design(objective.intercept).spread.sum())


def first_method(objective: Objective, rows: MemoryRows, settings: Settings) -> str:
    """Newton's, if its step costs next to nothing, or only a few passes where ascent would need many."""
    if settings.method != "auto":
        return settings.method
    design = rows.design(objective.intercept)
    step = factoring_work(design.entries**2 / design.rows, design.features, design.matrix.dense)
    if step <= CHEAP_WORK / 100:
        return "newton"
    stiffness = _C(objective) * _squared_length(objective, rows)
    is_smooth = objective.loss.curvature is not None
    if (is_smooth or stiffness > STIFF) and step <= 30 * design.entries:
        return "newton"
    # On many sparse rows for each feature, conjugate gradients need few passes, and take the rows in their order.
    is_tall = scipy.sparse.issparse(design.X) and design.rows > 10 * design.features
    return "newton" if is_smooth and is_tall and stiffness > 1 else "dual"


class LinearSolver:
    """One class against the rest. `aim` sets its goal; after `run`, it may set another to go on from there.

    Args:
        rows: a weight of 0 leaves a row out, though it is still scored.
        constant: the best constant model for these rows.

    Attributes:
        state: holds the best weights, bias and coefficients, and the bounds that they give.
        trace: the primal value after each iteration: a round of ascent, or a Newton step.
    """

    def __init__(
        self, objective: Objective, rows: MemoryRows, output: int, constant: ConstantModel, settings: Settings
    ) -> None:
        self._design: Design = rows.design(objective.intercept)
        self._settings = settings
        self._outputs = rows.outputs
        self._constant_loss = float(constant.values[output])
        self._form = form_of(objective.loss, self._design, 1)
        signs = signs_of(rows.y, output, rows.outputs)
        self.state = new_state(self._form, self._design, signs, _row_weights(rows), constant.bias[output, None])
        self.state.scores[:] = constant.bias[output]
        self._squared_length = _squared_length(objective, rows)
        self._ascent: Ascent | None = None
        self._newton: Newton | None = None
        self._support: tuple[NDArray[np.intp], Vector] = np.empty(0, np.intp), np.empty(0)

    def aim(self, objective: Objective, method: str) -> None:
        """C may only grow from one goal to the next."""
        C = _C(objective)
        tol = default_tol(objective) if self._settings.tol is None else self._settings.tol
        constant = C * self._constant_loss if inf > C else inf
        least_gain = 0.0 if objective.loss.curvature else LEAST_GAIN
        self.yardstick = Yardstick(float(tol), (1 + least_gain) * constant, 0.0)
        self._aim = self.yardstick
        self._softness, self._limit = softness_and_limit(objective.loss, C)
        self.trace: list[float] = []
        self.finished = False
        set_C(self.state, C)
        if self._newton or method == "newton":
            self._start_newton()
        elif not self._ascent:
            self._ascent = Ascent(self._form, self._design, self.state, self._settings.seed)

    @property
    def bounds(self) -> tuple[float, float]:
        """The primal and the dual value."""
        return float(self.state.progress["primal"]), float(self.state.progress["dual"])

    @property
    def has_collapsed(self) -> bool:
        """Whether it is solved, and yet no better than the best constant model."""
        constant = float(self.state.progress["C"]) * self._constant_loss
        return is_near(*self.bounds, self.yardstick) and 0 < constant * (1 - 1e-7) <= self.bounds[0]

    def _start_newton(self) -> None:
        self._ascent = None
        self._newton = self._newton or new_newton(self._design)
        begin_stages(self.state, self._newton, self._softness, self._limit, self._squared_length)

    def _cheap_work_left(self) -> float:
        return (CHEAP_WORK if self._newton else CHEAP_ASCENT) / self._outputs - float(self.state.progress["work"])

    def _present_aim(self) -> Yardstick:
        return self._aim._replace(tol=0.0) if self._cheap_work_left() > 0 else self._aim

    def _ascend(self, ascent: Ascent) -> None:
        ascent.take_round(self._present_aim(), self._limit)
        self.trace.append(self.bounds[0])

    def _take_steps(self, newton: Newton, most: int) -> None:
        trace = np.empty(min(most, 256))
        cheap_work = self._cheap_work_left()
        budget = self.state.progress["work"] + (cheap_work if cheap_work > 0 else CALL_WORK)
        design = self._design
        taken = take_steps(design.matrix, self.state, newton, self._present_aim(), pass_work(design), budget, trace)
        self.trace += trace[:taken].tolist()

    def weights(self) -> tuple[Vector, float]:
        return self.state.best_w, float(self.state.best_bias[0])

    def support(self) -> tuple[NDArray[np.intp], Vector]:
        """The rows with α > 0, and their αy."""
        if len(self.state.best_coefficients) and self._settings.certify:
            rows = np.flatnonzero(self.state.best_coefficients)
            self._support = rows, self.state.best_coefficients[rows]
        return self._support

    def release(self) -> None:
        self.support()
        self._ascent = self._newton = None
        unneeded = "targets", "weights", "scores", "coefficients", "best_coefficients", "w", "combined"
        self.state = self.state._replace(**dict.fromkeys(unneeded, np.empty(0)))  # type: ignore[arg-type]

    def hurry(self, cancelled: threading.Event) -> None:
        """Do what is cheap towards the goal, and at least one iteration."""
        while not (self.finished or cancelled.is_set()):
            self.run(len(self.trace) + 1, cancelled)
            if self.state.progress["work"] >= CHEAP_WORK / self._outputs:
                return

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        progress, max_iter = self.state.progress, self._settings.max_iter
        iterations = min(iterations, max_iter)
        while not self.finished and len(self.trace) < iterations and not cancelled.is_set():
            if self._ascent:
                self._ascend(self._ascent)
            elif self._newton:
                self._take_steps(self._newton, iterations - len(self.trace))
            if self._form.loss.curvature and not self._settings.scores_only:  # the hinge's weights settle too slowly
                self._aim = for_weights(self.yardstick, self.state)
            is_idle = self._newton is not None and self._newton.stage["idle_stages"] >= IDLE_STAGES
            exhausted = is_idle or len(self.trace) == max_iter
            if progress["C"] == inf and progress["primal"] == inf:
                require_separable(progress["hull_distance"], exhausted)
            self.finished = exhausted or is_near(*self.bounds, self._present_aim())
            may_hand_over = not self.finished and self._settings.method == "auto"
            if may_hand_over and self._ascent and self._ascent.is_slow(self._aim):
                self._start_newton()


def _total_gap(solvers: Sequence[LinearSolver]) -> float:
    """The relative gap of the sum of the solvers' objectives."""
    return gap_of(*np.sum([solver.bounds for solver in solvers], axis=0))


def solve_svm(task: Task) -> Solution:
    """Each class against the rest."""
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    settings = replace(task.settings, max_iter=task.limit)
    design = rows.design(objective.intercept)
    constant = best_constant(objective, rows)
    method = first_method(objective, rows, settings)

    def make(output: int) -> LinearSolver:
        solver = LinearSolver(objective, rows, output, constant, settings)
        solver.aim(objective, method)
        return solver

    solvers, history = run_solvers(make, rows.outputs, design, task.watcher)
    gap = _total_gap(solvers)
    converged = gap <= 10 * EXACT or all(is_near(*solver.bounds, solver.yardstick) for solver in solvers)
    can_collapse = objective.intercept and not objective.loss.curvature
    collapsed = [output for output, solver in enumerate(solvers) if can_collapse and solver.has_collapsed]
    support = [solver.support() for solver in solvers]
    return Solution(*weights_of(solvers, design), gap, converged, method, history, support, collapsed)


def dual_path(
    folds: Sequence[MemoryRows], intercept: bool, settings: Settings
) -> Callable[[Objective, bool], list[tuple[Weights, float]]]:
    """For `paths.cross_validate`: each solver goes on from its α at the last value of C."""
    design = folds[0].design(intercept)
    groups: list[list[LinearSolver]] = [[] for _ in folds]
    aimed: set[Objective] = set()

    def aim(objective: Objective, fold: MemoryRows, group: list[LinearSolver]) -> None:
        if not group:
            constant = best_constant(objective, fold)
            group += [LinearSolver(objective, fold, output, constant, settings) for output in range(fold.outputs)]
        method = first_method(objective, fold, settings)
        for solver in group:
            solver.aim(objective, method)

    def finish(solver: LinearSolver, cancelled: threading.Event) -> None:
        solver.run(settings.max_iter, cancelled)

    def advance(objective: Objective, hurried: bool) -> list[tuple[Weights, float]]:
        if objective not in aimed:
            aimed.add(objective)
            for fold, group in zip(folds, groups, strict=True):
                aim(objective, fold, group)
        solvers = [solver for group in groups for solver in group]
        side_by_side(LinearSolver.hurry if hurried else finish, solvers, 10 * len(solvers) * design.entries)
        return [(weights_of(group, design), _total_gap(group)) for group in groups]

    return advance

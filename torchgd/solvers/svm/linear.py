"""Drive one two-class linear SVM to its goal, by dual ascent, by Newton's method, or by one and then the other."""

import threading
from collections.abc import Callable, Sequence
from math import inf, log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchgd.formulas.losses import SQUARED_HINGE
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector, Weights, signs_of
from torchgd.matrix.design import Design
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.outputs import run_solvers, weights_of
from torchgd.solvers.solution import Settings, Solution, Task
from torchgd.solvers.svm.ascent import ROW_COST, ascend
from torchgd.solvers.svm.margins import EXACT, Goal, gap_of
from torchgd.solvers.svm.newton import IDLE_STAGES, Newton, factoring_work, newton_steps
from torchgd.solvers.svm.quadratic import new_system
from torchgd.solvers.svm.state import NUMBERS, State

CHEAP_WORK = 1 << 25  # entries visited in a fit, some hundredths of a second: until then it aims for the exact optimum
NARROW, WIDE_SHARE = 32, 1 / 32  # with more features, ascent is far slower to be exact, and gets this share of that
CALL_WORK = 1 << 28  # after which a compiled call returns, so that Ctrl-C is seen
ROUND_PASSES = 4  # the work of a round of ascent, in passes over all the rows
STALLED_PASSES = 150  # if ascent looks like needing this many more, Newton takes over
STIFF = 100  # C times a row's squared length; the passes that ascent needs grow with it
MOST_DIRECT_FEATURES = 4096


def _goal(objective: Objective, tol: float, max_iter: int) -> Goal:
    return Goal(objective.scale if objective.penalty.l2 else inf, objective.loss is SQUARED_HINGE, tol, max_iter)


def prefers_newton(design: Design, goal: Goal, weights: Vector) -> bool:
    """Whether a Newton step costs next to nothing, or only a few passes where ascent would need many."""
    step = factoring_work(design.entries**2 / design.rows, design.features, design.matrix.dense)
    stiff = goal.squared or goal.C * weights.mean() * design.spread.sum() > STIFF
    return step <= CHEAP_WORK / 100 or (stiff and step <= 30 * design.entries)


class LinearSolver:
    """One class against the rest. After `run`, `aim` may set another goal, to go on from where this one ended.

    Args:
        signs: ±1 for each row.
        weights: a factor on each row's C; 0 leaves the row out, though it is still scored.
        method: "dual", "newton" or "auto".
        siblings: the number of solvers in the fit, this one included.
        certify: whether to keep the support vectors once it is released.

    Attributes:
        state, numbers: hold the best weights, bias, scores and α, and the bounds that they give.
        trace: the primal value after each iteration: a round of ascent, or a Newton step.
    """

    def __init__(
        self,
        design: Design,
        signs: Vector,
        weights: Vector,
        method: str,
        seed: int,
        siblings: int = 1,
        certify: bool = True,
    ) -> None:
        self._design, self._method, self._cheap_work = design, method, CHEAP_WORK / siblings
        by_row, by_feature = np.zeros((4, design.rows)), np.zeros((4, design.features))
        self.state = State._make([signs, weights, *by_row, *by_feature, design.spread])
        self.numbers: Any = np.zeros(1, NUMBERS)[0]
        self.numbers["intercept"], self.numbers["seed"] = design.intercept, seed
        self._pass_work = float(design.entries + ROW_COST * design.rows + design.features)
        self._newton: Newton | None = None
        self._support: tuple[NDArray[np.intp], Vector] | None = None if certify else (np.empty(0, int), np.empty(0))

    def aim(self, goal: Goal) -> "LinearSolver":
        """C may only grow from one goal to the next."""
        self.goal, self.finished, numbers = goal, False, self.numbers
        for name in ("C", "squared", "softness", "limit"):
            numbers[name] = getattr(goal, name)
        numbers["violation"] = 0.3 if numbers["work"] else inf  # a row that was far from the margin will stay clear
        numbers["primal"], numbers["dual"], numbers["work"] = inf, 0, 0
        numbers["hull_distance"] = inf
        self.trace: list[float] = []
        self._progress: list[tuple[float, float]] = []
        if (
            self._newton
            or self._method == "newton"
            or (self._method == "auto" and prefers_newton(self._design, goal, self.state.weights))
        ):
            self._start_newton()
        return self

    @property
    def gap(self) -> float:
        return gap_of(self.numbers["primal"], self.numbers["dual"])

    def _start_newton(self) -> None:
        design, state, numbers, goal = self._design, self.state, self.numbers, self.goal
        if not self._newton:
            size = design.features * (design.features <= MOST_DIRECT_FEATURES)
            rows = *np.zeros((2, design.rows)), np.zeros(design.rows + 1, np.int64), np.zeros(design.rows, bool)
            self._newton = Newton._make([*rows, *np.zeros((2, size, size)), new_system(design.features)])
        self._newton.anchors[:] = state.alpha
        # Start as smooth as a well-conditioned problem is, and leave a huge C or huge features to the stages.
        smoothing = max(0.01 * design.spread.sum() * state.weights.mean(), 1 / goal.C) or 1.0
        numbers["smoothing"] = 0 if smoothing <= 100 * goal.softness else smoothing
        numbers["stage_steps"], numbers["idle_stages"], numbers["violation"], numbers["gap_before"] = -1, 0, 0, inf

    @property
    def _aims_exactly(self) -> bool:
        slow = not self._newton and self._design.features > NARROW
        return bool(self.numbers["work"] < self._cheap_work * (WIDE_SHARE if slow else 1))

    def _has_stalled(self) -> bool:
        """Whether, at the pace of the later half of its work, ascent is still far from the goal."""
        work, gap = self._progress[-1]
        earlier_work, earlier_gap = self._progress[(len(self._progress) - 1) // 2]
        if len(self._progress) < 4:
            return False
        to_go = (work - earlier_work) * log(gap / max(self.goal.tol, EXACT))
        return to_go > STALLED_PASSES * self._pass_work * log(earlier_gap / gap)

    def _ascend(self) -> None:
        design, numbers = self._design, self.numbers
        target = max(0.005 * self.gap, 0.5 * self.goal.tol * (not self._aims_exactly))
        rows = design.centre, design.along_centre, design.lengths, np.empty(design.rows, np.int64)
        budget = numbers["work"] + min(ROUND_PASSES * self._pass_work, CALL_WORK)
        ascend(design.matrix, self.state, numbers, *rows, target, budget)
        numbers["work"] += self._pass_work
        self.trace.append(float(numbers["primal"]))
        self._progress.append((numbers["work"], self.gap))

    def _step(self, most: int) -> None:
        assert self._newton
        numbers, trace = self.numbers, np.empty(min(most, 256))
        cheap = self._aims_exactly
        budget = self._cheap_work if cheap else numbers["work"] + CALL_WORK
        arguments = self._pass_work, self.goal.target(cheap), float(budget), trace
        self.trace += trace[: newton_steps(self._design.matrix, self.state, numbers, self._newton, *arguments)].tolist()

    def weights(self) -> tuple[Vector, float]:
        return self.state.best_w, float(self.numbers["best_bias"])

    def support(self) -> tuple[NDArray[np.intp], Vector]:
        """The rows with α > 0, and their αy."""
        if self._support is not None:
            return self._support
        rows = np.flatnonzero(self.state.best_alpha)
        return rows, self.state.best_alpha[rows] * self.state.signs[rows]

    def release(self) -> None:
        self._support, self._newton = self.support(), None
        self.state = State._make([np.empty(0)] * len(self.state))._replace(best_w=self.state.best_w.copy())

    def hurry(self, cancelled: threading.Event) -> None:
        """Do what is cheap towards the goal, and at least one iteration."""
        while not (self.finished or cancelled.is_set() or (self.trace and self.numbers["work"] >= self._cheap_work)):
            self.run(len(self.trace) + 1, cancelled)

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        numbers, goal = self.numbers, self.goal
        iterations = min(iterations, goal.max_iter)
        while not self.finished and len(self.trace) < iterations and not cancelled.is_set():
            if self._newton:
                self._step(iterations - len(self.trace))
            else:
                self._ascend()
            exhausted = len(self.trace) == goal.max_iter or numbers["idle_stages"] >= IDLE_STAGES
            goal.require_separable(numbers["primal"], numbers["hull_distance"], exhausted)
            self.finished = exhausted or self.gap <= goal.target(cheap=self._aims_exactly)
            if not (self.finished or self._newton) and self._method == "auto" and self._has_stalled():
                self._start_newton()


def _row_weights(rows: MemoryRows) -> Vector:
    return np.ones(len(rows.y)) if rows.weights is None else rows.weights


def _total_gap(solvers: Sequence[LinearSolver]) -> float:
    """The relative gap of the sum of the solvers' objectives."""
    return gap_of(*(sum(solver.numbers[bound] for solver in solvers) for bound in ("primal", "dual")))


def first_method(objective: Objective, rows: MemoryRows, settings: Settings) -> str:
    if settings.method != "auto":
        return settings.method
    newton = prefers_newton(rows.design(objective.intercept), _goal(objective, 0, 0), _row_weights(rows))
    return "newton" if newton else "dual"


def _collapsed(solvers: Sequence[LinearSolver], rows: MemoryRows, goal: Goal) -> list[int]:
    """The outputs that are solved, and have the hinge's objective at w = 0 with the best bias."""
    totals = np.bincount(rows.y, rows.weights, max(2, rows.outputs))
    constant = 2 * goal.C * np.minimum(totals, totals.sum() - totals)[-rows.outputs :]
    return [
        output
        for output, (solver, value) in enumerate(zip(solvers, constant, strict=True))
        if 0 < value * (1 - 1e-7) <= solver.numbers["primal"] and solver.gap <= max(goal.tol, 1e-12)
    ]


def solve_svm(task: Task) -> Solution:
    """Each class against the rest."""
    objective, rows, settings = task.objective, task.rows, task.settings
    assert isinstance(rows, MemoryRows)
    design, goal, weights = rows.design(objective.intercept), _goal(objective, task.tol, task.limit), _row_weights(rows)

    def make(output: int) -> LinearSolver:
        signs, options = signs_of(rows.y, output, rows.outputs), (settings.seed, rows.outputs, settings.certify)
        return LinearSolver(design, signs, weights, settings.method, *options).aim(goal)

    solvers, history = run_solvers(make, rows.outputs, design, task.watcher)
    gap, method = _total_gap(solvers), first_method(objective, rows, settings)
    collapsed = _collapsed(solvers, rows, goal) if objective.intercept and not goal.squared else []
    support = [solver.support() for solver in solvers]
    return Solution(*weights_of(solvers, design), gap, gap <= max(goal.tol, 1e-12), method, history, support, collapsed)


def dual_path(
    folds: Sequence[MemoryRows], intercept: bool, settings: Settings
) -> Callable[[Objective, bool], list[tuple[Weights, float]]]:
    """For `paths.cross_validate`: each solver goes on from its α at the last value of C."""
    design, outputs = folds[0].design(intercept), folds[0].outputs
    signs = [signs_of(folds[0].y, output, outputs) for output in range(outputs)]
    groups = [
        [LinearSolver(design, own, _row_weights(fold), settings.method, settings.seed, outputs) for own in signs]
        for fold in folds
    ]
    solvers, aimed = [solver for group in groups for solver in group], set()

    def finish(solver: LinearSolver, cancelled: threading.Event) -> None:
        solver.run(settings.max_iter, cancelled)

    def advance(objective: Objective, hurried: bool) -> list[tuple[Weights, float]]:
        goal = _goal(objective, settings.tol or 0.0, settings.max_iter)
        for solver in solvers if goal not in aimed else ():
            solver.aim(goal)
        aimed.add(goal)
        side_by_side(LinearSolver.hurry if hurried else finish, solvers, 10 * len(solvers) * design.entries)
        return [(weights_of(group, design), _total_gap(group)) for group in groups]

    return advance

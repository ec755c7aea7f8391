"""Minimise a smooth loss with an L2 penalty, by passes over the rows alone.

The method is L-BFGS, preconditioned by an approximate Hessian. Where that is exact, it is Newton's method. Each pass
gives the objective and its gradient at one trial point, so nothing is kept for each row, and the rows may lie anywhere.
Outputs that the loss does not tie are separate problems, which share the passes.
"""

from dataclasses import replace
from math import ceil, inf
from typing import TypeVar

import numpy as np

from torchgd.formulas.losses import SQUARED
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Floats, Weights, offset_for, require_finite, stored_values
from torchgd.matrix.rows import Rows
from torchgd.progress import Watcher
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.smooth.distance import CAUTION, PATIENCE, Distance
from torchgd.solvers.smooth.hessian import Hessian, gives_probabilities
from torchgd.solvers.smooth.lbfgs import Iteration
from torchgd.solvers.smooth.newton import solve_by_newton, step_work
from torchgd.solvers.smooth.passes import Evaluation, evaluate
from torchgd.solvers.smooth.plan import FREE_WORK, NEWTON_STEPS, in_passes, is_cheap, pass_work, plan_for
from torchgd.solvers.smooth.precision import first_precision
from torchgd.solvers.smooth.state import Measurement, Problem, SmoothState
from torchgd.solvers.smooth.stopping import Agenda, StoppingRule
from torchgd.solvers.solution import Settings, Solution, Task
from torchgd.solvers.yardstick import best_constant, yardstick_for

AnyRows = TypeVar("AnyRows", bound=Rows)

THINNING = 7  # a sample of one row in so many gives the start. It is prime, as the rows' order may have a period
WORTHWHILE = 3  # times what a sample gains by chance alone
CHEAP_PASSES = 50  # for which a cheap problem aims at the optimum itself
FIRST_PASSES = 10  # to which a smaller budget stretches, until each output has taken a step


def centred(objective: Objective, rows: AnyRows, dtype: np.dtype, device: str) -> AnyRows:
    """The rows with the columns that are far from zero moved there, so that sums over them keep their digits."""
    outline = rows.outline
    stored = np.float32 if outline.single_precision else float
    return rows.prepared(offset_for(outline.mean, outline.variance, stored, objective.intercept), dtype, device)


class SmoothSolver:
    """One fit. Its models are for the moved columns."""

    @np.errstate(over="ignore", invalid="ignore")  # the first pass refuses such rows, by name
    def __init__(self, task: Task) -> None:
        objective = task.objective
        self._task = task
        self._objective = objective
        precision = first_precision(task, plan_for(objective, task.rows))
        self._use(centred(objective, task.rows, precision, task.settings.device))
        self._constant = best_constant(objective, task.rows)
        groups = yardstick_for(task, self._constant).by_problem(objective.loss.tied)
        self._groups = [outputs for outputs, _ in groups]
        self._rule = StoppingRule(
            yardsticks=[yardstick for _, yardstick in groups],
            needs_weights=not task.settings.scores_only,
            needs_probabilities=gives_probabilities(objective),
        )
        self._state = SmoothState()
        if task.checkpoint and task.checkpoint.state:
            self._restore(SmoothState.restored(task.checkpoint.state))

    def _use(self, rows: Rows) -> None:
        self._rows = rows
        self._hessian = Hessian(self._objective, rows)

    @one_blas_thread()
    @np.errstate(over="ignore", invalid="ignore")  # a step may go too far, and is then cut back
    def run(self, tol: float) -> Solution:
        """Go on until the gap is within `tol`. A later call may ask for less."""
        state, task = self._state, self._task
        rule = self._rule.with_tol(tol)
        if not state.problems:
            self._begin(task.start or _optimum_of_sample(task))
            self._report()
        while len(state.history) < self._limit() and not task.watcher.history.stop_reason:
            agenda = self._agenda(rule)
            if agenda.going:
                self._step(agenda)
            elif self._rows.dtype == np.float32 and not rule.is_met(state.problems, self._hessian.preconditioner):
                self._widen(self._weights())
            else:
                break
            self._report()
        method = "newton" if self._hessian.plan.exact else "lbfgs"
        gap = rule.relative_gap(state.problems)
        return Solution(*self._weights(), gap, rule.has_converged(state.problems), method, list(state.history))

    # Starting

    def approach(self, share: float) -> Weights | None:
        """Weights that seem to be within this share of the objective from the optimum.

        None if the constant model is not much further off than that.
        """
        self._begin(_optimum_of_sample(self._task))
        problems = self._state.problems
        constant = float(self._constant.values.sum())
        lowest = sum(own.iteration.value - own.distance.promised for own in problems)
        if constant - lowest < WORTHWHILE * share * constant:
            return None
        for _ in range(self._task.limit):
            self._report()
            going = [own for own in problems if own.distance.estimate > CAUTION * share * own.iteration.value]
            if not going:
                break
            self._step(Agenda(going, ending=[], is_last=False))
        return self._weights()

    def _begin(self, start: Weights | None) -> None:
        """The first pass, at these weights or else at the best constant model."""
        rows, state = self._rows, self._state
        model: Floats = np.zeros((rows.outputs, rows.features + 1), rows.dtype)
        model[:, -1] = self._constant.bias
        if start:
            model[:, :-1] = start[0]
            model[:, -1] = (start[1] + start[0] @ rows.offset) * self._objective.intercept
        model = self._without_shift(model)
        measurement = Measurement(model, len(state.history), state.totals)
        found = self._evaluate(model, measurement)
        if start and not state.history and not (found.values <= 2 * self._constant.values).all():
            self._begin(None)  # as when a sample lacked a class, or the rows with the largest values
        elif np.isfinite(found.values).all() and np.isfinite(found.measured[-1]).all():
            self._set_out(measurement, found)
        elif rows.dtype == np.float32:
            self._widen(start)
        else:
            _refuse(rows)

    def _set_out(self, measurement: Measurement, found: Evaluation) -> None:
        self._state.problems = []
        for own in self._groups:
            point, gradient = measurement.model[own].flatten(), found.gradient[own].flatten()
            iteration = Iteration.at(point, float(found.values[own].sum()), gradient)
            total = float(found.totals[own].sum())
            self._state.problems.append(Problem(own, iteration, Distance(), total, total))
        self._state.totals = found.totals
        self._adopt(measurement, found)
        for problem in self._state.problems:
            self._turn(problem, steady=False)

    def _widen(self, start: Weights | None) -> None:
        """Go on in float64."""
        self._use(self._rows.prepared(self._rows.offset, np.dtype(float), self._rows.device))
        self._begin(start)

    # One pass

    def _step(self, agenda: Agenda) -> None:
        """Each problem that is going moves to its trial point, or shortens its step."""
        state = self._state
        model = self._model()
        steps = np.zeros_like(model)
        for problem in agenda.going:
            steps[problem.outputs] = problem.iteration.step().reshape(-1, model.shape[1])
        model += steps
        measurement = None
        if self._hessian.is_due(len(state.history), agenda):
            measurement = Measurement(model, len(state.history), state.totals)
        watches_probabilities = agenda.ending and self._rule.needs_probabilities
        found = self._evaluate(model, measurement, steps if watches_probabilities else None)

        moved = [(problem, steady) for problem in agenda.going if (steady := self._take(problem, found)) is not None]
        if moved and measurement and np.isfinite(found.measured[-1]).all():
            self._adopt(measurement, found)
        for problem, steady in moved:
            self._turn(problem, steady)

    def _take(self, problem: Problem, found: Evaluation) -> bool | None:
        """None if the step was too long. Otherwise whether it was whole, and left the curvature about as it was.

        Rows at a margin hold a step back until they have crossed it, and can make any other step look like the last.
        """
        iteration, own = problem.iteration, problem.outputs
        whole = iteration.length == 1
        problem.distance.idle += 1
        move = iteration.take(float(found.values[own].sum()), found.gradient[own].flatten())
        if move is None:
            return None
        change = None if found.slope_changes is None else float(found.slope_changes[own].max())
        problem.distance.add_move(move, iteration.noise, change)
        self._state.region.after_move(move.slope_share)
        earlier_total = problem.total
        problem.total = float(found.totals[own].sum())
        assert self._state.totals is not None
        self._state.totals = self._state.totals.copy()  # a measurement may hold the old ones
        self._state.totals[own] = found.totals[own]
        return whole and problem.has_curvature_near(earlier_total)

    def _turn(self, problem: Problem, steady: bool) -> None:
        """At a new point: choose the next step, and judge the distance."""
        iteration, distance, l2 = problem.iteration, problem.distance, self._objective.penalty.l2
        preconditioner = self._hessian.preconditioner
        width = self._rows.features + 1

        def precondition(vectors: Floats) -> Floats:
            steps = preconditioner.solve(vectors.reshape(len(vectors), -1, width), problem.outputs)
            return self._without_shift(steps).reshape(vectors.shape)

        def limit(step: Floats) -> Floats:
            return self._without_shift(self._state.region.limited(step.reshape(-1, width), self._rows)).ravel()

        gradient = iteration.gradient
        decrement = iteration.turn(precondition, limit if self._objective.loss.tied else None)
        hidden = preconditioner.hidden_gain(gradient.reshape(-1, width), problem.outputs)
        # The penalty curves the objective by l2 along every weight. The decrement stands for the bias.
        bound = float(gradient @ gradient) / (2 * l2) + decrement if l2 else inf
        # At the optimum, rounding may refuse every whole step. float32 has a second chance in float64.
        at_rounding = distance.idle >= PATIENCE // 2 and gradient.dtype == float
        trusted = (steady and not problem.has_drifted) or at_rounding or not gradient.any()
        distance.update(decrement / 2 + hidden, min(iteration.value, bound), trusted)

    def _without_shift(self, models: Floats) -> Floats:
        """In place. Adding the same to every class changes no probability, and the penalty is least without it."""
        if self._objective.loss.tied:
            models -= models.mean(-2, keepdims=True)
        return models

    # The curvature

    def _evaluate(self, model: Floats, measurement: Measurement | None, last_step: Floats | None = None) -> Evaluation:
        measure = self._hessian.measuring(measurement) if measurement else None
        return evaluate(self._objective, self._rows, model, measure, last_step)

    def _adopt(self, measurement: Measurement, found: Evaluation) -> None:
        self._state.measurement = measurement
        self._hessian.invert(measurement, found.measured)
        for problem in self._state.problems:
            problem.measured_total = float(found.totals[problem.outputs].sum())
            if self._hessian.plan.exact:  # earlier steps can add nothing to the Hessian itself
                problem.iteration.memory.count = 0

    # Ending

    def _agenda(self, rule: StoppingRule) -> Agenda:
        """While it costs next to nothing, or the passes are paid for, the aim is the optimum itself."""
        if self._task.settings.passes or (is_cheap(self._rows) and len(self._state.history) < CHEAP_PASSES):
            rule = rule.with_tol(min(rule.yardsticks[0].tol, float(np.finfo(float).eps)))
        return rule.agenda(self._state.problems, self._hessian.preconditioner)

    def _limit(self) -> int:
        """The first passes only find the length of a step. A budget that ended there would leave weights of zero."""
        task = self._task
        if task.settings.passes and task.limit < FIRST_PASSES and not self._model()[:, :-1].any(1).all():
            return FIRST_PASSES
        return task.limit

    # Results and checkpoints

    def _model(self) -> Floats:
        return np.concatenate([own.iteration.point for own in self._state.problems]).reshape(self._rows.outputs, -1)

    def _weights(self) -> Weights:
        model = self._model().astype(float, copy=False)
        return model[:, :-1], model[:, -1] - model[:, :-1] @ self._rows.offset

    def _report(self) -> None:
        state, task = self._state, self._task
        state.history.append(self._objective.scale * sum(problem.iteration.value for problem in state.problems))
        task.watcher.record(state.history[-1:], self._weights)
        if task.checkpoint:
            task.checkpoint.save(state.saved())

    def _restore(self, state: SmoothState) -> None:
        self._state = state
        measurement = state.measurement
        assert measurement
        self._use(self._rows.prepared(self._rows.offset, measurement.model.dtype, self._rows.device))
        with one_blas_thread():
            self._hessian.invert(measurement, self._evaluate(measurement.model, measurement).measured)


def _optimum_of_sample(task: Task) -> Weights | None:
    """A start for many rows. The first steps from zero are long, and a few of the rows show the way as well as all."""
    objective, rows, outline = task.objective, task.rows, task.rows.outline
    sampled = outline.rows / THINNING
    weights = rows.features * rows.outputs
    if (
        objective.loss is SQUARED
        or sampled < 2 * WORTHWHILE * weights
        or pass_work(outline, rows.outputs) < THINNING * FREE_WORK / 2
    ):
        return None
    settings = Settings(max_iter=2 * THINNING, device=task.settings.device)
    own = objective._replace(penalty=Penalty(objective.penalty.l2 / THINNING))
    solver = SmoothSolver(Task(own, rows.thinned(THINNING), settings, None, Watcher(), None))
    # Chance leaves a sample's optimum about this share of the objective from that of all the rows.
    return solver.approach(weights / sampled)


def _refuse(rows: Rows) -> None:
    for index in range(rows.shards):
        values = stored_values(rows.read(index)[0])
        require_finite(np.square(values, dtype=float).sum(), values)
    raise ValueError("The objective overflows. Scale the features and the targets.")


def solve_smooth(task: Task) -> Solution:
    """A fit in memory ends by the whole Hessian, once its passes have cost as much as that would."""
    work = step_work(task.objective, task.rows)
    if work == inf or task.settings.passes or task.settings.device != "cpu":
        return SmoothSolver(task).run(task.tol)
    passes = ceil(min(2 * NEWTON_STEPS * in_passes(work, task.rows), task.limit / 2))
    first = SmoothSolver(task.limited_to(passes)).run(task.tol)
    if first.passes < passes or passes == task.limit or task.watcher.history.stop_reason:
        return first
    last = solve_by_newton(task.limited_to(task.limit - passes)._replace(start=first.found))
    return replace(last, history=first.history + last.history)

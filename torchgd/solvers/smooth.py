"""Minimise a smooth loss with an L2 penalty, by passes over the rows alone.

The method is L-BFGS, preconditioned by the approximate Hessian in `curvature`. Where that is exact, it is Newton's
method. Each pass gives the objective and its gradient at one trial point, so nothing is kept for each row, and the
rows may lie anywhere. Outputs that the loss does not tie are separate problems, which share the passes.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from torchgd.formulas.losses import SQUARED
from torchgd.formulas.objective import EXACT, Objective
from torchgd.matrix.arrays import Floats, Vector, Weights, offset_for, require_finite, rounding_of, stored_values
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Rows, Sums
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.curvature import FREE_WORK, Plan, bounded_curvature, measure, pass_work, plan_for
from torchgd.solvers.lbfgs import Memory, dots
from torchgd.solvers.preconditioner import Preconditioner
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task, remaining_gain
from torchgd.solvers.trials import Mask, Trial

AnyRows = TypeVar("AnyRows", bound=Rows)

CHEAP_PASSES = 50  # for which a small problem aims at the optimum itself
FIRST_PASSES = 10  # to which a smaller budget stretches, until each output has taken a step
STEADY = 0.2  # the share by which the curvature may have changed
MOST_CAUTION = 3000  # a factor on the estimate of the distance
SLOW_PASSES = 400  # a fit that takes so many goes on with the Hessian itself, if that costs no more than
HESSIAN_PASSES, HESSIAN_ENTRIES = 100, 1 << 22  # this time and this memory
PATIENCE = 12  # passes without progress, after which only rounding is left
SINGLE_PRECISION_RANGE = 1e8  # a column's sum of squares over the penalty
SINGLE_PRECISION_TOL = 1e-5  # float32 resolves no smaller gap


@dataclass
class State:
    """All that changes from one pass to the next. Vectors are (problems, size), and numbers (problems,).

    Attributes:
        point, value, gradient: the best so far.
        direction, length: the next trial point is point + length·direction.
        distance: how far the value is above the optimum.
        values: after each pass.
        idle: the number of passes since the value fell.
        measured_totals: each problem's whole curvature, Σh, when that was last measured.
        radius, held_back: of the trust region of a loss that ties its outputs, and whether it cut most classes' steps.
        next_measurement: the number of passes after which the curvature is measured again.
        totals: each output's whole curvature of late, which sets how thinly the next measurement samples the rows.
        too_far: the length at which a trial along this direction was refused, or 0.
        measurement: the point and the totals of the last one, from which a resumed fit repeats it.
    """

    point: Floats
    value: Vector
    gradient: Floats
    direction: Floats
    length: Vector
    distance: Vector
    values: list[Vector]
    idle: Vector
    measured_totals: Vector
    radius: float = 1.0
    held_back: bool = False
    next_measurement: float = 0
    totals: Vector | None = None
    too_far: Vector | float = 0.0
    measurement: tuple[Floats, Vector | None] | None = None


def _without_shift(models: Floats) -> Floats:
    """In place. Adding the same to every class changes no probability, and the penalty is least without it."""
    models -= (models @ np.full(models.shape[-1], 1 / models.shape[-1], models.dtype))[..., None]
    return models


def centred(objective: Objective, rows: AnyRows, dtype: np.dtype, device: str) -> AnyRows:
    """The rows with the columns that are far from zero moved there, so that sums over them keep their digits."""
    outline = rows.outline
    stored = np.float32 if outline.single_precision else float
    return rows.prepared(offset_for(outline.mean, outline.variance, stored, objective.intercept), dtype, device)


class SmoothSolver:
    """One fit. Inside it a model is an array (features + 1, outputs), with the bias last, for the moved columns."""

    @np.errstate(over="ignore", invalid="ignore")  # the first pass refuses such rows, by name
    def __init__(self, task: Task) -> None:
        objective, rows, outline = task.objective, task.rows, task.rows.outline
        self._task, self._objective, self._plan = task, objective, plan_for(objective, rows)
        self._earlier: list[float] = []  # the history before a change of precision or of plan
        self._tied, self._is_newton = objective.loss.tied, self._plan.exact
        self._small = pass_work(outline, rows.outputs) <= FREE_WORK / 8
        # Rounding the rows to float32 is harmless if they are so already, or if the penalty hides what it changes.
        largest = outline.rows * (outline.variance + outline.mean**2).max(initial=0)
        quicker = outline.dense or rows.outputs > 1
        harmless = outline.single_precision or (quicker and largest <= SINGLE_PRECISION_RANGE * objective.penalty.l2)
        single = harmless and objective.loss.takes_classes and task.tol >= SINGLE_PRECISION_TOL
        dtype = np.dtype(np.float32 if single and not (self._small or self._plan.by_rows) else float)
        self._rows = centred(objective, rows, dtype, task.settings.device)
        self._floor = 0.0 if objective.loss.takes_classes else PERFECT_FIT * outline.rows * outline.target_variance
        self._start(task.start)
        if task.checkpoint and task.checkpoint.state:
            self._restore(task.checkpoint.state)

    def _flat(self, models: Floats) -> Floats:
        """From (..., features + 1, outputs) to (..., problems, size)."""
        return models.reshape(*models.shape[:-2], 1, -1) if self._tied else np.ascontiguousarray(models.mT)

    def _shaped(self, vectors: Floats) -> Floats:
        shape = *vectors.shape[:-2], -1, self._rows.outputs
        return vectors.reshape(shape) if self._tied else np.ascontiguousarray(vectors.mT)

    def _start(self, weights: Weights | None) -> None:
        rows, intercept = self._rows, self._objective.intercept
        model: Floats = np.zeros((rows.features + 1, rows.outputs), rows.dtype)
        model[-1] = intercept * (rows.outline.target_mean if weights is None else weights[1] + weights[0] @ rows.offset)
        if weights is not None:
            model[:-1] = weights[0].T
        point = self._flat(_without_shift(model) if self._tied else model)
        unknown, nothing = np.full(len(point), np.inf), np.zeros(len(point))
        self.state = State(
            point, unknown, np.zeros_like(point), np.zeros_like(point), nothing, unknown, [], nothing, nothing
        )
        self._memory = Memory.like(point)

    def weights(self) -> Weights:
        model = self._shaped(self.state.point).astype(float)
        return model[:-1].T, model[-1] - self._rows.offset @ model[:-1]

    def _evaluate(self, point: Floats, measuring: bool, totals: Vector | None) -> tuple[Vector, Floats, Sums]:
        """One pass: the objective, its gradient, and sums about the curvature."""
        (loss, penalty, intercept), rows, model = self._objective, self._rows, self._shaped(point)
        weights, bias = model[:-1], model[-1]

        def of_block(block: Block) -> Sums:
            z, y = block.scores(weights, bias), block.targets()
            slopes = loss.slope(z, y)
            factors = block.weighted(slopes)
            sums = [block.total(block.weighted(loss.value(z, y))), block.column_sums(factors), block.total(factors)]
            curvature = block.weighted(bounded_curvature(loss, z, y, slopes))
            return [
                *sums,
                block.total(curvature),
                *(measure(block, curvature, self._plan, rows, totals) if measuring else ()),
            ]

        values, by_weight, by_bias, *curvature_sums = rows.sum(of_block)
        gradient = model * penalty.l2
        gradient[:-1] += by_weight
        gradient[-1] = by_bias * intercept
        norms = np.square(point[:, : -(rows.outputs if self._tied else 1)]).sum(1)
        values = values.sum(keepdims=True) if self._tied else values
        return values + 0.5 * penalty.l2 * norms.astype(float), self._flat(gradient), curvature_sums

    def _precondition(self, vectors: Floats) -> Floats:
        steps = self._preconditioner(self._shaped(vectors))
        return self._flat(_without_shift(steps) if self._tied else steps)

    def _interval(self) -> float:
        """Curvature changes most at first. It is measured at growing intervals, the less often the more it costs."""
        done = len(self.state.values)
        if self._objective.loss is SQUARED:
            return np.inf
        return 1 if self._plan.exact else min(self._plan.cost, 2 + done) + done // 4

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")  # a step may go too far, and is then cut back
    def step(self, target: float) -> None:
        """Take one pass. Each problem that is not yet within the target moves to its trial point, or shortens it."""
        state, first = self.state, not self.state.values
        length = np.where(self._gaps() > target, state.length, 0)
        step = state.direction * length.astype(state.point.dtype)[:, None]
        point = state.point + step
        measuring = len(state.values) >= state.next_measurement
        value, gradient, sums = self._evaluate(point, measuring, state.totals)
        finite = measuring and np.isfinite(sums[-1]).all()
        if first and not (np.isfinite(value).all() and finite):
            self._refuse_or_widen()
            return

        trial = Trial(length, dots(state.gradient, step), dots(gradient, step), value - state.value)
        noise = rounding_of(point.dtype) * np.abs(value)
        accepted = trial.is_acceptable(noise) & np.isfinite(value)
        state.idle = np.where((trial.rise < -noise) | (length == 0), 0, state.idle + 1)
        if not (first or self._is_newton):
            self._memory.add(step, gradient - state.gradient, accepted)
        # Rows at a margin hold the step back until they have crossed it. So what the curvature says of the distance
        # counts only if a whole step has left the curvature about as it was measured.
        totals = sums[0].sum(keepdims=True) if self._tied else sums[0]
        steady = (length == 1) & (np.abs(totals - state.measured_totals) <= STEADY * totals)
        if finite and accepted.any():
            self._preconditioner = Preconditioner(self._objective, self._rows, self._plan, sums)
            state.measurement, state.measured_totals = (point.copy(), state.totals), totals
            state.next_measurement = len(state.values) + self._interval()

        if accepted.all():
            state.point, state.gradient = point, gradient
        else:
            state.point[accepted], state.gradient[accepted] = point[accepted], gradient[accepted]
        state.value = np.where(accepted, value, state.value)
        state.values.append(state.value)
        onward = self._next_lengths(trial, accepted)
        if not accepted.any():
            return
        state.totals, direction = sums[0], self._memory.solve(state.gradient, self._precondition)
        np.negative(direction, out=state.direction, where=(accepted & ~onward)[:, None])
        estimate = self._update_distances(accepted & (first | (length > 0)), steady)
        if (accepted & ~steady & (estimate <= target * state.value) & (length > 0)).any() and not measuring:
            state.next_measurement = 0  # only a fresh measurement stands between this problem and its end
        if self._tied:
            # The radius doubles if it held most classes back, and the step ended on more than half its slope.
            state.radius *= 2 if state.held_back and trial.after[0] < 0.5 * trial.before[0] else 1
            self._keep_within_radius()

    def _next_lengths(self, trial: Trial, accepted: Mask) -> Mask:
        """Set the length of each problem's next trial. Returns the problems that keep their direction.

        A step that was cut back to well before the rows that refused it would meet them again, as Newton's method has
        not seen their curvature. So it goes on towards them until the slope eases (Wolfe's condition).
        """
        state, length = self.state, trial.length
        onward = self._is_newton & accepted & (state.too_far > length) & trial.is_still_steep()
        state.too_far = np.where(accepted, (state.too_far - length) * onward, length)
        state.length = np.where(accepted, np.where(onward, state.too_far / 2, 1), trial.shorter_length())
        return onward

    def _update_distances(self, moved: Mask, steady: Mask) -> Vector:
        """Of the problems that moved. Returns the estimates, whether or not they could be trusted."""
        state, (estimate, bound) = self.state, self._distances()
        # At the optimum, rounding may refuse every whole step. float32 has a second chance in float64.
        stalled = (state.idle >= PATIENCE // 2) & (state.point.dtype == float)
        distance = np.minimum(np.where(steady | stalled, estimate, np.inf), bound)
        state.distance = np.where(moved, distance, state.distance)
        return estimate

    def _keep_within_radius(self) -> None:
        """Shorten each class's part of the direction to the trust radius, a typical change in its scores.

        Among hundreds of classes a few always step too far, and the line search would cut back all of them for that.
        """
        state, outline = self.state, self._rows.outline
        step = self._shaped(state.direction)
        variance, mean = (own.astype(step.dtype) for own in (outline.variance, outline.mean - self._rows.offset))
        sizes = np.sqrt(variance @ np.square(step[:-1]) + np.square(step[-1] + mean @ step[:-1]))
        state.held_back = bool(np.median(sizes) > state.radius)
        if sizes.max() > state.radius:
            shortened = self._flat(_without_shift(step * (state.radius / np.maximum(sizes, state.radius))))
            state.direction = shortened if dots(state.gradient, shortened)[0] < 0 else state.direction

    def _refuse_or_widen(self) -> None:
        if self._rows.dtype == np.float32:
            self._widen()
            return
        for index in range(self._rows.shards):
            values = stored_values(self._rows.read(index)[0])
            require_finite(np.square(values, dtype=float).sum(), values)
        raise ValueError("The objective overflows. Scale the features and the targets.")

    def _widen(self) -> None:
        """Go on in float64, with a new memory."""
        weights, history = self.weights(), self._history()
        self._rows = self._rows.prepared(self._rows.offset, np.dtype(float), self._rows.device)
        self._start(weights)
        self._earlier = history
        self._adopt_plan()

    def _last_resort(self) -> Plan | None:
        """The plan for a fit that has proved slow, if there is a better one."""
        plan = plan_for(self._objective, self._rows, HESSIAN_PASSES)
        fits = plan.hessians * self._rows.features**2 <= HESSIAN_ENTRIES
        return plan if fits and plan.exact and not self._is_newton else None

    def _adopt_plan(self) -> None:
        if len(self._earlier) >= SLOW_PASSES and (plan := self._last_resort()):
            self._plan, self._is_newton = plan, True

    def _distances(self) -> tuple[Vector, Vector]:
        """How far each problem is above its optimum: an estimate, and a bound that is often far too cautious."""
        state, l2 = self.state, self._objective.penalty.l2
        decrement = np.abs(dots(state.gradient, state.direction))  # Newton's: twice what a quadratic would have left
        # The penalty alone curves the objective by l2 in every direction, which gives the duality gap.
        bound = dots(state.gradient, state.gradient) / (2 * l2) + decrement if l2 else np.full(len(decrement), np.inf)
        if self._plan.thorough and not self._tied:
            # The decrement is nearly right once the objective behaves like a quadratic, which the last gain shows.
            gain = state.values[-2] - state.value if len(state.values) > 1 else state.value
            estimate = 2 * np.maximum(decrement, np.sqrt(decrement * gain.clip(0)))
        else:
            estimate = np.maximum(decrement, remaining_gain(state.values))
        if not self._plan.thorough:
            # A flat direction that the preconditioner misses stays hidden until the others are done. The further the
            # bound is above the estimate, the flatter one could be, so the estimate goes two thirds of the way there.
            estimate *= np.fmin(np.fmax((bound / estimate) ** (2 / 3), 1), MOST_CAUTION)
        hidden = self._preconditioner.hidden_gain(self._shaped(state.gradient))
        return estimate + (hidden.sum() if self._tied else hidden), np.minimum(bound, state.value)

    def _gaps(self) -> Vector:
        state = self.state
        scale = np.maximum(state.value, self._floor) if state.values else 1.0
        return np.divide(state.distance, scale, out=np.zeros(len(state.value)), where=state.distance > 0)

    def _history(self) -> list[float]:
        return self._earlier + (self._objective.scale * np.sum(self.state.values or np.empty((0, 0)), axis=1)).tolist()

    def _saved(self) -> dict[str, Any]:
        return {"state": vars(self.state), "memory": vars(self._memory), "earlier": self._earlier}

    def _restore(self, saved: dict[str, Any]) -> None:
        self.state, self._memory, self._earlier = State(**saved["state"]), Memory(**saved["memory"]), saved["earlier"]
        self._rows = self._rows.prepared(self._rows.offset, self.state.point.dtype, self._rows.device)
        self._adopt_plan()
        assert self.state.measurement
        with one_blas_thread():
            sums = self._evaluate(self.state.measurement[0], True, self.state.measurement[1])[2]
            self._preconditioner = Preconditioner(self._objective, self._rows, self._plan, sums)

    def _limit(self) -> int:
        """The first passes only find the length of a step. A budget that ended there would leave weights of zero."""
        task, values = self._task, self.state.values
        unmoved = task.settings.passes and not task.start and values and (values[-1] == values[0]).any()
        return max(task.limit, FIRST_PASSES) if unmoved else task.limit

    @one_blas_thread()
    def run(self, tol: float) -> Solution:
        """Go on until the gap is within `tol`. A later call may ask for less."""
        settings, checkpoint = self._task.settings, self._task.checkpoint
        stopped = False
        while not stopped and (done := len(self._earlier) + len(self.state.values)) < self._limit():
            # While it costs next to nothing, or the passes are paid for, the aim is the optimum itself.
            exact = settings.passes or (self._small and done < CHEAP_PASSES)
            target = min(tol, EXACT**1.5) if exact else tol
            going = (self._gaps() > target) & (self.state.idle < PATIENCE)
            if not going.any():
                if self._gaps().max() <= tol or self._rows.dtype != np.float32:
                    break
                self._widen()
            elif done == SLOW_PASSES and self._last_resort():
                self._widen()
            self.step(target)
            if self.state.values:
                stopped = self._task.watcher.record(self._history()[-1:], self.weights)
                if checkpoint:
                    checkpoint.save(self._saved())
        method = "newton" if self._is_newton else "lbfgs"
        gap = float(self._gaps().max())
        return Solution(*self.weights(), gap, gap <= max(tol, EXACT), method, self._history())


def solve_smooth(task: Task) -> Solution:
    """Unless it is given, the tolerance is at most 0.1%: an estimate has less to spare than a duality gap has."""
    return SmoothSolver(task).run(min(task.tol, 1e-3) if task.settings.tol is None else task.tol)

"""Minimise a smooth loss with a penalty that has a kink, by proximal Newton steps on a working set of features.

Each iteration minimises a quadratic model of the loss over the working set, and searches the line to that point (Yuan,
Ho and Lin, 2012). The step's end has exact zeros. The fit stops on a duality gap.
"""

from threading import Event

import numpy as np

from torchgd.formulas.line_search import Trial
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread, side_by_side
from torchgd.solvers.curvature import bounded_curvature
from torchgd.solvers.l1.lasso import SMALL, feasible_start
from torchgd.solvers.l1.optimality import ROUNDING, PathGoal, dual_points, terms_of
from torchgd.solvers.l1.working_set import Columns, WorkingSet, choose_features
from torchgd.solvers.line_search import search_line
from torchgd.solvers.solution import Solution, Task
from torchgd.solvers.yardstick import best_constant, yardstick_for

ROUGH, FINE = 0.02, 1e-6  # the last sweep's share of a step's gain: the relative gap, within these limits
EXACT_ITERATIONS = 50  # that a small problem may spend on reaching the optimum itself
PATIENCE = 20  # iterations in which neither the objective nor the gap falls
NO_GAIN = 1e-10  # a share of the objective
DAMPING = 0.15  # of a classifier's slope: its least curvature while the gap is the whole objective


def _least_shift(weights: Vector, penalty: Penalty) -> Vector:
    """For each feature, the number to subtract from all its weights that makes their penalty least.

    It is a median of the weights and of evenly spaced points about their mean (Li and Osher, 2009).
    """
    if penalty.positive:
        return weights.min(0)
    centres, spacing = (weights.mean(0), penalty.l1 / penalty.l2) if penalty.l2 else (np.zeros(weights.shape[1]), 1e300)
    return np.median(np.vstack([weights, centres + spacing * np.linspace(-1, 1, len(weights) + 1)[:, None]]), axis=0)


class ProximalSolver:
    """One fit. Its weights are (outputs, features), for the columns of the rows' `Design`.

    Attributes:
        value, bound: the objective at the present weights, and the bound below the optimum that they give.
        last_move: the last step's squared length, as a share of the weights'.
    """

    def __init__(self, objective: Objective, rows: MemoryRows, start: Weights) -> None:
        self._objective = objective
        self._penalty = terms_of(objective.penalty)
        self._design = rows.design(objective.intercept)
        self._columns = Columns(self._design)
        self._block = rows.whole()
        self._targets = self._block.targets()
        self._weights, self._bias = self._design.as_prepared(*start)
        self.last_move = 0.0
        self._last_gain = np.inf
        self._trail = [(self._weights, self._bias)] * 2  # the last two iterates
        self._sweeps = np.zeros(rows.outputs)  # that each output's last step needed
        self._scores = self._scores_of(self._weights, self._bias)
        self.value = self._value(self._scores, self._weights)
        self.bound = 0.0
        self.measure()

    def weights(self) -> Weights:
        return self._design.as_given(self._weights, self._bias)

    def _scores_of(self, weights: Vector, bias: Vector) -> Vector:
        return self._columns.scores(weights).T + bias

    def _value(self, scores: Vector, weights: Vector) -> float:
        losses = self._block.weighted(self._objective.loss.value(scores, self._targets))
        return float(losses.sum() + self._objective.penalty.value(weights[weights != 0]).sum())

    def measure(self) -> None:
        """The gradient at the present weights, and the bound below the optimum that its slopes give as a dual point."""
        (loss, _, intercept), block, targets = self._objective, self._block, self._targets
        assert loss.conjugate
        slopes = loss.slope(self._scores, targets)
        curvature = bounded_curvature(loss, self._scores, targets, slopes)
        # A rare feature of a row that is far wrong would leap, and cut the whole step short. As in Levenberg and
        # Marquardt's method, the damping fades near the optimum, where Newton's own steps are the best.
        if loss.takes_classes and self.bound < self.value:
            curvature = np.maximum(curvature, DAMPING * (1 - self.bound / self.value) * np.abs(slopes))
        self._curvature = np.ascontiguousarray(block.weighted(curvature).T)
        factors = np.ascontiguousarray(block.weighted(slopes).T)
        self._gradient = self._columns.products(factors)
        self._bias_gradient = factors.sum(1) if intercept else np.zeros(len(factors))

        # A free bias needs slopes that add up to zero. What is left of their sum is charged to the bound, at Newton's
        # estimate of the best bias. That is good only near the optimum, so no earlier bound is kept.
        totals, centre = self._curvature.sum(1), self._design.centre
        bias_steps = np.divide(self._bias_gradient, totals, out=np.zeros(len(totals)), where=totals > 0)
        gradient = self._gradient - np.outer(self._bias_gradient, centre)
        unbalanced = (self._bias + self._weights @ centre - 2 * bias_steps) @ self._bias_gradient
        # On a column of large numbers, rounding alone can keep the gradient above a weak penalty.
        sizes = np.linalg.norm(factors, axis=1) + np.linalg.norm(self._curvature * self._scores.T, axis=1)
        noise = ROUNDING * float(sizes.max())
        scaling, conjugate = 1.0, 0.0
        for w, own in zip(self._weights, gradient, strict=True):
            factor, price = dual_points(w, own, self._columns.lengths, noise, self.value, self._penalty)
            scaling = min(scaling, factor)
            conjugate += price
        self.bound = 0.0
        for factor, price in {(scaling, 0.0), (1.0, conjugate)}:
            if price < self.value:
                conjugates = block.weighted(loss.conjugate(factor * slopes, targets))
                self.bound = max(self.bound, float(factor * unbalanced - conjugates.sum() - price))

    def _minimise_model(self, output: int, share: float) -> tuple[Vector, float]:
        """One output's new weights and bias."""
        weights, gradient, h = self._weights[output].copy(), self._gradient[output], self._curvature[output]
        bias_gradient = self._bias_gradient[output]
        bias = self._bias[output] - bias_gradient / (h.sum() or 1.0)
        chosen, _ = choose_features(weights, gradient, self._penalty, self._penalty.l1, len(h))
        if len(chosen):
            model = WorkingSet(self._columns, chosen, h, self._sweeps[output])
            goal = PathGoal(self._penalty, strengths=np.ones(1), tolerances=np.array([-np.inf]), share=share)
            (w,) = model.minimise(
                weights[chosen], gradient[chosen] - bias_gradient * model.mean, self.value, goal
            ).weights
            self._sweeps[output] = model.sweeps
            bias -= model.mean @ (w - weights[chosen])
            weights[chosen] = w
        return weights, bias

    def step(self) -> None:
        """Outputs that the loss ties are modelled apart, and the line search makes up for that."""
        ends, end_bias = np.empty_like(self._weights), np.empty_like(self._bias)
        before = self.value
        # Steps that gain much less than the gap are zigzagging, as their models were solved too roughly.
        share = float(np.clip(min(self.value - self.bound, self._last_gain) / self.value, FINE, ROUGH))

        def of_output(output: int, cancelled: Event) -> None:
            ends[output], end_bias[output] = self._minimise_model(output, share)

        side_by_side(of_output, range(len(ends)), len(ends) * self._design.entries)
        self.last_move = float(np.square(ends - self._weights).sum() / (np.square(ends).sum() or 1.0))
        self._search_line(ends, end_bias)
        if self._objective.loss.tied:  # it ignores what all the classes share, so no model of it would remove that
            used = np.flatnonzero(self._weights.any(0))
            self._weights[:, used] -= _least_shift(self._weights[:, used], self._objective.penalty)
            self._scores = self._scores_of(self._weights, self._bias)
            self.value = self._value(self._scores, self._weights)
            self._extrapolate()
        self._last_gain = before - self.value

    def _search_line(self, ends: Vector, end_bias: Vector) -> None:
        """Go towards the model's minimum, and no further, as that has the exact zeros."""
        (loss, penalty, _), moved = self._objective, ends != self._weights
        before, after, bias_step = self._weights[moved], ends[moved], end_bias - self._bias
        step, changes = after - before, self._scores_of(ends, end_bias) - self._scores
        promised = self._gradient[moved] @ step + self._bias_gradient @ bias_step
        promised = min(0.0, promised + (penalty.value(after) - penalty.value(before)).sum())  # unless rounding misled
        scores, value, noise = self._scores, self.value, ROUNDING * self.value

        def along(length: float) -> Trial:
            nonlocal scores, value
            ends[moved] = w = after if length == 1 else before + length * step
            scores = self._scores + length * changes
            value = self._value(scores, ends)
            if abs(value - self.value) <= noise:  # the slope is then rounding too, but the gradient may yet shrink
                return Trial(length, 0.0, 0.0)
            slope = (self._block.weighted(loss.slope(scores, self._targets)) * changes).sum()
            slope += step @ (penalty.l1 * np.sign(np.where(w, w, before)) + penalty.l2 * w)
            return Trial(length, value - self.value, float(slope))

        if length := search_line(along, float(promised), noise, flatness=1.0, longest=1.0):
            self._accept(ends, self._bias + length * bias_step, scores, value)

    def _accept(self, weights: Vector, bias: Vector, scores: Vector, value: float) -> None:
        self._weights = weights
        self._bias = bias
        self._scores = scores
        self.value = value

    def _extrapolate(self) -> None:
        """Steps that are modelled apart zigzag, so go on along the last two together (parallel tangents)."""
        weights, bias = self._weights, self._bias
        earlier, earlier_bias = self._trail[0]
        for length in 2.0 ** np.arange(-1, 10):
            further = weights + length * (weights - earlier)
            further[further * weights <= 0] = 0
            further_bias = bias + length * (bias - earlier_bias)
            scores = self._scores_of(further, further_bias)
            value = self._value(scores, further)
            if not value < self.value:
                break
            self._accept(further, further_bias, scores, value)
        self._trail = [self._trail[1], (self._weights, self._bias)]


@one_blas_thread()
@np.errstate(over="ignore", invalid="ignore")  # a step may go too far, and is then cut back
def solve_proximal(task: Task) -> Solution:
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    if not objective.loss.conjugate:
        raise ValueError(f"an L1 penalty needs the conjugate of the {objective.loss.name} loss, for the duality gap")
    constant = best_constant(objective, rows)
    yardstick = yardstick_for(task, constant).of_sum()
    start = feasible_start(objective, task.start) or (np.zeros((rows.outputs, rows.features)), constant.bias)
    solver = ProximalSolver(objective, rows, start)
    is_small = rows.X.size * rows.outputs <= SMALL
    history: list[float] = []
    least_gap, idle = np.inf, 0
    while True:
        before = solver.value
        if solver.value > solver.bound:
            solver.step()
            solver.measure()
        history.append(solver.value * objective.scale)
        gap = max(0.0, solver.value - solver.bound)
        has_gained = before - solver.value > NO_GAIN * min(before, yardstick.constant - solver.value)
        idle = 0 if gap < least_gap or has_gained else idle + 1
        least_gap = min(least_gap, gap)
        is_cheap = is_small and len(history) < EXACT_ITERATIONS
        # Weight can still be passing between nearly collinear columns when the gap no longer shows it.
        is_moving = solver.last_move > task.tol and not task.settings.scores_only
        aim = yardstick._replace(tol=0.0) if (is_cheap or is_moving) and not idle else yardstick
        stopped = task.watcher.record(history[-1:], solver.weights)
        if stopped or gap <= aim.allowed_gap(solver.value) or idle > PATIENCE or len(history) >= task.limit:
            converged = bool(gap <= yardstick.allowed_gap(solver.value))
            return Solution(*solver.weights(), gap / (solver.value or 1.0), converged, "proximal", history)

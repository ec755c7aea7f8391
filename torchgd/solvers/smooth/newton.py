"""Newton's method with the whole Hessian, for problems in memory that are small, or on which L-BFGS is slow.

It ends at the optimum itself. A step is a few dozen calls to NumPy, with none of the machinery of passes over the rows.
"""

from collections.abc import Iterator
from math import inf

import numpy as np
from scipy.linalg import lapack, qr

from torchgd.formulas.line_search import Trial
from torchgd.formulas.losses import SOFTMAX
from torchgd.formulas.objective import EXACT, Objective
from torchgd.matrix.arrays import (
    Floats,
    Vector,
    Weights,
    as_dense,
    is_rounding,
    offset_for,
    require_finite,
    rounding_of,
)
from torchgd.matrix.block import Block
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.curvature import bounded_curvature
from torchgd.solvers.line_search import search_line
from torchgd.solvers.smooth import plan
from torchgd.solvers.smooth.preconditioner import cholesky
from torchgd.solvers.solution import Solution, Task
from torchgd.solvers.yardstick import Yardstick, best_constant, yardstick_for

FLATNESS = 0.25  # of the line search. Below 1/e, it lengthens the steps that creep along the logistic loss's tail
STEADY = 0.01  # while no row's curvature changes by more than this share, the objective is taken for a quadratic
PATIENCE = 4  # steps without progress, after which only rounding is left


def step_work(objective: Objective, rows: Rows) -> float:
    """Of one step, as `plan` counts work. It is infinite for a problem that this method cannot hold in memory."""
    if not isinstance(rows, MemoryRows) or (objective.loss.tied and objective.loss is not SOFTMAX):
        return inf
    count, outputs = len(rows.y), rows.outputs
    width = min(rows.features, count) + 1
    problems, size = (1, (outputs - 1) * width) if objective.loss.tied else (outputs, width)
    if max(problems * size**2, count * size, count * rows.features) > 2 * plan.MOST_ENTRIES:
        return inf
    each = count * size * (size / 2 + 50) + size**3 / 6 + plan.CALL_WORK / 2
    work = problems * each + 1000 * count * outputs
    if count < rows.features:  # its share of `_in_span_of_rows`
        work += count * rows.features * (8 * count + plan.GATHER_WORK) / plan.NEWTON_STEPS
    return work


def is_small(objective: Objective, rows: Rows) -> bool:
    """Whether a step takes less time than the Python round a pass, of which several outputs have more."""
    return step_work(objective, rows) <= min(rows.outputs, 3) * plan.FREE_WORK


class _Problem:
    """Some outputs that are minimised together.

    Args:
        columns: X's transpose, and under it a row that is the bias's feature.
        block: the rows, for their weights.
        targets: (rows, outputs).

    Attributes:
        model, value: the best so far.
        gap: how far that is above the optimum.
    """

    def __init__(self, objective: Objective, columns: Vector, block: Block, targets: Vector, model: Vector) -> None:
        self._loss = objective.loss
        self._l2 = objective.penalty.l2
        self._columns = columns
        self._weighted = block.weighted
        self._targets = targets
        self._ridge = np.full(len(columns), self._l2)
        self._ridge[-1] = 0
        self.model = model
        self._scores = (model @ columns).T
        self._slopes = self._loss.slope(self._scores, targets)
        self._losses = float(self._weighted(self._loss.value(self._scores, targets)).sum())
        self.value = self._losses + 0.5 * float(np.vdot(model, self._ridge * model))
        self.gap = self.value

    def steps(self, yardstick: Yardstick) -> Iterator[bool]:
        """Yields True after each step but the last."""
        curvature = self._curvature()
        factor = self._factor(curvature)
        direction, decrement, _ = self._direction(factor)
        lowest, idle = decrement, 0
        while True:
            before = self.value
            self._search(direction, -decrement)
            latest = self._curvature()
            steady = (np.abs(latest - curvature) <= STEADY * curvature).all()
            if not steady:
                curvature = latest
                factor = self._factor(curvature)
            direction, decrement, bound = self._direction(factor)

            has_progressed = self.value < before * (1 - EXACT) or decrement < lowest / 2
            idle = 0 if has_progressed else idle + 1
            lowest = min(lowest, decrement)
            self.gap = min(self.value, decrement if steady or idle >= PATIENCE else bound)
            if self.gap <= max(0, yardstick.wanted_gap(self.value)):
                if steady:  # too short to change the value, but it doubles the weights' digits
                    self.model = self.model + direction
                return
            if idle >= PATIENCE:
                return
            yield True

    def _curvature(self) -> Vector:
        """Of softmax, the probabilities, from which its Hessian follows."""
        if self._loss.tied:
            return self._slopes + (self._targets > 0)
        return bounded_curvature(self._loss, self._scores, self._targets, self._slopes)

    def _factor(self, curvature: Vector) -> Floats:
        if self._loss.tied:
            return cholesky(self._softmax_hessian(curvature))
        scaled = self._columns * np.sqrt(self._weighted(curvature).T)
        hessian = scaled @ scaled.T
        np.einsum("ii->i", hessian)[:] += self._ridge
        return cholesky(hessian)

    def _softmax_hessian(self, probabilities: Vector) -> Vector:
        """Σ (diag(p) − ppᵀ) ⊗ xxᵀ and the penalty's, for steps that leave the last class as it is.

        Adding the same to every class changes no probability, so such a step is then shifted to where its penalty is
        least, which is that of its differences from the classes' mean.
        """
        width, rows = self._columns.shape
        classes = probabilities.shape[1]
        p = probabilities.T[:-1, None]
        roots = self._columns * np.sqrt(self._weighted(np.ones((rows, 1)))).T
        scaled = p * roots
        stacked = scaled.reshape(-1, rows)
        hessian = -(stacked @ stacked.T)
        blocks = hessian.reshape(classes - 1, width, classes - 1, width)
        scaled *= 1 - p
        np.einsum("kikj->kij", blocks)[:] = (stacked @ roots.T).reshape(-1, width, width)
        np.einsum("kili->kli", blocks)[:] -= self._ridge / classes
        np.einsum("kiki->ki", blocks)[:] += self._ridge
        return hessian

    def _direction(self, factor: Floats) -> tuple[Vector, float, float]:
        """Newton's step and decrement, and the bound on the gap that the penalty's own curvature gives."""
        gradient = (self._columns @ self._weighted(self._slopes)).T + self._ridge * self.model
        direction = np.zeros(gradient.shape)
        direction.flat[: len(factor)] = -lapack.dpotrs(factor, gradient.ravel()[: len(factor)], lower=True)[0]
        if self._loss.tied:
            direction -= direction.sum(0) / len(direction)
        decrement = abs(float(np.vdot(gradient, direction)))
        bound = float(np.vdot(gradient, gradient)) / (2 * self._l2) + decrement if self._l2 else np.inf
        return direction, decrement, bound

    def _search(self, direction: Vector, slope: float) -> None:
        """Move along the direction."""
        changes = (direction @ self._columns).T
        weighted_changes = self._weighted(changes).ravel("F")
        penalised = self._ridge * direction
        penalty_slope = float(np.vdot(penalised, self.model))
        penalty_curvature = float(np.vdot(penalised, direction))
        latest = self._scores, self._slopes, self._losses

        def along(length: float) -> Trial:
            nonlocal latest
            scores = self._scores + length * changes
            slopes = self._loss.slope(scores, self._targets)
            losses = float(self._weighted(self._loss.value(scores, self._targets)).sum())
            latest = scores, slopes, losses
            rise = losses - self._losses + length * (penalty_slope + 0.5 * length * penalty_curvature)
            end_slope = float(slopes.ravel("F") @ weighted_changes) + penalty_slope + length * penalty_curvature
            return Trial(length, rise, end_slope)

        if slope and (length := search_line(along, slope, rounding_of(float) * self.value, FLATNESS)):
            self.model = self.model + length * direction
            self._scores, self._slopes, self._losses = latest
            self.value = self._losses + 0.5 * float(np.vdot(self.model, self._ridge * self.model))


def _columns_and_offset(X: Floats, intercept: bool) -> tuple[Vector, Vector]:
    """X's transpose less an offset, over a row that is the bias's feature."""
    columns = np.empty((X.shape[1] + 1, len(X)))
    columns[-1] = intercept
    features = columns[:-1]
    features[:] = X.T
    mean = features.sum(1) / len(X)
    squares = np.vecdot(features, features) / len(X)
    require_finite(squares, X)
    offset = offset_for(mean, squares - mean**2, X.dtype, intercept)
    if offset.any():
        features -= offset[:, None]
        features[(offset != 0) & is_rounding(features.var(1), offset, X.dtype)] = 0
    return columns, offset


def _in_span_of_rows(columns: Vector) -> tuple[Vector, Vector]:
    """The columns in an orthonormal basis of the rows' span, and that basis, as (features, rows).

    The optimum lies there, as any other part of the weights changes no score and only adds to the penalty.
    """
    features = columns[:-1]
    order = np.argsort(-np.vecdot(features, features))  # largest first, or QR would lose the small features' digits
    basis = np.empty(features.shape)
    basis[order], coordinates = qr(features[order], mode="economic", check_finite=False)
    return np.vstack([coordinates, columns[-1]]), basis


@one_blas_thread()
@np.errstate(over="ignore", invalid="ignore")  # a step may go too far, and is then cut back
def solve_by_newton(task: Task) -> Solution:
    objective, rows = task.objective, task.rows
    X, y, row_weights = rows.weighty(0)
    block = Block(X, y, row_weights, rows.outputs, np.dtype(float))
    columns, offset = _columns_and_offset(as_dense(X), objective.intercept)
    basis = None
    if len(y) < rows.features:
        columns, basis = _in_span_of_rows(columns)
    constant = best_constant(objective, rows)
    model = np.zeros((rows.outputs, len(columns)))
    model[:, -1] = constant.bias
    if task.start:
        model[:, :-1] = task.start[0] if basis is None else task.start[0] @ basis
        model[:, -1] = (task.start[1] + task.start[0] @ offset) * objective.intercept
        if objective.loss.tied:
            model -= model.mean(0)
    groups = yardstick_for(task, constant).by_problem(objective.loss.tied)
    problems = [_Problem(objective, columns, block, block.targets()[:, own], model[own]) for own, _ in groups]
    if not all(problem.value < np.inf for problem in problems):
        raise ValueError("The objective overflows. Scale the features and the targets.")

    def weights() -> Weights:
        model = np.concatenate([problem.model for problem in problems])
        by_feature = model[:, :-1] if basis is None else model[:, :-1] @ basis.T
        return by_feature, model[:, -1] - by_feature @ offset

    pairs = [(problem, yardstick) for problem, (_, yardstick) in zip(problems, groups, strict=True)]
    going = [problem.steps(yardstick._replace(tol=min(task.tol, EXACT))) for problem, yardstick in pairs]
    history: list[float] = []
    while going and len(history) < task.limit:
        going = [steps for steps in going if next(steps, False)]
        history.append(objective.scale * sum(problem.value for problem in problems))
        if task.watcher.record(history[-1:], weights):
            break
    gap = max(yardstick.relative(problem.gap, problem.value) for problem, yardstick in pairs)
    converged = all(problem.gap <= yardstick.allowed_gap(problem.value) for problem, yardstick in pairs)
    return Solution(*weights(), gap, converged, "newton", history)

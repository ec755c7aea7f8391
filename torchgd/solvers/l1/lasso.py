"""Least squares with an L1 or elastic-net penalty, or with weights that may not be negative.

One solver serves a single penalty and a path of them, each fit going on from the last. With few features it works from
their Gram matrix alone, which all the outputs and folds share. With many, it solves the next few penalties on one
working set, and checks them all against the other features with one product (Qian et al., 2020).
"""

from collections.abc import Sequence
from threading import Event
from typing import NamedTuple

import numpy as np

from torchgd.formulas.objective import EXACT, Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Indices, Vector, Weights
from torchgd.matrix.design import Design
from torchgd.matrix.gram import FoldMoments, Moments
from torchgd.matrix.products import times
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread, side_by_side
from torchgd.solvers.l1.active_set import ActiveSet
from torchgd.solvers.l1.gradient_steps import take_gradient_steps
from torchgd.solvers.l1.optimality import Iterates, PathGoal, Terms, terms_of, values_and_gaps
from torchgd.solvers.l1.working_set import LARGEST_GRAM, Columns, WorkingSet, choose_features
from torchgd.solvers.least_squares import DENSE_BYTE_WORK, targets_of
from torchgd.solvers.models import Models
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task
from torchgd.solvers.yardstick import Yardstick

GRAM_FEATURES = 192  # for each penalty. Measured: the Gram matrix of so many takes as long as the working sets
FEWEST_STEPS = 20  # of gradient descent, on independent columns
SMALL = 1 << 16  # entries, up to which the aim is the optimum itself
LONGEST_BATCH = 16  # penalties. A matrix product is hardly quicker for each of more
BATCH_ENTRIES = 1 << 22  # in all the gradients or residuals of a batch
ROUGH = 0.01  # the last sweep's share of the gain, on a working set that is known to lack features
MARGIN = 0.3  # the share of the allowed gap that a working set is solved to


class Fits(NamedTuple):
    """One output's results at some penalties.

    Attributes:
        used, weights: the features that have a weight in any of them, and those weights (penalties, used).
        gaps: the duality gaps, as parts of the objective's `values` and not as shares.
    """

    used: Indices
    weights: Vector
    biases: Vector
    values: Vector
    gaps: Vector
    converged: list[bool]

    def first(self, count: int) -> "Fits":
        used, weights, biases, values, gaps, converged = self
        return Fits(used, weights[:count], biases[:count], values[:count], gaps[:count], converged[:count])


class LassoSolver:
    """One output's fit to one set of rows. It keeps the latest weights, with the loss and its gradient there.

    Args:
        constant: the best constant model's objective.
        lengths: of the columns.
        is_exact: whether to go on to the optimum itself.
    """

    _w: Vector
    _gradient: Vector
    _loss: float
    _may_take_steps = False

    def __init__(self, constant: float, lengths: Vector, tol: float, is_exact: bool) -> None:
        self._lengths = lengths
        self._yardstick = Yardstick(tol, constant, PERFECT_FIT * constant)
        self._aim = self._yardstick._replace(tol=0.0) if is_exact else self._yardstick
        self._batch = 1
        self._longest_batch = LONGEST_BATCH
        self._lowest = (np.inf, np.inf)  # the value and the gap so far, at the penalty that is not yet done

    def _solve(self, goal: PathGoal) -> tuple[Iterates, Weights]:
        """For all the features. Also gives the weights and biases for the columns as they were given."""
        raise NotImplementedError

    def advance(self, penalty: Terms, strengths: Vector, rough: bool = False) -> tuple[Fits, bool]:
        """One iteration, at the first few of these multiples of the penalty.

        Also says whether the last of its fits is done: near enough, or unable to get nearer. All the others are.
        """
        strengths = strengths[: self._batch]
        cost = penalty.l1 * float(np.abs(self._w).sum()) + penalty.l2 * float(self._w @ self._w) / 2
        tolerances = MARGIN * self._wanted_gaps(self._loss + strengths * cost, penalty.l2 * strengths, self._w)
        found, (weights, biases) = self._solve(PathGoal(penalty, strengths, tolerances, ROUGH if rough else 0.0))
        values, gaps = values_and_gaps(found, self._lengths, penalty, strengths)
        aims = self._wanted_gaps(values, penalty.l2 * strengths, found.weights)
        count = 0
        is_done = True
        for value, gap, aim in zip(values.tolist(), gaps.tolist(), aims.tolist(), strict=True):
            count += 1
            is_done = gap <= aim or not self._has_progressed(value, gap)
            if not is_done:
                break
            self.move_on()
        converged = (gaps <= self._yardstick.allowed_gap(values))[:count].tolist()
        self._w, self._gradient, self._loss = (own[count - 1] for own in found)
        self._batch = min(2 * count, self._longest_batch) if is_done else count
        used = np.flatnonzero(weights[:count].any(0))
        return Fits(used, weights[:count, used], biases[:count], values[:count], gaps[:count], converged), is_done

    def _wanted_gaps(self, values: Vector, l2: Vector, weights: Vector) -> Vector:
        """An elastic net shares weight among nearly collinear columns, which shows only in its L2 penalty.

        The gap is at least l2/2 times the error's squared length, so this one leaves the weights within 3√tol.
        """
        allowed: Vector = self._aim.allowed_gap(values)
        if not l2.any():
            return allowed
        needed = 4.5 * self._aim.tol * l2 * np.vecdot(weights, weights)
        return np.minimum(allowed, np.maximum(needed, EXACT * values))

    def _has_progressed(self, value: float, gap: float) -> bool:
        lowest_value, lowest_gap = self._lowest
        self._lowest = min(value, lowest_value), min(gap, lowest_gap)
        return value < lowest_value or gap < lowest_gap

    def move_on(self) -> None:
        """The next iteration is for another penalty, or by another method."""
        self._lowest = (np.inf, np.inf)
        self._may_take_steps = False  # along a path, a Gram matrix serves many penalties


class GramLasso(LassoSolver):
    """From the sums of products alone, without a look at the rows."""

    def __init__(self, moments: Moments, output: int, start: Vector | None, tol: float, is_exact: bool) -> None:
        constant, right = float(moments.squares[output]) / 2, moments.right[:, output]
        self._active_set = ActiveSet(moments.gram)
        super().__init__(constant, self._active_set.lengths, tol, is_exact)
        self._mean = moments.mean
        self._target_mean = moments.target_mean[output]
        self._w = np.zeros(len(right))
        self._gradient = -right
        self._loss = constant
        if start is not None:
            self._w += start
            self._gradient += moments.gram @ start
            self._loss += float(start @ (self._gradient - right)) / 2

    def _solve(self, goal: PathGoal) -> tuple[Iterates, Weights]:
        found = self._active_set.minimise(self._w, self._gradient, self._loss, goal._replace(share=0.0))
        return found, (found.weights, self._target_mean - found.weights @ self._mean)


class WorkingSetLasso(LassoSolver):
    """Its own weights are for the columns of the rows' `Design`."""

    def __init__(
        self, design: Design, y: Vector, weights: Vector | None, start: Vector | None, tol: float, is_exact: bool
    ) -> None:
        self._design = design
        self._columns = Columns(design)
        self._working_set: WorkingSet | None = None
        self._sweeps = 0.0  # that coordinate descent is likely to need
        self._may_take_steps = design.matrix.dense
        self._row_weights = np.ones(len(y)) if weights is None else weights
        self._shares = self._row_weights / self._row_weights.sum() if design.intercept else np.zeros(len(y))
        self._target_mean = float(self._shares @ y)
        self._y = y - self._target_mean
        constant = float(self._row_weights * self._y @ self._y) / 2
        super().__init__(constant, self._columns.lengths * np.sqrt(self._row_weights.mean()), tol, is_exact)
        self._longest_batch = int(np.clip(BATCH_ENTRIES // max(design.X.shape), 1, LONGEST_BATCH))
        first = np.zeros((1, design.features)) if start is None else design.as_prepared(start[None], np.zeros(1))[0]
        (self._w,), (self._gradient,), (self._loss,) = self._measure(first, self._columns.scores(first))[0]

    def _measure(self, weights: Vector, scores: Vector) -> tuple[Iterates, Vector]:
        """Given their scores without a bias. Also gives the best biases."""
        residuals = scores - self._y
        means = residuals @ self._shares
        residuals -= means[:, None]
        slopes = residuals * self._row_weights
        losses = np.vecdot(slopes, residuals) / 2
        return Iterates(weights, self._columns.products(slopes), losses), self._target_mean - means

    def _steps_worth(self, penalty: Terms) -> int:
        """The gradient steps that cost as much as the Gram matrix of all the features that have or want a weight."""
        if not (self._may_take_steps and self._w.any()):  # at zero, most gradients only echo the few largest
            return 0
        magnitudes = -self._gradient if penalty.positive else np.abs(self._gradient)
        wanted = min(int(np.count_nonzero((self._w != 0) | (magnitudes > penalty.l1))), len(self._y))
        steps = wanted**2 / (DENSE_BYTE_WORK * self._design.matrix.itemsize * len(self._w))
        return int(steps) if steps >= FEWEST_STEPS else 0

    def _solve(self, goal: PathGoal) -> tuple[Iterates, Weights]:
        first = goal.penalty.times(goal.strengths[0])
        if steps := self._steps_worth(first):
            self.move_on()  # they are tried once, and if they gain nothing, the fit has not stalled
            self._sweeps = 2 * steps  # if they fall short, the columns are too correlated for a few sweeps
            design = self._design
            start = self._w, self._gradient, self._loss
            w = take_gradient_steps(design, self._row_weights, start, first, goal.tolerances[0], steps)
            weights, scores = w[None], times(design.matrix, w)[None]
        else:
            weights, scores = self._solve_on_working_set(goal)
        iterates, biases = self._measure(weights, scores)
        return iterates, self._design.as_given(weights, biases)

    def _solve_on_working_set(self, goal: PathGoal) -> tuple[Vector, Vector]:
        """The weights for each penalty, and their scores."""
        weights = np.zeros((len(goal.strengths), len(self._w)))
        scores = np.zeros((len(goal.strengths), len(self._y)))
        first = goal.penalty.times(goal.strengths[0])
        least = goal.strengths[-1] * goal.penalty.l1 / 2  # a gradient seldom doubles unless a weight is near
        chosen, has_all = choose_features(self._w, self._gradient, first, least, len(self._y))
        if len(chosen):
            working_set = self._working_set
            if not (working_set and working_set.extend(chosen)):
                working_set = WorkingSet(self._columns, chosen, self._row_weights, self._sweeps, room=2 * len(chosen))
            self._working_set, chosen = working_set, working_set.features
            if not (has_all and self._w.any()):
                goal = goal._replace(share=ROUGH)
            found = working_set.minimise(self._w[chosen], self._gradient[chosen], self._loss, goal)
            self._sweeps = working_set.sweeps
            weights[:, chosen] = found.weights
            scores = working_set.scores(found.weights)
        return weights, scores


class Lassos:
    """Makes the solvers for some folds of the rows, and holds what they share."""

    def __init__(self, rows: MemoryRows, intercept: bool, tol: float, penalties: int = 1, folds: int = 1) -> None:
        self._rows = rows
        self._tol = tol
        self.is_exact = rows.X.size <= SMALL
        self._targets = targets_of(rows)
        features, entries = rows.features, rows.X.size
        has_room = features <= LARGEST_GRAM and folds * rows.outputs * features**2 <= 4 * LARGEST_GRAM**2
        is_narrow = has_room and features**2 <= max(entries, GRAM_FEATURES**2)
        self._design: Design | None = None
        if is_narrow and len(rows.y) * features**2 <= GRAM_FEATURES * penalties * max(entries, SMALL):
            self._moments = FoldMoments(rows.X, self._targets, rows.weights, intercept)
        else:
            self._design = rows.design(intercept)

    def for_fold(self, weights: Vector | None, start: Weights | None = None) -> list[LassoSolver]:
        """A solver for each output, with these weights on the rows."""
        starts = [None] * self._rows.outputs if start is None else list(start[0])
        if self._design is None:
            moments = self._moments.of(weights)
            return [GramLasso(moments, k, own, self._tol, self.is_exact) for k, own in enumerate(starts)]
        return [
            WorkingSetLasso(self._design, self._targets[:, k], weights, own, self._tol, self.is_exact)
            for k, own in enumerate(starts)
        ]


def fits_along(
    solver: LassoSolver, penalty: Penalty, strengths: Vector, max_iter: int, rough: bool = False
) -> tuple[Fits, list[int]]:
    """The fits at these strengths of the penalty, and the iterations that each took. `rough` ones are quicker."""
    unit = terms_of(penalty._replace(strength=1.0))
    parts: list[Fits] = []
    iterations: list[int] = []
    spent = 0  # on the first penalty that is left
    while len(iterations) < len(strengths):
        fits, is_done = solver.advance(unit, strengths[len(iterations) :], rough)
        counts = [spent + 1] + [1] * (len(fits.values) - 1)
        if is_done or counts[-1] >= max_iter:
            solver.move_on()
            spent = 0
        else:
            spent = counts.pop()
        parts.append(fits.first(len(counts)))
        iterations += counts
    used, weights = _on_common_features(parts)
    biases, values, gaps, converged = (np.concatenate(own) for own in list(zip(*parts, strict=True))[2:])
    return Fits(used, np.vstack(weights), biases, values, gaps, converged.astype(bool).tolist()), iterations


def _on_common_features(parts: Sequence[Fits]) -> tuple[Indices, list[Vector]]:
    if len(parts) == 1:
        return parts[0].used, [parts[0].weights]
    used = np.unique(np.concatenate([fits.used for fits in parts]))
    weights = [np.zeros((len(fits.weights), len(used))) for fits in parts]
    for own, fits in zip(weights, parts, strict=True):
        own[:, used.searchsorted(fits.used)] = fits.weights
    return used, weights


def models_of(outputs: Sequence[Fits], features: int) -> Models:
    used, weights = _on_common_features(outputs)
    gaps, values = sum(fits.gaps for fits in outputs), sum(fits.values for fits in outputs)
    biases = np.array([fits.biases for fits in outputs]).T
    return Models(features, used, np.array(weights).swapaxes(0, 1), biases, gaps / np.where(values, values, 1))


def feasible_start(objective: Objective, start: Weights | None) -> Weights | None:
    if start is None or not objective.penalty.positive:
        return start
    return np.maximum(start[0], 0), start[1]


@one_blas_thread()
def solve_lasso(task: Task) -> Solution:
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    start = feasible_start(objective, task.start)
    solvers = Lassos(rows, objective.intercept, task.tol).for_fold(rows.weights, start)
    penalty, strengths = terms_of(objective.penalty), np.ones(1)
    latest: dict[int, Fits] = {}
    unfinished = set(range(rows.outputs))

    def advance(output: int, cancelled: Event) -> None:
        latest[output], is_done = solvers[output].advance(penalty, strengths)
        if is_done:
            unfinished.remove(output)

    def models() -> Models:
        return models_of([latest[output] for output in range(rows.outputs)], rows.features)

    history: list[float] = []
    while unfinished and len(history) < task.limit:
        side_by_side(advance, sorted(unfinished), len(unfinished) * rows.X.size)
        history.append(float(sum(latest[output].values[0] for output in range(rows.outputs))))
        if task.watcher.record(history[-1:], lambda: models().weights_of(0)):
            break
    found, converged = models(), all(fits.converged[0] for fits in latest.values())
    return Solution(*found.weights_of(0), float(found.gaps[0]), converged, "lasso", history)

"""Least squares with an L1 or elastic-net penalty, or with weights that may not be negative.

One solver serves a single penalty and a path of them, each fit going on from the last. With few features it works from
their Gram matrix alone, which all the outputs and folds share. With many, it solves the next few penalties on one
working set, and checks them all against the other features with one product (Qian et al., 2020).
"""

from collections.abc import Sequence
from threading import Event
from typing import NamedTuple

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Indices, Vector, Weights
from torchgd.matrix.design import Design
from torchgd.matrix.gram import FoldMoments, Moments
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.l1.active_set import ActiveSet
from torchgd.solvers.l1.optimality import Terms, terms_of, value_and_gap
from torchgd.solvers.l1.working_set import LARGEST_GRAM, Columns, WorkingSet, choose_features
from torchgd.solvers.least_squares import targets_of
from torchgd.solvers.models import Models
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task
from torchgd.solvers.yardstick import Yardstick

GRAM_FEATURES = 256  # for each penalty: the Gram matrix of so many costs as much as a working set's passes
SMALL = 1 << 16  # entries, up to which the aim is the optimum itself
LONGEST_BATCH = 16  # penalties. A matrix product is hardly quicker for each of more
ROUGH = 0.01  # the last sweep's share of the gain, on a working set that is known to lack features
MARGIN = 0.3  # the share of the allowed gap that a working set is solved to


class Fit(NamedTuple):
    """One output's result at one penalty.

    Attributes:
        support, weights: the features whose weights are not zero, and those weights.
        gap: the duality gap, as a part of the objective's `value` and not as a share.
        is_final: whether it has converged, or can get no further.
    """

    support: Indices
    weights: Vector
    bias: float
    value: float
    gap: float
    converged: bool
    is_final: bool
    iterations: int = 1


class Lasso:
    """One output's fit to one set of rows."""

    def __init__(self, constant: float, tol: float, is_exact: bool) -> None:
        self._yardstick = Yardstick(tol, constant, PERFECT_FIT * constant)
        self._aim = self._yardstick._replace(tol=0.0) if is_exact else self._yardstick
        self._last = (Terms(0.0, 0.0, False), np.inf, np.inf)  # a penalty, with its lowest value and gap so far

    def advance(self, penalties: Sequence[Terms], rough: bool = False) -> list[Fit]:
        """One iteration, for the first few penalties. All its fits but the last are final."""
        raise NotImplementedError

    def _tolerance(self, value: float) -> float:
        return MARGIN * self._aim.allowed_gap(value)

    def _judged(self, penalty: Terms, value: float, gap: float) -> tuple[bool, bool]:
        """Whether a fit has converged, and whether it is final."""
        last_penalty, last_value, last_gap = self._last
        if last_penalty != penalty:
            last_value = last_gap = np.inf
        self._last = penalty, min(value, last_value), min(gap, last_gap)
        has_stalled = not (value < last_value or gap < last_gap)
        return gap <= self._yardstick.allowed_gap(value), has_stalled or gap <= self._aim.allowed_gap(value)


class GramLasso(Lasso):
    """From the sums of products alone, without a look at the rows."""

    def __init__(self, moments: Moments, output: int, start: Vector | None, tol: float, is_exact: bool) -> None:
        constant, right = float(moments.squares[output]) / 2, moments.right[:, output]
        super().__init__(constant, tol, is_exact)
        self._mean = moments.mean
        self._target_mean = float(moments.target_mean[output])
        self._active_set = ActiveSet(moments.gram)
        self._w = np.zeros(len(right))
        self._gradient = -right
        self._loss = constant
        if start is not None:
            self._w += start
            self._gradient += moments.gram @ start
            self._loss += float(start @ (self._gradient - right)) / 2

    def advance(self, penalties: Sequence[Terms], rough: bool = False) -> list[Fit]:
        w, gradient, lengths, penalty = self._w, self._gradient, self._active_set.lengths, penalties[0]
        value, _ = value_and_gap(w, gradient, lengths, self._loss, penalty)
        self._loss = self._active_set.minimise(w, gradient, self._loss, penalty, self._tolerance(value))
        value, gap = value_and_gap(w, gradient, lengths, self._loss, penalty)
        (support,) = w.nonzero()
        bias = self._target_mean - float(self._mean @ w)
        return [Fit(support, w[support], bias, value, gap, *self._judged(penalty, value, gap))]


class WorkingSetLasso(Lasso):
    """Its weights are for the columns of the rows' `Design`."""

    def __init__(
        self, design: Design, y: Vector, weights: Vector | None, start: Vector | None, tol: float, is_exact: bool
    ) -> None:
        self._design = design
        self._columns = columns = Columns(design)
        self._row_weights = np.ones(len(y)) if weights is None else weights
        self._shares = self._row_weights / self._row_weights.sum() if design.intercept else np.zeros(len(y))
        self._lengths = columns.lengths * np.sqrt(self._row_weights.mean())
        self._target_mean = float(self._shares @ y)
        self._y = y - self._target_mean
        super().__init__(float(self._row_weights * self._y @ self._y) / 2, tol, is_exact)
        self._batch = 1
        self._sweeps = 0.0
        self._w = np.zeros(design.features) if start is None else design.as_prepared(start[None], np.zeros(1))[0][0]
        _, (self._loss,), (self._gradient,) = self._measure(columns.scores(self._w[None]))

    def _measure(self, scores: Vector) -> tuple[Vector, Vector, Vector]:
        """For each row of scores without a bias: the best bias, the loss, and its gradient."""
        residuals = scores - self._y
        means = residuals @ self._shares
        residuals -= means[:, None]
        slopes = residuals * self._row_weights
        gradients = self._columns.products(slopes) - np.outer(slopes.sum(1), self._columns.centre)
        return self._target_mean - means, np.vecdot(slopes, residuals) / 2, gradients

    def _solve_working_set(self, penalties: Sequence[Terms], rough: bool) -> tuple[Indices, Vector, Vector]:
        """The features, and for each penalty their weights and the rows' scores."""
        chosen, has_all = choose_features(self._w, self._gradient, penalties[0], penalties[-1].l1 / 2)
        w, gradient, loss = self._w[chosen], self._gradient[chosen], self._loss
        found = np.zeros((len(penalties), len(chosen)))
        if not len(chosen):
            return chosen, found, np.zeros((len(penalties), len(self._y)))
        working_set = WorkingSet(self._columns, chosen, self._row_weights, self._sweeps)
        share = 0.0 if has_all and w.any() and not rough else ROUGH
        for penalty, result in zip(penalties, found, strict=True):
            value, _ = value_and_gap(w, gradient, self._lengths[chosen], loss, penalty)
            loss = working_set.minimise(w, gradient, loss, penalty, self._tolerance(value), share)
            result[:] = w
        self._sweeps = working_set.sweeps
        return chosen, found, working_set.scores(found)

    def advance(self, penalties: Sequence[Terms], rough: bool = False) -> list[Fit]:
        penalties = penalties[: self._batch]
        chosen, found, scores = self._solve_working_set(penalties, rough)
        fits = []
        for penalty, w, bias, loss, gradient in zip(penalties, found, *self._measure(scores), strict=True):
            self._w[chosen] = w
            self._loss = loss
            self._gradient = gradient
            value, gap = value_and_gap(self._w, gradient, self._lengths, loss, penalty)
            (weights,), (bias,) = self._design.as_given(self._w[None], np.array([bias]))
            (support,) = (weights != 0).nonzero()
            fits.append(Fit(support, weights[support], bias, value, gap, *self._judged(penalty, value, gap)))
            if not fits[-1].is_final:
                break
        self._batch = min(2 * len(fits), LONGEST_BATCH) if fits[-1].is_final else len(fits)
        return fits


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

    def for_fold(self, weights: Vector | None, start: Weights | None = None) -> list[Lasso]:
        """A solver for each output, with these weights on the rows."""
        starts = [None] * self._rows.outputs if start is None else list(start[0])
        if self._design is None:
            moments = self._moments.of(weights)
            return [GramLasso(moments, k, own, self._tol, self.is_exact) for k, own in enumerate(starts)]
        return [
            WorkingSetLasso(self._design, self._targets[:, k], weights, own, self._tol, self.is_exact)
            for k, own in enumerate(starts)
        ]


def fits_along(solver: Lasso, penalties: Sequence[Penalty], max_iter: int, rough: bool = False) -> list[Fit]:
    """A fit for each penalty, in at most `max_iter` iterations. `rough` ones do not solve their working sets."""
    terms = [terms_of(penalty) for penalty in penalties]
    fits: list[Fit] = []
    iterations = 0  # spent on the first penalty that is left
    while len(fits) < len(terms):
        for fit in solver.advance(terms[len(fits) :], rough):
            iterations += 1
            if fit.is_final or iterations >= max_iter:
                fits.append(fit._replace(iterations=iterations))
                iterations = 0
    return fits


def models_of(paths: Sequence[Sequence[Fit]], features: int) -> Models:
    """From each output's fits."""
    used = np.unique(np.concatenate([fit.support for fits in paths for fit in fits]))
    weights = np.zeros((len(paths[0]), len(paths), len(used)))
    for output, fits in enumerate(paths):
        for own, fit in zip(weights[:, output], fits, strict=True):
            own[used.searchsorted(fit.support)] = fit.weights
    biases, gaps, values = np.array([[(fit.bias, fit.gap, fit.value) for fit in fits] for fits in paths]).T
    return Models(features, used, weights, biases, gaps.sum(1) / np.maximum(values.sum(1), np.finfo(float).tiny))


def feasible_start(objective: Objective, start: Weights | None) -> Weights | None:
    if start is None or not objective.penalty.positive:
        return start
    return np.maximum(start[0], 0), start[1]


def solve_lasso(task: Task) -> Solution:
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    start = feasible_start(objective, task.start)
    solvers = Lassos(rows, objective.intercept, task.tol).for_fold(rows.weights, start)
    penalties = [terms_of(objective.penalty)]
    latest: dict[int, Fit] = {}

    def advance(output: int, cancelled: Event) -> None:
        (latest[output],) = solvers[output].advance(penalties)

    def models() -> Models:
        return models_of([[latest[output]] for output in range(rows.outputs)], rows.features)

    unfinished = list(range(rows.outputs))
    history: list[float] = []
    while unfinished and len(history) < task.limit:
        side_by_side(advance, unfinished, len(unfinished) * rows.X.size)
        unfinished = [output for output in unfinished if not latest[output].is_final]
        history.append(sum(latest[output].value for output in range(rows.outputs)))
        if task.watcher.record(history[-1:], lambda: models().weights_of(0)):
            break
    found, converged = models(), all(fit.converged for fit in latest.values())
    return Solution(*found.weights_of(0), float(found.gaps[0]), converged, "lasso", history)

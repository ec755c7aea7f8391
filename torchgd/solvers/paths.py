"""Cross-validate a linear model along a path of weaker and weaker penalties, each fit going on from the last.

A fold is the rows with a weight of 0 on those that are held out, so all the folds share one copy of the data. Under
the squared loss they share its Gram matrix too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from threading import Event
from typing import NamedTuple, TypeAlias

import numpy as np

from torchgd.formulas.losses import SQUARED
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers import least_squares
from torchgd.solvers.least_squares.ridge_path import RidgePaths
from torchgd.solvers.linear import solve, takes_compiled_svm
from torchgd.solvers.models import Models
from torchgd.solvers.solution import Settings, Solution, default_tol

# Takes the next objectives, and whether a short run will do. It hands each fold's number and models to the third.
Advance: TypeAlias = Callable[[Sequence[Objective], bool, Callable[[int, Models], None]], None]

FOLD_SLACK = 5  # a fold's model is only scored, and its score settles well before its gap does
SHORT_RUN = 4  # iterations
STAGES = 10  # of a lasso's path, after each of which the folds' scores are compared


class Validated(NamedTuple):
    """What cross-validation found.

    Attributes:
        scores, gaps: (folds, objectives).
        start: weights near the optimum of all the rows, at the best objective.
        fold_bests: each fold's weights at its own best objective, if they were asked for.
    """

    scores: Vector
    gaps: Vector
    start: Weights
    fold_bests: list[Weights]


def _start(path: dict[float, Solution], objective: Objective) -> Weights | None:
    """The last solution. A classifier's weights grow about as log C does, so they are carried on along that line."""
    if len(path) < 2 or objective.penalty.l1 or not objective.loss.takes_classes:
        return [*path.values()][-1].found if path else None
    (first, earlier), (second, later) = path.items()
    share = min(1.0, np.log(objective.penalty.strength / second) / np.log(second / first))
    return later.weights + share * (later.weights - earlier.weights), later.bias + share * (later.bias - earlier.bias)


def _at_once(fit: Callable[[int, Sequence[Objective], bool], Models], folds: Sequence[MemoryRows]) -> Advance:
    """Fits the folds side by side."""

    def advance(objectives: Sequence[Objective], hurried: bool, use: Callable[[int, Models], None]) -> None:
        def task(fold: int, cancelled: Event) -> None:
            use(fold, fit(fold, objectives, hurried))

        side_by_side(task, range(len(folds)), len(folds) * len(objectives) * folds[0].X.size)

    return advance


def _warm_started(folds: Sequence[MemoryRows], settings: Settings) -> Advance:
    paths: list[dict[float, Solution]] = [{} for _ in folds]  # each fold's last solutions, by the penalty's strength
    short = replace(settings, max_iter=min(SHORT_RUN, settings.max_iter))

    def fit(fold: int, objectives: Sequence[Objective], hurried: bool) -> Models:
        (objective,) = objectives
        solution = solve(objective, folds[fold], short if hurried else settings, _start(paths[fold], objective))
        paths[fold] = dict([*(paths[fold] | {objective.penalty.strength: solution}).items()][-2:])
        return Models.of([solution.found], [solution.gap])

    return _at_once(fit, folds)


def _by_dual(folds: Sequence[MemoryRows], intercept: bool, settings: Settings) -> Advance:
    from torchgd.solvers.svm.linear import dual_path

    fit_all = dual_path(folds, intercept, settings)

    def advance(objectives: Sequence[Objective], hurried: bool, use: Callable[[int, Models], None]) -> None:
        (objective,) = objectives
        for fold, (found, gap) in enumerate(fit_all(objective, hurried)):
            use(fold, Models.of([found], [gap]))

    return advance


def _lassos(
    rows: MemoryRows, folds: Sequence[MemoryRows], path: Sequence[Objective], settings: Settings, scales: Vector
) -> Advance:
    from torchgd.solvers.l1.lasso import Lassos, fits_along, models_of

    lassos = Lassos(rows, path[0].intercept, settings.tol or 0.0, len(path), len(folds))
    solvers = {}

    def fit(fold: int, objectives: Sequence[Objective], hurried: bool) -> Models:
        if fold not in solvers:
            solvers[fold] = lassos.for_fold(folds[fold].weights)
        strengths = scales[fold] * np.array([own.penalty.strength for own in objectives])
        rough = hurried and not lassos.is_exact
        max_iter = min(SHORT_RUN, settings.max_iter) if rough else settings.max_iter
        outputs = [fits_along(solver, path[0].penalty, strengths, max_iter, rough)[0] for solver in solvers[fold]]
        if objectives[-1] is path[-1] and not hurried:
            del solvers[fold]
        return models_of(outputs, rows.features)

    return _at_once(fit, folds)


def _ridges(rows: MemoryRows, folds: Sequence[MemoryRows], intercept: bool, scales: Vector) -> Advance:
    ridges = RidgePaths(rows, intercept)

    def fit(fold: int, objectives: Sequence[Objective], hurried: bool) -> Models:
        return ridges.of_fold(folds[fold].weights, [own.penalty.l2 * scales[fold] for own in objectives])

    return _at_once(fit, folds)


def _method(
    objectives: Sequence[Objective],
    rows: MemoryRows,
    folds: Sequence[MemoryRows],
    settings: Settings,
    per_row: bool,
    stages: int,
) -> tuple[Advance, int]:
    """The way along the path, and how many objectives it takes at a time."""
    first = objectives[0]
    tol = default_tol(first) if settings.tol is None else settings.tol
    settings = replace(settings, tol=FOLD_SLACK * tol, scores_only=True)
    scales = np.array([fold.weights.sum() if per_row and fold.weights is not None else 1.0 for fold in folds])
    if first.loss is SQUARED:
        if first.penalty.is_smooth and least_squares.choose_method(first, rows, settings.method) == "normal":
            return _ridges(rows, folds, first.intercept, scales), len(objectives)
        if per_row or not first.penalty.is_smooth:
            return _lassos(rows, folds, objectives, settings, scales), ceil(len(objectives) / stages)
    if takes_compiled_svm(first, folds[0], settings):
        return _by_dual(folds, first.intercept, settings), 1
    return _warm_started(folds, replace(settings, certify=False)), 1


def cross_validate(
    objectives: Sequence[Objective],
    rows: MemoryRows,
    fold_weights: Sequence[Vector],
    settings: Settings,
    score: Callable[[int, Models], Vector],
    *,
    thorough: bool = False,
    per_row: bool = False,
    keep_bests: bool = False,
) -> Validated:
    """Score each objective on each fold.

    The weaker the penalty, the longer a fit takes. So once the mean score has begun to fall, further objectives get
    only a short run, unless that lifts one of them to the best so far.

    Args:
        score: of a fold's number and its models. Several threads may call it at once.
        thorough: whether to finish every fit all the same.
        per_row: for the squared loss: whether a penalty is to be multiplied by the total weight of each fold's rows.
    """
    folds = [rows.reweighted(weights) for weights in fold_weights]
    advance, stride = _method(objectives, rows, folds, settings, per_row, 1 if thorough else STAGES)
    scores, gaps = np.empty((2, len(folds), len(objectives)))
    fold_bests: dict[int, Weights] = {}
    latest: dict[int, Models] = {}

    def use(fold: int, models: Models) -> None:
        scores[fold, first:end] = score(fold, models)
        gaps[fold, first:end] = models.gaps
        if fold == len(folds) - 1:
            latest[first] = models
        if keep_bests and (own_best := int(scores[fold, :end].argmax())) >= first:
            fold_bests[fold] = models.weights_of(own_best - first)

    best = 0
    for first in range(0, len(objectives), stride):
        end = min(first + stride, len(objectives))
        is_falling = best < first - 1 and scores[:, first - 1].mean() < scores[:, best].mean()
        for hurried in (True, False) if is_falling and not thorough else (False,):
            advance(objectives[first:end], hurried, use)
            if hurried and scores[:, first:end].mean(0).max() < scores[:, best].mean():
                break
        best = int(scores[:, :end].mean(0).argmax())
        models = latest.pop(first)
        if best >= first:
            start = models.weights_of(best - first)
    return Validated(scores, gaps, start, [fold_bests[fold] for fold in sorted(fold_bests)])

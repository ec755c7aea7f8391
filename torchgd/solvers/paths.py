"""Cross-validate a linear model along a path of weaker and weaker penalties, each fit going on from the last.

A fold is the rows with a weight of 0 on those that are held out, so all the folds share one copy of the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Event
from typing import TypeAlias

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.linear import solve, takes_compiled_svm
from torchgd.solvers.solution import Settings, Solution, default_tol

# Takes the next objective, and whether a short run will do. Gives each fold's weights and gap.
Folds: TypeAlias = Callable[[Objective, bool], Sequence[tuple[Weights, float]]]

FOLD_SLACK = 5  # a fold's model is only scored, and its score settles well before its gap does
SHORT_RUN = 4  # iterations


def _start(path: dict[float, Solution], objective: Objective) -> Weights | None:
    """The last solution. A classifier's weights grow about as log C does, so they are carried on along that line."""
    if len(path) < 2 or objective.penalty.l1 or not objective.loss.takes_classes:
        return [*path.values()][-1].found if path else None
    (first, earlier), (second, later) = path.items()
    share = min(1.0, np.log(objective.penalty.strength / second) / np.log(second / first))
    return later.weights + share * (later.weights - earlier.weights), later.bias + share * (later.bias - earlier.bias)


def _warm_started(folds: Sequence[MemoryRows], settings: Settings) -> Folds:
    paths: list[dict[float, Solution]] = [{} for _ in folds]  # each fold's last solutions, by the penalty's strength

    def advance(objective: Objective, hurried: bool) -> list[tuple[Weights, float]]:
        own = replace(settings, max_iter=min(SHORT_RUN, settings.max_iter)) if hurried else settings
        strength = objective.penalty.strength

        def fit(fold: int, cancelled: Event) -> None:
            solution = solve(objective, folds[fold], own, _start(paths[fold], objective))
            paths[fold] = dict([*(paths[fold] | {strength: solution}).items()][-2:])

        side_by_side(fit, range(len(folds)), len(folds) * folds[0].X.size)
        return [(path[strength].found, path[strength].gap) for path in paths]

    return advance


def cross_validate(
    objectives: Sequence[Objective],
    folds: Sequence[MemoryRows],
    settings: Settings,
    score: Callable[[int, Weights], float],
) -> tuple[Vector, Vector, Weights]:
    """The scores and the gaps, as (folds, objectives), and the folds' mean weights at the best objective.

    The weaker the penalty, the longer a fit takes. So once the mean score has begun to fall, each further objective
    gets only a short run, unless that lifts it to the best so far.

    Args:
        score: of a fold's number and its weights.
    """
    tol = default_tol(objectives[0]) if settings.tol is None else settings.tol
    settings = replace(settings, tol=FOLD_SLACK * tol)
    advance: Folds
    if takes_compiled_svm(objectives[0], folds[0], settings):
        from torchgd.solvers.svm.linear import dual_path

        advance = dual_path(folds, objectives[0].intercept, settings)
    else:
        advance = _warm_started(folds, replace(settings, certify=False))

    scores, gaps = np.empty((2, len(folds), len(objectives)))
    for k, objective in enumerate(objectives):
        means = scores[:, :k].mean(0)
        for hurried in (True, False) if k and means[-1] < means.max() else (False,):
            found, gaps[:, k] = zip(*advance(objective, hurried), strict=True)
            scores[:, k] = [score(fold, weights) for fold, weights in enumerate(found)]
            if k and scores[:, k].mean() < means.max():
                break
        if not k or scores[:, k].mean() > means.max():
            best = found
    weights, bias = (np.mean(parts, axis=0) for parts in zip(*best, strict=True))
    return scores, gaps, (weights, bias)

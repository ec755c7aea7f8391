"""Cross-validate a linear SVM along rising values of C, each solver going on from where the last value left it.

A fold is a set of rows with weight 0, so all folds share one copy of the data, and its held-out rows are scored by
the same passes that bound the gap.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from torchgd.matrix.compiled import Vector
from torchgd.matrix.design import Design
from torchgd.parallel import side_by_side
from torchgd.solvers.svm.linear import LinearSolver
from torchgd.solvers.svm.margins import Goal, gap_of

FOLD_SLACK = 5  # a fold's model is only scored, and its score settles well before its gap does


def total_gap(solvers: Sequence[LinearSolver]) -> float:
    """The relative gap of the sum of the solvers' objectives."""
    return gap_of(*(sum(solver.numbers[bound] for solver in solvers) for bound in ("primal", "dual")))


def cross_validate(
    design: Design,
    signs: Sequence[Vector],
    fold_weights: Sequence[Vector],
    Cs: Vector,
    goal: Goal,
    method: str,
    seed: int,
    score: Callable[[int, Sequence[LinearSolver]], float],
) -> tuple[Vector, Vector]:
    """The scores and the gaps, as (folds, values of C).

    The larger C is, the longer it takes. So once the mean score has begun to fall, each further value gets only a
    short run, unless that lifts it to the best so far.

    Args:
        score: of a fold's number and its solvers, one for each output.
    """
    folds = [
        [LinearSolver(design, own, weights, method, seed, len(signs)) for own in signs] for weights in fold_weights
    ]
    solvers = [solver for fold in folds for solver in fold]
    scores, gaps = np.empty((2, len(folds), len(Cs)))

    def finish(solver: LinearSolver, cancelled: threading.Event) -> None:
        solver.run(goal.max_iter, cancelled)

    for k, C in enumerate(Cs):
        means = scores[:, :k].mean(0)
        for solver in solvers:
            solver.aim(replace(goal, C=float(C), tol=FOLD_SLACK * goal.tol))
        for task in (LinearSolver.hurry, finish) if k and means[-1] < means.max() else (finish,):
            side_by_side(task, solvers, 10 * len(solvers) * design.entries)
            scores[:, k] = [score(number, fold) for number, fold in enumerate(folds)]
            if k and scores[:, k].mean() < means.max():
                break
        gaps[:, k] = [total_gap(fold) for fold in folds]
    return scores, gaps

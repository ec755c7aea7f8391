"""What the linear and the kernel SVM share: gaps, the hard margin's refusal, and outlier filtering."""

from collections.abc import Callable
from math import ceil

import numpy as np
from numpy.typing import NDArray

from torchgd.formulas.duality import relative_gap
from torchgd.matrix.arrays import Vector

TOUCHING = 1e-9  # classes whose hulls are closer than this, in standard deviations, count as inseparable
# Under the hinge, w = 0 can be the optimum. So a gap is held against at least this share of the objective.
LEAST_GAIN = 0.01
FILTER_ROUNDS = 10


class InseparableError(ValueError):
    """A hard margin was asked for, and no hyperplane separates the classes."""

    def __init__(self, proven: bool = True) -> None:
        cause = "The classes are not separable" if proven else "No separating hyperplane was found within max_iter"
        super().__init__(f"{cause}, and a hard margin (C=inf) needs one. Use a finite C, or set outlier_fraction.")


def require_separable(hull_distance: float, exhausted: bool) -> None:
    """For a hard margin whose classes have not been separated yet: raise if they cannot be, or time is up."""
    if hull_distance < TOUCHING or exhausted:
        raise InseparableError(proven=hull_distance < TOUCHING)


def gap_of(primal: float, dual: float) -> float:
    return relative_gap(float(primal), float(dual)) if primal > 0 else 0.0


def find_outliers(
    margins: Callable[[Vector], Vector], weights: Vector, labels: NDArray[np.intp], share: float
) -> NDArray[np.intp]:
    """Fit, drop the rows with the most slack, and refit, until none is on the wrong side or the share is spent.

    Args:
        margins: fits with these weights on the rows, and returns each row's lowest margin yz.
        labels: each row's class; none loses its last row.
    """
    weights = weights.copy()
    dropped: list[int] = []
    budget = int(share * np.count_nonzero(weights))
    while len(dropped) < budget:
        margin, left = margins(weights), np.bincount(labels[weights > 0])
        wrong = np.flatnonzero((weights > 0) & (margin <= 0))
        before = len(dropped)
        worst_first = wrong[np.argsort(margin[wrong], kind="stable")]
        for row in worst_first[: min(ceil(budget / FILTER_ROUNDS), budget - before)]:
            if left[labels[row]] > 1:
                left[labels[row]] -= 1
                weights[row] = 0
                dropped.append(row)
        if len(dropped) == before:
            break
    return np.sort(np.array(dropped, np.intp))

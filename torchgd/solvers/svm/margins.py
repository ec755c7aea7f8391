"""What the linear and the kernel SVM share: the objective's settings, the stopping rule, and outlier filtering."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf

import numpy as np
from numpy.typing import NDArray

from torchgd.formulas.duality import relative_gap
from torchgd.formulas.objective import EXACT
from torchgd.matrix.arrays import Vector

TOUCHING = 1e-9  # classes whose hulls are closer than this, in standard deviations, count as inseparable
FILTER_ROUNDS = 10


class InseparableError(ValueError):
    """A hard margin was asked for, and no hyperplane separates the classes."""

    def __init__(self, proven: bool = True) -> None:
        cause = "The classes are not separable" if proven else "No separating hyperplane was found within max_iter"
        super().__init__(f"{cause}, and a hard margin (C=inf) needs one. Use a finite C, or set outlier_fraction.")


@dataclass(frozen=True)
class Goal:
    """Minimise ½‖w‖² + C Σ loss until the relative duality gap is at most `tol`, within `max_iter` iterations."""

    C: float
    squared: bool
    tol: float
    max_iter: int

    @property
    def softness(self) -> float:
        return 0.5 / self.C if self.squared else 0.0

    @property
    def limit(self) -> float:
        return inf if self.squared else self.C

    def target(self, cheap: bool) -> float:
        """The gap at which to stop. While the work so far is `cheap`, that is the exact optimum's."""
        return float(min(self.tol, EXACT) if cheap else self.tol)

    def require_separable(self, primal: float, hull_distance: float, exhausted: bool) -> None:
        """A hard margin's primal value is finite once the classes have been separated."""
        if inf == self.C and primal == inf and (hull_distance < TOUCHING or exhausted):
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
        for row in wrong[np.argsort(margin[wrong], kind="stable")][
            : min(ceil(budget / FILTER_ROUNDS), budget - before)
        ]:
            if left[labels[row]] > 1:
                left[labels[row]], weights[row] = left[labels[row]] - 1, 0
                dropped.append(row)
        if len(dropped) == before:
            break
    return np.sort(np.array(dropped, np.intp))

"""What the linear and the kernel SVM estimators share: their goal, outliers, and support vectors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf, nan
from numbers import Real

import numpy as np
from numpy.typing import NDArray
from sklearn.utils._param_validation import Interval

from torchgd.estimators.base import Classifier
from torchgd.matrix.arrays import Vector
from torchgd.solvers.svm.margins import Goal, find_outliers

CONSTRAINTS = {
    "C": [Interval(Real, 0, inf, closed="right")],
    "outlier_fraction": [Interval(Real, 0, 1, closed="left")],
}
FILTER_HARDNESS = 1e4  # a hard margin's outliers are found with C this many times 1/(the rows' mean squared length)


class SupportVectorClassifier(Classifier):
    outlier_fraction: float

    def _without_outliers(
        self,
        goal: Goal,
        labels: NDArray[np.intp],
        weights: Vector,
        spread: Callable[[], float],
        margins: Callable[[Goal, Vector], Vector],
    ) -> Vector:
        """Set `outliers_`, and return the weights with theirs at zero.

        Args:
            spread: gives the rows' mean squared length.
            margins: fits, and returns each training row's lowest margin yz.
        """
        if not self.outlier_fraction:
            self.outliers_ = np.empty(0, np.intp)
            return weights
        soft = goal if inf > goal.C else replace(goal, C=FILTER_HARDNESS / (spread() or 1.0))
        self.outliers_ = find_outliers(partial(margins, soft), weights, labels, self.outlier_fraction)
        weights[self.outliers_] = 0
        return weights

    def _set_support(self, supports: Sequence[tuple[NDArray[np.intp], Vector]], labels: NDArray[np.intp]) -> None:
        """From each output's rows and their αy. As in SVC, the support vectors are grouped by class."""
        used = np.zeros(len(labels), bool)
        for rows, _ in supports:
            used[rows] = True
        support = np.flatnonzero(used)
        self.support_ = support[np.argsort(labels[support], kind="stable")]
        self.n_support_ = np.bincount(labels[support], minlength=len(self.classes_))
        self.dual_coef_, places = np.zeros((len(supports), len(support))), np.empty(len(labels), np.intp)
        places[self.support_] = np.arange(len(support))
        for own, (rows, coefficients) in zip(self.dual_coef_, supports, strict=True):
            own[places[rows]] = coefficients

    def _set_gap(self, gap: float, convex: bool = True) -> None:
        """Where the problem is not convex, the same sum shows that no single α wants to move, and no more than that."""
        self.duality_gap_ = gap if convex else nan
        if gap > max(self.tol, 1e-12) and self.history_.stop_reason in ("epochs", "converged"):
            if self.history_.stop_reason == "converged":
                self.history_.stop_reason = "rounding"
            shortfall = f"with a duality gap of {gap:.2g}, above" if convex else "short of"
            self._warn_short(f"{shortfall} tol={self.tol}")

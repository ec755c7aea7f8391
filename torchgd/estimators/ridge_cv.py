"""scikit-learn's `RidgeCV`."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.utils._param_validation import StrOptions

from torchgd.estimators.arguments import their_constraints
from torchgd.estimators.base import Validation
from torchgd.estimators.cross_validation import CrossValidated, best_of
from torchgd.estimators.folds import Folds
from torchgd.estimators.grids import checked_values
from torchgd.estimators.least_squares import Regressor
from torchgd.estimators.ridge import PenalisedName
from torchgd.estimators.scorers import Scoring
from torchgd.matrix.arrays import Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.least_squares.ridge_path import leave_one_out
from torchgd.solvers.paths import cross_validate


class _Echo(RegressorMixin, BaseEstimator):
    """Predicts what it is given, so that a scorer can judge predictions that no one model made."""

    def predict(self, predictions: Vector) -> Vector:
        return predictions


@dataclass(repr=False, eq=False)
class RidgeCV(CrossValidated, PenalisedName, Regressor):
    """`Ridge` at the alpha with the best cross-validated score; of equals, the first.

    Args:
        cv: None leaves out each row in turn, all at the cost of a few fits. Otherwise a number of folds, a splitter,
            or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name. None is minus the squared error, or with folds, R².
        store_cv_results: without folds: keep each row's squared error, or with a scorer its prediction, as
            `cv_results_`. That is (rows, alphas), or (rows, targets, alphas).
        alpha_per_target: without folds: choose an alpha for each target.

    Attributes:
        alpha_, best_score_: the value chosen, and its score.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> RidgeCV([0.001, 0.01, 0.1, 1]).fit(*load_diabetes(return_X_y=True)).alpha_
        0.01
    """

    alphas: float | ArrayLike = (0.1, 1.0, 10.0)
    _: KW_ONLY
    cv: object = None
    scoring: Scoring | None = None
    gcv_mode: str | None = None
    store_cv_results: bool | None = False
    alpha_per_target: bool = False
    tol: float = 1e-8  # for large sparse data, which is solved by iterating

    positive: ClassVar[bool] = False  # type: ignore[misc]
    _parameter_constraints = their_constraints(
        alphas=[Real, "array-like"],
        gcv_mode=[StrOptions({"auto", "svd", "eigen"}), None],
        store_cv_results=["boolean", None],
        alpha_per_target=["boolean"],
    )

    def _choose_and_fit(
        self, rows: MemoryRows, weights: Vector | None, groups: ArrayLike | None, validation: Validation
    ) -> None:
        alphas = checked_values(self.alphas, "alphas", zero=self.cv is not None)
        if self.cv is None:
            scores = self._scores_without_each_row(rows, alphas)
        else:
            for name in ("store_cv_results", "alpha_per_target"):
                if getattr(self, name):
                    raise ValueError(f"{name}=True needs cv=None, which leaves out each row in turn.")
            folds, order = Folds(self, rows, weights, groups, self.scoring), np.argsort(-alphas)
            path = [self._objective(alpha) for alpha in alphas[order].tolist()]
            found = cross_validate(path, rows, folds.training, self._settings(), folds.score, thorough=True)
            scores = found.scores.mean(0)[None, np.argsort(order)]
        chosen = alphas[[best_of(own) for own in scores]]
        if len(scores) == 1:
            self.alpha_: float | Vector = chosen.item()
            self.best_score_: float | Vector = scores.max().item()
            self._solve(self._objective(chosen.item()), rows, validation)
            return
        self.alpha_, self.best_score_ = chosen, scores.max(1)
        coefficients, intercepts = np.empty((rows.outputs, rows.features)), np.empty(rows.outputs)
        for alpha in set(chosen.tolist()):
            solution, own = self._solve(self._objective(alpha), rows, validation), chosen == alpha
            coefficients[own] = solution.weights[own]
            intercepts[own] = solution.bias[own]
        self._set_weights(coefficients, intercepts)

    def _scores_without_each_row(self, rows: MemoryRows, alphas: Vector) -> Vector:
        """(targets, alphas), or (1, alphas) for all the targets together."""
        residuals = leave_one_out(rows, self.fit_intercept, alphas)
        per_target = self.alpha_per_target and rows.outputs > 1
        if self.scoring is None:
            results = np.square(residuals) * (1 if rows.weights is None else rows.weights[:, None, None])
            scores = -results.mean(0) if per_target else -results.mean((0, 1))[None]
        else:
            results = rows.y[:, :, None] - residuals
            scorer = get_scorer(self.scoring)
            options = {} if rows.weights is None else {"sample_weight": rows.weights}
            targets: list[int | slice] = [slice(None)]
            if per_target or rows.outputs == 1:
                targets = list(range(rows.outputs))
            scores = np.empty((len(targets), len(alphas)))
            for own, target in zip(scores, targets, strict=True):
                own[:] = [scorer(_Echo(), results[:, target, k], rows.y[:, target], **options) for k in range(len(own))]
        if self.store_cv_results:
            self.cv_results_ = results[:, 0] if self._flat_ else results
        return scores

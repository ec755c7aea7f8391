"""The linear estimators with their penalty chosen by cross-validation."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer, r2_score
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if

from torchgd.estimators import inputs
from torchgd.estimators.base import Validation, constraints
from torchgd.estimators.least_squares import REGRESSION_LOSSES, RegressorBase
from torchgd.estimators.linear import LinearClassifier, LinearEstimator
from torchgd.estimators.logistic import LogisticBase, logistic_constraints
from torchgd.estimators.svm import SVM_LOSSES, LinearSVMBase
from torchgd.formulas.losses import Loss
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Indices, Targets, Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.linear import SVM_METHODS, settled
from torchgd.solvers.paths import cross_validate

Scoring: TypeAlias = str | Callable[..., float] | None


def _grid(values: Any, name: str) -> Vector:
    """Rising. A number of values are spread evenly on a log scale from 1e-4 to 1e4."""
    grid = np.logspace(-4, 4, values) if isinstance(values, Integral) else np.unique(np.asarray(values, float))
    if not (len(grid) and grid[0] > 0 and np.isfinite(grid).all()):
        raise ValueError(f"{name} must hold finite values above zero, but is {values}.")
    return grid


@dataclass(repr=False, eq=False, kw_only=True)
class _CrossValidated(LinearEstimator):
    """Scores each penalty on the folds, and then fits all the rows with the best; of equals, the strongest."""

    cv: Any = 5
    scoring: Scoring = None

    __metadata_request__fit: ClassVar[dict[str, str]] = {"groups": UNUSED}  # they are the splitter's to ask for

    def _path(self, rows: MemoryRows) -> list[Objective]:
        """Keep the values to try. Returns their objectives, the strongest penalty first."""
        raise NotImplementedError

    def _keep_choice(self, best: int) -> None:
        raise NotImplementedError

    def _fold_weights(self, rows: MemoryRows, train: Indices, own: Vector | None) -> Vector:
        weights: Any = np.bincount(np.arange(len(rows.y))[train], minlength=len(rows.y)) * (1.0 if own is None else own)
        if is_classifier(self):
            weights = self._with_class_weights(rows.y, weights)
            if np.count_nonzero(np.bincount(rows.y, weights)) < 2:
                raise ValueError("A fold has only 1 class to train on: the others have too few rows to cross-validate.")
        elif not weights.any():
            raise ValueError("A fold has no row of a weight above zero to train on.")
        return weights

    def _score_fold(self, scoring: Scoring, found: Weights, X: Features, y: Targets, weights: Vector | None) -> float:
        model, options = copy(self), {} if weights is None else {"sample_weight": weights}
        model.__dict__.pop("feature_names_in_", None)
        model._set_weights(*found)
        if scoring is not None:
            return float(get_scorer(scoring)(model, X, self.classes_[y] if y.ndim == 1 else y, **options))
        if is_classifier(self):
            return float(np.average(model._class_indices(X) == y, weights=weights))
        return float(r2_score(y, model._scores(X), sample_weight=weights))

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        validation: Validation = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the penalty, then fit all the rows. `groups` goes to the splitter."""
        rows = self._rows(self._begin_fit(X), y, sample_weight)
        own = inputs.checked_weights(sample_weight, rows.X)
        splits = check_cv(self.cv, rows.y, classifier=is_classifier(self)).split(rows.X, rows.y, groups)
        # A fold with nothing to score says nothing about the penalty.
        splits = [(train, test) for train, test in splits if own is None or own[test].any()]
        if not splits:
            raise ValueError("cv gave no fold with test rows of a weight above zero.")
        folds = [rows.reweighted(self._fold_weights(rows, train, own)) for train, _ in splits]
        tests = [(rows.X[test], rows.y[test], None if own is None else own[test]) for _, test in splits]
        objectives, scoring = self._path(rows), self.scoring
        if scoring is None and not is_classifier(self) and min(len(test[1]) for test in tests) < 2:
            scoring = "neg_mean_squared_error"  # one row has no R²
        self.scores_, self.duality_gaps_, start = cross_validate(
            objectives, folds, self._settings(), lambda fold, found: self._score_fold(scoring, found, *tests[fold])
        )
        if np.isnan(self.scores_).any():
            raise ValueError("A fold's score is NaN. Does every fold hold the rows or classes that the scorer needs?")
        best = int(self.scores_.mean(0).argmax())
        self._keep_choice(best)
        self._solve(self._objective(objectives[best].penalty.strength), rows, validation, start)
        return self

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """By `scoring`; without one, the accuracy or R²."""
        scorer = get_scorer(self.scoring or ("accuracy" if is_classifier(self) else "r2"))
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return scorer(self, X, inputs.from_torch(y), **options)

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))


@dataclass(repr=False, eq=False)
class _ClassifierCV(_CrossValidated):
    Cs: int | ArrayLike = 10

    partial_fit = available_if(lambda self: False)(LinearClassifier.partial_fit)  # choosing C takes all the rows

    def _path(self, rows: MemoryRows) -> list[Objective]:
        self.Cs_ = _grid(self.Cs, "Cs")
        return [self._objective(1 / C) for C in self.Cs_.tolist()]

    def _keep_choice(self, best: int) -> None:
        self.C_ = float(self.Cs_[best])


@dataclass(repr=False, eq=False)
class LinearSVMClassifierCV(_ClassifierCV, LinearSVMBase):
    """`LinearSVMClassifier` at the C with the best cross-validated score; of equals, the smallest.

    Args:
        Cs: the values to try, or a number of them to spread evenly on a log scale from 1e-4 to 1e4.
        cv: a number of stratified folds, a splitter, or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name; None is accuracy.
        solver: "auto", "dual" or "newton".
        loss and the rest: as for `LinearSVMClassifier`. The callbacks see the last fit, on all the rows.

    Attributes:
        Cs_, C_: the values tried, rising, and the one chosen.
        scores_, duality_gaps_: of each fold at each value, as (folds, values).

    Example:
        >>> from sklearn.datasets import load_wine
        >>> LinearSVMClassifierCV(Cs=[1e-5, 1.0]).fit(*load_wine(return_X_y=True)).C_
        1.0
    """

    _parameter_constraints = constraints(SVM_METHODS, SVM_LOSSES)


@dataclass(repr=False, eq=False)
class LogisticRegressionCV(_ClassifierCV, LogisticBase):
    """`LogisticRegression` at the C with the best cross-validated score; of equals, the smallest.

    Its arguments and attributes are those of `LinearSVMClassifierCV`, and otherwise of `LogisticRegression`.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> LogisticRegressionCV(Cs=[1e-5, 1.0], scoring="neg_log_loss").fit(*load_wine(return_X_y=True)).C_
        1.0
    """

    _parameter_constraints = logistic_constraints()


@dataclass(repr=False, eq=False)
class LinearRegressorCV(_CrossValidated, RegressorBase):
    """`LinearRegressor` at the alpha with the best cross-validated score; of equals, the largest.

    Args:
        alphas: the values to try, or a number of them to spread evenly on a log scale. That is from 1e4 to 1e-4, or
            with an L1 penalty, from the least alpha that gives no weights to a thousandth of it. They reach
            lower where that would still hold back the weight of a column of the median size.
        cv: a number of folds, a splitter, or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name; None is R², or if a fold has one row, minus the squared error.
        l1_ratio and the rest: as for `LinearRegressor`. The callbacks see the last fit, on all the rows.

    Attributes:
        alphas_, alpha_: the values tried, falling, and the one chosen.
        scores_, duality_gaps_: of each fold at each value, as (folds, values).

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> LinearRegressorCV(alphas=[0.01, 100]).fit(*load_diabetes(return_X_y=True)).alpha_
        0.01
    """

    alphas: int | ArrayLike = 10

    _parameter_constraints = constraints(losses=REGRESSION_LOSSES)

    def _path(self, rows: MemoryRows) -> list[Objective]:
        loss = settled(self._objective(0.0), rows, self._settings())[0].loss  # one δ serves all the folds
        self.alphas_ = _grid(self.alphas, "alphas")[::-1]
        if isinstance(self.alphas, Integral) and len(self.alphas_) > 1:
            self.alphas_ = np.geomspace(*self._ends(rows, loss), self.alphas)
        return [self._objective(alpha)._replace(loss=loss) for alpha in self.alphas_.tolist()]

    def _ends(self, rows: MemoryRows, loss: Loss) -> tuple[float, float]:
        """The strongest and the weakest alpha to try."""
        outline, weights = rows.outline, np.ones(len(rows.y)) if rows.weights is None else rows.weights
        squares = weights.sum() * (outline.variance + (0 if self.fit_intercept else outline.mean**2))
        varied = squares > 0
        usual = float(np.median(squares[varied])) if varied.any() else 1.0
        strongest, weakest = 1e4, 1e-4
        if self.l1_ratio:
            constant = np.average(rows.y, 0, weights) * self.fit_intercept
            slopes = loss.slope(constant + 0 * rows.y, rows.y)
            slopes = weights[:, None] * (slopes - np.average(slopes, 0, weights) * self.fit_intercept)
            urges = np.abs(rows.whole().column_sums(slopes)).max(1) / self.l1_ratio
            strongest = float(urges.max()) or 1.0
            if_usual = float((urges[varied] * np.sqrt(usual / squares[varied])).max(initial=0))
            weakest = 1e-3 * min(strongest, if_usual or strongest)
        return strongest, min(weakest, 1e-2 * usual / (1 - self.l1_ratio)) if self.l1_ratio < 1 else weakest

    def _keep_choice(self, best: int) -> None:
        self.alpha_ = float(self.alphas_[best])

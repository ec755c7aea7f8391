"""The folds of a cross-validation: the weights that each trains with, and the scores on the rows that it holds out."""

from collections.abc import Callable
from copy import copy
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv

from torchgd.estimators.linear import LinearEstimator
from torchgd.estimators.scorers import AVERAGE_PRECISION, Scoring, default_measure, scorer_for
from torchgd.matrix.arrays import Features, Indices, Targets, Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.models import Models

SQUARED_ERROR = "neg_mean_squared_error"


class HeldOut(NamedTuple):
    X: Features
    y: Targets
    weights: Vector | None


def _regression_scores(models: Models, rows: HeldOut, scoring: str) -> Vector:
    """As scikit-learn's R² or minus its mean squared error, for all the models at once."""
    shares = np.full(len(rows.y), 1 / len(rows.y)) if rows.weights is None else rows.weights / rows.weights.sum()
    residuals = models.scores(rows.X)
    residuals -= rows.y[:, None]
    errors = np.tensordot(shares, np.square(residuals, out=residuals), 1)
    if scoring == SQUARED_ERROR:
        return -errors.mean(1)
    variances = shares @ np.square(rows.y - np.average(rows.y, 0, rows.weights))
    return (1 - np.divide(errors, variances, out=(errors > 0).astype(float), where=variances > 0)).mean(1)


class Folds:
    """Those of the splitter's folds that say something about the penalty.

    Args:
        weights: the user's own for each row, without the classes'.
        scoring: None is the default for the estimator.

    Attributes:
        training: each fold's weight on each row, which is 0 on those that it does not train on.
    """

    def __init__(
        self,
        estimator: LinearEstimator,
        rows: MemoryRows,
        weights: Vector | None,
        groups: ArrayLike | None,
        scoring: Scoring | None,
    ) -> None:
        self._estimator = estimator
        self._rows = rows
        self._classes = estimator.classes_ if is_classifier(estimator) else None
        self._own = np.ones(len(rows.y)) if weights is None else weights
        splits = check_cv(estimator.cv, rows.y, classifier=is_classifier(estimator)).split(rows.X, rows.y, groups)
        everyone = np.arange(len(rows.y))
        splits = [(everyone[train], everyone[test]) for train, test in splits if self._own[test].any()]
        if not splits:
            raise ValueError("cv gave no fold with test rows of a weight above zero.")

        if self._classes is None:
            if not all(self._own[train].any() for train, _ in splits):
                raise ValueError("A fold has no row of a weight above zero to train on.")
            has_r2 = min(len(test) for _, test in splits) > 1
            scoring = scoring or ("r2" if has_r2 else SQUARED_ERROR)
        else:
            splits = self._with_two_classes(splits)
            if scoring is None:
                sizes = np.bincount(rows.y, weights, len(self._classes))
                name, scoring = default_measure(self._classes, sizes, hasattr(estimator, "predict_proba"))
                if name == AVERAGE_PRECISION:
                    splits = [split for split in splits if self._class_count(split[1]) > 1] or splits
                if name != "accuracy":  # the model was fitted to these, and its probabilities hold for them
                    weights = rows.weights
        self._scoring = scoring
        self._scorer: Callable[..., float] = scorer_for(scoring, self._classes)
        self._scorer_lock = Lock()  # a user's scorer need not be safe for threads
        self.training = [self._training_weights(train) for train, _ in splits]
        self._held_out = [
            HeldOut(rows.X[own], rows.y[own], None if weights is None else weights[own]) for _, own in splits
        ]

    def _class_count(self, taken: Indices) -> int:
        weights = self._rows.weights
        return int(np.count_nonzero(np.bincount(self._rows.y[taken], None if weights is None else weights[taken])))

    def _with_two_classes(self, splits: list[tuple[Indices, Indices]]) -> list[tuple[Indices, Indices]]:
        """A fold that trains on one class gives the same model at every penalty."""
        usable = [(train, test) for train, test in splits if self._class_count(train) > 1]
        if not usable or (len(usable) < len(splits) and self._class_count(np.hstack([test for _, test in usable])) < 2):
            raise ValueError("A fold has only 1 class to train on: the others have too few rows to cross-validate.")
        return usable

    def _training_weights(self, train: Indices) -> Vector:
        weights = np.bincount(train, minlength=len(self._own)) * self._own
        return weights if self._classes is None else self._estimator._with_class_weights(self._rows.y, weights)

    def score(self, fold: int, models: Models) -> Vector:
        """Of each model, on the rows that the fold holds out."""
        rows = self._held_out[fold]
        if self._classes is None and self._scoring in ("r2", SQUARED_ERROR):
            return _regression_scores(models, rows, self._scoring)
        model = copy(self._estimator)
        if hasattr(model, "feature_names_in_"):  # the rows are an array by now
            del model.feature_names_in_
        scores = np.empty(len(models.gaps))
        for number in range(len(scores)):
            model._set_weights(*models.weights_of(number))
            scores[number] = self._score_of(model, rows)
        return scores

    def _score_of(self, model: LinearEstimator, rows: HeldOut) -> float:
        if self._classes is None:  # y has the shape of the predictions, or a scorer might broadcast one over the other
            y = rows.y[:, 0] if model.coef_.ndim == 1 else rows.y
        elif self._scoring == "accuracy":
            return float(np.average(model._class_indices(rows.X) == rows.y, weights=rows.weights))
        else:
            y = self._classes[rows.y]
        options = {} if rows.weights is None else {"sample_weight": rows.weights}
        with self._scorer_lock:
            return float(self._scorer(model, rows.X, y, **options))

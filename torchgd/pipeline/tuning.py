"""Choosing a model's penalty from its training rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchgd.data.readers.table import Rows
from torchgd.pipeline.fitting import new_estimator, row_weights, solver_rows
from torchgd.pipeline.notes import Notes
from torchgd.pipeline.options import WITH_C, Kind, Learner, RegressionLoss
from torchgd.pipeline.scoring import has_rare_class, positive_class
from torchgd.pipeline.sources import EncodedRows
from torchgd.solvers.ridge import choose_ridge

Folds = list[tuple[Rows, Rows]]
KERNEL_CS = (0.1, 1.0, 10.0, 100.0)
FEW_FEATURES, ROWS_PER_FEATURE = 50, 20
CLIPPED = 0.05  # the share of the targets at each end that may be outliers, for Huber's loss


def with_penalty(learner: Learner, rows: EncodedRows, folds: Callable[[], Folds], seed: int, notes: Notes) -> Learner:
    """The learner with its C or alpha settled."""
    if learner.cv or (learner.model == Kind.REGRESSION and learner.l1_ratio and learner.alpha is None):
        name = "C" if learner.model in WITH_C else "alpha"
        value, measure = _cross_validate(learner, rows, folds(), seed)
        notes.say(f"Cross-validation chose {name} = {value:.4g}, by {measure}")
        return replace(learner, cv=False, **{name: value})  # type: ignore[arg-type]
    if learner.model in WITH_C:
        return replace(learner, C=learner.C or 1.0)
    if learner.alpha is not None or learner.model == Kind.NAIVE_BAYES:
        return learner
    X, y = rows.read(0)
    if learner.model == Kind.ADALINE:  # which is exact on a narrow table, and fits the noise of a wide one or of text
        return replace(learner, alpha=float(X.shape[1] > max(FEW_FEATURES, len(rows) / ROWS_PER_FEATURE)))
    if learner.loss == RegressionLoss.HUBER:  # outliers would pass for noise, and call for far too large a penalty
        bounds = rows.ranks.first(np.quantile(y, [CLIPPED, 1 - CLIPPED]))
        return replace(learner, alpha=choose_ridge(solver_rows(learner, rows, lambda y: y.clip(*bounds))))
    return replace(learner, alpha=choose_ridge(solver_rows(learner, rows)))


def _measure(learner: Learner, rows: EncodedRows) -> tuple[str, object]:
    """What to choose by: its name, and the estimator's `scoring`."""
    if learner.model == Kind.REGRESSION:
        robust = learner.loss == RegressionLoss.HUBER
        return ("mean absolute error", "neg_mean_absolute_error") if robust else ("mean squared error", None)
    if learner.model == Kind.LOGISTIC:
        return "log loss", "neg_log_loss"
    if not has_rare_class(rows.sizes):
        return "accuracy", None
    if len(rows.sizes) > 2:
        return "balanced accuracy", "balanced_accuracy"
    from sklearn.metrics import average_precision_score, make_scorer

    options = {"response_method": "decision_function", "pos_label": positive_class(rows.sizes)}
    return "average precision", make_scorer(average_precision_score, **options)


def _cross_validate(learner: Learner, rows: EncodedRows, folds: Folds, seed: int) -> tuple[float, str]:
    (X, y), (measure, scoring) = rows.read(0), _measure(learner, rows)
    if rows.model.target.classes:  # a fold with one class on a side says nothing
        folds = [fold for fold in folds if all(len(side) and np.ptp(y[side]) for side in fold)]
    if not (folds := [fold for fold in folds if all(map(len, fold))]):
        raise ValueError("there are too few rows of each class, or too few groups or times, for cross-validation")
    plain, weights = replace(learner, solver=None), row_weights(learner, rows, y)  # every solver has the same optimum
    if learner.model == Kind.KERNEL_SVM:
        from sklearn.model_selection import GridSearchCV

        options = {"cv": folds, "scoring": scoring, "refit": False, "error_score": "raise"}
        search = GridSearchCV(new_estimator(plain, seed), {"C": KERNEL_CS}, **options)
        return float(
            search.fit(X, y, **({} if weights is None else {"sample_weight": weights})).best_params_["C"]
        ), measure
    chooser = new_estimator(plain, seed, "CV", cv=folds, scoring=scoring).fit(X, y, sample_weight=weights)
    return float(chooser.C_ if learner.model in WITH_C else chooser.alpha_), measure

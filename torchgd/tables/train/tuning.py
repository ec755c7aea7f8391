"""Choosing a model's penalty from its training rows."""

from dataclasses import replace

import numpy as np

from torchgd.solvers.ridge import choose_ridge
from torchgd.tables.notes import Notes
from torchgd.tables.train.fitting import new_estimator, row_weights, solver_rows
from torchgd.tables.train.options import WITH_C, Kind, Learner
from torchgd.tables.train.sources import EncodedRows
from torchgd.tables.train.splits import Folds

KERNEL_CS = (0.1, 1.0, 10.0, 100.0)
FEW_FEATURES, ROWS_PER_FEATURE = 50, 20
TRIMMED = 0.05  # the share of the targets at each end that may be outliers, for Huber's loss


def cross_validated(
    learner: Learner, rows: EncodedRows, folds: Folds, calibrated: bool, seed: int, notes: Notes
) -> Learner:
    """The learner with its C or alpha chosen by cross-validation."""
    name = "C" if learner.model in WITH_C else "alpha"
    measure, scoring = _measure(learner, rows, calibrated)
    value = _cross_validate(learner, rows, folds, scoring, seed)
    notes.say(f"Cross-validation chose {name} = {value:.4g}, by {measure}")
    return replace(learner, cv=False, **{name: value})  # type: ignore[arg-type]


def with_penalty(learner: Learner, rows: EncodedRows) -> Learner:
    """The learner with the default C or alpha for these rows, unless it has its own."""
    if learner.model in WITH_C:
        return replace(learner, C=learner.C or 1.0)
    if learner.alpha is not None or learner.model == Kind.NAIVE_BAYES:
        return learner
    X, y = rows.read(0)
    if learner.model == Kind.ADALINE:  # which is exact on a narrow table, and fits the noise of a wide one or of text
        is_wide = X.shape[1] > max(FEW_FEATURES, len(rows) / ROWS_PER_FEATURE)
        return replace(learner, alpha=1.0 if is_wide else 0.0)
    if learner.loss == "huber":  # outliers would pass for noise, and call for far too large a penalty
        bounds = rows.ranks.first(np.quantile(y, [TRIMMED, 1 - TRIMMED], method="nearest"))
        return replace(learner, alpha=choose_ridge(solver_rows(learner, rows, within=bounds)))
    return replace(learner, alpha=choose_ridge(solver_rows(learner, rows)))


def _measure(learner: Learner, rows: EncodedRows, calibrated: bool) -> tuple[str, object]:
    """What to choose by: its name, and the estimator's `scoring`.

    The most accurate C can give poor probabilities, which matters only if no calibration is to follow.
    """
    from torchgd.estimators.scorers import LOG_LOSS, default_measure

    if learner.model == Kind.REGRESSION:
        kind = "absolute" if learner.loss == "huber" else "squared"
        return f"mean {kind} error", f"neg_mean_{kind}_error"
    if learner.model == Kind.LOGISTIC and not calibrated:
        return LOG_LOSS
    return default_measure(np.arange(len(rows.sizes)), rows.sizes, learner.model == Kind.LOGISTIC)


def _cross_validate(learner: Learner, rows: EncodedRows, folds: Folds, scoring: object, seed: int) -> float:
    X, y = rows.read(0)
    if rows.model.target.classes:  # a fold with one class on a side says nothing
        folds = [fold for fold in folds if all(len(side) and np.ptp(y[side]) for side in fold)]
    if not (folds := [fold for fold in folds if all(map(len, fold))]):
        raise ValueError("there are too few rows of each class, or too few groups or times, for cross-validation")
    plain = replace(learner, solver=None)  # every solver has the same optimum
    weights = row_weights(learner, rows, y)
    if learner.model == Kind.KERNEL_SVM:
        from sklearn.model_selection import GridSearchCV

        options = {"cv": folds, "scoring": scoring, "refit": False, "error_score": "raise"}
        search = GridSearchCV(new_estimator(plain, seed), {"C": KERNEL_CS}, **options)
        search.fit(X, y, **({} if weights is None else {"sample_weight": weights}))
        return float(search.best_params_["C"])
    chooser = new_estimator(plain, seed, "CV", cv=folds, scoring=scoring).fit(X, y, sample_weight=weights)
    return float(chooser.C_ if learner.model in WITH_C else chooser.alpha_)

"""The folds, scores and grids of the estimators that choose their own penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.datasets import load_diabetes
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit

from torchgd.estimators import (
    LinearRegressor,
    LinearRegressorCV,
    LinearSVMClassifierCV,
    LogisticRegression,
    LogisticRegressionCV,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_scorer_gets_targets_in_the_shape_of_the_predictions(shape):
    X, y = load_diabetes(return_X_y=True)
    own, named = (
        LinearRegressorCV(scoring=scoring).fit(X, y.reshape(shape))
        for scoring in (make_scorer(lambda true, found: -abs(true - found).mean()), "neg_mean_absolute_error")
    )
    assert_allclose(own.scores_, named.scores_)


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_the_log_loss_of_folds_that_lack_a_class(rng):
    y = np.repeat(["a", "b", "c"], [60, 60, 2])
    X = rng.normal(size=(122, 3)) + 3 * (y[:, None] == ["a", "b", "c"])
    model = LogisticRegressionCV(scoring="neg_log_loss").fit(X, y)
    assert model.scores_.shape == (5, 10) and -0.2 < model.score(X[:100], y[:100]) < 0


def test_a_time_series_that_starts_with_one_class(rng):
    X = rng.normal(size=(180, 3))
    X[:35, 0] = -3
    X[150:, 0] = 3
    model = LogisticRegressionCV(cv=TimeSeriesSplit(5), scoring="neg_log_loss").fit(X, X[:, 0] > 0)
    assert model.scores_.shape == (4, 10) and (model.predict(X) == (X[:, 0] > 0)).mean() > 0.97


@pytest.mark.parametrize(
    ("kind", "scoring"), [(LogisticRegressionCV, "neg_log_loss"), (LinearSVMClassifierCV, "average_precision")]
)
def test_the_default_score_sees_a_rare_class(rng, kind, scoring):
    X = rng.normal(size=(2000, 5))
    risk = X[:, 0] + 1.5 * rng.logistic(size=2000)
    y = risk > np.quantile(risk, 0.97)
    Cs = [1e-4, 1e-2, 1]
    model = kind(Cs).fit(X, y)
    assert_allclose(model.scores_, kind(Cs, scoring=scoring).fit(X, y).scores_)
    assert model.score(X, y) == approx(0.97, abs=0.01)  # which is still the accuracy
    assert kind is LinearSVMClassifierCV or model.C_ > 1e-4


def test_the_l1_grid_starts_where_the_first_feature_enters(rng):
    X, y = rng.normal(size=(72, 7000)), np.arange(72) % 3 == 0
    X[:, :20] += y[:, None] * np.linspace(0.5, 2, 20)
    Cs = LogisticRegressionCV(l1_ratio=1, cv=2).fit(X, y).Cs_
    kept = [np.count_nonzero(LogisticRegression(C, l1_ratio=1).fit(X, y).coef_) for C in (0.999 * Cs[0], *Cs[1:3])]
    assert 0 == kept[0] < kept[1] < kept[2] < 25


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("shape", [(90, 5), (30, 300)])
def test_folds_that_share_their_work_score_as_separate_fits(rng, l1_ratio, shape):
    X = rng.normal(size=shape) + 5
    Y = X[:, :2] + rng.normal(size=(len(X), 2))
    if shape[1] == 5:
        X[3, 4] = 1e9  # the other rows' sums of products are lost in the rounding of this one's
    model = LinearRegressorCV([0.3, 3, 30], l1_ratio=l1_ratio, cv=3).fit(X, Y)
    search = GridSearchCV(LinearRegressor(l1_ratio=l1_ratio), {"alpha": model.alphas_}, cv=3).fit(X, Y)
    expected = [search.cv_results_[f"split{fold}_test_score"] for fold in range(3)]
    assert_allclose(model.scores_, expected, rtol=1e-6, atol=1e-9)

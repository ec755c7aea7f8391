"""Unscaled and heavy-tailed columns, rare classes and tiny tables: a fit reaches the optimum, and knows that it has."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.optimize import linprog
from scipy.special import expit
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import LeaveOneOut

from torchgd.estimators import LinearRegressor, LinearRegressorCV, LinearSVMClassifier, LogisticRegression

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def regression(rows=120, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 5))
    return X, 3 * X[:, 0] + 3 * X[:, 1] + random.normal(size=rows)


def heavy_tailed(rows, features, classes, seed):
    """Correlated log-normal columns, in units from 1e-4 to 1e5."""
    random = np.random.default_rng(seed)
    X = 0.05 * random.normal(size=(rows, features)) + random.normal(size=(rows, 2)) @ random.normal(size=(2, features))
    X = np.exp(2.5 * X)
    scores = 3 * (X / X.std(0)) @ random.normal(size=(features, classes))
    y = (scores - scores.mean(0) + random.gumbel(size=scores.shape)).argmax(1)
    return X * 10 ** random.uniform(-4, 5, features), y


def test_an_l1_fit_of_a_class_with_one_row_does_not_stop_on_an_early_bound():
    X, y = np.random.default_rng(0).normal(size=(2500, 40)), np.arange(2500) == 0
    model = LinearSVMClassifier(C=1000, l1_ratio=1).fit(X, y)
    # Any weights without loss give an objective that the optimum cannot exceed.
    margins = model.decision_function(X) * (2 * y - 1)
    signed = np.c_[X, -X, np.ones(2500), -np.ones(2500)] * (2 * y - 1)[:, None]
    lossless = linprog(np.r_[np.ones(80), 0, 0], -signed, -np.ones(2500)).fun
    assert np.abs(model.coef_).sum() + 1000 * np.square((1 - margins).clip(0)).sum() <= 1.01 * lossless


@pytest.mark.parametrize("seed", range(3))
def test_newton_gets_past_rows_with_huge_values(seed):
    X, y = heavy_tailed(300, 80, 2, seed)
    model = LogisticRegression().fit(X, y)
    scores = model.decision_function(X)
    gradient = np.r_[model.coef_[0] + X.T @ (expit(scores) - y), (expit(scores) - y).sum()]
    A = np.c_[X, np.ones(len(X))]
    hessian = (A.T * expit(scores) * expit(-scores)) @ A + np.diag(np.r_[np.ones(80), 0])
    assert gradient @ np.linalg.solve(hessian, gradient) < 1e-3 * model.history_.loss[-1]


@pytest.mark.parametrize("seed", range(3))
def test_an_l1_fit_never_climbs(seed):
    with warnings.catch_warnings(action="ignore"):  # values up to 1e18 keep the gap from being proved
        model = LogisticRegression(C=1000, l1_ratio=0.5, max_iter=80).fit(*heavy_tailed(1000, 40, 4, seed))
    assert model.history_.loss[-1] <= min(model.history_.loss) * (1 + 1e-6)


def test_an_l1_softmax_on_correlated_columns_does_not_zigzag():
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 200)) + 3 * random.normal(size=(300, 10)) @ random.normal(size=(10, 200))
    y = (X[:, :50] @ random.normal(size=(50, 3))).argmax(1)
    assert LogisticRegression(l1_ratio=1).fit(X / X.std(0), y).n_iter_ < 100


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_a_lasso_on_large_numbers_knows_that_it_is_done(loss):
    X, y = regression(2000)
    X, y = X * [1e6, 1e3, 1, 1e5, 1], 1e6 * y
    model = LinearRegressor(1.0, l1_ratio=1, loss=loss).fit(X, y)
    assert_allclose(model.predict(X), LinearRegressor(loss=loss).fit(X, y).predict(X), atol=1e3)


@pytest.mark.parametrize("seed", [2, 5, 19])
def test_huber_on_targets_far_from_zero_knows_that_it_is_done(seed):
    X, y = regression(seed=seed)
    far, near = (LinearRegressor(loss="huber", delta=1.0).fit(X, y + shift) for shift in (1e9, 0))
    assert_allclose(far.coef_, near.coef_, atol=1e-4)


def test_a_slow_fit_goes_on_with_the_hessian():
    random = np.random.default_rng(0)
    X, y = np.exp(2.5 * random.normal(size=(300, 700))) * 10 ** random.uniform(-4, 5, 700), random.normal(size=300)
    model = LinearRegressor(1.0, loss="huber", delta=1e5).fit(X, 1e5 * y)
    assert model.n_iter_ > 100  # as L-BFGS is tried first
    assert_allclose(model.predict(X), 1e5 * y, atol=1)


def test_tiny_weights_do_not_pass_for_a_perfect_fit():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(300, 700)), random.normal(size=300)
    model = LinearRegressor(loss="huber", delta=10.0).fit(X, y, sample_weight=np.full(300, 1e-12))
    assert_allclose(model.predict(X), y, atol=1e-5)


def test_partial_fit_reports_the_delta_that_it_was_given():
    X, y = regression()
    assert LinearRegressor(loss="huber").fit(X, y).set_params(delta=5.0).partial_fit(X, y).delta_ == 5


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(("x_units", "y_unit"), [(1, 1e6), (1e-5, 1), ([1e4, 1, 1, 1, 1], 1)])
def test_the_alphas_tried_suit_the_units(l1_ratio, x_units, y_unit):
    X, y = regression()
    X, y = X * x_units, y * y_unit
    best = LinearRegression().fit(X, y).score(X, y)
    assert LinearRegressorCV(l1_ratio=l1_ratio).fit(X, y).score(X, y) == approx(best, abs=0.01)


def test_folds_of_one_row_choose_as_ridge_cv_does():
    (X, y), alphas = regression(9), [0.01, 0.1, 1, 10, 100]
    assert LinearRegressorCV(alphas, cv=LeaveOneOut()).fit(X, y).alpha_ == RidgeCV(alphas).fit(X, y).alpha_

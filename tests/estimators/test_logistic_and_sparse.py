"""Logistic regression, the L1 penalties, Huber's loss, and choosing their penalties."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_iris, load_svmlight_file, load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate, train_test_split
from sklearn.svm import LinearSVC

from torchgd.estimators import (
    LinearRegressor,
    LinearRegressorCV,
    LinearSVMClassifier,
    LinearSVMClassifierCV,
    LogisticRegression,
    LogisticRegressionCV,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
FORMS = [np.asarray, scipy.sparse.csr_array]


def logistic_objective(model, X, y, l1_ratio=0.0):
    penalty = l1_ratio * np.abs(model.coef_).sum() + (1 - l1_ratio) / 2 * np.square(model.coef_).sum()
    return penalty + model.C * log_loss(y, model.predict_proba(X).astype(float), normalize=False)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False, "C": 0.1}, {"class_weight": "balanced"}])
def test_unscaled_wine_has_scikit_learns_optimum(classes, options):
    X, y = load_wine(return_X_y=True)
    y = y.clip(max=classes - 1)
    model = LogisticRegression(**options).fit(X, y)
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **options).fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-7)
    assert_allclose(model.predict_log_proba(X), expected.predict_log_proba(X), atol=1e-5)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)


def test_a9a_and_embeddings_have_the_published_optima(public_data):
    minilm = np.load(public_data / "text/banking77-minilm.npz")
    for X, y, C, optimum in [
        (*load_svmlight_file(public_data / "libsvm/a9a"), 1, 10_528.57),
        (torch.from_numpy(minilm["X_train"]), minilm["y_train"], 30, 58_406.25),  # in half precision
    ]:
        model = LogisticRegression(C).fit(X, y)
        objective = logistic_objective(model, X, y)
        assert 1 - optimum / objective > -1e-6
        assert 1 - (optimum + 0.005) / objective <= model.duality_gap_ <= 1e-3  # the optimum is known to two decimals


def test_without_a_penalty_separable_classes_still_end():
    model = LogisticRegression(np.inf)
    with pytest.warns(sklearn.exceptions.ConvergenceWarning):
        model.set_params(max_iter=30).fit([[0], [1], [3], [4]], [0, 0, 1, 1])
    assert model.predict_proba([[0], [4]]) == approx(np.eye(2), abs=1e-6)


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(20, 60), (150, 8), (300, 700)]),
    l1_ratio=st.sampled_from([1.0, 0.5]),
    share=st.sampled_from([0.02, 0.3, 2]),
    intercept=st.booleans(),
    form=st.sampled_from(FORMS),
)
@settings(max_examples=20)
def test_the_elastic_net_is_scikit_learns(seed, shape, l1_ratio, share, intercept, form):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=shape) + 1) * (rng.random(shape) < 0.3)
    y, weights = X[:, :5].sum(1) + rng.normal(size=len(X)) + 3, rng.uniform(0.5, 2, len(X))
    alpha, options = share * np.abs(X.T @ (y - y.mean())).max(), {"l1_ratio": l1_ratio, "fit_intercept": intercept}
    model = LinearRegressor(alpha, tol=1e-12, **options).fit(form(X), y, weights)
    expected = linear_model.ElasticNet(alpha / weights.sum(), tol=1e-13, max_iter=100_000, **options).fit(X, y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("classes", "l1_ratio"), [(2, 1.0), (2, 0.3), (3, 1.0), (4, 1.0), (4, 0.5)])
def test_sparse_logistic_regression_is_sagas_and_its_gap_is_a_bound(rng, form, classes, l1_ratio):
    y = np.arange(200) % classes
    X = rng.normal(size=(200, 20)) + np.eye(classes, 20)[y]
    saga = linear_model.LogisticRegression(C=0.1, l1_ratio=l1_ratio, solver="saga", tol=1e-9, max_iter=10_000)
    if sklearn.__version__ < "1.8":
        saga.set_params(penalty="elasticnet")
    optimum = logistic_objective(saga.fit(X, y), X, y, l1_ratio)
    model = LogisticRegression(0.1, l1_ratio=l1_ratio).fit(form(X), y)
    assert logistic_objective(model, X, y, l1_ratio) == approx(optimum, rel=1e-7) == model.history_.loss[-1]
    assert np.mean(model.coef_ == 0) >= np.mean(saga.coef_ == 0) > 0.1
    for iterations in (1, 2):
        with pytest.warns(sklearn.exceptions.ConvergenceWarning):
            model.set_params(max_iter=iterations, tol=0).fit(form(X), y)
        assert 0 <= 1 - optimum / logistic_objective(model, X, y, l1_ratio) <= model.duality_gap_


def test_the_l1_svm_is_linear_svcs(three_classes):
    model = LinearSVMClassifier(0.02, l1_ratio=1, fit_intercept=False).fit(*three_classes)
    expected = LinearSVC(penalty="l1", C=0.02, fit_intercept=False, tol=1e-10, max_iter=10_000).fit(*three_classes)
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


def test_pairings_without_a_solver_are_refused_by_name(three_classes):
    for model, message in [
        (LinearSVMClassifier(loss="hinge", l1_ratio=1), "no solver takes the hinge loss with an L1 penalty"),
        (LogisticRegression(l1_ratio=1, solver="sgd"), "'sgd' does not take the softmax loss with an L1 penalty"),
        (LinearRegressor(loss="huber", solver="normal"), "'normal' does not take the huber loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*three_classes)
    assert not hasattr(LinearRegressor(1, l1_ratio=1), "partial_fit")


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-3, "l1_ratio": 1}, {"solver": "adagrad", "tol": 1e-3}])
def test_hubers_threshold_follows_the_noise_and_not_the_outliers(rng, options):
    X = rng.normal(size=(2000, 3)) * [1, 100, 0.01] + 5
    y = X @ [1e3, 10, 1e5] + 50 * rng.normal(size=2000)
    y[::100] += 1e4
    model = LinearRegressor(loss="huber", **options).fit(X, y)
    assert model.delta_ == approx(1.345 * 50, rel=0.1) and model.coef_ == approx([1e3, 10, 1e5], rel=0.01)
    assert model.set_params(l1_ratio=0).partial_fit(X[:200], y[:200]).coef_ == approx([1e3, 10, 1e5], rel=0.03)


def learned_in_chunks(model, X, y, ends):
    for rows in np.split(np.arange(len(y)), ends):
        model.partial_fit(X[rows], y[rows])
    return model


@pytest.mark.parametrize("solver", ["auto", "sgd", "sgdm"])
@pytest.mark.parametrize("ends", [[], [1, 5, *range(500, 4000, 500)]], ids=["whole", "tiny first chunks"])
@pytest.mark.parametrize(("noise", "outlier", "delta"), [(0, 0, None), (0.5, 1e20, None), (0.5, 1e3, 0.5)])
def test_huber_learns_from_chunks(rng, solver, ends, noise, outlier, delta):
    X, weights = rng.normal(size=(4000, 10)) + 2, 20 * rng.normal(size=10)
    y = X @ weights + 1000 + noise * rng.normal(size=4000) + outlier * (np.arange(4000) % 50 == 7)
    model = learned_in_chunks(LinearRegressor(loss="huber", delta=delta, solver=solver), X, y, ends)
    assert model.predict(X) == approx(X @ weights + 1000, abs=0.5)
    assert model.delta_ == approx(delta or 1.345 * noise, abs=0.25)


def test_huber_takes_up_a_stream_again_after_fitting_it_exactly(rng):
    X = rng.normal(size=(1000, 2)).astype(np.float32)
    model = LinearRegressor(loss="huber").fit(X[:3], 1e-40 * rng.normal(size=3))
    assert learned_in_chunks(model, X, X @ [3.0, 4], range(1, 1000, 50)).coef_ == approx([3, 4], rel=0.02)


@pytest.mark.parametrize("solver", ["sgd", "sgdm", "adagrad"])
def test_gradient_solvers_reach_hubers_optimum_in_a_few_epochs(rng, solver):
    X = rng.normal(size=(5000, 10))
    model = LinearRegressor(loss="huber", solver=solver).fit(X, X @ np.arange(10) + 0.3 * rng.normal(size=5000))
    assert model.n_iter_ <= 12


def test_partial_fit_reaches_targets_that_are_far_from_zero(rng):
    X = rng.normal(size=(1000, 3))
    y = X.sum(1) + 1e4
    assert learned_in_chunks(LinearRegressor(), X, y, [300, 600]).score(X, y) > 0.999


def test_huber_with_a_huge_threshold_is_least_squares():
    X, y = load_diabetes(return_X_y=True)
    assert_allclose(LinearRegressor(loss="huber", delta=1e6).fit(X, y).coef_, LinearRegressor().fit(X, y).coef_, 1e-6)


def test_huber_survives_mistyped_house_prices(public_data, rng):
    table = pd.read_csv(public_data / "tables/california_housing.csv").dropna()
    y, X = table.pop("median_house_value").to_numpy(), pd.get_dummies(table).to_numpy(float)
    X, test_X, y, test_y = train_test_split(X, y, random_state=0)
    y = y * np.where(rng.random(len(y)) < 0.005, 100, 1)
    assert LinearRegressor(loss="huber").fit(X, y).score(test_X, test_y) >= 0.62
    assert LinearRegressor().fit(X, y).score(test_X, test_y) < 0.3


@pytest.mark.parametrize(
    ("model", "plain", "name", "load"),
    [
        (LogisticRegressionCV([0.01, 1.0], scoring="neg_log_loss"), LogisticRegression(), "C", load_iris),
        (LogisticRegressionCV([0.01, 1.0], l1_ratio=1), LogisticRegression(l1_ratio=1), "C", load_iris),
        (LinearRegressorCV([10.0, 0.1]), LinearRegressor(), "alpha", load_diabetes),
        (LinearRegressorCV([500.0, 10.0], l1_ratio=1), LinearRegressor(l1_ratio=1), "alpha", load_diabetes),
    ],
)
def test_cross_validation_is_a_grid_search(model, plain, name, load):
    X, y = load(return_X_y=True)
    search = GridSearchCV(plain, {name: getattr(model, f"{name}s")}, cv=3, scoring=model.scoring).fit(X, y)
    model.set_params(cv=3).fit(X, y)
    assert_allclose(model.scores_.mean(0), search.cv_results_["mean_test_score"], rtol=1e-4)
    assert search.best_params_ == {name: getattr(model, f"{name}_")} and model.score(X, y) == approx(search.score(X, y))


def test_the_lasso_path_starts_where_no_weight_is_left():
    X, y = load_diabetes(return_X_y=True)
    largest = LinearRegressorCV(3, l1_ratio=1, cv=2).fit(X, y).alphas_[0]
    assert [LinearRegressor(largest * k, l1_ratio=1).fit(X, y).coef_.any() for k in (1.001, 0.999)] == [False, True]


@pytest.mark.parametrize("kind", [LinearSVMClassifierCV, LogisticRegressionCV])
def test_groups_are_routed_to_the_splitter(kind, three_classes):
    model, groups = kind(Cs=2, cv=GroupKFold(2)), np.arange(120) // 30
    with sklearn.config_context(enable_metadata_routing=True):
        fitted = cross_validate(model, *three_classes, cv=GroupKFold(2), params={"groups": groups}, error_score="raise")
    assert fitted["test_score"].min() > 0.8


def test_the_estimators_do_not_load_torch():
    code = (
        "import sys; from torchgd.estimators import *; X, y = [[0], [1], [3]], [0, 0, 1];"
        "LogisticRegression().fit(X, y); LinearRegressor().fit(X, y); LinearSVMClassifier().fit(X, y).predict(X);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

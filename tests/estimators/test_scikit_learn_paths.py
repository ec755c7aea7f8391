"""`RidgeCV`, `LassoCV`, `ElasticNetCV`, `lasso_path` and `LogisticRegressionCV`, each held to its twin."""

import inspect

import numpy as np
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from sklearn import linear_model
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchgd import estimators
from torchgd.estimators import ElasticNetCV, LassoCV, LogisticRegressionCV, RidgeCV, lasso_path

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # of scikit-learn's own arguments
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning"),
]
EXACTLY = {"tol": 1e-12, "max_iter": 100_000}
VERSION = tuple(map(int, sklearn.__version__.split(".")[:2]))
COUNT = "alphas" if VERSION >= (1, 7) else "n_alphas"


def drawn(seed, shapes=((60, 6), (30, 70), (50, 300)), **choices):
    """X, y, perhaps weights, and one value for each argument."""
    random = np.random.default_rng(seed)
    rows, features = shapes[seed % len(shapes)]
    X = (random.normal(size=(rows, features)) + 1) * (random.random((rows, features)) < 0.6)
    y = X[:, :4] @ [3, -2, 1, 1] + random.normal(size=rows) + 2
    weights = random.uniform(0.5, 2, rows) if random.random() < 0.5 else None
    options = {name: values[random.integers(len(values))] for name, values in choices.items()}
    return scipy.sparse.csr_array(X) if random.random() < 0.3 else X, y, weights, options


def assert_same(ours, theirs, names, **tolerances):
    for name in names:
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
        assert_allclose(getattr(ours, name), getattr(theirs, name), err_msg=name, **tolerances)


@parametrize_with_checks([RidgeCV(), LassoCV(alphas=3, cv=3), ElasticNetCV(alphas=3, cv=3)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["RidgeCV", "LassoCV", "ElasticNetCV", "lasso_path", "LogisticRegressionCV"])
def test_it_takes_every_argument_of_its_twin(name):
    ours, theirs = (inspect.signature(getattr(side, name)).parameters for side in (estimators, linear_model))
    assert theirs.keys() - {"params", "store_cv_values"} <= ours.keys()
    if name != "LogisticRegressionCV":  # which has defaults of its own
        for own in theirs.keys() & ours.keys() - {"alphas", "n_alphas", "store_cv_results"}:
            assert ours[own].default == theirs[own].default, own
    if name != "lasso_path":
        X, y, *_ = drawn(0)
        defaults = {own: value for own, value in getattr(linear_model, name)().get_params().items() if own in ours}
        y = y > np.median(y) if name == "LogisticRegressionCV" else y
        assert getattr(estimators, name)(**defaults).fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize("seed", range(18))
def test_the_lasso_and_the_elastic_net(seed):
    splitters = [None, 3, ShuffleSplit(2, test_size=0.6, random_state=0), TimeSeriesSplit(2)]
    X, y, weights, options = drawn(seed, fit_intercept=[True, False], positive=[False, False, True], cv=splitters)
    options |= {"alphas": [0.1, 1.0, 0.03]} if seed % 5 == 0 else {COUNT: 14, "eps": 0.03}
    name = "ElasticNetCV" if seed % 2 else "LassoCV"
    if seed % 2:
        options["l1_ratio"] = [0.3, 0.9] if seed % 4 == 1 else 0.5
    ours, theirs = (getattr(side, name)(**options, **EXACTLY).fit(X, y, weights) for side in (estimators, linear_model))
    assert_same(ours, theirs, ["alphas_", "alpha_", "mse_path_", "coef_", "intercept_"], rtol=1e-5, atol=1e-6)
    assert getattr(ours, "l1_ratio_", None) == getattr(theirs, "l1_ratio_", None)
    if seed % 4 != 1 or VERSION >= (1, 7):  # before that, SelectFromModel fails on a list of l1_ratio
        assert_array_equal(*(SelectFromModel(model, prefit=True).get_support() for model in (ours, theirs)))


@pytest.mark.parametrize("seed", range(6))
def test_lasso_path(seed):
    X, y, _, options = drawn(seed, positive=[False, True], alphas=[None, [0.1, 2.0, 0.5]])
    alphas, weights, gaps, iterations = lasso_path(X, y, eps=0.03, return_n_iter=True, **options)
    expected = linear_model.lasso_path(X, y, eps=0.03, **options, **EXACTLY)
    assert_allclose(alphas, expected[0], strict=True)
    assert_allclose(weights, expected[1], atol=1e-6, strict=True)
    assert gaps.shape == alphas.shape == np.shape(iterations) and gaps.max() < 1e-9


@pytest.mark.parametrize("seed", range(18))
def test_ridge_without_each_row(seed):
    choices = {"fit_intercept": [True, False], "alpha_per_target": [True, False]}
    X, y, weights, options = drawn(seed, ((60, 6), (30, 70), (21, 20)), **choices)
    y = [y, y[:, None], np.c_[y, np.cos(y)]][seed // 3 % 3]
    options["alpha_per_target"] &= y.size > len(y)  # scikit-learn's fails on a single target with a scorer
    options |= {
        "scoring": "neg_mean_absolute_error" if seed % 2 and weights is None else None,
        "store_cv_results": True,
    }
    ours = RidgeCV([3.0, 0.1, 100.0], **options).fit(X, y, weights)
    theirs = linear_model.RidgeCV([3.0, 0.1, 100.0], **options).fit(X, y, weights)
    assert_same(ours, theirs, ["alpha_", "best_score_", "cv_results_", "coef_", "intercept_"], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_ridge_on_folds(seed):
    X, y, _, options = drawn(seed, cv=[3, TimeSeriesSplit(2)], scoring=[None, "neg_median_absolute_error"])
    X = X.toarray() if scipy.sparse.issparse(X) else X  # on sparse rows scikit-learn only comes near
    ours, theirs = (side.RidgeCV([3.0, 0.1, 100.0], **options).fit(X, y) for side in (estimators, linear_model))
    assert_same(ours, theirs, ["alpha_", "best_score_", "coef_", "intercept_"], rtol=1e-6)


@pytest.mark.parametrize("shape", [(25, 4), (12, 30)])
def test_leaving_out_each_row_is_what_it_says(rng, shape):
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    X[:, 0] = 1e6 + X[:, 0] * (1e8 if shape[1] == 4 else 100)
    weights = np.arange(shape[0]) % 3
    model = RidgeCV([0.5], scoring="r2", store_cv_results=True).fit(X, y, weights)
    for row in np.flatnonzero(weights):
        without = estimators.Ridge(0.5).fit(X, y, weights * (np.arange(len(y)) != row))
        assert model.cv_results_[row] == approx(without.predict(X[[row]]), abs=1e-6)


@pytest.mark.parametrize("refit", [True, False])
def test_logistic_regression_with_several_l1_ratios(refit):
    X, y, *_ = drawn(0, [(120, 8)])
    options = {
        "Cs": [0.1, 3.0],
        "l1_ratios": np.array([0.2, 1.0]),
        "penalty": "elasticnet",
        "solver": "saga",
        "refit": refit,
    }
    ours, theirs = (
        side.LogisticRegressionCV(cv=3, scoring="neg_log_loss", tol=1e-9, max_iter=10_000, **options).fit(X, y > 4)
        for side in (estimators, linear_model)
    )
    assert_allclose(ours.scores_, theirs.scores_[True].transpose(0, 2, 1), atol=1e-4)
    assert (ours.C_, ours.l1_ratio_) == approx((theirs.C_[0], theirs.l1_ratio_[0]))
    assert_same(ours, theirs, ["coef_", "intercept_"], atol=1e-4)
    assert ours.to_sklearn().l1_ratio == ours.l1_ratio_


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RidgeCV([0.0, 1.0]), "alphas"),
        (RidgeCV(cv=3, store_cv_results=True), "store_cv_results"),
        (RidgeCV(cv=3, alpha_per_target=True), "alpha_per_target"),
        (LassoCV(alphas=[-1.0]), "alphas"),
        (ElasticNetCV(l1_ratio=[0, 0.5]), "l1_ratio=0"),
        (ElasticNetCV(l1_ratio=[2]), "l1_ratio"),
        (LogisticRegressionCV(penalty=None), "penalty"),
        (LogisticRegressionCV(use_legacy_attributes=True), "use_legacy_attributes"),
    ],
    ids=repr,
)
def test_what_cannot_work_is_refused_by_name(model, message, three_classes):
    with pytest.raises(ValueError, match=message):
        model.fit(*three_classes)


def test_several_targets_are_not_taken_for_the_multi_task_lasso():
    X, y, *_ = drawn(0)
    with pytest.raises(ValueError, match="2 targets"):
        lasso_path(X, np.c_[y, y])

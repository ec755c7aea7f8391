"""With only the import changed, a program for scikit-learn gets the same model; and `to_sklearn` is the way back."""

import inspect
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, svm
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchgd
from torchgd import estimators

REGRESSORS = ["LinearRegression", "Ridge", "Lasso", "ElasticNet", "HuberRegressor"]
NAMES = [*REGRESSORS, "RidgeClassifier", "LinearSVC", "SVC"]
EXACTLY = {"tol": 1e-12, "max_iter": 100_000}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of scikit-learn's own arguments


def theirs(name):
    return getattr(svm, name, None) or getattr(linear_model, name)


def made_up(seed=0, classes=0, rows=80, features=6):
    """X and its classes, or without classes its numbers."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features)) * random.uniform(0.5, 2, features) + random.normal(size=features)
    scores = X @ random.normal(size=(features, max(classes, 1)))
    scores = scores - scores.mean(0) + 2 * random.normal(size=scores.shape)
    if not classes:
        return X, scores[:, 0] + 5
    y = scores.argmax(1)
    y[:classes] = np.arange(classes)
    return X, y


def scores_of(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def fitted_pair(name, options, X, y, weights=None, **for_theirs):
    ours = getattr(estimators, name)(**options).fit(X, y, sample_weight=weights)
    with warnings.catch_warnings(action="ignore"):
        return ours, theirs(name)(**options | for_theirs).fit(X, y, sample_weight=weights)


@parametrize_with_checks([getattr(estimators, name)() for name in NAMES])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", [*NAMES, "LogisticRegression"])
def test_it_takes_every_argument_of_its_twin_with_the_same_default(name):
    ours, expected = (inspect.signature(kind).parameters for kind in (getattr(estimators, name), theirs(name)))
    assert expected.keys() <= ours.keys()
    if name != "LogisticRegression":  # which has defaults of its own
        for own in expected.values():
            assert ours[own.name].default == own.default or own.default == "deprecated", own.name
        positional = [[own.name for own in side.values() if own.kind != own.KEYWORD_ONLY] for side in (ours, expected)]
        assert positional[0] == positional[1]
    X, y = made_up(classes=0 if name in REGRESSORS else 3)
    assert getattr(estimators, name)(**theirs(name)().get_params()).fit(X, y).score(X, y) > 0.3


def options_of(**choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


BOTH = [True, False]
CLASS_WEIGHTS = [None, {0: 2.0, 1: 0.5}]
LEAST_SQUARES = {"fit_intercept": BOTH, "positive": [False, False, True]}
SPARSE = LEAST_SQUARES | {"alpha": [0.01, 0.1, 1.0], "selection": ["cyclic", "random"]}
DRAWN = {
    "LinearRegression": options_of(**LEAST_SQUARES),
    "Ridge": options_of(**LEAST_SQUARES, alpha=[0.01, 1.0, 100.0]),
    "RidgeClassifier": options_of(**LEAST_SQUARES, alpha=[0.01, 1.0, 100.0], class_weight=CLASS_WEIGHTS),
    "Lasso": options_of(**SPARSE),
    "ElasticNet": options_of(**SPARSE, l1_ratio=[0.1, 0.5, 1.0]),
    "LogisticRegression": options_of(C=[0.1, 10.0], fit_intercept=BOTH, class_weight=CLASS_WEIGHTS).flatmap(
        lambda shared: st.sampled_from(
            [
                shared | {"solver": "newton-cg"},
                shared | {"solver": "newton-cg", "penalty": None, "C": 1.0},
                shared | {"solver": "saga", "penalty": "l1", "l1_ratio": 1},
                shared | {"solver": "saga", "penalty": "elasticnet", "l1_ratio": 0.3},
            ]
        )
    ),
}


@pytest.mark.parametrize("name", DRAWN)
@settings(max_examples=15)
@given(data=st.data(), seed=st.integers(0, 1000), weighted=st.booleans(), form=st.integers(0, 2))
def test_drawn_arguments_give_the_twins_model(name, data, seed, weighted, form):
    options = data.draw(DRAWN[name])
    X, y = made_up(seed, 0 if name in REGRESSORS else 2 + form % 2, rows=200)
    if name in REGRESSORS:
        y = [y, y[:, None], np.c_[y, X[:, 0] - y]][form]
    weights = np.random.default_rng(seed).uniform(0.5, 2, len(y)) if weighted else None
    ours, expected = fitted_pair(name, options | ({} if name == "LinearRegression" else EXACTLY), X, y, weights)
    if name == "RidgeClassifier":  # whose weights became a vector for two classes in scikit-learn 1.7
        expected.coef_ = expected.coef_.reshape(ours.coef_.shape)
    for attribute in ("coef_", "intercept_"):
        assert np.shape(getattr(ours, attribute)) == np.shape(getattr(expected, attribute)), attribute
    tolerance = 1e-3 if options.get("positive") and name.startswith("Ridge") else 1e-4  # theirs is L-BFGS-B's result
    assert_allclose(ours.coef_, expected.coef_, atol=tolerance)
    assert_allclose(scores_of(ours, X), scores_of(expected, X), atol=10 * tolerance, strict=True)


@settings(max_examples=12)
@given(
    options_of(
        C=[0.03, 1.0], fit_intercept=BOTH, form=[("l2", "squared_hinge"), ("l2", "hinge"), ("l1", "squared_hinge")]
    ),
    st.integers(0, 1000),
    st.integers(2, 3),
)
def test_linear_svc_is_its_twin_once_that_hardly_penalises_the_bias(options, seed, classes):
    (options["penalty"], options["loss"]), (X, y) = options.pop("form"), made_up(seed, classes)
    X -= X.mean(0)
    scaling = 30 if options["loss"] == "hinge" else 1000  # LIBLINEAR's dual solver slows down with it
    ours, expected = fitted_pair("LinearSVC", options | {"tol": 1e-9}, X, y, intercept_scaling=scaling, max_iter=10**6)
    assert np.shape(ours.intercept_) == np.shape(expected.intercept_)
    assert_allclose(ours.coef_, expected.coef_, atol=0.01 if options["loss"] == "hinge" else 1e-3, strict=True)


@settings(max_examples=15)
@given(
    options_of(
        C=[0.5, 10.0],
        kernel=["rbf", "linear", "poly"],
        gamma=["scale", "auto", 0.1],
        class_weight=[*CLASS_WEIGHTS, "balanced"],
        decision_function_shape=["ovr", "ovo"],
    ),
    st.integers(0, 1000),
    st.integers(2, 4),
)
def test_svc_is_its_twin(options, seed, classes):
    X, y = made_up(seed, classes, features=3)
    ours, expected = fitted_pair("SVC", options | {"tol": 1e-9}, X, y)
    for attribute in ("intercept_", "n_support_", "n_iter_", "class_weight_"):
        assert getattr(ours, attribute).shape == getattr(expected, attribute).shape
    assert_allclose(ours.class_weight_, expected.class_weight_)
    assert (ours.shape_fit_, ours.fit_status_) == (expected.shape_fit_, 0)
    assert_allclose(ours.decision_function(X), expected.decision_function(X), atol=2e-3, strict=True)


@pytest.mark.parametrize("name", ["RidgeClassifier", "SVC"])
def test_balanced_classes_go_with_sample_weights_as_in_the_twin(name):
    X, y = made_up(classes=2, features=3)
    options = {"class_weight": "balanced", "tol": 1e-9} | ({"gamma": 0.1} if name == "SVC" else {})
    ours, expected = fitted_pair(name, options, X, y, weights=1.0 + 4 * y)
    assert_allclose(ours.decision_function(X), expected.decision_function(X), atol=2e-3)


def test_a_lasso_counts_iterations_for_each_target():
    X, y = made_up()
    ours, expected = fitted_pair("Lasso", {}, X, np.c_[y, -y])
    assert np.shape(ours.n_iter_) == np.shape(expected.n_iter_) == (2,)


def test_weights_that_were_set_by_hand_predict():
    model = estimators.LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = np.array([[1.0, -1]]), np.zeros(1), np.array(["no", "yes"])
    assert model.predict(np.eye(2)).tolist() == ["yes", "no"]
    with pytest.raises(ValueError):
        model.predict(np.eye(3))


@pytest.mark.parametrize("break_ties", BOTH)
def test_tied_votes_go_as_in_svc(break_ties):
    X, y = made_up(1, classes=5, features=2)
    new = 3 * np.random.default_rng(0).normal(size=(3000, 2))
    ours, expected = fitted_pair("SVC", {"tol": 1e-9, "break_ties": break_ties}, X, y)
    assert_array_equal(ours.predict(new), expected.predict(new))
    assert (ours.predict(new) != ours.set_params(break_ties=not break_ties).predict(new)).any()


@pytest.mark.parametrize("seed", range(3))
def test_huber_scores_as_its_twin_and_epsilon_and_alpha_work(seed):
    X, clean = made_up(seed, rows=400)
    y = np.where(np.arange(400) % 10, clean, clean + 100)
    for options in ({}, {"epsilon": 2.0}, {"alpha": 30.0}):
        ours, expected = fitted_pair("HuberRegressor", options, X, y)
        assert ours.score(X, clean) > expected.score(X, clean) - 0.03
        assert ours.outliers_[::10].all() and ours.outliers_.shape == expected.outliers_.shape
    lenient = estimators.HuberRegressor(epsilon=1000).fit(X, y)
    assert_allclose(lenient.coef_, linear_model.LinearRegression().fit(X, y).coef_, atol=0.01)
    assert np.abs(estimators.HuberRegressor(alpha=1e6).fit(X, y).coef_).max() < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"tol": 0.1, "solver": "saga"},
        {"tol": 0.01},
        {"max_iter": 2, "solver": "newton-cg"},
        {"max_iter": 3, "solver": "newton-cholesky"},
    ],
)
def test_tol_and_max_iter_never_give_a_worse_fit_than_scikit_learns(options):
    X, y = made_up(classes=3, rows=5000, features=300)
    ours, expected = (
        len(y) * log_loss(y, model.predict_proba(X)) + (model.coef_**2).sum() / 2
        for model in fitted_pair("LogisticRegression", options, X, y)
    )
    assert ours <= expected


@pytest.mark.parametrize("name", ["LogisticRegression", "Lasso"])
def test_a_warm_start_goes_on_from_the_last_fit(name, monkeypatch):
    from torchgd.estimators import linear

    starts, prepare = [], linear.prepare
    monkeypatch.setattr(linear, "prepare", lambda *given: starts.append(given[-1]) or prepare(*given))
    X, y = made_up(classes=2)
    model = getattr(estimators, name)(0.05, warm_start=True).fit(X, y)
    first = model.coef_.copy()
    assert_allclose(model.fit(X, y).coef_, first, atol=1e-2)
    assert model.fit(X[:, :3], y).coef_.shape[-1] == 3
    assert starts[0] is None and starts[2] is None
    assert_array_equal(starts[1][0].ravel(), first.ravel())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearSVC", {"multi_class": "crammer_singer"}),
        ("LogisticRegression", {"multi_class": "ovr"}),
        ("LogisticRegression", {"penalty": "elasticnet", "l1_ratio": None}),
        ("Ridge", {"alpha": np.array([1.0, 2.0])}),
        ("SVC", {"kernel": "precomputed"}),
        ("SVC", {"probability": True}),
    ],
)
def test_what_would_change_the_model_and_is_not_there_is_refused_by_name(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(estimators, name)(**options).fit(*made_up(classes=3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lasso", {"alpha": 0.1}),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 1.0}),
        ("Ridge", {}),
        ("LinearSVC", {"penalty": "l1", "C": 0.05, "fit_intercept": False}),
        ("LogisticRegression", {"penalty": "l1", "solver": "saga", "C": 0.3, "max_iter": 10_000, "tol": 1e-8}),
    ],
)
def test_select_from_model_keeps_the_same_features(name, options):
    X, y = made_up(classes=0 if name in REGRESSORS else 2, features=20)
    with warnings.catch_warnings(action="ignore"):
        ours, expected = (
            SelectFromModel(kind(**options)).fit(X, y) for kind in (getattr(estimators, name), theirs(name))
        )
    assert_array_equal(ours.get_support(), expected.get_support())
    assert 0 < ours.get_support().sum() < 20


EVERY = [
    *(getattr(estimators, name)() for name in estimators.__all__ if hasattr(getattr(estimators, name), "fit")),
    estimators.LinearRegressor(3.0, l1_ratio=0.5),
    estimators.LinearRegressor(loss="huber"),
    estimators.LogisticRegression(l1_ratio=1),
    estimators.Ridge(fit_intercept=False),
    estimators.LinearSVC(fit_intercept=False),
    estimators.SVC(kernel="poly", decision_function_shape="ovo"),
]


@pytest.mark.parametrize("form", ["frame", "sparse"])
@pytest.mark.parametrize("model", EVERY, ids=repr)
def test_it_is_saved_and_its_twin_predicts_the_same_without_torchgd(model, form, tmp_path):
    X, y = made_up(classes=(2 if form == "frame" else 3) if is_classifier(model) else 0)
    X = pd.DataFrame(X, columns=list("abcdef")) if form == "frame" else scipy.sparse.csr_matrix(X.clip(0))
    y = np.array(list("zxy"))[y] if is_classifier(model) else y
    with pytest.raises(NotFittedError):
        model.to_sklearn()
    model = clone(model).fit(X, y)
    torchgd.save(model, tmp_path / "model")
    loaded = torchgd.load(tmp_path / "model")
    assert type(loaded) is type(model) and repr(loaded) == repr(model)

    stored = pickle.dumps(loaded.to_sklearn())
    assert b"torchgd" not in stored
    for other in (loaded, pickle.loads(stored)):
        with warnings.catch_warnings(action="error"):
            assert_allclose(scores_of(other, X), scores_of(model, X), atol=1e-4, strict=True)
        if is_classifier(model):
            assert_array_equal(other.predict(X), model.predict(X))
        if hasattr(model, "predict_proba"):
            assert_allclose(other.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    "model",
    [
        estimators.LinearRegressor(30.0),
        estimators.LinearRegressor(30.0, l1_ratio=0.5),
        estimators.LogisticRegressionCV(3),
    ],
    ids=repr,
)
def test_a_twin_that_is_fitted_again_has_the_same_objective(model):
    X, y = made_up(classes=3 if is_classifier(model) else 0)
    assert_allclose(clone(model.fit(X, y).to_sklearn()).set_params(**EXACTLY).fit(X, y).coef_, model.coef_, atol=0.01)


def test_a_model_without_a_twin_says_so():
    X, y = made_up()
    with pytest.raises(ValueError, match=r"no twin.*single target"):
        estimators.LinearRegressor(loss="huber").fit(X, np.c_[y, y]).to_sklearn()

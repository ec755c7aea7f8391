"""Dual ascent and the SVM's solvers, against SciPy's and scikit-learn's optima."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pytest import approx
from scipy.optimize import minimize
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.svm import SVC, LinearSVC

from torchgd.estimators import LinearSVMClassifier, LogisticRegression
from torchgd.formulas.losses import LOGISTIC, SOFTMAX, huber
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.rows import MemoryRows
from torchgd.progress import Watcher
from torchgd.solvers.dual.solver import solve_dual
from torchgd.solvers.linear import prepare
from torchgd.solvers.solution import Settings, Task

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def texts(seed, rows=1500, features=2000, classes=2, signal=3.0, words=15):
    """Rows of length 1 with Zipf's frequencies, and labels of unequal frequency from a noisy linear teacher."""
    rng = np.random.default_rng(seed)
    columns = (features ** rng.random(rows * words)).astype(np.int32) - 1
    bounds = words * np.arange(rows + 1, dtype=np.int32)
    X = scipy.sparse.csr_array((np.ones(len(columns)), columns, bounds), (rows, features))
    X.sum_duplicates()
    X = normalize(X)
    scores = X @ rng.normal(size=(features, classes))
    scores = signal * (scores - scores.mean(0)) / scores.std(0) + np.linspace(0, 0.5, classes)
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(1)


def distance(weights, optimum):
    return np.linalg.norm(weights - optimum) / np.linalg.norm(optimum)


def logistic_optimum(X, y, C, weights=None, **options):
    return linear_model.LogisticRegression(C=C, solver="newton-cg", tol=1e-10, **options).fit(X, y, weights)


def logistic_objective(model, X, y, weights=1):
    losses = -model.predict_log_proba(X)[np.arange(len(y)), y]
    return np.square(model.coef_).sum() / 2 + model.C * np.sum(weights * losses)


def by_ascent(loss, rows, C, start=None, **settings):
    def refuse(task):
        raise AssertionError("It handed over.")

    return solve_dual(Task(Objective(loss, Penalty(1 / C)), rows, Settings(**settings), start, Watcher(), None), refuse)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("signal", "C", "intercept"), [(0.1, 1, True), (3, 30, True), (3, 1, False)])
@pytest.mark.parametrize("embedded", [False, True])
def test_default_weights_and_probabilities_are_near_the_optimums(classes, signal, C, intercept, embedded):
    X, y = texts(1, 3000 if embedded else 6000, 8000, classes, signal)
    if embedded:  # dense, and all in one narrow cone
        X = normalize(X @ np.random.default_rng(0).normal(1, 1, (8000, 512)))
    weights = np.random.default_rng(0).choice([0, 0.5, 2], len(y))
    model = LogisticRegression(C, fit_intercept=intercept).fit(X, y, weights)
    optimum = logistic_optimum(X, y, C, weights, fit_intercept=intercept)
    assert model.history_.engine == "dual" and distance(model.coef_, optimum.coef_) < 0.03
    assert_allclose(model.predict_proba(X), optimum.predict_proba(X), atol=0.02)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_gap_is_a_true_bound_after_every_round(classes):
    warnings.simplefilter("ignore", ConvergenceWarning)
    X, y = texts(2, classes=classes)
    optimum = logistic_objective(logistic_optimum(X, y, 30), X, y)
    for rounds in (1, 2, 3):
        model = LogisticRegression(30, max_iter=rounds, tol=1e-4).fit(X, y)
        value = logistic_objective(model, X, y)
        assert model.history_.loss[-1] == approx(value, rel=1e-6)
        assert value * (1 - model.duality_gap_) <= optimum * (1 + 1e-7) and optimum <= value
        assert model.duality_gap_ < 20 * (1 - optimum / value) + 1e-6


def test_a_loss_with_no_step_of_its_own_needs_only_its_conjugate():
    X, _ = texts(3, 200, 300)
    y, loss = np.random.default_rng(0).standard_t(2, 200) + 5, huber(0.5)

    def objective(v):
        slopes = 2 * loss.slope(X @ v[1:] + v[0], y)
        value = v[1:] @ v[1:] / 2 + 2 * loss.value(X @ v[1:] + v[0], y).sum()
        return value, np.append(slopes.sum(), v[1:] + X.T @ slopes)

    expected = minimize(objective, np.zeros(301), jac=True, method="L-BFGS-B", tol=1e-14).x
    solution = by_ascent(loss, MemoryRows(X, y[:, None], 1), 2, tol=1e-7)
    assert solution.converged
    assert_allclose([*solution.bias, *solution.weights[0]], expected, atol=1e-3)


@pytest.mark.parametrize(("loss", "outputs"), [(LOGISTIC, 1), (SOFTMAX, 3)])
def test_a_start_near_the_optimum_saves_rounds(loss, outputs):
    X, y = texts(4, 6000, 8000, max(2, outputs))
    rows = MemoryRows(X, y, outputs)
    optimum = logistic_optimum(X, y, 30)
    cold = by_ascent(loss, rows, 30, tol=1e-4)
    warm = by_ascent(loss, rows, 30, (optimum.coef_, optimum.intercept_), tol=1e-4)
    assert warm.converged and warm.passes == 1 < cold.passes


def test_callbacks_see_each_round_and_change_nothing():
    X, y = texts(5, classes=3)
    seen = []
    watched = LogisticRegression(30, callbacks=[lambda run: seen.append(run.history.loss[-1])]).fit(X, y)
    assert len(seen) > 1 and seen == watched.history_.loss
    assert np.array_equal(watched.coef_, LogisticRegression(30).fit(X, y).coef_)


def test_ascent_hands_ill_scaled_columns_over():
    X, y = texts(6, 300, 400)
    X = scipy.sparse.csr_array(X.multiply(np.geomspace(300, 0.1, 400)))
    prepared = prepare(Objective(LOGISTIC, Penalty(1.0)), MemoryRows(X, y, 1), Settings(expects_more_fits=True))
    solution = prepared.run(Watcher())
    assert prepared.method == "dual" != solution.method and solution.converged
    assert solution.history == prepared.run(watcher := Watcher()).history == watcher.history.loss
    assert distance(solution.weights, logistic_optimum(X, y, 1).coef_) < 0.03


def test_a_class_without_weight_is_left_to_the_smooth_solver():
    X, y = texts(7, 300, 400, classes=3)
    rows = MemoryRows(X, y, 3, 1.0 * (y != 1))
    assert prepare(Objective(SOFTMAX, Penalty(1.0)), rows, Settings(expects_more_fits=True)).method != "dual"


@pytest.mark.parametrize(
    ("rows", "features", "signal", "C"), [(20_000, 3000, 0.1, 1), (5000, 5000, 0.3, 10), (5000, 1000, 10, 10)]
)
def test_the_squared_hinges_default_weights_are_within_3_percent(rows, features, signal, C):
    X, y = texts(8, rows, features, signal=signal)
    signs = 2 * y - 1

    def objective(v):
        shortfalls = np.maximum(0, 1 - signs * (X @ v[1:] + v[0]))
        slopes = -2 * C * signs * shortfalls
        return v[1:] @ v[1:] / 2 + C * shortfalls @ shortfalls, np.append(slopes.sum(), v[1:] + X.T @ slopes)

    optimum = minimize(objective, np.zeros(features + 1), jac=True, method="L-BFGS-B", tol=1e-11).x
    assert distance(LinearSVMClassifier(C).fit(X, y).coef_, optimum[1:]) < 0.03


@pytest.mark.parametrize(("signal", "C"), [(0.1, 1), (0.3, 3), (10, 1)])
def test_the_hinges_default_labels_are_the_optimums(signal, C):
    X, y = texts(9, 2000, 3000, signal=signal, words=8)
    new = texts(10, 4000, 3000, words=8)[0]
    products = (X @ X.T).toarray()
    optimum = SVC(C=C, kernel="precomputed", tol=1e-6).fit(products, y)
    weights = optimum.dual_coef_[0] @ X[optimum.support_]
    labels = LinearSVMClassifier(C, loss="hinge").fit(X, y).predict(new)
    assert np.mean(labels == (new @ weights + optimum.intercept_ > 0)) >= 0.995


def test_unscaled_sparse_columns_are_solved_without_factorising_all_of_them(monkeypatch):
    from torchgd.solvers.svm import linear

    made, new_newton = [], linear.new_newton
    monkeypatch.setattr(linear, "new_newton", lambda design: made.append(new_newton(design)) or made[-1])
    X, y = texts(11, 2000, 3000, classes=25, words=25)
    X = X.multiply(10 ** np.random.default_rng(0).uniform(-2, 5, 3000)).tocsr()
    model = LinearSVMClassifier().fit(X, y == 0)
    assert model.duality_gap_ <= 1e-3 and not made[0].stage["is_direct"]


@pytest.mark.parametrize("seed", range(3))
def test_the_squared_hinges_weights_settle_on_nearly_collinear_columns(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 3)) @ rng.normal(size=(3, 400)) + rng.normal(0, 0.01, (4000, 400))
    y = X[:, 0] / X[:, 0].std() + rng.normal(0, 0.3, 4000) > 0
    optimum = LinearSVC(C=0.01, dual=False, tol=1e-8, intercept_scaling=100).fit(X, y)
    assert distance(LinearSVMClassifier(0.01).fit(X, y).coef_, optimum.coef_) < 0.03


@pytest.mark.parametrize("seed", [0, 20, 149, 265])
def test_every_probability_settles_under_a_weak_penalty(seed):
    """With these seeds, one row or the bias lags behind the rest."""
    rng = np.random.default_rng(seed)
    X = normalize(
        rng.normal(size=(150, 300)) + 5 * rng.normal(size=300) + rng.normal(size=(150, 3)) @ rng.normal(size=(3, 300))
    )
    y = X[:, 0] + rng.normal(0, X[:, 0].std(), 150) > np.quantile(X[:, 0], 0.95)
    ours, optimum = LogisticRegression(100).fit(X, y), logistic_optimum(X, y, 100)
    assert_allclose(ours.predict_proba(X), optimum.predict_proba(X), atol=0.02)

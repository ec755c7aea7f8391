"""Under defaults, ridge and the L1 penalties end near the optimum that an outside solver finds."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import minimize, nnls
from scipy.special import expit
from sklearn import linear_model

from torchgd.estimators import Lasso, LinearRegression, LinearRegressor, LogisticRegression, Ridge
from torchgd.formulas.losses import LOGISTIC, SQUARED
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import as_dense
from torchgd.matrix.rows import MemoryRows
from torchgd.progress import Watcher
from torchgd.solvers.l1 import lasso, working_set
from torchgd.solvers.least_squares import direct
from torchgd.solvers.linear import prepare, solve
from torchgd.solvers.solution import Settings

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
FAMILIES = ("table", "embeddings", "wide", "text", "one-hot")


def drawn(family, signal):
    """X, and noisy scores. Each is too large to be solved exactly as a matter of course."""
    random = np.random.default_rng([FAMILIES.index(family), int(10 * signal)])
    if family in ("text", "one-hot"):
        ranks = (300 ** random.random((4000, 5)) if family == "one-hot" else 1500 ** random.random((2500, 40))).astype(
            int
        )
        columns = ranks + 300 * np.arange(5) if family == "one-hot" else ranks
        rows = np.repeat(np.arange(len(ranks)), ranks.shape[1])
        X = scipy.sparse.csr_matrix((np.ones(ranks.size), (rows, columns.ravel())))
    else:
        shape = {"table": (2000, 40), "embeddings": (900, 300), "wide": (80, 1000)}[family]
        X = random.normal(size=shape) + 0.3 * random.normal(size=(shape[0], 5)) @ random.normal(size=(5, shape[1]))
        X = X.astype(np.float32) if family == "embeddings" else X
    scores = X @ (random.normal(size=X.shape[1]) * random.exponential(size=X.shape[1]) ** 2)
    return X, signal * (scores - scores.mean()) / scores.std() + random.normal(size=len(scores))


def distance(found, optimum):
    return np.linalg.norm(found - optimum) / np.linalg.norm(optimum)


def assert_near(X, found, optimum):
    """Equal sparse columns may share their weight in any way, so there the scores are compared."""
    if scipy.sparse.issparse(X):
        found, optimum = (scores - scores.mean() for scores in (X @ found, X @ optimum))
    assert distance(found, optimum) < 0.03


each_problem = pytest.mark.parametrize(("family", "signal"), [(own, size) for own in FAMILIES for size in (0.1, 10)])


@each_problem
def test_ridge(family, signal):
    X, y = drawn(family, signal)
    optimum = linear_model.Ridge(1.0, solver="lsqr", tol=1e-12).fit(X.astype(float), y).coef_
    for solver in ("auto", "cg"):
        assert distance(LinearRegressor(1.0, solver=solver).fit(X, y).coef_, optimum) < 0.03


@each_problem
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_the_lasso_and_the_elastic_net(family, signal, l1_ratio):
    X, y = drawn(family, signal)
    alpha = 0.05 * np.abs(X.T @ (y - y.mean())).max() / l1_ratio
    exact = linear_model.ElasticNet(alpha / len(y), l1_ratio=l1_ratio, tol=1e-9, max_iter=10**5).fit(X.astype(float), y)
    assert_near(X, LinearRegressor(alpha, l1_ratio=l1_ratio).fit(X, y).coef_, exact.coef_)


def logistic_optimum(X, y, l1, l2, positive):
    """By L-BFGS-B, with the weights split into two parts that are not negative."""
    A = scipy.sparse.csr_array(X.astype(float)) if scipy.sparse.issparse(X) else X.astype(float)
    features = X.shape[1]

    def objective(v):
        w = v[:features] - v[features:-1]
        scores = A @ w + v[-1]
        slopes = expit(scores) - y
        gradient = A.T @ slopes + l2 * w
        value = np.logaddexp(0, scores).sum() - scores @ y + l1 * v[:-1].sum() + l2 * (w @ w) / 2
        return value, np.r_[l1 + gradient, l1 - gradient, slopes.sum()]

    bounds = [(0, None)] * features + [(0, 0 if positive else None)] * features + [(None, None)]
    v = minimize(objective, np.zeros(2 * features + 1), jac=True, bounds=bounds, options={"ftol": 1e-13}).x
    return v[:features] - v[features:-1], v[-1]


@each_problem
def test_l1_logistic_regression(family, signal):
    X, y = drawn(family, signal)
    y = y > 0
    l1 = 0.1 * np.abs(X.T @ (y - y.mean())).max()
    weights, bias = logistic_optimum(X, y, l1, 0, positive=False)
    model = LogisticRegression(1 / l1, l1_ratio=1).fit(X, y)
    assert_near(X, model.coef_[0], weights)
    assert_allclose(model.predict_proba(X)[:, 1], expit(X @ weights + bias), atol=0.02)


@pytest.mark.parametrize("penalty", [Penalty(0.0, 0, True), Penalty(30.0, 0, True), Penalty(30.0, 1, True)])
def test_positive_weights_under_another_loss(penalty):
    X, y = drawn("table", 1)
    solution = solve(Objective(LOGISTIC, penalty), MemoryRows(X, (y > 0).astype(int), 1))
    assert solution.converged and solution.weights.min() == 0
    assert_near(X, solution.weights[0], logistic_optimum(X, y > 0, penalty.l1, penalty.l2, positive=True)[0])


@pytest.mark.parametrize("family", ["table", "embeddings", "wide", "text"])
def test_least_squares_with_positive_weights_and_no_penalty(family):
    X, y = drawn(family, 1)
    X, y = (X[:1200, :500], y[:1200]) if family == "text" else (X, y)
    centred = as_dense(X) - np.asarray(X.mean(0, dtype=float))
    model = LinearRegression(positive=True).fit(X, y)
    assert model.coef_.min() == 0
    assert distance(centred @ model.coef_, centred @ nnls(centred, y - y.mean())[0]) < 0.003


@pytest.mark.parametrize("largest_gram", [0, 4096])
def test_repeated_and_dependent_columns(monkeypatch, largest_gram):
    monkeypatch.setattr(working_set, "LARGEST_GRAM", largest_gram)
    X, y = drawn("wide", 10)
    X = np.c_[X, X[:, :500], -X[:, :200], X[:, :100] / 2 + X[:, 100:200] / 2]
    exact = linear_model.Lasso(0.1, tol=1e-9, max_iter=10**5).fit(X[:, :1000], y)
    assert distance(LinearRegressor(0.1 * len(y), l1_ratio=1).fit(X, y).predict(X), exact.predict(X[:, :1000])) < 1e-3


@pytest.mark.parametrize("noise", [1e-3, 1])
@pytest.mark.parametrize("shape", [(4000, 100), (100, 4000)])
def test_the_gap_covers_the_rounding_of_float32_products(monkeypatch, shape, noise):
    monkeypatch.setattr(direct, "FLOAT32_WORK", 0)
    random = np.random.default_rng(0)
    X = (random.normal(size=(shape[0], 1)) + 0.03 * random.normal(size=shape)).astype(np.float32)
    y = X @ random.normal(size=shape[1]) + noise * random.normal(size=shape[0])
    alpha = 0.0 if shape[0] > shape[1] else noise
    model, exact = LinearRegressor(alpha).fit(X, y), linear_model.Ridge(alpha, solver="svd").fit(X.astype(float), y)
    found, least = (np.square(X @ m.coef_ + m.intercept_ - y).sum() + alpha * m.coef_ @ m.coef_ for m in (model, exact))
    assert 1 - least / found <= model.duality_gap_ + 1e-9 <= model.tol


@pytest.mark.parametrize(
    ("decay", "alpha", "tried", "method"), [(0, 1, "cg", "cg"), (0, 1e-12, "cg", "normal"), (1, 1, "normal", "normal")]
)
def test_ridge_iterates_only_while_that_is_quicker(decay, alpha, tried, method):
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(400, 400)))[0]
    X = (random.normal(size=(4000, 400)) / np.arange(1, 401) ** decay) @ rotation
    y = X @ random.normal(size=400) + random.normal(size=4000)
    prepared = prepare(Objective(SQUARED, Penalty(alpha)), MemoryRows(X, y[:, None], 1), Settings())
    solution, exact = prepared.run(Watcher()), linear_model.Ridge(alpha).fit(X, y).coef_
    assert (prepared.method, solution.method) == (tried, method) and distance(solution.weights[0], exact) < 0.01


def test_conjugate_gradients_prove_a_weak_penalty_on_many_float32_rows():
    random = np.random.default_rng(0)
    X = random.standard_normal((30_000, 200), np.float32)
    y = X @ random.normal(size=200) + random.normal(size=30_000)
    model, exact = LinearRegressor(1.0).fit(X, y), linear_model.Ridge(1.0).fit(X.astype(float), y)
    assert model.n_iter_ > 1 and distance(model.coef_, exact.coef_) < 1e-4


def test_conjugate_gradients_copy_an_array_of_columns_only_once():
    random = np.random.default_rng(0)
    X = random.standard_normal((200, 30_000), np.float32).T
    y = X @ random.normal(size=200) + random.normal(size=30_000)
    model = LinearRegressor(1.0).fit(X, y)  # which may compile
    tracemalloc.start()
    model.fit(X, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert model.n_iter_ > 1 and peak < 1.5 * X.nbytes


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ridge_on_tall_sparse_rows_is_exact(weighted, dtype):
    random = np.random.default_rng(0)
    X = scipy.sparse.csr_array(random.normal(size=(3000, 80)) * (random.random((3000, 80)) < 0.05), dtype=dtype)
    y = X @ random.normal(size=80) + random.normal(size=3000)
    weights = random.uniform(0, 2, 3000) if weighted else None
    exact = linear_model.Ridge(1.0).fit(X.toarray().astype(float), y, weights)
    assert_allclose(LinearRegressor(1.0).fit(X, y, weights).coef_, exact.coef_, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("shape", [(2400, 300), (300, 2400)])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-4), (np.float32, 1e-4), (np.float32, 1e-8)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_gap_that_conjugate_gradients_prove_is_true(shape, dtype, tol, intercept):
    random = np.random.default_rng(0)
    X = np.asfortranarray(random.normal(0.1, 1, shape), dtype)
    y = X @ random.normal(size=shape[1]) + random.normal(5, 1, shape[0])
    weights = 1.0 * (np.arange(len(y)) % 7 > 0) * random.uniform(1, 2, len(y))
    model = LinearRegressor(30.0, fit_intercept=intercept, tol=tol).fit(X, y, weights)
    exact = linear_model.Ridge(30.0, fit_intercept=intercept).fit(X.astype(float), y, weights)
    found, least = (
        weights @ np.square(X @ m.coef_ + m.intercept_ - y) + 30 * m.coef_ @ m.coef_ for m in (model, exact)
    )
    assert model.n_iter_ > 1 and model.history_.loss[-1] == pytest.approx(found / 2)
    assert 1 - least / found <= model.duality_gap_ + 1e-13 and model.duality_gap_ <= tol
    assert distance(model.coef_, exact.coef_) <= tol**0.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_that_conjugate_gradients_cannot_take_go_to_the_direct_solver(dtype):
    random = np.random.default_rng(0)
    X = (random.normal(size=(2000, 200)) + 1e4).astype(dtype)
    y = X @ random.normal(size=200)
    assert distance(LinearRegressor(1.0).fit(X, y).coef_, linear_model.Ridge().fit(X.astype(float), y).coef_) < 0.01
    X[1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        LinearRegressor(1.0).fit(X, y)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_lasso_in_which_most_features_get_a_weight(decay, positive):
    """Gradient steps finish on the independent columns, and hand the others back to a working set."""
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(300, 300)))[0]
    X = ((random.normal(size=(1500, 300)) / np.arange(1, 301) ** decay) @ rotation + 1).astype(np.float32)
    X[:, 7] = 2
    y = X @ random.uniform(-0.2, 1, 300) + random.normal(size=1500)
    weights = random.uniform(0, 2, 1500)
    options = {"alpha": 1e-3, "positive": positive}
    exact = linear_model.Lasso(tol=1e-10, max_iter=10**5, **options).fit(X.astype(float), y, weights)
    assert distance(Lasso(**options).fit(X, y, weights).coef_, exact.coef_) < 0.01


@pytest.mark.parametrize("family", ["text", "one-hot"])
def test_ridge_by_scikit_learns_name_is_no_further_off_than_scikit_learns(family):
    X, y = drawn(family, 1)
    optimum = linear_model.Ridge(solver="lsqr", tol=1e-13).fit(X, y).coef_
    assert distance(Ridge().fit(X, y).coef_, optimum) <= distance(linear_model.Ridge().fit(X, y).coef_, optimum)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(300, 20), (100, 900)])
def test_the_lasso_on_columns_of_any_size_and_far_from_zero(form, shape):
    random = np.random.default_rng(0)
    X = random.normal(size=shape) * 10 ** random.uniform(-1, 2, shape[1])
    y = X[:, :5] @ (1 / X[:, :5].std(0)) + random.normal(size=len(X))
    exact = linear_model.Lasso(1.0, tol=1e-10, max_iter=10**5).fit(X, y)
    model = LinearRegressor(1e6 * len(y), l1_ratio=1).fit(form(X + 1e7), 1e6 * y + 1e9)
    assert distance(model.coef_ / 1e6, exact.coef_) < 1e-3


def nearly_collinear(seed, rows, features, noise):
    """Columns that three factors nearly explain, and noisy scores."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 3)) @ random.normal(size=(3, features)) + random.normal(0, noise, (rows, features))
    scores = X @ random.normal(size=features)
    return X, 3 * scores / scores.std() + random.normal(size=rows)


def test_gradient_steps_that_gain_nothing_do_not_end_a_lasso(monkeypatch):
    tried = []
    monkeypatch.setattr(lasso, "take_gradient_steps", lambda *given: tried.append(given) or given[2][0])
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 300))
    y = X @ random.normal(size=300)
    assert distance(Lasso(1e-3).fit(X, y).coef_, linear_model.Lasso(1e-3).fit(X, y).coef_) < 0.01 and tried


@pytest.mark.parametrize("seed", range(3))
def test_an_elastic_net_shares_weight_among_nearly_collinear_columns(seed):
    X, y = nearly_collinear(seed, 400, 300, noise=0.003)
    alpha = 1e-3 * np.abs(X.T @ y).max()
    found, exact = (LinearRegressor(alpha, l1_ratio=0.5, **own).fit(X, y).coef_ for own in ({}, {"tol": 1e-12}))
    slopes = (X - X.mean(0)).T @ (y - X @ exact) - alpha / 2 * exact
    assert_allclose(slopes[exact != 0], alpha / 2 * np.sign(exact[exact != 0]), rtol=1e-4)  # so it is the optimum
    assert distance(found, exact) < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_so_does_logistic_regression_with_one(seed):
    X, y = nearly_collinear(seed, 8000, 60, noise=0.01)
    found, exact = (LogisticRegression(0.01, l1_ratio=0.5, **own).fit(X, y > 0) for own in ({}, {"tol": 1e-12}))
    w = exact.coef_[0]
    slopes = 0.01 * X.T @ ((y > 0) - exact.predict_proba(X)[:, 1]) - w / 2
    assert_allclose(slopes[w != 0], np.sign(w[w != 0]) / 2, rtol=1e-4)
    assert distance(found.coef_, exact.coef_) < 0.03


def test_a_weak_l1_penalty_on_columns_of_many_scales_takes_few_steps():
    random = np.random.default_rng(0)
    X = (random.normal(size=(700, 400)) / np.arange(1, 401)) @ np.linalg.qr(random.normal(size=(400, 400)))[0]
    y = X @ random.normal(size=400) + random.normal(size=700) > 0
    assert LogisticRegression(200, l1_ratio=1).fit(X, y).n_iter_ < 50


def test_rare_words_do_not_cut_the_steps_of_l1_logistic_regression_short():
    random = np.random.default_rng(2)
    cells = np.repeat(np.arange(3000), 30), random.zipf(1.2, 90_000) % 10_000
    X = scipy.sparse.csr_array((np.ones(90_000), cells)).sign() / 30**0.5
    scores = X @ (6 * random.normal(size=X.shape[1]))
    y = scores - np.median(scores) + random.logistic(size=3000) > 0
    assert LogisticRegression(100, l1_ratio=1).fit(X, y).n_iter_ <= 15  # undamped steps need 19

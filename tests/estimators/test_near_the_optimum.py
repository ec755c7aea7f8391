"""Under default settings a fit's weights are within 3% of the optimum's, and its probabilities within 0.02.

The optimum is SciPy's, for losses that are written here a second time.
"""

import joblib
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import lsq_linear, minimize
from scipy.special import huber, log_softmax, softmax
from sklearn import linear_model
from sklearn.datasets import load_svmlight_file

from torchgd.estimators import LinearRegressor, LogisticRegression
from torchgd.formulas import losses
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.solvers.linear import solve

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def with_first_class(scores):
    return scores if scores.shape[1] > 1 else np.column_stack([np.zeros(len(scores)), scores])


def log_loss(scores, y):
    logarithms = log_softmax(with_first_class(scores), axis=1)
    true = y[:, None] == np.arange(logarithms.shape[1])
    return -logarithms[true].sum(), (np.exp(logarithms) - true)[:, -scores.shape[1] :]


def squared_hinge(scores, y):
    signs = np.where(y[:, None] == np.arange(y.max() + 1)[-scores.shape[1] :], 1, -1)
    shortfalls = np.maximum(1 - signs * scores, 0)
    return np.square(shortfalls).sum(), -2 * signs * shortfalls


def huber_loss(scores, y):
    return huber(1, scores - y[:, None]).sum(), np.clip(scores - y[:, None], -1, 1)


def optimum(loss, X, y, outputs, strength):
    X = X.astype(float)
    centre = np.ravel(X.mean(0))

    def parts(vector):
        weights = vector[outputs:].reshape(-1, outputs)
        return weights, vector[:outputs] - centre @ weights

    def value_and_gradient(vector):
        weights, bias = parts(vector)
        value, slopes = loss(X @ weights + bias, y)
        gradient = X.T @ slopes - np.outer(centre, slopes.sum(0)) + strength * weights
        return value + strength / 2 * np.square(weights).sum(), np.append(slopes.sum(0), gradient)

    options = {"ftol": 1e-11, "gtol": 1e-6, "maxiter": 5000}
    found = minimize(
        value_and_gradient, np.zeros((X.shape[1] + 1) * outputs), jac=True, method="L-BFGS-B", options=options
    )
    weights, bias = parts(found.x)
    return weights.T, bias


def drawn_features(family, random):
    if family == "dummies":
        return drawn_features("categories", random)[:, :120].toarray()
    if family == "categories":  # some of which few rows have
        levels = (60 ** random.random((3000, 6))).astype(int) + 60 * np.arange(6)
        return scipy.sparse.csr_array((np.ones(levels.size), levels.ravel(), np.arange(0, levels.size + 1, 6)))
    rows, features = {"small": (300, 10), "table": (6000, 40), "embeddings": (1200, 200)}[family]
    X = random.normal(size=(rows, features))
    X += random.choice([0, 0.3, 1]) * random.normal(size=(rows, 4)) @ random.normal(size=(4, features))
    if family == "embeddings":
        return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
    return X / X.std(0)


def in_shards(X, y, outputs):
    parts = [(X[start::3], y[start::3], None) for start in range(3)]
    return Rows(parts.__getitem__, 3, X.shape[1], outputs)


def assert_near(found, best, X, probabilities):
    error = np.linalg.norm(found[0] - best[0]) / np.linalg.norm(best[0])
    assert error <= 0.03
    if probabilities:
        ours, expected = (softmax(with_first_class(X @ weights.T + bias), axis=1) for weights, bias in (found, best))
        assert np.abs(ours - expected).max() <= 0.02


@pytest.mark.parametrize("signal", [0.15, 4])
@pytest.mark.parametrize("family", ["small", "table", "embeddings", "categories", "dummies"])
@pytest.mark.parametrize("name", ["logistic", "softmax", "squared hinge", "huber"])
def test_drawn_problems_in_memory_and_in_shards(name, family, signal):
    random = np.random.default_rng([len(name), len(family), int(signal)])
    X, outputs = drawn_features(family, random), 3 if name == "softmax" else 1
    scores = X @ random.normal(size=(X.shape[1], max(2, outputs)))
    scores = signal * (scores - scores.mean(0)) / scores.std(0) + random.gumbel(size=scores.shape)
    y = scores[:, 0] if name == "huber" else scores.argmax(1)
    ours, theirs = {
        "logistic": (losses.LOGISTIC, log_loss),
        "softmax": (losses.SOFTMAX, log_loss),
        "squared hinge": (losses.SQUARED_HINGE, squared_hinge),
        "huber": (losses.huber(1.0), huber_loss),
    }[name]
    strength = random.choice([0.1, 1.0])
    best = optimum(theirs, X, y, outputs, strength)
    for rows in (MemoryRows(X, y, outputs), in_shards(X, y, outputs)):
        solution = solve(Objective(ours, Penalty(strength)), rows)
        assert solution.converged
        assert_near(solution.found, best, X, probabilities=theirs is log_loss)


@pytest.mark.parametrize("labels", ["weak", "strong", "periodic"])
def test_many_rows_whose_sample_may_give_a_start(labels):
    """With the periodic labels, the sample has no row of one class."""
    random = np.random.default_rng(0)
    X = random.normal(size=(70_000, 8))
    y = 1 * (random.logistic(size=len(X)) < X.sum(1) * (0.02 if labels == "weak" else 1))
    if labels == "periodic":
        y[1::7] = 2
    model = LogisticRegression().fit(X, y)
    assert_near((model.coef_, model.intercept_), optimum(log_loss, X, y, len(model.coef_), 1.0), X, probabilities=True)
    if labels == "strong":
        assert model.n_iter_ <= 4


def test_a_row_of_a9a_with_rare_features_gets_its_probability(public_data):
    X, y = load_svmlight_file(public_data / "libsvm/a9a")
    for form in (X, X.toarray()):
        assert LogisticRegression().fit(form, y).predict_proba(X[15365])[0, 1] == pytest.approx(0.474, abs=0.02)


@pytest.mark.parametrize("rows", [300, 20_000])
@pytest.mark.parametrize("wild", [9_999_999_999, -1e30])
def test_one_wild_target_does_not_hide_the_gap_of_a_huber_fit(rows, wild):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, 20))
    truth = X @ random.normal(size=20) + 10
    y = truth + random.normal(size=rows)
    y[0] = np.sign(wild) * 100
    tame = LinearRegressor(loss="huber").fit(X, y)
    y[0] = wild
    model = LinearRegressor(loss="huber").fit(X, y)
    assert model.predict(X) == pytest.approx(tame.predict(X), abs=0.05)
    assert model.score(X, truth) > 0.99


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_partial_fit_goes_on_after_a_read_only_load(tmp_path, form):
    random = np.random.default_rng(0)
    X, y = form(random.normal(size=(60, 3))), random.normal(size=60)
    model = LinearRegressor().partial_fit(X, y)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    np.testing.assert_array_equal(loaded.partial_fit(X, y).coef_, model.partial_fit(X, y).coef_)


def test_a_few_of_many_classes_do_not_hold_back_the_steps_of_all():
    random = np.random.default_rng(0)
    y = np.arange(3000) % 150
    mixing = random.normal(size=(64, 64)) / np.sqrt(np.arange(1, 65))[:, None]
    X = (random.normal(size=(150, 64))[y] + random.normal(size=(3000, 64))) @ mixing
    assert LogisticRegression().fit(X.astype(np.float32), y).n_iter_ < 35


def test_the_few_rows_of_a_rare_feature_get_their_probabilities():
    """They hardly show in the objective, and are the last to settle."""
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(size=(100_000, 3)), np.zeros(100_000)])
    y = 1 * (random.logistic(size=len(X)) < X.sum(1))
    X[1:3], y[1:3] = [0, 0, 0, 3], 1
    model = LogisticRegression(C=100).fit(X, y)
    assert model.predict_proba(X[1:2])[0, 1] == pytest.approx(0.997, abs=0.02)  # where 6·(1 − p)·C is the weight


@pytest.mark.parametrize("seed", range(3))
def test_nearly_collinear_columns_get_their_weights(seed):
    """The directions between them hardly show in the objective."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(1500, 1)) + 3e-4 * random.normal(size=(1500, 150))
    y = (X[:, :1] * [1, -1, 1, -1] + random.gumbel(size=(1500, 4))).argmax(1)
    best = linear_model.LogisticRegression(solver="newton-cg", tol=1e-11).fit(X, y)
    model = LogisticRegression().fit(X, y)
    assert_near((model.coef_, model.intercept_), (best.coef_, best.intercept_), X, probabilities=True)


def softmax_optimum(X, y, C):
    """By SciPy's Newton method with a trust region, in coordinates in which collinear columns are no harder."""
    X = X.astype(float)
    left, sizes, right = np.linalg.svd(X - X.mean(0), full_matrices=False)
    scales = (sizes**2 + 1 / C) ** -0.5
    A = np.column_stack([left * sizes * scales, np.full(len(X), len(X) ** -0.5)])
    ridge = np.append(scales**2 / C, 0)[:, None]

    def value_and_gradient(vector):
        model = vector.reshape(len(ridge), -1)
        value, slopes = log_loss(A @ model, y)
        return value + np.sum(ridge * model**2) / 2, (A.T @ slopes + ridge * model).ravel()

    def hessian_times(vector, direction):
        model, step = vector.reshape(len(ridge), -1), direction.reshape(len(ridge), -1)
        p, changes = softmax(A @ model, axis=1), A @ step
        return (A.T @ (p * (changes - np.sum(p * changes, 1, keepdims=True))) + ridge * step).ravel()

    start = np.zeros(len(ridge) * (y.max() + 1))
    found = minimize(value_and_gradient, start, jac=True, hessp=hessian_times, method="trust-ncg", tol=1e-8 / C)
    model = found.x.reshape(len(ridge), -1)
    weights = (model[:-1].T * scales) @ right
    return weights, model[-1] / len(X) ** 0.5 - weights @ X.mean(0)


def collinear_problem(seed, rows, features, classes, factors, noise):
    """A few factors make up nearly all of every column, and say little of the classes."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, factors)) @ random.normal(size=(factors, features)) / factors**0.5
    X += noise * random.normal(size=X.shape)
    scores = X @ random.normal(size=(features, classes))
    return X, (0.15 * scores / scores.std(0) + random.gumbel(size=scores.shape)).argmax(1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("rows", "features", "classes", "factors", "noise", "C"),
    [
        pytest.param(4000, 60, 6, 1, 1e-4, 10, id="the error shows only in the next step"),
        pytest.param(200, 1200, 4, 5, 3e-3, 0.01, id="the preconditioner misses the flat directions"),
        pytest.param(1500, 150, 6, 5, 5e-4, 1, id="float32 stalls"),
    ],
)
def test_softmax_on_nearly_collinear_columns_gets_its_weights(rows, features, classes, factors, noise, C, seed):
    X, y = collinear_problem(seed, rows, features, classes, factors, noise)
    best = softmax_optimum(X, y, C)
    for source in (MemoryRows(X, y, classes), in_shards(X, y, classes)):
        solution = solve(Objective(losses.SOFTMAX, Penalty(1 / C)), source)
        assert solution.converged
        assert_near(solution.found, best, X, probabilities=True)


@pytest.mark.parametrize("seed", range(2))
def test_float32_columns_that_nearly_repeat_get_their_weights_under_a_slight_penalty(seed):
    X, y = collinear_problem(seed, 3000, 200, classes=4, factors=100, noise=1e-4)
    model = LogisticRegression(C=1e4).fit(X.astype(np.float32), y)
    assert_near((model.coef_, model.intercept_), softmax_optimum(X.astype(np.float32), y, 1e4), X, probabilities=True)


@pytest.mark.parametrize(("rows", "features", "classes"), [(80, 900, 3), (80, 900, 6), (150, 120, 5)])
def test_softmax_converges_on_unscaled_columns_with_few_rows(rows, features, classes):
    X, y = collinear_problem(0, rows, features, classes, factors=1, noise=0.01)
    X *= 10 ** np.random.default_rng(0).uniform(-3, 3, features)
    model = LogisticRegression(C=10).fit(X, y)
    assert model.n_iter_ < 200
    assert_near((model.coef_, model.intercept_), softmax_optimum(X, y, 10), X, probabilities=True)


def test_huber_converges_on_wide_unscaled_rows():
    random = np.random.default_rng(0)
    X = random.normal(size=(140, 900))
    y = X.sum(1) / 30 + random.standard_t(2, len(X))
    X *= 10 ** random.uniform(-3, 3, 900)
    model = LinearRegressor(1.0, loss="huber", fit_intercept=False).fit(X, y)
    factor = np.linalg.cholesky(X @ X.T + np.eye(len(X)))  # the dual is least squares within a box
    slopes = lsq_linear(factor.T, np.linalg.solve(factor, y), (-model.delta_, model.delta_), method="bvls").x
    assert_near((model.coef_, 0), (slopes @ X, 0), X, probabilities=False)

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, RidgeClassifier

from torchgd.estimators import AdalineClassifier, LinearRegressor
from torchgd.matrix import gram
from torchgd.solvers.least_squares import direct

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
EXACT = ["normal", "newton", "cg", "coordinate"]
GRADIENT = ["sgd", "sgdm", "adagrad"]


def oracle(X, Y, weights, alpha, intercept):
    """The shortest minimiser, by NumPy's SVD."""
    means = [np.average(data, 0, weights) * intercept for data in (X, Y)]
    A = np.vstack([(X - means[0]) * np.sqrt(weights)[:, None], np.sqrt(alpha) * np.eye(X.shape[1])])
    w = np.linalg.lstsq(A, np.pad((Y - means[1]) * np.sqrt(weights)[:, None], ((0, X.shape[1]), (0, 0))), rcond=1e-12)[
        0
    ]
    return w.T, means[1] - means[0] @ w


@pytest.mark.parametrize("solver", ["auto", *EXACT, *GRADIENT])
def test_a_line_far_from_the_origin(solver):
    x = np.arange(100, 1100, 10)[:, None]
    model = LinearRegressor(solver=solver, random_state=0).fit(x, 2 * x[:, 0] + 1)
    assert (model.coef_[0], model.intercept_) == approx((2, 1), abs=1e-9 if solver not in GRADIENT else 0.01)


@pytest.mark.parametrize("solver", ["normal", "newton"])
def test_the_worked_example_in_one_step(solver):
    model = AdalineClassifier(solver=solver).fit([[1], [2], [6], [8], [10]], [-1, -1, 1, 1, 1])
    assert (model.intercept_[0], model.coef_[0, 0]) == approx((-1.22297297, 0.26351351), abs=5e-9)
    assert model.history_.loss == approx([0.3445945946], abs=5e-11)


@pytest.mark.parametrize("solver", ["auto", *EXACT[2:], *GRADIENT])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_california_housing_unscaled(public_data, solver, form):
    table = pd.read_csv(public_data / "tables/california_housing.csv").dropna()
    y, X = table.pop("median_house_value"), form(pd.get_dummies(table).to_numpy(float))
    score = LinearRegressor(solver=solver, random_state=0).fit(X, y).score(X, y)
    assert score >= 0.64 if solver in GRADIENT else score == approx(0.6465, abs=5e-5)


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(1, 2), (6, 20), (9, 5), (60, 4)]),
    alpha=st.sampled_from([0, 1e-9, 2.0]),
    intercept=st.booleans(),
    degenerate=st.booleans(),
    weighted=st.booleans(),
    form=st.sampled_from([np.asarray, scipy.sparse.csr_array]),
)
def test_the_shortest_minimiser_at_any_shape(seed, shape, alpha, intercept, degenerate, weighted, form):
    rng = np.random.default_rng(seed)
    X, Y = (rng.normal(size=shape) + 1) * 10 ** rng.uniform(-1, 1, shape[1]), rng.normal(size=(shape[0], 2))
    if degenerate:
        X = np.column_stack([X, 3 * X[:, 0], X[:, 0] - X[:, 1], np.zeros(len(X)), np.full(len(X), 0.1)])
    weights = (1 + np.arange(len(X))) % 3 if weighted else np.ones(len(X))
    model = LinearRegressor(alpha, fit_intercept=intercept).fit(form(X), Y, weights if weighted else None)
    coefficients, intercepts = oracle(X, Y, weights, alpha, intercept)
    assert_allclose(model.coef_, coefficients, atol=1e-5)
    assert_allclose(model.intercept_, intercepts, atol=1e-5)
    objective = (weights @ np.square(model.predict(X) - Y)).sum() / 2 + alpha / 2 * np.square(model.coef_).sum()
    assert model.history_.loss == approx([objective], abs=1e-8)


@pytest.mark.parametrize("solver", [*EXACT, *GRADIENT])
@pytest.mark.parametrize("intercept", [True, False])
def test_every_solver_minimises_ridges_objective(rng, solver, intercept):
    X = rng.normal(size=(500, 4)) * [0.01, 1, 100, 1] + [0, 3, 0, -1]
    Y, weights = X @ rng.normal(size=(4, 2)) / 100 + rng.normal(size=(500, 2)) + X[:, :1] * 100, rng.uniform(0, 2, 500)
    options = {"alpha": 30.0, "fit_intercept": intercept}
    tol = 1e-4 if solver in GRADIENT else 1e-10
    model, ridge = LinearRegressor(solver=solver, tol=tol, random_state=0, **options), Ridge(**options)
    values = [
        (weights @ np.square(m.fit(X, Y, weights).predict(X) - Y)).sum() / 2 + 15 * np.square(m.coef_).sum()
        for m in (model, ridge)
    ]
    assert values[0] == approx(values[1], rel=1e-3 if solver in GRADIENT else 1e-10)
    assert model.history_.loss[-1] == approx(values[0])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("outputs", [1, 3, 5])
def test_conjugate_gradients_on_threads_and_in_groups(rng, form, outputs):
    X, Y, weights = rng.normal(size=(9000, 37)) + 2, rng.normal(size=(9000, outputs)), np.arange(9000) % 3
    Y[:, 1:2] = 7  # this output is done before it begins
    model = LinearRegressor(3.0, solver="cg", tol=1e-10).fit(form(X), Y, weights)
    for found, expected in zip((model.coef_, model.intercept_), oracle(X, Y, weights, 3.0, True), strict=True):
        assert_allclose(found, expected, atol=1e-9)


def test_adaline_is_ridge_classifier(three_classes):
    model, expected = AdalineClassifier(2.0).fit(*three_classes), RidgeClassifier(2.0).fit(*three_classes)
    assert_allclose(model.decision_function(three_classes[0]), expected.decision_function(three_classes[0]))


def test_columns_too_alike_for_the_normal_equations():
    x = np.linspace(1, 2, 200)
    X, expected = np.vander(x, 9)[:, :-1], np.arange(1.0, 9)
    assert_allclose(LinearRegressor().fit(X, X @ expected + 3).coef_, expected, atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "cg", "coordinate", "adagrad"])
def test_float32_offset_by_a_million(rng, solver):
    far = (rng.normal(size=(500, 3)) + 1e6).astype(np.float32)
    y = (far - 1e6) @ [1.0, -2, 3]
    model = LinearRegressor(solver=solver, random_state=0).fit(far, y)
    assert_allclose(model.coef_, [1, -2, 3], atol=1e-3)
    assert_allclose(model.predict(far), y, atol=1e-2)


@pytest.mark.parametrize("faint", [0, 1e-3])
@pytest.mark.parametrize("shape", [(3000, 30), (30, 300)])
def test_float32_products_are_used_only_where_they_resolve_the_answer(rng, monkeypatch, shape, faint):
    monkeypatch.setattr(direct, "FLOAT32_WORK", 0)
    X = rng.normal(size=shape).astype(np.float32)
    X[:, 1] = X[:, 0] + np.float32(faint) * X[:, 1]
    Y = X.astype(float) @ rng.normal(size=(shape[1], 1))
    assert_allclose(
        LinearRegressor().fit(X, Y).coef_, oracle(X.astype(float), Y, np.ones(len(X)), 0, True)[0], atol=1e-4
    )


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 3, 10, 13, 25])
def test_many_float32_rows_are_scored_in_float64(rng, form, classes):
    X = (rng.random((25_000, 23)) + 1e4).astype(np.float32)
    model = AdalineClassifier().fit(X[:100], np.arange(100) % classes)
    scores = X.astype(float) @ model.coef_.T + model.intercept_
    assert_allclose(model.decision_function(form(X)), scores.squeeze(), atol=1e-9)
    assert np.array_equal(model.predict(form(X)), scores.argmax(1) if classes > 2 else scores[:, 0] > 0)
    X[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.predict(form(X))


def test_a_million_sparse_features_with_one_huge_column(rng):
    X = scipy.sparse.random_array((3000, 10**6), density=1e-5, format="csr", rng=0)
    X = scipy.sparse.hstack([X, 1e8 + 1e6 * rng.normal(size=(3000, 1))], "csr")
    y = rng.normal(size=3000) + X[:, [-1]].toarray()[:, 0] * 1e-6
    model = LinearRegressor(0.1, tol=1e-9).fit(X, y)
    errors = y - model.predict(X)
    assert model.history_.engine == "cg" and abs(errors.mean()) < 1e-6
    assert_allclose((X.T @ errors)[:-1], 0.1 * model.coef_[:-1], atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "cg", "coordinate"])
@pytest.mark.parametrize(("x_size", "y_size"), [(1e100, 1), (1e100, 1e100), (1e-100, 1), (1, 1e-200)])
def test_the_size_of_the_numbers_does_not_matter(rng, solver, x_size, y_size):
    X = rng.normal(size=(50, 3)) + 1
    model = LinearRegressor(solver=solver, tol=1e-9).fit(X * x_size, (X @ [1, 2, 3] + 4) * y_size)
    assert [*model.coef_ * x_size / y_size, model.intercept_ / y_size] == approx([1, 2, 3, 4])


def test_numbers_without_a_square_are_refused(three_classes):
    X, y = three_classes
    with pytest.raises(ValueError, match="X is too small to square"):
        LinearRegressor().fit(X * 1e-170, y)
    with pytest.raises(ValueError, match=r"y contains .* too large to square"):
        LinearRegressor().fit(X, y * 1e200)


def test_columns_that_are_zero_in_most_blocks(rng):
    X = rng.normal(size=(2000, 260)) * (rng.random((2000, 260)) < np.geomspace(1e-5, 1, 260))
    y = rng.normal(size=2000)
    assert_allclose(LinearRegressor(1.0).fit(X, y).coef_, Ridge(1.0).fit(X, y).coef_, atol=1e-9)


@pytest.mark.parametrize("solver", ["cg", "coordinate", "sgd"])
def test_stopping_short_says_so(rng, solver):
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        LinearRegressor(solver=solver, max_iter=2).fit(rng.normal(size=(50, 9)).cumsum(1), rng.normal(size=50))


@pytest.mark.parametrize("intercept", [True, False])
def test_narrow_rows_in_several_blocks_are_centred(rng, intercept):
    rows = 3 * gram.BLOCK_ELEMENTS // 7
    X = rng.normal(5, 1, (rows, 7))
    y = X @ rng.normal(size=(7, 2)) + rng.normal(3, 1, (rows, 2))
    ours, ridge = (kind(2.0, fit_intercept=intercept).fit(X, y) for kind in (LinearRegressor, Ridge))
    assert_allclose(ours.predict(X[:300]), ridge.predict(X[:300]), rtol=1e-9)


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_small_effects_beside_a_huge_one_are_fitted_too(rng, solver):
    shop, net = rng.integers(500, size=20_000), rng.lognormal(7, 1.5, 20_000)
    y = 1.2 * net + rng.uniform(0, 20, 500)[shop] + 0.1 * rng.normal(size=20_000)
    X = scipy.sparse.hstack([net[:, None], scipy.sparse.eye(500, format="csr")[shop]], "csr")
    assert np.std(LinearRegressor(solver=solver).fit(X, y).predict(X) - y) < 0.1


def test_a_rounded_copy_of_a_column_is_not_fitted_to_its_rounding():
    celsius = np.array([10, 20, 40, 50, 80]) / 3
    model = LinearRegressor().fit(np.column_stack([celsius, 1.8 * celsius + 32]).round(6), [7, 13, 27, 33, 53])
    assert model.predict([[10.3, 50.5]]) == approx(20.6, abs=0.1)


def test_a_small_difference_between_whole_numbers_is_kept(rng):
    start, duration = rng.integers(10**9, 2 * 10**9, 50), rng.integers(100, size=50)
    assert LinearRegressor().fit(np.column_stack([start, start + duration]), duration).coef_ == approx([-1, 1])


@pytest.mark.parametrize("options", [*({"solver": solver} for solver in EXACT), {"loss": "huber"}, {"l1_ratio": 1}])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_column_that_varies_by_rounding_alone_is_constant(options, form):
    X = form([[1, 0.3], [2, 0.1 + 0.2], [3, 0.3], [4, 0.1 + 0.2]])
    model = LinearRegressor(1e-3 * ("l1_ratio" in options), **options).fit(X, [2.1, 3.9, 6.1, 7.9])
    assert model.predict([[3, 0.31]]) == approx(6, abs=0.1)

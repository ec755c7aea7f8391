import tracemalloc
import warnings
from math import inf

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, LinearSVC

from torchgd.estimators import CollapsedWeightsWarning, InseparableError, LinearSVMClassifier, LinearSVMClassifierCV

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def signs(model, y):
    return np.where(y == model.classes_[-len(model.coef_) :, None], 1.0, -1.0)


def primal(model, X, y, weights=1):
    slack = np.maximum(0, 1 - signs(model, y) * ((X @ model.coef_.T).T + model.intercept_[:, None]))
    return np.square(model.coef_).sum() / 2 + model.C * (weights * slack ** (1 if model.loss == "hinge" else 2)).sum()


def dual(model, X, y):
    """The dual value of the model's coefficients, once they are shown to be feasible."""
    alpha = model.dual_coef_ * signs(model, y[model.support_])
    assert alpha.min(initial=0) >= 0 and (model.loss != "hinge" or alpha.max(initial=0) <= model.C)
    assert not model.fit_intercept or np.abs(model.dual_coef_.sum(1)).max() <= 1e-12 * alpha.sum()
    softness = 0 if model.loss == "hinge" else np.square(alpha).sum() / (4 * model.C)
    return alpha.sum() - np.square(model.dual_coef_ @ X[model.support_]).sum() / 2 - softness


@pytest.mark.parametrize("solver", ["auto", "dual", "newton"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_heart_scale_has_libsvms_values(heart, solver, form):
    X, y = heart
    model = LinearSVMClassifier(loss="hinge", solver=solver, tol=1e-10).fit(form(X), y)
    assert primal(model, X, y) == approx(92.473375, abs=5e-7) and model.intercept_[0] == approx(1.049098, abs=5e-6)
    assert (len(model.support_), model.score(X, y)) == (101, 229 / 270)


@pytest.mark.parametrize("solver", ["dual", "newton", "adagrad"])
def test_the_gap_is_a_true_bound_after_every_iteration(heart, solver):
    warnings.simplefilter("ignore", ConvergenceWarning)
    for iterations in range(1, 12):
        model = LinearSVMClassifier(loss="hinge", solver=solver, tol=0, max_iter=iterations, random_state=0).fit(*heart)
        low, high = dual(model, *heart), primal(model, *heart)
        assert low - 5e-7 <= 92.473375 <= high + 5e-7
        assert model.duality_gap_ == approx(1 - low / high, abs=1e-10) and model.history_.loss[-1] == approx(high)


def test_unscaled_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    assert primal(LinearSVMClassifier(loss="hinge", tol=1e-9).fit(X, y), X, y) == approx(48.87573, abs=5e-6)
    with pytest.warns(ConvergenceWarning, match="after 5 iterations with a duality gap"):
        LinearSVMClassifier(loss="hinge", solver="dual", max_iter=5).fit(X, y)


@pytest.mark.parametrize("C", [1, 1e12, inf])
def test_two_pairs_far_from_the_origin(C):
    model = LinearSVMClassifier(C, loss="hinge").fit([[100], [101], [103], [104]], [-1, -1, 1, 1])
    assert (model.coef_[0, 0], model.intercept_[0], model.margin_width_[0]) == approx((1, -102, 2))
    assert model.support_.tolist() == [1, 2] and model.dual_coef_[0] == approx([-0.5, 0.5])


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(12, 30), (40, 1), (200, 6)]),
    C=st.sampled_from([1e-4, 1.0, 1e4]),
    loss=st.sampled_from(["hinge", "squared_hinge"]),
    decades=st.sampled_from([0, 3]),
    intercept=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:The weights of class")
def test_any_scale_is_solved_with_a_proof(seed, shape, C, loss, decades, intercept):
    rng = np.random.default_rng(seed)
    y = np.arange(shape[0]) % 3
    X = rng.normal(size=shape) + rng.normal(size=(3, shape[1]))[y] + 3 * rng.normal(size=shape[1])
    X *= 10 ** rng.uniform(-decades, decades, shape[1])
    model = LinearSVMClassifier(C, loss=loss, fit_intercept=intercept, tol=1e-6).fit(X, y)
    assert -1e-8 < 1 - dual(model, X, y) / primal(model, X, y) <= 1.01e-6


@pytest.mark.parametrize("case", ["degenerate columns", "sorted", "imbalanced"])
@pytest.mark.filterwarnings("ignore:The weights of class")
def test_awkward_data_reaches_the_optimum_by_default(rng, case):
    y = np.arange(3003) < (3 if case == "imbalanced" else 1500)
    y = y if case == "sorted" else rng.permutation(y)
    X = rng.normal(size=(3003, 3)) + 2 * y[:, None]
    if case == "degenerate columns":
        X = np.column_stack([X, X[:, 0], np.zeros(3003), np.full(3003, 7.0)])
    model, oracle = LinearSVMClassifier(loss="hinge").fit(X, y), SVC(kernel="linear", tol=1e-7).fit(X, y)
    assert_allclose(model.coef_, oracle.coef_, atol=1e-4)
    assert model.intercept_ == approx(oracle.intercept_, abs=1e-4)


def test_the_squared_hinge_with_weights_has_scipys_minimum(three_classes, rng):
    X, y, weights = three_classes[0], three_classes[1] == 0, rng.uniform(0, 3, 120)

    def objective(v):
        return v[1:] @ v[1:] / 2 + 0.3 * weights @ np.maximum(0, 1 - (2 * y - 1) * (X @ v[1:] + v[0])) ** 2

    expected = minimize(objective, np.zeros(6), jac="3-point", tol=1e-10).x
    for solver in ("newton", "dual"):
        model = LinearSVMClassifier(0.3, solver=solver).fit(X, y, sample_weight=weights)
        assert_allclose([*model.intercept_, *model.coef_[0]], expected, atol=1e-5)


def test_without_an_intercept_it_is_linear_svc(three_classes):
    expected = LinearSVC(fit_intercept=False, tol=1e-10).fit(*three_classes)
    model = LinearSVMClassifier(fit_intercept=False).fit(*three_classes)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert not model.intercept_.any()


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_float32_offset_by_a_million(three_classes, form):
    far = (three_classes[0] + 1e6).astype(np.float32)
    near, y = far - np.float32(1e6), three_classes[1]
    model, expected = (LinearSVMClassifier(loss="hinge").fit(form(X), y) for X in (far, near))
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.decision_function(form(far)), expected.decision_function(near), atol=1e-5)


@pytest.mark.parametrize("solver", ["sgd", "sgdm", "adagrad"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_gradient_solvers_minimise_the_objective_of_the_raw_features(rng, solver, form):
    Z = rng.normal(size=(1000, 4))
    X, y = Z * [1e-3, 0.05, 1, 1e3] + [0, 5, -1e4, 0], Z.sum(1) + rng.normal(size=1000) > 0
    model = LinearSVMClassifier(loss="hinge", solver=solver, random_state=0).fit(form(X), y)
    assert 1 <= primal(model, X, y) / primal(LinearSVMClassifier(loss="hinge").fit(X, y), X, y) <= 1 / 0.99


def test_stalled_ascent_hands_over_to_newton(rng):
    X = scipy.sparse.random_array((600, 900), density=0.05, format="csr", rng=0).multiply(np.geomspace(0.1, 1e3, 900))
    y = rng.integers(2, size=600)
    model = LinearSVMClassifier(tol=1e-4, random_state=0).fit(X, y)
    assert 1 - dual(model, X.toarray(), y) / primal(model, X, y) <= 1e-4
    with pytest.warns(ConvergenceWarning):
        LinearSVMClassifier(tol=1e-4, solver="dual", max_iter=model.n_iter_).fit(X, y)


def test_a_hard_margin(heart):
    X, y = load_breast_cancer(return_X_y=True)  # separable, by 1e-7 of its spread
    model = LinearSVMClassifier(inf).fit(X, y)
    assert ((2 * y - 1) * model.decision_function(X)).min() == approx(1) and model.duality_gap_ < 1e-6
    for X, y in (
        heart,
        ([[1.0], [1.0]], [0, 1]),
        (scipy.sparse.eye(2000).tocsr()[[0, *range(2000)]], np.arange(2001) % 2),
    ):
        with pytest.raises(InseparableError, match="not separable"):
            LinearSVMClassifier(inf).fit(X, y)
    with pytest.raises(ValueError, match="needs a finite C"):
        LinearSVMClassifier(inf, solver="sgd").fit([[0], [1]], [0, 1])


def test_outlier_filtering_drops_flipped_rows_within_its_budget(rng):
    X = rng.normal(size=(200, 2))
    X[:, 0] += np.sign(X[:, 0])
    y, flipped = X[:, 0] > 0, [3, 50, 120, 199]
    y[flipped] ^= True
    model = LinearSVMClassifier(inf, outlier_fraction=0.1).fit(X, y)
    assert model.outliers_.tolist() == flipped
    assert_allclose(model.coef_, LinearSVMClassifier(inf).fit(np.delete(X, flipped, 0), np.delete(y, flipped)).coef_)
    assert len(LinearSVMClassifier(outlier_fraction=0.01).fit(X, y).outliers_) == 2
    with pytest.raises(InseparableError):
        LinearSVMClassifier(inf, outlier_fraction=0.01).fit(X, y)


def test_a_class_among_the_others_collapses_under_the_hinge_and_says_so():
    X, y = np.repeat([[-1.0], [0], [1]], 10, 0), np.repeat(["left", "middle", "right"], 10)
    with pytest.warns(CollapsedWeightsWarning, match="class 'middle' collapsed"):
        assert LinearSVMClassifier(loss="hinge").fit(X, y).coef_[1, 0] == approx(0, abs=1e-6)


@pytest.mark.parametrize(("outputs", "features"), [(1, 10**6), (17, 10**6), (1000, 3000)])
def test_wide_sparse_data_and_many_classes(outputs, features):
    X = scipy.sparse.random_array((2000, features), density=8 / features, format="csr", dtype=np.float32, rng=0)
    y = np.arange(2000) % max(outputs, 2)
    LinearSVMClassifier().fit(X[:50], y[:50])  # compiles
    tracemalloc.start()
    model = LinearSVMClassifier(10).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.coef_.shape == (outputs, features) and model.score(X, y) > 0.98
    assert peak < 4 * model.coef_.nbytes + 20e6


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_no_float64_copy_is_made(rng, dtype):
    X, y = rng.integers(2, size=(20_000, 100)).astype(dtype), np.arange(20_000) % 2
    X[:, 0] = y
    LinearSVMClassifier().fit(X[:2000], y[:2000]).predict(X)
    tracemalloc.start()
    assert LinearSVMClassifier(0.01).fit(X, y).score(X, y) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * X.size * 0.8


def test_threads_change_nothing(threads, rng):
    X, y, found = scipy.sparse.random_array((3000, 5000), density=0.004, format="csr", rng=0), np.arange(3000) % 5, []
    for count in (1, 2):
        threads(count)
        found.append(LinearSVMClassifier(random_state=3).fit(X, y).coef_)
    assert np.array_equal(*found)


@pytest.mark.parametrize("scoring", [None, make_scorer(f1_score, average="macro")])
@pytest.mark.parametrize("options", [{}, {"loss": "hinge", "class_weight": "balanced"}])
@pytest.mark.filterwarnings("ignore:The weights of class")
def test_cross_validation_is_a_grid_search(scoring, options):
    X, y = (data[30:] for data in load_iris(return_X_y=True))
    X, Cs = X + np.random.default_rng(0).normal(0, 0.2, X.shape), [100.0, 0.03, 1.0]
    model = LinearSVMClassifierCV(Cs, cv=4, scoring=scoring, **options).fit(X, y)
    search = GridSearchCV(LinearSVMClassifier(**options), {"C": sorted(Cs)}, cv=4, scoring=scoring).fit(X, y)
    assert_allclose(model.scores_.mean(0), search.cv_results_["mean_test_score"])
    assert search.best_params_ == {"C": model.C_} and model.duality_gaps_.max() < 1e-9
    assert_allclose(model.coef_, search.best_estimator_.coef_)


@pytest.mark.parametrize("intercept", [True, False])
def test_tall_sparse_data_is_solved_by_passes_and_still_has_a_proof(monkeypatch, rng, intercept):
    monkeypatch.setattr("torchgd.solvers.linear.TALL", 0)
    X = scipy.sparse.random_array((20_000, 300), density=0.03, format="csr", rng=0)
    y = X @ rng.normal(size=300) > rng.normal(size=20_000)
    model = LinearSVMClassifier(fit_intercept=intercept).fit(X, y)
    assert model.history_.engine == "lbfgs" and 0 < model.duality_gap_ <= 0.01
    assert model.duality_gap_ == approx(1 - dual(model, X.toarray(), y) / primal(model, X, y), abs=1e-9)


def test_a_large_table_with_few_rows_and_two_classes_is_solved_in_a_few_iterations():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 20_000), np.float32)
    model = LinearSVMClassifier().fit(X, X @ rng.normal(size=20_000) > 0)
    assert model.n_iter_ < 20 and model.duality_gap_ <= model.tol

import pickle
import subprocess
import sys
import tracemalloc
from math import inf, isnan

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchgd.estimators import InseparableError, KernelSVMClassifier, LinearSVMClassifier
from torchgd.nn import space
from torchgd.solvers.svm import kernel_choice

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks([KernelSVMClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def bounds(model, X, y):
    """The dual and the primal value of an RBF model, from scikit-learn's kernel in float64."""
    signs = np.where(y == model.classes_[-len(model.intercept_) :, None], 1.0, -1.0)
    alpha = model.dual_coef_ * signs[:, model.support_]
    assert alpha.min() >= 0 and alpha.max() <= model.C * (1 + 1e-9)
    assert np.abs(model.dual_coef_.sum(1)).max() <= 1e-10 * alpha.sum()
    sums = model.dual_coef_ @ rbf_kernel(model.support_vectors_.astype(float), X.astype(float), model.gamma_)
    norm = (sums[:, model.support_] * model.dual_coef_).sum()
    return alpha.sum() - norm / 2, norm / 2 + model.C * (1 - signs * (sums + model.intercept_[:, None])).clip(0).sum()


def rings(rng, rows):
    X = rng.normal(size=(rows, 3))
    return X, np.digitize(np.linalg.norm(X, axis=1) + 0.1 * rng.normal(size=rows), [1.2, 1.9])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_heart_scale_has_libsvms_values(heart, form):
    X, y = heart
    model = KernelSVMClassifier(gamma=1 / 13, tol=1e-9).fit(form(X), y)
    assert bounds(model, form(X), y) == approx((100.877292, 100.877292), abs=1e-6)
    assert model.intercept_[0] == approx(-0.424508, abs=2e-6)
    assert (len(model.support_), model.score(form(X), y)) == (132, 234 / 270)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gamma": "auto", "class_weight": "balanced"},
        {"kernel": "linear"},
        {"kernel": "poly"},
        {"kernel": "poly", "degree": 2, "coef0": 1},
    ],
    ids=str,
)
def test_it_agrees_with_svc(heart, options):
    model, svc = KernelSVMClassifier(tol=1e-9, **options).fit(*heart), SVC(tol=1e-8, **options).fit(*heart)
    assert_allclose(model.decision_function(heart[0] / 2), svc.decision_function(heart[0] / 2), atol=1e-4)
    for name in ("support_", "n_support_", "support_vectors_", "dual_coef_"):
        assert_allclose(getattr(model, name), getattr(svc, name), atol=1e-3)


def test_several_classes_are_one_against_the_rest(rng):
    X, y = rings(rng, 150)
    expected = OneVsRestClassifier(SVC(C=3, tol=1e-8)).fit(X, y).decision_function(X)
    model = KernelSVMClassifier(3).fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(X), expected, atol=1e-4)


@pytest.mark.parametrize("cache_size", [2000, 1], ids=["all in the pool", "support vectors outside it"])
def test_the_gap_is_a_true_bound_within_the_cache_size(rng, cache_size):
    X, y = rings(rng, 2500)
    KernelSVMClassifier().fit(X[:1100], y[:1100])  # compiles
    tracemalloc.start()
    model = KernelSVMClassifier(cache_size=cache_size, random_state=0).fit(X.astype(np.float32), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    low, high = bounds(model, X.astype(np.float32), y)
    assert 1 - low / high == approx(model.duality_gap_, abs=1e-5) and model.duality_gap_ <= model.tol
    assert len(model.support_) > 500 and peak < cache_size * 1e6 + 3e6


def test_large_coefficients_are_scored_to_three_digits(rng):
    X, y = rng.normal(size=(1300, 2)), np.arange(1300) % 2
    model = KernelSVMClassifier(100, random_state=0).fit(X, y)
    expected = model.dual_coef_[0] @ rbf_kernel(model.support_vectors_, X, model.gamma_) + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


def test_a_sketch_guides_the_search_and_has_no_part_in_the_answer(rng, monkeypatch):
    monkeypatch.setattr(space, "SKETCH_ROWS", 1200)
    sketches, sketch = [], space.Space.sketch
    monkeypatch.setattr(space.Space, "sketch", lambda *args: sketches.append(sketch(*args)) or sketches[-1])
    X, y = rings(rng, 1500)
    X = X @ rng.normal(size=(3, 300)) + 0.35 * rng.normal(size=(1500, 300))
    model = KernelSVMClassifier(tol=2e-3, random_state=0).fit(X, y)
    low, high = bounds(model, X, y)
    assert sketches[0].rows.shape[1] < 20 and 1 - low / high <= 2e-3


def test_wide_sparse_rows_give_the_dense_model(rng):
    X = scipy.sparse.random_array((150, 100_000), density=2e-4, format="csr", rng=0)
    X, y = scipy.sparse.hstack([X, np.eye(3)[np.arange(150) % 3]], "csr"), np.arange(150) % 3
    narrow = X[:, np.unique(X.indices)].toarray()
    scores = [
        KernelSVMClassifier(gamma=0.1).fit(rows[:100], y[:100]).decision_function(rows[100:]) for rows in (X, narrow)
    ]
    assert_allclose(*scores, atol=1e-7)
    assert KernelSVMClassifier().fit(X, y).gamma_ == approx(1 / (X.shape[1] * X.toarray().var()))


@pytest.mark.parametrize("rows", [150, 1500])
def test_far_from_the_origin_the_model_is_the_same(rng, rows):
    X, y = rings(rng, rows)
    near, far = (KernelSVMClassifier(tol=1e-3, random_state=0).fit(X + shift, y) for shift in (0, 1e6))
    assert far.gamma_ == approx(near.gamma_)
    assert_allclose(far.decision_function(X + 1e6), near.decision_function(X), atol=1e-6 if rows < 200 else 0.03)


@pytest.mark.parametrize(
    "options", [{"kernel": "sigmoid"}, {"kernel": "sigmoid", "gamma": 5, "coef0": -3, "C": 100}], ids=str
)
def test_the_sigmoid_kernel_ends_and_claims_no_gap(heart, options):
    model = KernelSVMClassifier(random_state=0, **options).fit(*heart)
    assert isnan(model.duality_gap_) and model.score(*heart) > SVC(**options).fit(*heart).score(*heart) - 0.05


@pytest.mark.parametrize("C", [1, 1e4, 1e8])
def test_duplicate_rows_with_opposite_labels(rng, C):
    X, y = rng.normal(size=(60, 2)), np.arange(60) % 2
    X[:, 0] += 4 * y
    X[1] = X[0]
    model = KernelSVMClassifier(C).fit(X, y)
    low, high = bounds(model, X, y)
    assert high >= 2 * C and low / high > 0.99 and model.score(X[2:], y[2:]) > 0.95
    with pytest.raises(InseparableError):
        KernelSVMClassifier(inf).fit(X, y)
    filtered = KernelSVMClassifier(inf, outlier_fraction=0.1).fit(X, y)
    assert {0, 1} & set(filtered.outliers_) and filtered.score(X[2:], y[2:]) > 0.95


def test_a_hard_margin_is_the_limit_of_a_huge_c(heart):
    hard, huge = (KernelSVMClassifier(C, tol=1e-6).fit(*heart).decision_function(heart[0]) for C in (inf, 1e12))
    assert (hard * heart[1]).min() == approx(1)
    assert_allclose(huge, hard, atol=1e-2)


@pytest.mark.parametrize("C", [1e4, 1e8])
def test_a_large_c_at_a_high_rank_takes_few_iterations(rng, monkeypatch, C):
    monkeypatch.setattr(kernel_choice, "_factor", lambda space, most: None)
    X, y = rng.normal(size=(500, 4)), np.arange(500) % 2
    low, high = bounds(KernelSVMClassifier(C, tol=0.01, max_iter=10, random_state=0).fit(X, y), X, y)
    assert low / high > 0.99


def test_the_linear_kernel_on_many_raw_rows_is_the_linear_svm(rng):
    Z = rng.normal(size=(4200, 3))
    X, y = Z * [1, 30, 1000], Z.sum(1) + 0.2 * rng.normal(size=4200) > 0
    model = KernelSVMClassifier(kernel="linear", random_state=0).fit(X, y)
    assert_allclose(model.coef_, LinearSVMClassifier(loss="hinge", tol=1e-9).fit(X, y).coef_, rtol=0.02)
    assert not hasattr(model.set_params(kernel="rbf"), "coef_")


def test_rounding_does_not_pass_for_a_closed_gap(three_classes):
    X, y = three_classes
    with pytest.warns(ConvergenceWarning, match="stalled"):
        assert KernelSVMClassifier(kernel="poly").fit(X + 1e9, y).duality_gap_ > 0.5


def test_a_timestamp_beside_wide_sparse_features(rng):
    words, times = scipy.sparse.random_array((200, 10000), density=1e-3, rng=rng), rng.normal(size=(200, 1))
    near, far = (scipy.sparse.hstack([words, times + offset], format="csr") for offset in (0, 1e9))
    scores = [KernelSVMClassifier(gamma=0.1).fit(X, times[:, 0] > 0).decision_function(X) for X in (near, far)]
    assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(("C", "message"), [(inf, "positive definite"), (1e300, "overflows")])
def test_an_unbounded_sigmoid_problem_is_refused(three_classes, C, message):
    with pytest.raises(ValueError, match=message):
        KernelSVMClassifier(C, kernel="sigmoid", random_state=0).fit(*three_classes)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_sparse_fit_is_silent_and_a_forked_child_predicts():
    code = """
import os, signal, warnings, numpy as np, scipy.sparse
from torchgd.estimators import KernelSVMClassifier
warnings.simplefilter("error", UserWarning)
X = np.random.default_rng(0).normal(size=(900, 30))
model = KernelSVMClassifier().fit(scipy.sparse.csr_array(X), X[:, 0] > 0)
if not os.fork():
    signal.alarm(30)
    os._exit(model.score(X, X[:, 0] > 0) < 0.9)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_overflow_and_nan_are_named(three_classes):
    X, y = three_classes
    with pytest.raises(ValueError, match="kernel's values overflow"):
        KernelSVMClassifier(kernel="poly", gamma=1, degree=200).fit(X * 100, y)
    model = KernelSVMClassifier(kernel="poly", degree=5).fit(X, y)
    with pytest.raises(ValueError, match="overflow for these rows"):
        model.predict(X * 1e100)
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(X * np.nan)


def test_stopping_short_says_so(rng):
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        KernelSVMClassifier(1e4, max_iter=1, tol=1e-9).fit(*rings(rng, 600))


def test_progress_validation_and_tensorboard(rng, tmp_path, capsys):
    X, y = rings(rng, 1400)
    model = KernelSVMClassifier(verbose=True, logdir=tmp_path).fit(X[:1200], y[:1200], validation=(X[1200:], y[1200:]))
    assert model.history_.validation_accuracy[-1] == approx(model.score(X[1200:], y[1200:]))
    assert "first pass" in capsys.readouterr().err and list(tmp_path.glob("*/events.*"))


@pytest.mark.cuda
def test_on_a_card_the_model_is_the_same(rng):
    X, y = rings(rng, 1500)
    scores = [KernelSVMClassifier(tol=1e-6, device=device).fit(X, y).decision_function(X) for device in ("cuda", "cpu")]
    assert_allclose(*scores, atol=1e-2)

import os
import pickle
import subprocess
import sys
import tracemalloc
from itertools import combinations
from math import inf, isnan
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.datasets import load_svmlight_files
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchgd.estimators import InseparableError, KernelSVMClassifier, LinearSVMClassifier

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks([KernelSVMClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def bounds(model, X, y):
    """The dual and the primal value of an RBF model, summed over its pairs, from scikit-learn's kernel in float64."""
    dual = primal = 0
    labels, classes = np.searchsorted(model.classes_, y), len(model.classes_)
    own, K = labels[model.support_], rbf_kernel(model.support_vectors_.astype(float), X.astype(float), model.gamma_)
    for (a, b), intercept in zip(combinations(range(classes), 2), model.intercept_, strict=True):
        signs = ((labels == a) * 1.0 - (labels == b)) * (1 if classes > 2 else -1)
        beta = model.dual_coef_[b - 1] * (own == a) + model.dual_coef_[a] * (own == b)
        alpha, sums = beta * signs[model.support_], beta @ K
        assert alpha.min() >= 0 and alpha.max() <= model.C * (1 + 1e-9) and abs(beta.sum()) <= 1e-10 * alpha.sum()
        norm, loss = sums[model.support_] @ beta, (1 - signs * (sums + intercept)).clip(0)[signs != 0].sum()
        dual, primal = dual + alpha.sum() - norm / 2, primal + norm / 2 + model.C * loss
    return dual, primal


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


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
@pytest.mark.parametrize("sizes", [(30, 50, 20, 40, 2), (700, 30, 900, 40)], ids=["small classes", "mixed"])
def test_several_classes_are_svcs_pairs(rng, kernel, sizes):
    y = rng.permutation(np.repeat(range(len(sizes)), sizes))
    X, other = rng.normal(size=(len(y), 6)) + 2 * np.eye(6)[y], 1.5 * rng.normal(size=(200, 6))
    svc = SVC(C=3, kernel=kernel, tol=1e-9).fit(X, y)
    model = pickle.loads(pickle.dumps(KernelSVMClassifier(3, kernel=kernel, tol=1e-8).fit(X, y)))
    assert_allclose(model.decision_function(other), svc.decision_function(other), atol=2e-3)
    for name in ("support_", "n_support_", "intercept_", "coef_" if kernel == "linear" else "dual_coef_"):
        assert_allclose(getattr(model, name), getattr(svc, name), atol=5e-3)


def test_a_class_between_two_others_is_kept(rng):
    """No line parts it from the rest, so one machine for each class would hardly ever predict it."""
    y = np.repeat([0, 1, 2], [500, 200, 500])
    X = rng.normal(size=(1200, 4)) + 3 * y[:, None] * np.eye(4)[0]
    assert (KernelSVMClassifier(kernel="linear").fit(X, y).predict(X[y == 1]) == 1).mean() > 0.7


@pytest.mark.parametrize(("kernel", "recall"), [("poly", 0.62), ("linear", 0.44)])
def test_satimage_scores_as_with_svc(kernel, recall):
    root = Path(os.environ.get("TORCHGD_DATA") or pytest.skip("TORCHGD_DATA does not name the folder of public data"))
    X, y, test_X, test_y = load_svmlight_files([root / "libsvm/satimage.scale", root / "libsvm/satimage.scale.t"])
    predicted = KernelSVMClassifier(kernel=kernel).fit(X, y).predict(test_X)
    assert (
        predicted != SVC(kernel=kernel, break_ties=True).fit(X.toarray(), y).predict(test_X.toarray())
    ).mean() < 0.005
    assert (predicted[test_y == 4] == 4).mean() >= recall - 0.02


def test_overlapping_classes_are_predicted_as_by_svc_and_alike_each_time(rng):
    X = rng.normal(size=(6000, 6))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 2 * rng.normal(size=6000) > 0
    first, again, svc = (kind().fit(X[:3000], y[:3000]) for kind in (KernelSVMClassifier, KernelSVMClassifier, SVC))
    assert (first.predict(X[3000:]) != svc.predict(X[3000:])).mean() < 0.005
    assert np.array_equal(first.dual_coef_, again.dual_coef_)


def test_with_every_row_at_its_limit_the_bias_lies_midway(rng):
    """Any bias in a wide range is optimal here, and one at its end would predict a single class."""
    for rows in range(300, 310):
        y = rng.random(rows) < 0.3
        X = rng.normal(size=(rows, 2)) + 3 * y[:, None]
        assert KernelSVMClassifier(1e-4, class_weight="balanced").fit(X, y).score(X, y) > 0.9


def test_a_class_without_weight_is_never_predicted(rng):
    X, y = rings(rng, 150)
    model = KernelSVMClassifier(gamma=0.3, class_weight={1: 0}).fit(X, y)
    assert (model.predict(X) == KernelSVMClassifier(gamma=0.3).fit(X[y != 1], y[y != 1]).predict(X)).all()


@pytest.mark.parametrize("cache_size", [2000, 1], ids=["large working sets", "small ones"])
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


def test_the_gap_counts_the_rows_that_were_set_aside(rng):
    """Most of these rows lie far outside the margins, so the solver goes on with fewer and fewer."""
    X = rng.normal(size=(15_000, 2))
    y = np.digitize(X[:, 0] * X[:, 1], [-0.5, 0.5])
    model = KernelSVMClassifier(30).fit(X, y)
    low, high = bounds(model, X, y)
    assert 1 - low / high == approx(model.duality_gap_, abs=1e-4) and model.duality_gap_ <= model.tol


def test_large_coefficients_are_scored_to_three_digits(rng):
    X, y = rng.normal(size=(1300, 2)), np.arange(1300) % 2
    model = KernelSVMClassifier(100, random_state=0).fit(X, y)
    expected = model.dual_coef_[0] @ rbf_kernel(model.support_vectors_, X, model.gamma_) + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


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
def test_a_large_c_at_a_high_rank_takes_few_iterations(rng, C):
    X, y = rng.normal(size=(500, 4)), np.arange(500) % 2
    low, high = bounds(KernelSVMClassifier(C, tol=0.01, max_iter=10, random_state=0).fit(X, y), X, y)
    assert low / high > 0.99


@pytest.mark.parametrize(("kernel", "C", "shift"), [("linear", 1e4, 0), ("linear", 1e8, 0), ("poly", 1, 20)])
def test_noise_at_a_low_rank_takes_few_iterations(rng, kernel, C, shift):
    """The best model is w = 0, which puts all of the larger class on the margin."""
    X, y = rng.normal(size=(400, 3)) + shift, rng.random(400) < 0.2
    model = KernelSVMClassifier(C, kernel=kernel, max_iter=3).fit(X, y)
    assert model.history_.loss[-1] == approx(2 * C * y.sum(), rel=0.01)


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
def test_a_sparse_fit_is_silent_loads_no_torch_and_a_forked_child_predicts():
    code = """
import os, signal, sys, warnings, numpy as np, scipy.sparse
from torchgd.estimators import KernelSVMClassifier
warnings.simplefilter("error", UserWarning)
X = np.random.default_rng(0).normal(size=(900, 30))
model = KernelSVMClassifier().fit(scipy.sparse.csr_array(X), X[:, 0] > 0)
if not os.fork():
    signal.alarm(30)
    os._exit(model.score(X, X[:, 0] > 0) < 0.9)
assert os.wait()[1] == 0 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_features_whose_squares_leave_float32s_range(rng, scale):
    X, y = rings(rng, 1100)
    assert KernelSVMClassifier().fit(X * scale, y).score(X * scale, y) > 0.85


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
        KernelSVMClassifier(1e4, max_iter=1, cache_size=0.01).fit(*rings(rng, 600))


@pytest.mark.parametrize("classes", [2, 3])
def test_callbacks_see_the_fitted_model_with_its_loss_and_gradient(rng, classes):
    (X, y), runs = rings(rng, 120), []
    y = y % classes
    model, module = KernelSVMClassifier(callbacks=[runs.append]).fit(X, y), runs[-1].model
    assert_allclose(module(X).squeeze(), model.decision_function(X), atol=1e-9)
    dual, primal = bounds(model, X, y)
    half_norm = np.abs(model.dual_coef_).sum() - dual
    assert module.loss(X, y, "sum").item() == approx(primal - half_norm)

    X, y = rings(rng, 50)  # none of these lies on a margin, where the loss has a kink
    for parameter, gradient in zip(module.parameters(), module.gradient(X, y % classes), strict=True):
        before, step = module.loss(X, y % classes).item(), 1e-7 * rng.normal(size=parameter.shape)
        parameter.detach().numpy()[:] += step
        assert module.loss(X, y % classes).item() - before == approx((gradient.numpy() * step).sum(), rel=1e-4)


def test_progress_validation_and_tensorboard(rng, tmp_path, capsys):
    X, y = rings(rng, 1400)
    model = KernelSVMClassifier(verbose=True, logdir=tmp_path).fit(X[:1200], y[:1200], validation=(X[1200:], y[1200:]))
    assert model.history_.validation_accuracy[-1] == approx(model.score(X[1200:], y[1200:]))
    assert "KernelSVMClassifier" in capsys.readouterr().err and list(tmp_path.glob("*/events.*"))


@pytest.mark.cuda
def test_on_a_card_the_model_is_the_same(rng):
    X, y = rings(rng, 1500)
    scores = [KernelSVMClassifier(tol=1e-6, device=device).fit(X, y).decision_function(X) for device in ("cuda", "cpu")]
    assert_allclose(*scores, atol=1e-2)


def wavy(rows, features, noise, seed):
    """Two classes that no plane separates."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    scores = np.sin(2 * X @ random.normal(size=(features, 2)) / features**0.5) + noise * random.normal(size=(rows, 2))
    return X, scores.argmax(1)


@pytest.mark.parametrize("seed", range(3))
def test_a_huge_c_is_solved_though_its_gap_stays_near_one_at_first(seed):
    assert KernelSVMClassifier(C=1e12).fit(*wavy(500, 3, 0.3, seed)).duality_gap_ < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_hard_margin_is_found_to_many_digits(seed):
    assert KernelSVMClassifier(C=inf, tol=1e-7).fit(*wavy(600, 4, 0.1, seed)).duality_gap_ < 1e-7

"""What scikit-learn's users and tools rely on."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_diabetes, load_svmlight_files
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchgd import EarlyStopping
from torchgd.estimators import (
    AdalineClassifier,
    KernelSVMClassifier,
    LinearRegressor,
    LinearRegressorCV,
    LinearSVMClassifier,
    LinearSVMClassifierCV,
    LogisticRegression,
    LogisticRegressionCV,
)

CLASSIFIERS = [LinearSVMClassifier(), AdalineClassifier(), LinearSVMClassifierCV(Cs=3, cv=3), LogisticRegression()]
each_classifier = pytest.mark.parametrize("model", CLASSIFIERS, ids=lambda model: type(model).__name__)
each_estimator = pytest.mark.parametrize("model", [*CLASSIFIERS, LinearRegressor()], ids=lambda m: type(m).__name__)


@parametrize_with_checks(
    [
        *CLASSIFIERS,
        LinearRegressor(),
        LogisticRegressionCV(Cs=2, cv=3),
        LinearRegressorCV(2, cv=3),
        LinearRegressor(0.1, l1_ratio=0.5),
        LinearRegressor(0.01, loss="huber"),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("kind", "first", "tol"),
    [
        (AdalineClassifier, "alpha", 1e-4),
        (KernelSVMClassifier, "C", 0.02),
        (LinearRegressor, "alpha", 1e-4),
        (LinearRegressorCV, "alphas", 1e-4),
        (LinearSVMClassifier, "C", 1e-2),
        (LinearSVMClassifierCV, "Cs", 1e-2),
        (LogisticRegression, "C", 1e-3),
        (LogisticRegressionCV, "Cs", 1e-3),
    ],
)
def test_only_the_penalty_is_positional_and_every_parameter_is_checked(kind, first, tol, three_classes):
    assert repr(kind(3)) == f"{kind.__name__}({first}=3)" and kind().tol == tol
    with pytest.raises(TypeError, match="positional"):
        kind(3, 3)
    for name in kind().get_params().keys() - {"device"}:  # torch checks that
        with pytest.raises(ValueError, match=f"The '{name}' parameter of {kind.__name__}"):
            kind(**{name: object()}).fit(*three_classes)


def with_int64_indices(X):
    X = scipy.sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def with_repeated_entries(X):
    X = scipy.sparse.csr_array(X / 2)
    return scipy.sparse.csr_array((X.data.repeat(2), X.indices.repeat(2), 2 * X.indptr), X.shape)


@each_estimator
@pytest.mark.parametrize(
    "form",
    [
        *(pd.DataFrame, np.asfortranarray, np.ndarray.tolist, np.uint8, np.int64, np.float32),
        *(scipy.sparse.csc_matrix, with_int64_indices, with_repeated_entries),
        lambda X: torch.tensor(X, requires_grad=True),
        lambda X: torch.tensor(X).to_sparse(),
        lambda X: torch.tensor(X).bfloat16().to_sparse_csr(),
    ],
)
def test_every_form_of_x_gives_the_same_model(model, form, three_classes):
    X, y = three_classes[0].round().clip(0), three_classes[1]
    expected, found = clone(model).fit(X, y), clone(model).fit(form(X), torch.tensor(y))
    assert_allclose(found.predict(form(X)), expected.predict(X), atol=1e-8)
    assert found.score(X, y) == pytest.approx(expected.score(X, y))


@each_classifier
@pytest.mark.parametrize("names", [["b", "c", "a"], [7, -1, 3], [2.0, 0.0, 1.0], [True, False, True]])
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_labels_of_any_type(model, names, container, three_classes):
    X, y = three_classes[0], [names[label] for label in three_classes[1]]
    model = clone(model).fit(X, container(y))
    assert model.classes_.tolist() == sorted(set(names))
    assert np.mean(model.predict(X) == y) > 0.8


def test_pipeline_search_calibration_and_pickle(three_classes):
    X, y = three_classes
    grid = {"linearsvmclassifier__C": [1e-6, 1.0]}
    search = GridSearchCV(make_pipeline(StandardScaler(), LinearSVMClassifier()), grid, cv=2, n_jobs=2).fit(X, y)
    assert search.best_score_ > 0.85
    probabilities = CalibratedClassifierCV(LinearSVMClassifier(), cv=3).fit(X, y).predict_proba(X)
    assert probabilities[np.arange(len(y)), y].mean() > 0.7
    assert_array_equal(pickle.loads(pickle.dumps(search)).decision_function(X), search.decision_function(X))


@pytest.mark.parametrize("model", CLASSIFIERS[:2], ids=str)
def test_balanced_class_weights_are_row_weights(model, three_classes):
    X, y = three_classes[0], np.minimum(three_classes[1], 1)
    expected = clone(model).fit(X, y, sample_weight=np.where(y, 0.75, 1.5)).decision_function(X)
    for class_weight in ("balanced", {0: 1.5, 1: 0.75}):
        assert_allclose(clone(model).set_params(class_weight=class_weight).fit(X, y).decision_function(X), expected)


@each_estimator
def test_bad_input_is_named(model, three_classes):
    X, y = three_classes
    model, spoiled = clone(model), X.copy()
    spoiled[5, 2] = np.nan
    model.fit(X, y)
    for call, message in [
        (lambda: model.predict(X[:, :4]), "X has 4 features, but .* is expecting 5"),
        (lambda: model.predict(spoiled), "X contains NaN"),
        (lambda: model.predict(scipy.sparse.csr_array(spoiled)), "X contains NaN"),
        (lambda: model.fit(X[:0], y[:0]), "0 sample"),
        (lambda: model.fit(X, y[1:]), "inconsistent numbers of samples"),
        (lambda: model.fit(X, y, sample_weight=-np.ones(120)), "Negative"),
        (lambda: model.fit(scipy.sparse.csr_array(spoiled), y), "X contains NaN"),
        (lambda: model.fit(spoiled, y), "X contains NaN"),
        (lambda: model.fit(X * 1e200, y), "too large"),
        (lambda: clone(model).set_params(solver="simplex").fit(X, y), "'solver' parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotFittedError):
        model.predict(X)


@each_classifier
def test_one_class_is_refused(model, three_classes):
    X, y = three_classes
    with pytest.raises(ValueError, match="only 1 class in the data"):
        clone(model).fit(X, y * 0)
    with pytest.raises(ValueError, match="only 1 class in the rows with a weight"):
        clone(model).fit(X, y, sample_weight=y == 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_devices(three_classes):
    assert (
        LinearSVMClassifier(device="auto", solver="adagrad", tol=0.2).fit(*three_classes).score(*three_classes) > 0.85
    )
    with pytest.raises(ValueError, match="no CUDA device"):
        LinearSVMClassifier(device="cuda").fit(*three_classes)


@pytest.mark.parametrize(
    "model",
    [
        *(LinearSVMClassifier(solver=solver, tol=0.05) for solver in ("auto", "dual", "sgd")),
        *(AdalineClassifier(solver=solver) for solver in ("auto", "cg")),
    ],
    ids=str,
)
def test_validation_progress_and_tensorboard(model, three_classes, tmp_path, capsys):
    X, y = three_classes[0], np.array(list("abc"))[three_classes[1]]
    seen, quiet = [], clone(model).set_params(random_state=0).fit(X[:90], y[:90])
    model = clone(quiet).set_params(
        verbose=True, logdir=tmp_path, callbacks=[lambda run: seen.append(run.history.epochs)]
    )
    history = model.fit(X[:90], y[:90], validation=(X[90:], y[90:])).history_
    assert_allclose(model.decision_function(X), quiet.decision_function(X))
    assert history.loss == pytest.approx(quiet.history_.loss) and history.stop_reason == "converged"
    assert seen == list(range(1, model.n_iter_ + 1)) and len(history.validation_loss) == model.n_iter_
    assert history.validation_accuracy[-1] == pytest.approx(model.score(X[90:], y[90:]))
    events = EventAccumulator(str(next(tmp_path.iterdir()))).Reload()
    assert [event.value for event in events.Scalars("loss/train")] == pytest.approx(history.loss)
    assert type(model).__name__ in capsys.readouterr().err


def test_early_stopping_keeps_the_best_iteration(rng):
    X = rng.normal(size=(260, 55)) * np.geomspace(1, 0.05, 55)
    y = X[:, 0] + rng.normal(size=260)
    model = LinearRegressor(solver="cg", callbacks=[EarlyStopping(patience=2)])
    history = model.fit(X[:60], y[:60], validation=(X[60:], y[60:])).history_
    assert history.stop_reason == "early_stopping" and history.best_epoch == model.n_iter_ - 2
    assert np.mean((model.predict(X[60:]) - y[60:]) ** 2) / 2 == pytest.approx(min(history.validation_loss))


@pytest.mark.parametrize(
    ("solver", "chunk", "form"),
    [
        *((solver, 200, form) for solver in ("auto", "sgd", "sgdm") for form in (np.asarray, scipy.sparse.csr_array)),
        *(("auto", 3, np.asarray), ("sgd", 3, scipy.sparse.csr_array), ("sgdm", 3, np.asarray)),
    ],
)
def test_partial_fit_on_raw_features_nears_a_whole_fit(rng, solver, chunk, form):
    rows = 600 if chunk == 3 else 4000
    Z = rng.normal(size=(rows, 4))
    X, targets = Z * [1e-1, 1, 1e4, 10] + [0, 1e4, 0, -50], Z @ [3e3, -2e3, 1e3, 0] + 5e4 + 500 * rng.normal(size=rows)
    for model, y, options in [
        (LinearRegressor(), targets, {}),
        (LinearSVMClassifier(C=100), targets > 5e4, {"classes": [False, True]}),
    ]:
        whole = clone(model).fit(X, y).score(X, y)
        model.set_params(solver=solver, random_state=0)
        for start in range(0, rows, chunk):
            model.partial_fit(form(X[start : start + chunk]), y[start : start + chunk], **options)
            model = pickle.loads(pickle.dumps(model)) if start == 3 * chunk else model
        assert model.score(X, y) > whole - 0.03


def test_partial_fit_follows_set_params(three_classes):
    model = LinearSVMClassifier(random_state=0).partial_fit(*three_classes, classes=[0, 1, 2])
    before = np.abs(model.coef_).max()
    for _ in range(10):
        model.set_params(C=1e-6, solver="sgd").partial_fit(*three_classes)
    assert np.abs(model.coef_).max() < before / 100


def test_partial_fit_leaves_a_chunk_with_repeated_entries_as_it_was():
    def chunk():
        return scipy.sparse.csr_array(([1.0, 2.0, 5.0], [0, 0, 1], [0, 2, 3]), (2, 2))

    models = [LinearRegressor(random_state=0).partial_fit(np.eye(2), [1, 2]) for _ in range(2)]
    X = chunk()
    assert_allclose(models[0].partial_fit(X, [3, 4]).coef_, models[1].partial_fit(chunk().tocoo(), [3, 4]).coef_)
    assert X.nnz == 3


def test_rows_without_weight_have_no_say_in_a_gradient_solver(three_classes):
    X, y = three_classes
    model = AdalineClassifier(solver="adagrad", tol=0.1, random_state=0)
    masked = clone(model).fit(np.vstack([X, np.full(5, 1e14)]), np.r_[y, 0], np.r_[np.ones(len(y)), 0])
    assert_allclose(masked.coef_, model.fit(X, y).coef_, atol=1e-6)
    assert not LinearSVMClassifier(class_weight={0: 0}).partial_fit(X[:1], [0], classes=[0, 1]).coef_.any()


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_folds_with_nothing_to_score_or_to_learn(three_classes):
    X, y = three_classes
    model = LinearSVMClassifierCV(Cs=3, cv=3)
    assert model.fit(X, y, np.arange(120) >= 45).scores_.shape == (2, 3)
    with pytest.raises(ValueError, match="too few rows to cross-validate"):
        model.fit(X, np.arange(120) == 0)
    with pytest.raises(ValueError, match="no fold"):
        model.set_params(cv=[]).fit(X, y)


@pytest.mark.parametrize("start", range(0, 30, 3))
def test_a_tiny_chunk_does_not_undo_a_fit(start):
    X, y = load_diabetes(return_X_y=True)
    model = LinearRegressor().fit(X, y)
    before = model.score(X, y)
    assert model.partial_fit(X[start : start + 3], y[start : start + 3]).score(X, y) > before - 0.01


def test_partial_fit_goes_on_from_a_fit_and_checks_its_classes(three_classes):
    X, y = three_classes
    model = LinearSVMClassifier().fit(X, y)
    assert model.partial_fit(X[:1], y[:1]).score(X, y) > 0.8 and not hasattr(model, "duality_gap_")
    with pytest.raises(ValueError, match=r"label .*7.*, which is not among"):
        model.partial_fit(X[:1], [7])
    with pytest.raises(ValueError, match="classes must be passed"):
        LinearSVMClassifier().partial_fit(X, y)


def test_partial_fit_after_a_fit_is_no_worse_than_the_fit(public_data):
    train, test = (pd.read_csv(public_data / f"text/banking77-{part}.csv") for part in ("train", "test"))
    train, tfidf = train.sample(frac=1, random_state=0), TfidfVectorizer(sublinear_tf=True)
    texts = tfidf.fit_transform(train.text), train.category.to_numpy(), tfidf.transform(test.text), test.category
    census = load_svmlight_files([public_data / "libsvm/a9a", public_data / "libsvm/a9a.t"])
    for (X, y, *test), first, last in ((texts, 8000, None), (census, 20_000, 20_100)):
        model = LinearSVMClassifier().fit(X[:first], y[:first])
        before = model.score(*test)
        assert model.partial_fit(X[first:last], y[first:last]).score(*test) >= before - 0.0005


@pytest.mark.parametrize(
    "model", [LinearSVMClassifier(loss="hinge"), LogisticRegression(), LinearRegressor(1.0)], ids=str
)
def test_the_same_fit_twice_gives_the_same_model(model, rng):
    X, y = (
        scipy.sparse.random_array((2000, 3000), density=0.01, format="csr", random_state=rng),
        rng.integers(3, size=2000),
    )
    assert_array_equal(clone(model).fit(X, y).coef_, clone(model).fit(X, y).coef_)

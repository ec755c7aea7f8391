"""`partial_fit` learns from chunks of any size, down to single rows."""

import numpy as np
import pytest
import scipy.sparse

import torchgd
from torchgd.estimators import LinearRegressor, LogisticRegression

SCALES = np.logspace(-1, 2, 8)


def stream(rows, seed):
    """X, its true targets, whose variance is about 8, and those with noise of variance 1."""
    random = np.random.default_rng(seed)
    plain = random.normal(size=(rows, len(SCALES)))
    truth = plain @ random.normal(size=len(SCALES))
    return plain * SCALES + 5, truth, truth + random.normal(size=rows)


def learn(model, X, y, chunk):
    for start in range(0, len(y), chunk):
        model.partial_fit(X[start : start + chunk], y[start : start + chunk])
    return model


def error(model, X, truth):
    return np.mean(np.square(model.predict(X) - truth))


@pytest.mark.parametrize("difference", [1e-3, 1e-7])
def test_two_first_rows_that_are_alike_by_chance_leave_no_wild_weight(difference):
    X, truth, y = stream(150, seed=0)
    X[1, -1] = X[0, -1] + difference
    assert error(learn(LinearRegressor(random_state=0), X, y, chunk=1), X, truth) < 1


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_nor_does_a_column_that_hardly_varies_for_a_long_time(loss, form):
    X, truth, y = stream(3000, seed=0)
    idle = np.random.default_rng(1).normal(size=3000) * np.where(np.arange(3000) < 500, 1e-4, 1)
    X = form(np.column_stack([X, idle]))
    assert error(learn(LinearRegressor(loss=loss, random_state=0), X, y, chunk=50), X, truth) < 0.3


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("first_rows", [300, 500])
def test_a_wild_weight_of_an_earlier_model_is_undone_too(loss, method, first_rows, tmp_path):
    X, truth, y = stream(3000, seed=0)
    idle = np.random.default_rng(1).normal(size=3000) * np.where(np.arange(3000) < 500, 1e-4, 1)
    X = np.column_stack([X, idle])
    model = getattr(LinearRegressor(loss=loss, random_state=0), method)(X[:first_rows], y[:first_rows])
    assert error(model, X, truth) > 100
    if method == "partial_fit":
        torchgd.save(model, tmp_path / "model.safetensors")
        model = torchgd.load(tmp_path / "model.safetensors")
    assert error(learn(model, X[first_rows:], y[first_rows:], chunk=50), X, truth) < 0.3


def test_rows_with_other_targets_move_a_fit_only_by_their_share():
    X, _, y = stream(4000, seed=0)
    model = LinearRegressor(random_state=0).fit(X[:3000], y[:3000])
    learn(model, X[3000:], y[3000:] + 30, chunk=50)
    assert np.mean(model.predict(X) - y) == pytest.approx(30 / 4, abs=0.5)


@pytest.mark.parametrize("rows", [49, 50, 200])
def test_rows_with_like_targets_do_not_spoil_a_fit(rows):
    X, truth, y = stream(20_000, seed=0)
    model = LinearRegressor(random_state=0).fit(X[:10_000], y[:10_000])
    before = error(model, X, truth)
    alike = 10_000 + np.argsort(y[10_000:])[7000 : 7000 + rows]
    assert error(learn(model, X[alike], y[alike], chunk=10), X, truth) < before + 0.002


def test_one_outlying_cell_does_not_cut_a_true_weight():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 3))
    truth = X @ [2, 1, -1]
    y, labels = truth + random.normal(size=3000), truth + random.logistic(size=3000) > 0
    X[1500 + np.argmin(labels[1500:]), 0] = 100
    assert learn(LinearRegressor(loss="huber", random_state=0), X, y, chunk=20).coef_[0] == pytest.approx(2, abs=0.3)
    classifier = LogisticRegression(random_state=0).partial_fit(X[:20], labels[:20], classes=[False, True])
    assert learn(classifier, X[20:], labels[20:], chunk=20).coef_[0, 0] == pytest.approx(2, abs=0.5)


def test_a_column_that_grows_keeps_a_true_weight():
    X, _, y = stream(3000, seed=0)
    trend = np.arange(3000) / 10
    X = np.column_stack([X, trend])
    model = learn(LinearRegressor(random_state=0), X, y + trend, chunk=10)
    assert model.coef_[-1] == pytest.approx(1, abs=0.02)


def test_the_noise_of_sgd_dies_away():
    X, truth, y = stream(10_000, seed=0)
    assert error(learn(LinearRegressor(solver="sgd", random_state=0), X, y, chunk=100), X, truth) < 0.03


def test_hubers_threshold_outlasts_a_chunk_of_outliers():
    X, truth, y = stream(300, seed=0)
    y[40::20] += 100
    assert error(learn(LinearRegressor(loss="huber", random_state=0), X, y, chunk=1), X, truth) < 0.5


def test_a_few_rows_do_not_undo_a_loaded_model(tmp_path):
    X, truth, y = stream(4000, seed=0)
    torchgd.save(LinearRegressor(random_state=0).partial_fit(X, y), tmp_path / "model.safetensors")
    model = torchgd.load(tmp_path / "model.safetensors")
    before = error(model, X, truth)
    assert error(learn(model, X[:5], y[:5] + 3, chunk=1), X, truth) < before + 0.01

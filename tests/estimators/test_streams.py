"""`partial_fit` learns from chunks of any size, down to single rows."""

import numpy as np
import pytest
import scipy.sparse

import torchgd
from torchgd.estimators import LinearRegressor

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

"""`partial_fit` learns from chunks of any size, down to single rows."""

import numpy as np
import pytest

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
def test_a_column_that_hardly_varies_in_the_first_rows_does_not_get_a_wild_weight(difference):
    X, truth, y = stream(150, seed=0)
    X[1, -1] = X[0, -1] + difference
    assert error(learn(LinearRegressor(random_state=0), X, y, chunk=1), X, truth) < 1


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

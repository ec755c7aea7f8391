import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file


@pytest.fixture(scope="session")
def public_data():
    return Path(os.environ.get("TORCHGD_DATA") or pytest.skip("TORCHGD_DATA does not name the folder of public data"))


@pytest.fixture(scope="session")
def heart(public_data):
    X, y = load_svmlight_file(public_data / "libsvm/heart_scale")
    return X.toarray(), y


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def three_classes(rng):
    y = np.arange(120) % 3
    return rng.normal(size=(120, 5)) + 3 * np.eye(3, 5)[y], y

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from torchgd.matrix import products
from torchgd.matrix.compiled import as_matrix
from torchgd.runtime import parallel


@pytest.mark.parametrize("shape", [(1, 1), (6, 8), (1003, 21)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_products_are_numpys_in_float64(monkeypatch, form, dtype, shape):
    monkeypatch.setattr(products, "PART_ENTRIES", 1)
    random = np.random.default_rng(0)
    X = random.normal(1, 1, shape).clip(0).astype(dtype)
    matrix = as_matrix(form(X))
    X = X.astype(float)
    w = random.random(shape[1])
    factors = random.random(shape[0])
    found = (
        products.times(matrix, w),
        products.transpose_times(matrix, factors),
        products.normal_product(matrix, w, 3.0, factors),
        *products.sums_and_squares(matrix, factors),
    )
    expected = X @ w, factors @ X, factors * (X @ w + 3) @ X, factors @ X, factors @ X**2, (X**2).sum(1)
    for ours, numpys in zip(found, expected, strict=True):
        assert_allclose(ours, numpys, rtol=1e-12)


def test_sums_are_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(products, "PART_ENTRIES", 1)
    X = np.random.default_rng(0).normal(size=(1000, 9))
    sums = []
    for threads in (1, 3):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        sums.append(products.transpose_times(as_matrix(X), X[:, 0]))
    assert_array_equal(*sums)

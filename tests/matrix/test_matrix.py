import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from torchgd.matrix.compiled import add_moments, add_outer_products, score_rows
from torchgd.matrix.design import as_matrix
from torchgd.runtime.jit.loops import entry

_add_outer_products = entry(lambda X, rows, factors, gram: add_outer_products(X, len(rows), rows, factors, gram))
_add_moments = entry(lambda X, row, sums, squares: add_moments(X, row, 1.0, sums, squares))


@pytest.mark.parametrize("features", [1, 4, 23, 37])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_every_layout_and_width_gives_numpys_sums(features, dtype, form):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, features)).clip(0).astype(dtype)
    matrix, X, w = as_matrix(form(X)), X.astype(float), rng.normal(size=features)
    sums, squares = np.zeros((2, features))
    lengths = [_add_moments(matrix, row, sums, squares) for row in range(20)]
    scores = np.zeros(20)
    score_rows(matrix, w, 2.0, scores[3:], 3)
    rows, factors, gram = rng.permutation(20)[:11], rng.normal(size=11), np.zeros((features, features))
    _add_outer_products(matrix, rows, factors, gram)
    for found, expected in [
        (sums, X.sum(0)),
        (squares, (X * X).sum(0)),
        (lengths, (X * X).sum(1)),
        (scores[3:], X[3:] @ w + 2),
        (np.tril(gram), np.tril(X[rows].T * factors @ X[rows])),
    ]:
        assert_allclose(found, expected, atol=1e-12)

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import pairwise_kernels

from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.matrix.packing import PackedRows


def assert_as_in_scikit_learn(space, X, other, given, tolerance):
    def assert_close(found, expected):
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())

    options = {"metric": space.kernel.name, "gamma": 0.01, "degree": 3, "coef0": 0.5, "filter_params": True}
    for rows in (other, other[-3:]):
        expected, points = pairwise_kernels(X.astype(float), rows.astype(float), **options), space.prepare(given(rows))
        assert_close(space.matrix(space.points, points), expected)
    beta = np.random.default_rng(0).random((2, len(X)))
    groups = [slice(0, 10), slice(10, None)]
    assert_close(space.sums(beta, space.points, points, groups), [beta[:, rows] @ expected[rows] for rows in groups])
    assert_close(space.gram(space.points[np.arange(300)]), pairwise_kernels(X[:300].astype(float), **options))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("form", ["dense", "sparse", "shifted"])
def test_rows_that_are_mostly_one_value_have_the_same_kernel_values(kernel, dtype, tolerance, form):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(1101, 300)) * (rng.random((1101, 300)) < 0.1) + 0.25 * (form == "shifted")).astype(dtype)
    X[5], other = 0, np.vstack([X[:90], rng.normal(size=(3, 300)).astype(dtype)])
    given = scipy.sparse.csr_array if form == "sparse" else np.copy
    space = KernelSpace(Kernel(kernel, 0.01, 3, 0.5), given(X), precise=dtype == np.float64)
    assert isinstance(space.points.rows, PackedRows) == (form != "shifted" or kernel == "rbf")
    assert_as_in_scikit_learn(space, X, other, given, tolerance)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_torch_computes_the_same_values(kernel, device):
    X, other = np.split(np.random.default_rng(0).normal(size=(1200, 20)).astype(np.float32), [1100])
    space = KernelSpace(Kernel(kernel, 0.01, 3, 0.5), X, False, torch.device(device))
    assert space.points.rows.device.type == device
    assert_as_in_scikit_learn(space, X, other, np.copy, 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_allowing_tf32_costs_no_digits(device):
    X, other = np.split(np.random.default_rng(0).normal(size=(1200, 64)).astype(np.float32), [1100])
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        space = KernelSpace(Kernel("rbf", 0.01, 3, 0.5), X, False, torch.device(device))
        assert_as_in_scikit_learn(space, X, other, np.copy, 1e-5)
    finally:
        torch.set_float32_matmul_precision(before)

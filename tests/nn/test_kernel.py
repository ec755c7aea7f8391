import os
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_svmlight_file
from sklearn.metrics.pairwise import pairwise_kernels
from torch.testing import assert_close

from torchgd import fit, gradcheck, suggest_lr
from torchgd.formulas.kernels import Kernel
from torchgd.nn import KernelSVM
from torchgd.nn.space import Space
from torchgd.optim import SGD, SGDM, Adagrad

each_kernel = pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])


@each_kernel
def test_scores_and_loss_follow_the_formulas(kernel):
    X, other, y = torch.randn(20, 3).double(), torch.randn(7, 3).double(), torch.arange(20) % 2 * 2 - 1
    X[:, 1] = 0
    options = {"gamma": 0.4, "degree": 2, "coef0": 0.5}
    model = KernelSVM(X, init="random", kernel=kernel, C=3, dtype=torch.float64, **options)

    model.weight.data = model.beta.detach() @ model.features(X)  # leaves out the directions that have no effect

    def scores(rows):
        return torch.from_numpy(pairwise_kernels(rows, X, kernel, filter_params=True, **options)) @ model.beta[0]

    assert_close(model(other)[:, 0], scores(other) + model.bias)
    with torch.no_grad():
        assert_close(model(other.to_sparse())[:, 0], scores(other) + model.bias)
    objective = model.beta[0] @ scores(X) / 2 + 3 * (1 - y * (scores(X) + model.bias)).relu().sum()
    assert_close(model.loss(X, y, "sum"), objective)
    assert_close(model.loss(X[:5], y[:5], "sum") + model.loss(X[5:], y[5:], "none").sum(), objective)
    assert_close(model.loss(X, y), objective / 20)


@each_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)], ids=str)
@pytest.mark.parametrize("form", ["dense", "sparse", "shifted"])
def test_rows_that_are_mostly_one_value_have_the_same_kernel_values(kernel, dtype, tolerance, form):
    X = torch.randn(1001, 300, dtype=dtype) * (torch.rand(1001, 300) < 0.1) + 0.25 * (form == "shifted")
    X[5], other = 0, torch.cat([X[:90], torch.randn(3, 300, dtype=dtype)])
    given = torch.Tensor.to_sparse_csr if form == "sparse" else torch.clone
    space = Space(Kernel(kernel, 0.01, 2, 0.5), given(X), dtype, torch.device("cpu"))
    assert (space.cost < 100) == (form != "shifted" or kernel == "rbf")
    for rows in (other, other[90:]):
        options = {"gamma": 0.01, "degree": 2, "coef0": 0.5, "filter_params": True}
        expected = torch.from_numpy(pairwise_kernels(rows.double(), X.double(), kernel, **options))
        found = space.matrix(space.points(given(rows)), space.reference)
        assert_close(found.double(), expected, rtol=tolerance, atol=tolerance * float(expected.max()))


@each_kernel
def test_gradcheck(kernel):
    X, y = torch.randn(150, 4), torch.arange(150) % 3
    report = gradcheck(KernelSVM(X, 3, "random", kernel=kernel), X, y)
    assert report.ok, report


@pytest.mark.parametrize("kind", [SGD, SGDM, Adagrad])
def test_batch_descent_comes_within_a_hundredth_of_heart_scales_optimum(kind):
    root = Path(os.environ.get("TORCHGD_DATA") or pytest.skip("TORCHGD_DATA does not name the folder of public data"))
    X, y = load_svmlight_file(root / "libsvm/heart_scale")
    X, epochs = torch.tensor(X.toarray()), 300
    model = KernelSVM(X, gamma=1 / 13, dtype=torch.float64)
    optimizer = kind(model.parameters(), lr=suggest_lr(model, kind(model.parameters()), X, y, None))
    fit(model, optimizer, X, y, epochs, None, scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs))
    assert 100.877292 <= model.loss(X, y, "sum").item() <= 1.01 * 100.877292


def test_loading_other_centres_takes_effect():
    first, second, X = (
        KernelSVM(torch.randn(5, 2), 1, "random", gamma=1),
        KernelSVM(torch.randn(5, 2), gamma=1),
        torch.randn(3, 2),
    )
    second(X)
    second.load_state_dict(first.state_dict())
    assert_close(second(X), first(X))


@pytest.mark.parametrize(
    "options", [{"kernel": "cubic"}, {"gamma": "big"}, {"C": 0}, {"centres": [[torch.nan]]}], ids=str
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match="must be"):
        KernelSVM(**{"centres": [[1.0]], **options})

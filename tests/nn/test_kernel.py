import os
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_svmlight_file
from sklearn.metrics.pairwise import pairwise_kernels
from torch.testing import assert_close

from torchgd import fit, gradcheck, suggest_lr
from torchgd.nn import KernelSVM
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


@pytest.mark.cuda
@pytest.mark.parametrize("density", [0.02, 1])
def test_on_a_card_the_scores_are_the_same(density):
    X = torch.randn(310, 1000) * (torch.rand(310, 1000) < density)
    here, there = KernelSVM(X[:300], init="random"), KernelSVM(X[:300], device="cuda")
    there.load_state_dict(here.state_dict())
    for rows in (X[:300], X[300:], X[300:].to_sparse_csr()):
        assert_close(there(rows.cuda()).cpu(), here(rows), rtol=1e-3, atol=1e-4)

import os
import warnings
from copy import deepcopy

import pytest
import torch
from sklearn import datasets
from torch.nn.utils import prune
from torch.testing import assert_close

from torchgd import DivergenceError, fit, suggest_lr
from torchgd.data.mnist import load_mnist
from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGD, SGDM, Adagrad


def train(model, kind, X, y, batch_size=64, lr=None):
    optimizer = kind([{"params": [model.weight], "weight_decay": 1e-4}, {"params": [model.bias]}])
    lr = lr or suggest_lr(model, optimizer, X, y, batch_size)
    for group in optimizer.param_groups:
        group["lr"] = lr
    fit(model, optimizer, X, y, 10, batch_size, scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 10))
    return model


@pytest.fixture(scope="module")
def digits():
    """More rows than a trial takes, and the test set, at two scales."""
    if not os.environ.get("TORCHGD_DATA"):
        pytest.skip("TORCHGD_DATA does not name a folder with MNIST")
    data = load_mnist()
    X, y = (part[:20_000] for part in data.train)
    test_X, test_y = data.test
    return [((X * scale, y), (test_X * scale, test_y)) for scale in (1, 255)]


@pytest.mark.parametrize("kind", [SGD, SGDM, Adagrad])
@pytest.mark.parametrize("model_kind", [Adaline, LinearSVM])
def test_pixels_times_255_come_within_a_point(digits, model_kind, kind):
    scores = [train(model_kind(784, 10), kind, *rows).accuracy(*test) for rows, test in digits]
    assert scores[0] > 0.83 and abs(scores[0] - scores[1]) <= 0.01


@pytest.mark.filterwarnings("ignore::torchgd.formulas.losses.CollapsedWeightsWarning")  # at the smallest scale
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("kind", [SGD, SGDM, Adagrad])
@pytest.mark.parametrize("model_kind", [Adaline, LinearSVM])
def test_nearly_as_good_as_the_best_of_a_sweep(model_kind, kind, batch_size, scale):
    X, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    X = X.float() * scale

    def final_loss(lr=None):
        try:
            return train(model_kind(64, 10), kind, X, y, batch_size, lr).loss(X, y).item()
        except DivergenceError:
            return torch.inf

    suggested = suggest_lr(model := model_kind(64, 10), kind(model.parameters()), X, y, batch_size)
    best = min(final_loss(suggested * 10.0**k) for k in (-2, -1, 1, 2))
    untrained = model.loss(X, y).item()
    assert untrained - final_loss() > 0.9 * (untrained - best)


def test_one_long_row_does_not_make_the_suggestion_diverge():
    X = torch.randn(40_000, 5)
    X[123] *= 300
    y = X @ torch.ones(5) + torch.randn(40_000)
    model = Adaline(5)
    lr = suggest_lr(model, SGD(model.parameters()), X, y, batch_size=8)
    edge = 2 * 8 / X[123].square().sum()  # above it, the batch with that row overshoots
    assert edge / 10 < lr < 2 * edge
    loss = fit(model, SGD(model.parameters(), lr), X, y, 5, 8).loss
    assert loss == sorted(loss, reverse=True)


def test_batch_descent_stays_below_two_over_l(example):
    model, X, y = example
    assert 0.002 < suggest_lr(model, SGD(model.parameters()), X, y, None, reduction="sum") < 0.0095886


@pytest.mark.parametrize("steps", [1, 3, 6])
def test_a_short_fit_gets_a_rate_for_its_length(steps):
    X, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    X = X.float() / 16

    def final_loss(lr):
        model = LinearSVM(64, 10)
        fit(model, SGD(model.parameters(), lr), X, y, steps, None)
        return model.loss(X, y).item()

    model = LinearSVM(64, 10)
    with warnings.catch_warnings(action="ignore", category=CollapsedWeightsWarning):
        short, long = (suggest_lr(model, SGD(model.parameters()), X, y, None, steps=n) for n in (steps, None))
        assert final_loss(short) < min(final_loss(long), final_loss(short * 10), final_loss(short / 10))
    with pytest.raises(ValueError, match="steps must be at least 1"):
        suggest_lr(model, SGD(model.parameters()), X, y, steps=0)


def test_nothing_changes(blobs, network):
    optimizer = torch.optim.Adam(network.parameters(), lr=123.0)
    torch.optim.lr_scheduler.LinearLR(optimizer)
    before = deepcopy((network.state_dict(), optimizer.param_groups[0]["lr"], torch.get_rng_state()))
    assert 1e-3 <= suggest_lr(network, optimizer, *blobs, batch_size=None) <= 3
    assert_close((network.state_dict(), optimizer.param_groups[0]["lr"], torch.get_rng_state()), before, rtol=0, atol=0)
    assert not optimizer.state and network[0].weight.grad is None


def test_a_model_at_its_optimum_gets_a_usable_rate(example):
    model, X, y = example
    fit(model, SGD(model.parameters(), lr=0.02), X, y, 20_000, None)
    assert 1e-4 < suggest_lr(model, SGD(model.parameters()), X, y, None) < 5 * 0.0095886


def test_hopeless_data_is_named():
    model = Adaline(1)
    with pytest.raises(ValueError, match="No learning rate"):
        suggest_lr(model, SGD(model.parameters()), [[1.0]], [1e30])


def test_a_loss_that_is_zero_already_keeps_the_optimizers_rate():
    model, X, y = LinearSVM(1), [[-2.0], [2.0]], [0, 1]
    torch.nn.init.ones_(model.weight)
    assert suggest_lr(model, SGD(model.parameters(), lr=0.03), X, y) == 0.03


def test_trials_run_on_a_pruned_model_and_on_lbfgs(blobs):
    model = prune.l1_unstructured(Adaline(6, 3, "random", dtype=torch.float64), "weight", 0.5)
    with pytest.raises(DivergenceError) as caught:
        fit(model, SGD(model.parameters(), lr=100), *blobs)
    assert 0.001 < caught.value.suggested_lr < 1
    model = Adaline(6, 3, dtype=torch.float64)
    assert 0.01 < suggest_lr(model, torch.optim.LBFGS(model.parameters(), max_iter=2), *blobs, None) < 10
    assert not model.weight.any()


def test_a_long_row_outside_the_sample_counts_in_sparse_data_too():
    X = torch.randn(200_000, 2) * (torch.rand(200_000, 1) < 0.9)
    X[5] = 1000
    y, model = torch.randn(200_000) + X[:, 0], Adaline(2)
    dense, sparse = (suggest_lr(model, SGD(model.parameters()), form, y) for form in (X, X.to_sparse()))
    assert dense == sparse < 0.01


@pytest.mark.filterwarnings("error")
def test_trials_outlast_the_stage_at_which_many_classes_are_all_rejected():
    y = torch.arange(11_000) % 600
    X = ((torch.randn(600, 32)[y] + 0.9 * torch.randn(11_000, 32)) @ torch.randn(32, 64) / 8.5).relu()
    model = LinearSVM(64, 600)
    lr = suggest_lr(model, SGDM(model.parameters()), X[1000:], y[1000:])
    fit(model, SGDM(model.parameters(), lr), X[1000:], y[1000:])
    assert model.accuracy(X[:1000], y[:1000]) > 0.7  # under 0.4 at the rate that the shortest trials favour


def test_a_hinge_that_collapses_at_every_rate_is_told_which_loss_to_use():
    X, y, model = torch.randn(2000, 4), torch.arange(2000) % 20, LinearSVM(4, 20)
    with pytest.warns(CollapsedWeightsWarning, match="No rate.*multiclass_hinge") as caught:
        suggest_lr(model, SGD(model.parameters()), X, y)
    assert caught[0].filename == __file__

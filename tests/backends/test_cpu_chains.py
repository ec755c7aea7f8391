"""Chains of layers in the compiled CPU back end, under every plan. The oracle is autograd with torch.optim."""

from copy import deepcopy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchgd import fit, optim
from torchgd.backends.cpu import plans

ROWS = 150


def chain(*widths, activation=nn.ReLU, dtype=torch.float64):
    layers = [nn.Linear(*pair, dtype=dtype) for pair in pairwise(widths)]
    return nn.Sequential(*[module for layer in layers for module in (layer, activation())][:-1])


def rows_for(model, density=0.1):
    first = model[0]
    X = torch.randn(ROWS, first.in_features, dtype=first.weight.dtype) * (torch.rand(ROWS, first.in_features) < density)
    return X, torch.randint(model[-1].out_features, (ROWS,))


@pytest.fixture
def check_every_plan(monkeypatch, threads):
    """Three threads' parts are run on two threads, which have to take over each other's. Returns the plans."""
    candidates = plans.candidates
    monkeypatch.setattr(plans, "PARALLEL_WORK", 0)
    monkeypatch.setattr(plans, "available_threads", lambda: 3)

    def check(start, X, y, batch_size, rule="Adam", settings=None, loss=F.cross_entropy, **options):
        def result(library, engine):
            model = deepcopy(start)
            optimizer = getattr(library, rule)(model.parameters(), lr=0.01, **settings or {})
            history = fit(model, optimizer, X, y, 2, batch_size, loss=loss, engine=engine, **options)
            assert history.engine == engine
            return model.state_dict(), optimizer.state_dict()["state"], history.loss

        def next_plan(*arguments):
            offered[:] = candidates(*arguments)
            tried.append(offered[len(tried)])
            return tried[-1:]

        threads(1)
        expected, offered, tried = result(torch.optim, "autograd"), [], []
        tolerance = 1e-9 if X.dtype == torch.float64 else 1e-4
        monkeypatch.setattr(plans, "candidates", next_plan)
        threads(2)
        while not tried or len(tried) < len(offered):
            assert_close(result(optim, "fused"), expected, rtol=tolerance, atol=tolerance)
        return tried

    return check


@pytest.mark.parametrize(
    ("widths", "batch_size"),
    [((203, 29, 10), 100), ((203, 29, 2, 37, 3), 74), ((130, 70, 13, 5), 149), ((3, 1, 2), 1), ((5, 300, 270, 3), 50)],
    ids=str,
)
def test_ragged_chains(check_every_plan, widths, batch_size):
    """They include a layer with fewer units than there are threads, and a last batch of fewer rows."""
    model = chain(*widths, activation=nn.Tanh)
    check_every_plan(model, *rows_for(model), batch_size)


def test_every_layout_meets_every_split(check_every_plan):
    model = chain(203, 29, 13, 5)
    tried = check_every_plan(model, *rows_for(model), 40, sample_weight=torch.rand(ROWS).double(), average=True)
    assert len({(type(plan.layouts[0]), *(count > 1 for count in plan.split)) for plan in tried}) == 3 * 4


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Identity])
def test_activations(check_every_plan, activation):
    model = chain(6, 9, 3, activation=activation)
    check_every_plan(model, *rows_for(model, density=1), 50)


@pytest.mark.parametrize("frozen", [["0.weight"], ["0.weight", "0.bias", "2.bias"], ["2.weight", "4.weight"]], ids=str)
def test_frozen_parameters_with_clipping(check_every_plan, frozen):
    model = chain(130, 13, 13, 5)
    for name in frozen:
        model.get_parameter(name).requires_grad = False
    check_every_plan(model, *rows_for(model), 74, "SGD", clip_norm=0.05)


@pytest.mark.parametrize("widths", [(203, 13, 13, 13), (203, 13), (203, 1)], ids=str)
@pytest.mark.parametrize("batch_size", [1, 74])
def test_clipping_that_acts_at_some_steps(check_every_plan, widths, batch_size):
    model = chain(*widths)
    X, y = rows_for(model)[0][:76], torch.randn(76, widths[-1]).double() * torch.rand(76, 1) * 9
    check_every_plan(model, X, y, batch_size, "SGD", loss=F.mse_loss, clip_norm=1.0)


@pytest.mark.parametrize(("rule", "settings"), [("SGD", {"weight_decay": 0.5}), ("Adagrad", {})])
def test_sparse_rows_update_only_the_features_that_they_touch(check_every_plan, rule, settings):
    model = chain(3000, 70, 5)
    X, y = rows_for(model, density=0.001)
    tried = check_every_plan(model, X.to_sparse_csr(), y, 75, rule, settings)
    assert any(plan.layouts[0].few_touched and plan.pieces > 1 for plan in tried)


@pytest.mark.parametrize(("widths", "batch_size"), [((130, 5, 70), 74), ((200, 70), 149)], ids=str)
def test_threads_share_the_loss_of_many_classes(check_every_plan, widths, batch_size):
    model = chain(*widths)
    tried = check_every_plan(model, *rows_for(model), batch_size, clip_norm=0.1)
    assert any(plan.shares_loss for plan in tried)


def test_nan_in_padding_stays_there(check_every_plan):
    model = chain(5, 13, 15, 3, activation=nn.Tanh)
    check_every_plan(model, *rows_for(model, density=1), 50, "Adagrad", {"eps": 0}, clip_norm=0.1)


def test_float32(check_every_plan):
    model = chain(40, 29, 35, 3, activation=nn.Tanh, dtype=torch.float32)
    check_every_plan(model, *rows_for(model, density=1), 50, "SGD")

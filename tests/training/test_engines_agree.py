"""Over drawn chains, losses, rules and batch sizes, every engine takes the steps of a loop over torch.optim."""

from copy import deepcopy
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from torchgd import fit, optim

ROWS, EPOCHS = 23, 2
ACTIVATIONS = [
    nn.ReLU,
    partial(nn.LeakyReLU, 0.2),
    nn.Tanh,
    nn.Sigmoid,
    nn.GELU,
    partial(nn.GELU, "tanh"),
    nn.SiLU,
    nn.Identity,
]
RULES = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {"eps": 1e-4},
    "Adam": {"eps": 1e-4},
    "RMSprop": {"eps": 1e-4},
    "Adadelta": {},
    "NAdam": {"eps": 1e-4},
    "RAdam": {"eps": 1e-4},
    "Adamax": {"eps": 1e-4},
}  # with a tiny eps, a gradient that is zero but for rounding would make a whole step


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64)


def classes(outputs):
    return torch.randint(outputs, (ROWS,))


def bits(outputs):
    return uniform(ROWS, outputs).round()


def numbers(outputs):
    return uniform(ROWS, outputs)


def weights(outputs):
    return 0.1 + 3 * uniform(outputs)


# Each makes a loss module for so many outputs, and has a maker of y and the numbers of outputs to draw from.
LOSSES = {
    "class weights": (lambda n: nn.CrossEntropyLoss(weights(n), ignore_index=1), classes, [2, 3, 19]),
    "smoothing": (lambda n: nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=1), classes, [3]),
    "both": (lambda n: nn.CrossEntropyLoss(weights(n), label_smoothing=0.2, ignore_index=0), classes, [2, 3, 19]),
    "soft labels": (lambda n: nn.CrossEntropyLoss(weights(n), label_smoothing=0.2), numbers, [2, 3, 19]),
    "nll": (lambda n: nn.NLLLoss(weights(n)), classes, [2, 3, 19]),
    "pos_weight": (lambda n: nn.BCEWithLogitsLoss(weights(n), pos_weight=weights(n)), bits, [1, 3]),
    "soft pos_weight": (lambda n: nn.BCEWithLogitsLoss(pos_weight=weights(n)), numbers, [1]),
    "soft bits": (lambda n: nn.BCEWithLogitsLoss(), numbers, [1, 3]),
    "mse": (lambda n: nn.MSELoss(), numbers, [1, 3]),
    "huber": (lambda n: nn.HuberLoss(delta=0.5), numbers, [1, 3]),
    "smooth l1": (lambda n: nn.SmoothL1Loss(beta=0.5), numbers, [1, 3]),
    "l1": (lambda n: nn.L1Loss(), numbers, [1, 3]),
}


def drawn_chain(draw, outputs, log_softmax):
    widths = [6, *draw(st.lists(st.sampled_from([1, 5, 18]), max_size=2)), outputs]
    model = nn.Sequential(nn.Flatten())
    for shape in pairwise(widths):
        if len(model) > 1:
            model.append(draw(st.sampled_from(ACTIVATIONS))())
        model.append(nn.Linear(*shape, bias=draw(st.booleans()), dtype=torch.float64))
    if log_softmax:
        model.append(nn.LogSoftmax(1))
    parameters = list(model.parameters())
    for frozen in draw(st.sets(st.sampled_from(range(len(parameters))), max_size=min(2, len(parameters) - 1))):
        parameters[frozen].requires_grad_(False)
    return model


def by_hand(model, optimizer, loss, X, y, batch_size, clip_norm):
    """Returns each epoch's loss as `fit` reports it, in which a batch whose rows are all ignored counts as 0."""
    generator, losses = torch.Generator().manual_seed(0), [0.0] * EPOCHS
    for epoch in range(EPOCHS):
        for rows in torch.randperm(ROWS, generator=generator).split(batch_size):
            optimizer.zero_grad()
            value = loss(model(X[rows]), y[rows])
            value.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            losses[epoch] += value.nan_to_num().item() * (len(rows) / ROWS if loss.reduction == "mean" else 1)
    return losses


@pytest.mark.parametrize("kind", LOSSES)
@settings(max_examples=8)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_every_engine_takes_torchs_steps(kind, data, seed):
    torch.manual_seed(seed)
    make_loss, make_y, sizes = LOSSES[kind]
    outputs = data.draw(st.sampled_from(sizes))
    X, y, loss = 2 * uniform(ROWS, 2, 3) - 1, make_y(outputs), make_loss(outputs)
    loss.reduction = data.draw(st.sampled_from(["mean", "sum"]))
    start = drawn_chain(data.draw, outputs, log_softmax=kind == "nll")
    rule = data.draw(st.sampled_from(list(RULES)))
    options = {"lr": 0.01, "weight_decay": 0.01, **RULES[rule]}
    batch_size = data.draw(st.sampled_from([4, 1, 16, ROWS]))
    clip_norm = data.draw(st.sampled_from([None, 0.3]))

    expected = deepcopy(start)
    twin = getattr(torch.optim, rule)(expected.parameters(), **options)
    losses = by_hand(expected, twin, loss, X, y, batch_size, clip_norm)
    tolerance = 1e-7 if rule == "NAdam" else 1e-9  # torch keeps its mu_product in float32
    for engine in ("fused", "eager", "autograd"):
        model = deepcopy(start)
        optimizer = getattr(optim, rule)(model.parameters(), **options, fused=engine == "fused")
        training = {"loss": loss, "reduction": loss.reduction, "clip_norm": clip_norm, "engine": engine}
        history = fit(model, optimizer, X, y, EPOCHS, batch_size, **training)
        assert history.engine == engine
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
        assert history.loss == pytest.approx(losses, rel=tolerance, abs=tolerance)


@pytest.mark.cuda
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in LOSSES if kind != "nll"])
def test_a_card_takes_the_same_steps(kind, hidden):
    make_loss, make_y, sizes = LOSSES[kind]
    outputs = min(3, max(sizes))
    X, y, loss = uniform(ROWS, 6), make_y(outputs), make_loss(outputs)
    expected = nn.Sequential(*([nn.Linear(6, 6), nn.GELU()] if hidden else []), nn.Linear(6, outputs)).double()
    model = deepcopy(expected).to("cuda")
    by_hand(expected, torch.optim.SGD(expected.parameters(), 0.1), loss, X, y, 16, clip_norm=None)
    history = fit(model, optim.SGD(model.parameters(), 0.1), X, y, EPOCHS, 16, loss=loss.to("cuda"))
    assert history.engine != "autograd", history.engine_reason
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9, check_device=False)

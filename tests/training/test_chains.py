"""What is recognised as a chain, and what must not be. The oracle is autograd."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchgd import fit, optim
from torchgd.nn import MLP, SoftmaxRegression
from torchgd.training.chains import Chain, read_chain

calls = 0
seen = []


def network(forward, **attributes):
    """A module of two layers with this forward."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in {"first": nn.Linear(6, 5), "last": nn.Linear(5, 3), **attributes}.items():
        setattr(model, name, value)
    return model


def plain(self, x):
    return self.last(F.relu(self.first(x)))


def with_a_loop(self, x, final=True):
    x = x.reshape(len(x), -1)
    for layer in self.layers:
        x = layer(x)
        if layer is not self.layers[-1]:
            x = self.activation(x, 0.2)
    return x.log_softmax(-1) if final else x


def trained(model, X, y, engine, **options):
    model = deepcopy(model).double()
    optimizer = optim.SGD(model.parameters(), lr=0.1, fused=False)
    history = fit(model, optimizer, X, y, 2, 16, engine=engine, **{"loss": F.cross_entropy} | options)
    return model.state_dict(), history


CHAINS = {
    "view": lambda: network(lambda self, x: plain(self, x.view(-1, 6))),
    "size": lambda: network(lambda self, x: self.last(self.first(x.view(x.size(0), -1)).tanh())),
    "log-softmax": lambda: network(lambda self, x: F.log_softmax(plain(self, torch.flatten(x, 1)), dim=1)),
    "loop": lambda: network(
        with_a_loop,
        first=None,
        last=None,
        layers=nn.ModuleList([nn.Linear(6, 4), nn.Linear(4, 3)]),
        activation=F.leaky_relu,
    ),
    "nested": lambda: nn.Sequential(
        nn.Flatten(), nn.Sequential(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Identity()), SoftmaxRegression(5, 3)
    ),
    "mlp": lambda: MLP(6, [5, 4], 3, "gelu"),
}


@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_the_ways_that_people_write_a_network_on_images(blobs, make):
    model, images, y = make(), blobs[0].view(-1, 1, 2, 3), blobs[1]
    assert_close(trained(model, images, y, "eager")[0], trained(model, images, y, "autograd")[0], rtol=0, atol=1e-12)


def counts_in_itself(self, x):
    self.calls += 1
    return plain(self, x)


def counts_in_a_global(self, x):
    global calls
    calls += 1
    return plain(self, x)


def logs(self, x):
    seen.append(x)
    return plain(self, x)


def catches(self, x):
    try:
        x = x * 2
    except TypeError:
        return plain(self, x)
    return plain(self, x)


def changes_in_place(self, x):
    hidden = self.first(x)
    F.relu(hidden, inplace=True)
    return self.last(hidden)


def hooked(model):
    model[1].register_forward_hook(lambda *call: 2 * call[-1])
    return model


def around(*middle):
    return nn.Sequential(nn.Linear(6, 5), *middle, nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: around(nn.Dropout(0.5)), "Dropout uses dropout"),
        (lambda: around(nn.BatchNorm1d(5)), "BatchNorm1d"),
        (lambda: hooked(around(nn.ReLU())), "ReLU has hooks"),
        (lambda: around(nn.ReLU(), nn.Tanh()), "does not follow a linear layer"),
        (lambda: around(*[nn.Linear(5, 5)] * 2), "a parameter twice"),
        (lambda: around(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))), "uses weight"),
        (lambda: nn.Sequential(nn.Linear(6, 3), nn.Sigmoid()), "does not end in a linear layer"),
        (lambda: nn.Sequential(nn.Linear(6, 3), nn.LogSoftmax(0)), "not over each row's outputs"),
        (lambda: network(counts_in_itself, calls=0), "keeps state in calls"),
        (lambda: network(counts_in_a_global), "keeps state"),
        (lambda: network(logs), "uses seen"),
        (lambda: network(catches), "try or with"),
        (lambda: network(changes_in_place), "a result twice"),
        (lambda: network(lambda self, x: plain(self, x if x.sum() > 0 else -x)), "uses sum"),
        (lambda: network(lambda self, x: plain(self, -x if len(x) == 6 else x)), "branches"),
        (lambda: network(lambda self, x: plain(self, -x if random.random() < 1e-9 else x)), "uses random"),
        (lambda: network(lambda self, x: plain(self, x if self.training else -x)), "training mode"),
        (lambda: network(lambda self, x: plain(self, x) + x[:, :3]), "does more than"),
    ],
)
def test_anything_else_runs_on_autograd_and_says_why(blobs, make, reason):
    model = make().double()
    before, outside = deepcopy(model.state_dict()), (calls, len(seen))
    assert reason in read_chain(model, (6,))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (calls, len(seen), getattr(model, "calls", 0)) == (*outside, 0)
    history = trained(model, *blobs, "auto")[1]
    assert history.engine == "autograd" and reason in history.engine_reason


def test_a_reshape_that_mixes_rows_is_no_flatten():
    model = network(lambda self, x: plain(self, x.view(-1, 6)))
    assert isinstance(read_chain(model, (2, 3)), Chain)
    assert "another number of rows" in read_chain(model, (4, 3))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, loss: setattr(model[1], "negative_slope", 0.5),
        lambda model, loss: model.insert(2, nn.Softplus()),
        lambda model, loss: model[0].weight.requires_grad_(False),
        lambda model, loss: setattr(loss, "label_smoothing", 0.3),
        lambda model, loss: loss.weight[0].mul_(5),
    ],
)
def test_what_a_callback_changes_takes_effect(blobs, change):
    model, results = around(nn.LeakyReLU()), []
    for engine, changes in (("eager", True), ("autograd", True), ("autograd", False)):
        loss = nn.CrossEntropyLoss(torch.ones(3).double())
        callbacks = [lambda run, loss=loss: change(run.model, loss)] if changes else []
        results.append(list(trained(model, *blobs, engine, loss=loss, callbacks=callbacks)[0].values()))
    assert_close(results[0], results[1], rtol=0, atol=1e-12)
    assert not torch.allclose(results[0][0], results[2][0])


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (F.nll_loss, "after a log-softmax"),
        (partial(F.cross_entropy, reduce=True), "option reduce"),
        (lambda z, y: F.cross_entropy(z, y), "not one of torch's"),
    ],
)
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_a_loss_without_a_formula_is_named(blobs, loss, reason):
    assert reason in trained(nn.Linear(6, 3), *blobs, "auto", loss=loss)[1].engine_reason


def test_a_fused_fit_has_no_reason(blobs):
    model = nn.Sequential(nn.Linear(6, 3)).double()
    history = fit(model, optim.SGD(model.parameters()), *blobs, 1, loss=F.cross_entropy)
    assert (history.engine, history.engine_reason) == ("fused", None)

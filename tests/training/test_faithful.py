"""Every engine takes the steps that a plain loop over autograd and torch.optim takes."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from torchgd import fit, gradcheck, optim, suggest_lr
from torchgd.data.mnist import load_mnist
from torchgd.nn import Adaline, LinearSVM

MODELS = {"squared": Adaline, "hinge": LinearSVM, "squared hinge": partial(LinearSVM, loss="squared_hinge")}
RULES = {
    "sgd": ("SGD", {}),
    "sgdm": ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.1}),
}
close = partial(assert_close, atol=1e-9, rtol=0)


def build(library, model, rule):
    name, options = RULES[rule]
    groups = [{"params": [model.weight], "weight_decay": 0.01}, {"params": [model.bias], "lr": 0.005}]
    return getattr(library, name)(groups, lr=0.002, **options)


def plain_loop(model, optimizer, X, y, epochs, batch_size, after_step=None, after_epoch=None):
    """Returns each epoch's loss, and the weight after each step."""
    generator, losses, weights = torch.Generator().manual_seed(0), [], []
    for _ in range(epochs):
        losses.append(0)
        for rows in torch.randperm(len(X), generator=generator).split(batch_size or len(X)):
            optimizer.zero_grad()
            loss = model.loss(X[rows], y[rows])
            loss.backward()
            optimizer.step()
            losses[-1] += loss.item() * len(rows) / len(X)
            weights.append(model.weight.detach().clone())
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()
    return losses, weights


@pytest.mark.parametrize(("batch_size", "epochs"), [(None, 200), (16, 50), (1, 4)], ids=["batch", "mini", "stochastic"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("loss", MODELS)
def test_200_steps(loss, rule, batch_size, epochs):
    X, y = torch.randn(50, 11, dtype=torch.float64) * 2, torch.randint(3, (50,))
    start = MODELS[loss](11, 3, init="random", dtype=torch.float64)
    expected = deepcopy(start)
    twin = build(torch.optim, expected, rule)
    losses, weights = plain_loop(expected, twin, X, y, epochs, batch_size)
    assert len(weights) == 200
    for engine in ("fused", "autograd"):
        model = deepcopy(start)
        optimizer = build(optim, model, rule)
        history = fit(model, optimizer, X, y, epochs, batch_size, engine=engine)
        close(model.state_dict(), expected.state_dict())
        close(optimizer.state_dict()["state"], twin.state_dict()["state"])
        assert history.loss == pytest.approx(losses, abs=1e-9)
        assert (history.steps, history.engine, history.stop_reason) == (200, engine, "epochs")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "interval", "per_step"),
    [
        (partial(lr_scheduler.StepLR, step_size=2), None, False),
        (partial(lr_scheduler.ExponentialLR, gamma=0.9), "step", True),
        (partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=50), None, True),
        (partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.01, step_size_up=4, base_momentum=0), None, True),
    ],
    ids=["by epoch", "by step", "one cycle", "momentum touches zero"],
)
def test_schedulers(blobs, engine, make, interval, per_step):
    expected, model = LinearSVM(6, 3).double(), LinearSVM(6, 3).double()
    twin, optimizer = build(torch.optim, expected, "sgdm"), build(optim, model, "sgdm")
    plain_loop(expected, twin, *blobs, 5, 16, **{"after_step" if per_step else "after_epoch": make(twin).step})
    history = fit(
        model, optimizer, *blobs, 5, 16, scheduler=make(optimizer), scheduler_interval=interval, engine=engine
    )
    close(model.state_dict(), expected.state_dict())
    assert optimizer.param_groups[0]["lr"] == twin.param_groups[0]["lr"]
    assert len(set(history.lr)) > 1


@pytest.mark.parametrize("mode", ["min", "max"])
def test_reduce_on_plateau_is_given_a_score(blobs, mode):
    model = Adaline(6, 3, init="random").double()
    optimizer = optim.SGD(model.parameters(), lr=1e-9)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=0, eps=0)
    history = fit(model, optimizer, *blobs, 3, validation=blobs, scheduler=scheduler)
    assert history.lr == pytest.approx([1e-9, 1e-9, 1e-10], rel=1e-9, abs=0)


@pytest.mark.parametrize(("average", "first_step"), [(True, 0), (3, 20)])
def test_averaging(blobs, engine, average, first_step):
    expected, model = LinearSVM(6, 3).double(), LinearSVM(6, 3).double()
    _, weights = plain_loop(expected, build(torch.optim, expected, "sgdm"), *blobs, 4, 16)
    history = fit(model, build(optim, model, "sgdm"), *blobs, 4, 16, average=average, validation=blobs, engine=engine)
    close(model.weight, torch.stack(weights[first_step:]).mean(0))
    assert history.validation_loss[-1] == pytest.approx(model.loss(*blobs).item())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_whole_number_weights_repeat_rows(blobs, engine, reduction):
    (X, y), counts = blobs, torch.randint(4, (150,))
    weighted, repeated = Adaline(6, 3).double(), Adaline(6, 3).double()
    train = partial(fit, batch_size=None, reduction=reduction, engine=engine)
    first = train(weighted, optim.SGD(weighted.parameters(), 1e-4), X, y, sample_weight=counts)
    rows = torch.repeat_interleave(counts)
    second = train(repeated, optim.SGD(repeated.parameters(), 1e-4), X[rows], y[rows])
    close(weighted.state_dict(), repeated.state_dict())
    assert first.loss == pytest.approx(second.loss)


@pytest.mark.parametrize("rule", RULES)
def test_engines_can_take_turns(blobs, rule):
    models = LinearSVM(6, 3).double(), LinearSVM(6, 3).double()
    for model, engines in zip(models, (["autograd"] * 4, ["fused", "autograd", "fused", "eager"]), strict=True):
        optimizer = build(optim, model, rule)
        for seed, engine in enumerate(engines):
            fit(model, optimizer, *blobs, epochs=1, seed=seed, engine=engine)
    close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_real_digits_reach_the_same_objective_and_accuracy(loss):
    data = load_mnist()
    (X, y), results = (data.train[0][:10000], data.train[1][:10000]), []
    for library, engine in ((optim, "fused"), (torch.optim, "autograd")):
        model = MODELS[loss](784, 10)
        fit(model, library.Adagrad(model.parameters(), lr=0.03, weight_decay=1e-4), X, y, epochs=4, engine=engine)
        results.append((model.loss(X, y).item(), model.accuracy(*data.test)))
    assert results[0] == pytest.approx(results[1], rel=0.005)
    assert results[0][1] > 0.8


@pytest.mark.parametrize("given_as", ["callbacks", "stop"])
def test_a_hook_that_a_callback_adds_takes_effect(blobs, given_as):
    def clip(run):
        run.model.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    models = [Adaline(6, 3, dtype=torch.float64) for _ in range(2)]
    for model, engine in zip(models, ("auto", "autograd"), strict=True):
        history = fit(model, optim.SGDM(model.parameters()), *blobs, 3, average=True, engine=engine, **{given_as: clip})
        assert history.engine == "autograd"
    assert_close(*(model.state_dict() for model in models))


def test_the_default_device_does_not_matter():
    X, y = torch.randn(3000, 400) * (torch.rand(3000, 400) < 0.1), torch.arange(3000) % 4
    models, rates = [LinearSVM(400, 4) for _ in range(2)], []
    for model, device in zip(models, ("meta", "cpu"), strict=True):
        with torch.device(device):
            optimizer = optim.Adagrad(model.parameters())
            rates.append(suggest_lr(model, optimizer, X, y))
            fit(model, optimizer, X, y, 4)
            assert gradcheck(model, X, y).ok
    assert rates[0] == rates[1]
    assert_close(*(model.state_dict() for model in models))

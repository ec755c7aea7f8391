import os
import signal
import threading
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchgd import Callback, DivergenceError, fit
from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.nn import Adaline, LinearSVM
from torchgd.nn.inputs import csr_matrix
from torchgd.optim import SGD, SGDM, Adagrad


def trained_weight(blobs, **options):
    model = Adaline(6, 3).double()
    fit(model, SGD(model.parameters(), lr=0.01), *blobs, 2, 16, **options)
    return model.weight


def test_the_seed_alone_decides_the_order(blobs):
    before = torch.get_rng_state()
    assert torch.equal(trained_weight(blobs, seed=1), trained_weight(blobs, seed=1))
    assert not torch.equal(trained_weight(blobs, seed=1), trained_weight(blobs, seed=2))
    assert torch.equal(trained_weight(blobs, shuffle=False, seed=1), trained_weight(blobs, shuffle=False, seed=2))
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(trained_weight(blobs, seed=None), trained_weight(blobs, seed=None))


def test_callbacks_see_each_epoch_and_change_no_step(blobs):
    events = []

    class Recorder(Callback):
        def on_start(self, run):
            events.append("start")

        def on_end(self, run):
            events.append(run.history.stop_reason)

    watched = trained_weight(blobs, callbacks=[Recorder(), lambda run: events.append(run.history.epochs)])
    assert events == ["start", 1, 2, "epochs"]
    assert torch.equal(watched, trained_weight(blobs))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS, SGDM])
def test_any_module_and_any_optimizer(blobs, network, kind):
    network.eval()
    with torch.no_grad():
        history = fit(network, kind(network.parameters(), lr=0.05), *blobs, 8, 50, validation=blobs)
    assert history.engine == "autograd"
    assert history.validation_loss[-1] == pytest.approx(network.loss(*blobs).item())
    assert history.validation_loss[-1] < 0.6 * np.log(3)
    assert not network.training and network[1].running_mean.any()


class Doubled(LinearSVM):
    def forward(self, X):
        return 2 * super().forward(X)


class Penalised(LinearSVM):
    def loss(self, X, y, reduction="mean"):
        return super().loss(X, y, reduction) + self.weight.abs().sum()


class Clipped(SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


@pytest.mark.parametrize(
    ("model_kind", "optimizer_kind", "change", "reason"),
    [
        (Doubled, SGD, None, "overrides forward"),
        (Penalised, SGD, None, "overrides loss"),
        (LinearSVM, Clipped, None, "overrides step"),
        (LinearSVM, torch.optim.SGD, None, "not one of torchgd's optimizers"),
        (LinearSVM, SGD, lambda m, o: m.register_forward_hook(lambda *_: None), "model has hooks"),
        (LinearSVM, SGD, lambda m, o: m.weight.register_hook(torch.sign), "parameter has hooks"),
        (LinearSVM, SGD, lambda m, o: o.register_step_post_hook(lambda *_: None), "optimizer has hooks"),
        (LinearSVM, SGD, lambda m, o: setattr(m, "forward", m.forward), "overrides forward"),
        (LinearSVM, SGD, lambda m, o: setattr(o, "step", o.step), "overrides step"),
        (LinearSVM, SGD, lambda m, o: m.bfloat16(), "float32"),
        (LinearSVM, SGD, lambda m, o: m.register_parameter("extra", deepcopy(m.bias)), "other than its weight"),
    ],
)
def test_auto_fuses_only_what_it_can_reproduce(blobs, model_kind, optimizer_kind, change, reason):
    model = model_kind(6, 3)
    optimizer = optimizer_kind(model.parameters(), lr=0.01)
    if change:
        change(model, optimizer)
    assert fit(model, optimizer, *blobs, epochs=1).engine == "autograd"
    with pytest.raises(ValueError, match=reason):
        fit(model, optimizer, *blobs, engine="fused")


def test_auto_fuses_with_a_scheduler(blobs):
    model = LinearSVM(6, 3)
    optimizer = SGD(model.parameters(), lr=0.01)
    assert fit(model, optimizer, *blobs, scheduler=torch.optim.lr_scheduler.LinearLR(optimizer)).engine == "fused"


def test_a_graph_from_before_the_fit_is_stale(blobs):
    model = Adaline(6, 3, init="random")
    old = model.weight.square().sum()
    fit(model, SGD(model.parameters()), *blobs, engine="fused")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        old.backward()


def spoiled(value, dtype=torch.float32):
    X = torch.ones(4, 2, dtype=dtype)
    X[2, 1] = value
    return X


def csr(bounds, columns):
    return csr_matrix(torch.tensor(bounds), torch.tensor(columns), torch.ones(len(columns)), (4, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(torch.nan)}, "X holds NaN or infinity.* row 2"),
        ({"X": spoiled(-torch.inf).to_sparse()}, "X holds NaN or infinity.* row 2"),
        ({"X": spoiled(1e300, torch.float64)}, "too large for torch.float32"),
        ({"X": csr([0, 1, 2, 3, 4], [0, 1, 2, 0])}, "column indices outside 0 to 1"),
        ({"X": csr([0, 1, 2, 3, 4], [0, -1, 1, 0])}, "column indices outside 0 to 1"),
        ({"X": csr([0, 9, 2, 3, 4], [0, 1, 1, 0])}, "row offsets"),
        ({"X": torch.ones(4, 3)}, r"shape \(rows, 2\)"),
        ({"X": torch.ones(0, 2), "y": torch.ones(0)}, "no rows"),
        ({"y": [0, 1, 2]}, "same number of rows"),
        ({"y": [0, 1, 2, 3]}, "Classes must be 0 to 2"),
        ({"y": torch.full((4, 3), torch.nan)}, "y holds NaN"),
        ({"y": ["a", "b", "c", "a"]}, "y must hold real numbers"),
        ({"sample_weight": [1, 1, 1]}, r"sample_weight must have shape \(4,\)"),
        ({"sample_weight": [1, 1, 1, -1]}, "must not be negative"),
        ({"sample_weight": [0, 0, 0, 0]}, "not all zero"),
        ({"validation": (spoiled(torch.nan), [0] * 4)}, "In the validation data: X holds NaN"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"epochs": -1}, "epochs must not be negative"),
        ({"average": 11}, "average"),
        ({"engine": "quick"}, "engine must be"),
        ({"reduction": "none"}, "reduction must be"),
        ({"stop": 1e-3}, "stopping rule"),
        ({"scheduler_interval": "batch"}, "scheduler_interval"),
        ({"optimizer": SGD(Adaline(2, 3).parameters())}, "made for another model"),
        ({"optimizer": SGD}, "instance of torch.optim.Optimizer"),
        ({"model": torch.nn.Linear(2, 3)}, r"needs a method loss\(X, y\)"),
    ],
)
def test_bad_input_is_named_before_any_step(engine, change, message):
    model = Adaline(2, 3)
    arguments = {"model": model, "optimizer": SGD(model.parameters()), "X": torch.ones(4, 2), "y": [0, 1, 2, 0]}
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**{**arguments, "engine": engine, **change})
    assert not model.weight.any()


@pytest.mark.parametrize(("lr", "batch_size"), [(0.6, None), (3.0, 16), (1e4, 1)], ids=["slow", "quick", "at once"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_divergence_keeps_finite_weights_and_names_a_rate_that_works(blobs, engine, dtype, lr, batch_size):
    def train(model, lr, epochs):
        return fit(model, SGDM(model.parameters(), lr), blobs[0] * 2, blobs[1], epochs, batch_size, engine=engine)

    model = Adaline(6, 3, dtype=dtype)
    with pytest.raises(DivergenceError) as caught:
        train(model, lr, 500)
    error = caught.value
    assert model.weight.isfinite().all() and np.isfinite(error.history.loss).all()
    assert error.history.stop_reason == "diverged" and error.history.epochs < 50
    assert f"lr={error.suggested_lr:g}" in str(error)
    fresh = Adaline(6, 3, dtype=dtype)
    train(fresh, error.suggested_lr, 20)
    assert fresh.loss(blobs[0] * 2, blobs[1]) < 0.75  # half the loss of zero weights


def test_after_overflow_the_state_is_that_of_the_kept_weights(blobs, engine):
    model = Adaline(6, 3)
    optimizer, kept = SGDM(model.parameters(), lr=0.01), []

    def raise_the_rate(run):
        kept.append(deepcopy((model.state_dict(), optimizer.state_dict()["state"])))
        optimizer.param_groups[0]["lr"] = 1e12

    with pytest.raises(DivergenceError):
        fit(model, optimizer, *blobs, batch_size=4, callbacks=[raise_the_rate], engine=engine)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), kept[-1], rtol=0, atol=0)


@pytest.mark.parametrize("lr", [1e6, 3e38])
def test_a_blow_up_in_the_very_last_step_is_seen(blobs, engine, lr):
    model = Adaline(6, 3)
    with pytest.raises(DivergenceError):
        fit(model, SGD(model.parameters(), lr), *blobs, 1, None, validation=blobs, engine=engine)


def test_noise_and_passing_growth_are_not_divergence(blobs, example):
    model = LinearSVM(6, 3)
    assert fit(model, SGD(model.parameters(), lr=100), *blobs, epochs=200, batch_size=8).stop_reason == "epochs"
    model = Adaline(6, 3)
    assert fit(model, SGD(model.parameters(), lr=0.1, maximize=True), *blobs, epochs=10).loss[-1] > 1e6
    model, X, y = example
    loss = fit(model, SGDM(model.parameters(), lr=0.0182), X, y, 600, None, reduction="sum").loss
    assert max(loss) > 50 * loss[0] and loss[-1] < 0.345


def test_ctrl_c_leaves_weights_and_state_at_one_step(engine):
    X, y = torch.randn(500, 8, dtype=torch.float64), torch.randn(500, 2, dtype=torch.float64)
    model, ended = Adaline(8, 2).double(), []
    optimizer, handler = Adagrad(model.parameters(), lr=0.1), signal.getsignal(signal.SIGINT)

    class Interrupter(Callback):
        def on_epoch(self, run):
            if run.history.epochs == 1:
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()

        def on_end(self, run):
            ended.append(run.history.stop_reason)

    with pytest.raises(KeyboardInterrupt):
        fit(model, optimizer, X, y, 10**5, 5, shuffle=False, callbacks=[Interrupter()], engine=engine)
    assert ended == ["interrupted"] and signal.getsignal(signal.SIGINT) is handler

    epochs, steps = divmod(int(optimizer.state[model.weight]["step"]), 100)
    expected = Adaline(8, 2).double()
    twin = Adagrad(expected.parameters(), lr=0.1)
    fit(expected, twin, X, y, epochs, 5, shuffle=False)
    if steps:
        fit(expected, twin, X[: 5 * steps], y[: 5 * steps], 1, 5, shuffle=False)
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-9, rtol=0)
    assert_close(optimizer.state_dict()["state"], twin.state_dict()["state"])


def test_ctrl_c_inside_a_step_waits_for_its_end(blobs):
    model = Adaline(6, 3)
    optimizer = Adagrad(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(model, optimizer, *blobs)
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_a_hinge_that_ends_far_above_its_start_has_diverged(blobs):
    model = LinearSVM(blobs[0].shape[1], 3)
    with pytest.raises(DivergenceError, match="lr=1e"):
        fit(model, SGD(model.parameters(), lr=1e6), *blobs, epochs=200, batch_size=8)


def test_large_sample_weights_do_not_hide_divergence_in_a_sum(blobs):
    model, weights = LinearSVM(6, 3), torch.full((150,), 1e6)
    with pytest.raises(DivergenceError):
        fit(model, SGD(model.parameters(), lr=0.1), *blobs, batch_size=8, reduction="sum", sample_weight=weights)


def test_a_collapsed_hinge_points_to_the_multiclass_one():
    y = torch.arange(1000) % 200
    X = ((torch.randn(200, 16)[y] + 0.5 * torch.randn(1000, 16)) @ torch.randn(16, 32) / 4).relu()

    def accuracy(loss):
        model = LinearSVM(32, 200, loss=loss)
        fit(model, SGD(model.parameters(), 0.005), X, y, 40)
        return model.accuracy(X, y)

    with pytest.warns(CollapsedWeightsWarning, match="multiclass_hinge") as caught:
        collapsed = accuracy("hinge")
    assert caught[0].filename == __file__
    assert accuracy("multiclass_hinge") > collapsed + 0.2

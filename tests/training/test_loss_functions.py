"""fit(loss=...) and torch's datasets. The oracle is a loop written by hand, with torch.optim."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, random_split

from torchgd import DivergenceError, fit, optim, suggest_lr

BCE = F.binary_cross_entropy_with_logits


def rows(kind, outputs):
    X, noise = torch.randn(22, 5, dtype=torch.float64), torch.rand(22, outputs, dtype=torch.float64)
    targets = {"classes": noise.argmax(1), "bits": noise.round(), "numbers": noise, "shares": noise.softmax(1)}
    return X, (targets | {"ignored": noise.argmax(1).index_fill(0, torch.tensor(3), -100)})[kind]


def by_hand(model, loss, batches, epochs=2):
    model = deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for X, y in batches * epochs:
        optimizer.zero_grad()
        loss(model(X), y).backward()
        optimizer.step()
    return model.state_dict()


def fitted(model, *data, **options):
    model = deepcopy(model)
    history = fit(model, optim.AdamW(model.parameters(), 0.05), *data, **{"epochs": 2, "shuffle": False} | options)
    return model.state_dict(), history


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("loss", "kind", "outputs", "engine"),
    [
        (F.cross_entropy, "classes", 3, "fused"),
        (nn.CrossEntropyLoss(), "classes", 3, "fused"),
        (BCE, "bits", 1, "fused"),
        (BCE, "bits", 3, "fused"),
        (F.mse_loss, "numbers", 3, "fused"),
        (F.cross_entropy, "shares", 3, "fused"),
        (F.cross_entropy, "ignored", 3, "fused"),
        (nn.CrossEntropyLoss(label_smoothing=0.1), "classes", 3, "fused"),
        (partial(F.cross_entropy, weight=torch.arange(1.0, 4).double()), "classes", 3, "fused"),
        (BCE, "numbers", 3, "fused"),
        (F.l1_loss, "numbers", 3, "fused"),
        (F.poisson_nll_loss, "numbers", 3, "autograd"),
    ],
)
def test_a_plain_linear_layer_is_fused_where_that_is_faithful(loss, kind, outputs, engine, reduction):
    (X, y), model = rows(kind, outputs), nn.Linear(5, outputs, bias=reduction == "mean").double()
    own = partial(F.cross_entropy, label_smoothing=loss.label_smoothing) if isinstance(loss, nn.Module) else loss
    expected = by_hand(model, partial(own, reduction=reduction), list(zip(X.split(8), y.split(8), strict=True)))
    results = [
        fitted(model, X, y, batch_size=8, loss=loss, reduction=reduction, engine=e) for e in ("auto", "autograd")
    ]
    assert results[0][1].engine == engine
    assert_close([state for state, _ in results], [expected] * 2, rtol=1e-9, atol=1e-9)
    assert_close(results[0][1].loss, results[1][1].loss, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("engine", ["fused", "eager", "autograd"])
def test_weights_of_one_change_nothing_and_sparse_rows_are_the_same(engine):
    (X, y), model = rows("numbers", 3), nn.Linear(5, 3).double()
    weighted = fitted(model, X.to_sparse(), y, loss=F.mse_loss, sample_weight=torch.ones(22), engine=engine)
    assert_close(weighted[0], by_hand(model, F.mse_loss, [(X, y)]))


@pytest.mark.parametrize("engine", ["fused", "autograd"])
def test_one_output_takes_a_flat_y_of_any_type(engine):
    (X, y), model = rows("bits", 1), nn.Linear(5, 1).double()
    flat = y.flatten().int()
    state, history = fitted(model, X, flat, loss=BCE, validation=(X, flat), engine=engine)
    assert_close(state, by_hand(model, BCE, [(X, y)]))
    model.load_state_dict(state)
    assert history.validation_accuracy[-1] == pytest.approx(((model(X) >= 0) == y).double().mean().item())


@pytest.mark.parametrize("loss", [F.l1_loss, nn.HuberLoss(delta=0.5), partial(F.poisson_nll_loss, full=True)])
@pytest.mark.parametrize("flat_output", [False, True])
def test_whole_numbers_are_neither_broadcast_nor_classes(loss, flat_output):
    X, counts = rows("numbers", 1)[0], torch.arange(22) % 5
    model = nn.Sequential(nn.Linear(5, 1), nn.Flatten(0) if flat_output else nn.Identity()).double()
    given, right = (counts[:, None], counts) if flat_output else (counts, counts[:, None])
    state, history = fitted(model, X, given, loss=loss, validation=(X, given))
    assert_close(state, by_hand(model, loss, [(X, right.double())]))
    assert not history.validation_accuracy


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_your_own_function_gets_y_as_it_was_given(dtype):
    def loss(scores, y):
        return (scores.squeeze(1) - y).square().mean()

    X, y, model = rows("numbers", 1)[0], torch.arange(22).to(dtype) % 2, nn.Linear(5, 1).double()
    state, history = fitted(model, X, y, loss=loss, validation=(X, y))
    assert_close(state, by_hand(model, loss, [(X, y)]))
    assert not history.validation_accuracy


def test_probabilities_are_right_above_a_half():
    (X, y), model = rows("bits", 1), nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()).double()
    state, history = fitted(model, X, y.flatten().long(), loss=nn.BCELoss(), validation=(X, y))
    model.load_state_dict(state)
    assert history.validation_accuracy[-1] == pytest.approx((model(X).round() == y).double().mean().item())


@pytest.mark.parametrize("weights", [None, torch.ones(700)])
@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, partial(partial, F.cross_entropy)])
def test_class_weights_and_ignored_rows_count_as_in_torch(kind, weights):
    X, y = torch.randn(700, 5, dtype=torch.float64), torch.arange(700) // 300  # whole batches are ignored
    loss = kind(weight=torch.tensor([1.0, 5.0, 0.2]).double(), ignore_index=0)
    model = nn.Sequential(nn.Linear(5, 3)).double()
    state, history = fitted(model, X, y, loss=loss, validation=(X, y), sample_weight=weights)
    assert_close(state, by_hand(model, loss, list(zip(X.split(64), y.split(64), strict=True))))
    model.load_state_dict(state)
    assert history.validation_loss[-1] == pytest.approx(loss(model(X), y).item())
    assert history.validation_accuracy[-1] == pytest.approx((model(X).argmax(1) == y)[300:].double().mean().item())


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_going_on_from_a_perfect_fit_is_not_divergence(wrap):
    X, model = rows("numbers", 1)[0], wrap(nn.Linear(5, 1).double())
    y = model(X).detach() + 1e-12
    assert fitted(model, X, y, loss=F.mse_loss)[1].stop_reason == "epochs"
    with pytest.raises(DivergenceError):
        fit(model, optim.SGD(model.parameters(), 100), X, y, 20, loss=F.mse_loss)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_going_on_from_a_perfect_fit_with_a_loss_of_ones_own_is_not_divergence(reduction):
    def own(outputs, y, reduction):
        return F.mse_loss(outputs, y, reduction=reduction)

    X, model = rows("numbers", 1)[0], nn.Linear(5, 1).double()
    y, options = model(X).detach() + 1e-12, {"batch_size": None, "loss": own, "reduction": reduction}
    oracle = deepcopy(model)
    optimizer = torch.optim.Adam(oracle.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        own(oracle(X), y, reduction).backward()
        optimizer.step()
    fit(model, torch.optim.Adam(model.parameters()), X, y, 10, shuffle=False, **options)
    assert_close(model.state_dict(), oracle.state_dict())
    with pytest.raises(DivergenceError):
        fit(model, optim.SGD(model.parameters(), 100), X, y, 20, **options)


def test_a_loss_that_refuses_zero_weights_does_not_hide_divergence():
    def own(outputs, y):
        if not outputs.any():
            raise ValueError("The scale must be positive.")
        return F.mse_loss(outputs, y)

    X, model = rows("numbers", 1)[0], nn.Linear(5, 1).double()
    with pytest.raises(DivergenceError):
        fit(model, optim.SGD(model.parameters(), 100), X, X[:, :1], 20, loss=own)
    assert model.weight.all()


def test_a_built_in_function_is_a_loss():
    (X, y), model = rows("numbers", 3), nn.Linear(5, 3).double()
    assert_close(fitted(model, X, y, loss=torch.dist)[0], by_hand(model, torch.dist, [(X, y)]))


def test_a_network_on_datasets_with_validation_and_accuracy():
    (X, y), model = rows("classes", 3), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    train, test = random_split(TensorDataset(X, y), [15, 7])
    state, history = fitted(model, train, loss=F.cross_entropy, validation=DataLoader(test, 3))
    assert_close(state, by_hand(model, F.cross_entropy, [train[:]]))
    model.load_state_dict(state)
    scores, labels = model(test[:][0]), test[:][1]
    assert history.validation_loss[-1] == pytest.approx(F.cross_entropy(scores, labels).item())
    assert history.validation_accuracy[-1] == pytest.approx((scores.argmax(1) == labels).double().mean().item())
    assert suggest_lr(model, optim.SGD(model.parameters()), train, loss=F.cross_entropy) > 0


@pytest.mark.parametrize("batching", [{"batch_size": 5}, {"batch_sampler": [[0, 1, 2], [3], [9, 4]]}])
def test_a_loader_keeps_its_own_batches(batching):
    loader, model = DataLoader(TensorDataset(*rows("classes", 3)), **batching), nn.Linear(5, 3).double()
    state, history = fitted(model, loader, loss=F.cross_entropy)
    assert (history.steps, history.engine) == (2 * len(loader), "fused" if "batch_size" in batching else "eager")
    assert_close(state, by_hand(model, F.cross_entropy, list(loader)))


def test_a_hook_that_a_callback_adds_is_obeyed():
    def add_hook(run):
        run.model.register_forward_hook(lambda *call: 2 * call[-1])

    assert (
        fitted(nn.Linear(5, 3), *rows("classes", 3), loss=F.cross_entropy, callbacks=[add_hook])[1].engine == "autograd"
    )


def test_a_checkpoint_resumes_exactly_and_knows_its_loss(tmp_path):
    data, model, file = rows("numbers", 3), nn.Linear(5, 3), {"checkpoint": tmp_path / "fit", "resume": True}
    fitted(model, *data, loss=F.mse_loss, epochs=1, **file)
    resumed = fitted(model, *data, loss=nn.MSELoss(), **file)
    assert_close(resumed[0], fitted(model, *data, loss=F.mse_loss)[0], rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"loss is .*l1_loss"):
        fitted(model, *data, loss=F.l1_loss, **file)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.MSELoss, "an instance"),
        ("mse", "a function"),
        (nn.MSELoss(reduction="sum"), "'sum'"),
        (lambda z, y, reduction="sum": F.mse_loss(z, y, reduction=reduction), "'sum'"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted(nn.Linear(5, 3), *rows("numbers", 3), loss=loss)


def test_weights_with_smoothing_make_no_huge_table_of_targets():
    classes = 10_000
    model = nn.Linear(1, classes)
    loss = nn.CrossEntropyLoss(1 + torch.rand(classes), label_smoothing=0.1)
    history = fit(model, optim.SGD(model.parameters()), torch.randn(classes, 1), torch.arange(classes), 0, loss=loss)
    assert history.engine == "autograd" and "memory" in history.engine_reason

"""One suite for every back end's closed-form training. The oracle is autograd with torch.optim, on the CPU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from torchgd import fit, optim
from torchgd.formulas.losses import huber
from torchgd.nn import Adaline, LinearModel, LinearSVM, SoftmaxRegression

MODELS = {"squared": Adaline, "hinge": LinearSVM, "squared hinge": partial(LinearSVM, loss="squared_hinge")}
CLASSIC = list(MODELS)
MODELS |= {"softmax": SoftmaxRegression, "multiclass hinge": partial(LinearSVM, loss="multiclass_hinge")}
MODELS["huber"] = partial(LinearModel, huber(0.5))
RULES = {
    "sgd": ("SGD", {}),
    "sgdm": ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    "adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    "adagrad without eps": ("Adagrad", {"eps": 0}),
    "adam": ("Adam", {"weight_decay": 0.01}),
    "adamw": ("AdamW", {"amsgrad": True, "weight_decay": 0.1}),
    "rmsprop": ("RMSprop", {"momentum": 0.5, "centered": True}),
    "adadelta": ("Adadelta", {"weight_decay": 0.01}),
    "nadam": ("NAdam", {"momentum_decay": 0.5}),
    "radam": ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    "adamax": ("Adamax", {}),
}


def compare_with_autograd(back_end, loss, rule, X, y, outputs, batch_size, extra=None, **options):
    name, settings = RULES[rule]
    start, results = MODELS[loss](X.shape[1], outputs, init="random", dtype=X.dtype), []
    for library, device, engine in ((torch.optim, "cpu", "autograd"), (optim, back_end.device, "auto")):
        model = deepcopy(start).to(device)
        fused = {"fused": back_end.fused} if library is optim else {}
        optimizer = getattr(library, name)(model.parameters(), lr=0.01, **settings, **fused)
        more = extra(model, optimizer) if extra else {}
        history = fit(model, optimizer, X, y, 2, batch_size, engine=engine, **options, **more)
        results.append((model.state_dict(), optimizer.state_dict()["state"], history.loss))
    tolerance = 1e-10 if X.dtype == torch.float64 else 1e-4
    assert_close(*results[::-1], rtol=tolerance, atol=tolerance, check_device=False)
    return history.engine


def data(rows, features, outputs, dtype=torch.float64):
    return torch.randn(rows, features, dtype=dtype) / features**0.5, torch.randint(max(2, outputs), (rows,))


@pytest.mark.parametrize("rule", list(RULES)[:4])
@pytest.mark.parametrize("loss", CLASSIC)
def test_each_loss_with_each_rule(back_end, loss, rule):
    engine = compare_with_autograd(back_end, loss, rule, *data(11, 5, 2), 2, 4)
    assert engine == ("fused" if back_end.fused else "eager")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("rows", "features", "outputs", "batch_size"),
    [(1, 1, 1, 1), (5, 33, 2, 1), (23, 7, 1, 5), (9, 3, 17, 4), (70, 67, 5, None), (45, 1025, 3, 37), (6, 50, 10, 3)],
)
def test_ragged_shapes(back_end, rows, features, outputs, batch_size, dtype):
    compare_with_autograd(
        back_end, "squared hinge", "adagrad", *data(rows, features, outputs, dtype), outputs, batch_size
    )


@pytest.mark.parametrize(("features", "outputs", "batch_size"), [(9, 3, 1), (33, 3, 4), (9, 1, 4), (2, 5, 4)])
def test_targets_weights_sums_and_averages(back_end, features, outputs, batch_size):
    X, targets, weights = data(10, features, 1)[0], torch.randn(10, outputs, dtype=torch.float64), torch.arange(10) % 3
    options = {"sample_weight": weights, "reduction": "sum", "average": True}
    compare_with_autograd(back_end, "squared", "sgdm", X, targets, outputs, batch_size, **options)


def test_a_scheduler_at_each_step(back_end):
    def cycle(model, optimizer):
        return {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)}

    compare_with_autograd(back_end, "hinge", "sgdm", *data(20, 5, 2), 2, 4, extra=cycle)


@pytest.mark.parametrize("rule", ["rmsprop", "adadelta", "nadam", "radam", "adamax"])
def test_the_other_rules(back_end, rule):
    engine = compare_with_autograd(back_end, "hinge", rule, *data(14, 5, 2), 2, 4)
    assert engine == ("fused" if back_end.fused else "eager")


def test_a_product_follows_a_scheduled_momentum(back_end):
    def cycle(model, optimizer):
        return {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)}

    compare_with_autograd(back_end, "hinge", "nadam", *data(12, 5, 2), 2, 4, extra=cycle)


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_a_frozen_parameter(back_end, frozen):
    def freeze(model, optimizer):
        getattr(model, frozen).requires_grad = False
        return {}

    compare_with_autograd(back_end, "hinge", "adagrad", *data(9, 5, 2), 2, 4, extra=freeze, average=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("features", "outputs", "batch_size"), [(5, 5, 4), (33, 3, 4), (5, 1, 4), (5, 1, 1)])
def test_nan_in_padding_stays_there(back_end, features, outputs, batch_size):
    compare_with_autograd(back_end, "squared", "adagrad without eps", *data(9, features, outputs), outputs, batch_size)


@pytest.mark.parametrize("rule", ["sgd", "sgdm", "adagrad"])
@pytest.mark.parametrize(("outputs", "batch_size"), [(1, 1), (17, 3), (3, 20)])
def test_sparse_rows(back_end, rule, outputs, batch_size):
    X, y = data(20, 400, outputs)
    X = X * (torch.rand(20, 400) < 0.03) * 5
    X[3] = 0
    compare_with_autograd(back_end, "hinge", rule, X.to_sparse(), y, outputs, batch_size)


@pytest.mark.parametrize(
    ("loss", "rule", "outputs", "batch_size"),
    [
        ("softmax", "adam", 1, 4),
        ("softmax", "adam", 3, 1),
        ("softmax", "adamw", 19, 4),
        ("multiclass hinge", "adamw", 3, 4),
        ("multiclass hinge", "sgd", 19, 4),
        ("huber", "adam", 2, 4),
    ],
)
def test_exponentials_ties_and_parameters(back_end, loss, rule, outputs, batch_size):
    compare_with_autograd(back_end, loss, rule, *data(11, 5, outputs), outputs, batch_size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("loss", "outputs"), [("softmax", 1), ("softmax", 3), ("multiclass hinge", 3)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_scores_of_ten_thousand_and_sparse_rows(back_end, loss, outputs, dtype):
    X, y = data(12, 5, outputs, dtype)
    for rows in (3e4 * X, (3e4 * X).to_sparse()):
        compare_with_autograd(back_end, loss, "adam", rows, y, outputs, 4)

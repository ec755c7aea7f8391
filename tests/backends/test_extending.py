"""A new loss and a new rule run on every back end, none of which knows them."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from torchgd import fit
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import exp, log, row_sum, sqrt, where
from torchgd.formulas.rules import Rule
from torchgd.nn import LinearModel
from torchgd.optim import SGD, RuleOptimizer


def huber(z, y):
    return where((z - y) * (z - y) < 1, 0.5 * (z - y) * (z - y), huber_slope(z, y) * (z - y) - 0.5)


def huber_slope(z, y):
    return where(z - y > 1, 1.0, where(z - y < -1, -1.0, z - y))


def adadelta(p, g, squares, moves, lr, rho, eps):
    squares = rho * squares + (1 - rho) * g * g
    move = sqrt(moves + eps) / sqrt(squares + eps) * g
    return p - lr * move, squares, rho * moves + (1 - rho) * move * move


ADADELTA = Rule(adadelta, state=("square_avg", "acc_delta"))


class Adadelta(RuleOptimizer):
    def __init__(self, params, lr=1.0, rho=0.9, eps=1e-6, **options):
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, **options})

    def rule(self, group):
        return ADADELTA


class TorchHuber(torch.nn.Linear):
    def loss(self, X, y):
        return torch.nn.functional.huber_loss(self(X), y, reduction="sum") / len(X)


def test_huber_loss_with_adadelta(back_end):
    X, y = torch.randn(20, 5, dtype=torch.float64), 2 * torch.randn(20, 2, dtype=torch.float64)
    expected = TorchHuber(5, 2, dtype=torch.float64)
    start = deepcopy(expected.state_dict())
    loss = fit(expected, torch.optim.Adadelta(expected.parameters()), X, y, 2, 8).loss
    for engine in ("auto", "autograd"):
        model = LinearModel(Loss(huber, huber_slope), 5, 2, device=back_end.device, dtype=torch.float64)
        model.load_state_dict(start)
        history = fit(model, Adadelta(model.parameters(), fused=back_end.fused), X, y, 2, 8, engine=engine)
        assert_close((model.cpu().state_dict(), history.loss), (expected.state_dict(), loss), rtol=1e-10, atol=1e-10)


def optimizer_of(formula, params, **settings):
    class Custom(RuleOptimizer):
        def rule(self, group, rule=Rule(formula)):  # noqa: B008
            return rule

    return Custom(params, {"lr": 0.1, **settings})


@pytest.mark.parametrize(("engine", "fused"), [("fused", None), ("autograd", None), ("autograd", False)])
def test_a_rule_gets_the_step_number_and_its_own_decay(engine, fused):
    def shrinking(p, g, t, lr, weight_decay):
        return (p - lr / t * (g + weight_decay * p) * exp(0 * p) + 0 * log(1 + abs(p)) ** 2,)

    X, y, models = (
        torch.randn(12, 3),
        torch.randn(12, 2),
        [TorchHuber(3, 2), LinearModel(Loss(huber, huber_slope), 3, 2)],
    )
    models[1].load_state_dict(models[0].state_dict())
    optimizer = torch.optim.SGD(models[0].parameters(), 0.1, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    fit(models[0], optimizer, X, y, 2, 4, scheduler=scheduler, scheduler_interval="step")
    fit(
        models[1],
        optimizer_of(shrinking, models[1].parameters(), weight_decay=0.5, fused=fused),
        X,
        y,
        2,
        4,
        engine=engine,
    )
    assert_close(models[1].state_dict(), models[0].state_dict())


def by_signs(p, g, lr):
    return (p - lr * (g > 0) + 0.1 * (g < 0) - (lr > 0) * 0.3 * ((g > 1) * 2 - 1),)


def test_a_comparison_counts_as_0_or_1_in_a_rule(back_end):
    p = torch.zeros(3, dtype=torch.float64, device=back_end.device)
    p.grad = p.new_tensor([-1, 0.5, 3])
    optimizer_of(by_signs, [p], lr=0.2, fused=back_end.fused).step()
    assert p.tolist() == pytest.approx([0.4, 0.1, -0.5], rel=1e-14)


@pytest.mark.parametrize(("outputs", "batch_size"), [(1, 1), (1, 4), (3, 4)])
def test_a_comparison_counts_as_0_or_1_in_a_loss(outputs, batch_size):
    loss = Loss(lambda z, y: 2 * abs(z - y), lambda z, y: (z > y) * 4 - 2)
    X, y, results = torch.randn(8, 3, dtype=torch.float64), torch.randn(8, outputs, dtype=torch.float64), []
    for engine in ("fused", "autograd"):
        model = LinearModel(loss, 3, outputs, dtype=torch.float64)
        fit(model, SGD(model.parameters(), 0.1), X, y, 2, batch_size, engine=engine)
        results.append(model.state_dict())
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_that_no_element_enters_reaches_them_all(dtype):
    class Remembering(RuleOptimizer):
        def rule(self, group):
            return Rule(lambda p, g, last_rate, lr: (where(g > 0, -1.0, 1.0) * lr + p, lr), state=("last_rate",))

    p = torch.ones(40, dtype=dtype)
    p.grad, optimizer = torch.ones_like(p), Remembering([p], {"lr": 0.5})
    optimizer.step()
    assert p.tolist() == optimizer.state[p]["last_rate"].tolist() == [0.5] * 40


def no_tuple(p, g, lr):
    return p - lr * g


def calls_torch(p, g, lr):
    return (p - lr * torch.sigmoid(g),)


def branches(p, g, lr):
    return (p - lr if g > 0 else p,)


def constant(p, g, lr):
    return (0.0,)


def unknown_setting(p, g, rate):
    return (p - rate * g,)


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(
    ("formula", "broken"),
    [
        (no_tuple, "a tuple"),
        (calls_torch, "no torch"),
        (branches, "`if`"),
        (constant, "a constant"),
        (unknown_setting, "'rate'"),
    ],
)
def test_a_broken_rule_is_named(formula, broken, fused):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    with pytest.raises(TypeError, match=f"{formula.__name__}.*{broken}"):
        optimizer_of(formula, [p], fused=fused).step()
    assert p.tolist() == [1, 1, 1]


@pytest.mark.parametrize("slope", [lambda z, y: torch.sigmoid(z), lambda z, y: z - row_sum(z)])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_broken_loss_is_named(slope, batch_size):
    model = LinearModel(Loss(huber, slope), 3, 2)
    with pytest.raises(TypeError, match="<lambda> cannot run on every back end"):
        fit(model, SGD(model.parameters()), torch.ones(4, 3), torch.ones(4, 2), 1, batch_size)

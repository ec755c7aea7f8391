"""A new loss and a new rule run on every back end, none of which knows them."""

from copy import deepcopy

import torch
from torch.testing import assert_close

from torchgd import fit
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import sqrt, where
from torchgd.formulas.rules import Rule
from torchgd.nn import LinearModel
from torchgd.optim import RuleOptimizer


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

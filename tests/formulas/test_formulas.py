import pytest
import torch

from torchgd.formulas import losses, rules
from torchgd.optim import SGD, SGDM, Adagrad


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (SGDM, {}, [0.9, 0.71, 0.439]),
        (SGDM, {"dampening": 0.5}, [0.9, 0.76, 0.584]),
        (SGDM, {"nesterov": True}, [0.81, 0.539, 0.1951]),
        (SGD, {"maximize": True, "weight_decay": 0.1}, [1.09, 1.1791, 1.267309]),
        (Adagrad, {}, [0.9, 0.829289322, 0.771554295]),
        (Adagrad, {"lr_decay": 0.5}, [0.9, 0.852859548, 0.823992034]),
        (Adagrad, {"initial_accumulator_value": 3, "eps": 1}, [0.966666667, 0.935764967, 0.906775172]),
    ],
)
def test_three_steps_from_one(kind, options, expected, fused):
    p = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = kind([p], lr=0.1, fused=fused, **options)
    for value in expected:
        p.grad = torch.ones_like(p)
        optimizer.step()
        assert p.item() == pytest.approx(value, abs=5e-10)


def test_formulas_run_on_plain_numbers():
    assert rules.adagrad(1.0, 2.0, 12.0, t=3, lr=0.2, lr_decay=0.5, eps=0.0) == (0.95, 16.0)
    assert losses.hinge(0.25, -1.0) == 1.25


@pytest.mark.parametrize(
    ("loss", "textbook"),
    [
        (losses.SQUARED, lambda z, y: (z - y) ** 2 / 2),
        (losses.HINGE, lambda z, y: (1 - y * z).relu()),
        (losses.SQUARED_HINGE, lambda z, y: (1 - y * z).relu() ** 2),
    ],
)
def test_value_and_slope_also_on_the_kink(loss, textbook):
    z = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 3] * 2, dtype=torch.float64, requires_grad=True)
    y = torch.tensor([-1.0] * 7 + [1.0] * 7, dtype=torch.float64)
    assert torch.equal(loss.value(z, y), textbook(z, y))
    for value in (textbook, loss.value):
        assert torch.equal(loss.slope(z, y), torch.autograd.grad(value(z, y).sum(), z)[0])
    assert loss.value(torch.tensor(torch.nan), torch.tensor(1.0)).isnan()

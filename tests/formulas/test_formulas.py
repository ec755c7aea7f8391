import pickle

import pytest
import torch
import torch.nn.functional as F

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


def classes_of(y):
    return y.argmax(1)


NEW_LOSSES = [
    (losses.LOGISTIC, lambda z, y: F.binary_cross_entropy_with_logits(z, (y + 1) / 2, reduction="sum")),
    (losses.huber(0.7), lambda z, y: F.huber_loss(z, y, reduction="sum", delta=0.7)),
    (losses.SOFTMAX, lambda z, y: F.cross_entropy(z, classes_of(y), reduction="sum")),
    (losses.MULTICLASS_HINGE, lambda z, y: ((z + (y < 0)).max(1).values - z[y > 0]).sum()),
]


def scores_and_targets(scale):
    z = torch.randn(12, 4, dtype=torch.float64) * scale
    z[0] = 0  # where training starts: every class ties
    return z, F.one_hot(torch.arange(12) % 4).double() * 2 - 1


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize(("loss", "textbook"), NEW_LOSSES)
def test_losses_agree_with_torch(loss, textbook, scale):
    z, y = scores_and_targets(scale)
    torch.testing.assert_close(loss.value(z, y).sum(), textbook(z, y))
    for value in (textbook, loss.value):
        slope = torch.autograd.grad(value(z.requires_grad_(), y).sum(), z)[0]
        torch.testing.assert_close(loss.slope(z, y), slope)


@pytest.mark.parametrize("loss", [losses.SQUARED, losses.SQUARED_HINGE, *(loss for loss, _ in NEW_LOSSES[:3])])
def test_curvature_is_the_derivative_of_the_slope(loss):
    z, y = scores_and_targets(1)
    jacobian = torch.autograd.functional.jacobian(lambda z: loss.slope(z, y), z)
    torch.testing.assert_close(loss.curvature(z, y).flatten(), jacobian.reshape(48, 48).diagonal())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("loss", [losses.SQUARED, losses.HINGE, losses.SQUARED_HINGE, *dict(NEW_LOSSES)])
def test_numpy_gives_the_same_in_the_same_dtype(loss, scale):
    z, y = (tensor.float() for tensor in scores_and_targets(scale))
    for formula in filter(None, (loss.value, loss.slope, loss.curvature)):
        torch.testing.assert_close(torch.from_numpy(formula(z.numpy(), y.numpy())), formula(z, y))


def test_a_loss_with_parameters_compares_and_pickles():
    assert pickle.loads(pickle.dumps(losses.huber(2))) == losses.huber(2.0) != losses.huber(1)
    assert losses.huber(None).with_parameters(2.0) == losses.huber(2)

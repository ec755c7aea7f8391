from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchgd
from torchgd.nn import MLP
from torchgd.nn.mlp import ACTIVATIONS


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("outputs", [1, 3])
def test_the_loss_is_torchs_and_the_gradient_is_autograds(activation, outputs):
    model = MLP(6, [5, 4], outputs, activation, dtype=torch.float64)
    X, y = torch.randn(20, 2, 3, dtype=torch.float64), torch.arange(20) % max(2, outputs)
    scores = model.layers(X.flatten(1))
    expected = F.cross_entropy(scores if outputs > 1 else F.pad(scores, (1, 0)), y)
    assert_close(model.loss(X.numpy(), y), expected)
    assert_close(model.gradient(X, y), torch.autograd.grad(expected, list(model.parameters())))
    assert model.accuracy(X, y) == pytest.approx((model.predict_proba(X).argmax(1) == y).double().mean().item())


@pytest.mark.parametrize("form", [torch.Tensor.numpy, torch.Tensor.to_sparse])
def test_it_learns_what_no_line_separates(form):
    X, y = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]
    model = MLP(2, [16], 2)
    torchgd.fit(model, torchgd.optim.Adam(model.parameters(), 0.05), form(X), y, 100, engine="eager")
    assert model.predict(X).tolist() == y


def test_it_is_saved_and_loaded(tmp_path):
    model, X = MLP(6, (5, 4), 3, "silu", dtype=torch.float64), torch.randn(4, 6)
    torchgd.save(model, tmp_path / "model")
    assert_close(torchgd.load(tmp_path / "model")(X), model(X), rtol=0, atol=0)

    changed = deepcopy(model)
    changed.layers[1] = torch.nn.Tanh()
    with pytest.raises(ValueError, match="layers have been changed"):
        torchgd.save(changed, tmp_path / "other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((6, 5, 3), "a list of them"), ((6, [0], 3), "at least 1"), ((6, [5], 3, "swish"), "'silu', not 'swish'")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MLP(*arguments)


def test_fit_names_rows_of_another_width():
    model = MLP(6, [5], 3)
    with pytest.raises(ValueError, match=r"shape \(rows, 6\), but has \(4, 7\)"):
        torchgd.fit(model, torchgd.optim.SGD(model.parameters()), torch.ones(4, 7), [0, 1, 2, 0])

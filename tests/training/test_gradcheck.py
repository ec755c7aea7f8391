import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchgd import fit, gradcheck
from torchgd.formulas import losses
from torchgd.nn import MLP, Adaline, LinearModel, LinearSVM, SoftmaxRegression, backpropagation
from torchgd.optim import SGD


def failures(report):
    return {(c.weights, c.gradient, c.reference) for c in report.comparisons if not c.ok}


@pytest.mark.parametrize("form", [lambda X: X, lambda X: X * 1e6, lambda X: X * 1e-6, torch.Tensor.to_sparse])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("kind", [Adaline, LinearSVM, partial(LinearSVM, loss="squared_hinge")])
def test_sound_models_pass(blobs, kind, outputs, form):
    model = kind(6, outputs, init="random")
    before = model.weight.clone()
    report = gradcheck(model, form(blobs[0]), blobs[1] % max(2, outputs))
    assert report.ok, report
    assert {"closed form", "fused, packed"} <= {c.gradient for c in report.comparisons}
    assert torch.equal(model.weight, before) and model.weight.dtype == torch.float32


def test_passes_at_the_optimum_where_the_gradient_is_zero(example):
    model, X, y = example
    fit(model, SGD(model.parameters(), lr=0.02), X, y, 20_000, None)
    assert gradcheck(model, X, y).ok


def test_rows_on_the_kink_are_left_out_of_the_differences_alone():
    model = LinearSVM(1)
    model.weight.data.fill_(1)
    report = gradcheck(model, [[-1.0], [1.0], [0.5], [3.0]], [-1, 1, 1, 1])
    assert report.ok and "leave out 2 row(s) on the kink" in str(report)
    assert re.search(r"At random weights, [123] of 4 scores are inside", str(report))


def test_one_wrong_element_fails(blobs):
    class Planted(Adaline):
        def gradient(self, X, y, reduction="mean"):
            weight, bias = super().gradient(X, y, reduction)
            weight[2, 4] += 0.01
            return weight, bias

    report = gradcheck(Planted(6, 3), *blobs)
    assert not report.ok and "FAILED" in str(report)
    assert failures(report) == {(w, "closed form", r) for w in ("own", "random") for r in ("autograd", "differences")}


def test_a_slope_that_ignores_the_margin_fails_at_random_weights_only(blobs):
    always_active = replace(losses.HINGE, slope=lambda z, y: -y)
    found = failures(gradcheck(LinearModel(always_active, 6, 3), *blobs))
    assert {weights for weights, _, _ in found} == {"random"} and len(found) == 6


def test_nan_fails(blobs):
    class Planted(Adaline):
        def gradient(self, X, y, reduction="mean"):
            return super().gradient(X, y)[0], self.bias * torch.nan

    assert not gradcheck(Planted(6, 3), *blobs).ok


@pytest.mark.parametrize(
    "model", [SoftmaxRegression(5), SoftmaxRegression(5, 3), LinearSVM(5, 3, loss="multiclass_hinge")], ids=repr
)
def test_logistic_and_tied_losses_pass_and_the_report_is_brief(model):
    report = gradcheck(model, torch.randn(30, 5), torch.arange(30) % max(2, model.out_features))
    assert report.ok, str(report)
    assert {"fused, dense", "fused, packed"} < {c.gradient for c in report.comparisons if c.reference == "differences"}
    assert "passed" in repr(report) and len(repr(report)) < 120


def network(activation=nn.ReLU, outputs=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 40), activation(), nn.Linear(40, outputs, bias=False))


@pytest.mark.parametrize("scale", [1, 1e-4, 1e3])
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: MLP(6, [40, 20], 3), None),
        (network, nn.CrossEntropyLoss(torch.tensor([1.0, 0.0, 3.0]), reduction="sum")),
        (partial(network, outputs=1), F.l1_loss),
    ],
)
def test_networks_pass(blobs, make, loss, scale):
    report = gradcheck(make(), scale * blobs[0].view(-1, 2, 3), blobs[1], loss=loss)
    assert report.ok, str(report)
    assert {(c.weights, c.reference) for c in report.comparisons if c.gradient == "closed form"} == {
        (weights, reference) for weights in ("own", "random") for reference in ("autograd", "differences")
    }


def test_a_wrong_backward_pass_fails(blobs, monkeypatch):
    monkeypatch.setitem(backpropagation._OPERATIONS, "relu", (torch.relu, lambda slopes, z, value: slopes))
    found = failures(gradcheck(network(), *blobs, loss=F.cross_entropy))
    assert found == {(w, "closed form", r) for w in ("own", "random") for r in ("autograd", "differences")}


def test_a_network_without_a_closed_form_is_refused_with_the_reason(blobs):
    with pytest.raises(ValueError, match="Dropout"):
        gradcheck(network(nn.Dropout), *blobs, loss=F.cross_entropy)


def test_the_report_leads_with_one_weight_and_with_a_wrong_one_if_there_is_one():
    class WrongBias(SoftmaxRegression):
        def gradient(self, X, y):
            weight, bias = super().gradient(X, y)
            return weight, bias + torch.tensor([0, 0, 0.5])

    X, y = torch.randn(20, 2), torch.arange(20) % 3
    right, wrong = (gradcheck(kind(2, 3), X, y) for kind in (SoftmaxRegression, WrongBias))
    assert right.example.by_formula == pytest.approx(right.example.by_differences, rel=1e-6)
    assert wrong.example.by_formula - wrong.example.by_differences == pytest.approx(0.5)
    assert re.match(r".*FAILED\n.*bias\[2\].*\n +by the formula .*\n +by differences ", str(wrong))

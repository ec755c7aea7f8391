import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from torchgd.nn import Adaline, LinearSVM


def test_starts_at_zero_or_at_random():
    assert not LinearSVM(5, 3).weight.any()
    model = Adaline(100, 3, init="random")
    assert (model.weight.shape, model.bias.shape) == ((3, 100), (3,))
    assert model.weight.all() and model.weight.abs().max() <= 0.1


def test_one_output_predicts_signs_and_zero_is_positive():
    model = LinearSVM(1)
    model.weight.data.fill_(1)
    X = [[-2.0], [0.0], [3.0]]
    assert model.predict(X).tolist() == [-1, 1, 1]
    for y in ([0, 1, 0], [-1, 1, -1], [False, True, False], [-1.0, 1.0, -1.0], [[0], [1], [0]]):
        assert model.accuracy(X, y) == pytest.approx(2 / 3)
        assert model.loss(X, y, reduction="none").tolist() == [0, 1, 4]


def test_several_outputs_are_one_against_the_rest():
    model, X, y = Adaline(4, 3, init="random"), torch.randn(9, 4), torch.arange(9) % 3
    targets = torch.nn.functional.one_hot(y).float() * 2 - 1
    expected = torch.nn.functional.mse_loss(model(X), targets, reduction="sum") / 2
    for labels in (y, y.to(torch.uint8), targets):
        assert_close(model.loss(X, labels, reduction="sum"), expected)
        assert_close(model.loss(X, labels), expected / 9)
        assert model.accuracy(X, labels) == int((model(X).argmax(1) == y).sum()) / 9


def test_a_vector_and_a_column_of_targets_do_not_broadcast():
    model, X, y = Adaline(2, init="random"), torch.randn(5, 2), torch.randn(5)
    expected = (model(X)[:, 0] - y).square().mean() / 2
    assert_close(model.loss(X, y), expected)
    assert_close(model.loss(X, y[:, None]), expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        read_only,
        np.ndarray.tolist,
        lambda X: X[::-1].copy()[::-1],
        lambda X: X.astype(">f4"),
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(np.uint16),
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        scipy.sparse.coo_array,
        lambda X: torch.tensor(X).to_sparse(),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_form_of_x_gives_autograds_gradient(form, reduction):
    X, y = np.random.default_rng(0).integers(3, size=(12, 5)).astype(float), np.arange(12) % 3
    model = LinearSVM(5, 3, init="random", loss="squared_hinge")
    expected = torch.autograd.grad(model.loss(torch.tensor(X).float(), y, reduction), model.parameters())
    assert_close(model.gradient(form(X), y, reduction), expected)
    assert_close(torch.autograd.grad(model.loss(form(X), y, reduction), model.parameters()), expected)


def test_the_loss_is_summed_in_float64():
    y = torch.tensor([2.0**13] + [1.0] * 8)  # one loss of 2²⁵, beside which float32 would lose each ½
    assert Adaline(1).loss(torch.zeros(9, 1), y, reduction="sum").item() == 2**25 + 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinearSVM(2).loss(torch.ones(2, 2), [0.0, 1.0]), "must be −1 or \\+1"),
        (lambda: LinearSVM(2).loss(torch.ones(2, 2), [1, 2]), "0 and 1, or −1 and 1"),
        (lambda: LinearSVM(2).loss(torch.ones(3, 2), [-1, 0, 1]), "0 and 1, or −1 and 1"),
        (lambda: LinearSVM(2, 3).loss(torch.ones(2, 2), [0, 3]), "Classes must be 0 to 2"),
        (lambda: LinearSVM(2, 3).loss(torch.ones(2, 2), [-1, 1]), "Classes must be 0 to 2"),
        (lambda: Adaline(2, 3).loss(torch.ones(3, 2), [0.0, 1.0, 2.0]), "integer classes of shape"),
        (lambda: Adaline(2).loss(torch.ones(2, 2), [1, 0, 1]), "X has 2 rows"),
        (lambda: Adaline(2).loss(torch.ones(0, 2), []), "no rows"),
        (lambda: Adaline(2).loss(torch.ones(1, 2), [1], reduction="max"), "reduction must be"),
        (lambda: Adaline(2)(torch.ones(2, 3)), r"shape \(rows, 2\)"),
        (lambda: Adaline(2)([["a", "b"]]), "real numbers"),
        (lambda: Adaline(2).predict([[1, 1], [1, np.nan]]), "Row 1 has no finite score"),
        (lambda: Adaline(0), "at least one feature"),
        (lambda: Adaline(1, init="ones"), "init must be"),
        (lambda: LinearSVM(1, loss="log"), "loss must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

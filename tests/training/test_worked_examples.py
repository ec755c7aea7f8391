"""Both examples are from sadr0b0t's article on gradient descent and ADALINE (Habr, 2019)."""

import pytest
import torch
from pytest import approx

from torchgd import DivergenceError, fit
from torchgd.nn import Adaline
from torchgd.optim import SGD


def descend(model, X, y, epochs, engine, lr=0.001):
    optimizer = SGD(model.parameters(), lr=lr)
    return fit(model, optimizer, X, y, epochs=epochs, batch_size=None, reduction="sum", engine=engine)


def wrong(model, X, y):
    return int((model.predict(X) != torch.as_tensor(y)).sum())


def test_one_feature(example, engine):
    model, X, y = example
    done = 0
    for epoch, b, w, loss, mistakes in [
        (1, -0.8702, -0.6702, 81.12386128, 3),
        (11, -0.77235176, 0.11825224, 1.2477182492, 1),
        (12, -0.77068281, 0.13586403, 0.9673512935, 0),
        (1766, -1.18477657, 0.25844770, 0.3456480221, 0),
        (1767, -1.18483078, 0.25845489, 0.3456450344, 0),
        (62000, -1.22297297, 0.26351351, 0.3445945946, 0),
    ]:
        if epoch == 62000:
            engine = "fused"  # autograd would take half a minute to get there
        assert descend(model, X, y, epoch - done, engine).engine == engine
        done = epoch
        assert (model.bias.item(), model.weight.item()) == approx((b, w), abs=5e-9)
        assert model.loss(X, y, reduction="sum").item() == approx(loss, abs=5e-11)
        assert wrong(model, X, y) == mistakes
        if epoch == 1767:
            assert model.predict([[1.4], [7]]).tolist() == [-1, 1]


def test_a_rate_above_two_over_l_diverges(example, engine):
    with pytest.raises(DivergenceError) as caught:
        descend(*example, 10, engine, lr=0.01)
    assert caught.value.history.loss[1:4] == approx([152.25, 179.41, 211.43], abs=0.005)
    assert caught.value.suggested_lr < 0.0095886


def test_a_rate_just_below_converges(example, engine):
    assert descend(*example, 1500, engine, lr=0.0095).loss[-1] == approx(0.3445945946, abs=1e-9)


@pytest.mark.parametrize("frozen_by", ["requires_grad", "omission"])
def test_with_the_bias_fixed(example, engine, frozen_by):
    model, X, y = example
    model.bias.data.fill_(1)
    model.weight.data.fill_(0.9)
    assert model.loss(X, y, reduction="sum").item() == approx(92.425)
    assert model.gradient(X, y, reduction="sum")[0].item() == approx(190.5)
    model.bias.requires_grad = frozen_by == "omission"
    optimizer = SGD([model.weight] if frozen_by == "omission" else model.parameters(), lr=0.001)
    fit(model, optimizer, X, y, epochs=12, batch_size=None, reduction="sum", engine=engine)
    assert (model.weight.item(), model.bias.item()) == approx((0.02996238, 1), abs=5e-9)
    assert model.loss(X, y, reduction="sum").item() == approx(4.27179306, abs=5e-9)


def test_two_features(engine):
    X = torch.tensor([[2, 3, 1, 5, 10, 1, 6, 7, 10, 6, 7], [1, 1, 2, 2, 3, 5, 6, 6, 7, 8, 8]]).T
    y = [-1, -1, -1, -1, 1, -1, 1, 1, 1, 1, 1]
    model = Adaline(2, dtype=torch.float64)
    for p in model.parameters():
        p.data.fill_(-0.9)
    descend(model, X, y, 12, engine)
    assert [model.bias.item(), *model.weight[0].tolist()] == approx([-0.762718, 0.165023, 0.040271], abs=5e-7)
    assert 2 * model.loss(X, y, reduction="sum").item() == approx(3.598883, abs=5e-7)
    descend(model, X, y, 48, engine)
    assert wrong(model, X, y) == 1
    descend(model, X, y, 1, engine)
    assert wrong(model, X, y) == 0

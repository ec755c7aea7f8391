import numpy as np
import pytest
import torch

from torchgd import EarlyStopping, LossPlateau, WeightsSettled, fit
from torchgd.nn import Adaline
from torchgd.optim import SGD


def descend(example, **options):
    model, X, y = example
    return fit(model, SGD(model.parameters(), lr=0.001), X, y, 5000, None, reduction="sum", **options)


@pytest.mark.parametrize("patience", [1, 3])
def test_loss_plateau(example, engine, patience):
    history = descend(example, stop=LossPlateau(tol=1e-3, patience=patience), engine=engine)
    changes = np.abs(np.diff(history.loss))
    assert history.stop_reason == "loss_plateau"
    assert (changes[-patience:] < 1e-3).all() and (changes[:-patience] >= 1e-3).all()


def test_stochastic_descent_watches_the_smoothed_loss(blobs, engine):
    model, rule, smoothed = Adaline(6, 3).double(), LossPlateau(tol=0.01), []

    def follow(run):
        q = smoothed[-1] if smoothed else run.step_losses.mean()
        for loss in run.step_losses:
            q = (1 - 1 / 150) * q + loss / 150
        smoothed.append(q)

    optimizer = SGD(model.parameters(), lr=0.002)
    history = fit(model, optimizer, *blobs, 100, 1, stop=rule, callbacks=[follow], engine=engine)
    changes = np.abs(np.diff(smoothed))
    assert history.stop_reason == "loss_plateau" and rule.watched == pytest.approx(smoothed)
    assert changes[-1] < 0.01 <= changes[:-1].min()


def test_weights_settled(example, engine):
    path = []
    record = [lambda run: path.append([p.item() for p in run.model.parameters()])]
    history = descend(example, stop=[WeightsSettled(tol=1e-3), LossPlateau(tol=0)], callbacks=record, engine=engine)
    moves = np.abs(np.diff(path, axis=0)).max(1)
    assert history.stop_reason == "weights_settled" and moves[-1] <= 1e-3 < moves[:-1].min()


def test_a_function_as_a_rule(example):
    history = descend(example, stop=lambda run: run.model.accuracy(run.X, run.y) == 1)
    assert (history.epochs, history.stop_reason) == (12, "custom")


@pytest.mark.parametrize(("patience", "reason"), [(3, "early_stopping"), (1000, "epochs")])
@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_early_stopping_restores_the_best_weights(engine, monitor, patience, reason):
    X = torch.randn(240, 40, dtype=torch.float64)
    y = (X[:, 0] + torch.randn(240) > 0).long()
    rule = EarlyStopping(patience=patience, monitor=monitor)
    for _ in range(2):  # a rule can be used again
        model, weights = Adaline(40).double(), []
        history = fit(
            *(model, SGD(model.parameters(), lr=0.05), X[:40], y[:40], 60, 8),
            validation=(X[40:], y[40:]),
            stop=rule,
            callbacks=[lambda run, weights=weights: weights.append(run.model.weight.clone())],
            engine=engine,
        )
        best = np.argmin(history.validation_loss) if monitor == "loss" else np.argmax(history.validation_accuracy)
        assert (history.stop_reason, history.best_epoch) == (reason, best + 1)
        assert history.epochs == min(60, best + 1 + patience) > best + 1
        assert torch.equal(model.weight, weights[best])


def test_bad_rules_are_named(example):
    with pytest.raises(ValueError, match="needs fit\\(validation"):
        descend(example, stop=EarlyStopping())
    with pytest.raises(ValueError, match="patience must be at least 1"):
        LossPlateau(patience=0)
    with pytest.raises(ValueError, match="smoothing"):
        LossPlateau(smoothing=2)

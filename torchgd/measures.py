"""The `Measures` of a linear solver's run, in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchgd.formulas.losses import Loss
from torchgd.matrix.arrays import Features, Floats, Targets, Vector, Weights, signs_of

if TYPE_CHECKING:
    from torch import nn

Data: TypeAlias = tuple[Features, Targets]


class Linear(NamedTuple):
    """A linear model, apart from its weights."""

    loss: Loss
    outputs: int

    def module(self, X: Features) -> nn.Module:
        import torch

        from torchgd.nn import LinearModel

        dtype = torch.float32 if X.dtype == np.float32 else torch.float64
        return LinearModel(self.loss, X.shape[1], self.outputs, dtype=dtype)


class LinearMeasures:
    model_name, device = "LinearModel", "cpu"

    def __init__(self, model: Linear, weights: Callable[[], Weights], data: Data, validation: Data | None) -> None:
        self._loss, self._weights, self._data, self.validation = model.loss, weights, data, validation
        self.shape: tuple[int, int] | None = (model.outputs, data[0].shape[1])

    def checked(self, X: Features, y: ArrayLike) -> Data:
        X, y = X if hasattr(X, "tocsr") else np.asarray(X), np.asarray(y)
        if X.shape != (expected := (len(y), self._data[0].shape[1])):
            raise ValueError(f"X must have shape {expected} for this y and model, not {X.shape}.")
        return X, y

    def sample(self, rows: int) -> Data:
        X, y = self._data
        chosen = np.sort(np.random.default_rng(0).choice(len(y), min(rows, len(y)), replace=False))
        return X[chosen], y[chosen]

    def _scores_and_targets(self, part: Data) -> tuple[Floats, Floats]:
        (X, y), (weights, bias) = part, self._weights()
        scores = X @ weights.T.astype(np.result_type(X.dtype, np.float32)) + bias
        if y.dtype.kind == "f":
            return scores, y.reshape(scores.shape)
        return scores, signs_of(y[:, None], np.arange(len(bias)), len(bias))

    def evaluate(self, part: Data) -> tuple[float, float | None]:
        scores, targets = self._scores_and_targets(part)
        loss = float(self._loss.value(scores, targets).sum()) / len(scores)
        return loss, None if part[1].dtype.kind == "f" else float(np.mean(_classes(scores) == _classes(targets)))

    def gradient_norm(self, part: Data) -> float:
        X = part[0]
        slopes = self._loss.slope(*self._scores_and_targets(part)) / X.shape[0]
        gradient = X.T @ slopes.astype(np.result_type(X.dtype, np.float32))
        return float(np.hypot(np.linalg.norm(gradient), np.linalg.norm(slopes.sum(0))))

    def classified(self, part: Data) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        if part[1].dtype.kind == "f":
            return None
        scores, targets = self._scores_and_targets(part)
        return _classes(targets), _classes(scores)

    def parameters(self) -> dict[str, Vector]:
        return dict(zip(("weight", "bias"), self._weights(), strict=True))


def _classes(scores: Floats) -> NDArray[np.intp]:
    """The output with the largest score; one output stands for two classes."""
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] >= 0).astype(np.intp)

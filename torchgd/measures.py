"""Figures about a model that its fit does not record, for validation and for TensorBoard."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from torch import nn

    from torchgd.formulas.losses import Loss

Features: TypeAlias = "NDArray[np.floating] | csr_array"
Data: TypeAlias = "tuple[Features, NDArray[Any]]"  # X, and class indices or targets
Weights: TypeAlias = tuple[NDArray[np.float64], NDArray[np.float64]]  # (outputs, features) and (outputs,)
Part = TypeVar("Part")


class Linear(NamedTuple):
    """A linear model, apart from its weights."""

    loss: Loss
    outputs: int

    def module(self, X: Features) -> nn.Module:
        import torch

        from torchgd.nn import LinearModel

        dtype = torch.float32 if X.dtype == np.float32 else torch.float64
        return LinearModel(self.loss, X.shape[1], self.outputs, dtype=dtype)


class Measures(Protocol[Part]):
    """Measures a run's current model on parts of the data, and leaves the model and its gradients untouched."""

    model_name: str
    device: str
    shape: tuple[int, int] | None  # a linear model's outputs and features
    validation: Part | None

    def checked(self, X: Any, y: Any) -> Part:
        """The user's rows as a part, or an error that says why they do not fit the model."""

    def sample(self, rows: int) -> Part:
        """At most this many of the training rows, the same ones each time."""

    def evaluate(self, part: Part) -> tuple[float, float | None]:
        """The loss, and the accuracy if the labels are classes."""

    def gradient_norm(self, part: Part) -> float:
        """The length of the mean loss's gradient."""

    def classified(self, part: Part) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        """Each row's true and predicted class index, if this is a linear classifier."""

    def parameters(self) -> dict[str, NDArray[np.float64]]: ...


def sample_of(rows: int, most: int) -> NDArray[np.intp] | slice:
    return slice(None) if rows <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


class LinearMeasures:
    """The `Measures` of a linear solver's run, in NumPy."""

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
        chosen = sample_of(len(y), rows)
        return X[chosen], y[chosen]

    def _scores_and_targets(self, part: Data) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        (X, y), (weights, bias) = part, self._weights()
        scores = X @ weights.T.astype(np.result_type(X.dtype, np.float32)) + bias
        if y.dtype.kind == "f":
            return scores, y.reshape(scores.shape)
        is_class = y[:, None] == np.arange(len(bias)) if len(bias) > 1 else y[:, None] > 0
        return scores, np.where(is_class, 1.0, -1.0)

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

    def parameters(self) -> dict[str, NDArray[np.float64]]:
        return dict(zip(("weight", "bias"), self._weights(), strict=True))


def _classes(scores: NDArray[np.floating]) -> NDArray[np.intp]:
    """The output with the largest score; one output stands for two classes."""
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] >= 0).astype(np.intp)

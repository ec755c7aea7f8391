"""A model's loss and accuracy, from its own methods or from a loss function such as `F.cross_entropy`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.nn import LinearModel
from torchgd.nn.linear import check_reduction, total
from torchgd.training.rows import TensorRows

LossFunction: TypeAlias = Callable[..., Tensor]

_FUNCTION_OF: dict[type, LossFunction] = {
    nn.CrossEntropyLoss: F.cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.MSELoss: F.mse_loss,
}
_OPTIONS = {"weight": None, "pos_weight": None, "ignore_index": -100, "label_smoothing": 0.0, "reduction": "mean"}


def has_hooks(module: nn.Module) -> bool:
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in names)


def _as_function(loss: Any) -> LossFunction:
    """One of torch's loss modules with its default options is the same as a function, which has a closed form."""
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be a function of (scores, y) or an instance of a loss module, not {loss!r}.")
    options = ((getattr(loss, name, default), default) for name, default in _OPTIONS.items())
    if type(loss) in _FUNCTION_OF and not has_hooks(loss):
        unchanged = all(not isinstance(value, Tensor) and value == default for value, default in options)
        return _FUNCTION_OF[type(loss)] if unchanged else loss
    return loss


def _with_reduction(loss: Any, reduction: str, name: str) -> LossFunction:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        loss = copy(loss)
        loss.reduction = reduction
        return loss
    arguments = inspect.signature(loss).parameters.values()
    if any(argument.name == "reduction" or argument.kind is argument.VAR_KEYWORD for argument in arguments):
        return partial(loss, reduction=reduction)
    if reduction != "mean":
        raise TypeError(f"{name} must take reduction={reduction!r} for these options.")
    return loss


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Train or evaluate for a while. A model in that mode already keeps its layers' own, frozen ones included."""
    before = [(layer, layer.training) for layer in model.modules()]
    if model.training != training:
        model.train(training)
    try:
        yield
    finally:
        for layer, mode in before:
            layer.training = mode


class Criterion:
    """Called with a batch, it gives the loss that is minimised.

    Args:
        function: of the model's output and y; None for the model's method `loss(X, y)`.
        weighted: whether the batches have a weight for each row.
    """

    def __init__(
        self, model: nn.Module, function: LossFunction | None = None, reduction: str = "mean", weighted: bool = False
    ) -> None:
        check_reduction(reduction)
        self.model, self._mean = model, reduction == "mean"
        self.function = None if function is None else _as_function(function)
        loss, name = self.function or getattr(model, "loss", None), type(model).__name__
        if not callable(loss):
            raise TypeError(f"{name} needs a method loss(X, y) to be trained, or else pass loss=, such as F.mse_loss.")
        own = getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", "mean"))
        if own not in ("mean", reduction) and (own, reduction) != ("batchmean", "mean"):
            raise ValueError(f"The loss has reduction={own!r}, but fit has reduction={reduction!r}.")
        wanted = "none" if weighted else own if self._mean else reduction
        self._loss = _with_reduction(loss, wanted, "The loss" if self.function else f"{name}.loss")

    def targets(self, y: Tensor, outputs: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """y in the type that torch's losses insist on, and as a column where they would broadcast it by mistake."""
        if self.function in (F.binary_cross_entropy_with_logits, F.mse_loss):
            y = y.to(dtype)
        if not y.is_floating_point():
            return y.long()
        return y[:, None] if y.dim() == 1 and outputs == (1,) else y

    def __call__(self, batch: TensorRows) -> Tensor:
        if self.function:
            scores = self.model(batch.X)
            is_tensor = isinstance(scores, Tensor)
            loss = self._loss(scores, self.targets(batch.y, scores.shape[1:], scores.dtype) if is_tensor else batch.y)
        else:
            loss = self._loss(batch.X, batch.y)
        if batch.weights is None:
            return loss
        if loss.dim() == 0 or len(loss) != len(batch):
            raise ValueError(
                f"With sample_weight, loss(reduction='none') must give a loss for each row, not {loss.shape}."
            )
        terms = loss.numel() if self.function else len(batch)  # torch's losses take their mean over the outputs too
        return total(loss.reshape(len(batch), -1) * batch.weights[:, None]) / (terms if self._mean else 1)

    def _chunks(self, rows: TensorRows, batch_size: int) -> Iterator[TensorRows]:
        """Pieces small enough for a network's activations, or a linear model's scores, to fit in memory."""
        model = self.model
        size = max(batch_size, (1 << 22) // model.out_features if isinstance(model, LinearModel | nn.Linear) else 256)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    @torch.no_grad()
    def loss_on(self, rows: TensorRows, batch_size: int) -> float:
        with in_mode(self.model, training=False):
            chunks = self._chunks(rows, batch_size)
            return sum(float(self(chunk)) * (len(chunk) / len(rows) if self._mean else 1) for chunk in chunks)

    def _right_and_counted(self, rows: TensorRows) -> tuple[float, int]:
        model, y = self.model, rows.y
        if hasattr(model, "accuracy") and not (self.function and isinstance(model, LinearModel)):
            return float(model.accuracy(rows.X, y)) * len(rows), len(rows)  # type: ignore[operator]
        scores = model(rows.X)
        if not isinstance(scores, Tensor):
            return 0, 0
        if scores.shape[1:] in ((), (1,)):  # a logit
            return int(((scores.flatten() >= 0) == (y.flatten() > 0)).sum()), len(y)
        if y.is_floating_point() or scores.dim() != y.dim() + 1:
            return 0, 0
        counted = y != getattr(self.function, "ignore_index", _OPTIONS["ignore_index"])
        return int(((scores.argmax(1) == y) & counted).sum()), int(counted.sum())

    def has_classes(self, y: Tensor) -> bool:
        """Whether these labels are classes for which there is an accuracy."""
        if self.function is F.binary_cross_entropy_with_logits or isinstance(self.function, nn.BCEWithLogitsLoss):
            return y[0].numel() == 1 and bool(((y == 0) | (y == 1)).all())
        if self.function:
            return self.function is not F.mse_loss and not y.is_floating_point()
        return hasattr(self.model, "accuracy") and (not y.is_floating_point() or bool((y.abs() == 1).all()))

    @torch.no_grad()
    def accuracy_on(self, rows: TensorRows, batch_size: int) -> float | None:
        """None if the model's output turns out not to be scores of classes."""
        with in_mode(self.model, training=False):
            right, counted = map(sum, zip(*map(self._right_and_counted, self._chunks(rows, batch_size)), strict=True))
        return right / counted if counted else None

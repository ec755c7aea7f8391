"""A model's loss and accuracy, from its own methods or from a loss function such as `F.cross_entropy`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from math import isfinite, nan
from typing import TypeAlias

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


def overridden(instance: object, base: type, names: tuple[str, ...]) -> str | None:
    """Which of these methods is not the base class's, in words."""
    for name in names:
        own = vars(instance).get(name)
        # A scheduler wraps the optimizer's step, only to note that it was called.
        patched = own is not None and not (
            hasattr(own, "_wrapped_by_lr_sched") and getattr(own, "__wrapped__", None) is getattr(base, name)
        )
        if patched or getattr(type(instance), name) is not getattr(base, name):
            return f"{type(instance).__name__} overrides {name}"
    return None


def _as_function(loss: object) -> LossFunction:
    """One of torch's loss modules with its default options is the same as a function, which has a closed form."""
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be a function of (scores, y) or an instance of a loss module, not {loss!r}.")
    options = ((getattr(loss, name, default), default) for name, default in _OPTIONS.items())
    if isinstance(loss, nn.Module) and type(loss) in _FUNCTION_OF and not has_hooks(loss):
        unchanged = all(not isinstance(value, Tensor) and value == default for value, default in options)
        return _FUNCTION_OF[type(loss)] if unchanged else loss
    return loss


def _with_reduction(loss: LossFunction, reduction: str, name: str) -> LossFunction:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        module = copy(loss)
        vars(module)["reduction"] = reduction
        return module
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
        # Where loss and accuracy are both functions of the scores, one forward pass serves the two.
        plain = isinstance(model, LinearModel) and not overridden(model, LinearModel, ("loss", "predict", "accuracy"))
        self._takes_scores = plain or function is not None
        loss, name = self.function or getattr(model, "loss_of" if plain else "loss", None), type(model).__name__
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

    def _inputs(self, batch: TensorRows) -> Tensor:
        """What the loss compares with y."""
        return self.model(batch.X) if self._takes_scores else batch.X

    def __call__(self, batch: TensorRows) -> Tensor:
        return self._loss_from(self._inputs(batch), batch)

    def _loss_from(self, inputs: Tensor, batch: TensorRows) -> Tensor:
        scored = self.function and isinstance(inputs, Tensor)
        loss = self._loss(inputs, self.targets(batch.y, inputs.shape[1:], inputs.dtype) if scored else batch.y)
        if batch.weights is None:
            return loss
        if loss.dim() == 0 or len(loss) != len(batch):
            raise ValueError(
                f"With sample_weight, loss(reduction='none') must give a loss for each row, not {loss.shape}."
            )
        terms = loss.numel() if self.function else len(batch)  # torch's losses take their mean over the outputs too
        return total(loss.reshape(len(batch), -1) * batch.weights[:, None]) / (terms if self._mean else 1)

    def _has_classes(self, y: Tensor) -> bool:
        if self.function is F.binary_cross_entropy_with_logits or isinstance(self.function, nn.BCEWithLogitsLoss):
            return y[0].numel() == 1 and bool(((y == 0) | (y == 1)).all())
        if self.function:
            return self.function is not F.mse_loss and not y.is_floating_point()
        return hasattr(self.model, "accuracy") and (not y.is_floating_point() or bool((y.abs() == 1).all()))

    def _right_and_counted(self, inputs: Tensor, y: Tensor) -> tuple[float, int]:
        """No rows count if the model's output turns out not to be scores of classes."""
        if not self.function:
            accuracy = getattr(self.model, "accuracy_of" if self._takes_scores else "accuracy")
            return float(accuracy(inputs, y)) * len(y), len(y)
        if not isinstance(inputs, Tensor):
            return 0, 0
        if inputs.numel() == y.numel() == len(y):  # a logit for each row
            return int(((inputs.flatten() >= 0) == (y.flatten() > 0)).sum()), len(y)
        if inputs.dim() != y.dim() + 1:
            return 0, 0
        counted = y.long().ne(getattr(self.function, "ignore_index", -100))
        return int(((inputs.argmax(1) == y) & counted).sum()), int(counted.sum())

    @torch.no_grad()
    def evaluate(self, rows: TensorRows, batch_size: int, accuracy: bool = True) -> tuple[float, float | None]:
        """The loss on any number of rows, and the accuracy if the labels are classes."""
        model, accuracy = self.model, accuracy and self._has_classes(rows.y)
        # Pieces are small enough for a network's activations, or a linear model's scores, to fit in memory.
        size = max(batch_size, (1 << 22) // model.out_features if isinstance(model, LinearModel | nn.Linear) else 256)
        loss, right, counted = 0.0, 0.0, 0
        with in_mode(model, training=False):
            for piece in (rows[start : start + size] for start in range(0, len(rows), size)):
                inputs = self._inputs(piece)
                loss += float(self._loss_from(inputs, piece)) * (len(piece) / len(rows) if self._mean else 1)
                if accuracy:  # scores that overflow have none, and that error would take the place of the fit's own
                    own = self._right_and_counted(inputs, piece.y) if isfinite(loss) else (nan, 1)
                    right, counted = right + own[0], counted + own[1]
        return loss, right / counted if counted else None

    def loss_on(self, rows: TensorRows, batch_size: int) -> float:
        return self.evaluate(rows, batch_size, accuracy=False)[0]

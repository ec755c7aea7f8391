"""A model's loss and accuracy, from its own methods or from a loss function such as `F.cross_entropy`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from math import isfinite, nan
from typing import TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.nn import LinearModel
from torchgd.nn.linear import check_reduction, total
from torchgd.training.rows import TensorRows

LossFunction: TypeAlias = Callable[..., Tensor]

# torch's losses: those of class indices, and those that compare each output with a target of its own.
_OF_CLASSES: dict[type, LossFunction] = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
_ELEMENTWISE: dict[type, LossFunction] = {
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.BCELoss: F.binary_cross_entropy,
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
}
_FUNCTION_OF = _OF_CLASSES | _ELEMENTWISE
_WITH_CLOSED_FORM = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MSELoss)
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
    if isinstance(loss, nn.Module) and type(loss) in _WITH_CLOSED_FORM and not has_hooks(loss):
        unchanged = all(not isinstance(value, Tensor) and value == default for value, default in options)
        return _FUNCTION_OF[type(loss)] if unchanged else loss
    return loss


def _arguments(loss: LossFunction) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(loss).parameters
    except ValueError:  # torch's built-in functions have no signature
        return {}


def _option(loss: LossFunction, name: str) -> object:
    """One of _OPTIONS, as a module's attribute, a `partial`'s keyword or a function's default sets it."""
    argument = _arguments(loss).get(name)
    default = _OPTIONS[name] if argument is None or argument.default is argument.empty else argument.default
    return getattr(loss, name, default)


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
    """

    def __init__(self, model: nn.Module, function: LossFunction | None = None, reduction: str = "mean") -> None:
        check_reduction(reduction)
        self.model, self.reduction, self.mean = model, reduction, reduction == "mean"
        self.function = None if function is None else _as_function(function)
        # Where loss and accuracy are both functions of the scores, one forward pass serves the two.
        plain = isinstance(model, LinearModel) and not overridden(model, LinearModel, ("loss", "predict", "accuracy"))
        self._takes_scores = plain or function is not None
        loss, name = self.function or getattr(model, "loss_of" if plain else "loss", None), type(model).__name__
        if not callable(loss):
            raise TypeError(f"{name} needs a method loss(X, y) to be trained, or else pass loss=, such as F.mse_loss.")
        own = cast(str, _option(loss, "reduction")) if self.function else getattr(loss, "reduction", "mean")
        if own not in ("mean", reduction) and (own, reduction) != ("batchmean", "mean"):
            raise ValueError(f"The loss has reduction={own!r}, but fit has reduction={reduction!r}. Make them agree.")
        self._given: LossFunction = loss
        self._loss = self._with_reduction(own if self.mean else reduction)
        self._mean_over_rows = not self.function or own == "batchmean"
        self._bare = _FUNCTION_OF.get(type(loss), loss.func if isinstance(loss, partial) else loss)  # without options
        self._of_classes, self._elementwise = self._bare in _OF_CLASSES.values(), self._bare in _ELEMENTWISE.values()
        self._ignored = cast(int, _option(loss, "ignore_index") if self.function else _OPTIONS["ignore_index"])
        self._class_weights = cast(Tensor | None, _option(loss, "weight")) if self._of_classes else None

    def _with_reduction(self, reduction: str) -> LossFunction:
        """The loss with another reduction, or an error if it takes none."""
        loss = self._given
        if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
            module = copy(loss)
            vars(module)["reduction"] = reduction
            return module
        arguments = _arguments(loss).values()
        if any(argument.name == "reduction" or argument.kind is argument.VAR_KEYWORD for argument in arguments):
            return partial(loss, reduction=reduction)
        if reduction != "mean":
            name = "The loss" if self.function else f"{type(self.model).__name__}.loss"
            raise TypeError(f"{name} must take reduction={reduction!r} for these options.")
        return loss

    @cached_property
    def _unreduced(self) -> LossFunction:
        return self._with_reduction("none")

    def targets(self, y: Tensor, outputs: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """y in the type that torch's losses insist on, and in the output's shape where they would broadcast it.

        Any other function gets y as it was given: it may well reshape the output itself.
        """
        if self._elementwise:
            one_for_each_row = y.shape[1:].numel() == 1 and outputs in ((), (1,))
            return (y.reshape(-1, *outputs) if one_for_each_row else y).to(dtype)
        return y.long() if self._of_classes and not y.is_floating_point() else y

    def _divisor(self, y: Tensor) -> Tensor | None:
        """With class indices, torch's mean is over the weights of those that it does not ignore."""
        if not (self._of_classes and self.mean) or y.is_floating_point():
            return None
        counted = y.long() != self._ignored
        return (counted if self._class_weights is None else self._class_weights[y.long() * counted] * counted).sum()

    def _inputs(self, batch: TensorRows) -> Tensor:
        """What the loss compares with y."""
        return self.model(batch.X) if self._takes_scores else batch.X

    def __call__(self, batch: TensorRows) -> Tensor:
        return self._loss_from(self._inputs(batch), batch)

    def _loss_from(self, inputs: Tensor, batch: TensorRows) -> Tensor:
        scored = self.function and isinstance(inputs, Tensor)
        targets = self.targets(batch.y, inputs.shape[1:], inputs.dtype) if scored else batch.y
        loss = (self._loss if batch.weights is None else self._unreduced)(inputs, targets)
        divisor = self._divisor(batch.y)
        if batch.weights is None:  # where every row is ignored, torch gives NaN with a gradient of zero
            return loss if divisor is None else loss.where(divisor > 0, 0)
        if loss.dim() == 0 or len(loss) != len(batch):
            raise ValueError(
                f"With sample_weight, loss(reduction='none') must give a loss for each row, not {loss.shape}."
            )
        terms: Tensor | int = len(batch) if self._mean_over_rows else loss.numel()
        terms = terms if divisor is None else divisor.where(divisor > 0, 1)
        return total(loss.reshape(len(batch), -1) * batch.weights[:, None]) / (terms if self.mean else 1)

    def _has_classes(self, y: Tensor) -> bool:
        if self._bare in (F.binary_cross_entropy_with_logits, F.binary_cross_entropy):
            return y[0].numel() == 1 and bool(((y == 0) | (y == 1)).all())
        if self.function:
            return not self._elementwise and not y.is_floating_point()
        return hasattr(self.model, "accuracy") and (not y.is_floating_point() or bool((y.abs() == 1).all()))

    def _right_and_counted(self, inputs: Tensor, y: Tensor) -> tuple[float, int]:
        """No rows count if the model's output turns out not to be scores of classes."""
        if not self.function:
            accuracy = getattr(self.model, "accuracy_of" if self._takes_scores else "accuracy")
            return float(accuracy(inputs, y)) * len(y), len(y)
        if not isinstance(inputs, Tensor):
            return 0, 0
        if self._elementwise:
            threshold = 0.5 if self._bare is F.binary_cross_entropy else 0
            return int(((inputs.flatten() >= threshold) == (y.flatten() > 0)).sum()), len(y)
        # A lone output could be a logit, a probability or a count, and another function does not say which.
        if inputs.dim() != y.dim() + 1 or inputs.shape[1] == 1:
            return 0, 0
        counted = y.long() != self._ignored
        return int(((inputs.argmax(1) == y) & counted).sum()), int(counted.sum())

    @torch.no_grad()
    def evaluate(self, rows: TensorRows, batch_size: int, accuracy: bool = True) -> tuple[float, float | None]:
        """The loss on any number of rows, and the accuracy if the labels are classes."""
        model, accuracy = self.model, accuracy and self._has_classes(rows.y)
        # Pieces are small enough for a network's activations, or a linear model's scores, to fit in memory.
        size = max(batch_size, (1 << 22) // model.out_features if isinstance(model, LinearModel | nn.Linear) else 256)
        loss, divisors, right, counted = 0.0, 0.0, 0.0, 0
        with in_mode(model, training=False):
            for piece in (rows[start : start + size] for start in range(0, len(rows), size)):
                inputs = self._inputs(piece)
                value, divisor = float(self._loss_from(inputs, piece)), self._divisor(piece.y)
                share = (len(piece) if divisor is None else float(divisor)) / len(rows)
                loss, divisors = loss + value * (share if self.mean else 1), divisors + share
                if accuracy:  # scores that overflow have none, and that error would take the place of the fit's own
                    own = self._right_and_counted(inputs, piece.y) if isfinite(loss) else (nan, 1)
                    right, counted = right + own[0], counted + own[1]
        return loss / divisors if self.mean and divisors else loss, right / counted if counted else None

    def loss_on(self, rows: TensorRows, batch_size: int) -> float:
        return self.evaluate(rows, batch_size, accuracy=False)[0]

"""A model's loss and accuracy, from its own methods or from a loss function such as `F.cross_entropy`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import cached_property, partial
from math import isfinite, nan
from typing import TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.nn import LinearModel
from torchgd.nn.base import ScoringModel, check_reduction, total
from torchgd.training.accuracy import IGNORE_INDEX, Classified, ClassLossCalls, classified_by
from torchgd.training.modes import evaluation_mode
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

# `evaluate` takes rows in pieces whose activations fit in memory: a batch, or else so many rows of a network, or so
# many scores of a linear model.
PIECE_ROWS = 256
PIECE_SCORES = 1 << 22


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


def bare_function(loss: LossFunction) -> LossFunction:
    """The function that one of torch's loss modules, or a `partial`, calls with its options."""
    return loss.func if isinstance(loss, partial) else _FUNCTION_OF.get(type(loss), loss)


def _arguments(loss: LossFunction) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(loss).parameters
    except ValueError:  # torch's built-in functions have no signature
        return {}


class Criterion:
    """Called with a batch, it gives the loss that is minimised.

    Args:
        function: of the model's output and y; None for the model's method `loss(X, y)`.
    """

    def __init__(self, model: nn.Module, function: LossFunction | None = None, reduction: str = "mean") -> None:
        check_reduction(reduction)
        if function is not None and (isinstance(function, type) or not callable(function)):
            raise TypeError(
                f"loss must be a function of (scores, y) or an instance of a loss module, not {function!r}."
            )
        self.model = model
        self.function = function
        self.reduction = reduction
        self.mean = reduction == "mean"

        # Where loss and accuracy are both functions of the scores, one forward pass serves the two.
        methods = ("loss", "predict", "accuracy")
        is_ours = isinstance(model, ScoringModel) and not overridden(model, ScoringModel, methods)
        self._takes_scores = is_ours or function is not None
        loss = function
        if function is None:
            loss = getattr(model, "loss_of" if is_ours else "loss", None)
        if not callable(loss):
            raise TypeError(
                f"{type(model).__name__} needs a method loss(X, y) to be trained, or else pass loss=, such as "
                "F.mse_loss."
            )
        self._given: LossFunction = loss
        self._arguments = _arguments(loss)
        self._bare = bare_function(loss)
        self._of_classes = self._bare in _OF_CLASSES.values()
        self._elementwise = self._bare in _ELEMENTWISE.values()

        own_reduction = cast(str, self._option("reduction", "mean"))
        if own_reduction not in ("mean", reduction) and (own_reduction, reduction) != ("batchmean", "mean"):
            raise ValueError(
                f"The loss has reduction={own_reduction!r}, but fit has reduction={reduction!r}. Make them agree."
            )
        self._loss = self._with_reduction(own_reduction if self.mean else reduction)
        self._mean_over_rows = function is None or own_reduction == "batchmean"

    def _option(self, name: str, default: object) -> object:
        """As a module's attribute, a `partial`'s keyword or a function's default sets it now."""
        argument = self._arguments.get(name) if self.function else None
        if argument is not None and argument.default is not argument.empty:
            default = argument.default
        return getattr(self._given, name, default)

    def _with_reduction(self, reduction: str) -> LossFunction:
        """The loss with that reduction, or an error if it takes none."""
        loss = self._given
        if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
            return loss if loss.reduction == reduction else partial(_call_with_reduction, loss, reduction)
        arguments = self._arguments.values()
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

    @property
    def _ignore_index(self) -> int:
        return cast(int, self._option("ignore_index", IGNORE_INDEX))

    def _divisor(self, y: Tensor) -> Tensor | None:
        """With class indices, torch's mean is over the weights of those that it does not ignore."""
        if not (self._of_classes and self.mean) or y.is_floating_point():
            return None
        counted = y.long() != self._ignore_index
        class_weights = self._option("weight", None)
        if isinstance(class_weights, Tensor):
            classes = y.long().where(counted, 0)  # any class will do for an ignored row
            return (class_weights[classes] * counted).sum()
        return counted.sum()

    def _inputs(self, batch: TensorRows) -> Tensor:
        """What the loss compares with y."""
        if not self._takes_scores:
            return batch.X
        output = self.model(batch.X)
        is_torchs = self._of_classes or self._elementwise
        if is_torchs and len(batch) == 1 and output.shape[:1] != (1,):
            return output[None]  # the model's `squeeze()` has taken the dimension of the rows too
        return output

    def __call__(self, batch: TensorRows) -> Tensor:
        return self._loss_from(self._inputs(batch), batch)

    def _loss_from(self, inputs: Tensor, batch: TensorRows) -> Tensor:
        targets = batch.y
        if self.function and isinstance(inputs, Tensor):
            targets = self.targets(batch.y, inputs.shape[1:], inputs.dtype)
        divisor = self._divisor(batch.y)
        if batch.weights is None:
            loss = self._loss(inputs, targets)
            # Where every row is ignored, torch gives NaN with a gradient of zero.
            return loss if divisor is None else loss.where(divisor > 0, 0)

        losses = self._unreduced(inputs, targets)
        if losses.dim() == 0 or len(losses) != len(batch):
            raise ValueError(
                f"With sample_weight, loss(reduction='none') must give a loss for each row, not {losses.shape}."
            )
        loss = total(losses.reshape(len(batch), -1) * batch.weights[:, None])
        if not self.mean:
            return loss
        if divisor is not None:
            return loss / divisor.where(divisor > 0, 1)
        return loss / (len(batch) if self._mean_over_rows else losses.numel())

    def _has_classes(self, y: Tensor) -> bool:
        if self._bare in (F.binary_cross_entropy_with_logits, F.binary_cross_entropy):
            return y[0].numel() == 1 and bool(((y == 0) | (y == 1)).all())
        if self.function:
            return not self._elementwise and not y.is_floating_point()
        return hasattr(self.model, "accuracy") and (not y.is_floating_point() or bool((y.abs() == 1).all()))

    def _right_and_counted(self, inputs: Tensor, y: Tensor, calls: list[Classified]) -> tuple[float, int] | None:
        """None if the model's output turns out not to be scores of these classes."""
        if not self.function:
            accuracy = getattr(self.model, "accuracy_of" if self._takes_scores else "accuracy")
            return float(accuracy(inputs, y)) * len(y), len(y)
        if self._elementwise:
            threshold = 0.5 if self._bare is F.binary_cross_entropy else 0
            return int(((inputs.flatten() >= threshold) == (y.flatten() > 0)).sum()), len(y)
        classified = classified_by(calls, inputs, y, self._ignore_index)
        return classified.right_and_counted() if classified else None

    @torch.no_grad()
    def evaluate(self, rows: TensorRows, batch_size: int, accuracy: bool = True) -> tuple[float, float | None]:
        """The loss on any number of rows, and the accuracy if the labels are classes."""
        model = self.model
        accuracy = accuracy and self._has_classes(rows.y)
        is_linear = isinstance(model, LinearModel | nn.Linear)
        size = max(batch_size, PIECE_SCORES // cast(int, model.out_features) if is_linear else PIECE_ROWS)
        loss = 0.0
        shares = 0.0
        right = 0.0
        counted = 0
        with evaluation_mode(model):
            for start in range(0, len(rows), size):
                piece = rows[start : start + size]
                inputs = self._inputs(piece)
                divisor = self._divisor(piece.y)
                share = (len(piece) if divisor is None else float(divisor)) / len(rows)
                calls = ClassLossCalls()
                with calls if accuracy and self.function else nullcontext():
                    piece_loss = self._loss_from(inputs, piece)
                loss += float(piece_loss) * (share if self.mean else 1)
                shares += share
                if not accuracy:
                    continue
                # Scores that overflow have no accuracy, and that error would take the place of the fit's own.
                counts = self._right_and_counted(inputs, piece.y, calls.seen) if isfinite(loss) else (nan, 1)
                if counts is None:
                    accuracy = False
                    continue
                piece_right, piece_counted = counts
                right += piece_right
                counted += piece_counted
        if self.mean and shares:
            loss /= shares
        return loss, right / counted if accuracy and counted else None

    def loss_on(self, rows: TensorRows, batch_size: int) -> float:
        return self.evaluate(rows, batch_size, accuracy=False)[0]


def _call_with_reduction(loss: nn.Module, reduction: str, inputs: Tensor, targets: Tensor) -> Tensor:
    """A loss module with its options as they are now, since a callback may change them, but another reduction."""
    changed = copy(loss)
    vars(changed)["reduction"] = reduction
    return changed(inputs, targets)

"""torch's losses and their options, as a formula, labels for it, and a factor on each row's loss."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.formulas import loss_options, losses
from torchgd.formulas.losses import Loss
from torchgd.training.chains import Chain
from torchgd.training.criterion import LossFunction, bare_function, has_hooks, overridden

MOST_TARGETS = 1 << 26  # to make from class indices, with one for every row and class: 256 MiB in float32


class Labelled(NamedTuple):
    """A loss of torch's on some rows, in the terms of `formulas`.

    Attributes:
        y: class indices (rows,), or targets (rows, outputs).
        factors: on the loss of each row, or of them all.
        counts: torch's mean divides a batch's loss by the sum of these over its rows, or of this for every row.
    """

    loss: Loss
    y: Tensor
    factors: Tensor | float = 1.0
    counts: Tensor | int = 1


class TorchLoss(NamedTuple):
    """One of the functions that have a formula. Tensors in its options are held as lists, to be compared by value."""

    function: LossFunction
    options: dict[str, object]

    def labelled(self, y: Tensor, chain: Chain) -> Labelled | str:
        """The loss on y, which is in the form that torch's function takes, or why it has no formula there."""
        return _FORMS[self.function](y, chain, **self.options)


def _weights_like(numbers: object, chain: Chain) -> Tensor:
    return chain.layers[-1].weight.new_tensor(numbers)


def _cross_entropy(
    y: Tensor, chain: Chain, weight: list[float] | None = None, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Labelled | str:
    """A log-softmax at the end of the chain makes no difference, as this takes another."""
    classes = len(chain.layers[-1].weight)
    weights = _weights_like([1.0] * classes if weight is None else weight, chain)
    if classes == 1 or weights.shape != (classes,) or not 0 <= label_smoothing <= 1:
        return "the loss's options do not fit the model's classes"

    def soft_targets(probabilities: Tensor) -> Tensor:
        return (probabilities * (1 - label_smoothing)).add_(label_smoothing / classes).mul_(weights)

    if y.is_floating_point():
        if y.shape[1:] != (classes,) or ignore_index >= 0:
            return "y does not hold a probability for each class"
        return Labelled(loss_options.CROSS_ENTROPY, soft_targets(y))

    if y.dim() != 1:
        return "y does not hold one class for each row"
    counted = y != ignore_index
    ignores_rows = not counted.all()
    if ignores_rows:
        y = y.where(counted, 0)  # any class will do, with a factor of 0
    if not all(0 <= end < classes for end in y.aminmax()):
        return "y holds a class that the model has no output for"
    loss = loss_options.smoothed(label_smoothing, classes) if label_smoothing else losses.SOFTMAX
    if weight is None and not ignores_rows:
        return Labelled(loss, y)
    counts = weights[y] * counted
    if weight is None or not label_smoothing:
        return Labelled(loss, y, factors=counts, counts=counts)
    if not weights.all():  # a batch could then have a loss, and no weight to divide it by
        return "the loss smooths labels onto a class of weight 0"
    if len(y) * classes > MOST_TARGETS:
        return "class weights with label smoothing would take too much memory for so many rows and classes"
    one_hot = weights.new_zeros(len(y), classes).scatter_(1, y[:, None], 1)
    return Labelled(loss_options.CROSS_ENTROPY, soft_targets(one_hot), counted.to(weights.dtype), counts)


def _nll(y: Tensor, chain: Chain, weight: list[float] | None = None, ignore_index: int = -100) -> Labelled | str:
    if not chain.log_softmax or y.is_floating_point():
        return "nll_loss has a formula only for class indices, after a log-softmax"
    return _cross_entropy(y, chain, weight, ignore_index)


def _binary_cross_entropy(y: Tensor, chain: Chain, weight: object = None, pos_weight: object = None) -> Labelled | str:
    """Each output's loss is positive·ln(1 + e⁻ᶻ) + negative·ln(1 + eᶻ), for two weights that follow from its label."""
    is_hard = bool(((y == 0) | (y == 1)).all())
    if weight is None and pos_weight is None:
        return Labelled(losses.LOGISTIC, 2 * y - 1) if is_hard else Labelled(loss_options.SOFT_LOGISTIC, y)
    weight, pos_weight = (_weights_like(1.0 if given is None else given, chain) for given in (weight, pos_weight))
    one_row = (1, *chain.output_shape)
    if any(given.shape not in ((), (1,), one_row[1:], one_row) for given in (weight, pos_weight)):
        return "the loss's weights are not the same for every row"
    positive = weight * pos_weight * y
    negative = weight * (1 - y)
    if positive.min() < 0 or negative.min() < 0:
        return "the loss has a negative weight, or a label outside 0 to 1"
    if is_hard:
        return Labelled(loss_options.WEIGHTED_LOGISTIC, positive - negative)
    if y.shape[1] > 1:
        return "the loss has both weights and soft labels, for several outputs"
    both = positive + negative
    return Labelled(loss_options.SOFT_LOGISTIC, positive / both.where(both > 0, 1), factors=both[:, 0])


def _mse(y: Tensor, chain: Chain) -> Labelled:
    return Labelled(losses.SQUARED, y, factors=2.0)  # torch's has no ½


def _l1(y: Tensor, chain: Chain) -> Labelled:
    return Labelled(loss_options.ABSOLUTE, y)


def _huber(y: Tensor, chain: Chain, delta: float = 1.0) -> Labelled:
    return Labelled(losses.huber(delta), y)


def _smooth_l1(y: Tensor, chain: Chain, beta: float = 1.0) -> Labelled:
    return Labelled(losses.huber(beta), y, factors=1 / beta) if beta else _l1(y, chain)


def _elementwise(form: Callable[..., Labelled | str], y: Tensor, chain: Chain, **options: object) -> Labelled | str:
    """For the losses that compare each output with a target of its own, and take their mean over the outputs too."""
    if chain.log_softmax:
        return "after a log-softmax, only nll_loss and cross_entropy have a formula"
    if y.shape[1:] != chain.output_shape:
        return "y does not hold one target for each output"
    y = y.reshape(len(y), -1)
    labelled = form(y, chain, **options)
    return labelled if isinstance(labelled, str) else labelled._replace(counts=y.shape[1])


_OF_CLASSES: dict[LossFunction, Callable[..., Labelled | str]] = {F.cross_entropy: _cross_entropy, F.nll_loss: _nll}
_ELEMENTWISE: dict[LossFunction, Callable[..., Labelled | str]] = {
    F.binary_cross_entropy_with_logits: _binary_cross_entropy,
    F.mse_loss: _mse,
    F.l1_loss: _l1,
    F.huber_loss: _huber,
    F.smooth_l1_loss: _smooth_l1,
}
_FORMS = _OF_CLASSES | {function: partial(_elementwise, form) for function, form in _ELEMENTWISE.items()}


@cache
def _option_names(function: LossFunction) -> list[str]:
    """The options that have a formula: those that the function's form takes after y and the chain."""
    return list(inspect.signature((_OF_CLASSES | _ELEMENTWISE)[function]).parameters)[2:]


def read_loss(loss: LossFunction, chain: Chain) -> TorchLoss | str:
    """A function, a `partial` of one or a module, with its options as they are now; or why it has no formula."""
    function = bare_function(loss)
    if not any(function is known for known in _FORMS) or (isinstance(loss, partial) and loss.args):
        return "the loss is not one of torch's that have a formula"
    names = _option_names(function)
    if isinstance(loss, nn.Module):
        if has_hooks(loss) or overridden(loss, type(loss), ("forward",)):
            return "the loss has hooks, or another forward"
        options = {name: getattr(loss, name) for name in names}
    else:
        keywords = loss.keywords if isinstance(loss, partial) else {}
        options = {name: value for name, value in keywords.items() if name != "reduction" and value is not None}
    for name, value in options.items():
        if name not in names:
            return f"the loss's option {name} has no formula"
        if isinstance(value, Tensor):
            if value.requires_grad:
                return f"the loss's {name} needs a gradient"
            like = chain.layers[-1].weight
            if function in _OF_CLASSES and (value.dtype, value.device) != (like.dtype, like.device):
                return f"the loss's {name} has another dtype or device than the model"  # which torch refuses
            options[name] = value.tolist()
    return TorchLoss(function, options)

"""Recognise a fit whose gradient has a closed form: one of our linear models, or `nn.Linear` with a common loss."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.formulas import losses
from torchgd.nn import LinearModel
from torchgd.training.criterion import Criterion, has_hooks, overridden
from torchgd.training.rows import TensorRows

if TYPE_CHECKING:
    from torchgd.formulas.activations import Activation

_LOSSES = {
    F.cross_entropy: losses.SOFTMAX,
    F.binary_cross_entropy_with_logits: losses.LOGISTIC,
    F.mse_loss: losses.SQUARED,
}


class ClosedForm(NamedTuple):
    """A fit as the fused and eager engines see it.

    Attributes:
        parameters: each layer's weight and then its bias. A missing bias is a frozen tensor of zeros.
        hidden: the width and the activation of each layer but the last.
        loss: of the last layer's scores.
        outputs: the last layer's width.
        rows: with y as class indices or targets, and weights that make the two losses equal.
    """

    parameters: tuple[Tensor, ...]
    hidden: tuple[tuple[int, "Activation"], ...]
    loss: losses.Loss
    outputs: int
    rows: TensorRows


def against_model(criterion: Criterion) -> str | None:
    """Why the closed-form gradient might not be autograd's, if the model or the loss gives a reason."""
    model, name = criterion.model, type(criterion.model).__name__
    if not isinstance(model, nn.Linear if criterion.function else LinearModel):
        return f"{name} is not " + ("a torch.nn.Linear" if criterion.function else "one of torchgd's linear models")
    assert isinstance(model, nn.Linear | LinearModel)
    if criterion.function and not any(criterion.function is known for known in _LOSSES):
        return "the loss is not cross_entropy, binary_cross_entropy_with_logits or mse_loss, with default options"
    shapes = {"weight": (model.out_features, model.in_features), "bias": (model.out_features,)}
    if isinstance(model, nn.Linear) and model.bias is None:
        del shapes["bias"]
    if [name for name, _ in model.named_parameters()] != list(shapes):
        return "the model has parameters other than its weight and bias"
    if has_hooks(model):
        return "the model has hooks"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()):
        return "a parameter has hooks"
    if any(p.shape != shapes[name] for name, p in model.named_parameters()):
        return "the weight or the bias has been given another shape"
    dtype, device = model.weight.dtype, model.weight.device
    if dtype not in (torch.float32, torch.float64) or any(
        (p.dtype, p.device) != (dtype, device) for p in model.parameters()
    ):
        return "the parameters are not both float32 or both float64, on one device"
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if criterion.function:
        return overridden(model, nn.Linear, ("forward", "__call__"))
    return overridden(model, LinearModel, ("forward", "features", "loss", "loss_of", "__call__"))


def _labels(loss: losses.Loss, y: Tensor, outputs: int) -> Tensor | None:
    """torch's targets as ours; None for those that our loss does not take, such as probabilities."""
    if loss.tied:
        indices = y.dim() == 1 and not y.is_floating_point() and outputs > 1
        return y if indices and all(0 <= end < outputs for end in y.aminmax()) else None
    if y.shape[1:] != (outputs,):
        return None
    if loss.takes_classes:
        return 2 * y - 1 if ((y == 0) | (y == 1)).all() else None
    return y


def closed_form(criterion: Criterion, rows: TensorRows) -> ClosedForm | str:
    """The fit in closed form, or why its gradient might not be autograd's."""
    if reason := against_model(criterion):
        return reason
    model = criterion.model
    if isinstance(model, LinearModel):
        rows = TensorRows(rows.X, model.labels(rows.y, len(rows)), rows.weights, rows.memo)
        return ClosedForm((model.weight, model.bias), (), model.objective, model.out_features, rows)
    assert isinstance(model, nn.Linear) and criterion.function
    loss, outputs, weight = _LOSSES[criterion.function], model.out_features, model.weight
    y = _labels(loss, criterion.targets(rows.y, (outputs,), weight.dtype), outputs)
    if y is None or rows.X.dim() != 2:
        return "the rows are not a matrix with one class, or one target for each output, in each row"
    bias = nn.Parameter(weight.new_zeros(outputs), requires_grad=False) if model.bias is None else model.bias
    # torch's squared error has no ½, and its elementwise losses take their mean over the outputs too.
    factor = (2 if loss is losses.SQUARED else 1) / (outputs if criterion.mean and not loss.tied else 1)
    weights = rows.weights
    if factor != 1:
        weights = weight.new_full((len(rows),), factor) if weights is None else weights * factor
    return ClosedForm((weight, bias), (), loss, outputs, TensorRows(rows.X, y, weights, rows.memo))

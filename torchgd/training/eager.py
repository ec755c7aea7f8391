"""The eager engine's gradient: the closed form, by matrix products."""

import torch
from torch import Tensor

from torchgd.formulas.losses import SOFTMAX, Loss
from torchgd.formulas.operations import evaluate
from torchgd.nn.backpropagation import backward_pass, forward_pass
from torchgd.nn.base import total
from torchgd.nn.inputs import targets_of
from torchgd.training.closed_form import ClosedForm
from torchgd.training.rows import TensorRows


@torch.no_grad()
def differentiate(form: ClosedForm, batch: TensorRows, mean: bool) -> Tensor:
    """Set the parameters' gradients for a batch of the form's rows, and return its loss."""
    parameters, activations = form.parameters, form.activations
    forward = forward_pass(parameters, activations, batch.X)
    values, slopes = _values_and_slopes(form.loss, forward.scores[-1], batch.y)
    share: Tensor | float = 1 / len(batch) if mean else 1.0
    if batch.weights is not None:
        share = batch.weights[:, None] * share
    wanted = [p.requires_grad for p in parameters]
    gradients = backward_pass(parameters, activations, forward, slopes * share, wanted)
    for position, p in enumerate(parameters):
        p.grad = gradients.get(position)
    return total(values * share)


def _values_and_slopes(loss: Loss, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if loss == SOFTMAX and not labels.is_floating_point():
        # The usual case. On tensors its formulas take 26 operations, which autograd would beat.
        log_probabilities = scores.log_softmax(1)
        classes = labels[:, None]
        values = -log_probabilities.gather(1, classes)
        return values, log_probabilities.exp_().scatter_add_(1, classes, torch.full_like(values, -1))
    targets = targets_of(labels, scores.shape[1], scores.dtype)
    return evaluate(loss.value, scores, targets), evaluate(loss.slope, scores, targets)

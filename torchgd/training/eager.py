"""The eager engine's gradient: the closed form, by matrix products."""

import torch
from torch import Tensor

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
    scores, targets = forward.scores[-1], targets_of(batch.y, form.outputs, batch.X.dtype)
    share: Tensor | float = 1 / len(batch) if mean else 1.0
    if batch.weights is not None:
        share = batch.weights[:, None] * share
    slopes = evaluate(form.loss.slope, scores, targets) * share
    gradients = backward_pass(parameters, activations, forward, slopes, [p.requires_grad for p in parameters])
    for position, p in enumerate(parameters):
        p.grad = gradients.get(position)
    return total(evaluate(form.loss.value, scores, targets) * share)

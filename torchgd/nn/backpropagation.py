"""The forward and the backward pass through a chain of linear layers and activations, by matrix products."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgd.formulas.activations import Activation

_aten = torch.ops.aten

# torch has one operation for each activation, where its formula would take up to a dozen. The first function takes the
# scores z, and the second multiplies slopes by the derivative there, given z and the activation's value.
_OPERATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "identity": (lambda z: z, lambda slopes, z, value: slopes),
    "relu": (torch.relu, lambda slopes, z, value: _aten.threshold_backward.default(slopes, z, 0)),
    "leaky_relu": (F.leaky_relu, lambda slopes, z, value, leak: _aten.leaky_relu_backward(slopes, z, leak, False)),
    "tanh": (torch.tanh, lambda slopes, z, value: _aten.tanh_backward.default(slopes, value)),
    "sigmoid": (torch.sigmoid, lambda slopes, z, value: _aten.sigmoid_backward.default(slopes, value)),
    "silu": (F.silu, lambda slopes, z, value: _aten.silu_backward.default(slopes, z)),
    "gelu": (F.gelu, lambda slopes, z, value: _aten.gelu_backward.default(slopes, z)),
    "gelu_tanh": (
        lambda z: F.gelu(z, approximate="tanh"),
        lambda slopes, z, value: _aten.gelu_backward.default(slopes, z, approximate="tanh"),
    ),
}


class ForwardPass(NamedTuple):
    """What each layer was given, and its scores before any activation."""

    inputs: list[Tensor]
    scores: list[Tensor]


def forward_pass(parameters: Sequence[Tensor], activations: Sequence[Activation], X: Tensor) -> ForwardPass:
    """`parameters` are each layer's weight and then its bias. Every layer but the last has an activation."""
    inputs = [X]
    scores = [F.linear(X, parameters[0], parameters[1])]
    for activation, weight, bias in zip(activations, parameters[2::2], parameters[3::2], strict=True):
        activate, _ = _OPERATIONS[activation.name]
        inputs.append(activate(scores[-1], *activation.parameters))
        scores.append(F.linear(inputs[-1], weight, bias))
    return ForwardPass(inputs, scores)


def backward_pass(
    parameters: Sequence[Tensor],
    activations: Sequence[Activation],
    forward: ForwardPass,
    slopes: Tensor,
    wanted: Sequence[bool],
) -> dict[int, Tensor]:
    """The gradients of the wanted parameters, by their positions, from the loss's slopes at the last layer's scores.

    In each layer ∂L/∂W = slopesᵀ·inputs and ∂L/∂b = Σ slopes. The layer below has (slopes·W) ∘ activation′(z).
    """
    gradients = {}
    for layer in reversed(range(len(forward.scores))):
        weight_at, bias_at = 2 * layer, 2 * layer + 1
        if wanted[weight_at]:
            gradients[weight_at] = slopes.t().mm(forward.inputs[layer]).contiguous()
        if wanted[bias_at]:
            gradients[bias_at] = slopes.sum(0)
        if not any(wanted[:weight_at]):
            break
        activation = activations[layer - 1]
        z = forward.scores[layer - 1]
        _, times_derivative = _OPERATIONS[activation.name]
        slopes = times_derivative(slopes.mm(parameters[weight_at]), z, forward.inputs[layer], *activation.parameters)
    return gradients

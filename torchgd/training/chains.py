"""Recognise a chain: linear layers and elementwise activations, perhaps after a flatten and before a log-softmax.

A linear model is the chain of one layer. Every model is read in the same way, by tracing its `forward`. For a
`Sequential` that calls each layer, whose own `forward` calls one of the functions that are recorded here.
"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from math import prod
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchgd.formulas import activations
from torchgd.formulas.activations import Activation
from torchgd.nn import MLP, LinearModel
from torchgd.training.criterion import overridden
from torchgd.training.tracing import Function, Opaque, TracedParameter, Tracer, Untraceable

_ROWS = Opaque()  # the number of rows, which differs from batch to batch


class LinearLayer:
    """Two are equal if they have the same parameters, and those had one shape, dtype and device when read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self._key = id(weight), id(bias), weight.shape, weight.dtype, weight.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LinearLayer) and self._key == other._key


@dataclass
class Chain:
    """What a model does to each row.

    Attributes:
        activations: one after each layer but the last.
        output_shape: of one row. It is () where the model drops the dimension of its only output.
    """

    layers: list[LinearLayer]
    activations: list[Activation]
    output_shape: tuple[int, ...]
    log_softmax: bool = False

    @property
    def parameters(self) -> list[Tensor]:
        return [p for layer in self.layers for p in (layer.weight, layer.bias) if p is not None]


class _Batch(Opaque):
    """Stands for a batch on its way through the model. Its methods are a tensor's, and each extends the chain.

    It can be used only once, so that the model has no second path, and an operation in place is like any other.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._used = False
        self.shape = (_ROWS, *chain.output_shape)
        self.ndim = len(self.shape)

    def size(self, dim: int | None = None) -> object:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def _take(self) -> Chain:
        if self._used:
            raise Untraceable("uses a result twice")
        self._used = True
        return self._chain

    def _take_scores(self) -> Chain:
        """For the operations that must come straight after a layer."""
        chain = self._take()
        if len(chain.activations) == len(chain.layers) or chain.log_softmax:
            raise Untraceable("applies an activation that does not follow a linear layer")
        return chain

    def _reshaped(self, row_shape: tuple[int, ...]) -> "_Batch":
        chain = self._take()
        if prod(row_shape) != prod(chain.output_shape):
            raise Untraceable("gives the batch another number of rows")
        chain.output_shape = row_shape
        return _Batch(chain)

    def reshape(self, *shape: int | Sequence[int]) -> "_Batch":
        rows, *sizes = shape[0] if isinstance(shape[0], tuple | list) else cast(Sequence[int], shape)
        row_shape = [int(size) for size in sizes]
        if rows is _ROWS and -1 in row_shape:
            row_shape[row_shape.index(-1)] = prod(self._chain.output_shape) // -prod(row_shape)
        elif rows is not _ROWS and rows != -1:
            raise Untraceable("gives the batch a fixed number of rows")
        return self._reshaped(tuple(row_shape))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "_Batch":
        dimensions = range(self.ndim)
        row_shape = self._chain.output_shape
        first = dimensions[start_dim]
        last = dimensions[end_dim]
        if first == 0:
            return self._reshaped(row_shape[last:])
        return self._reshaped((*row_shape[: first - 1], prod(row_shape[first - 1 : last]), *row_shape[last:]))

    def squeeze(self, dim: int | None = None) -> "_Batch":
        dimensions = range(self.ndim)
        chosen = dimensions if dim is None else [dimensions[dim]]
        sizes = enumerate(self._chain.output_shape, 1)
        return self._reshaped(tuple(size for position, size in sizes if size > 1 or position not in chosen))

    def contiguous(self) -> "_Batch":
        return _Batch(self._take())

    def _linear(self, weight: TracedParameter, bias: TracedParameter | None = None) -> "_Batch":
        chain = self._take()
        layer = LinearLayer(weight.parameter, None if bias is None else bias.parameter)
        if chain.log_softmax:
            raise Untraceable("comes after a log-softmax")
        if layer.weight.dim() != 2 or (layer.bias is not None and layer.bias.shape != layer.weight.shape[:1]):
            raise Untraceable("has a weight or a bias of another shape than a linear layer's")
        if chain.output_shape != layer.weight.shape[1:]:
            raise Untraceable(f"takes rows of {layer.weight.shape[1]} numbers, and not of shape {chain.output_shape}")
        if len(chain.activations) < len(chain.layers):
            chain.activations.append(activations.IDENTITY)
        chain.layers.append(layer)
        chain.output_shape = (len(layer.weight),)
        return _Batch(chain)

    def _activated(self, activation: Activation) -> "_Batch":
        chain = self._take_scores()
        chain.activations.append(activation)
        return _Batch(chain)

    def relu(self, inplace: bool = False) -> "_Batch":
        return self._activated(activations.RELU)

    relu_ = relu

    def tanh(self) -> "_Batch":
        return self._activated(activations.TANH)

    def sigmoid(self) -> "_Batch":
        return self._activated(activations.SIGMOID)

    def _leaky_relu(self, negative_slope: float = 0.01, inplace: bool = False) -> "_Batch":
        return self._activated(activations.leaky_relu(negative_slope))

    def _gelu(self, approximate: str = "none") -> "_Batch":
        return self._activated({"none": activations.GELU, "tanh": activations.GELU_TANH}[approximate])

    def _silu(self, inplace: bool = False) -> "_Batch":
        return self._activated(activations.SILU)

    def log_softmax(self, dim: int | None = None, *, _stacklevel: int = 0) -> "_Batch":
        chain = self._take_scores()
        if self.ndim != 2 or dim not in (None, 1, -1):
            raise Untraceable("takes a log-softmax that is not over each row's outputs")
        chain.log_softmax = True
        return _Batch(chain)


def _length(value: _Batch | Sized) -> object:
    return _ROWS if type(value) is _Batch else len(value)


_OPERATIONS: dict[Function, Function] = {
    len: _length,
    torch.flatten: _Batch.flatten,
    torch.reshape: _Batch.reshape,
    torch.squeeze: _Batch.squeeze,
    F.linear: _Batch._linear,
    F.leaky_relu: _Batch._leaky_relu,
    F.gelu: _Batch._gelu,
    F.silu: _Batch._silu,
    **{
        getattr(home, name): getattr(_Batch, name)
        for home in (torch, F)
        for name in ("relu", "relu_", "tanh", "sigmoid", "log_softmax")
    },
}


class _ChainTracer(Tracer):
    def forward_of(self, module: nn.Module) -> Function:
        """torchgd's own models first convert arrays and check them, which is no part of the chain."""
        if not isinstance(module, LinearModel | MLP):
            return super().forward_of(module)
        base = MLP if isinstance(module, MLP) else LinearModel
        for name in ("forward", "features"):
            if overridden(module, base, (name,)):
                raise Untraceable(f"overrides {name}")
        if isinstance(module, MLP):
            return lambda batch: self.call(module.layers, batch.flatten(1))
        return lambda batch: batch._linear(self.attribute(module, "weight"), self.attribute(module, "bias"))


def _traced(model: nn.Module, row_shape: tuple[int, ...]) -> Chain | str:
    tracer = _ChainTracer(_OPERATIONS)
    try:
        output = tracer.call(model, _Batch(Chain([], [], row_shape)))
        if type(output) is not _Batch:
            raise Untraceable("returns something other than its scores")
        return output._take()
    except Exception as error:  # whatever the model's code makes of a stand-in, autograd can still run it
        phrase = error if isinstance(error, Untraceable) else "does more than pass rows from one layer to the next"
        inner = tracer.running[1:]
        return f"the model's {type(inner[-1]).__name__} {phrase}" if inner else f"the model {phrase}"


def read_chain(model: nn.Module, row_shape: tuple[int, ...]) -> Chain | str:
    """The model as a chain for rows of this shape, or why it cannot be shown to be one."""
    chain = _traced(model, row_shape)
    if isinstance(chain, str):
        return chain
    if len(chain.activations) == len(chain.layers):
        return "the model does not end in a linear layer or a log-softmax"
    if len(chain.output_shape) > 1:
        return "the model gives its scores another shape"
    parameters = chain.parameters
    if len(set(parameters)) < len(parameters):
        return "the model uses a parameter twice"
    if set(parameters) != set(model.parameters()):
        return "the model has parameters other than its weights and biases"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters):
        return "a parameter has hooks"
    dtype, device = parameters[0].dtype, parameters[0].device
    if dtype not in (torch.float32, torch.float64) or any((p.dtype, p.device) != (dtype, device) for p in parameters):
        return "the parameters are not all float32 or all float64, on one device"
    if not all(p.numel() for p in parameters):
        return "a layer has a width of 0"
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    return chain

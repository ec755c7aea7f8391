"""The multilayer perceptron: softmax regression on features that hidden layers learn."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import index

import torch
from torch import Tensor, nn

from torchgd.formulas import activations
from torchgd.formulas.activations import Activation
from torchgd.formulas.operations import evaluate
from torchgd.nn.backpropagation import backward_pass, forward_pass
from torchgd.nn.base import ScoringModel, check_reduction, class_probabilities, softmax_loss
from torchgd.nn.inputs import Data, as_features, as_tensor

ACTIVATIONS: dict[str, tuple[Callable[[], nn.Module], Activation]] = {
    "relu": (nn.ReLU, activations.RELU),
    "leaky_relu": (nn.LeakyReLU, activations.leaky_relu(0.01)),
    "tanh": (nn.Tanh, activations.TANH),
    "sigmoid": (nn.Sigmoid, activations.SIGMOID),
    "gelu": (nn.GELU, activations.GELU),
    "silu": (nn.SiLU, activations.SILU),
}


class MLP(ScoringModel):
    """A classifier with hidden layers, and the loss and the methods of `SoftmaxRegression`. It flattens images.

    z = Wₙ·f(… f(W₁·x + b₁) …) + bₙ, for the activation f

    Args:
        hidden: the width of each hidden layer.
        out_features: the number of classes, or 1 for two.
        activation: "relu", "leaky_relu", "tanh", "sigmoid", "gelu" or "silu".

    Attributes:
        layers: a `Sequential` of `torch.nn.Linear` layers, with torch's random weights, and the activations.

    Example:
        >>> MLP(784, [256], 10).predict_proba(torch.zeros(5, 28, 28)).shape
        torch.Size([5, 10])
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        out_features: int = 1,
        activation: str = "relu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        try:
            widths = [index(width) for width in (in_features, *hidden, out_features)]
        except TypeError:
            raise TypeError(
                "MLP takes whole numbers, with a list of them for the hidden layers, as in MLP(784, [256], 10), "
                f"and not {in_features!r}, {hidden!r} and {out_features!r}."
            ) from None
        if min(widths) < 1:
            raise ValueError(f"Every layer needs a width of at least 1, but the widths are {widths}.")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}.")
        self.in_features = widths[0]
        self.out_features = widths[-1]
        self.hidden = tuple(widths[1:-1])
        self.activation = activation
        self.objective = softmax_loss(out_features)
        self.layers = nn.Sequential()
        new_activation, _ = ACTIVATIONS[activation]
        for inputs, outputs in pairwise(widths):
            if self.layers:
                self.layers.append(new_activation())
            self.layers.append(nn.Linear(inputs, outputs, device=device, dtype=dtype))

    @property
    def first_weight(self) -> Tensor:
        return next(self.layers.parameters())

    def features(self, X: Data) -> Tensor:
        """X as rows for the first layer."""
        X = as_tensor(X, "X")
        return as_features(X.flatten(1) if X.dim() > 2 else X, self.first_weight)

    def forward(self, X: Data) -> Tensor:
        """The scores, of shape (rows, out_features)."""
        return self.layers(self.features(X))

    @torch.no_grad()
    def predict_proba(self, X: Data) -> Tensor:
        """Each class's probability, as (rows, classes). One output gives two columns: the classes −1 and +1."""
        return class_probabilities(self(X))

    @property
    def is_as_made(self) -> bool:
        """Whether `layers` is still what the arguments describe. A user may have put in others, such as dropout."""
        made = MLP(self.in_features, self.hidden, self.out_features, self.activation, device="meta")
        return repr(self.layers) == repr(made.layers)

    def gradient(self, X: Data, y: Data, reduction: str = "mean") -> tuple[Tensor, ...]:
        """The gradient of `loss` for each of `parameters()`, by backpropagation in closed form."""
        check_reduction(reduction)
        if not self.is_as_made:
            raise ValueError("This MLP's layers have been changed, so its gradient needs autograd.")
        parameters = [p.detach() for p in self.parameters()]
        _, activation = ACTIVATIONS[self.activation]
        hidden = [activation] * len(self.hidden)
        forward = forward_pass(parameters, hidden, self.features(X).detach())
        scores = forward.scores[-1]
        share = 1 / len(scores) if reduction == "mean" else 1.0
        slopes = evaluate(self.objective.slope, scores, self._targets(y, len(scores))) * share
        gradients = backward_pass(parameters, hidden, forward, slopes, wanted=[True] * len(parameters))
        return tuple(gradients[position] for position in range(len(parameters)))

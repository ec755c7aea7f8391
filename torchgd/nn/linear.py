"""Linear models: scores z = w·x + b, and a loss of each score."""

import torch
from torch import Tensor, nn

from torchgd.formulas import losses
from torchgd.formulas.operations import evaluate
from torchgd.nn.base import ScoringModel, check_reduction, class_probabilities, softmax_loss
from torchgd.nn.inputs import Data, as_features


class LinearModel(ScoringModel):
    """A linear model with any `Loss`. Unless the loss is tied, each output tells one class from the rest.

    Args:
        objective: the loss of the scores.
        init: "zeros", or "random" for `torch.nn.Linear`'s distribution.
    """

    def __init__(
        self,
        objective: losses.Loss,
        in_features: int,
        out_features: int = 1,
        init: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features < 1 or out_features < 1:
            raise ValueError(
                f"A model needs at least one feature and one output, not {in_features} and {out_features}."
            )
        if init not in ("zeros", "random"):
            raise ValueError(f"init must be 'zeros' or 'random', not {init!r}.")
        if objective.tied and out_features == 1:
            raise ValueError(f"The {objective.name} loss needs an output for each class, and so at least two.")
        self.objective = objective
        self.in_features = in_features
        self.out_features = out_features
        self.weight = nn.Parameter(torch.zeros(out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        if init == "random":
            for parameter in (self.weight, self.bias):
                nn.init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, loss={self.objective.name}"

    @property
    def first_weight(self) -> Tensor:
        return self.weight

    def features(self, X: Data) -> Tensor:
        """What the weights multiply."""
        return as_features(X, self.weight)

    def forward(self, X: Data) -> Tensor:
        """The scores, of shape (rows, out_features)."""
        return torch.addmm(self.bias, self.features(X), self.weight.T)

    @torch.no_grad()
    def gradient(self, X: Data, y: Data, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        """The gradient of `loss` in closed form: ∂L/∂W = slopesᵀ·X and ∂L/∂b = Σ slopes."""
        check_reduction(reduction)
        scores = self(X)
        X = self.features(X)
        share = 1 / len(X) if reduction == "mean" else 1.0
        slopes = evaluate(self.objective.slope, scores, self._targets(y, len(X))) * share
        return (slopes.T @ X).contiguous(), slopes.sum(0)


class Adaline(LinearModel):
    """The adaptive linear neuron; without `predict`, linear regression.

    loss = ½(z − y)²

    Args:
        in_features, out_features, init, device, dtype: as for `LinearModel`.

    Example:
        >>> model = Adaline(1)
        >>> model.loss([[1.0], [2.0]], [-1, 1], reduction="sum").item()
        1.0
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        init: str = "zeros",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(losses.SQUARED, in_features, out_features, init, device, dtype)


class LinearSVM(LinearModel):
    """A linear support vector machine. The optimizer's weight decay on `weight` is the λ of λ/2·‖w‖².

    loss = max(0, 1 − yz) for each output, or its square, or maxₖ (zₖ + [k ≠ c]) − z_c for the true class c

    Args:
        in_features, out_features, init, device, dtype: as for `LinearModel`.
        loss: "hinge", "squared_hinge" or "multiclass_hinge". With one output the last is the plain hinge.

    Example:
        >>> model = LinearSVM(1)
        >>> model.gradient([[1.0], [3.0]], [-1, 1])
        (tensor([[-1.]]), tensor([0.]))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        init: str = "zeros",
        *,
        loss: str = "hinge",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        multiclass = losses.MULTICLASS_HINGE if out_features > 1 else losses.HINGE
        objectives = {"hinge": losses.HINGE, "squared_hinge": losses.SQUARED_HINGE, "multiclass_hinge": multiclass}
        if loss not in objectives:
            raise ValueError(f"loss must be 'hinge', 'squared_hinge' or 'multiclass_hinge', not {loss!r}.")
        super().__init__(objectives[loss], in_features, out_features, init, device, dtype)


class SoftmaxRegression(LinearModel):
    """Multinomial logistic regression; with one output, logistic regression.

    loss = ln Σₖ e^(zₖ) − z_c for the true class c, or ln(1 + e^(−yz))

    Args:
        in_features, out_features, init, device, dtype: as for `LinearModel`.

    Example:
        >>> SoftmaxRegression(1, 4).predict_proba([[1.0]])
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        init: str = "zeros",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(softmax_loss(out_features), in_features, out_features, init, device, dtype)

    @torch.no_grad()
    def predict_proba(self, X: Data) -> Tensor:
        """Each class's probability, as (rows, classes). One output gives two columns: the classes −1 and +1."""
        return class_probabilities(self(X))

"""Linear models: scores z = w·x + b, and a loss of each score."""

import torch
from torch import Tensor, nn

from torchgd.formulas import losses
from torchgd.nn.inputs import Data, as_features, as_labels, targets_of


def total(values: Tensor) -> Tensor:
    """The sum, accumulated in float64 on every device that has it."""
    return values.sum(dtype=torch.float32 if values.is_mps else torch.float64)


def check_reduction(reduction: str, allowed: tuple[str, ...] = ("mean", "sum")) -> None:
    if reduction not in allowed:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, allowed))}, not {reduction!r}.")


def _finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        row = int(scores.isfinite().all(1).int().argmin())
        raise ValueError(f"Row {row} has no finite score: X or the weights hold NaN or infinity, or overflow.")
    return scores


class LinearModel(nn.Module):
    """A linear model with any `Loss`. Unless the loss is tied, each output tells one class from the rest.

    In every method, X is a tensor or an array of shape (rows, in_features), dense or sparse. Integer y holds
    classes: indices for several outputs, and 0 and 1 or −1 and 1 for one. Floating y holds targets, used as given.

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
        self.objective, self.in_features, self.out_features = objective, in_features, out_features
        self.weight = nn.Parameter(torch.zeros(out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        if init == "random":
            for parameter in (self.weight, self.bias):
                nn.init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, loss={self.objective.name}"

    def labels(self, y: Data, rows: int) -> Tensor:
        """y, checked, as class indices (rows,) or targets (rows, out_features)."""
        labels = as_labels(y, rows, self.out_features, self.weight, signs_only=self.objective.takes_classes)
        if self.objective.tied and labels.is_floating_point() and ((labels > 0).sum(1) != 1).any():
            raise ValueError(f"The {self.objective.name} loss needs exactly one class, a target of +1, in each row.")
        return labels

    def features(self, X: Data) -> Tensor:
        """What the weights multiply."""
        return as_features(X, self.weight)

    def forward(self, X: Data) -> Tensor:
        """The scores, of shape (rows, out_features)."""
        return torch.addmm(self.bias, self.features(X), self.weight.T)

    def _classes_of(self, scores: Tensor) -> Tensor:
        return _finite(scores).argmax(1) if self.out_features > 1 else torch.where(_finite(scores)[:, 0] >= 0, 1, -1)

    @torch.no_grad()
    def predict(self, X: Data) -> Tensor:
        """Each row's class: the output with the largest score, or for one output +1 where z ≥ 0 and −1 elsewhere."""
        return self._classes_of(self(X))

    def accuracy(self, X: Data, y: Data) -> float:
        """The share of rows that `predict` gets right. Floating y must hold ±1."""
        return self._share_right(self.predict(X), y)

    def accuracy_of(self, scores: Tensor, y: Data) -> float:
        """`accuracy`, from scores that are at hand."""
        return self._share_right(self._classes_of(scores), y)

    def _share_right(self, predicted: Tensor, y: Data) -> float:
        labels = as_labels(y, len(predicted), self.out_features, self.weight, signs_only=True)
        if self.out_features == 1:
            right = predicted == labels[:, 0]
        else:
            right = labels.gather(1, predicted[:, None]) > 0 if labels.is_floating_point() else predicted == labels
        return int(right.sum()) / len(right)

    def loss(self, X: Data, y: Data, reduction: str = "mean") -> Tensor:
        """The loss summed over outputs, then over rows averaged ("mean"), summed ("sum") or left apart ("none")."""
        return self.loss_of(self(X), y, reduction)

    def loss_of(self, scores: Tensor, y: Data, reduction: str = "mean") -> Tensor:
        """`loss`, from scores that are at hand."""
        check_reduction(reduction, ("mean", "sum", "none"))
        values = self.objective.value(scores, targets_of(self.labels(y, len(scores)), self.weight))
        if reduction == "none":
            return values.sum(1)
        return (total(values) / (len(scores) if reduction == "mean" else 1)).to(scores.dtype)

    @torch.no_grad()
    def gradient(self, X: Data, y: Data, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        """The gradient of `loss` for the weight and the bias, in closed form."""
        check_reduction(reduction)
        scores, X = self(X), self.features(X)
        targets = targets_of(self.labels(y, len(X)), self.weight)
        return self.gradient_at(X, scores, targets, 1 / len(X) if reduction == "mean" else 1.0)

    def gradient_at(self, X: Tensor, scores: Tensor, targets: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
        """The chain rule: ∂L/∂W = slopesᵀ·X and ∂L/∂b = Σ slopes, where `share` is each row's factor in the loss."""
        slopes = self.objective.slope(scores, targets) * share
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
        objective = losses.SOFTMAX if out_features > 1 else losses.LOGISTIC
        super().__init__(objective, in_features, out_features, init, device, dtype)

    @torch.no_grad()
    def predict_proba(self, X: Data) -> Tensor:
        """Each class's probability, as (rows, classes). One output gives two columns: the classes −1 and +1."""
        scores = _finite(self(X))
        return losses.probabilities(scores if self.out_features > 1 else nn.functional.pad(scores, (1, 0)))

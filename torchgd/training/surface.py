"""A linear model's loss as a function of its weights, at many points at once."""

import torch
from torch import Tensor

from torchgd.nn.base import check_reduction
from torchgd.nn.inputs import Data
from torchgd.nn.linear import LinearModel
from torchgd.training.rows import checked_rows

CHUNK_SCORES = 1 << 16  # computed at a time, to stay in cache


def point_of(model: object) -> Tensor:
    """The weights of a linear model with one output, as (b, w₁, w₂, …) in float64 on the CPU."""
    if not isinstance(model, LinearModel):
        raise TypeError(f"This needs one of torchgd.nn's linear models, not {type(model).__name__}.")
    if model.out_features != 1:
        raise ValueError(f"This needs a model with one output, and this one has {model.out_features}.")
    return torch.cat([model.bias.detach(), model.weight.detach()[0]]).cpu().double()


class LossSurface:
    """Maps points (n, 1 + features), each (b, w₁, w₂, …), to the n losses that the model would have there.

    It works in float64, on the model's device, and never changes the model.

    Example:
        >>> from torchgd.nn import Adaline
        >>> LossSurface(Adaline(1), [[1.0], [2.0]], [-1, 1], reduction="sum")([[0, 0], [-3, 2]])
        tensor([1., 0.], dtype=torch.float64)
    """

    def __init__(self, model: LinearModel, X: Data, y: Data, reduction: str = "mean") -> None:
        check_reduction(reduction)
        self.dimensions = len(point_of(model))
        rows = checked_rows(model, X, y)
        self._X = rows.X.double()
        self._targets = model.labels(rows.y, len(rows)).double()
        self._loss = model.objective.value
        self._divisor = len(rows) if reduction == "mean" else 1

    def __call__(self, points: Data) -> Tensor:
        points = torch.as_tensor(points, dtype=torch.float64)
        if points.dim() != 2 or points.shape[1] != self.dimensions:
            raise ValueError(
                f"Each point must hold the bias and then the weights, {self.dimensions} numbers in all, but the "
                f"points have shape {tuple(points.shape)}."
            )
        chunks = points.to(self._X.device).split(max(16, CHUNK_SCORES // len(self._targets)))
        sums = [self._loss(self._X @ chunk[:, 1:].T + chunk[:, 0], self._targets).sum(0) for chunk in chunks]
        return torch.cat(sums).to(points.device) / self._divisor

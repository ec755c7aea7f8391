"""A checked description of what to train."""

from dataclasses import dataclass
from functools import cached_property
from operator import index
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.nn.linear import LinearModel, check_reduction
from torchgd.training.rows import BatchLoss, Rows, all_finite, checked_rows
from torchgd.training.snapshots import trained_parameters


@dataclass(frozen=True)
class Task:
    """What is trained, on what, and for about how many passes over the rows."""

    model: nn.Module
    optimizer: Optimizer
    rows: Rows
    batch_size: int
    reduction: str
    passes: float

    @cached_property
    def labels(self) -> Tensor:
        """For a linear model: y as class indices or targets."""
        return cast(LinearModel, self.model).labels(self.rows.y, len(self.rows))


def checked_task(
    model: nn.Module,
    optimizer: Optimizer,
    X: Any,
    y: Any,
    batch_size: int | None,
    reduction: str,
    sample_weight: Any,
    passes: float,
) -> Task:
    check_reduction(reduction)
    BatchLoss(model, reduction, weighted=sample_weight is not None)
    if batch_size is not None and index(batch_size) < 1:
        raise ValueError(f"batch_size must be at least 1, or None for all the rows, not {batch_size}.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance of torch.optim.Optimizer, not {optimizer!r}.")
    trained = trained_parameters(optimizer)
    if set(trained).isdisjoint(model.parameters()):
        raise ValueError("The optimizer holds none of the model's trainable parameters. Was it made for another model?")
    if not all(all_finite(p.detach()) for p in trained):
        raise ValueError("The model's weights hold NaN or infinity.")
    rows = checked_rows(model, X, y, sample_weight, reduction)
    return Task(model, optimizer, rows, min(index(batch_size or len(rows)), len(rows)), reduction, passes)

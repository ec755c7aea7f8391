"""A checked description of what to train."""

from dataclasses import dataclass, field
from functools import cached_property
from operator import index
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchgd.backends.operands import WorkspaceCache
from torchgd.nn.inputs import Data
from torchgd.training.closed_form import ClosedForm, against_model, closed_form
from torchgd.training.criterion import Criterion, LossFunction
from torchgd.training.ranks import ALONE, Ranks
from torchgd.training.rows import TensorRows, all_finite
from torchgd.training.snapshots import trained_parameters
from torchgd.training.sources import InMemory, ReadOptions, Source, open_source


@dataclass(frozen=True)
class Task:
    """What is trained, on what, and for about how many passes over the rows."""

    model: nn.Module
    optimizer: Optimizer
    rows: TensorRows
    batch_size: int
    reduction: str
    passes: float
    loss: LossFunction | None = None  # in place of the model's own
    workspaces: WorkspaceCache = field(default_factory=WorkspaceCache)  # shared with the tasks on a fit's other chunks

    @cached_property
    def criterion(self) -> Criterion:
        return Criterion(self.model, self.loss, self.reduction, weighted=self.rows.weights is not None)

    @cached_property
    def closed_form(self) -> ClosedForm | None:
        return None if against_model(self.criterion) else closed_form(self.criterion, self.rows, self.reduction)


def opened_task(
    model: nn.Module,
    optimizer: Optimizer,
    X: Data,
    y: Data,
    batch_size: int | None,
    reduction: str,
    sample_weight: Data,
    passes: float,
    ranks: Ranks = ALONE,
    loss: LossFunction | None = None,
    **reading: Any,
) -> tuple[Task, Source]:
    """The source of the rows, and the task on its sample. `reading` holds more of the source's `ReadOptions`."""
    with ranks.together():
        Criterion(model, loss, reduction, weighted=sample_weight is not None)  # refuses a bad one before any reading
        if batch_size is not None and index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, or None for all the rows, not {batch_size}.")
        _check_optimizer(model, optimizer)
        source = open_source(ReadOptions(model, batch_size and index(batch_size), **reading), X, y, sample_weight)
    _scale_weights(source, reduction, ranks)
    rows = source.sample
    passes = passes if isinstance(source, InMemory) else 1
    return Task(model, optimizer, rows, source.options.batch_of(rows), reduction, passes, loss), source


def checked_task(*arguments: Any, **options: Any) -> Task:
    """`opened_task`'s task alone, for work that needs no more rows than the sample."""
    task, source = opened_task(*arguments, **options)
    source.close()
    return task


def _scale_weights(source: Source, reduction: str, ranks: Ranks) -> None:
    """Dividing by the whole set's mean weight, not each batch's, lets a weight count even in a batch of one."""
    weights, sizes = zip(*ranks.gather((source.total_weight(), source.size)), strict=True)
    if None in weights:
        return
    if not sum(weights):
        raise ValueError("sample_weight must not be negative, and not all zero.")
    if reduction == "mean":
        source.divide_weights(sum(weights) / sum(sizes))


def _check_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance of torch.optim.Optimizer, not {optimizer!r}.")
    trained = trained_parameters(optimizer)
    if set(trained).isdisjoint(model.parameters()):
        raise ValueError("The optimizer holds none of the model's trainable parameters. Was it made for another model?")
    if not all(all_finite(p.detach()) for p in trained):
        raise ValueError("The model's weights hold NaN or infinity.")

"""What a fit records, and what its callbacks and stopping rules see."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer


@dataclass
class History:
    """The record of one call to `fit`. Each list has one entry per finished epoch.

    Attributes:
        engine: the engine that ran: "fused", "eager" or "autograd". For an estimator, its solver.
        loss: the training loss, taken from each batch as the epoch ran: a mean over the rows for
            `reduction="mean"`, their total for "sum". Weight decay is not part of it.
        lr: the first parameter group's rate as the epoch began.
        seconds: the time since `fit` was called, less that spent on callbacks, validation and checkpoints.
        validation_loss: the loss on the validation data after the epoch; empty without such data.
        validation_accuracy: the same for accuracy; empty unless the model has one and the labels are classes.
        steps: the number of optimizer steps in the finished epochs.
        best_epoch: the epoch (from 1) whose weights early stopping restored.
        stop_reason: "epochs", "loss_plateau", "weights_settled", "early_stopping", "custom", "diverged" or
            "interrupted", and for an estimator also "converged" or "rounding"; None while the fit runs.
    """

    engine: str
    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    steps: int = 0
    best_epoch: int | None = None
    stop_reason: str | None = None

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.loss)


@dataclass
class Run:
    """A fit in progress.

    Attributes:
        X, y: the training data as tensors on the model's device; X is dense or sparse CSR. Of streamed data they are a
            sample: rows from all over a memory map, the first shard, or the first chunks.
        validation: the validation data in the same form.
        epochs: the epoch limit.
        batch_size: rows per step, at most the number of rows.
        step_losses: the loss of each batch of the latest epoch; for streamed data, of its last million or so.
        rows: the number of this rank's training rows, or None where chunks hide it.
        rank: this process's, in a distributed fit. Only rank 0 should log.
    """

    model: nn.Module
    optimizer: Optimizer
    X: Tensor
    y: Tensor
    validation: tuple[Tensor, Tensor] | None
    epochs: int
    batch_size: int
    reduction: str
    history: History
    step_losses: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    rows: int | None = None
    rank: int = 0


class Callback:
    """Watches a fit. Override any of the methods; a plain function of the `Run` serves as `on_epoch`."""

    def on_start(self, run: Run) -> None:
        """Called once, before the first step."""

    def on_resume(self, run: Run, state: Any) -> None:
        """Called in place of `on_start` when a fit resumes from a checkpoint that holds this callback's `state`."""
        self.on_start(run)

    def state(self) -> Any:
        """What a checkpoint should keep: numbers, strings and tensors, in lists, tuples and dicts. None for nothing."""

    def on_epoch(self, run: Run) -> None:
        """Called after each epoch, once the history holds it."""

    def on_end(self, run: Run) -> None:
        """Called once with the final weights in place, also when the fit ends in an exception."""

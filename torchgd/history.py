"""What a fit records, and the callbacks and stopping rules that watch it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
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

    Example:
        >>> History("fused", loss=[0.9, 0.5, 0.25], seconds=[0.1, 0.2, 0.3], stop_reason="epochs")
        History(fused, 3 epochs in 0.3 s, loss 0.9 → 0.25, stop_reason='epochs')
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

    def __repr__(self) -> str:
        """One line however long the fit was, since a notebook prints what `fit` returns."""
        took = f" in {self.seconds[-1]:.3g} s" if self.seconds else ""
        parts = [self.engine, f"{self.epochs:,} epoch{'' if self.epochs == 1 else 's'}{took}"]
        for name in ("loss", "validation_loss", "validation_accuracy"):
            if values := getattr(self, name):
                parts.append(f"{name} {values[0]:.4g} → {values[-1]:.4g}")
        if self.best_epoch:
            parts.append(f"best_epoch={self.best_epoch}")
        return f"History({', '.join(parts)}, stop_reason={self.stop_reason!r})"


@dataclass(repr=False, eq=False)
class Run:
    """A fit in progress.

    Attributes:
        optimizer: None for an estimator's solver.
        X, y: the training data as tensors on the model's device; X is dense or sparse CSR. Of streamed data they are a
            sample: rows from all over a memory map, the first shard, or the first chunks.
        validation: the validation data in the same form.
        epochs: the epoch limit.
        batch_size: rows per step, at most the number of rows.
        step_losses: the loss of each batch of the latest epoch; for streamed data, of its last million or so.
        rows: the number of this rank's training rows, or None where chunks hide it.
        rank: this process's, in a distributed fit. Only rank 0 should log.
        seed: the one that the fit was given.
        loss: the function that the fit was given in place of the model's own loss, if any.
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
    seed: int | None = None
    loss: Callable[..., Tensor] | None = None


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


class StoppingRule(Callback):
    """A callback that is asked after each epoch whether to stop. It starts afresh with each fit."""

    reason = "custom"

    def should_stop(self, run: Run) -> bool:
        raise NotImplementedError


@dataclass
class CustomRule(StoppingRule):
    """A plain function as a stopping rule."""

    function: Callable[[Run], object]

    def should_stop(self, run: Run) -> bool:
        return bool(self.function(run))


@dataclass
class _OnEpoch(Callback):
    function: Callable[[Run], object]

    def on_epoch(self, run: Run) -> None:
        self.function(run)


CallbackLike: TypeAlias = Callback | Callable[[Run], object]
Callbacks: TypeAlias = CallbackLike | Iterable[CallbackLike] | None


def _listed(given: Callbacks) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if not isinstance(item, Callback) and (isinstance(item, type) or not callable(item)):
            raise TypeError(f"A callback or stopping rule must be an instance of one, or a function, not {item!r}.")
    return items


def as_callbacks(callbacks: Callbacks, stop: Callbacks = None) -> list[Callback]:
    """Stopping rules come first, so that the callbacks' on_end sees the weights that early stopping restored."""
    return [
        *(rule if isinstance(rule, StoppingRule) else CustomRule(rule) for rule in _listed(stop)),
        *(callback if isinstance(callback, Callback) else _OnEpoch(callback) for callback in _listed(callbacks)),
    ]


@contextmanager
def watching(run: Run, callbacks: Sequence[Callback], states: Mapping[int, Any] | None = None) -> Iterator[None]:
    """Start the callbacks, or resume those whose place has a state, and end them however the loop ends."""
    started = []
    try:
        for place, callback in enumerate(callbacks):
            if states and place in states:
                callback.on_resume(run, states[place])
            else:
                callback.on_start(run)
            started.append(callback)
        yield
    except KeyboardInterrupt:
        if started:
            run.history.stop_reason = "interrupted"
        raise
    finally:
        for callback in started:
            callback.on_end(run)


def reasons_to_stop(run: Run, callbacks: Sequence[Callback]) -> list[str]:
    """Ask every stopping rule, since each counts the epochs for which its condition has held."""
    return [rule.reason for rule in callbacks if isinstance(rule, StoppingRule) and rule.should_stop(run)]

"""How a fit reports its progress: its `Run` keeps the `History`, and calls the callbacks and stopping rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchgd.runtime.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

LabelledRows: TypeAlias = tuple[Any, Any]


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
        engine_reason: why `fit` did not run on the fused engine; None if it did.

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
    engine_reason: str | None = None

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.loss)

    def add_epochs(self, losses: ArrayLike, seconds: float) -> None:
        """Record some more epochs, which took equal shares of these seconds."""
        new = np.asarray(losses, float).tolist()
        before = self.seconds[-1] if self.seconds else 0.0
        self.seconds += (before + seconds / len(new) * np.arange(1, len(new) + 1)).tolist()
        self.loss += new

    def __repr__(self) -> str:
        """One line however long the fit was, since a notebook prints what `fit` returns."""
        took = f" in {self.seconds[-1]:.3g} s" if self.seconds else ""
        unit = "epoch" if self.epochs == 1 else "epochs"
        parts = [self.engine, f"{self.epochs:,} {unit}{took}"]
        for name in ("loss", "validation_loss", "validation_accuracy"):
            if values := getattr(self, name):
                parts.append(f"{name} {values[0]:.4g} → {values[-1]:.4g}")
        if self.best_epoch:
            parts.append(f"best_epoch={self.best_epoch}")
        return f"History({', '.join(parts)}, stop_reason={self.stop_reason!r})"


class Measures(Protocol):
    """Measures a run's current model, and leaves the model and its gradients untouched.

    A part of the data is a pair (X, y): of tensors for a torch module, and of arrays for a linear solver.
    """

    model_name: str
    device: str
    shape: tuple[int, int] | None  # the outputs and features of a linear model or an MLP
    validation: LabelledRows | None

    def checked(self, X: Any, y: Any) -> LabelledRows:
        """The user's rows as a part, or an error that says why they do not fit the model."""

    def sample(self, rows: int) -> LabelledRows:
        """At most this many of the training rows, the same ones each time."""

    def evaluate(self, part: LabelledRows) -> tuple[float, float | None]:
        """The loss, and the accuracy if the labels are classes."""

    def gradient_norm(self, part: LabelledRows) -> float:
        """The length of the mean loss's gradient."""

    def classified(self, part: LabelledRows) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        """Each row's true and predicted class index, if this is a linear classifier or an MLP."""

    def parameters(self) -> dict[str, NDArray[np.float64]]: ...


class Subject(Protocol):
    """What a run fits. A solver makes these only if they are read, since most of them need torch."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def data(self) -> tuple[Tensor, Tensor]: ...

    @property
    def validation(self) -> tuple[Tensor, Tensor] | None: ...

    @property
    def has_validation(self) -> bool: ...

    @property
    def measures(self) -> Measures: ...


class Clock:
    """Times the training, without the callbacks, validation and checkpoints. It starts when it is made."""

    def __init__(self) -> None:
        self._lap_start = perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap."""
        start, self._lap_start = self._lap_start, perf_counter()
        return self._lap_start - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._lap_start += perf_counter() - start


@dataclass(kw_only=True, eq=False, repr=False)
class Run:
    """A fit in progress, by `fit` or by a solver. Callbacks read its attributes, and the fit calls its methods.

    Attributes:
        epochs: the epoch limit. A solver's epochs are its iterations.
        batch_size: rows per step, at most the number of rows.
        rows: the number of this rank's training rows, or None where chunks hide it.
        optimizer: None for a solver.
        seed: the one that the fit was given.
        rank: this process's, in a distributed fit. Only rank 0 should log.
        ranks: those that share validation scores and the decision to stop.
        step_losses: the loss of each batch of the latest epoch; for streamed data, of its last million or so.
        undone_steps: the steps of that epoch, if it diverged and was undone, so that the history lacks them.
    """

    history: History
    subject: Subject
    callbacks: Sequence[Callback]
    clock: Clock
    epochs: int
    batch_size: int
    rows: int | None
    optimizer: Optimizer | None = None
    reduction: str = "mean"
    seed: int | None = None
    rank: int = 0
    ranks: Ranks = ALONE
    step_losses: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    undone_steps: int = 0

    @property
    def model(self) -> nn.Module:
        """With the latest weights."""
        return self.subject.model

    @property
    def X(self) -> Tensor:
        """The training rows on the model's device, dense or sparse CSR. Of a dataset or a stream they are a sample."""
        return self.subject.data[0]

    @property
    def y(self) -> Tensor:
        """The labels of `X`."""
        return self.subject.data[1]

    @property
    def validation(self) -> tuple[Tensor, Tensor] | None:
        """The validation data, in the form of `X` and `y`."""
        return self.subject.validation

    @property
    def measures(self) -> Measures:
        """The means to evaluate the model."""
        return self.subject.measures

    @contextmanager
    def watched(self, states: Sequence[Any] = ()) -> Iterator[None]:
        """Start the callbacks, or resume those that have a saved state, and end them however the fit ends."""
        started = []
        try:
            with self.clock.paused():
                for callback, state in zip(self.callbacks, chain(states, repeat(None)), strict=False):
                    if state is None:
                        callback.on_start(self)
                    else:
                        callback.on_resume(self, state)
                    started.append(callback)
            yield
        except KeyboardInterrupt:
            self.history.stop_reason = "interrupted"
            raise
        finally:
            for callback in started:
                callback.on_end(self)

    def _validate(self) -> None:
        """Record the scores on every rank's validation data."""
        held_out = self.measures.validation
        assert held_out
        own = len(held_out[1]), *self.measures.evaluate(held_out)
        sizes, losses, accuracies = zip(*self.ranks.gather(own), strict=True)

        def mean(values: Sequence[float]) -> float:
            return sum(value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))

        self.history.validation_loss.append(mean(losses) if self.reduction == "mean" else sum(losses))
        if None not in accuracies:
            self.history.validation_accuracy.append(mean(accuracies))

    def report(self) -> str | None:
        """Validate the latest epoch, and show it to the callbacks. Returns a rule's reason to stop, if any."""
        if self.subject.has_validation:
            self._validate()
        for callback in self.callbacks:
            callback.on_epoch(self)
        return self.reason_to_stop(self.callbacks)

    def reason_to_stop(self, rules: Sequence[Callback]) -> str | None:
        """Every rule is asked, on every rank, since each counts the epochs for which its condition has held."""
        own = [rule.reason for rule in rules if isinstance(rule, StoppingRule) and rule.should_stop(self)]
        return next(chain(*self.ranks.gather(own)), None)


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
    if given is None:
        return []
    items = list(given) if isinstance(given, Iterable) else [given]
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

"""How a solver reports its progress: to a `Watcher`, which keeps the history and calls the callbacks.

The callbacks are those that `fit` takes. torch is loaded only if one of them asks for the run's model or tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from torchgd.history import Callback, Callbacks, History, Run, as_callbacks, reasons_to_stop, watching
from torchgd.measures import Data, Linear, LinearMeasures, Measures, Weights

if TYPE_CHECKING:
    from torch import Tensor, nn


class SolverRun(Run):
    """A solver's `Run`. Its model and its tensors are made when a callback first asks for them."""

    def __init__(self, model: Linear | Callable[[], nn.Module], data: Data, validation: Data | None) -> None:
        self.kind, self.data, self.held_out = model, data, validation
        self.optimizer, self.reduction, self.step_losses = None, "mean", np.empty(0)  # type: ignore[assignment]
        self._latest: Callable[[], Weights] | None = None

    @cached_property
    def model(self) -> nn.Module:  # type: ignore[override]
        model = self.kind.module(self.data[0]) if isinstance(self.kind, Linear) else self.kind()
        self._copy_weights(model)
        return model

    def _as_tensors(self, data: Data) -> tuple[Tensor, Tensor]:
        from torchgd.training.rows import checked_rows

        rows = checked_rows(self.model, *data)
        return rows.X, rows.y

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor]:
        return self._as_tensors(self.data)

    @property
    def X(self) -> Tensor:  # type: ignore[override]
        return self._tensors[0]

    @property
    def y(self) -> Tensor:  # type: ignore[override]
        return self._tensors[1]

    @cached_property
    def validation(self) -> tuple[Tensor, Tensor] | None:  # type: ignore[override]
        return self.held_out and self._as_tensors(self.held_out)

    def _copy_weights(self, model: nn.Module) -> None:
        if self._latest:
            for parameter, values in zip(model.parameters(), self._latest(), strict=True):
                parameter.data.copy_(parameter.new_tensor(values))

    def set_weights(self, weights: Callable[[], Weights]) -> None:
        self._latest = cache(weights)
        if "model" in vars(self):
            self._copy_weights(self.model)

    def weights(self) -> Weights:
        """The solver's latest, unless there is a model: early stopping may have put earlier ones back into that."""
        if self._latest and "model" not in vars(self):
            return self._latest()
        weights, bias = (parameter.detach().cpu().double().numpy() for parameter in self.model.parameters())
        return weights, bias


def measures_of(run: Run) -> Measures[Any]:
    """The means to measure a run's model: in NumPy for a linear solver, and otherwise in torch."""
    if isinstance(run, SolverRun) and isinstance(run.kind, Linear):
        return LinearMeasures(run.kind, run.weights, run.data, run.held_out)
    from torchgd.training.measures import ModuleMeasures

    return ModuleMeasures(run)


class Watcher:
    """All that a solver knows of whoever watches it. `Watcher()` only keeps a history; `watch` adds callbacks.

    Attributes:
        history: its loss is the objective after each iteration.
        active: whether it wants to hear of each iteration as it ends, and not of all at the end.
    """

    def __init__(self, run: SolverRun | None = None, callbacks: Sequence[Callback] = ()) -> None:
        self._run, self._callbacks = run, callbacks
        self.history = run.history if run else History("")
        self.active = bool(run and (callbacks or run.held_out))
        self._started = perf_counter() - sum(self.history.seconds[-1:])

    def record(self, objectives: Sequence[float], weights: Callable[[], Weights]) -> bool:
        """Note the objective after each of some more iterations. Returns whether to stop."""
        history, run, now = self.history, self._run, perf_counter()
        before = sum(history.seconds[-1:])
        history.seconds += np.linspace(before, now - self._started, len(objectives) + 1)[1:].tolist()
        history.loss += map(float, objectives)
        if run and self.active and len(objectives):
            run.set_weights(weights)
            if run.held_out:
                self._validate(measures_of(run))
            for callback in self._callbacks:
                callback.on_epoch(run)
            history.stop_reason = next(iter(reasons_to_stop(run, self._callbacks)), None)
            self._started += perf_counter() - now
        return history.stop_reason is not None

    def _validate(self, measures: Measures[Any]) -> None:
        loss, accuracy = measures.evaluate(measures.validation)
        self.history.validation_loss.append(loss)
        if accuracy is not None:
            self.history.validation_accuracy.append(accuracy)

    def finish(self, converged: bool) -> None:
        """Note why the solver ended, unless a stopping rule ended it."""
        at_limit = self._run is not None and self.history.epochs >= self._run.epochs
        reason = "converged" if converged else "epochs" if at_limit else "rounding"
        self.history.stop_reason = self.history.stop_reason or reason

    def restored(self) -> Weights | None:
        """The weights that early stopping went back to, if it did."""
        return self._run.weights() if self._run and self.history.best_epoch else None

    def state(self) -> dict[str, Any]:
        """What a checkpoint should keep, to give to `watch` when the fit resumes."""
        return {"history": asdict(self.history), "callbacks": [callback.state() for callback in self._callbacks]}


@contextmanager
def watch(
    solver: str,
    callbacks: Callbacks,
    model: Linear | Callable[[], nn.Module],
    data: Data,
    max_iter: int,
    *,
    validation: Data | None = None,
    rows: int | None = None,
    rank: int = 0,
    state: dict[str, Any] | None = None,
) -> Iterator[Watcher]:
    """Start the callbacks, give a solver its `Watcher`, and end them however the solver ends.

    Args:
        model: a linear model's description, or a function that makes the torch module which the weights belong to.
        data: (X, y), with class indices or targets in y. Of streamed rows, a sample.
        validation: (X, y) in the same form, to score into the history after each iteration.
        rows: the number of training rows, if `data` is a sample.
        state: from `Watcher.state`, to resume.

    Example:
        >>> from torchgd.formulas.losses import SQUARED
        >>> data, show = (np.ones((1, 1)), np.ones(1)), lambda run: print(run.history.loss)
        >>> with watch("newton", show, Linear(SQUARED, outputs=1), data, max_iter=5) as watcher:
        ...     stop = watcher.record([0.5], lambda: (np.zeros((1, 1)), np.zeros(1)))
        [0.5]
    """
    run, listed = SolverRun(model, data, validation), as_callbacks(callbacks)
    run.history = History(**state["history"]) if state else History(solver)
    run.epochs, run.rank = max_iter, rank
    run.rows = run.batch_size = rows or len(data[1])
    states = {place: own for place, own in enumerate(state["callbacks"]) if own is not None} if state else None
    with watching(run, listed, states):
        yield Watcher(run, listed)

"""The loop over epochs: shuffle, train, check, record, report and stop."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import nan
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchgd.training.choice import kept_faithful
from torchgd.training.divergence import ends_in_ruin, is_calm, is_running_away, reference_loss
from torchgd.training.engine import Engine
from torchgd.training.history import Callback, Run
from torchgd.training.rows import all_finite
from torchgd.training.snapshots import Average, Snapshot, trained_parameters
from torchgd.training.stopping import StoppingRule
from torchgd.training.watching import report, watching


def current_lr(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr", nan))


class Descent:
    """One fit's epochs. `run` leaves the reason for ending in the history.

    Args:
        generator: draws each epoch's order; None keeps the rows' own.
        scheduler: stepped after each epoch.
        average_from: the first epoch (from 1) whose iterates are averaged; 0 for none.
        started: the `perf_counter` time that the history counts from.
    """

    def __init__(
        self,
        engine: Engine,
        run: Run,
        generator: torch.Generator | None,
        scheduler: LRScheduler | None,
        average_from: int,
        callbacks: Sequence[Callback],
        started: float,
    ) -> None:
        self._engine, self._run, self._history = engine, run, run.history
        self._generator, self._scheduler, self._average_from = generator, scheduler, average_from
        self._callbacks, self._started = callbacks, started
        self._reference: float | None = None
        # With nothing to do between epochs, the engine may take many in one call.
        self._unwatched = not (callbacks or scheduler or engine.scheduler or run.validation or average_from)
        self.initial = Snapshot(run.model, run.optimizer)

    def _order(self, epochs: int) -> Tensor | None:
        if self._generator is None:
            return None
        orders = torch.empty(epochs, len(self._run.y), dtype=torch.int64, device="cpu")
        for order in orders:
            torch.randperm(len(order), generator=self._generator, out=order, device="cpu")
        return orders.flatten()

    def _train(self) -> bool:
        """Train for one epoch or more and record them. If that left numbers that are not finite, undo it."""
        run, history, engine = self._run, self._history, self._engine
        epochs = min(engine.epochs_per_call, run.epochs - history.epochs) if self._unwatched else 1
        before = Snapshot(run.model, run.optimizer) if history.epochs else self.initial
        random_state = self._generator and self._generator.get_state()
        lr, start = current_lr(run.optimizer), perf_counter() - self._started

        step_losses = engine.train(epochs, self._order(epochs))
        with np.errstate(all="ignore"):
            losses = (step_losses * (engine.sizes / len(run.y) if run.reduction == "mean" else 1)).sum(1)
        if not history.epochs:
            self._reference = reference_loss(engine.task, step_losses[0, 0])
        finite = np.isfinite(losses).all() and all(all_finite(p.detach()) for p in trained_parameters(run.optimizer))
        if not finite or (epochs > 1 and not is_calm(losses.max(), self._reference)):
            with engine.hold:
                before.restore()
            if epochs == 1:
                return False
            # Go over the same epochs singly, to end at the one where it went wrong.
            self._unwatched = False
            if self._generator:
                self._generator.set_state(random_state)  # type: ignore[arg-type]
            return self._train()

        with engine.hold:
            history.loss += losses.tolist()
            history.lr += [lr] * epochs
            history.seconds += (
                start + (perf_counter() - self._started - start) * np.arange(1, epochs + 1) / epochs
            ).tolist()
            history.steps += step_losses.size
        run.step_losses = step_losses[-1]
        return True

    def _epochs(self) -> str:
        run, history, engine = self._run, self._history, self._engine
        reason = None
        editable = any(not isinstance(callback, StoppingRule) for callback in self._callbacks)
        while not reason and history.epochs < run.epochs:
            if editable:
                engine = self._engine = kept_faithful(engine)
                history.engine = engine.name
            if history.epochs + 1 == self._average_from:
                engine.average = Average(trained_parameters(run.optimizer))
            if not self._train() or is_running_away(history, self._reference, history.epochs == run.epochs):
                return "diverged"
            paused = perf_counter()
            with engine.average.installed() if engine.average else nullcontext():
                reason = report(run, self._callbacks)
            self._started += perf_counter() - paused
            if isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step(self._plateau_metric(self._scheduler))
            elif self._scheduler:
                self._scheduler.step()
        if engine.average:
            engine.average.install()
        return "diverged" if ends_in_ruin(engine.task, self._reference) else reason or "epochs"

    def _plateau_metric(self, scheduler: Any) -> float:
        history = self._history
        if scheduler.mode == "min":
            return (history.validation_loss or history.loss)[-1]
        if not history.validation_accuracy:
            raise ValueError("ReduceLROnPlateau(mode='max') watches accuracy, and needs validation data with classes.")
        return history.validation_accuracy[-1]

    def run(self) -> None:
        with watching(self._run, self._callbacks), self._engine.hold.installed():
            self._history.stop_reason = self._epochs()

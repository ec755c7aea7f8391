"""The loop over epochs: shuffle, train, check, record, report and stop."""

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchgd.nn import LinearModel
from torchgd.nn.inputs import targets_of
from torchgd.training.divergence import is_calm, is_running_away
from torchgd.training.engine import Engine
from torchgd.training.evaluation import accuracy_on, loss_on
from torchgd.training.history import Callback, Run
from torchgd.training.rows import Rows, all_finite
from torchgd.training.snapshots import Average, Snapshot, trained_parameters
from torchgd.training.stopping import StoppingRule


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
            torch.randperm(len(order), generator=self._generator, out=order)
        return orders.flatten()

    def _reference_loss(self, first_loss: float) -> float | None:
        """The first batch's loss, or for a linear model that of zero weights if it is higher, scaled to an epoch."""
        task = self._engine.task
        if any(group.get("maximize") for group in task.optimizer.param_groups):
            return None
        per_row = first_loss if task.reduction == "mean" else first_loss / task.batch_size
        model = task.model
        if isinstance(model, LinearModel) and type(model).loss is LinearModel.loss:
            labels = model.labels(task.rows.y, len(task.rows))
            targets = labels if labels.is_floating_point() else targets_of(labels[:1], model.weight)
            per_row = max(per_row, float(model.objective.value(torch.zeros_like(targets), targets).sum(1).mean()))
        return per_row * (1 if task.reduction == "mean" else len(task.rows)) if per_row > 0 else None

    def _train(self) -> bool:
        """Train for one epoch or more and record them. If that left numbers that are not finite, undo it."""
        run, history, engine = self._run, self._history, self._engine
        epochs = min(engine.epochs_per_call, run.epochs - history.epochs) if self._unwatched else 1
        before = Snapshot(run.model, run.optimizer) if history.epochs else self.initial
        random_state = self._generator and self._generator.get_state()
        lr, start = float(run.optimizer.param_groups[0].get("lr", "nan")), perf_counter() - self._started

        step_losses = engine.train(epochs, self._order(epochs))
        with np.errstate(all="ignore"):
            losses = (step_losses * (engine.sizes / len(run.y) if run.reduction == "mean" else 1)).sum(1)
        if not history.epochs:
            self._reference = self._reference_loss(step_losses[0, 0])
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

    def _report(self) -> str | None:
        """Validate, and call the callbacks. Returns a stopping rule's reason, if one has any."""
        run, history = self._run, self._history
        if run.validation:
            rows = Rows(*run.validation)
            history.validation_loss.append(loss_on(run.model, rows, run.batch_size, run.reduction))
            accuracy = accuracy_on(run.model, rows, run.batch_size)
            history.validation_accuracy += [] if accuracy is None else [accuracy]
        for callback in self._callbacks:
            callback.on_epoch(run)
        reasons = [rule.reason for rule in self._callbacks if isinstance(rule, StoppingRule) and rule.should_stop(run)]
        return reasons[0] if reasons else None

    def _epochs(self) -> str:
        run, history, engine = self._run, self._history, self._engine
        reason = None
        while not reason and history.epochs < run.epochs:
            if history.epochs + 1 == self._average_from:
                engine.average = Average(trained_parameters(run.optimizer))
            if not self._train() or is_running_away(history, self._reference, history.epochs == run.epochs):
                return "diverged"
            paused = perf_counter()
            with engine.average.installed() if engine.average else nullcontext():
                reason = self._report()
            self._started += perf_counter() - paused
            if isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step(self._plateau_metric(self._scheduler))
            elif self._scheduler:
                self._scheduler.step()
        if engine.average:
            engine.average.install()
        return reason or "epochs"

    def _plateau_metric(self, scheduler: Any) -> float:
        history = self._history
        if scheduler.mode == "min":
            return (history.validation_loss or history.loss)[-1]
        if not history.validation_accuracy:
            raise ValueError("ReduceLROnPlateau(mode='max') watches accuracy, and needs validation data with classes.")
        return history.validation_accuracy[-1]

    def run(self) -> None:
        started = []
        try:
            for callback in self._callbacks:
                callback.on_start(self._run)
                started.append(callback)
            with self._engine.hold.installed():
                self._history.stop_reason = self._epochs()
        except KeyboardInterrupt:
            self._history.stop_reason = "interrupted"
            raise
        finally:
            for callback in started:
                callback.on_end(self._run)

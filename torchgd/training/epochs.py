"""The loop over epochs: train, check, record, report, save and stop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import nan
from time import perf_counter

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchgd.history import Callback, Run, StoppingRule, watching
from torchgd.training.checkpoint import Checkpoint
from torchgd.training.divergence import ends_in_ruin, is_calm
from torchgd.training.passes import Passes
from torchgd.training.rows import all_finite
from torchgd.training.snapshots import Average, Snapshot, trained_parameters
from torchgd.training.watching import reason_to_stop, report


def current_lr(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr", nan))


class EpochLoop:
    """One fit's epochs, from those that the history holds on. `run` leaves the reason for ending in the history.

    Args:
        scheduler: stepped after each epoch.
        average_from: the first epoch (from 1) whose iterates are averaged; 0 for none.
        started: the `perf_counter` time at which `fit` was called.
    """

    def __init__(
        self,
        passes: Passes,
        run: Run,
        scheduler: LRScheduler | None,
        average_from: int,
        callbacks: Sequence[Callback],
        checkpoint: Checkpoint | None,
        started: float,
    ) -> None:
        self._passes, self._run, self._history = passes, run, run.history
        self._scheduler, self._average_from = scheduler, average_from
        self._callbacks, self._checkpoint = callbacks, checkpoint
        self._started = started - sum(run.history.seconds[-1:])
        # With nothing to do between epochs, the engine may take many in one call.
        schedulers = scheduler or passes.engine.scheduler
        self._unwatched = not (callbacks or schedulers or run.validation or average_from or checkpoint)
        self.initial = Snapshot(run.model, run.optimizer)

    def _train(self) -> bool:
        """Train for one epoch or more and record them. If that left numbers that are not finite, undo it."""
        run, history, passes = self._run, self._history, self._passes
        epochs = min(passes.epochs_per_call, run.epochs - history.epochs) if self._unwatched else 1
        before = Snapshot(run.model, run.optimizer) if history.epochs else self.initial
        random_state = passes.generator.get_state() if passes.generator and epochs > 1 else None
        lr, start = current_lr(run.optimizer), perf_counter() - self._started

        losses, steps, step_losses = passes.take(history, epochs)
        finite = np.isfinite(losses).all() and all(all_finite(p.detach()) for p in trained_parameters(run.optimizer))
        if not finite or (epochs > 1 and not is_calm(losses.max(), passes.reference)):
            with passes.engine.uninterrupted:
                before.restore()
            if epochs == 1:
                return False
            # Go over the same epochs singly, to end at the one where it went wrong.
            self._unwatched = False
            if passes.generator and random_state is not None:
                passes.generator.set_state(random_state)
            return self._train()

        with passes.engine.uninterrupted:
            history.loss += losses.tolist()
            history.lr += [lr] * epochs
            history.seconds += (
                start + (perf_counter() - self._started - start) * np.arange(1, epochs + 1) / epochs
            ).tolist()
            history.steps += steps
        run.step_losses = step_losses
        return True

    def _shown(self) -> AbstractContextManager[None]:
        """The weights as callbacks are to see them."""
        average = self._passes.engine.average
        return average.installed() if average else nullcontext()

    def _take_up(self, checkpoint: Checkpoint) -> str | None:
        """Returns the reason that still ends the saved fit, if there is one."""
        reason = checkpoint.reason
        if reason == StoppingRule.reason:  # the user's own, such as a limit on time, which may no longer hold
            with self._shown():
                own = [rule for rule in self._callbacks if getattr(rule, "reason", None) == reason]
                reason = reason_to_stop(self._run, own, self._passes.ranks)
        checkpoint.begin()
        checkpoint.save(reason)  # what cannot be saved is refused now, and not after an epoch's work
        return reason

    def _epochs(self) -> str:
        run, history, passes, checkpoint = self._run, self._history, self._passes, self._checkpoint
        reason = self._take_up(checkpoint) if checkpoint else None
        editable = any(not isinstance(callback, StoppingRule) for callback in self._callbacks)
        while not reason and history.epochs < run.epochs:
            if editable:
                passes.keep_faithful()
                history.engine = passes.engine.name
            if history.epochs + 1 == self._average_from:
                passes.engine.average = Average(trained_parameters(run.optimizer))
            if not self._train() or passes.runs_away(history, history.epochs == run.epochs):
                return "diverged"
            paused = perf_counter()
            with self._shown():
                reason = report(run, self._callbacks, passes.ranks)
            if isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step(self._plateau_metric(self._scheduler))
            elif self._scheduler:
                self._scheduler.step()
            if checkpoint:
                checkpoint.save(reason)
            self._started += perf_counter() - paused
        if passes.engine.average:
            passes.engine.average.install()
        ruined = any(
            passes.ranks.gather(ends_in_ruin(passes.task, passes.reference, sum(history.loss[-1:]), self.initial))
        )
        return "diverged" if ruined else reason or "epochs"

    def _plateau_metric(self, scheduler: ReduceLROnPlateau) -> float:
        history = self._history
        if scheduler.mode == "min":
            return (history.validation_loss or history.loss)[-1]
        if not history.validation_accuracy:
            raise ValueError("ReduceLROnPlateau(mode='max') watches accuracy, and needs validation data with classes.")
        return history.validation_accuracy[-1]

    def run(self) -> None:
        states = self._checkpoint.callback_states if self._checkpoint else {}
        with watching(self._run, self._callbacks, states), self._passes.engine.uninterrupted.installed():
            self._history.stop_reason = self._epochs()

"""Rules that end a fit before its epoch limit. Pass one, or a list of them, as `fit(stop=...)`."""

from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar

import numpy as np
import torch

from torchgd.history import Run, StoppingRule
from torchgd.training.snapshots import Snapshot, assign, tensors_of, trained_parameters


@dataclass
class Patient(StoppingRule):
    """Stops once a condition has held for `patience` epochs in a row."""

    tol: float = 1e-4
    patience: int = 1
    _remembered: ClassVar[tuple[str, ...]] = ()  # the attributes that a checkpoint keeps, beside the streak

    def __post_init__(self) -> None:
        if not self.tol >= 0 or self.patience < 1:
            raise ValueError(
                f"tol must not be negative and patience must be at least 1, not {self.tol} and {self.patience}."
            )

    def on_start(self, run: Run) -> None:
        self._streak = 0

    def state(self) -> Any:
        return {name.lstrip("_"): getattr(self, name) for name in ("_streak", *self._remembered)}

    def on_resume(self, run: Run, state: Any) -> None:
        self.on_start(run)
        vars(self).update({name: state[name.lstrip("_")] for name in ("_streak", *self._remembered)})

    def holds(self, run: Run) -> bool:
        raise NotImplementedError

    def should_stop(self, run: Run) -> bool:
        self._streak = self._streak + 1 if self.holds(run) else 0
        return self._streak >= self.patience


@dataclass
class LossPlateau(Patient):
    """Stop when the training loss changes by less than `tol` from one epoch to the next.

    Args:
        tol: an absolute change.
        patience: the number of epochs in a row for which that must hold.
        smoothing: watch Q ← (1 − λ)Q + λ·(each step's loss), with this λ, and not the epoch's loss. Stochastic
            descent (a batch size of 1) always does, by default with λ = 1/rows.
    """

    smoothing: float | None = None
    reason = "loss_plateau"
    _remembered = ("watched",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smoothing is not None and not 0 < self.smoothing <= 1:
            raise ValueError(f"smoothing must be above 0 and at most 1, not {self.smoothing}.")

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self.watched: list[float] = []

    def holds(self, run: Run) -> bool:
        steps = run.step_losses
        smoothing = self.smoothing
        if smoothing is None and run.batch_size == 1:
            smoothing = 1 / len(steps)
        if smoothing is None:
            self.watched.append(run.history.loss[-1])
        else:
            kept = (1 - smoothing) ** np.arange(len(steps), -1, -1)  # the recurrence, unrolled
            before = self.watched[-1] if self.watched else steps.mean()
            self.watched.append(float(kept[0] * before + smoothing * (kept[1:] * steps).sum()))
        return len(self.watched) > 1 and abs(self.watched[-1] - self.watched[-2]) < self.tol


@dataclass
class WeightsSettled(Patient):
    """Stop when no weight moves by more than `tol` over an epoch, for `patience` epochs in a row."""

    reason = "weights_settled"
    _remembered = ("_before",)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._before = self._weights(run)

    @staticmethod
    def _weights(run: Run) -> torch.Tensor:
        parameters = trained_parameters(run.optimizer) if run.optimizer else run.model.parameters()
        return torch.cat([p.detach().flatten() for p in parameters])

    def holds(self, run: Run) -> bool:
        before = self._before
        self._before = self._weights(run)
        if before.shape != self._before.shape:  # a callback has frozen or unfrozen a parameter
            return False
        return bool((self._before - before.to(self._before.device)).abs().max() <= self.tol)


@dataclass
class EarlyStopping(Patient):
    """Stop when the validation score has not improved for `patience` epochs, and keep the best epoch's weights.

    The best weights also come back when the epoch limit or another rule ends the fit.

    Args:
        tol: the least gain that counts as an improvement.
        monitor: "loss" or "accuracy".
    """

    tol: float = 0.0
    patience: int = 5
    monitor: str = "loss"
    reason = "early_stopping"
    _remembered = ("_best", "_to_beat", "_kept")

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if self.monitor not in ("loss", "accuracy"):
            raise ValueError(f"monitor must be 'loss' or 'accuracy', not {self.monitor!r}.")
        if run.validation is None:
            raise ValueError("EarlyStopping needs fit(validation=(X, y)).")
        self._best = inf  # the score of the weights that are kept
        self._to_beat = inf  # what the next improvement must be under
        self._kept: tuple[int, list[torch.Tensor]] | None = None

    def holds(self, run: Run) -> bool:
        history = run.history
        if self.monitor == "accuracy" and not history.validation_accuracy:
            raise ValueError(
                "EarlyStopping(monitor='accuracy') needs class labels and a model with an accuracy method."
            )
        score = history.validation_loss[-1] if self.monitor == "loss" else -history.validation_accuracy[-1]
        if score < self._best:
            self._best = score
            self._kept = history.epochs, Snapshot(run.model).values
        improved = score < self._to_beat
        if improved:
            self._to_beat = score - self.tol
        return not improved

    def on_end(self, run: Run) -> None:
        # After an error the weights must stay at the optimizer state's step.
        if self._kept and run.history.stop_reason not in (None, "diverged", "interrupted"):
            run.history.best_epoch, values = self._kept
            assign(tensors_of(run.model), values)
        self._kept = None

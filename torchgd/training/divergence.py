"""Tell a descent that is running away, or has collapsed, from one that is only noisy."""

from collections.abc import Callable
from math import inf, isfinite
from typing import cast

import torch
from torch import nn

from torchgd.formulas.losses import HINGE
from torchgd.formulas.operations import evaluate
from torchgd.history import History
from torchgd.nn import LinearModel, LinearSVM
from torchgd.nn.inputs import targets_of
from torchgd.runtime.ranks import Ranks
from torchgd.training.closed_form import recognise
from torchgd.training.criterion import Criterion
from torchgd.training.modes import evaluation_mode
from torchgd.training.rows import TensorRows
from torchgd.training.snapshots import Snapshot
from torchgd.training.task import FitTask

# How far above its reference the loss must climb to count. Momentum can raise it a thousandfold and still converge,
# and a hinge at a high rate leaps once and then only wanders, so it takes a lot to end a fit early. At the last
# epoch a steady climb is enough: no later one will bring the loss back.
LEAP = 1e15  # a factor that ends the fit at once
CLIMB = 1e6  # one that ends it,
CLIMB_EPOCHS = 2  # after a rise in at least so many epochs in a row
FINAL_CLIMB = 2.0  # the same two at the last epoch
FINAL_CLIMB_EPOCHS = 5
FAR_WORSE = 1e3  # a linear model that ends this far above its reference has diverged, however it got there
HARDLY_BELOW = 0.95  # times the loss of rejecting every class
FEW_ROWS = 1024  # enough to show of most fits that they have not diverged


class DivergenceError(RuntimeError):
    """The loss grew without bound. The model holds its last finite weights.

    Attributes:
        history: the epochs up to those weights.
        suggested_lr: a rate at which trials from the starting weights lowered the loss, if one was found.
    """

    def __init__(self, message: str, history: History | None = None, suggested_lr: float | None = None) -> None:
        super().__init__(message)
        self.history = history
        self.suggested_lr = suggested_lr


def _with_usual_loss(criterion: Criterion) -> LinearModel | None:
    """The model, if it is one of our linear ones and is trained on the loss that they come with."""
    model = criterion.model
    usual = isinstance(model, LinearModel) and type(model).loss is LinearModel.loss and not criterion.function
    return cast(LinearModel, model) if usual else None


def _is_linear(task: FitTask) -> bool:
    if _with_usual_loss(task.criterion):
        return True
    recognised = recognise(task.criterion, task.rows)
    return not isinstance(recognised, str) and len(recognised.chain.layers) == 1


class DivergenceCheck:
    """Judges a fit's losses against a reference: a loss for an epoch that any sound descent gets below.

    The reference is the first batch's loss. A model that is trained already may start from almost nothing, which any
    step raises manyfold. So before a fit is ended, the reference is raised to the loss at weights of zero.

    Attributes:
        reference: None before the first epoch, and where growth means nothing.
    """

    def __init__(self, task: FitTask, ranks: Ranks) -> None:
        self._task = task
        self._ranks = ranks
        self.reference: float | None = None
        self._terms = 1  # how many rows' losses an epoch's loss adds up
        self._hardest: TensorRows | None = None  # a few rows of the latest epoch's chunk with the highest loss
        self._highest = -inf

    def note_chunk(self, rows: TensorRows, mean_loss: float) -> None:
        """A stream's later chunks may have far larger losses than its sample, even at weights of zero."""
        if mean_loss > self._highest:
            self._highest = mean_loss
            self._hardest = rows.sample(FEW_ROWS)

    def note_epoch(self, rows: int, first_loss: float | None) -> None:
        """An epoch over this many rows has ended. The fit's first epoch gives its first batch's loss for a row."""
        self._terms = 1 if self._task.criterion.mean else rows
        self._highest = -inf
        if first_loss is not None and not any(group.get("maximize") for group in self._task.optimizer.param_groups):
            self.reference = max(0.0, first_loss) * self._terms

    def has_climbed(self, loss: float) -> bool:
        """Whether this loss could count as running away before the last epoch."""
        return self._holds(lambda reference: loss > CLIMB * reference)

    def is_running_away(self, history: History, finished: bool) -> bool:
        """Whether the finite losses so far show divergence."""
        return self._holds(lambda reference: _runs_away(history, reference, finished))

    def ends_far_worse(self, history: History, initial: Snapshot) -> bool:
        """Whether a linear model's final weights, whose loss no batch has shown, are far worse than its first."""
        rows = self._task.rows
        if not all(self._ranks.gather(_is_linear(self._task))):
            return False  # on every rank, though only one may have a hook, as for logging
        # The last epoch's loss and a few rows can rule that out. To confirm it takes all the rows, at both weights.
        estimate = max(history.loss[-1], *self._ranks.gather(self._loss_on(rows[:64])))
        if not self._holds(lambda reference: estimate > FAR_WORSE * reference):
            return False
        final = max(self._ranks.gather(self._loss_on(rows)))
        with initial.restored():
            first = max(self._ranks.gather(self._loss_on(rows)))
        return self._holds(lambda reference: final > FAR_WORSE * max(reference, first))

    def _holds(self, test: Callable[[float], bool]) -> bool:
        """Whether a test of the reference holds, even after raising it: on a few rows, and then on all at hand."""
        if self.reference is None or not test(self.reference):
            return False
        for rows in (self._hardest or self._task.rows[:FEW_ROWS], self._task.rows):
            self.reference = max(self.reference, *self._ranks.gather(self._loss_at_zero_weights(rows)))
            if not test(self.reference):
                return False
        self.reference = self.reference or None
        return self.reference is not None

    def _loss_on(self, rows: TensorRows) -> float:
        """On the scale of an epoch's loss. NaN counts as infinite."""
        criterion = self._task.criterion
        loss = criterion.loss_on(rows, self._task.batch_size) * (1 if criterion.mean else self._terms / len(rows))
        return loss if isfinite(loss) else inf

    @torch.no_grad()
    def _loss_at_zero_weights(self, rows: TensorRows) -> float:
        """0 where there is no such loss."""
        with Snapshot(self._task.model).restored():
            for parameter in self._task.model.parameters():
                if parameter.requires_grad:
                    parameter.zero_()
            try:
                loss = self._loss_on(rows)
            except (ValueError, RuntimeError):  # such as a distribution whose scale is a weight
                return 0.0
        return loss if isfinite(loss) else 0.0


def _runs_away(history: History, reference: float, finished: bool) -> bool:
    loss, lr = history.loss, history.lr
    if loss[-1] <= (FINAL_CLIMB if finished else CLIMB) * reference:
        return False
    start = len(loss) - 1  # of the latest unbroken rise
    while start > 0 and loss[start] > loss[start - 1]:
        start -= 1
    epochs = len(loss) - 1 - start
    low = max(loss[start], reference)
    has_leapt = loss[-1] > LEAP * reference
    has_climbed = epochs >= CLIMB_EPOCHS and loss[-1] > CLIMB * low
    ends_climbing = finished and epochs >= FINAL_CLIMB_EPOCHS and loss[-1] > FINAL_CLIMB * low
    return has_leapt or has_climbed or (ends_climbing and lr[-1] <= lr[start])  # a rising rate explains a slow climb


@torch.no_grad()
def has_collapsed(task: FitTask, loss: float, rows: int) -> bool:
    """Whether a linear model has learned little more than to reject every class.

    With many classes, each against the rest, scores of −1 for them all are nearly right, and descent can linger there.

    Args:
        loss, rows: the model's latest loss, and the number of rows that it is a mean or a sum over.
    """
    model = _with_usual_loss(task.criterion)
    y = task.rows.y
    if model is None or model.out_features < 3 or y.is_floating_point():
        return False
    targets = targets_of(y.new_zeros(1), model.out_features, model.weight.dtype)
    # A row's loss with every score at −1 is the same whatever its class.
    rejecting = float(evaluate(model.objective.value, -torch.ones_like(targets), targets).sum())
    if loss < HARDLY_BELOW * rejecting * (1 if task.criterion.mean else rows):
        return False
    sample = task.rows.sample(256)
    with evaluation_mode(model):
        scores = model(sample.X)
        classes = sample.y.long().reshape(-1, 1)
    mostly_wrong = 2 * (scores.argmax(1, keepdim=True) == classes).sum() < len(sample)
    return bool(mostly_wrong and scores.gather(1, classes).median() < -0.5)


def is_plain_hinge(model: nn.Module) -> bool:
    """Whether a collapse is worth a warning: under this loss it can be the optimum, and another loss is the remedy."""
    return isinstance(model, LinearSVM) and model.objective == HINGE

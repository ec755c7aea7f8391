"""Tell a descent that is running away, or has collapsed, from one that is only noisy."""

import warnings
from math import isfinite

import torch

from torchgd.formulas.losses import HINGE, CollapsedWeightsWarning
from torchgd.history import History
from torchgd.nn import LinearModel, LinearSVM
from torchgd.nn.inputs import targets_of
from torchgd.training.criterion import in_mode
from torchgd.training.snapshots import Snapshot
from torchgd.training.task import Task

# How far above its reference the loss must climb to count. Momentum can raise it a thousandfold and still converge,
# and a hinge at a high rate leaps once and then only wanders, so it takes a lot to end a fit early. At the last
# epoch a steady climb is enough: no later one will bring the loss back.
LEAP = 1e15
CLIMB, CLIMB_EPOCHS = 1e6, 2
FINAL_CLIMB, FINAL_CLIMB_EPOCHS = 2.0, 5
RUIN = 1e3  # a linear model that ends this far above its reference has diverged, however it got there


class DivergenceError(RuntimeError):
    """The loss grew without bound. The model holds its last finite weights.

    Attributes:
        history: the epochs up to those weights.
        suggested_lr: a rate at which trials from the starting weights lowered the loss, if one was found.
    """

    def __init__(self, message: str, history: History | None = None, suggested_lr: float | None = None) -> None:
        super().__init__(message)
        self.history, self.suggested_lr = history, suggested_lr


def _plain_linear_model(task: Task) -> LinearModel | None:
    model = task.model
    return model if isinstance(model, LinearModel) and type(model).loss is LinearModel.loss and not task.loss else None


def reference_loss(task: Task, per_row: float) -> float:
    """A loss for a row that any sound descent gets below; 0 where growth means nothing.

    It is `per_row`, the first batch's, or that of outputs of zero if that is known and higher: a model that is
    trained already may start from almost nothing, which any step raises manyfold.
    """
    if any(group.get("maximize") for group in task.optimizer.param_groups):
        return 0.0
    if model := _plain_linear_model(task):
        labels = model.labels(task.rows.y, len(task.rows)) if task.rows.labels is None else task.rows.labels
        targets = labels if labels.is_floating_point() else targets_of(labels[:1], model.weight)
        per_row = max(per_row, float(model.objective.value(torch.zeros_like(targets), targets).sum()) / len(targets))
    else:
        per_row = max(per_row, task.criterion.untrained_loss(task.rows))
    if task.reduction == "sum" and task.rows.weights is not None:
        per_row *= max(1, float(task.rows.weights.mean()))
    return per_row if per_row > 0 else 0.0


@torch.no_grad()
def loss_at_zero_weights(task: Task) -> float:
    """A reference for any loss, the user's own included, at the cost of running the model; 0 where there is none."""
    sample = task.rows[:1024]
    with Snapshot(task.model).restored():
        for parameter in task.model.parameters():
            if parameter.requires_grad:
                parameter.zero_()
        try:
            loss = task.criterion.loss_on(sample, task.batch_size)
        except (ValueError, RuntimeError):  # such as a distribution whose scale is a weight
            return 0.0
    return loss / (1 if task.reduction == "mean" else len(sample)) if isfinite(loss) else 0.0


def ends_in_ruin(task: Task, reference: float | None, last_loss: float, initial: Snapshot) -> bool:
    """Whether a linear model's final weights, whose loss no batch has shown, are far worse than its first."""
    if reference is None or not (task.closed_form or _plain_linear_model(task)):
        return False

    def loss(rows: int | None = None) -> float:
        return task.criterion.loss_on(task.rows[:rows], task.batch_size)

    # A sound last epoch and a few rows clear a model. It takes all the rows, at both weights, to condemn one.
    limit = RUIN * reference
    if (last_loss <= limit and loss(64) <= limit) or (final := loss()) <= limit:
        return False
    with initial.restored():
        return not final <= RUIN * loss()


def is_calm(highest: float, reference: float | None) -> bool:
    """Whether no loss up to this one could count as running away before the last epoch."""
    return isfinite(highest) and (reference is None or highest <= CLIMB * reference)


def is_running_away(history: History, reference: float | None, finished: bool) -> bool:
    """Whether the finite losses so far show divergence."""
    loss, lr = history.loss, history.lr
    if reference is None or not loss or loss[-1] <= (FINAL_CLIMB if finished else CLIMB) * reference:
        return False
    start = len(loss) - 1
    while start > 0 and loss[start] > loss[start - 1]:
        start -= 1
    epochs, growth = len(loss) - 1 - start, loss[-1] / max(loss[start], reference)
    return (
        loss[-1] > LEAP * reference
        or (epochs >= CLIMB_EPOCHS and growth > CLIMB)
        or (finished and epochs >= FINAL_CLIMB_EPOCHS and growth > FINAL_CLIMB and lr[-1] <= lr[start])
    )


@torch.no_grad()
def warn_of_collapse(task: Task, history: History, size: int | None) -> None:
    """With many classes, the hinge can settle on scores of −1 for them all, at a loss of 2 for each row."""
    model, rows = task.model, task.rows
    if not (isinstance(model, LinearSVM) and model.objective == HINGE and model.out_features > 2 and history.loss):
        return
    if rows.y.is_floating_point() or history.loss[-1] < 1.9 * (1 if task.reduction == "mean" else size or len(rows)):
        return
    sample = rows[torch.arange(0, len(rows), len(rows) // 256 + 1, device=rows.X.device)]
    with in_mode(model, training=False):
        scores, classes = model(sample.X), sample.y.long().reshape(-1, 1)
    mostly_wrong = 2 * (scores.argmax(1, keepdim=True) == classes).sum() < len(sample)
    if mostly_wrong and scores.gather(1, classes).median() < -0.5:
        warnings.warn(
            "The weights collapsed: under the hinge loss, with each class against the rest, they do hardly better "
            "than zero, and get most rows wrong. Use LinearSVM(loss='multiclass_hinge'), a higher rate, more epochs "
            "or less weight decay.",
            CollapsedWeightsWarning,
            stacklevel=5,  # past `fit`, and a decorator on each
        )

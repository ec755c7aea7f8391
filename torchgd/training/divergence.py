"""Tell a descent that is running away from one that is only noisy."""

from math import isfinite

from torchgd.training.history import History

# How far above its reference the loss must climb to count. Momentum can raise it a thousandfold and still converge,
# and a hinge at a high rate leaps once and then only wanders, so it takes a lot to end a fit early. At the last
# epoch a steady climb is enough: no later one will bring the loss back.
LEAP = 1e15
CLIMB, CLIMB_EPOCHS = 1e6, 2
FINAL_CLIMB, FINAL_CLIMB_EPOCHS = 2.0, 5


class DivergenceError(RuntimeError):
    """The loss grew without bound. The model holds its last finite weights.

    Attributes:
        history: the epochs up to those weights.
        suggested_lr: a rate at which trials from the starting weights lowered the loss, if one was found.
    """

    def __init__(self, message: str, history: History | None = None, suggested_lr: float | None = None) -> None:
        super().__init__(message)
        self.history, self.suggested_lr = history, suggested_lr


def is_calm(highest: float, reference: float | None) -> bool:
    """Whether no loss up to this one could count as running away before the last epoch."""
    return isfinite(highest) and (reference is None or highest <= CLIMB * reference)


def is_running_away(history: History, reference: float | None, finished: bool) -> bool:
    """Whether the finite losses so far show divergence.

    Args:
        reference: a loss that any sound descent gets below; None where growth means nothing.
    """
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

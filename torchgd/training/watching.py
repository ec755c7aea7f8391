"""Validation, callbacks and stopping rules around a loop of epochs, whatever does the training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import isfinite, nan
from typing import Any

from torchgd.history import Callback, Run
from torchgd.training.evaluation import accuracy_on, has_classes, loss_on
from torchgd.training.ranks import ALONE, Ranks
from torchgd.training.rows import Rows
from torchgd.training.stopping import CustomRule, StoppingRule


@dataclass
class _OnEpoch(Callback):
    function: Callable[[Run], object]

    def on_epoch(self, run: Run) -> None:
        self.function(run)


def _listed(given: Any) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if not isinstance(item, Callback) and (isinstance(item, type) or not callable(item)):
            raise TypeError(f"A callback or stopping rule must be an instance of one, or a function, not {item!r}.")
    return items


def as_callbacks(callbacks: Any, stop: Any = None) -> list[Callback]:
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


def _validate(run: Run, rows: Rows, ranks: Ranks) -> None:
    loss, accuracy = loss_on(run.model, rows, run.batch_size, run.reduction), None
    if has_classes(run.model, rows):
        # Scores that overflow have no accuracy, and the checks for divergence are about to see them.
        accuracy = accuracy_on(run.model, rows, run.batch_size) if isfinite(loss) else nan
    sizes, losses, accuracies = zip(*ranks.gather((len(rows), loss, accuracy)), strict=True)

    def mean(values: Sequence[float]) -> float:
        return sum(value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))

    run.history.validation_loss.append(mean(losses) if run.reduction == "mean" else sum(losses))
    if None not in accuracies:
        run.history.validation_accuracy.append(mean(accuracies))


def report(run: Run, callbacks: Sequence[Callback], ranks: Ranks = ALONE) -> str | None:
    """After an epoch: validate, and call the callbacks. Returns a stopping rule's reason, if any rank has one."""
    if run.validation:
        _validate(run, Rows(*run.validation), ranks)
    for callback in callbacks:
        callback.on_epoch(run)
    return reason_to_stop(run, callbacks, ranks)


def reason_to_stop(run: Run, callbacks: Sequence[Callback], ranks: Ranks) -> str | None:
    reasons = [rule.reason for rule in callbacks if isinstance(rule, StoppingRule) and rule.should_stop(run)]
    return next((reason for own in ranks.gather(reasons) for reason in own), None)

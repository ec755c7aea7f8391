"""What follows each epoch of `fit`: validation over all ranks, the callbacks and the stopping rules."""

from collections.abc import Sequence

from torchgd.history import Callback, Run, reasons_to_stop
from torchgd.training.measures import ModuleMeasures
from torchgd.training.ranks import Ranks


def _validate(run: Run, ranks: Ranks) -> None:
    measures = ModuleMeasures(run)
    rows = measures.validation
    assert rows is not None
    sizes, losses, accuracies = zip(*ranks.gather((len(rows), *measures.evaluate(rows))), strict=True)

    def mean(values: Sequence[float]) -> float:
        return sum(value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))

    run.history.validation_loss.append(mean(losses) if run.reduction == "mean" else sum(losses))
    if None not in accuracies:
        run.history.validation_accuracy.append(mean(accuracies))


def report(run: Run, callbacks: Sequence[Callback], ranks: Ranks) -> str | None:
    """After an epoch: validate, and call the callbacks. Returns a stopping rule's reason, if any rank has one."""
    if run.validation:
        _validate(run, ranks)
    for callback in callbacks:
        callback.on_epoch(run)
    return reason_to_stop(run, callbacks, ranks)


def reason_to_stop(run: Run, callbacks: Sequence[Callback], ranks: Ranks) -> str | None:
    return next((reason for own in ranks.gather(reasons_to_stop(run, callbacks)) for reason in own), None)

"""Give a solver's iterations to the callbacks that `fit` takes, and keep them as a History."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from torchgd.estimators.inputs import checked_features
from torchgd.history import History, Run
from torchgd.training.rows import checked_rows
from torchgd.training.watching import as_callbacks, report, watching


class Progress:
    """A solver's `Watcher`. The history's loss is the objective's value.

    Attributes:
        run: what the callbacks see; None when there are none, and no validation data.
    """

    def __init__(self, solver: str, run: Run | None, callbacks: Sequence[Any]) -> None:
        self.run, self._callbacks, self.active = run, callbacks, run is not None
        self.history = run.history if run else History(solver)
        self._started = perf_counter()

    def record(self, objectives: Sequence[float], weights: Callable[[], Sequence[Any]]) -> bool:
        history, now = self.history, perf_counter()
        before = history.seconds[-1] if history.seconds else 0.0
        each = (now - self._started - before) / max(1, len(objectives))
        history.seconds += [before + each * (i + 1) for i in range(len(objectives))]
        history.loss += objectives
        if self.run:
            for p, values in zip(self.run.model.parameters(), weights(), strict=True):
                p.data.copy_(torch.as_tensor(values))
            history.stop_reason = report(self.run, self._callbacks)
            self._started += perf_counter() - now
        return history.stop_reason is not None

    def restored(self) -> list[Any] | None:
        """The weights that early stopping went back to, if it did."""
        if not (self.run and self.history.best_epoch):
            return None
        return [p.detach().cpu().double().numpy() for p in self.run.model.parameters()]


@contextmanager
def progress_of(
    estimator: Any,
    solver: str,
    module: Callable[[], torch.nn.Module],
    X: Any,
    y: Any,
    validation: Any,
    bar: bool = True,
) -> Iterator[Progress]:
    """Watch a fit, and leave `history_` and `n_iter_` on the estimator.

    Args:
        module: makes the model that the callbacks are shown.
        y: class indices or targets.
        bar: whether `verbose` means a bar of the iterations.
    """
    callbacks = as_callbacks(estimator.callbacks)
    if estimator.verbose and bar:
        from torchgd.report import ProgressBar

        callbacks.append(ProgressBar(type(estimator).__name__))
    if estimator.logdir is not None:
        from torchgd.report import TensorBoard

        names = [str(name) for name in estimator.classes_] if hasattr(estimator, "classes_") else None
        callbacks.append(TensorBoard(estimator.logdir, f"{type(estimator).__name__}-{solver}", classes=names))

    run = None
    if callbacks or validation is not None:
        model, held_out = module(), None
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise TypeError("validation must be a pair (X, y).")
            features = checked_features(estimator, validation[0], reset=False)
            rows = checked_rows(model, features, np.array(estimator._encoded(validation[1], features.shape[0])))
            held_out = rows.X, rows.y
        rows = checked_rows(model, X, y)
        run = Run(model, None, rows.X, rows.y, held_out, estimator.max_iter, len(rows), "mean", History(solver))  # type: ignore[arg-type]
        run.rows = len(rows)

    progress = Progress(solver, run, callbacks)
    history = progress.history
    with watching(run, callbacks):  # type: ignore[arg-type]
        yield progress
        history.stop_reason = history.stop_reason or ("epochs" if history.epochs >= estimator.max_iter else "converged")
    estimator.history_, estimator.n_iter_ = history, history.epochs

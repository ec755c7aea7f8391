"""Turn an estimator's `verbose`, `logdir` and `callbacks` into a solver's `Watcher`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchgd import report
from torchgd.estimators.inputs import checked_features
from torchgd.history import as_callbacks
from torchgd.matrix.arrays import Features
from torchgd.measures import Linear
from torchgd.progress import Watcher, watch

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def progress_of(
    estimator: Any,
    solver: str,
    model: Linear | Callable[[], nn.Module],
    X: Features,
    y: NDArray[Any],
    validation: tuple[Any, Any] | None,
) -> Iterator[Watcher]:
    """Watch a fit, and leave `history_` and `n_iter_` on the estimator.

    Args:
        model, X, y: as for `watch`.
        validation: the user's (X, y), not yet checked.
    """
    name, callbacks = type(estimator).__name__, as_callbacks(estimator.callbacks)
    if estimator.verbose:
        callbacks.append(report.ProgressBar(name))
    if estimator.logdir is not None:
        classes = [str(label) for label in estimator.classes_] if hasattr(estimator, "classes_") else None
        callbacks.append(report.TensorBoard(estimator.logdir, f"{name}-{solver}", classes=classes))
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise TypeError("validation must be a pair (X, y).")
        features = checked_features(estimator, validation[0], reset=False)
        validation = features, np.array(estimator._encoded(validation[1], features.shape[0]))

    with watch(solver, callbacks, model, (X, y), estimator.max_iter, validation=validation) as watcher:
        yield watcher
        watcher.finish(converged=watcher.history.epochs < estimator.max_iter)
    estimator.history_, estimator.n_iter_ = watcher.history, watcher.history.epochs

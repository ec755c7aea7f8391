"""A solver's `Run`. It takes the callbacks of `fit`, and loads torch only if one asks for the model or the tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchgd.formulas.losses import Loss
from torchgd.history import Callback, Callbacks, History, Measures, Run, as_callbacks
from torchgd.matrix.arrays import Features, Floats, Targets, Vector, Weights, signs_of

if TYPE_CHECKING:
    from torch import Tensor, nn

    from torchgd.training.evaluation import ModuleMeasures

Data: TypeAlias = tuple[Features, Targets]


class Linear(NamedTuple):
    """A linear model, apart from its weights."""

    loss: Loss
    outputs: int

    def module(self, X: Features) -> nn.Module:
        import torch

        from torchgd.nn import LinearModel

        dtype = torch.float32 if X.dtype == np.float32 else torch.float64
        return LinearModel(self.loss, X.shape[1], self.outputs, dtype=dtype)


class Watcher(Run):
    """The `Run` that a solver reports to. `Watcher()` only keeps a history; `watch` makes one with callbacks.

    Attributes:
        history: its epochs are the solver's iterations, and its loss is the objective.
    """

    optimizer = None  # type: ignore[assignment]
    source: Linear | Callable[[], nn.Module]  # of the model
    data: Data
    held_out: Data | None = None
    _latest: Callable[[], Weights] | None = None

    def __init__(self, history: History | None = None, epochs: int = 0, callbacks: Sequence[Callback] = ()) -> None:
        super().__init__(history or History(""), epochs, callbacks)

    @property
    def active(self) -> bool:
        """Whether it wants to hear of each iteration as it ends, and not of all at the end."""
        return bool(self.callbacks or self.held_out)

    def record(self, objectives: Sequence[float], weights: Callable[[], Weights]) -> bool:
        """Note the objective after each of some more iterations. Returns whether to stop."""
        self.add_epochs(objectives)
        if self.active and len(objectives):
            with self.off_the_clock():
                self._latest = cache(weights)
                if "model" in vars(self):
                    self._load_latest(self.model)
                if self.held_out:
                    self.validate()
                self.history.stop_reason = self.report()
        return self.history.stop_reason is not None

    def finish(self, converged: bool) -> None:
        """Note why the solver ended, unless a stopping rule ended it."""
        reason = "converged" if converged else "epochs" if self.history.epochs >= self.epochs else "rounding"
        self.history.stop_reason = self.history.stop_reason or reason

    def restored(self) -> Weights | None:
        """The weights that early stopping went back to, if it did."""
        return self._weights() if self.history.best_epoch else None

    def state(self) -> dict[str, Any]:
        """What a checkpoint should keep, to give to `watch` when the fit resumes."""
        return {"history": asdict(self.history), "callbacks": [callback.state() for callback in self.callbacks]}

    def _weights(self) -> Weights:
        """The solver's latest, unless there is a model: early stopping may have put earlier ones back into that."""
        if self._latest and "model" not in vars(self):
            return self._latest()
        weights, bias = (parameter.detach().cpu().double().numpy() for parameter in self.model.parameters())
        return weights, bias

    def _load_latest(self, model: nn.Module) -> None:
        if self._latest:
            for parameter, values in zip(model.parameters(), self._latest(), strict=True):
                parameter.data.copy_(parameter.new_tensor(values))

    @cached_property
    def model(self) -> nn.Module:  # type: ignore[override]
        model = self.source.module(self.data[0]) if isinstance(self.source, Linear) else self.source()
        self._load_latest(model)
        return model

    @cached_property
    def _in_torch(self) -> ModuleMeasures:
        from torchgd.training.evaluation import ModuleMeasures

        return ModuleMeasures.of_arrays(self.model, self.data, self.held_out)

    @property
    def measures(self) -> Measures:  # type: ignore[override]
        if isinstance(self.source, Linear):
            return LinearMeasures(self.source, self._weights, self.data, self.held_out)
        return self._in_torch

    @property
    def X(self) -> Tensor:  # type: ignore[override]
        return self._in_torch.data[0]

    @property
    def y(self) -> Tensor:  # type: ignore[override]
        return self._in_torch.data[1]

    @property
    def validation(self) -> tuple[Tensor, Tensor] | None:  # type: ignore[override]
        return self.held_out and self._in_torch.validation


@contextmanager
def watch(
    solver: str,
    callbacks: Callbacks,
    model: Linear | Callable[[], nn.Module],
    data: Data,
    max_iter: int,
    *,
    validation: Data | None = None,
    rows: int | None = None,
    rank: int = 0,
    state: dict[str, Any] | None = None,
) -> Iterator[Watcher]:
    """Start the callbacks, give a solver its `Watcher`, and end them however the solver ends.

    Args:
        model: a linear model's description, or a function that makes the torch module which the weights belong to.
        data: (X, y), with class indices or targets in y. Of streamed rows, a sample.
        validation: (X, y) in the same form, to score into the history after each iteration.
        rows: the number of training rows, if `data` is a sample.
        state: from `Watcher.state`, to resume.

    Example:
        >>> from torchgd.formulas.losses import SQUARED
        >>> data, show = (np.ones((1, 1)), np.ones(1)), lambda run: print(run.history.loss)
        >>> with watch("newton", show, Linear(SQUARED, outputs=1), data, max_iter=5) as watcher:
        ...     stop = watcher.record([0.5], lambda: (np.zeros((1, 1)), np.zeros(1)))
        [0.5]
    """
    watcher = Watcher(History(**state["history"]) if state else History(solver), max_iter, as_callbacks(callbacks))
    watcher.source, watcher.data, watcher.held_out = model, data, validation
    watcher.rows = watcher.batch_size = rows or len(data[1])
    watcher.rank = rank
    with watcher.watched(state["callbacks"] if state else ()):
        yield watcher


class LinearMeasures:
    """The `Measures` of a linear solver's run, in NumPy."""

    model_name, device = "LinearModel", "cpu"

    def __init__(self, model: Linear, weights: Callable[[], Weights], data: Data, validation: Data | None) -> None:
        self._loss, self._weights, self._data, self.validation = model.loss, weights, data, validation
        self.shape: tuple[int, int] | None = (model.outputs, data[0].shape[1])

    def checked(self, X: Features, y: ArrayLike) -> Data:
        X, y = X if hasattr(X, "tocsr") else np.asarray(X), np.asarray(y)
        if X.shape != (expected := (len(y), self._data[0].shape[1])):
            raise ValueError(f"X must have shape {expected} for this y and model, not {X.shape}.")
        return X, y

    def sample(self, rows: int) -> Data:
        X, y = self._data
        chosen = np.sort(np.random.default_rng(0).choice(len(y), min(rows, len(y)), replace=False))
        return X[chosen], y[chosen]

    def _scores_and_targets(self, part: Data) -> tuple[Floats, Floats]:
        (X, y), (weights, bias) = part, self._weights()
        scores = X @ weights.T.astype(np.result_type(X.dtype, np.float32)) + bias
        if y.dtype.kind == "f":
            return scores, y.reshape(scores.shape)
        return scores, signs_of(y[:, None], np.arange(len(bias)), len(bias))

    def evaluate(self, part: Data) -> tuple[float, float | None]:
        scores, targets = self._scores_and_targets(part)
        loss = float(self._loss.value(scores, targets).sum()) / len(scores)
        return loss, None if part[1].dtype.kind == "f" else float(np.mean(_classes(scores) == _classes(targets)))

    def gradient_norm(self, part: Data) -> float:
        X = part[0]
        slopes = self._loss.slope(*self._scores_and_targets(part)) / X.shape[0]
        gradient = X.T @ slopes.astype(np.result_type(X.dtype, np.float32))
        return float(np.hypot(np.linalg.norm(gradient), np.linalg.norm(slopes.sum(0))))

    def classified(self, part: Data) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        if part[1].dtype.kind == "f":
            return None
        scores, targets = self._scores_and_targets(part)
        return _classes(targets), _classes(scores)

    def parameters(self) -> dict[str, Vector]:
        return dict(zip(("weight", "bias"), self._weights(), strict=True))


def _classes(scores: Floats) -> NDArray[np.intp]:
    """The output with the largest score; one output stands for two classes."""
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] >= 0).astype(np.intp)

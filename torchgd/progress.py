"""Show a solver's iterations to the callbacks of `fit`. torch is loaded only if one asks for the model or tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchgd.formulas.losses import Loss
from torchgd.history import Callbacks, Clock, History, Measures, Run, as_callbacks
from torchgd.matrix.arrays import Features, Floats, Targets, Vector, Weights, signs_of

if TYPE_CHECKING:
    from torch import Tensor, nn

    from torchgd.training.evaluation import ModuleMeasures

LabelledRows: TypeAlias = tuple[Features, Targets]


class Linear(NamedTuple):
    """A linear model, apart from its weights."""

    loss: Loss
    outputs: int

    def module(self, X: Features) -> nn.Module:
        import torch

        from torchgd.nn import LinearModel

        dtype = torch.float32 if X.dtype == np.float32 else torch.float64
        return LinearModel(self.loss, X.shape[1], self.outputs, dtype=dtype)


class SolverSubject:
    """The `Subject` of a solver's run. It holds arrays, and makes the torch module and the tensors when asked."""

    def __init__(
        self, source: Linear | Callable[[], nn.Module], data: LabelledRows, validation: LabelledRows | None
    ) -> None:
        self._source = source
        self._data = data
        self._validation = validation
        self.has_validation = validation is not None
        self._model: nn.Module | None = None
        self._latest: Callable[[], Weights] | None = None

    def advance(self, weights: Callable[[], Weights]) -> None:
        """The solver has these weights now. They are computed only if something looks at them."""
        self._latest = cache(weights)
        self._load_latest()

    def weights(self) -> Weights:
        """The solver's latest, unless there is a module: early stopping may have put earlier ones back into that."""
        if self._latest and self._model is None:
            return self._latest()
        weights, bias = (parameter.detach().cpu().double().numpy() for parameter in self.model.parameters())
        return weights, bias

    def _load_latest(self) -> None:
        if self._latest and self._model is not None:
            for parameter, values in zip(self._model.parameters(), self._latest(), strict=True):
                parameter.data.copy_(parameter.new_tensor(values))

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            self._model = self._source.module(self._data[0]) if isinstance(self._source, Linear) else self._source()
            self._load_latest()
        return self._model

    @cached_property
    def _in_torch(self) -> ModuleMeasures:
        from torchgd.training.evaluation import ModuleMeasures

        return ModuleMeasures.of_arrays(self.model, self._data, self._validation)

    @property
    def data(self) -> tuple[Tensor, Tensor]:
        return self._in_torch.data

    @property
    def validation(self) -> tuple[Tensor, Tensor] | None:
        return self._in_torch.validation if self.has_validation else None

    @property
    def measures(self) -> Measures:
        if isinstance(self._source, Linear):
            return LinearMeasures(self._source, self.weights, self._data, self._validation)
        return self._in_torch


class Watcher:
    """What a solver reports to: it calls `record`, and stops if told to.

    `Watcher()` only keeps a history. `watch` makes one that also shows each iteration to a `Run`'s callbacks.

    Attributes:
        history: its epochs are the solver's iterations, and its loss is the objective.
        active: whether it wants to hear of each iteration as it ends, and not of all at the end.
    """

    def __init__(self, run: Run | None = None) -> None:
        self._run = run
        self._clock = run.clock if run else Clock()
        self.history = run.history if run else History("")
        self.active = run is not None and bool(run.callbacks or run.subject.has_validation)

    @property
    def _subject(self) -> SolverSubject:
        assert self._run and isinstance(self._run.subject, SolverSubject)
        return self._run.subject

    def record(self, objectives: Sequence[float], weights: Callable[[], Weights]) -> bool:
        """Note the objective after each of some more iterations, and the weights now. Returns whether to stop."""
        if len(objectives):
            self.history.add_epochs(objectives, self._clock.lap())
            if self._run and self.active:
                with self._clock.paused():
                    self._subject.advance(weights)
                    self.history.stop_reason = self._run.report()
        return self.history.stop_reason is not None

    def finish(self, converged: bool) -> None:
        """Note why the solver ended, unless a stopping rule ended it."""
        history = self.history
        if history.stop_reason:
            return
        if converged:
            history.stop_reason = "converged"
        elif self._run and history.epochs < self._run.epochs:
            history.stop_reason = "rounding"
        else:
            history.stop_reason = "epochs"

    def restored(self) -> Weights | None:
        """The weights that early stopping went back to, if it did."""
        return self._subject.weights() if self.history.best_epoch else None

    def state(self) -> dict[str, Any]:
        """What a checkpoint should keep, to give to `watch` when the fit resumes."""
        callbacks = self._run.callbacks if self._run else ()
        return {"history": asdict(self.history), "callbacks": [callback.state() for callback in callbacks]}


@contextmanager
def watch(
    solver: str,
    callbacks: Callbacks,
    model: Linear | Callable[[], nn.Module],
    data: LabelledRows,
    max_iter: int,
    *,
    validation: LabelledRows | None = None,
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
    rows = rows or len(data[1])
    run = Run(
        history=History(**state["history"]) if state else History(solver),
        subject=SolverSubject(model, data, validation),
        callbacks=as_callbacks(callbacks),
        clock=Clock(),
        epochs=max_iter,
        batch_size=rows,
        rows=rows,
        rank=rank,
    )
    with run.watched(state["callbacks"] if state else ()):
        yield Watcher(run)


class LinearMeasures:
    """The `Measures` of a linear solver's run, in NumPy."""

    model_name, device = "LinearModel", "cpu"

    def __init__(
        self, model: Linear, weights: Callable[[], Weights], data: LabelledRows, validation: LabelledRows | None
    ) -> None:
        self._loss = model.loss
        self._weights = weights
        self._data = data
        self.validation = validation
        self.shape: tuple[int, int] | None = (model.outputs, data[0].shape[1])

    def checked(self, X: Features, y: ArrayLike) -> LabelledRows:
        X, y = X if hasattr(X, "tocsr") else np.asarray(X), np.asarray(y)
        if X.shape != (expected := (len(y), self._data[0].shape[1])):
            raise ValueError(f"X must have shape {expected} for this y and model, not {X.shape}.")
        return X, y

    def sample(self, rows: int) -> LabelledRows:
        X, y = self._data
        chosen = np.sort(np.random.default_rng(0).choice(len(y), min(rows, len(y)), replace=False))
        return X[chosen], y[chosen]

    def _scores_and_targets(self, part: LabelledRows) -> tuple[Floats, Floats]:
        X, y = part
        weights, bias = self._weights()
        scores = X @ weights.T.astype(np.result_type(X.dtype, np.float32)) + bias
        if y.dtype.kind == "f":
            return scores, y.reshape(scores.shape)
        return scores, signs_of(y[:, None], np.arange(len(bias)), len(bias))

    def evaluate(self, part: LabelledRows) -> tuple[float, float | None]:
        scores, targets = self._scores_and_targets(part)
        loss = float(self._loss.value(scores, targets).sum()) / len(scores)
        return loss, None if part[1].dtype.kind == "f" else float(np.mean(_classes(scores) == _classes(targets)))

    def gradient_norm(self, part: LabelledRows) -> float:
        X = part[0]
        slopes = self._loss.slope(*self._scores_and_targets(part)) / X.shape[0]
        gradient = X.T @ slopes.astype(np.result_type(X.dtype, np.float32))
        return float(np.hypot(np.linalg.norm(gradient), np.linalg.norm(slopes.sum(0))))

    def classified(self, part: LabelledRows) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        if part[1].dtype.kind == "f":
            return None
        scores, targets = self._scores_and_targets(part)
        return _classes(targets), _classes(scores)

    def parameters(self) -> dict[str, Vector]:
        return dict(zip(("weight", "bias"), self._weights(), strict=True))


def _classes(scores: Floats) -> NDArray[np.intp]:
    """The output with the largest score; one output stands for two classes."""
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] >= 0).astype(np.intp)

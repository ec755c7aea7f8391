"""Fitting a learner to encoded rows. Linear models go straight to the solvers, which need no scikit-learn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchgd.history import Callback
from torchgd.matrix.arrays import Features, Targets, Vector, Weights, as_dense
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.progress import Linear, watch
from torchgd.solvers.linear import prepare, settled
from torchgd.solvers.linear_spec import LINEAR_MODELS, LinearSpec, fitted_attributes
from torchgd.solvers.solution import Settings, Solution
from torchgd.tables.messages import option
from torchgd.tables.model.predictor import Predictor, describe_estimator, described
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.train.checkpoint import FitCheckpoint
from torchgd.tables.train.options import LINEAR, Kind, Learner
from torchgd.tables.train.sources import EncodedRows

MAX_DENSE_CELLS = 200_000_000


class TooLarge(ValueError):
    """This kind of model cannot take data of this size."""


class FittedModel(NamedTuple):
    """A fitted model, its settings, and the solver's own account of it where it is linear."""

    model: TableModel
    learner: Learner
    solution: Solution | None


def spec_of(learner: Learner) -> LinearSpec:
    """That of a linear learner."""
    return LINEAR_MODELS[str(learner.model)].with_parameters(learner.given())


def settings_of(learner: Learner, seed: int = 0, epochs: int | None = None) -> Settings:
    return Settings(learner.solver or "auto", passes=epochs, seed=seed, device=learner.device)


def parameters_of(learner: Learner, seed: int) -> dict[str, Any]:
    """The arguments that make the learner's estimator."""
    given = {name: value for name, value in learner.given().items() if name not in ("model", "cv", "balanced")}
    return given | {"random_state": seed}


def row_weights(learner: Learner, rows: EncodedRows, y: Targets) -> Vector | None:
    if not learner.balanced:
        return None
    return (len(rows) / np.count_nonzero(rows.sizes) / np.maximum(rows.sizes, 1))[y]


def solver_rows(learner: Learner, rows: EncodedRows, within: Vector | None = None) -> Rows:
    """The rows as the solvers take them. Classes that have no row are passed over.

    Args:
        within: the lowest and the highest target of a regression's rows. Any others get the weight 0.
    """
    present = rows.sizes > 0
    classes = int(present.sum())
    places = present.cumsum() - 1
    if rows.model.target.classes and classes < 2:
        raise ValueError("the split leaves only one class to train on. Hold out other rows, or fewer")
    outputs = classes if classes > 2 else 1

    def read(index: int) -> tuple[Features, Targets, Vector | None]:
        X, y = rows.read(index)
        if within is not None:
            return X, y, (y == y.clip(*within)).ravel().astype(float)
        return X, y if present.all() else places[y], row_weights(learner, rows, y)

    X, y, weights = read(0)
    if not rows.streamed:
        return MemoryRows(X, y, outputs, weights)
    return Rows(read, rows.shards, X.shape[1], outputs, rows.ranks)


def fit(
    learner: Learner,
    rows: EncodedRows,
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    start: Weights | None = None,
    checkpoint: FitCheckpoint | None = None,
) -> FittedModel:
    """Fit a model whose kind and penalty are settled.

    Args:
        start: weights to go on from. They are not used if they have another shape, as with a larger vocabulary.
    """
    problem = solver_rows(learner, rows)
    solution = None
    is_hard_margin = learner.model == Kind.SVM and math.inf == learner.C
    if learner.model in LINEAR and not is_hard_margin:
        predictor, solution = _fit_linear(learner, rows, problem, settings, callbacks, start, checkpoint)
    else:
        predictor = _fit_estimator(learner, rows, settings.seed, callbacks)
    model = replace(rows.model, predictor=predictor, calibration=predictor.own_calibration())
    return FittedModel(model, learner, solution)


def _fit_linear(
    learner: Learner,
    rows: EncodedRows,
    problem: Rows,
    settings: Settings,
    callbacks: Sequence[Callback],
    start: Weights | None,
    checkpoint: FitCheckpoint | None,
) -> tuple[Predictor, Solution]:
    spec = spec_of(learner)
    is_regression = rows.model.target.classes is None
    classes = np.flatnonzero(rows.sizes)
    objective = spec.objective(0 if is_regression else len(classes))
    if checkpoint and checkpoint.is_old:
        objective, _ = settled(objective, problem, settings)
        delta = objective.loss.parameters[0] if learner.loss == "huber" else None
        checkpoint.upgrade(len(rows), problem.outputs, delta)
    if checkpoint and checkpoint.start:
        start = checkpoint.start
    if start and start[0].shape != (problem.outputs, problem.features):
        start = None
    prepared = prepare(objective, problem, settings, start)
    loss = prepared.task.objective.loss
    with watch(
        prepared.method,
        callbacks,
        Linear(loss, problem.outputs),
        problem.read(0)[:2],
        settings.passes or settings.max_iter,
        rows=len(rows),
        rank=rows.ranks.rank,
        state=checkpoint.watched if checkpoint else None,
    ) as watcher:
        if checkpoint:
            checkpoint.watcher = watcher
        solution = prepared.run(watcher, checkpoint)
        watcher.finish(solution.converged)
    fitted = fitted_attributes(solution, loss, len(rows), flat=is_regression)
    fitted["n_iter_"] = solution.passes
    if not is_regression:
        fitted["classes_"] = classes
    return Predictor(described(spec.estimator, parameters_of(learner, settings.seed), fitted)), solution


def shortfall(solution: Solution) -> str:
    distance = f"up to {100 * solution.gap:.2g}%" if solution.gap < 1 else "an unknown distance"
    passes = "1 pass" if solution.passes == 1 else f"{solution.passes:,} passes"
    return f"after {passes}, with its objective {distance} above the optimum"


def new_estimator(learner: Learner, seed: int, suffix: str = "", **more: Any) -> Any:
    """The learner's estimator, not yet fitted; with the suffix "CV", the one that chooses its own penalty."""
    from torchgd import estimators

    is_linear = learner.model in LINEAR
    kind = getattr(estimators, spec_of(learner).estimator + suffix) if is_linear else estimators.KernelSVMClassifier
    return kind(**parameters_of(learner, seed), device=learner.device, **more)


def _fit_estimator(learner: Learner, rows: EncodedRows, seed: int, callbacks: Sequence[Callback]) -> Predictor:
    X, y = rows.read(0)
    if learner.model == Kind.NAIVE_BAYES:
        estimator, X = _naive_bayes(X)
    else:
        estimator = new_estimator(learner, seed, callbacks=list(callbacks))
    estimator.fit(X, y, sample_weight=row_weights(learner, rows, y))
    return Predictor(describe_estimator(estimator) | {"history": None})  # whose times would differ from run to run


def _naive_bayes(X: Features) -> tuple[Any, Features]:
    """The estimator that suits the rows, and the rows as it needs them.

    Both smoothings suit our features: TF-IDF values are well below a count of 1, and a category that a class never has
    must not rule it out.
    """
    from sklearn.naive_bayes import GaussianNB, MultinomialNB

    if X.min() >= 0:
        return MultinomialNB(alpha=0.1), X
    if not isinstance(X, np.ndarray) and math.prod(X.shape) > MAX_DENSE_CELLS:
        raise TooLarge(
            f"naive Bayes on numbers needs a full matrix, and {X.shape[0]:,} rows of {X.shape[1]:,} features are over "
            f"the limit of {MAX_DENSE_CELLS:,} cells. Use " + option("ignore") + " on the numbers or on the text"
        )
    return GaussianNB(var_smoothing=1e-2), as_dense(X)

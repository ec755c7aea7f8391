"""What the linear estimators share: calling a solver and keeping its solution, scores, and `partial_fit`."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from torchgd.devices import choose_device
from torchgd.estimators import inputs
from torchgd.estimators.base import CLASS_WEIGHT, Classifier, Estimator
from torchgd.estimators.progress import progress_of
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Indices, Targets, Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import best_outputs, linear_scores
from torchgd.measures import Linear
from torchgd.solvers.linear import choose, settled, solve, with_device
from torchgd.solvers.solution import GRADIENT_METHODS, Settings, Solution

Validation = tuple[Any, Any] | None


def solvers(*names: str) -> list[StrOptions]:
    """The constraint on a `solver` parameter."""
    return [StrOptions({"auto", *names})]


def takes_chunks(estimator: BaseEstimator) -> bool:
    """Whether it has `partial_fit`."""
    if getattr(estimator, "l1_ratio", 0):
        raise AttributeError("partial_fit takes no L1 penalty. Set l1_ratio=0, or use fit.")
    return True


class LinearEstimator(Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Estimator._parameter_constraints,
        "fit_intercept": ["boolean"],
    }
    _certifies = False
    solver: str
    coef_: Any
    intercept_: Any
    fit_intercept: bool

    def _objective(self, strength: float | None = None) -> Objective:
        """At the estimator's own C or alpha, or with a penalty of this strength."""
        raise NotImplementedError

    def _settings(self) -> Settings:
        return Settings(self.solver, self.tol, self.max_iter, None, self._seed(), str(self.device), self._certifies)

    def _weights(self) -> Weights:
        return np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        self.coef_, self.intercept_ = coefficients, intercepts

    def _scores(self, X: Features) -> Vector:
        return linear_scores(X, *self._weights())

    def _solve(self, rows: MemoryRows, validation: Validation, start: Weights | None = None) -> Solution:
        """Fit, and keep the weights, the history and the gap."""
        settings = with_device(self._objective(), rows, self._settings())
        objective, near = settled(self._objective(), rows, settings)
        method, model = choose(objective, rows, settings).name, Linear(objective.loss, rows.outputs)
        with progress_of(self, method, model, rows.X, rows.y, validation) as watcher:
            solution = solve(objective, rows, settings, start or near, watcher)
            watcher.finish(solution.converged)
        gap = solution.gap
        if best := watcher.history.best_epoch:  # early stopping went back
            gap = max(gap, 1 - solution.bound / (watcher.history.loss[best - 1] or 1.0))
        self._set_weights(*(watcher.restored() or solution.found))
        self.duality_gap_ = gap
        self.n_samples_seen_ = float(len(rows.y) if rows.weights is None else rows.weights.sum())
        if objective.loss.parameters:
            (self.delta_,) = objective.loss.parameters
        if self.history_.stop_reason in ("epochs", "rounding"):
            self._warn_short(f"with a duality gap of {gap:.2g}, above tol={self.tol}")
        return solution

    def _begin_chunk(self, X: ArrayLike) -> Features:
        if not self.__sklearn_is_fitted__():
            return self._begin_fit(X)
        return inputs.checked_features(self, X, reset=False)

    def _start_descent(self, rows: MemoryRows) -> None:
        from torchgd.solvers.descent import GradientDescent

        self._validate_params()
        objective, settings = self._objective(), self._settings()
        if None in objective.loss.parameters:  # the fit's δ, or else the first chunk's
            if "delta_" not in vars(self):
                (self.delta_,) = settled(objective, rows, settings)[0].loss.parameters
            objective = objective._replace(loss=objective.loss.with_parameters(self.delta_))
        elif objective.loss.parameters:
            (self.delta_,) = objective.loss.parameters
        method = self.solver if self.solver in GRADIENT_METHODS else "adagrad"
        zero = np.zeros((rows.outputs, rows.features)), np.zeros(rows.outputs)
        start = self._weights() if self.__sklearn_is_fitted__() else zero, vars(self).get("n_samples_seen_", 0.0)
        device = choose_device(self.device)
        self._descent_ = GradientDescent(objective, method, device, *start, solved="history_" in vars(self))
        # What a fit proved about its weights does not hold for the next ones.
        for name in ("history_", "duality_gap_", "support_", "dual_coef_", "n_support_", "outliers_"):
            self.__dict__.pop(name, None)

    def _learn_chunk(self, X: Features, y: Targets, weights: Vector | None, outputs: int) -> None:
        settings = self._objective(), self.solver, self.device  # set_params may change them
        if settings != vars(self).get("_settings_"):
            self._start_descent(MemoryRows(X, y, outputs, weights))
            self._settings_, self.n_iter_ = settings, 0
        self._descent_.one_pass(X, y, weights, self._seed() + self.n_iter_)
        self.n_iter_, self.n_samples_seen_ = self.n_iter_ + 1, self._descent_.seen
        self._set_weights(*self._descent_.weights())


class LinearClassifier(Classifier, LinearEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearEstimator._parameter_constraints,
        "class_weight": CLASS_WEIGHT,
    }

    def _best_outputs(self, X: Features) -> Indices:
        return best_outputs(X, *self._weights())

    def _rows(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        """Begin a fit."""
        features = self._begin_fit(X)
        labels, weights = self._labels(features, y, sample_weight)
        return MemoryRows(features, labels, self._outputs, weights)

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, validation: Validation = None
    ) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        self._solve(self._rows(X, y, sample_weight), validation)
        return self

    @available_if(takes_chunks)
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Take one pass over a chunk of rows with a gradient solver: `solver` if it is one, or else Adagrad.

        Args:
            classes: all that any chunk will hold. The first call needs them.
        """
        if self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all the rows at once. Give partial_fit a dict of weights.")
        known = self.classes_ if self.__sklearn_is_fitted__() else None
        classes = known if classes is None else np.unique(inputs.from_torch(classes))
        if classes is None or len(classes) < 2:
            raise ValueError("classes must be passed on the first call to partial_fit, and hold at least 2 classes.")
        if known is not None and not np.array_equal(classes, known):
            raise ValueError(f"classes={classes} is not the same as on the last call to partial_fit: {known}.")
        features = self._begin_chunk(X)
        self.classes_ = classes
        labels, weights = self._encoded(y, features.shape[0]), inputs.checked_weights(sample_weight, features)
        weights = inputs.with_class_weights(self.class_weight, classes, labels, weights)
        self._learn_chunk(features, labels, weights, self._outputs)
        return self

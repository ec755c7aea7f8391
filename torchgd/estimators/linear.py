"""What the linear estimators share: `fit` by a solver, `partial_fit` by gradient descent, and scores."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from torchgd.estimators import inputs
from torchgd.estimators.base import Classifier, Estimator, Validation
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Features, Vector, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import best_outputs, linear_scores
from torchgd.progress import Linear
from torchgd.runtime.devices import choose_device
from torchgd.solvers.linear import prepare
from torchgd.solvers.linear_spec import LinearSpec, fitted_attributes, weight_attributes
from torchgd.solvers.solution import GRADIENT_METHODS, Settings, Solution


@dataclass(repr=False, eq=False, kw_only=True)
class LinearEstimator(Estimator):
    fit_intercept: bool = True
    solver: str = "auto"

    _spec: ClassVar[LinearSpec]  # whose fields the estimator's parameters of the same names replace
    _flat_ = False  # whether it was fitted to a single vector of numbers

    def _objective(self, strength: float | None = None) -> Objective:
        """At the estimator's own C or alpha, or with a penalty of this strength."""
        classes = len(getattr(self, "classes_", ()))
        objective = self._spec.with_parameters(vars(self)).objective(classes, strength)
        if getattr(self, "positive", False):
            return objective._replace(penalty=objective.penalty._replace(positive=True))
        return objective

    def _problem(self, rows: MemoryRows) -> tuple[Objective, Weights | None]:
        """The objective for these rows, and weights to start from if finding it gave any."""
        return self._objective(), None

    def _fitted_penalty(self) -> Penalty:
        """At the C or alpha that cross-validation chose, if it did."""
        strength = 1 / self.C_ if hasattr(self, "C_") else getattr(self, "alpha_", None)
        return self._objective(strength).penalty

    def _settings(self) -> Settings:
        settings = Settings(self._solver_name, self._tol, self._max_iter, seed=self._seed(), device=str(self.device))
        return replace(settings, expects_more_fits=True)

    def _weights(self) -> Weights:
        weights, bias = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        if len(bias) < len(weights):  # without a bias, scikit-learn's names keep a single 0.0
            bias = np.zeros(len(weights))
        return weights, bias

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        self.__dict__.update(weight_attributes((coefficients, intercepts), self._flat_))

    def _scores(self, X: Features) -> Vector:
        return linear_scores(X, *self._weights())

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, validation: Validation = None
    ) -> Self:
        """Fit a classifier to labels of any type, or a regressor to targets of shape (rows,) or (rows, outputs).

        Args:
            validation: a pair (X, y), which is scored into `history_`.
        """
        is_warm = getattr(self, "warm_start", False) and self.__sklearn_is_fitted__()
        earlier = self._weights() if is_warm else None
        rows = self._rows(self._begin_fit(X), y, sample_weight)
        objective, start = self._problem(rows)
        if start is None and earlier and earlier[0].shape == (rows.outputs, rows.features):
            start = earlier[0], earlier[1] if self.fit_intercept else np.zeros(rows.outputs)
        self._solve(objective, rows, validation, start)
        return self

    def to_sklearn(self) -> BaseEstimator:
        """The fitted scikit-learn estimator that predicts the same, for tools such as skl2onnx and MLflow."""
        from torchgd.estimators.twins import with_linear_fit

        self._require_fitted()
        return with_linear_fit(self._unfitted_twin(), self)

    def _solve(
        self, objective: Objective, rows: MemoryRows, validation: Validation, start: Weights | None = None
    ) -> Solution:
        """Minimise the objective, and keep the result."""
        prepared = prepare(objective, rows, self._settings(), start)
        loss = prepared.task.objective.loss
        solution = self._run(prepared.run, prepared.method, Linear(loss, rows.outputs), rows, validation)
        total_weight = len(rows.y) if rows.weights is None else rows.weights.sum()
        self.__dict__.update(fitted_attributes(solution, loss, total_weight, self._flat_))
        self._keep_solution(solution)
        return solution

    def _keep_solution(self, solution: Solution) -> None:
        self._set_weights(*solution.found)

    def _has_partial_fit(self) -> bool:
        if getattr(self, "l1_ratio", 0) or getattr(self, "penalty", None) == "l1":
            raise AttributeError("partial_fit takes no L1 penalty. Set l1_ratio=0, or use fit.")
        return True

    def _begin_chunk(self, X: ArrayLike) -> Features:
        return inputs.checked_features(self, X, reset=False) if self.__sklearn_is_fitted__() else self._begin_fit(X)

    def _start_descent(self, rows: MemoryRows) -> None:
        from torchgd.solvers.descent import GradientDescent

        self._validate_params()
        objective, fitted = self._objective(), self.__dict__
        method = self.solver if self.solver in GRADIENT_METHODS else "adagrad"
        zero = np.zeros((rows.outputs, rows.features)), np.zeros(rows.outputs)
        start, seen = self._weights() if self.__sklearn_is_fitted__() else zero, fitted.get("n_samples_seen_", 0.0)
        device, delta = choose_device(self.device), fitted.get("delta_") if objective.loss.parameters else None
        solved = "history_" in fitted
        start_objective = self.history_.loss[-1] if solved and self.history_.loss else 0.0
        self._descent_ = GradientDescent(objective, method, device, start, seen, solved, delta, start_objective)
        # What a fit proved about its weights does not hold for the next ones.
        for name in ("history_", "duality_gap_", "support_", "dual_coef_", "n_support_", "outliers_"):
            fitted.pop(name, None)

    def _learn_chunk(self, rows: MemoryRows) -> None:
        settings = self._objective(), self.solver, self.device  # set_params may change them
        if settings != vars(self).get("_settings_"):
            self._start_descent(rows)
            self._settings_, self.n_iter_ = settings, 0
        self._descent_.one_pass(rows.X, rows.y, rows.weights, self._seed() + self.n_iter_)
        self.n_iter_, self.n_samples_seen_ = self.n_iter_ + 1, self._descent_.seen
        self._set_weights(*self._descent_.weights())
        if self._descent_.delta:
            self.delta_ = self._descent_.delta


class LinearClassifier(Classifier, LinearEstimator):
    def _class_indices(self, X: Features) -> NDArray[np.integer]:
        return best_outputs(X, *self._weights()) if self._outputs > 1 else super()._class_indices(X)

    @available_if(LinearEstimator._has_partial_fit)
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Take one pass over a chunk of rows with a gradient solver: `solver` if it is one, or else Adagrad.

        Args:
            classes: all that any chunk will hold. The first call needs them.
        """
        if self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all the rows at once. Give partial_fit a dict of weights.")
        known = self.classes_ if self.__sklearn_is_fitted__() else None
        given = known if classes is None else np.unique(inputs.from_torch(classes))
        if given is None or len(given) < 2:
            raise ValueError("classes must be passed on the first call to partial_fit, and hold at least 2 classes.")
        if known is not None and not np.array_equal(given, known):
            raise ValueError(f"classes={given} is not the same as on the last call to partial_fit: {known}.")
        features = self._begin_chunk(X)
        self.classes_ = given
        labels = self._encoded(y, features.shape[0])
        weights = self._with_class_weights(labels, inputs.checked_weights(sample_weight, features))
        self._learn_chunk(MemoryRows(features, labels, self._outputs, weights))
        return self

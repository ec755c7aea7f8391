"""What the linear estimators share: scores, the gradient solvers, and `partial_fit`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

import numpy as np
import torch

from torchgd.estimators import inputs
from torchgd.estimators.base import CLASS_WEIGHT, Classifier, Estimator
from torchgd.estimators.progress import progress_of
from torchgd.formulas.losses import Loss
from torchgd.matrix.compiled import Indices, Vector
from torchgd.matrix.scores import best_outputs, linear_scores
from torchgd.measures import Linear
from torchgd.progress import Watcher
from torchgd.solvers import gradient
from torchgd.solvers.iterating import Weights


class LinearEstimator(Estimator):
    """Minimises Σ cᵢ·loss(zᵢ, yᵢ) + penalty/2·‖w‖², or a multiple of that."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Estimator._parameter_constraints,
        "fit_intercept": ["boolean"],
    }
    solver: str
    coef_: Any
    intercept_: Any
    fit_intercept: bool

    def _objective(self) -> tuple[Loss, float]:
        """The loss and the penalty."""
        raise NotImplementedError

    def _weights(self) -> Weights:
        return np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        self.coef_, self.intercept_ = coefficients, intercepts

    def _finish(self, found: Weights, progress: Watcher, rows: int, weights: Vector | None) -> None:
        self._set_weights(*(progress.restored() or found))
        self.n_samples_seen_ = float(rows if weights is None else weights.sum())  # partial_fit goes on from there

    def _scores(self, X: Any) -> Vector:
        return linear_scores(X, *self._weights())

    def _progress(self, solver: str, X: Any, y: Any, outputs: int, validation: Any) -> AbstractContextManager[Watcher]:
        return progress_of(self, solver, Linear(self._objective()[0], outputs), X, y, validation)

    def _value(self, X: Any, y: Any, weights: Vector | None, found: Weights) -> float:
        """Σ cᵢ·loss + penalty/2·‖w‖², for class indices or targets y."""
        (loss, penalty), total = self._objective(), 0.0
        for output, scores in enumerate(linear_scores(X, *found).T):
            targets = y[:, output] if y.ndim == 2 else inputs.signs_of(y, output, len(found[1]))
            values = loss.value(torch.from_numpy(scores), torch.tensor(targets)).numpy()
            total += float((values if weights is None else values * weights).sum())
        return total + penalty / 2 * float(np.square(found[0]).sum())

    def _new_descent(self, features: int, outputs: int) -> gradient.GradientDescent:
        method = self.solver if self.solver in gradient.METHODS else "adagrad"
        fitted = self.__sklearn_is_fitted__()
        start = self._weights() if fitted else (np.zeros((outputs, features)), np.zeros(outputs))
        device = inputs.resolve_device(self.device)
        seen = getattr(self, "n_samples_seen_", 0.0) if fitted else 0.0
        return gradient.GradientDescent(*self._objective(), self.fit_intercept, method, device, start, seen)

    def _descend(
        self,
        X: Any,
        y: Any,
        weights: Vector | None,
        outputs: int,
        progress: Watcher,
        done: Callable[[], bool],
        factor: float = 1,
    ) -> Weights:
        """Run a gradient solver until `done`. The history gets the objective's value times the factor."""
        descent = self._new_descent(X.shape[1], outputs)

        def stop() -> bool:
            found = descent.weights()
            return progress.record([factor * self._value(X, y, weights, found)], lambda: found) or done()

        return descent.converge(X, y, weights, self.max_iter, self._seed(), stop)

    def _begin_chunk(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            return self._begin_fit(X)
        return inputs.checked_features(self, X, reset=False)

    def _learn_chunk(self, X: Any, y: Any, weights: Vector | None, outputs: int) -> None:
        settings = self._objective(), self.solver, self.fit_intercept, self.device  # set_params may change them
        if settings != vars(self).get("_settings_"):
            self._validate_params()
            # What a fit proved about its weights does not hold for the next ones.
            for name in ("history_", "duality_gap_", "support_", "dual_coef_", "n_support_", "outliers_"):
                self.__dict__.pop(name, None)
            self._descent_, self._settings_, self.n_iter_ = self._new_descent(X.shape[1], outputs), settings, 0
        self._descent_.one_pass(X, y, weights, self._seed() + self.n_iter_)
        self.n_iter_, self.n_samples_seen_ = self.n_iter_ + 1, self._descent_.seen
        self._set_weights(*self._descent_.weights())


class LinearClassifier(Classifier, LinearEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearEstimator._parameter_constraints,
        "class_weight": CLASS_WEIGHT,
    }

    def _best_outputs(self, X: Any) -> Indices:
        return best_outputs(X, *self._weights())

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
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
        X = self._begin_chunk(X)
        self.classes_ = classes
        labels, weights = self._encoded(y, X.shape[0]), inputs.checked_weights(sample_weight, X)
        self._learn_chunk(
            X, labels, inputs.with_class_weights(self.class_weight, classes, labels, weights), self._outputs
        )
        return self

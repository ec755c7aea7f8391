"""Linear regression and ADALINE: one objective, for numbers and for classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils._param_validation import StrOptions

from torchgd.estimators import inputs
from torchgd.estimators.base import NON_NEGATIVE
from torchgd.estimators.linear import LinearClassifier, LinearEstimator
from torchgd.formulas.losses import SQUARED, Loss
from torchgd.matrix.compiled import Vector
from torchgd.solvers import gradient
from torchgd.solvers.least_squares import choice

SMALLEST = 1e-150
_CONSTRAINTS = {"alpha": [NON_NEGATIVE], "solver": [StrOptions({"auto", *choice.METHODS, *gradient.METHODS})]}


def _require_squares(X: Any) -> None:
    """Without a penalty, tiny features would need huge weights, and their squares vanish."""
    values = X.data if scipy.sparse.issparse(X) else X
    tiny = float(np.abs(values[:1]).max(initial=0)) < SMALLEST  # the first row spares most data a whole pass
    if tiny and 0 < float(max(values.max(initial=0), -values.min(initial=0))) < SMALLEST:
        raise ValueError(f"Input X is too small to square: all of it is below {SMALLEST:g}. Scale the features.")


class _LeastSquares(LinearEstimator):
    alpha: float

    def _objective(self) -> tuple[Loss, float]:
        return SQUARED, self.alpha

    def _solve(self, X: Any, y: Any, targets: Vector, weights: Vector | None, validation: Any) -> None:
        if not self.alpha:
            _require_squares(X)
        outputs, descends = targets.shape[1], self.solver in gradient.METHODS
        method = self.solver if descends else choice.choose_method(X, outputs, self.alpha, self.solver)
        with self._progress(method, X, y, outputs, validation) as progress:
            if descends:
                values = progress.history.loss
                constant = np.zeros((outputs, X.shape[1])), np.average(targets, 0, weights) * self.fit_intercept
                untrained = self._value(X, y, weights, constant)

                def settled() -> bool:
                    """Whether the later half of the epochs changed the objective by less than `tol` of it."""
                    change = abs(values[len(values) // 2 - 1] - values[-1])
                    return len(values) >= 4 and change <= self.tol * max(values[-1], 1e-6 * untrained)

                found, converged = self._descend(X, y, weights, outputs, progress, settled), settled()
            else:
                settings = self.alpha, self.fit_intercept, method, self.tol, self.max_iter
                found, converged = choice.least_squares(X, targets, weights, *settings, progress)
        self._finish(found, progress, len(y), weights)
        if not converged and self.history_.stop_reason == "epochs":
            self._warn_short(f"short of tol={self.tol}")


class LinearRegressor(MultiOutputMixin, RegressorMixin, _LeastSquares):
    """Least squares, in place of LinearRegression, Ridge and SGDRegressor.

    minimise ½ Σ (w·x + b − y)² + alpha/2·‖w‖²

    Args:
        alpha: Ridge's. At 0, of several equally good w the shortest is taken.
        solver: "auto", "normal", "newton", "cg", "coordinate", "sgd", "sgdm" or "adagrad".
        tol, max_iter: end the iterative solvers.
        random_state, device: for the gradient solvers.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LinearRegressor().fit([[100], [110], [120]], [201, 221, 241])
        >>> model.coef_.round(6), round(model.intercept_, 6)
        (array([2.]), 1.0)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {**LinearEstimator._parameter_constraints, **_CONSTRAINTS}

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        fit_intercept: bool = True,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 1000,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

    def _encoded(self, y: Any, rows: int) -> Vector:
        return inputs.checked_targets(self, y, rows).reshape(rows, -1)

    def _shape_like(self, y: Vector) -> None:
        if y.ndim == 1:
            self.coef_, self.intercept_ = self.coef_[0], float(self.intercept_[0])

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit targets y of shape (rows,) or (rows, outputs). `validation` is scored into `history_`."""
        X = self._begin_fit(X)
        y = inputs.checked_targets(self, y, X.shape[0])
        targets = y.reshape(len(y), -1)
        self._solve(X, targets, targets, inputs.checked_weights(sample_weight, X), validation)
        self._shape_like(y)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one pass over a chunk of rows with a gradient solver: `solver` if it is one, or else Adagrad."""
        X = self._begin_chunk(X)
        y = inputs.checked_targets(self, y, X.shape[0])
        targets = y.reshape(len(y), -1)
        if self.__sklearn_is_fitted__() and targets.shape[1] != np.size(self.intercept_):
            raise ValueError(f"y has {targets.shape[1]} outputs, but the model has {np.size(self.intercept_)}.")
        self._learn_chunk(X, targets, inputs.checked_weights(sample_weight, X), targets.shape[1])
        self._shape_like(y)
        return self

    def predict(self, X: Any) -> Vector:
        """w·x + b for each row."""
        scores = self._scores(self._fitted_features(X))
        return scores[:, 0] if self.coef_.ndim == 1 else scores


class AdalineClassifier(LinearClassifier, _LeastSquares):
    """ADALINE: least squares on targets of ±1, in place of RidgeClassifier.

    minimise ½ Σ (w·x + b − y)² + alpha/2·‖w‖², for each class against the rest

    Args:
        class_weight: "balanced", or a dict of factors on the rows of each class.
        alpha, solver and the rest: as for `LinearRegressor`.

    Example:
        >>> AdalineClassifier().fit([[1], [2], [6], [8], [10]], list("aabbb")).predict([[1.4], [7]]).tolist()
        ['a', 'b']
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {**LinearClassifier._parameter_constraints, **_CONSTRAINTS}

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 1000,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        X = self._begin_fit(X)
        labels, weights = self._labels(X, y, sample_weight)
        targets = np.array([inputs.signs_of(labels, output, self._outputs) for output in range(self._outputs)]).T
        self._solve(X, labels, targets, weights, validation)
        return self

"""Linear regression and ADALINE: least squares and its robust kin, for numbers and for classes."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from torchgd.estimators import inputs
from torchgd.estimators.base import constraints
from torchgd.estimators.linear import LinearClassifier, LinearEstimator
from torchgd.matrix.arrays import Features, Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.least_squares import METHODS
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.solvers.solution import GRADIENT_METHODS

REGRESSION_LOSSES = ("squared", "huber")


class Regressor(MultiOutputMixin, RegressorMixin, LinearEstimator):
    """Predicts one number for each row, or several."""

    _spec = LINEAR_MODELS["regression"]

    def _encoded(self, y: ArrayLike, rows: int) -> Vector:
        return inputs.checked_targets(self, y, rows).reshape(rows, -1)

    def _rows(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        checked = inputs.checked_targets(self, y, X.shape[0])
        targets, self._flat_ = checked.reshape(len(checked), -1), checked.ndim == 1
        return MemoryRows(X, targets, targets.shape[1], inputs.checked_weights(sample_weight, X))

    def predict(self, X: ArrayLike) -> Vector:
        """w·x + b for each row."""
        scores = self._scores(self._fitted_features(X))
        return scores[:, 0] if self.coef_.ndim == 1 else scores


@dataclass(repr=False, eq=False, kw_only=True)
class RegressorBase(Regressor):
    l1_ratio: float = 0.0
    loss: str = "squared"
    delta: float | None = None
    tol: float = 1e-4

    def _unfitted_twin(self) -> BaseEstimator:
        from torchgd.estimators.twins import regression_twin

        outputs = len(self._weights()[1])
        rows = getattr(self, "n_samples_seen_", 1.0)
        return regression_twin(self._fitted_penalty(), self.loss, rows, outputs, self.fit_intercept)


@dataclass(repr=False, eq=False)
class LinearRegressor(RegressorBase):
    """Linear regression with any of the penalties and losses, in place of SGDRegressor.

    minimise Σ loss(w·x + b − y) + alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²)

    Args:
        alpha: Ridge's. At 0, of several equally good w the shortest is taken.
        l1_ratio: above 0, some weights are exactly zero. `Lasso(a)` is alpha = a·rows with l1_ratio = 1.
        loss: "squared" is ½r². "huber" grows in a straight line beyond |r| = `delta`, so outliers count for less.
        delta: by default 1.345 robust standard deviations of the residuals. The value used is kept as `delta_`.
        solver: "auto", "normal", "newton", "cg", "coordinate", "sgd", "sgdm" or "adagrad".
        tol: the share of the objective that may lie above the optimum.
        random_state: for the gradient solvers.
        device: where the passes over the rows run.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LinearRegressor().fit([[100], [110], [120]], [201, 221, 241])
        >>> model.coef_.round(6), round(model.intercept_, 6)
        (array([2.]), 1.0)
    """

    alpha: float = 0.0

    _parameter_constraints = constraints([*METHODS, *GRADIENT_METHODS], REGRESSION_LOSSES)

    @available_if(LinearEstimator._has_partial_fit)
    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Take one pass over a chunk of rows with a gradient solver: `solver` if it is one, or else Adagrad."""
        rows = self._rows(self._begin_chunk(X), y, sample_weight)
        if self.__sklearn_is_fitted__() and rows.outputs != len(self._weights()[1]):
            raise ValueError(f"y has {rows.outputs} outputs, but the model has {len(self._weights()[1])}.")
        self._learn_chunk(rows)
        return self


@dataclass(repr=False, eq=False)
class AdalineClassifier(LinearClassifier):
    """ADALINE: least squares on targets of ±1, in place of RidgeClassifier.

    minimise ½ Σ (w·x + b − y)² + alpha/2·‖w‖², for each class against the rest

    Args:
        class_weight: "balanced", or a dict of factors on the rows of each class.
        alpha, solver and the rest: as for `LinearRegressor`.

    Example:
        >>> AdalineClassifier().fit([[1], [2], [6], [8], [10]], list("aabbb")).predict([[1.4], [7]]).tolist()
        ['a', 'b']
    """

    alpha: float = 0.0
    _: KW_ONLY
    tol: float = 1e-4

    _parameter_constraints = constraints([*METHODS, *GRADIENT_METHODS])
    _spec = LINEAR_MODELS["adaline"]

    def _unfitted_twin(self) -> BaseEstimator:
        from sklearn.linear_model import RidgeClassifier

        return RidgeClassifier(self.alpha, fit_intercept=self.fit_intercept, class_weight=self.class_weight)

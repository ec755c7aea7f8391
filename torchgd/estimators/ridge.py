"""scikit-learn's `LinearRegression`, `Ridge` and `RidgeClassifier`."""

from dataclasses import KW_ONLY, dataclass

from sklearn.utils.metaestimators import available_if

from torchgd.estimators.arguments import ScikitLearnName, their_constraints
from torchgd.estimators.least_squares import AdalineClassifier, Regressor, RegressorBase
from torchgd.estimators.linear import LinearClassifier
from torchgd.matrix.arrays import Vector
from torchgd.solvers.least_squares import METHODS
from torchgd.solvers.solution import GRADIENT_METHODS, Solution


@dataclass(repr=False, eq=False, kw_only=True)
class LeastSquaresName(ScikitLearnName):
    """What scikit-learn's least-squares estimators share."""

    copy_X: bool = True
    positive: bool = False
    tol: float = 1e-4

    _loosest_tol = RegressorBase.tol
    _parameter_constraints = their_constraints([*METHODS, *GRADIENT_METHODS])

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        super()._set_weights(coefficients, intercepts)
        if not self.fit_intercept:
            self.intercept_ = 0.0


class PenalisedName(LeastSquaresName):
    """With a penalty, a target of shape (rows, 1) gives a vector of weights, and of predictions."""

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        super()._set_weights(coefficients, intercepts)
        if len(coefficients) == 1:
            self.coef_ = coefficients[0]


class _RidgeName(PenalisedName):
    @property
    def _tol(self) -> float:
        """scikit-learn's is for the gradient, and a gap goes with the square of that."""
        return super()._tol if self.solver in GRADIENT_METHODS or self.positive else super()._tol ** 2

    def _keep_solution(self, solution: Solution) -> None:
        super()._keep_solution(solution)
        self.solver_ = solution.method


@dataclass(repr=False, eq=False, kw_only=True)
class LinearRegression(LeastSquaresName, Regressor):
    """Ordinary least squares: minimise ‖y − Xw − b‖². Of several equally good w, the shortest is taken.

    Args:
        positive: whether no weight may be below zero.

    Example:
        >>> LinearRegression().fit([[100], [110], [120]], [201, 221, 241]).coef_.round(6)
        array([2.])
    """

    tol: float = 1e-6
    n_jobs: int | None = None


@dataclass(repr=False, eq=False)
class Ridge(_RidgeName, Regressor):
    """Least squares with an L2 penalty: minimise ‖y − Xw − b‖² + alpha·‖w‖².

    Args:
        alpha: one number, for all the targets.
        positive: whether no weight may be below zero.

    Example:
        >>> Ridge(alpha=2).fit([[0], [1], [2]], [0, 1, 2]).coef_.round(6)
        array([0.5])
    """

    alpha: float = 1.0
    _: KW_ONLY
    max_iter: int | None = None  # type: ignore[assignment]


@dataclass(repr=False, eq=False)
class RidgeClassifier(_RidgeName, AdalineClassifier):
    """`Ridge` on targets of ±1, for each class against the rest.

    Example:
        >>> RidgeClassifier().fit([[1], [2], [6], [8], [10]], list("aabbb")).predict([[1.4], [7]]).tolist()
        ['a', 'b']
    """

    alpha: float = 1.0
    _: KW_ONLY
    max_iter: int | None = None  # type: ignore[assignment]

    _balances_weights = False

    partial_fit = available_if(lambda self: False)(LinearClassifier.partial_fit)

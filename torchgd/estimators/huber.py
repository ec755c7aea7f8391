"""scikit-learn's `HuberRegressor`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from torchgd.estimators import inputs
from torchgd.estimators.arguments import ScikitLearnName, their_constraints
from torchgd.estimators.base import Validation
from torchgd.estimators.least_squares import Regressor, RegressorBase
from torchgd.formulas.losses import huber
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Features, Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.linear import solve
from torchgd.solvers.robust import DEVIATIONS, with_threshold
from torchgd.solvers.solution import Solution


@dataclass(repr=False, eq=False, kw_only=True)
class HuberRegressor(ScikitLearnName, Regressor):
    """Regression on which outliers have little effect: minimise Σ huber(w·x + b − y) + alpha·σ/2·‖w‖².

    The loss is ½r² up to |r| = epsilon·σ, and a straight line beyond. scikit-learn fits σ along with the weights. Here
    it is the residuals' robust standard deviation, which wild targets do not move.

    Attributes:
        scale_: σ.
        outliers_: for each training row, whether its residual is beyond epsilon·σ.

    Example:
        >>> X, y = [[x] for x in range(9)], [0, 1, 2, 3, 4, 500, 6, 7, 8]
        >>> HuberRegressor().fit(X, y).coef_.round(2)
        array([1.])
    """

    epsilon: float = 1.35
    alpha: float = 1e-4
    max_iter: int = 100
    tol: float = 1e-5
    warm_start: bool = False

    _loosest_tol = RegressorBase.tol
    _parameter_constraints = their_constraints()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _rows(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        targets = column_or_1d(inputs.checked_targets(self, y, X.shape[0]), warn=True)
        return super()._rows(X, targets, sample_weight)

    def _with_epsilon(self, usual: Objective) -> Objective:
        """The objective for the σ of one whose threshold is the usual number of standard deviations."""
        (threshold,) = usual.loss.parameters
        assert threshold is not None
        scale = threshold / DEVIATIONS
        return Objective(huber(self.epsilon * scale), Penalty(self.alpha * scale), self.fit_intercept)

    def _problem(self, rows: MemoryRows) -> tuple[Objective, Weights | None]:
        settings = replace(self._settings(), tol=self._loosest_tol)

        def fit_round(usual: Objective, start: Weights) -> Weights:
            return solve(self._with_epsilon(usual), rows, settings, start).found

        usual, start = with_threshold(Objective(huber(None), Penalty(0.0), self.fit_intercept), rows, fit_round)
        return self._with_epsilon(usual), start

    def _solve(
        self, objective: Objective, rows: MemoryRows, validation: Validation, start: Weights | None = None
    ) -> Solution:
        solution = super()._solve(objective, rows, validation, start)
        self.scale_ = self.delta_ / self.epsilon
        self.outliers_ = np.abs(self._scores(rows.X) - rows.y).ravel() > self.delta_
        return solution

"""scikit-learn's `ElasticNet` and `Lasso`, whose alpha weighs the penalty against the *mean* loss."""

from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from torchgd.estimators.base import Validation
from torchgd.estimators.least_squares import Regressor
from torchgd.estimators.ridge import PenalisedName
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Weights
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.solvers.solution import Solution


@dataclass(repr=False, eq=False, kw_only=True)
class SparseName(PenalisedName, Regressor):
    """What scikit-learn's estimators with an L1 penalty share."""

    precompute: bool | str | ArrayLike = False
    selection: str = "cyclic"

    @property
    def sparse_coef_(self) -> scipy.sparse.csr_matrix:
        return scipy.sparse.csr_matrix(self.coef_)

    def _keep_solution(self, solution: Solution) -> None:
        """`dual_gap_` is in the units of the mean loss. With several targets, each gets the figures of them all."""
        super()._keep_solution(solution)
        gap = float(solution.gap * solution.history[-1] / self.n_samples_seen_) if solution.history else 0.0
        outputs = len(solution.bias)
        self.dual_gap_ = gap if outputs == 1 else np.full(outputs, gap)
        if outputs > 1:
            self.n_iter_ = [self.n_iter_] * outputs  # type: ignore[assignment]


@dataclass(repr=False, eq=False)
class _OneAlpha(SparseName):
    alpha: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    def _problem(self, rows: MemoryRows) -> tuple[Objective, Weights | None]:
        total_weight = len(rows.y) if rows.weights is None else rows.weights.sum()
        return self._objective(self.alpha * float(total_weight)), None

    def fit(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        check_input: bool = True,
        validation: Validation = None,
    ) -> Self:
        """Fit targets of shape (rows,) or (rows, outputs). The input is always checked."""
        return super().fit(X, y, sample_weight, validation)


@dataclass(repr=False, eq=False, kw_only=True)
class ElasticNet(_OneAlpha):
    """Minimise ‖y − Xw − b‖²/(2·rows) + alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²).

    Args:
        positive: whether no weight may be below zero.
        warm_start: whether a fit starts from the last one's weights.

    Example:
        >>> ElasticNet(alpha=0.4).fit([[-1], [1]], [-1, 1]).coef_.round(3)
        array([0.667])
    """

    l1_ratio: float = 0.5


@dataclass(repr=False, eq=False)
class Lasso(_OneAlpha):
    """Minimise ‖y − Xw − b‖²/(2·rows) + alpha·‖w‖₁. The arguments are those of `ElasticNet`, but for `l1_ratio`.

    Example:
        >>> Lasso(alpha=0.4).fit([[-1, 0], [1, 0.1]], [-1, 1]).coef_.round(3).tolist()
        [0.6, 0.0]
    """

    l1_ratio = 1.0  # no parameter, but SelectFromModel reads it

    _spec = LINEAR_MODELS["regression"]._replace(l1_ratio=1.0)

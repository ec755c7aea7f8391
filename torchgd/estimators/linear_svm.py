"""The linear support vector machine."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils._param_validation import StrOptions

from torchgd.estimators import svm
from torchgd.estimators.base import L1_RATIO
from torchgd.estimators.linear import LinearClassifier, Validation, solvers
from torchgd.formulas.losses import HINGE, SQUARED_HINGE, CollapsedWeightsWarning
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Vector, Weights, signs_of
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import linear_scores
from torchgd.solvers.linear import SVM_METHODS, solve
from torchgd.solvers.solution import GRADIENT_METHODS, Solution
from torchgd.solvers.svm.margins import Goal


class LinearSVMBase(LinearClassifier, svm.SupportVectorClassifier):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearClassifier._parameter_constraints,
        "loss": [StrOptions({"hinge", "squared_hinge"})],
        "l1_ratio": L1_RATIO,
    }
    _certifies = True
    C: float
    loss: str
    l1_ratio: float

    @property
    def margin_width_(self) -> Vector:
        """2/‖w‖ for each output."""
        with np.errstate(divide="ignore"):
            return 2 / np.linalg.norm(self.coef_, axis=1)

    def _objective(self, strength: float | None = None) -> Objective:
        penalty = Penalty(1 / self.C if strength is None else strength, self.l1_ratio)
        return Objective(HINGE if self.loss == "hinge" else SQUARED_HINGE, penalty, self.fit_intercept)

    def _solve(self, rows: MemoryRows, validation: Validation, start: Weights | None = None) -> Solution:
        solution = super()._solve(rows, validation, start)
        if solution.support:
            self._set_support(solution.support, rows.y)
        if names := self.classes_[-rows.outputs :][solution.collapsed].tolist():
            message = (
                f"The weights of class {', '.join(map(repr, names))} collapsed: under the hinge loss, none that were "
                "found do better than zero. Use loss='squared_hinge' or class_weight='balanced', or a kernel."
            )
            warnings.warn(message, CollapsedWeightsWarning, stacklevel=2)
        return solution


class LinearSVMClassifier(LinearSVMBase):
    """A linear support vector machine, in place of LinearSVC and SGDClassifier.

    minimise ½‖w‖² + C Σ loss(w·x + b, y), for each class against the rest

    Args:
        C: how much the loss counts; `math.inf` asks for a hard margin.
        loss: "squared_hinge" or "hinge".
        l1_ratio: with the squared hinge, the share of the penalty that is ‖w‖₁. Some weights are then exactly zero.
        class_weight: "balanced", or a dict of factors on the rows of each class.
        solver: "auto", "dual", "newton", "sgd", "sgdm" or "adagrad".
        tol: the relative duality gap to reach. A small problem is solved exactly anyway.
        outlier_fraction: the most rows that may be dropped for lying on the wrong side.
        device: where the passes over the rows run, for the squared hinge and for the gradient solvers.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LinearSVMClassifier(loss="hinge").fit([[100], [101], [103], [104]], [0, 0, 1, 1])
        >>> model.coef_.round(6), model.intercept_.round(6), model.support_
        (array([[1.]]), array([-102.]), array([1, 2]))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearSVMBase._parameter_constraints,
        **svm.CONSTRAINTS,
        "solver": solvers(*SVM_METHODS, *GRADIENT_METHODS),
    }

    def __init__(
        self,
        C: float = 1.0,
        *,
        loss: str = "squared_hinge",
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-2,
        max_iter: int = 1000,
        outlier_fraction: float = 0.0,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, validation: Validation = None
    ) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        rows = self._rows(X, y, sample_weight)

        def margins(goal: Goal, weights: Vector) -> Vector:
            settings = replace(self._settings(), method=self.solver if self.solver in SVM_METHODS else "auto")
            found = solve(self._objective(1 / goal.C), rows.reweighted(weights), settings).found
            signs = signs_of(rows.y[:, None], np.arange(self._outputs), self._outputs)
            return (signs * linear_scores(rows.X, *found)).min(1)

        def spread() -> float:
            return float(rows.design(self.fit_intercept).spread.sum())

        goal = Goal(float(self.C), self.loss == "squared_hinge", self.tol, self.max_iter)
        weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        weights = self._without_outliers(goal, rows.y, weights, spread, margins)
        self._solve(rows.reweighted(weights) if len(self.outliers_) else rows, validation)
        return self

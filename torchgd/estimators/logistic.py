"""Logistic regression, for two classes or many."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from torchgd.estimators import svm
from torchgd.estimators.base import L1_RATIO
from torchgd.estimators.linear import LinearClassifier, solvers
from torchgd.formulas.losses import LOGISTIC, SOFTMAX, probabilities
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Vector
from torchgd.solvers.solution import GRADIENT_METHODS


class LogisticBase(LinearClassifier):
    _parameter_constraints: ClassVar[dict[str, Any]] = {**LinearClassifier._parameter_constraints, "l1_ratio": L1_RATIO}
    C: float
    l1_ratio: float

    def _objective(self, strength: float | None = None) -> Objective:
        penalty = Penalty(1 / self.C if strength is None else strength, self.l1_ratio)
        return Objective(LOGISTIC if self._outputs == 1 else SOFTMAX, penalty, self.fit_intercept)

    def _class_scores(self, X: ArrayLike) -> Vector:
        """Of two classes, the first has the score 0."""
        scores = self._scores(self._fitted_features(X))
        return scores if self._outputs > 1 else np.array([np.zeros(len(scores)), scores[:, 0]]).T

    def predict_proba(self, X: ArrayLike) -> Vector:
        """Each class's probability, as (rows, classes)."""
        return probabilities(self._class_scores(X))

    def predict_log_proba(self, X: ArrayLike) -> Vector:
        """Their logarithms, which stay finite where a probability rounds to 0."""
        return log_softmax(self._class_scores(X), axis=1)


class LogisticRegression(LogisticBase):
    """Logistic regression; for more than two classes, softmax regression. The objective is scikit-learn's.

    minimise l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖² + C Σ −ln p(y | x)

    Args:
        C: how much the loss counts; `math.inf` is no penalty.
        l1_ratio: above 0, some weights are exactly zero.
        class_weight: "balanced", or a dict of factors on the rows of each class.
        solver: "auto", "sgd", "sgdm" or "adagrad".
        tol: the share of the objective that may lie above the optimum. A small problem is solved exactly anyway.
        device: where the passes over the rows run.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LogisticRegression().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"])
        >>> model.predict_proba([[2], [4]]).round(2).tolist()
        [[0.5, 0.5], [0.12, 0.88]]
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LogisticBase._parameter_constraints,
        "C": svm.CONSTRAINTS["C"],
        "solver": solvers(*GRADIENT_METHODS),
    }

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-3,
        max_iter: int = 1000,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

"""Logistic regression, for two classes or many."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from torchgd.estimators.base import constraints
from torchgd.estimators.linear import LinearClassifier
from torchgd.formulas.losses import probabilities
from torchgd.matrix.arrays import Vector
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.solvers.solution import GRADIENT_METHODS


@dataclass(repr=False, eq=False, kw_only=True)
class LogisticBase(LinearClassifier):
    l1_ratio: float = 0.0
    tol: float = 1e-3

    _spec = LINEAR_MODELS["logistic"]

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


@dataclass(repr=False, eq=False)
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

    C: float = 1.0

    _parameter_constraints = constraints(GRADIENT_METHODS)

"""Logistic regression, for two classes or many."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import StrOptions

from torchgd.estimators.arguments import THEIR_SOLVERS, UNSET, named_penalty, own_solver, their_constraints
from torchgd.estimators.base import constraints
from torchgd.estimators.linear import LinearClassifier
from torchgd.formulas.losses import probabilities
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.solvers.solution import GRADIENT_METHODS, Solution


def logistic_constraints(solvers: Sequence[str] = ()) -> dict[str, Any]:
    own = constraints()
    return their_constraints(
        solvers,
        max_iter=own["max_iter"],
        l1_ratio=[*own["l1_ratio"], None],
        penalty=[StrOptions({"l1", "l2", "elasticnet", *UNSET}), None],
        multi_class=[StrOptions({"ovr", "multinomial", *UNSET})],
    )


@dataclass(repr=False, eq=False, kw_only=True)
class LogisticBase(LinearClassifier):
    l1_ratio: float | None = 0.0
    tol: float = 1e-3
    # scikit-learn's arguments: see `arguments`.
    penalty: str | None = "auto"
    multi_class: str = "auto"
    dual: bool = False
    intercept_scaling: float = 1
    n_jobs: int | None = None

    _spec = LINEAR_MODELS["logistic"]

    @property
    def _tol(self) -> float:
        """scikit-learn's users write 0.01 or 0.1 and still get near the optimum, as their tol is in other units."""
        return self.tol if self.solver in GRADIENT_METHODS else min(self.tol, LogisticBase.tol)

    @property
    def _max_iter(self) -> int:
        """A count that was meant for one of scikit-learn's solvers says nothing about ours."""
        return max(self.max_iter, LogisticBase.max_iter) if self.solver in THEIR_SOLVERS else self.max_iter

    @property
    def _solver_name(self) -> str:
        return own_solver(self.solver)

    def _objective(self, strength: float | None = None) -> Objective:
        if self.multi_class == ("multinomial" if len(self.classes_) == 2 else "ovr"):
            raise ValueError(
                f"multi_class={self.multi_class!r} is not supported for {len(self.classes_)} classes. Leave it out; "
                "for a model of each class against the rest, use sklearn.multiclass.OneVsRestClassifier."
            )
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("penalty='elasticnet' needs an l1_ratio from 0 to 1.")
        objective = super()._objective(strength)
        penalty = objective.penalty._replace(l1_ratio=objective.penalty.l1_ratio or 0.0)
        return objective._replace(penalty=named_penalty(self.penalty, penalty))

    def _keep_solution(self, solution: Solution) -> None:
        """Softmax's probabilities do not change if all the biases move alike. As in scikit-learn, they sum to zero."""
        weights, bias = solution.found
        self._set_weights(weights, bias - bias.mean() if len(bias) > 1 else bias)

    def _unfitted_twin(self) -> BaseEstimator:
        from torchgd.estimators.twins import logistic_twin

        return logistic_twin(self._fitted_penalty(), fit_intercept=self.fit_intercept, class_weight=self.class_weight)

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
        solver: "auto", "sgd", "sgdm" or "adagrad". scikit-learn's names mean "auto".
        penalty: "l1", "l2" or None, in place of `l1_ratio` or an infinite C.
        warm_start: whether a fit starts from the last one's weights.
        tol: the share of the objective that may lie above the optimum. A small problem is solved exactly anyway.
        device: where the passes over the rows run.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LogisticRegression().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"])
        >>> model.predict_proba([[2], [4]]).round(2).tolist()
        [[0.5, 0.5], [0.12, 0.88]]
    """

    C: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    _parameter_constraints = logistic_constraints(GRADIENT_METHODS)

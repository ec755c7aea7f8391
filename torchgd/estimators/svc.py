"""scikit-learn's `LinearSVC` and `SVC`."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from torchgd.estimators.arguments import UNSET, ScikitLearnName, named_penalty, their_constraints
from torchgd.estimators.base import Validation
from torchgd.estimators.linear import LinearClassifier
from torchgd.estimators.svm import SVM_LOSSES, KernelSVMClassifier, LinearSVMBase
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Vector
from torchgd.solvers.linear import SVM_METHODS
from torchgd.solvers.solution import GRADIENT_METHODS, default_tol


@dataclass(repr=False, eq=False)
class _PenaltyFirst:
    """LinearSVC's two positional arguments, in their order."""

    penalty: str = "l2"
    loss: str = "squared_hinge"


@dataclass(repr=False, eq=False)
class LinearSVC(ScikitLearnName, LinearSVMBase, _PenaltyFirst):
    """`LinearSVMClassifier` with scikit-learn's arguments. The bias has no penalty, whatever `intercept_scaling` is.

    Example:
        >>> LinearSVC(loss="hinge").fit([[100], [101], [103], [104]], [0, 0, 1, 1]).intercept_.round(6)
        array([-102.])
    """

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    C: float = 1.0
    tol: float = 1e-4
    dual: bool | str = "auto"
    multi_class: str = "ovr"
    intercept_scaling: float = 1
    l1_ratio: ClassVar[float] = 0.0  # type: ignore[misc]  # `penalty` takes its place

    _loosest_tol = default_tol(LinearSVMBase._spec.objective(classes=2))
    _parameter_constraints = their_constraints(
        [*SVM_METHODS, *GRADIENT_METHODS],
        SVM_LOSSES,
        penalty=[StrOptions({"l1", "l2"})],
        multi_class=[StrOptions({"ovr"})],
    )

    partial_fit = available_if(lambda self: False)(LinearClassifier.partial_fit)

    def _objective(self, strength: float | None = None) -> Objective:
        objective = super()._objective(strength)
        return objective._replace(penalty=named_penalty(self.penalty, objective.penalty))

    def _set_weights(self, coefficients: Vector, intercepts: Vector) -> None:
        super()._set_weights(coefficients, intercepts)
        if not self.fit_intercept:
            self.intercept_ = 0.0


@dataclass(repr=False, eq=False, kw_only=True)
class SVC(ScikitLearnName, KernelSVMClassifier):
    """`KernelSVMClassifier` with scikit-learn's arguments.

    Args:
        decision_function_shape: "ovr" gives a score for each class, and "ovo" one for each pair of classes.
        break_ties: whether a tied vote goes to the class with the higher score, and not to the first.

    Example:
        >>> X, y = [[0], [1], [2], [3]], list("abcd")
        >>> SVC(decision_function_shape="ovo").fit(X, y).decision_function([[1]]).shape
        (1, 6)
    """

    C: float = 1.0
    tol: float = 1e-3
    cache_size: float = 200
    max_iter: int = -1
    shrinking: bool = True
    probability: bool | str = False
    decision_function_shape: str = "ovr"
    break_ties: bool = False

    _balances_weights = False
    _loosest_tol = KernelSVMClassifier.tol
    _parameter_constraints = their_constraints(probability=["boolean", StrOptions(set(UNSET))])

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, validation: Validation = None
    ) -> Self:
        """Fit labels y of any type."""
        if self.probability is True or self.probability is np.True_:
            raise ValueError(
                "probability=True is not supported. For probabilities, use "
                "sklearn.calibration.CalibratedClassifierCV(SVC(), ensemble=False)."
            )
        return super().fit(X, y, sample_weight, validation)

    def _describe_fit(self, X: Features, labels: NDArray[np.intp]) -> None:
        counts = np.bincount(labels)
        self.class_weight_ = self._class_factors(counts)
        self.shape_fit_ = X.shape
        self.fit_status_ = int(self.history_.stop_reason in ("epochs", "rounding"))
        self.n_iter_ = np.full(len(self.intercept_), self.n_iter_)  # type: ignore[assignment]

    def decision_function(self, X: ArrayLike) -> Vector:
        """(rows,) for two classes. For more, (rows, classes), or with "ovo" (rows, pairs)."""
        if self.decision_function_shape == "ovr":
            return super().decision_function(X)
        scores = self._scores(self._fitted_features(X), vote=False)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _class_indices(self, X: Features) -> NDArray[np.integer]:
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        if self.break_ties or len(self.classes_) == 2:
            return super()._class_indices(X)
        return self._scores(X).round().argmax(1)  # a score is the votes, and under a third more or less

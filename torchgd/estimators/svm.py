"""The linear and the kernel support vector machine."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import inf
from typing import TYPE_CHECKING, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from torchgd.estimators import inputs
from torchgd.estimators.base import Classifier, Validation, constraints
from torchgd.estimators.linear import LinearClassifier
from torchgd.formulas.kernels import Kernel
from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Indices, Vector, Weights, require_finite, signs_of, stored_values
from torchgd.matrix.kernel_values import KernelSpace, gamma_value
from torchgd.matrix.one_vs_one import Pairs
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import linear_scores
from torchgd.progress import Watcher
from torchgd.runtime.devices import KERNEL_SOLVER, choose_device
from torchgd.solvers.kernel_svm.solver import Goal, KernelSolver
from torchgd.solvers.linear import SVM_METHODS, solve
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.solvers.solution import GRADIENT_METHODS, Settings, Solution, default_tol
from torchgd.solvers.svm.margins import find_outliers

if TYPE_CHECKING:
    import torch

SVM_LOSSES = ("hinge", "squared_hinge")
FILTER_HARDNESS = 1e4  # a hard margin's outliers are found with C this many times 1/(the rows' mean squared length)
SCORE_ERROR = 1e-4  # the rounding error past which a kernel's scores take float64. Unusual rows see several times it


class SupportVectorClassifier(Classifier):
    """What both kinds share: outliers and support vectors."""

    def _margins(self, rows: MemoryRows, C: float) -> Vector:
        """Fit the rows with this C, and return each one's lowest margin yz."""
        raise NotImplementedError

    def _mean_squared_length(self, rows: MemoryRows) -> float:
        raise NotImplementedError

    def _without_outliers(self, rows: MemoryRows) -> MemoryRows:
        """Set `outliers_`, and give them a weight of zero."""
        self.outliers_ = np.empty(0, np.intp)
        if not self.outlier_fraction:
            return rows
        C = float(self.C) if inf > self.C else FILTER_HARDNESS / (self._mean_squared_length(rows) or 1.0)
        weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        self.outliers_ = find_outliers(
            lambda left: self._margins(rows.reweighted(left), C), weights, rows.y, self.outlier_fraction
        )
        weights[self.outliers_] = 0
        return rows.reweighted(weights)

    def _set_support(self, supports: Sequence[tuple[Indices, Vector]], labels: Indices) -> None:
        """From each output's rows and their αy. As in SVC, the support vectors are grouped by class."""
        used = np.zeros(len(labels), bool)
        for rows, _ in supports:
            used[rows] = True
        support = np.flatnonzero(used)
        self.support_ = support[np.argsort(labels[support], kind="stable")]
        self.n_support_ = np.bincount(labels[support], minlength=len(self.classes_))
        self.dual_coef_, places = np.zeros((len(supports), len(support))), np.empty(len(labels), np.intp)
        places[self.support_] = np.arange(len(support))
        for own, (rows, coefficients) in zip(self.dual_coef_, supports, strict=True):
            own[places[rows]] = coefficients


@dataclass(repr=False, eq=False, kw_only=True)
class LinearSVMBase(LinearClassifier, SupportVectorClassifier):
    loss: str = "squared_hinge"
    l1_ratio: float = 0.0
    tol: float = 1e-2

    _spec = LINEAR_MODELS["svm"]

    @property
    def _tol(self) -> float:
        """A gap of 1% can leave the weights 10% off. A tenth of it costs little more, except by gradient descent."""
        if self.solver in GRADIENT_METHODS:
            return self.tol
        return max(self.tol / 10, min(self.tol, default_tol(self._spec.objective(classes=2))))

    @property
    def margin_width_(self) -> Vector:
        """2/‖w‖ for each output."""
        with np.errstate(divide="ignore"):
            return 2 / np.linalg.norm(self.coef_, axis=1)

    def _unfitted_twin(self) -> BaseEstimator:
        from torchgd.estimators.twins import linear_svm_twin

        options = {"loss": self.loss, "fit_intercept": self.fit_intercept, "class_weight": self.class_weight}
        return linear_svm_twin(self._fitted_penalty(), **options)

    def _settings(self) -> Settings:
        return replace(super()._settings(), certify=True)

    def _solve(
        self, objective: Objective, rows: MemoryRows, validation: Validation, start: Weights | None = None
    ) -> Solution:
        solution = super()._solve(objective, rows, validation, start)
        if solution.support:
            self._set_support(solution.support, rows.y)
        if names := self.classes_[-rows.outputs :][solution.collapsed].tolist():
            message = (
                f"The weights of class {', '.join(map(repr, names))} collapsed: under the hinge loss, none that were "
                "found do better than zero. Use loss='squared_hinge' or class_weight='balanced', or a kernel."
            )
            warnings.warn(message, CollapsedWeightsWarning, stacklevel=2)
        return solution


@dataclass(repr=False, eq=False)
class LinearSVMClassifier(LinearSVMBase):
    """A linear support vector machine, in place of LinearSVC and SGDClassifier.

    minimise ½‖w‖² + C Σ loss(w·x + b, y), for each class against the rest

    Args:
        C: how much the loss counts; `math.inf` asks for a hard margin.
        loss: "squared_hinge" or "hinge".
        l1_ratio: with the squared hinge, the share of the penalty that is ‖w‖₁. Some weights are then exactly zero.
        class_weight: "balanced", or a dict of factors on the rows of each class.
        solver: "auto", "dual", "newton", "sgd", "sgdm" or "adagrad".
        tol: the largest relative duality gap. All but the gradient solvers go on to a tenth of it, or to 0.001.
        outlier_fraction: the most rows that may be dropped for lying on the wrong side.
        device: where the passes over the rows run, for the squared hinge and for the gradient solvers.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LinearSVMClassifier(loss="hinge").fit([[100], [101], [103], [104]], [0, 0, 1, 1])
        >>> model.coef_.round(6), model.intercept_.round(6), model.support_
        (array([[1.]]), array([-102.]), array([1, 2]))
    """

    C: float = 1.0
    _: KW_ONLY
    outlier_fraction: float = 0.0

    _parameter_constraints = constraints([*SVM_METHODS, *GRADIENT_METHODS], SVM_LOSSES)

    def _rows(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        return self._without_outliers(super()._rows(X, y, sample_weight))

    def _margins(self, rows: MemoryRows, C: float) -> Vector:
        settings = replace(self._settings(), method=self.solver if self.solver in SVM_METHODS else "auto")
        scores = linear_scores(rows.X, *solve(self._objective(1 / C), rows, settings).found)
        return (signs_of(rows.y[:, None], np.arange(rows.outputs), rows.outputs) * scores).min(1)

    def _mean_squared_length(self, rows: MemoryRows) -> float:
        return float(rows.design(self.fit_intercept).spread.sum())


class _Prepared(NamedTuple):
    """A model's support vectors, ready for products, and what they were made from."""

    vectors: Features
    settings: tuple[Kernel, object]
    space: KernelSpace
    pairs: Pairs


_PREPARED: WeakKeyDictionary[object, _Prepared] = WeakKeyDictionary()  # apart from the models, to stay out of pickles


def _require_finite(X: Features) -> None:
    values = stored_values(X)
    with np.errstate(over="ignore", invalid="ignore"):
        require_finite(np.square([values.min(initial=0), values.max(initial=0)], dtype=float), values)


@dataclass(repr=False, eq=False)
class KernelSVMClassifier(SupportVectorClassifier):
    """A kernel support vector machine, in place of SVC. Each pair of classes gets a machine, and they vote.

    minimise ½ Σ βᵢβⱼK(xᵢ, xⱼ) + C Σ max(0, 1 − yz), where z = Σ βᵢK(xᵢ, x) + b

    Args:
        C: how much the loss counts; `math.inf` asks for a hard margin.
        kernel: "rbf", "linear", "poly" or "sigmoid", with `degree`, `gamma` and `coef0` as in SVC.
        tol: the relative duality gap to reach. A small problem is solved exactly anyway.
        cache_size: the most megabytes of kernel values to hold.
        device: computes the kernel's values.
        class_weight, outlier_fraction, verbose, logdir, callbacks: as for `LinearSVMClassifier`.

    Example:
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "other", "other", "same"]
        >>> KernelSVMClassifier().fit(X, y).predict([[0.9, 0.1]]).tolist()
        ['other']
    """

    C: float = 1.0
    _: KW_ONLY
    kernel: str = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    tol: float = 0.02
    cache_size: float = 2000
    outlier_fraction: float = 0.0

    _parameter_constraints = constraints()

    @property
    def _kernel(self) -> Kernel:
        return Kernel(self.kernel, self.gamma_, self.degree, self.coef0)

    @property
    def coef_(self) -> Vector:
        """w for each machine, which only the linear kernel has."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        beta, vectors, whole = self.dual_coef_, self.support_vectors_, len(self.dual_coef_) == len(self.intercept_)
        return Pairs(self.n_support_).combine(lambda groups: [beta[:, rows] @ vectors[rows] for rows in groups], whole)

    def _device(self, X: Features) -> str:
        """Where to compute the kernel's values against these rows."""
        return choose_device(self.device, KERNEL_SOLVER.saving(X.shape[0] * X.size))

    def _solver(self, rows: MemoryRows, C: float) -> KernelSolver:
        goal = Goal(C, self._tol, self._max_iter)
        return KernelSolver(rows, self._kernel, goal, self.cache_size * 1e6, self._seed(), self._device(rows.X))

    def _margins(self, rows: MemoryRows, C: float) -> Vector:
        solver = self._solver(rows, C)
        solver.run(Watcher())
        return solver.margins()

    def _mean_squared_length(self, rows: MemoryRows) -> float:
        return float(KernelSpace(self._kernel, rows.X, precise=True).diagonal.mean())

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, validation: Validation = None
    ) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        rows = self._rows(self._begin_fit(X), y, sample_weight)
        _require_finite(rows.X)
        self.gamma_ = gamma_value(self.gamma, rows.X, inputs.checked_weights(sample_weight, rows.X))
        rows = self._without_outliers(rows)
        solver, kernel = self._solver(rows, float(self.C)), self._kernel

        def as_module() -> "torch.nn.Module":
            from torchgd.nn.kernel import KernelExpansion

            return KernelExpansion(rows.X, rows.y, kernel, solver.device)

        beta, self.intercept_ = self._run(solver.run, "dual", as_module, rows, validation).found
        self._set_support([(np.flatnonzero(slot), slot[slot != 0]) for slot in beta], rows.y)
        self.support_vectors_ = rows.X[self.support_]
        self._describe_fit(rows.X, rows.y)
        return self

    def _describe_fit(self, X: Features, labels: Indices) -> None:
        """Set any further attributes."""

    def _unfitted_twin(self) -> BaseEstimator:
        from sklearn.svm import SVC

        shared = ("C", "kernel", "degree", "gamma", "coef0", "class_weight")
        return SVC(**{name: getattr(self, name) for name in shared}, break_ties=True)

    def to_sklearn(self) -> BaseEstimator:
        """The fitted scikit-learn SVC that predicts the same, for tools such as skl2onnx and MLflow."""
        from torchgd.estimators.twins import with_kernel_fit

        self._require_fitted()
        return with_kernel_fit(self._unfitted_twin(), self)

    def _prepared(self) -> _Prepared:
        vectors, settings, kept = self.support_vectors_, (self._kernel, self.device), _PREPARED.get(self)
        if kept is None or kept.vectors is not vectors or kept.settings != settings:
            space = KernelSpace(self._kernel, vectors, False, self._device(vectors))
            if space.dtype == np.float32 and space.rounding_error(self.dual_coef_) > SCORE_ERROR:
                space = KernelSpace(self._kernel, vectors, True, self._device(vectors))
            kept = _PREPARED[self] = _Prepared(vectors, settings, space, Pairs(self.n_support_))
        return kept

    def _scores(self, X: Features, vote: bool = True) -> Vector:
        """Each class's votes; or without `vote`, each machine's score."""
        _require_finite(X)
        if not self.dual_coef_.size:
            return np.tile(self.intercept_, (X.shape[0], 1))
        _, _, space, pairs = self._prepared()
        scores = pairs.class_scores(space, space.points, self.dual_coef_, self.intercept_, X, vote)
        if not np.isfinite(scores).all():
            raise ValueError("The kernel's values overflow for these rows.")
        return scores

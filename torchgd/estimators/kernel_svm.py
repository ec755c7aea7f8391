"""The kernel support vector machine."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from torchgd.devices import KERNEL_SOLVER, choose_device
from torchgd.estimators import inputs, svm
from torchgd.estimators.base import CLASS_WEIGHT, NON_NEGATIVE, Estimator
from torchgd.estimators.progress import progress_of
from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.matrix.arrays import Features, Vector, require_finite, stored_values
from torchgd.matrix.kernel_values import KernelSpace, gamma_value
from torchgd.matrix.one_vs_one import Pairs
from torchgd.progress import Watcher
from torchgd.solvers.kernel_svm.solver import KernelSolver, Settings
from torchgd.solvers.svm.margins import Goal, gap_of

if TYPE_CHECKING:
    import torch

SCORE_ERROR = 1e-4  # the rounding error past which scores take float64. Unusual rows see several times as much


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


def _as_module(X: Features, labels: Any, kernel: Kernel, device: "torch.device | None") -> "torch.nn.Module":
    from torchgd.nn.kernel import KernelExpansion

    return KernelExpansion(X, labels, kernel, device)


class KernelSVMClassifier(svm.SupportVectorClassifier):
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

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Estimator._parameter_constraints,
        **svm.CONSTRAINTS,
        "class_weight": CLASS_WEIGHT,
        "kernel": [StrOptions(set(KERNELS))],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), NON_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "cache_size": [Interval(Real, 0, None, closed="neither")],
    }
    intercept_: Vector

    def __init__(
        self,
        C: float = 1.0,
        *,
        kernel: str = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        class_weight: Any = None,
        tol: float = 0.02,
        max_iter: int = 1000,
        cache_size: float = 2000,
        outlier_fraction: float = 0.0,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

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

    def _device(self, rows: Features) -> "torch.device | None":
        """Where to compute the kernel's values against these rows. None is the CPU, where NumPy computes."""
        name = choose_device(self.device, KERNEL_SOLVER.saving(rows.shape[0] * rows.size))
        return None if name == "cpu" else import_module("torch").device(name)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        X = self._begin_fit(X)
        _require_finite(X)
        labels, weights = self._labels(X, y, sample_weight)
        weights = np.ones(len(labels)) if weights is None else weights
        self.gamma_ = gamma_value(self.gamma, X, inputs.checked_weights(sample_weight, X))
        kernel, goal = self._kernel, Goal(float(self.C), False, self.tol, self.max_iter)
        settings = Settings(kernel, self.cache_size * 1e6, self._seed(), self._device(X))

        def margins(goal: Goal, weights: Vector) -> Vector:
            return KernelSolver(X, labels, weights, goal, settings).run(Watcher()).margins()

        def spread() -> float:
            return float(KernelSpace(kernel, X, precise=True).diagonal.mean())

        weights = self._without_outliers(goal, labels, weights, spread, margins)
        module = partial(_as_module, X, labels, kernel, settings.device)
        with progress_of(self, "dual", module, X, labels, validation) as watcher:
            solver = KernelSolver(X, labels, weights, goal, settings).run(watcher)
        coefficients, self.intercept_ = watcher.restored() or solver.model()
        self._set_support([(rows := np.flatnonzero(own), own[rows]) for own in coefficients], labels)
        self.support_vectors_ = X[self.support_]
        objective = self.history_.loss[(self.history_.best_epoch or 0) - 1]
        self._set_gap(gap_of(objective, solver.bounds()[1]), kernel.is_positive)
        return self

    def _prepared(self) -> _Prepared:
        vectors, settings, kept = self.support_vectors_, (self._kernel, self.device), _PREPARED.get(self)
        if kept is None or kept.vectors is not vectors or kept.settings != settings:
            space = KernelSpace(self._kernel, vectors, False, self._device(vectors))
            if space.dtype == np.float32 and space.rounding_error(self.dual_coef_) > SCORE_ERROR:
                space = KernelSpace(self._kernel, vectors, True, self._device(vectors))
            kept = _PREPARED[self] = _Prepared(vectors, settings, space, Pairs(self.n_support_))
        return kept

    def _scores(self, X: Features) -> Vector:
        _require_finite(X)
        if not self.dual_coef_.size:
            return np.tile(self.intercept_, (X.shape[0], 1))
        _, _, space, pairs = self._prepared()
        scores = pairs.class_scores(space, space.points, self.dual_coef_, self.intercept_, X)
        if not np.isfinite(scores).all():
            raise ValueError("The kernel's values overflow for these rows.")
        return scores

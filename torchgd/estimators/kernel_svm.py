"""The kernel support vector machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils._param_validation import Interval, StrOptions

from torchgd.estimators import inputs, svm
from torchgd.estimators.base import CLASS_WEIGHT, NON_NEGATIVE, Estimator
from torchgd.estimators.progress import progress_of
from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.matrix.arrays import Vector, require_finite, signs_of
from torchgd.progress import Watcher
from torchgd.solvers.svm.margins import Goal, gap_of

if TYPE_CHECKING:
    import torch

    from torchgd.nn.space import Space
    from torchgd.solvers.svm.kernel import KernelSolver

PREDICTED_ROWS = 1 << 14  # prepared at a time
SCORE_ERROR = 2e-4  # of `rounding_error`, past which scores take float64. Rows far from the centre see several times it
# Each model's support vectors, ready for products. They are kept apart from it, to stay out of its pickle.
_SPACES: WeakKeyDictionary[Any, tuple[Any, tuple[Any, ...], Space]] = WeakKeyDictionary()


def _require_finite(X: Any) -> None:
    values = X.data if scipy.sparse.issparse(X) else X
    with np.errstate(over="ignore", invalid="ignore"):
        require_finite(np.square([values.min(initial=0), values.max(initial=0)], dtype=float), values)


class KernelSVMClassifier(svm.SupportVectorClassifier):
    """A kernel support vector machine, in place of SVC. Several classes are fitted one against the rest.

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
        """w for each output, which only the linear kernel has."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self.dual_coef_ @ self.support_vectors_

    def _run(
        self,
        X: torch.Tensor,
        labels: NDArray[np.intp],
        weights: Vector,
        goal: Goal,
        record: Callable[[KernelSolver], bool],
        watcher: Watcher,
    ) -> KernelSolver:
        """Solve for the rows that have a weight."""
        import torch

        from torchgd.nn.inputs import take_rows
        from torchgd.solvers.svm.kernel_choice import solve_kernel_svm

        rows = np.flatnonzero(weights)
        X = X if len(rows) == len(X) else take_rows(X, torch.from_numpy(rows))
        signs = np.array([signs_of(labels[rows], output, self._outputs) for output in range(self._outputs)])
        settings = goal, self.cache_size * 1e6, self._seed(), inputs.resolve_device(self.device), watcher.track
        return solve_kernel_svm(X, self._kernel, signs, weights[rows], *settings, record)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        import torch

        from torchgd.nn.inputs import as_tensor
        from torchgd.nn.kernel import KernelExpansion
        from torchgd.nn.space import Space, scale_gamma

        X = self._begin_fit(X)
        _require_finite(X)
        labels, weights = self._labels(X, y, sample_weight)
        tensor, own = as_tensor(X, "X"), inputs.checked_weights(sample_weight, X)
        scale = self.gamma == "scale" and scale_gamma(tensor, None if own is None else torch.from_numpy(own))
        self.gamma_ = float(scale or (1 / X.shape[1] if self.gamma == "auto" else self.gamma))
        goal, weights = (
            Goal(float(self.C), False, self.tol, self.max_iter),
            np.ones(len(labels)) if weights is None else weights,
        )

        def spread_out(values: Vector, weights: Vector) -> Vector:
            """From the rows with a weight to all of them."""
            result = np.zeros((len(values), len(weights)))
            result[:, weights > 0] = values
            return result

        def scores(goal: Goal, weights: Vector) -> Vector:
            return spread_out(self._run(tensor, labels, weights, goal, lambda solver: False, Watcher()).scores, weights)

        def spread() -> float:
            space = Space(self._kernel, tensor, torch.float64, torch.device("cpu"))
            return float(space.diagonal(space.reference).abs().mean())

        weights = self._without_outliers(goal, labels, weights, spread, scores)
        module = partial(KernelExpansion, tensor, self._kernel, self._outputs)
        with progress_of(self, "dual", module, X, labels, validation) as progress:

            def model_of(solver: KernelSolver) -> tuple[Vector, Vector]:
                return spread_out(solver.coefficients, weights), solver.intercepts

            def record(solver: KernelSolver) -> bool:
                return progress.record([float(solver.primal.sum())], lambda: model_of(solver))

            solver = self._run(tensor, labels, weights, goal, record, progress)
        coefficients, self.intercept_ = progress.restored() or model_of(solver)
        self._set_support([(rows := np.flatnonzero(own), own[rows]) for own in coefficients], labels)
        self.support_vectors_ = X[self.support_]
        primal = self.history_.loss[(self.history_.best_epoch or 0) - 1]
        self._set_gap(gap_of(primal, solver.dual.sum()), self._kernel.is_positive)
        return self

    def _space(self) -> Space:
        import torch

        from torchgd.nn.inputs import as_tensor
        from torchgd.nn.space import Space
        from torchgd.solvers.svm.kernel_choice import precision_for, rounding_error

        key = self._kernel, self.device
        kept = _SPACES.get(self)
        if kept is None or kept[0] is not self.support_vectors_ or kept[1] != key:
            vectors, device = as_tensor(self.support_vectors_, "X"), inputs.resolve_device(self.device)
            space = Space(self._kernel, vectors, precision_for(len(vectors), self._kernel), device)
            if rounding_error(self.dual_coef_, float(space.diagonal(space.reference).abs().max())) > SCORE_ERROR:
                space = Space(self._kernel, vectors, torch.float64, device)
            kept = _SPACES[self] = self.support_vectors_, key, space
        return kept[2]

    def _scores(self, X: Any) -> Vector:
        import torch

        from torchgd.nn.inputs import as_tensor

        _require_finite(X)
        if not self.dual_coef_.size:
            return np.tile(self.intercept_, (X.shape[0], 1))
        space, coefficients = self._space(), torch.tensor(self.dual_coef_.T)
        chunks = (as_tensor(X[start : start + PREDICTED_ROWS], "X") for start in range(0, X.shape[0], PREDICTED_ROWS))
        scores = torch.cat([space.expand(space.points(chunk), space.reference, coefficients) for chunk in chunks])
        if not scores.isfinite().all():
            raise ValueError("The kernel's values overflow for these rows.")
        return scores.cpu().numpy() + self.intercept_

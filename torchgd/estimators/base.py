"""What all the estimators share: their common parameters, checking input, running a solver, and classes.

Each estimator is a dataclass, so its parameters are its own fields and those of its bases. The repr and equality are
left to scikit-learn.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import cache
from math import inf, isnan
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.class_weight import compute_class_weight

from torchgd import report
from torchgd.estimators import inputs
from torchgd.formulas.kernels import KERNELS
from torchgd.history import CallbackLike, as_callbacks
from torchgd.matrix.arrays import Features, Targets, Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.progress import Linear, Watcher, watch
from torchgd.runtime.devices import choose_device
from torchgd.solvers.solution import Solution

if TYPE_CHECKING:
    import torch

Validation: TypeAlias = tuple[ArrayLike, ArrayLike] | None

_POSITIVE, _NON_NEGATIVE = Interval(Real, 0, None, closed="neither"), Interval(Real, 0, None, closed="left")
_COUNT = Interval(Integral, 1, None, closed="left")
_CONSTRAINTS = {
    "C": [Interval(Real, 0, inf, closed="right")],
    "Cs": [_COUNT, "array-like"],
    "alpha": [_NON_NEGATIVE],
    "alphas": [_COUNT, "array-like"],
    "cache_size": [_POSITIVE],
    "callbacks": [list, tuple],
    "class_weight": [dict, StrOptions({"balanced"}), None],
    "coef0": [Interval(Real, None, None, closed="neither")],
    "cv": ["cv_object"],
    "degree": [Interval(Integral, 0, None, closed="left")],
    "delta": [_POSITIVE, None],
    "fit_intercept": ["boolean"],
    "gamma": [StrOptions({"scale", "auto"}), _NON_NEGATIVE],
    "kernel": [StrOptions(set(KERNELS))],
    "l1_ratio": [Interval(Real, 0, 1, closed="both")],
    "logdir": [str, PathLike, None],
    "max_iter": [_COUNT],
    "outlier_fraction": [Interval(Real, 0, 1, closed="left")],
    "random_state": ["random_state"],
    "scoring": [str, callable, None],
    "tol": [_NON_NEGATIVE],
    "verbose": ["verbose"],
}


def constraints(solvers: Sequence[str] = (), losses: Sequence[str] = ()) -> dict[str, Any]:
    """The values that each parameter may take. Only the solvers besides "auto", and the losses, vary by estimator."""
    return _CONSTRAINTS | {"solver": [StrOptions({"auto", *solvers})], "loss": [StrOptions(set(losses))]}


@dataclass(repr=False, eq=False, kw_only=True)
class Estimator(BaseEstimator):
    """A subclass adds `tol`, whose default depends on the model."""

    max_iter: int = 1000
    random_state: int | np.random.RandomState | None = None
    device: str | torch.device = "cpu"
    verbose: bool = False
    logdir: str | Path | None = None
    callbacks: Sequence[CallbackLike] = ()

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """scikit-learn would read the constructor's signature at every fit, which takes a fifth of a small one."""
        return super()._get_param_names()

    def _validate_params(self) -> None:
        """Only those that are not at their defaults. Checking them all takes another fifth of a small fit."""
        given = {name: getattr(self, name) for name in self._get_param_names()}
        changed = {name: value for name, value in given.items() if value is not getattr(type(self), name, MISSING)}
        validate_parameter_constraints(self._parameter_constraints, changed, caller_name=type(self).__name__)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    @property
    def _tol(self) -> float:
        """What the solver is told, as with the next two. scikit-learn's names translate their own arguments."""
        return self.tol

    @property
    def _max_iter(self) -> int:
        return self.max_iter

    @property
    def _solver_name(self) -> str:
        return self.solver

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")

    def _unfitted_twin(self) -> BaseEstimator:
        """scikit-learn's estimator for the same objective."""
        raise NotImplementedError

    def _begin_fit(self, X: ArrayLike) -> Features:
        """Check the parameters and X. A fit that fails must not leave parts of the last one to be taken for its own."""
        self._validate_params()
        if self.device != "auto":
            choose_device(self.device)
        for name in [name for name in vars(self) if name.endswith("_") and name != "feature_names_in_"]:
            delattr(self, name)
        return inputs.checked_features(self, X, reset=True)

    def _fitted_features(self, X: ArrayLike) -> Features:
        self._require_fitted()
        return inputs.checked_features(self, X, reset=False, training=False)

    def _seed(self) -> int:
        """Without a `random_state` it is 0, so that the same data gives the same model."""
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(1 << 31))
        return int(self.random_state or 0)

    def _checked_validation(self, validation: Validation) -> tuple[Features, Targets] | None:
        if validation is None:
            return None
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise TypeError("validation must be a pair (X, y).")
        X = inputs.checked_features(self, validation[0], reset=False)
        return X, np.array(self._encoded(validation[1], X.shape[0]))

    def _run(
        self,
        solve: Callable[[Watcher], Solution],
        method: str,
        model: Linear | Callable[[], torch.nn.Module],
        rows: MemoryRows,
        validation: Validation,
    ) -> Solution:
        """Run a solver under the callbacks, keep its history and its gap, and warn if it stopped short.

        Args:
            method, model: as for `progress.watch`.

        Returns:
            The solution; if early stopping went back to earlier weights, with those.
        """
        name, callbacks = type(self).__name__, as_callbacks(self.callbacks)
        if self.verbose:
            callbacks.append(report.ProgressBar(name))
        if self.logdir is not None:
            classes = [str(label) for label in self.classes_] if hasattr(self, "classes_") else None
            callbacks.append(report.TensorBoard(self.logdir, f"{name}-{method}", classes=classes))
        held_out = self._checked_validation(validation)
        with watch(method, callbacks, model, (rows.X, rows.y), self._max_iter, validation=held_out) as watcher:
            solution = solve(watcher)
            watcher.finish(solution.converged)

        history = watcher.history
        if restored := watcher.restored():
            gap = max(solution.gap, 1 - solution.bound / (history.loss[(history.best_epoch or 0) - 1] or 1.0))
            solution = replace(solution, weights=restored[0], bias=restored[1], gap=gap)
        self.history_, self.n_iter_, self.duality_gap_ = history, history.epochs, solution.gap
        if history.stop_reason in ("epochs", "rounding"):
            self._warn_short()
        return solution

    def _warn_short(self) -> None:
        where = "short of" if isnan(self.duality_gap_) else f"with a duality gap of {self.duality_gap_:.2g}, above"
        remedy = "max_iter or tol" if self.n_iter_ >= self._max_iter else "the penalty, since progress had stalled"
        message = f"{type(self).__name__} stopped after {self.n_iter_} iterations {where} tol={self._tol}."
        warnings.warn(f"{message} Scale the features, or raise {remedy}.", ConvergenceWarning, stacklevel=2)


@dataclass(repr=False, eq=False, kw_only=True)
class Classifier(ClassifierMixin, Estimator):
    """Has one score for two classes, and otherwise one for each class."""

    class_weight: dict[Any, float] | str | None = None

    _balances_weights = True  # whether "balanced" evens out the classes' sample weights, or their numbers of rows

    @property
    def _outputs(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _encoded(self, y: ArrayLike, rows: int) -> NDArray[np.intp]:
        """Each row's index in `classes_`."""
        return inputs.encode(inputs.checked_labels(self, y, rows), self.classes_)[1]

    def _class_factors(self, totals: NDArray[np.number]) -> Vector:
        """The factor on each class's rows, given their total weights."""
        if self.class_weight == "balanced":
            return totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative, but is {self.class_weight}.")
        return factors

    def _with_class_weights(self, labels: NDArray[np.intp], weights: Vector | None) -> Vector | None:
        if self.class_weight is None:
            return weights
        totals = np.bincount(labels, weights if self._balances_weights else None, len(self.classes_))
        factors = self._class_factors(totals)[labels]
        return factors if weights is None else factors * weights

    def _rows(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        """The rows of a new fit, which sets `classes_`."""
        self.classes_, labels = inputs.encode(inputs.checked_labels(self, y, X.shape[0]))
        weights = self._with_class_weights(labels, inputs.checked_weights(sample_weight, X))
        if (count := np.count_nonzero(np.bincount(labels, weights))) < 2:
            where = "the data" if weights is None else "the rows with a weight above zero"
            raise ValueError(f"A classifier needs at least 2 classes, but there is only {count} class in {where}.")
        return MemoryRows(X, labels, self._outputs, weights)

    def _class_indices(self, X: Features) -> NDArray[np.integer]:
        scores = self._scores(X)
        return scores.argmax(1) if self._outputs > 1 else (scores[:, 0] > 0).view(np.uint8)

    def decision_function(self, X: ArrayLike) -> Vector:
        """The scores: (rows,) for two classes, where a positive one means `classes_[1]`, or (rows, classes)."""
        scores = self._scores(self._fitted_features(X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Each row's class."""
        indices = self._class_indices(self._fitted_features(X))
        return self.classes_[indices]

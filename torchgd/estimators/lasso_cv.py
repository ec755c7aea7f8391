"""scikit-learn's `LassoCV`, `ElasticNetCV` and `lasso_path`, whose alpha weighs the penalty against the *mean* loss."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import column_or_1d

from torchgd.estimators import inputs
from torchgd.estimators.arguments import their_constraints
from torchgd.estimators.base import Validation
from torchgd.estimators.cross_validation import CrossValidated, at_strength, checked_ratios
from torchgd.estimators.folds import SQUARED_ERROR, Folds
from torchgd.estimators.grids import checked_values, entry_penalties, total_weight
from torchgd.estimators.lasso import SparseName
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.paths import cross_validate

_COUNT = Interval(Integral, 1, None, closed="left")
_LEAST_ALPHA = float(np.finfo(float).resolution)  # scikit-learn's, for a target that no feature bears on


@dataclass(repr=False, eq=False, kw_only=True)
class _PathCV(CrossValidated, SparseName):
    eps: float = 1e-3
    alphas: int | ArrayLike | None = 100
    n_alphas: int | str = "deprecated"
    cv: object = None
    precompute: bool | str | ArrayLike = "auto"
    n_jobs: int | None = None

    _parameter_constraints = their_constraints(
        eps=[Interval(Real, 0, None, closed="neither")],
        alphas=[_COUNT, "array-like", StrOptions({"warn"}), None],
        n_alphas=[_COUNT, StrOptions({"deprecated"})],
        l1_ratio=[Interval(Real, 0, 1, closed="both"), "array-like"],
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _rows(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None) -> MemoryRows:
        targets = inputs.checked_targets(self, y, X.shape[0])
        if targets.ndim > 1 and targets.shape[1] > 1:
            raise ValueError(f"y has {targets.shape[1]} targets, and this path takes one. Fit each by itself.")
        return super()._rows(X, column_or_1d(targets, warn=True) if targets.ndim > 1 else targets, sample_weight)

    def _objective_at(self, alpha: float, l1_ratio: float) -> Objective:
        objective = self._objective(alpha)
        return objective._replace(penalty=objective.penalty._replace(l1_ratio=l1_ratio))

    @property
    def _has_own_alphas(self) -> bool:
        return not (self.alphas is None or isinstance(self.alphas, Integral | str))

    def _grids(self, rows: MemoryRows, ratios: Sequence[float]) -> list[Vector]:
        """Falling values of alpha, for each l1_ratio."""
        if self._has_own_alphas:
            return [np.sort(checked_values(np.asarray(self.alphas), "alphas", zero=True))[::-1].copy()] * len(ratios)
        if 0 in ratios:
            raise ValueError("With l1_ratio=0 no alpha leaves every weight at zero, so give the values of alphas.")
        count = next(own for own in (self.n_alphas, self.alphas, 100) if isinstance(own, int | np.integer))
        entry = entry_penalties(self._objective_at(0.0, 1.0), rows).max() / total_weight(rows)
        if entry <= _LEAST_ALPHA:
            return [np.full(int(count), _LEAST_ALPHA)] * len(ratios)
        return [np.geomspace(entry / ratio, self.eps * entry / ratio, int(count)) for ratio in ratios]

    def _choose_and_fit(
        self, rows: MemoryRows, weights: Vector | None, groups: ArrayLike | None, validation: Validation
    ) -> None:
        ratios = checked_ratios(self.l1_ratio, "l1_ratio")
        grids, folds = self._grids(rows, ratios), Folds(self, rows, weights, groups, SQUARED_ERROR)
        results = []
        for ratio, grid in zip(ratios, grids, strict=True):
            first = self._objective_at(0.0, ratio)
            path = [at_strength(first, alpha) for alpha in grid.tolist()]
            results.append(
                cross_validate(path, rows, folds.training, self._settings(), folds.score, thorough=True, per_row=True)
            )
        errors = -np.array([result.scores.T for result in results])
        ratio, best = np.unravel_index(errors.mean(2).argmin(), errors.shape[:2])
        self.mse_path_ = np.squeeze(errors)
        self.alphas_ = grids[0] if len(ratios) == 1 or self._has_own_alphas else np.array(grids)
        self.alpha_ = float(grids[ratio][best])
        if "l1_ratio" in self._get_param_names():
            self.l1_ratio_ = ratios[ratio]
        objective = self._objective_at(self.alpha_ * total_weight(rows), ratios[ratio])
        self._solve(objective, rows, validation, results[ratio].start)


@dataclass(repr=False, eq=False, kw_only=True)
class LassoCV(_PathCV):
    """`Lasso` at the alpha with the least cross-validated squared error.

    Args:
        alphas: the values to try, or a number of them. Those fall evenly on a log scale, from the least that leaves
            every weight at zero to `eps` times that.
        cv: a number of folds, a splitter, or pairs of training and test rows. None is 5.

    Attributes:
        alphas_, alpha_: the values tried, falling, and the one chosen.
        mse_path_: each value's error on each fold, as (values, folds).

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> model = LassoCV().fit(*load_diabetes(return_X_y=True))
        >>> round(model.alpha_, 3), model.mse_path_.shape
        (0.004, (100, 5))
    """

    l1_ratio = 1.0  # no parameter


@dataclass(repr=False, eq=False, kw_only=True)
class ElasticNetCV(_PathCV):
    """`ElasticNet` at the alpha and l1_ratio with the least cross-validated squared error. The rest is as in `LassoCV`.

    Args:
        l1_ratio: one, or a list. `mse_path_` then has a first axis for them, as has `alphas_` unless they were given.

    Attributes:
        l1_ratio_: the one chosen.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> ElasticNetCV(l1_ratio=[0.1, 1.0], alphas=10).fit(*load_diabetes(return_X_y=True)).l1_ratio_
        1.0
    """

    l1_ratio: float | ArrayLike = 0.5


def lasso_path(
    X: ArrayLike,
    y: ArrayLike,
    *,
    eps: float = 1e-3,
    n_alphas: int | str = "deprecated",
    alphas: int | ArrayLike | None = 100,
    precompute: bool | str | ArrayLike = "auto",
    Xy: ArrayLike | None = None,
    copy_X: bool = True,
    coef_init: ArrayLike | None = None,
    verbose: bool = False,
    return_n_iter: bool = False,
    positive: bool = False,
    tol: float = 1e-4,
    max_iter: int = 1000,
    selection: str = "cyclic",
    random_state: int | np.random.RandomState | None = None,
    check_input: bool = True,
) -> tuple[Vector, Vector, Vector] | tuple[Vector, Vector, Vector, list[int]]:
    """The weights of `Lasso` at falling values of alpha. As in scikit-learn there is no bias, so centre X and y first.

    Args:
        alphas, eps: as for `LassoCV`.
        positive: whether no weight may be below zero.
        precompute, Xy, coef_init and the rest: these only choose how scikit-learn gets there, and have no effect.

    Returns:
        The alphas, the weights as (features, alphas), the duality gaps, and if asked for, the numbers of iterations.

    Example:
        >>> alphas, weights, gaps = lasso_path([[-1], [1]], [-1, 1], alphas=[0.25, 1, 0.5])
        >>> alphas.tolist(), weights.round(6).tolist()
        ([1.0, 0.5, 0.25], [[0.0, 0.5, 0.75]])
    """
    from torchgd.solvers.l1.lasso import Lassos, fits_along

    checker = LassoCV(eps=eps, alphas=alphas, n_alphas=n_alphas, positive=positive, tol=tol, max_iter=max_iter)
    checker.fit_intercept = False
    rows = checker._rows(checker._begin_fit(X), y, None)
    (grid,), count = checker._grids(rows, [1.0]), len(rows.y)
    penalty = checker._objective_at(0.0, 1.0).penalty
    (solver,) = Lassos(rows, False, checker._tol, len(grid)).for_fold(None)
    fits, iterations = fits_along(solver, penalty, grid * count, checker._max_iter)
    if short := fits.converged.count(False):
        message = f"lasso_path stopped short of tol={checker._tol} at {short} of its values. Scale the features."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    weights = np.zeros((rows.features, len(grid)))
    weights[fits.used] = fits.weights.T
    return (grid, weights, fits.gaps / count, iterations) if return_n_iter else (grid, weights, fits.gaps / count)

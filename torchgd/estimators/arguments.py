"""What scikit-learn's arguments mean here.

One that changes the model works, or is refused by name. One that only chooses how to get there, such as `dual`,
`n_jobs`, `precompute`, `selection`, `copy_X`, `shrinking` or the name of one of its solvers, has no effect.
"""

import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions

from torchgd.estimators.base import Estimator, constraints
from torchgd.formulas.penalties import Penalty

THEIR_SOLVERS = (
    *("lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"),
    *("cholesky", "lsqr", "sparse_cg", "svd"),
)
UNSET = ("auto", "deprecated")  # the second is scikit-learn's default for an argument that it is giving up

_CONSTRAINTS = {
    "break_ties": ["boolean"],
    "copy_X": ["boolean"],
    "decision_function_shape": [StrOptions({"ovr", "ovo"})],
    "dual": ["boolean", StrOptions({"auto"})],
    "epsilon": [Interval(Real, 1, None, closed="left")],
    "intercept_scaling": [Interval(Real, 0, None, closed="neither")],
    "max_iter": [Interval(Integral, -1, None, closed="left"), None],
    "n_jobs": [Integral, None],
    "positive": ["boolean"],
    "precompute": ["boolean", StrOptions({"auto"}), "array-like"],
    "selection": [StrOptions({"cyclic", "random"})],
    "shrinking": ["boolean"],
    "warm_start": ["boolean"],
}


def their_constraints(solvers: Sequence[str] = (), losses: Sequence[str] = (), **more: list[Any]) -> dict[str, Any]:
    """As `constraints`, with scikit-learn's arguments and solvers."""
    return constraints([*solvers, *THEIR_SOLVERS], losses) | _CONSTRAINTS | more


def own_solver(name: str) -> str:
    return "auto" if name in THEIR_SOLVERS else name


def named_penalty(name: str | None, penalty: Penalty) -> Penalty:
    """The penalty that scikit-learn's argument `penalty` asks for, given the one that C and l1_ratio describe."""
    if name is None:
        return Penalty(0.0)
    if name not in ("l1", "l2"):
        return penalty
    l1_ratio = 1.0 if name == "l1" else 0.0
    if penalty.l1_ratio not in (0, l1_ratio):
        warnings.warn(f"penalty={name!r} overrides l1_ratio={penalty.l1_ratio}. Leave one of them out.", stacklevel=2)
    return penalty._replace(l1_ratio=l1_ratio)


class ScikitLearnName(Estimator):
    """An estimator under the name of one of scikit-learn's, with its arguments, defaults and fitted attributes.

    There, `tol` and `max_iter` are in each solver's own units. So here they can only ask for a better fit.
    """

    _loosest_tol: ClassVar[float]  # the default of the estimator beneath

    @property
    def _tol(self) -> float:
        return min(self.tol, self._loosest_tol)

    @property
    def _max_iter(self) -> int:
        return max(self.max_iter or 0, Estimator.max_iter)

    @property
    def _solver_name(self) -> str:
        return own_solver(super()._solver_name)

    def _unfitted_twin(self) -> BaseEstimator:
        from torchgd.estimators.twins import namesake

        return namesake(self)

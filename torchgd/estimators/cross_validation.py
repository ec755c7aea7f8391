"""The linear estimators with their penalty chosen by cross-validation."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if

from torchgd.estimators import inputs
from torchgd.estimators.arguments import named_penalty
from torchgd.estimators.base import Validation, constraints
from torchgd.estimators.folds import Folds
from torchgd.estimators.grids import checked_values, strengths_for
from torchgd.estimators.least_squares import REGRESSION_LOSSES, RegressorBase
from torchgd.estimators.linear import LinearClassifier, LinearEstimator
from torchgd.estimators.logistic import LogisticBase, logistic_constraints
from torchgd.estimators.scorers import Scoring, scorer_for
from torchgd.estimators.svm import SVM_LOSSES, LinearSVMBase
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Vector
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.linear import SVM_METHODS, settled
from torchgd.solvers.paths import cross_validate

UNDECIDED = "warn"  # scikit-learn's default for an argument whose default it is about to change


def best_of(scores: Vector) -> int:
    """Of equals, the first."""
    if np.isnan(scores).any():
        raise ValueError("A fold's score is NaN. Does every fold hold the rows or classes that the scorer needs?")
    return int(scores.argmax())


def at_strength(objective: Objective, strength: float) -> Objective:
    return objective._replace(penalty=objective.penalty._replace(strength=strength))


def checked_ratios(ratios: ArrayLike, name: str) -> list[float]:
    checked = checked_values(ratios, name, zero=True)
    if checked.max() > 1:
        raise ValueError(f"{name} must hold values from 0 to 1, but is {ratios!r}.")
    return checked.tolist()


@dataclass(repr=False, eq=False, kw_only=True)
class CrossValidated(LinearEstimator):
    """Scores each penalty on the folds, and then fits all the rows with the best."""

    cv: object = 5

    __metadata_request__fit: ClassVar[dict[str, str]] = {"groups": UNUSED}  # they are the splitter's to ask for

    def _choose_and_fit(
        self, rows: MemoryRows, weights: Vector | None, groups: ArrayLike | None, validation: Validation
    ) -> None:
        """`weights` are the user's own, without the classes'."""
        raise NotImplementedError

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        validation: Validation = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the penalty, then fit all the rows. `groups` goes to the splitter."""
        rows = self._rows(self._begin_fit(X), y, sample_weight)
        weights = inputs.checked_weights(sample_weight, rows.X) if is_classifier(self) else rows.weights
        self._choose_and_fit(rows, weights, groups, validation)
        return self

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))


@dataclass(repr=False, eq=False, kw_only=True)
class _Scored(CrossValidated):
    scoring: Scoring | None = None

    @property
    def _scoring(self) -> Scoring | None:
        return None if self.scoring == UNDECIDED else self.scoring

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """By `scoring`; without one, the accuracy or R²."""
        scoring = self._scoring or ("accuracy" if is_classifier(self) else "r2")
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return scorer_for(scoring, getattr(self, "classes_", None))(self, X, inputs.from_torch(y), **options)


@dataclass(repr=False, eq=False)
class _ClassifierCV(_Scored):
    Cs: int | ArrayLike = 10

    refit = True
    partial_fit = available_if(lambda self: False)(LinearClassifier.partial_fit)  # choosing C takes all the rows

    def _kinds(self) -> list[Objective]:
        """An objective for each l1_ratio to try, at any strength."""
        return [self._objective(1.0)]

    def _keep_choice(self, C: float, l1_ratio: float) -> None:
        self.C_ = C

    def _choose_and_fit(
        self, rows: MemoryRows, weights: Vector | None, groups: ArrayLike | None, validation: Validation
    ) -> None:
        kinds, folds = self._kinds(), Folds(self, rows, weights, groups, self._scoring)
        if isinstance(self.Cs, Integral):  # the least L1 needs the widest range
            self.Cs_ = 1 / strengths_for(min(kinds, key=lambda kind: kind.penalty.l1_ratio), rows, int(self.Cs))
        else:
            self.Cs_ = np.unique(checked_values(self.Cs, "Cs"))
        paths = [[at_strength(kind, 1 / C) for C in self.Cs_.tolist()] for kind in kinds]
        options = {"thorough": not self.refit, "keep_bests": not self.refit}
        results = [
            cross_validate(path, rows, folds.training, self._settings(), folds.score, **options) for path in paths
        ]
        scores = np.stack([result.scores for result in results], axis=1)
        gaps = np.stack([result.gaps for result in results], axis=1)
        self.scores_ = scores if len(kinds) > 1 else scores[:, 0]
        self.duality_gaps_ = gaps if len(kinds) > 1 else gaps[:, 0]

        ratios = np.array([kind.penalty.l1_ratio for kind in kinds])
        if self.refit:
            kind, best = divmod(best_of(scores.mean(0).ravel()), len(self.Cs_))
            self._keep_choice(float(self.Cs_[best]), float(ratios[kind]))
            self._solve(paths[kind][best], rows, validation, results[kind].start)
            return
        own_kinds, bests = np.divmod([best_of(own.ravel()) for own in scores], len(self.Cs_))
        self._keep_choice(float(self.Cs_[bests].mean()), float(ratios[own_kinds].mean()))
        found = [results[kind].fold_bests[fold] for fold, kind in enumerate(own_kinds)]
        coefficients, intercepts = (np.mean(parts, axis=0) for parts in zip(*found, strict=True))
        self._set_weights(coefficients, intercepts - intercepts.mean() if len(intercepts) > 1 else intercepts)


@dataclass(repr=False, eq=False)
class LinearSVMClassifierCV(_ClassifierCV, LinearSVMBase):
    """`LinearSVMClassifier` at the C with the best cross-validated score; of equals, the smallest.

    Args:
        Cs: the values to try, or a number of them to spread evenly on a log scale from 1e-4 to 1e4. With
            an L1 penalty they start instead from the largest that leaves every weight at zero.
        cv: a number of stratified folds, a splitter, or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name. None is accuracy, or if a class is rare, average precision for two
            classes and balanced accuracy for more.
        solver: "auto", "dual" or "newton".
        loss and the rest: as for `LinearSVMClassifier`. The callbacks see the last fit, on all the rows.

    Attributes:
        Cs_, C_: the values tried, rising, and the one chosen.
        scores_, duality_gaps_: of each fold at each value, as (folds, values).

    Example:
        >>> from sklearn.datasets import load_wine
        >>> LinearSVMClassifierCV(Cs=[1e-5, 1.0]).fit(*load_wine(return_X_y=True)).C_
        1.0
    """

    _parameter_constraints = constraints(SVM_METHODS, SVM_LOSSES)


@dataclass(repr=False, eq=False)
class LogisticRegressionCV(_ClassifierCV, LogisticBase):
    """`LogisticRegression` at the C with the best cross-validated score; of equals, the smallest.

    Its arguments and attributes are those of `LinearSVMClassifierCV`, and otherwise of `LogisticRegression`.

    Args:
        scoring: None is accuracy, or if a class is rare, the log loss.
        l1_ratios: values to try in place of `l1_ratio`. With several, `scores_` is (folds, l1_ratios, values).
        refit: if False, the weights, `C_` and `l1_ratio_` are the means of each fold's best.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> LogisticRegressionCV(Cs=[1e-5, 1.0], scoring="neg_log_loss").fit(*load_wine(return_X_y=True)).C_
        1.0
    """

    _: KW_ONLY
    l1_ratios: ArrayLike | None = None
    refit: bool = True
    use_legacy_attributes: bool | str = False

    _parameter_constraints = logistic_constraints() | {
        "l1_ratios": ["array-like", StrOptions({UNDECIDED}), None],
        "refit": ["boolean"],
        "use_legacy_attributes": ["boolean", StrOptions({UNDECIDED})],
    }

    def _kinds(self) -> list[Objective]:
        if self.use_legacy_attributes not in (False, UNDECIDED):
            raise ValueError("use_legacy_attributes=True is not supported: C_ is a number, and scores_ an array.")
        if self.penalty is None:
            raise ValueError("penalty=None leaves nothing to choose. Use LogisticRegression.")
        objective = self._objective(1.0)
        ratios = [objective.penalty.l1_ratio]
        if not (self.l1_ratios is None or isinstance(self.l1_ratios, str)):
            ratios = checked_ratios(self.l1_ratios, "l1_ratios")
        penalties = [named_penalty(self.penalty, objective.penalty._replace(l1_ratio=ratio)) for ratio in ratios]
        self.l1_ratios_ = np.array([penalty.l1_ratio for penalty in penalties])
        return [objective._replace(penalty=penalty) for penalty in penalties]

    def _keep_choice(self, C: float, l1_ratio: float) -> None:
        self.C_ = C
        self.l1_ratio_ = l1_ratio

    def _fitted_penalty(self) -> Penalty:
        penalty = super()._fitted_penalty()
        return penalty._replace(l1_ratio=getattr(self, "l1_ratio_", penalty.l1_ratio))


@dataclass(repr=False, eq=False)
class LinearRegressorCV(_Scored, RegressorBase):
    """`LinearRegressor` at the alpha with the best cross-validated score; of equals, the largest.

    Args:
        alphas: the values to try, or a number of them to spread evenly on a log scale. That is from 1e4 to 1e-4, or
            with an L1 penalty, from the least alpha that gives no weights to a thousandth of it. They reach
            lower where that would still hold back the weight of a column of the median size.
        cv: a number of folds, a splitter, or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name; None is R², or if a fold has one row, minus the squared error.
        l1_ratio and the rest: as for `LinearRegressor`. The callbacks see the last fit, on all the rows.

    Attributes:
        alphas_, alpha_: the values tried, falling, and the one chosen.
        scores_, duality_gaps_: of each fold at each value, as (folds, values).

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> LinearRegressorCV(alphas=[0.01, 100]).fit(*load_diabetes(return_X_y=True)).alpha_
        0.01
    """

    alphas: int | ArrayLike = 10

    _parameter_constraints = constraints(losses=REGRESSION_LOSSES)

    def _choose_and_fit(
        self, rows: MemoryRows, weights: Vector | None, groups: ArrayLike | None, validation: Validation
    ) -> None:
        folds = Folds(self, rows, weights, groups, self._scoring)
        kind, _ = settled(self._objective(0.0), rows, self._settings())  # one δ serves all the folds
        if isinstance(self.alphas, Integral):
            self.alphas_ = strengths_for(kind, rows, int(self.alphas))
        else:
            self.alphas_ = np.unique(checked_values(self.alphas, "alphas"))[::-1]
        path = [at_strength(kind, alpha) for alpha in self.alphas_.tolist()]
        self.scores_, self.duality_gaps_, start, _ = cross_validate(
            path, rows, folds.training, self._settings(), folds.score
        )
        self.alpha_ = float(self.alphas_[best_of(self.scores_.mean(0))])
        self._solve(self._objective(self.alpha_), rows, validation, start)

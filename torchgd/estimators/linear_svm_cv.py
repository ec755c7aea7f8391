"""The linear support vector machine, with C chosen by cross-validation."""

from collections.abc import Sequence
from copy import copy
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if

from torchgd.estimators import inputs
from torchgd.estimators.linear_svm import METHODS, LinearSVMBase
from torchgd.matrix.design import Design
from torchgd.solvers.iterating import weights_of
from torchgd.solvers.svm.linear import LinearSolver
from torchgd.solvers.svm.path import cross_validate


class LinearSVMClassifierCV(LinearSVMBase):
    """`LinearSVMClassifier` at the C with the best cross-validated score; of equals, the smallest.

    Args:
        Cs: the values to try, or a number of them to spread evenly on a log scale from 1e-4 to 1e4.
        cv: a number of stratified folds, a splitter, or pairs of training and test rows.
        scoring: a scikit-learn scorer or its name; None is accuracy.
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

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearSVMBase._parameter_constraints,
        "Cs": [Interval(Integral, 1, None, closed="left"), "array-like"],
        "cv": ["cv_object"],
        "scoring": [str, callable, None],
        "solver": [StrOptions(set(METHODS))],
    }
    partial_fit = available_if(lambda self: False)(LinearSVMBase.partial_fit)  # choosing C takes all the rows

    def __init__(
        self,
        Cs: Any = 10,
        *,
        cv: Any = 5,
        scoring: Any = None,
        loss: str = "squared_hinge",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-2,
        max_iter: int = 1000,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

    @property
    def _C(self) -> float:
        return self.C_

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None, groups: Any = None
    ) -> Self:
        """Choose C, then fit all the rows. `groups` goes to the splitter."""
        X = self._begin_fit(X)
        labels, weights = self._labels(X, y, sample_weight)
        self.Cs_ = (
            np.logspace(-4, 4, self.Cs) if isinstance(self.Cs, Integral) else np.unique(np.asarray(self.Cs, float))
        )
        if not (len(self.Cs_) and self.Cs_[0] > 0 and np.isfinite(self.Cs_).all()):
            raise ValueError(f"Cs must hold finite values above zero, but is {self.Cs}.")
        own = inputs.checked_weights(sample_weight, X)
        splits = list(check_cv(self.cv, labels, classifier=True).split(X, labels, groups))
        # A fold with nothing to score says nothing about C.
        splits = [(train, test) for train, test in splits if own is None or own[test].any()]
        if not splits:
            raise ValueError("cv gave no fold with test rows of a weight above zero.")
        fold_weights: list[Any] = []
        for train, _ in splits:
            kept: Any = np.bincount(np.arange(len(labels))[train], minlength=len(labels)) * (
                1.0 if own is None else own
            )
            fold_weights.append(inputs.with_class_weights(self.class_weight, self.classes_, labels, kept))
            if np.count_nonzero(np.bincount(labels, fold_weights[-1])) < 2:
                raise ValueError("A fold has only 1 class to train on: the others have too few rows to cross-validate.")
        design = Design(X, self.fit_intercept)

        def score(fold: int, solvers: Sequence[LinearSolver]) -> float:
            test = splits[fold][1]
            options = {} if own is None else {"sample_weight": own[test]}
            if self.scoring is None:
                scores = np.array([solver.state.best_scores[test] for solver in solvers])
                right = (scores[0] > 0 if len(scores) == 1 else scores.argmax(0)) == labels[test]
                return float(np.average(right, weights=options.get("sample_weight")))
            model = copy(self)
            model.__dict__.pop("feature_names_in_", None)
            model._set_weights(*weights_of(solvers, design))
            return float(get_scorer(self.scoring)(model, X[test], self.classes_[labels[test]], **options))

        signs = [inputs.signs_of(labels, output, self._outputs) for output in range(self._outputs)]
        settings = self.Cs_, self._goal(1.0), self.solver, self._seed()
        self.scores_, self.duality_gaps_ = cross_validate(design, signs, fold_weights, *settings, score)
        if np.isnan(self.scores_).any():
            raise ValueError("A fold's score is NaN. Does every fold hold the classes that the scorer needs?")
        self.C_ = float(self.Cs_[self.scores_.mean(0).argmax()])
        self._solve(X, design, labels, np.ones(len(labels)) if weights is None else weights, validation)
        return self

"""The linear support vector machine."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils._param_validation import StrOptions

from torchgd.estimators import svm
from torchgd.estimators.inputs import signs_of
from torchgd.estimators.linear import LinearClassifier
from torchgd.formulas.losses import HINGE, SQUARED_HINGE, Loss
from torchgd.matrix.compiled import Vector
from torchgd.matrix.design import Design
from torchgd.matrix.scores import linear_scores
from torchgd.solvers import gradient
from torchgd.solvers.iterating import Watcher, run_solvers, weights_of
from torchgd.solvers.svm.linear import LinearSolver, prefers_newton
from torchgd.solvers.svm.margins import Goal, gap_of
from torchgd.solvers.svm.path import total_gap

METHODS = ("auto", "dual", "newton")


class CollapsedWeightsWarning(UserWarning):
    """A class's best weights are zero, so that the model can never tell it from the rest."""


class LinearSVMBase(LinearClassifier, svm.SupportVectorClassifier):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearClassifier._parameter_constraints,
        "loss": [StrOptions({"hinge", "squared_hinge"})],
    }
    loss: str

    @property
    def _C(self) -> float:
        raise NotImplementedError

    @property
    def margin_width_(self) -> Vector:
        """2/‖w‖ for each output."""
        with np.errstate(divide="ignore"):
            return 2 / np.linalg.norm(self.coef_, axis=1)

    def _objective(self) -> tuple[Loss, float]:
        return HINGE if self.loss == "hinge" else SQUARED_HINGE, 1 / self._C

    def _goal(self, C: float) -> Goal:
        return Goal(float(C), self.loss == "squared_hinge", self.tol, self.max_iter)

    def _run(
        self, design: Design, labels: Any, weights: Vector, goal: Goal, watcher: Watcher | None
    ) -> list[LinearSolver]:
        method, outputs, seed = self.solver if self.solver in METHODS else "auto", self._outputs, self._seed()

        def make(output: int) -> LinearSolver:
            return LinearSolver(design, signs_of(labels, output, outputs), weights, method, seed, outputs).aim(goal)

        return run_solvers(make, outputs, design, watcher)

    def _solve(self, X: Any, design: Design, labels: NDArray[np.intp], weights: Vector, validation: Any) -> None:
        goal, outputs = self._goal(self._C), self._outputs
        descends = self.solver in gradient.METHODS
        with self._progress(self._method_name(design, goal, weights), X, labels, outputs, validation) as progress:
            if descends:
                # Gradient descent proves nothing of itself: the dual gives the bound that it is measured against.
                solvers = self._run(design, labels, weights, replace(goal, tol=goal.tol / 4, max_iter=1000), None)
                bound, values = sum(solver.numbers["dual"] for solver in solvers), progress.history.loss
                found = self._descend(
                    X, labels, weights, outputs, progress, lambda: gap_of(values[-1], bound) <= goal.tol, goal.C
                )
            else:
                solvers = self._run(design, labels, weights, goal, progress)
                found = weights_of(solvers, design)
        self._finish(found, progress, len(labels), weights)
        self._set_support([solver.support() for solver in solvers], labels)
        if descends or progress.history.best_epoch:
            primal = progress.history.loss[(progress.history.best_epoch or 0) - 1]
            self._set_gap(gap_of(primal, sum(solver.numbers["dual"] for solver in solvers)))
        else:
            self._set_gap(total_gap(solvers))
        if self.loss == "hinge" and self.fit_intercept:
            self._warn_of_collapse(solvers, np.bincount(labels, weights, len(self.classes_)), goal)

    def _method_name(self, design: Design, goal: Goal, weights: Vector) -> str:
        """The method that the fit starts with."""
        if self.solver != "auto":
            return self.solver
        return "newton" if prefers_newton(design, goal, weights) else "dual"

    def _warn_of_collapse(self, solvers: Sequence[LinearSolver], totals: NDArray[Any], goal: Goal) -> None:
        constant = 2 * goal.C * np.minimum(totals, totals.sum() - totals)  # the objective at w = 0 with the best b
        names = [
            name
            for name, solver, value in zip(
                self.classes_[-len(solvers) :].tolist(), solvers, constant[-len(solvers) :], strict=True
            )
            if 0 < value * (1 - 1e-7) <= solver.numbers["primal"] and solver.gap <= max(goal.tol, 1e-12)
        ]
        if names:
            message = (
                f"The weights of class {', '.join(map(repr, names))} collapsed: under the hinge loss, none that were "
                "found do better than zero. Use loss='squared_hinge' or class_weight='balanced', or a kernel."
            )
            warnings.warn(message, CollapsedWeightsWarning, stacklevel=2)


class LinearSVMClassifier(LinearSVMBase):
    """A linear support vector machine, in place of LinearSVC and SGDClassifier.

    minimise ½‖w‖² + C Σ loss(w·x + b, y), for each class against the rest

    Args:
        C: how much the loss counts; `math.inf` asks for a hard margin.
        loss: "squared_hinge" or "hinge".
        class_weight: "balanced", or a dict of factors on the rows of each class.
        solver: "auto", "dual", "newton", "sgd", "sgdm" or "adagrad".
        tol: the relative duality gap to reach. A small problem is solved exactly anyway.
        outlier_fraction: the most rows that may be dropped for lying on the wrong side.
        device: for the gradient solvers.
        verbose, logdir, callbacks: a progress bar, a folder for TensorBoard, and `torchgd.Callback` objects.

    Example:
        >>> model = LinearSVMClassifier(loss="hinge").fit([[100], [101], [103], [104]], [0, 0, 1, 1])
        >>> model.coef_.round(6), model.intercept_.round(6), model.support_
        (array([[1.]]), array([-102.]), array([1, 2]))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LinearSVMBase._parameter_constraints,
        **svm.CONSTRAINTS,
        "solver": [StrOptions({*METHODS, *gradient.METHODS})],
    }

    def __init__(
        self,
        C: float = 1.0,
        *,
        loss: str = "squared_hinge",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-2,
        max_iter: int = 1000,
        outlier_fraction: float = 0.0,
        random_state: Any = None,
        device: Any = "cpu",
        verbose: bool = False,
        logdir: str | Path | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self._keep(locals())

    @property
    def _C(self) -> float:
        return self.C

    def _new_descent(self, features: int, outputs: int) -> gradient.GradientDescent:
        if inf == self.C:
            raise ValueError(
                "A gradient solver, and so partial_fit, needs a finite C. A hard margin takes solver='auto'."
            )
        return super()._new_descent(features, outputs)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit labels y of any type. `validation` is scored into `history_`."""
        X = self._begin_fit(X)
        labels, weights = self._labels(X, y, sample_weight)
        design = Design(X, self.fit_intercept)

        def scores(goal: Goal, weights: Vector) -> Vector:
            return linear_scores(X, *weights_of(self._run(design, labels, weights, goal, None), design)).T

        weights = np.ones(len(labels)) if weights is None else weights
        weights = self._without_outliers(self._goal(self.C), labels, weights, design.spread.sum, scores)
        self._solve(X, design, labels, weights, validation)
        return self

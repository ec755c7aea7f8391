"""Fit a kernel SVM: one two-class machine for each pair of classes, all solved in step.

This is the decomposition method of Joachims's SVMlight (1999). In each *round*, every unfinished pair solves its dual
over a working set of rows. The other rows' residuals are then updated for all pairs together, so that one kernel
value serves every pair that needs it. Rows far outside all their margins are set aside ("shrinking"). An *iteration* is
some rounds, after which those rows are brought back, and the duality gap is exact.

`dual` holds the variables and measures the gap. `working_set` takes a round, with `smo` or `interior_point` for each
subproblem. `small_classes` solves the pairs of few rows beforehand.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np

from torchgd.formulas.kernels import Kernel
from torchgd.formulas.objective import EXACT
from torchgd.matrix.arrays import Indices, Vector, Weights
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.matrix.rows import MemoryRows
from torchgd.progress import Watcher
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.kernel_svm.dual import Assessment, Dual, Mask
from torchgd.solvers.kernel_svm.small_classes import solve_small_pairs
from torchgd.solvers.kernel_svm.working_set import PRECISION, WorkingSets
from torchgd.solvers.solution import Solution
from torchgd.solvers.svm.margins import LEAST_GAIN, gap_of, require_separable

EXACT_ROWS = 200  # up to here, the exact optimum takes a millisecond longer
ROUNDS = 32  # the most in one iteration, so that `max_iter` and the watcher can end a fit that creeps
PATIENCE = 4  # iterations in which the gap must shrink, or the dual grow, by a tenth of the gap
# A row is set aside if it is further from its margins than this share of the largest violation. Measured: with none,
# rows that were set aside come back, and a9a takes three times as long.
CLEARANCE = 0.25
WORTH_SHRINKING = 0.25  # the share of the rows that must be that far. Measured: shrinking for fewer costs up to a fifth


class Goal(NamedTuple):
    """Minimise ½‖w‖² + C Σ hinge until the relative duality gap is at most `tol`, within `max_iter` iterations."""

    C: float
    tol: float
    max_iter: int


class _Objectives(NamedTuple):
    """Summed over the pairs. The optimum lies between the two."""

    primal: float
    dual: float

    @property
    def gap(self) -> float:
        return gap_of(self.primal, self.dual)


class KernelSolver:
    """The state of one fit.

    Args:
        rows: their weights are factors on C. Every class from 0 up must have a row.
        cache_bytes: the most memory for kernel values.
        device: computes the kernel's values.
    """

    _now: Assessment  # of the present coefficients

    def __init__(
        self, rows: MemoryRows, kernel: Kernel, goal: Goal, cache_bytes: float, seed: int, device: str
    ) -> None:
        if inf == goal.C and not kernel.is_positive:
            raise ValueError("A hard margin (C=inf) needs a positive definite kernel, and this is not. Use a finite C.")
        self.device = device
        self._X = rows.X
        self._kernel = kernel
        self._goal = goal
        self._cache_bytes = cache_bytes
        self._seed = seed
        weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        self._dual = Dual(rows.y, weights, goal.C)
        is_small = len(self._dual.rows) <= EXACT_ROWS
        self._target = min(goal.tol, EXACT) if is_small else goal.tol
        self._set_precision(precise=is_small)  # the others change to float64 if they must

    def _set_precision(self, precise: bool) -> None:
        self._space = KernelSpace(self._kernel, self._X, precise, self.device)
        if not self._space.diagonal.max() < np.finfo(float).max ** 0.5:
            raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
        self._working_sets = WorkingSets(self._space, len(self._dual.pairs), self._cache_bytes, self._seed)

    def _needs_float64(self) -> bool:
        """Whether float32's rounding of the scores could be more than a small part of the gap that is claimed."""
        if self._space.dtype == np.float64:
            return False
        dual = self._dual
        # An error in a support vector's score costs C times as much. Under a huge C, scaling the model up costs less.
        support_weight = np.count_nonzero(dual.beta, axis=0) @ dual.weights
        cost_per_error = min(dual.C * support_weight, 10 * self._now.alpha_sum.sum())
        objective_error = self._space.rounding_error(dual.beta) * cost_per_error
        return objective_error > PRECISION * self._goal.tol * self._now.dual.sum()

    def _score_error(self) -> float:
        """The error in a score that even float64 leaves. It is large if the kernel's values dwarf their differences."""
        return self._space.rounding_error(self._dual.beta) if self._space.dtype == np.float64 else 0.0

    def _least_violation(self) -> float:
        """A smaller one may be no more than the scores' rounding."""
        return 4 * self._score_error()

    def _unfinished(self) -> Indices:
        """The pairs that are short of the target, and that rounding does not keep from getting closer.

        Where classes overlap, the loss of rows that no model gets right makes up most of the objective, and a small
        relative gap says little. But ½‖w − w*‖² is at most the gap, so that is measured against ½‖w‖² instead, down to
        a hundredth of the objective.
        """
        now = self._now
        allowed = self._target * np.maximum(np.abs(now.squared_norm) / 2, LEAST_GAIN * now.dual)
        is_short = now.primal - now.dual > allowed
        return np.flatnonzero(is_short & (now.violation > self._least_violation()))

    def _take_round(self, unfinished: Indices) -> bool:
        """Returns whether the iteration should end here."""
        precisions = np.maximum(PRECISION * np.minimum(self._target, self._now.violation), self._least_violation())
        took_all_rows = self._working_sets.improve(self._dual, self._now, unfinished, precisions)
        self._now = self._dual.assess()
        return took_all_rows or self._needs_float64()

    def _rows_that_matter(self) -> Mask:
        """The support vectors, and the rows near a margin."""
        clearance = self._dual.pairs.by_row(CLEARANCE * self._now.violation + PRECISION)
        return ((self._dual.beta != 0) | (self._now.row_violations >= -clearance)).any(0)

    def _switch_to(self, dual: Dual) -> None:
        self._dual = dual
        self._now = dual.assess()

    def _iterate(self) -> None:
        """Take rounds, and whenever many rows do not matter, go on without them."""
        larger_duals = []
        for _ in range(ROUNDS):
            unfinished = self._unfinished()
            if not len(unfinished):
                break
            kept = self._rows_that_matter()
            if kept.mean() < 1 - WORTH_SHRINKING:
                larger_duals.append(self._dual)
                self._switch_to(self._dual.shrunk(kept))
            if self._take_round(unfinished):
                break
        for larger in reversed(larger_duals):
            larger.unshrink(self._space, self._dual)
            self._switch_to(larger)
        if self._needs_float64():
            self._change_to_float64()

    def _change_to_float64(self) -> None:
        """The residuals hold float32's errors, so they are computed afresh from β."""
        self._set_precision(precise=True)
        dual = self._dual
        dual.residuals[:] = dual.signs
        dual.update_residuals(self._space, dual.beta, np.ones(len(dual.rows), bool))
        self._now = dual.assess()

    def _objectives(self) -> _Objectives:
        """Moved apart by what rounding may hide."""
        error = self._score_error() * self._now.alpha_sum.sum()
        return _Objectives(float(self._now.primal.sum() + error), float(self._now.dual.sum() - error))

    def _model(self) -> Weights:
        """β as (slots, the rows of X), and each pair's bias."""
        dual = self._dual
        factor = self._now.factor
        beta = np.zeros((len(dual.beta), self._X.shape[0]))
        beta[:, dual.rows] = dual.beta * dual.pairs.by_row(factor)
        return beta, self._now.bias * factor

    def margins(self) -> Vector:
        """Each row's lowest margin yz in any of its pairs; 0 for a row without weight."""
        dual = self._dual
        shortfalls = dual.signs * (dual.residuals - dual.pairs.by_row(self._now.bias))  # 1 − yz
        margins = np.zeros(self._X.shape[0])
        margins[dual.rows] = 1 - shortfalls.max(0)
        return margins

    def _has_stalled(self, history: list[_Objectives]) -> bool:
        """Under a large C the gap stays near 1 for long, and only the dual shows the progress."""
        latest = history[-1]
        patience = PATIENCE if latest.gap > self._goal.tol else 1
        if len(history) <= patience:
            return False
        earlier = history[-1 - patience]
        gap_is_stuck = latest.gap >= 0.9 * earlier.gap
        dual_is_stuck = latest.dual - earlier.dual <= 0.1 * latest.gap * abs(earlier.dual)
        return gap_is_stuck and dual_is_stuck

    def _require_separable(self, exhausted: bool) -> None:
        """Under a hard margin, 2‖w‖/Σα bounds the distance between the convex hulls of a pair's classes."""
        now = self._now
        unseparated = np.isinf(now.primal)
        if inf == self._goal.C and unseparated.any():
            squared_radius = self._space.diagonal.max() or 1  # of the rows in the kernel's space, as the unit
            norms = np.sqrt(np.abs(now.squared_norm[unseparated]) / squared_radius)
            distances = 2 * norms / now.alpha_sum[unseparated]
            require_separable(distances.min(), exhausted)

    @one_blas_thread()
    def run(self, watcher: Watcher) -> Solution:
        """Iterate until every pair is finished, progress stalls, `max_iter` is reached or the watcher says stop.

        Where the problem is not convex, the gap is NaN. The same sum then shows only that no single α can improve it.
        """
        solve_small_pairs(self._dual, self._space, self._cache_bytes, PRECISION * max(self._target, EXACT))
        self._now = self._dual.assess()
        history = []
        while True:
            self._iterate()
            history.append(self._objectives())
            is_last = len(history) == self._goal.max_iter or self._has_stalled(history) or not len(self._unfinished())
            self._require_separable(exhausted=is_last)
            if watcher.record([history[-1].primal], self._model) or is_last:
                break
        gap = history[-1].gap
        converged = gap <= max(self._goal.tol, 10 * EXACT)
        primals = [objectives.primal for objectives in history]
        return Solution(*self._model(), gap if self._kernel.is_positive else nan, converged, "dual", primals)

"""Fit a kernel SVM: one two-class machine for each pair of classes, all solved in step.

This is the decomposition method of Joachims's SVMlight (1999). In each *round*, every unfinished pair solves its dual
over a working set of rows. The other rows' residuals are then updated for all pairs together, so that one kernel
value serves every pair that needs it. Rows far outside all their margins are set aside ("shrinking"). An *iteration* is
some rounds, after which those rows catch up, and the duality gap is exact.

`dual` holds the variables and measures the gap. `working_set` takes a round, with `smo` or `interior_point` for each
subproblem. `small_classes` gives pairs of few rows a head start.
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
ROUNDS = 32  # the most in one iteration
STUCK = 1e-5  # a round that closes less than this share of the gap ends its iteration
PATIENCE = 4  # iterations in which the gap must shrink, or the dual grow, by a tenth of the gap
CLEARANCE = 0.25  # a row is set aside if it is further from its margins than this share of the largest violation
WORTH_SHRINKING = 0.25  # the share of the rows that must be that far


class Goal(NamedTuple):
    """Minimise ½‖w‖² + C Σ hinge until the relative duality gap is at most `tol`, within `max_iter` iterations."""

    C: float
    tol: float
    max_iter: int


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
        self._X, self._kernel, self._goal, self.device = rows.X, kernel, goal, device
        self._cache_bytes, self._seed = cache_bytes, seed
        self._dual = Dual(rows.y, np.ones(len(rows.y)) if rows.weights is None else rows.weights, goal.C)
        self._target = min(goal.tol, EXACT) if len(self._dual.rows) <= EXACT_ROWS else goal.tol
        self._set_precision(precise=self._target < 1e-3)

    def _set_precision(self, precise: bool) -> None:
        self._space = KernelSpace(self._kernel, self._X, precise, self.device)
        if not self._space.diagonal.max() < np.finfo(float).max ** 0.5:
            raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
        self._working_sets = WorkingSets(self._space, len(self._dual.pairs), self._cache_bytes, self._seed)

    def _needs_float64(self) -> bool:
        """Whether float32's rounding of the scores could be more than a small part of the gap that is claimed."""
        if self._space.dtype == np.float64:
            return False
        dual, now = self._dual, self._now
        # An error in a support vector's score costs C times as much. Under a huge C, scaling the model up costs less.
        at_stake = min(dual.C * ((dual.beta != 0).sum(0) @ dual.weights), 10 * now.total.sum())
        return self._space.rounding_error(dual.beta) * at_stake > PRECISION * self._goal.tol * now.dual.sum()

    def _rounding(self) -> float:
        """The error in a score that even float64 leaves. It is large if the kernel's values dwarf their differences."""
        return self._space.rounding_error(self._dual.beta) if self._space.dtype == np.float64 else 0.0

    def _unfinished(self) -> Indices:
        """The pairs that are short of the target, and that rounding does not keep from getting closer.

        Where classes overlap, the loss of rows that no model gets right makes up most of the objective, and a small
        relative gap says little. But ½‖w − w*‖² is at most the gap, so that is measured against ½‖w‖² instead, down to
        a hundredth of the objective.
        """
        now = self._now
        allowed = self._target * np.maximum(np.abs(now.norm) / 2, LEAST_GAIN * now.dual)
        return np.flatnonzero((now.primal - now.dual > allowed) & (now.violation > 4 * self._rounding()))

    def _take_round(self, unfinished: Indices) -> bool:
        """Returns whether the iteration should end here."""
        before = self._now
        precisions = np.maximum(PRECISION * np.minimum(self._target, before.violation), 4 * self._rounding())
        gain, took_all_rows = self._working_sets.improve(self._dual, before, unfinished, precisions)
        self._now = self._dual.assess()
        is_stuck = gain <= STUCK * gap_of(before.primal.sum(), before.dual.sum()) * before.dual.sum()
        return took_all_rows or is_stuck or self._needs_float64()

    def _rows_that_matter(self) -> Mask:
        """The support vectors, and the rows near a margin."""
        clearance = self._dual.pairs.by_row(CLEARANCE * self._now.violation + PRECISION)
        return ((self._dual.beta != 0) | (self._now.urgency >= -clearance)).any(0)

    def _go_on_with(self, dual: Dual) -> None:
        self._dual, self._now = dual, dual.assess()

    def _iterate(self) -> None:
        """Take rounds, and whenever many rows do not matter, go on without them."""
        set_aside = []
        for _ in range(ROUNDS):
            if not len(unfinished := self._unfinished()):
                break
            if (kept := self._rows_that_matter()).mean() < 1 - WORTH_SHRINKING:
                set_aside.append(self._dual)
                self._go_on_with(self._dual.shrunk(kept))
            if self._take_round(unfinished):
                break
        for larger in reversed(set_aside):
            larger.catch_up(self._space, self._dual)
            self._go_on_with(larger)
        if self._needs_float64():
            self._set_precision(precise=True)
            dual = self._dual
            dual.residuals[:] = dual.signs
            dual.subtract_scores(self._space, dual.beta, np.ones(len(dual.rows), bool))
            self._go_on_with(dual)

    def _bounds(self) -> tuple[float, float]:
        """The objective and the dual's value, each summed over the pairs and moved apart by what rounding may hide."""
        doubt = self._rounding() * self._now.total.sum()
        return float(self._now.primal.sum() + doubt), float(self._now.dual.sum() - doubt)

    def _model(self) -> Weights:
        """β as (slots, the rows of X), and each pair's bias."""
        dual, now = self._dual, self._now
        beta = np.zeros((len(dual.beta), self._X.shape[0]))
        beta[:, dual.rows] = dual.beta * dual.pairs.by_row(now.factor)
        return beta, now.bias * now.factor

    def margins(self) -> Vector:
        """Each row's lowest margin yz in any of its pairs; 0 for a row without weight."""
        dual, margins = self._dual, np.zeros(self._X.shape[0])
        margins[dual.rows] = 1 - (dual.signs * (dual.residuals - dual.pairs.by_row(self._now.bias))).max(0)
        return margins

    def _has_stalled(self, history: list[tuple[float, float]]) -> bool:
        """Under a large C the gap stays near 1 for long, and only the dual shows the progress."""
        gap = gap_of(*history[-1])
        back = PATIENCE if gap > self._goal.tol else 1
        if len(history) <= back:
            return False
        earlier = history[-1 - back]
        return gap >= 0.9 * gap_of(*earlier) and history[-1][1] - earlier[1] <= 0.1 * gap * abs(earlier[1])

    def _require_separable(self, exhausted: bool) -> None:
        """Under a hard margin, 2‖w‖/Σα bounds the distance between the convex hulls of a pair's classes."""
        now = self._now
        if inf == self._goal.C and (tangled := np.isinf(now.primal)).any():
            distances = 2 * np.sqrt(np.abs(now.norm[tangled]) / (self._space.diagonal.max() or 1)) / now.total[tangled]
            require_separable(distances.min(), exhausted)

    @one_blas_thread()
    def run(self, watcher: Watcher) -> Solution:
        """Iterate until every pair is finished, progress stalls, `max_iter` is reached or the watcher says stop.

        Where the problem is not convex, the gap is NaN. The same sum then shows only that no single α wants to move.
        """
        solve_small_pairs(self._dual, self._space, self._cache_bytes, PRECISION * max(self._target, EXACT))
        self._go_on_with(self._dual)
        history = []
        while True:
            self._iterate()
            history.append(self._bounds())
            ends = len(history) == self._goal.max_iter or self._has_stalled(history) or not len(self._unfinished())
            self._require_separable(exhausted=ends)
            if watcher.record([history[-1][0]], self._model) or ends:
                break
        gap, objectives = gap_of(*history[-1]), [primal for primal, _ in history]
        converged = gap <= max(self._goal.tol, 10 * EXACT)
        return Solution(*self._model(), gap if self._kernel.is_positive else nan, converged, "dual", objectives)

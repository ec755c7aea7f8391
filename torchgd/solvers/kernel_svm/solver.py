"""Fit a kernel SVM: one two-class machine for each pair of classes, all solved in step.

This is the decomposition method of Joachims's SVMlight (1999). In each *round*, every unfinished pair solves its dual
over a working set of rows. The other rows' residuals are then updated for all pairs together, so that one kernel
value serves every pair that needs it. Rows far from all their margins are set aside ("shrinking"). An *iteration* is
some rounds, after which those rows catch up, and the duality gap is exact.

`dual` holds the variables and measures the gap. `working_set` takes a round, with `smo` or `interior_point` for each
subproblem. `small_classes` gives pairs of few rows a head start.
"""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchgd.formulas.kernels import Kernel
from torchgd.matrix.arrays import Features, Indices, Vector, Weights
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.parallel import one_blas_thread
from torchgd.progress import Watcher
from torchgd.solvers.kernel_svm.dual import Assessment, Dual, Mask
from torchgd.solvers.kernel_svm.small_classes import solve_small_pairs
from torchgd.solvers.kernel_svm.working_set import PRECISION, WorkingSets
from torchgd.solvers.solution import EXACT
from torchgd.solvers.svm.margins import Goal, gap_of

if TYPE_CHECKING:
    import torch

EXACT_ROWS = 200  # up to here, the exact optimum takes a millisecond longer
ROUNDS = 32  # the most in one iteration
STUCK = 1e-5  # a round that closes less than this share of the gap ends its iteration
PATIENCE = 4  # iterations in which the gap must shrink, or the dual grow, by a tenth of the gap
CLEARANCE = 0.25  # a row is set aside if it is further from its margins than this share of the largest violation
WORTH_SHRINKING = 0.25  # the share of the rows that must be that far


class Settings(NamedTuple):
    kernel: Kernel
    cache_bytes: float
    seed: int
    device: torch.device | None  # computes the kernel's values; None is NumPy


class KernelSolver:
    """The state of one fit.

    Args:
        labels: each row's class. Every class from 0 up must have a row.
        weights: a factor on each row's C.
    """

    _now: Assessment

    def __init__(self, X: Features, labels: Indices, weights: Vector, goal: Goal, settings: Settings) -> None:
        if inf == goal.C and not settings.kernel.is_positive:
            raise ValueError("A hard margin (C=inf) needs a positive definite kernel, and this is not. Use a finite C.")
        self._X, self._goal, self._settings = X, goal, settings
        used = weights > 0
        for label in np.flatnonzero(np.bincount(labels, weights) == 0):
            used[np.argmax(labels == label)] = True  # a class without weight keeps one row, whose α stays at 0
        rows = np.flatnonzero(used)[np.argsort(labels[used], kind="stable")]
        self._dual, self._rounds_left = Dual(rows, labels[rows], weights[rows], goal.C), 0
        self._target = goal.target(cheap=len(rows) <= EXACT_ROWS)
        self._set_precision(precise=self._target < 1e-3)

    def _set_precision(self, precise: bool) -> None:
        kernel, cache_bytes, seed, device = self._settings
        self._space = KernelSpace(kernel, self._X, precise, device)
        if not self._space.diagonal.max() < np.finfo(float).max ** 0.5:
            raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
        self._working_sets = WorkingSets(self._space, len(self._dual.pairs), cache_bytes, seed)

    def _needs_float64(self, now: Assessment) -> bool:
        """Whether float32's rounding of the scores could be more than a small part of the gap that is claimed."""
        if self._space.dtype == np.float64:
            return False
        # An error in a support vector's score costs C times as much. Under a huge C, scaling the model up costs less.
        at_stake = min(self._goal.C * ((self._dual.beta != 0).sum(0) @ self._dual.weights), 10 * now.total.sum())
        return self._space.rounding_error(self._dual.beta) * at_stake > PRECISION * self._goal.tol * now.dual.sum()

    def _rounding(self, dual: Dual) -> float:
        """The error in a score that even float64 leaves. It is large if the kernel's values dwarf their differences."""
        return self._space.rounding_error(dual.beta) if self._space.dtype == np.float64 else 0.0

    def _unfinished(self, dual: Dual, now: Assessment) -> Indices:
        """The pairs that are short of the target, and that rounding does not keep from getting closer.

        Where classes overlap, the loss of rows that no model gets right makes up most of the objective, and a small
        relative gap says little. But ½‖w − w*‖² is at most the gap, so that is measured against ½‖w‖² instead, down to
        a hundredth of the objective.
        """
        allowed = self._target * np.maximum(np.abs(now.norm) / 2, now.dual / 100)
        return np.flatnonzero((now.primal - now.dual > allowed) & (now.violation > 4 * self._rounding(dual)))

    def _near_a_margin(self, dual: Dual, now: Assessment) -> Mask:
        near = (now.urgency + dual.pairs.by_row(CLEARANCE * now.violation + PRECISION)).max(0) >= 0
        near[[rows.start for rows in dual.pairs.rows_of]] = True  # no class may be left empty
        return near

    def _improve(self, dual: Dual, now: Assessment, outermost: bool) -> Assessment:
        """Take rounds, and whenever many rows are far from the margins, go on with the others alone."""
        may_shrink = outermost
        while self._rounds_left and len(unfinished := self._unfinished(dual, now)):
            if may_shrink and (near := self._near_a_margin(dual, now)).mean() < 1 - WORTH_SHRINKING:
                smaller, before = dual.shrunk(near, now.bias), dual.beta.copy()
                self._improve(smaller, smaller.assess(), outermost=False)
                dual.beta[:, near], dual.residuals[:, near] = smaller.beta, smaller.residuals
                dual.subtract_scores(self._space, dual.beta - before, ~near)
                ends_iteration, may_shrink = True, False
            else:
                precisions = np.maximum(PRECISION * np.minimum(self._target, now.violation), 4 * self._rounding(dual))
                gain, ends_iteration = self._working_sets.improve(dual, now, unfinished, precisions)
                is_stuck = gain <= STUCK * gap_of(now.primal.sum(), now.dual.sum()) * now.dual.sum()
                self._rounds_left, may_shrink = 0 if is_stuck else self._rounds_left - 1, True
            now = dual.assess()
            if outermost and (ends_iteration or self._needs_float64(now)):
                break
        return now

    def _iterate(self) -> None:
        dual, self._rounds_left = self._dual, ROUNDS
        self._now = self._improve(dual, self._now, outermost=True)
        if self._needs_float64(self._now):
            self._set_precision(precise=True)
            dual.residuals[:] = dual.signs
            dual.subtract_scores(self._space, dual.beta, np.ones(len(dual.rows), bool))
            self._now = dual.assess()

    def bounds(self) -> tuple[float, float]:
        """The objective and the dual's value, each summed over the pairs and moved apart by what rounding may hide."""
        doubt = self._rounding(self._dual) * self._now.total.sum()
        return float(self._now.primal.sum() + doubt), float(self._now.dual.sum() - doubt)

    def model(self) -> Weights:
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
            self._goal.require_separable(inf, distances.min(), exhausted)

    @one_blas_thread()
    def run(self, watcher: Watcher) -> KernelSolver:
        """Iterate until every pair is finished, progress stalls, `max_iter` is reached or the watcher says stop."""
        solve_small_pairs(self._dual, self._space, self._settings.cache_bytes, PRECISION * max(self._target, EXACT))
        self._now, history = self._dual.assess(), []
        while True:
            self._iterate()
            history.append(self.bounds())
            exhausted = len(history) == self._goal.max_iter or self._has_stalled(history)
            ends = exhausted or not len(self._unfinished(self._dual, self._now))
            self._require_separable(exhausted=ends)
            if watcher.record([history[-1][0]], self.model) or ends:
                return self

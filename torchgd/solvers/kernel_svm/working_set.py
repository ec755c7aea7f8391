"""One round of the solver: for each pair of classes, choose a working set of rows and solve the dual over it."""

import threading

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.runtime.parallel import side_by_side, thread_count
from torchgd.solvers.kernel_svm.dual import Assessment, Dual, Mask
from torchgd.solvers.kernel_svm.interior_point import solve_exactly
from torchgd.solvers.kernel_svm.smo import Subproblem, take_steps

NEW_ROWS = 512  # that each class adds to a working set. Measured: half or twice as many take about as long
PRECISION = 0.05  # a round cuts a pair's violation to this share of itself, or at the end of `tol` (SVC's 0.001)
EXACT_ROWS = 5000  # the most for an interior-point solve, whose steps then take about a second each
CALL_WORK = 1 << 27  # rows times SMO's steps, after which compiled code returns so that Ctrl-C is seen


class WorkingSets:
    """Chooses and solves subproblems, whose matrices take at most `cache_bytes` together."""

    def __init__(self, space: KernelSpace, pairs: int, cache_bytes: float, seed: int) -> None:
        self._space, self._random = space, np.random.default_rng(seed)
        # A working set's matrix gets half of its thread's share, and an interior-point solve the rest.
        values = min(cache_bytes, 1e12) / 2 / min(thread_count(), pairs) / space.dtype.itemsize
        self._most_rows = max(4, int(values**0.5 / 2))  # from each class

    def _choose(self, urgency: Vector, free: Mask, lots: Vector) -> tuple[Indices, bool]:
        """Some of one class's rows, and whether they include all that want to move.

        The free rows come first, then those that violate their condition, then those nearest to doing so. Violators
        are drawn by lot: the worst ones are noise that all pulls one way, and would make the model swing about.
        """
        violating = (urgency > 0) & ~free
        on_margin, violators = int(free.sum()), int(violating.sum())
        wanted = 2 * violators + NEW_ROWS // 4  # with some to spare, which the violators' moves may drag in
        count = min(on_margin + min(wanted, max(NEW_ROWS, 2 * on_margin)), self._most_rows)
        if len(urgency) <= min(1.5 * count, self._most_rows):  # so few are left that taking them saves a round
            return np.arange(len(urgency)), True
        has_room = 4 * on_margin <= 3 * self._most_rows  # if not, the free rows are drawn by lot too
        priority = np.where(violating | free, lots + (free & has_room), urgency)
        return np.sort(np.argpartition(-priority, count)[:count]), count >= on_margin + violators

    def _solve(self, problem: Subproblem, precision: float, cancelled: threading.Event) -> None:
        """By SMO. Where that is slow, as under a large C, an interior-point method solves for the undecided rows."""
        rows, diagonal = len(problem.beta), problem.K.diagonal().copy()

        def smo(steps: int) -> bool:
            for _ in range(calls := 1 + steps * rows // CALL_WORK):
                if cancelled.is_set() or take_steps(problem, diagonal, precision, steps // calls):
                    return True
            return False

        # An interior-point solve costs about as much as 40,000 + rows²/4 steps. SMO gets a quarter of that.
        if smo(10_000 + min(rows, EXACT_ROWS) ** 2 // 16 + 20 * rows) or not self._space.kernel.is_positive:
            return
        if 2 <= len(undecided := problem.undecided()) <= min(EXACT_ROWS, self._most_rows):
            solve_exactly(problem, undecided, cancelled)
            smo(rows)

    def improve(self, dual: Dual, now: Assessment, unfinished: Indices, precisions: Vector) -> tuple[float, bool]:
        """Solve these pairs' subproblems, each to its precision in margins.

        Returns:
            How much the dual rose, and whether the working sets held all of these pairs' rows.
        """
        pairs, before, lots = dual.pairs, dual.beta.copy(), self._random.random(len(dual.rows))
        solved, residuals = np.zeros(before.shape, bool), np.zeros_like(before)

        def improve_pair(pair: int, cancelled: threading.Event) -> None:
            a, b, precision = int(pairs.first[pair]), int(pairs.second[pair]), precisions[pair]
            places = []
            for slot, rows in ((b - 1, pairs.rows_of[a]), (a, pairs.rows_of[b])):
                chosen, complete = self._choose(now.urgency[slot, rows], now.free[slot, rows], lots[rows])
                places.append((np.full(len(chosen), slot), rows.start + chosen))
                if not complete:  # the rows that were left out will undo any finer work
                    precision = max(precision, PRECISION * now.violation[pair])
            place = tuple(np.hstack(places))  # the slots and the rows
            K = self._space.gram(self._space.points[dual.rows[place[1]]])
            problem = Subproblem(K, before[place], dual.residuals[place], dual.lower[place], dual.upper[place])
            self._solve(problem, precision, cancelled)
            dual.beta[place], residuals[place], solved[place] = problem.beta, problem.residuals, True

        side_by_side(improve_pair, unfinished.tolist(), len(dual.rows) ** 2)
        left_out = (pairs.by_row(pairs.reduce(np.maximum, solved) > 0) & ~solved).any(0)
        change = dual.beta - before
        gain = float(np.vdot(change, dual.residuals + residuals)) / 2  # the mean of the slopes before and after
        dual.subtract_scores(self._space, change, left_out)
        np.copyto(dual.residuals, residuals, where=solved)
        return gain, not left_out.any()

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
INTERIOR_ROWS = 5000  # the most for an interior-point solve, whose steps then take about a second each
CALL_WORK = 1 << 27  # rows times SMO's steps, after which compiled code returns so that Ctrl-C is seen


class WorkingSets:
    """Chooses and solves subproblems, whose matrices take at most `cache_bytes` together."""

    def __init__(self, space: KernelSpace, pairs: int, cache_bytes: float, seed: int) -> None:
        self._space = space
        self._random = np.random.default_rng(seed)
        # A working set's matrix gets half of its thread's share, and an interior-point solve the rest.
        threads = min(thread_count(), pairs)
        values = min(cache_bytes, 1e12) / 2 / threads / space.dtype.itemsize
        self._most_rows = max(4, int(values**0.5 / 2))  # from each class

    def _choose(self, violations: Vector, free: Mask, draws: Vector) -> tuple[Indices, bool]:
        """Some of one class's rows, and whether they include all that are free or violate their condition.

        The free rows come first, then the violators, then the rows nearest to being one. Violators are drawn at
        random: the worst ones are noise that all pulls one way, and would make the model oscillate.

        Args:
            draws: a random number between 0 and 1 for each row.
        """
        violating = (violations > 0) & ~free
        free_count = int(free.sum())
        violator_count = int(violating.sum())
        wanted = 2 * violator_count + NEW_ROWS // 4  # with some to spare, which may violate once the others move
        allowed = max(NEW_ROWS, 2 * free_count)
        count = min(free_count + min(wanted, allowed), self._most_rows)
        if len(violations) <= min(1.5 * count, self._most_rows):  # so few are left that taking them saves a round
            return np.arange(len(violations)), True
        priority = np.where(violating | free, draws, violations)  # the other rows' violations are not above 0
        if free_count <= 0.75 * self._most_rows:  # more would leave no room, so they too are then drawn at random
            priority[free] += 1
        chosen = np.sort(np.argpartition(-priority, count)[:count])
        return chosen, count >= free_count + violator_count

    def _solve(self, problem: Subproblem, precision: float, cancelled: threading.Event) -> None:
        """By SMO. Where that is slow, as under a large C, an interior-point method solves for the undecided rows."""
        rows = len(problem.beta)
        diagonal = problem.K.diagonal().copy()

        def smo(steps: int) -> bool:
            """Returns whether nothing is left to do."""
            calls = 1 + steps * rows // CALL_WORK
            for _ in range(calls):
                if cancelled.is_set() or take_steps(problem, diagonal, precision, steps // calls):
                    return True
            return False

        # An interior-point solve costs about as much as 40,000 + rows²/4 steps. SMO gets a quarter of that.
        is_solved = smo(10_000 + min(rows, INTERIOR_ROWS) ** 2 // 16 + 20 * rows)
        if is_solved or not self._space.kernel.is_positive:
            return
        undecided = problem.undecided()
        if 2 <= len(undecided) <= min(INTERIOR_ROWS, self._most_rows):
            solve_exactly(problem, undecided, cancelled)
            smo(rows)

    def improve(self, dual: Dual, now: Assessment, unfinished: Indices, precisions: Vector) -> bool:
        """Solve these pairs' subproblems, each to its precision in margins.

        Returns:
            Whether the working sets held all of these pairs' rows.
        """
        pairs = dual.pairs
        old_beta = dual.beta.copy()
        draws = self._random.random(len(dual.rows))
        in_working_set = np.zeros(old_beta.shape, bool)
        new_residuals = np.zeros_like(old_beta)  # only within the working sets

        def improve_pair(pair: int, cancelled: threading.Event) -> None:
            a, b = int(pairs.first[pair]), int(pairs.second[pair])
            precision = precisions[pair]
            slots = []
            rows = []
            for slot, own in ((b - 1, pairs.rows_of[a]), (a, pairs.rows_of[b])):
                chosen, is_complete = self._choose(now.row_violations[slot, own], now.free[slot, own], draws[own])
                slots.append(np.full(len(chosen), slot))
                rows.append(own.start + chosen)
                if not is_complete:  # the rows that were left out will undo any finer work
                    precision = max(precision, PRECISION * now.violation[pair])
            working_rows = np.concatenate(rows)
            place = np.concatenate(slots), working_rows
            K = self._space.gram(self._space.points[dual.rows[working_rows]])
            problem = Subproblem(K, old_beta[place], dual.residuals[place], dual.lower[place], dual.upper[place])
            self._solve(problem, precision, cancelled)
            dual.beta[place] = problem.beta
            new_residuals[place] = problem.residuals
            in_working_set[place] = True

        side_by_side(improve_pair, unfinished.tolist(), len(dual.rows) ** 2)
        in_improved_pair = pairs.by_row(pairs.reduce(np.maximum, in_working_set) > 0)
        left_out = (in_improved_pair & ~in_working_set).any(0)
        change = dual.beta - old_beta
        dual.update_residuals(self._space, change, left_out)
        np.copyto(dual.residuals, new_residuals, where=in_working_set)
        return not left_out.any()

"""One round of the solver: for each pair of classes, choose a working set of rows and solve the dual over it."""

import threading
from math import isqrt

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.matrix.kernel_values import KernelSpace, Points
from torchgd.parallel import side_by_side, thread_count
from torchgd.solvers.kernel_svm.dual import Assessment, Dual, Mask
from torchgd.solvers.kernel_svm.interior_point import solve_exactly
from torchgd.solvers.kernel_svm.smo import Subproblem, take_steps

NEW_ROWS = 384  # that each class adds to a working set. Measured: half or twice as many take about as long
PRECISION = 0.05  # a round cuts a pair's violation to this share of itself, or at the end of `tol` (SVC's 0.001)
EXACT_ROWS = 2000  # the most for an interior-point solve, which then takes a second or two
CALL_WORK = 1 << 27  # rows times SMO's steps, after which compiled code returns so that Ctrl-C is seen


class WorkingSets:
    """Improves a `Dual`, or a shrunk one that has kept all the rows of the small classes.

    Args:
        cache_bytes: half is for the subproblems' matrices, and half for the values that pairs share.

    Attributes:
        small: the rows of each small class, and the kernel values among them. Such a class takes part whole in all of
            its pairs, which share those values.
    """

    def __init__(self, dual: Dual, space: KernelSpace, cache_bytes: float, seed: int) -> None:
        self._space, self._random = space, np.random.default_rng(seed)
        values = int(min(cache_bytes / 2 / space.dtype.itemsize, len(dual.rows) ** 2 * 4 * thread_count()))
        self._most_rows = max(4, isqrt(values // min(thread_count(), len(dual.pairs))) // 2)  # from each class
        self.small: dict[int, tuple[Points, Floats]] = {}
        for label, size in enumerate(dual.pairs.sizes.tolist()):
            if size <= min(NEW_ROWS, self._most_rows) and (values := values - size**2) >= 0:
                points = space.points[dual.rows[dual.pairs.rows_of[label]]]
                self.small[label] = points, space.gram(points)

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

    def _matrix(self, dual: Dual, chosen: dict[int, slice | Indices]) -> Floats:
        """The kernel values among the rows chosen from two classes."""
        space = self._space
        if not chosen.keys() <= self.small.keys():
            return space.gram(space.points[np.concatenate([dual.rows[rows] for rows in chosen.values()])])
        (first, first_values), (second, second_values) = (self.small[label] for label in chosen)
        K, split = np.empty((len(first) + len(second),) * 2, space.dtype), len(first)
        K[:split, :split], K[split:, split:] = first_values, second_values
        K[split:, :split] = space.matrix(first, second, K[:split, split:]).T
        return K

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
            solve_exactly(problem, undecided)
            smo(rows)

    def improve(self, dual: Dual, now: Assessment, unfinished: Indices, precisions: Vector) -> bool:
        """Solve these pairs' subproblems, each to its precision in margins. Returns whether they held all the rows."""
        pairs, before, lots = dual.pairs, dual.beta.copy(), self._random.random(len(dual.rows))
        solved, residuals = np.zeros(before.shape, bool), np.empty_like(before)

        def improve_pair(pair: int, cancelled: threading.Event) -> None:
            a, b, precision = int(pairs.first[pair]), int(pairs.second[pair]), precisions[pair]
            chosen: dict[int, slice | Indices] = {}
            for label, slot in ((a, b - 1), (b, a)):
                chosen[label] = rows = pairs.rows_of[label]
                if label not in self.small:
                    own, complete = self._choose(now.urgency[slot, rows], now.free[slot, rows], lots[rows])
                    chosen[label] = rows.start + own
                    if not complete:  # the rows that were left out will undo any finer work
                        precision = max(precision, PRECISION * now.violation[pair])
            first, second = (b - 1, chosen[a]), (a, chosen[b])
            vectors = (np.concatenate([v[first], v[second]]) for v in (before, dual.residuals, dual.lower, dual.upper))
            problem, split = Subproblem(self._matrix(dual, chosen), *vectors), len(before[first])
            self._solve(problem, precision, cancelled)
            for place, part in ((first, slice(split)), (second, slice(split, None))):
                dual.beta[place], residuals[place], solved[place] = problem.beta[part], problem.residuals[part], True

        side_by_side(improve_pair, unfinished.tolist(), len(dual.rows) ** 2)
        left_out = (pairs.by_row(pairs.reduce(np.maximum, solved) > 0) & ~solved).any(0)
        dual.subtract_scores(self._space, dual.beta - before, left_out)
        np.copyto(dual.residuals, residuals, where=solved)
        return not left_out.any()

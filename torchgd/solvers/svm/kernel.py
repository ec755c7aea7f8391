"""The kernel SVM's dual, for all the classes at once, so that each kernel value serves every one of them.

Rows are visited in blocks. One matrix product scores a block against the pool; the rows that violate a margin join
the pool with those values, and coordinate ascent goes on there. Later visits take only the rows that were near a
margin, and a sketch of the rows, where they have one, spares most of the exact products. An iteration ends by scoring
all the rows, which gives the duality gap. Where ascent is slow, as under a large C, an exact solver takes a turn.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from math import inf, isqrt
from typing import Any

import numpy as np
import torch

from torchgd.formulas.duality import balancing, dual_objective, hard_objective, soft_objective
from torchgd.formulas.losses import hinge
from torchgd.matrix.compiled import Indices, Vector
from torchgd.nn.space import Points, Space
from torchgd.parallel import side_by_side
from torchgd.solvers.svm.ascent import RHO
from torchgd.solvers.svm.interior import solve_exactly
from torchgd.solvers.svm.linear import CALL_WORK
from torchgd.solvers.svm.margins import Goal, gap_of
from torchgd.solvers.svm.pool import Pool, add_rows, ascend_pool
from torchgd.solvers.svm.state import NUMBERS

FIRST_BLOCK, BLOCK = 512, 2048
BLOCK_WORK = 1 << 35  # multiply-adds in one product with the pool, a fraction of a second
CENTRE_ROWS = 64
NEAR = 0.25, 0.1  # in margins: the rows within each in turn are visited again before the next full scoring
SKETCH_ERROR = 0.1  # in margins: a row that the sketch puts further out than this is not scored exactly
ROUGH = 0.2  # the gap to which the pool is solved between the blocks of a visit
NEGLIGIBLE = 1e-9  # in margins: an error in the scores that the bounds need not allow for
SWEEPS, LEAST_WORK = 20, 1e6  # bound one solving of the pool: this many steps on each of its rows, or a millisecond
OVERSHOOT = 1.4  # each step is this many times the best one, which saves sweeps where rows are alike
IDLE, SETTLED = 0.05, 0.4  # in margins: how far clear a row with α = 0, or at its limit, gives up its slot
CHEAP_COST = 128  # multiply-adds, up to which a settled row's values are quicker to compute again than to keep
LEAP_NEAR, LEAP_ROWS = 0.2, 2000  # the rows that are solved exactly: how near a margin, and at most how many
LEAP_WORK = 0.1  # the time that takes, for their number cubed, in the ascent's units


class KernelSolver:
    """The state of one fit. `iterate` improves it.

    Args:
        sketch: of the space's rows, to guide the first iteration.
        signs: ±1 for each output and row.
        weights: a factor on each row's C, all above zero.
        cache_bytes: for the pool's matrix and a block of kernel values.
        track: shows the progress through a sequence of blocks, given a label.

    Attributes:
        coefficients, intercepts, scores: the best model so far, as αy (outputs, rows) and b, and its scores.
        primal, dual: each output's objective at that model, and the best bound below it.
    """

    def __init__(
        self,
        space: Space,
        sketch: Points | None,
        signs: Vector,
        weights: Vector,
        goal: Goal,
        cache_bytes: float,
        seed: int,
        track: Callable[[Sequence[Any], str], Iterable[Any]],
    ) -> None:
        self.space, self.signs, self.weights, self._goal, self._track = space, signs, weights, goal, track
        self._random, (outputs, rows), points = np.random.default_rng(seed), signs.shape, space.reference
        capacity = min(rows, max(16, isqrt(int(0.85 * cache_bytes / space.dtype.itemsize))))
        self._block = (
            rows
            if rows <= min(FIRST_BLOCK, capacity)
            else max(8, min(BLOCK, capacity // 8 if capacity < rows else rows))
        )
        self._pool, self._ages = Pool(space, capacity, self._block), np.zeros(rows, np.int64)

        self._most_exact = min(LEAP_ROWS, isqrt(int(0.04 * cache_bytes / 20)))  # what the pool and its block leave
        self._by_class = np.argsort(signs.argmax(0), kind="stable")  # like rows find more of their data in cache

        anchors = self._random.permutation(rows)[:CENTRE_ROWS]
        along = space.expand(
            points, points[anchors], torch.full((len(anchors), 1), 1 / len(anchors), dtype=torch.float64)
        )
        self._along, self.diagonal = along[:, 0].cpu().numpy(), space.diagonal(points).double().cpu().numpy()
        if not np.isfinite(np.square(self.diagonal).sum()):
            raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
        argument = space.kernel.terms[0] * float(points.lengths.max()) if space.kernel.name == "rbf" else 0.0
        self._rounding = np.finfo(float).eps * max(np.abs(self.diagonal).max(), argument) * space.kernel.is_positive
        own = self._along[anchors].mean()
        lengths = self.diagonal - 2 * self._along + own
        self.spread = float(np.abs(lengths).mean()) or 1.0
        rho = (RHO if space.kernel.is_positive else 1) * self.spread
        self._facts = np.column_stack(
            [weights, weights, self._along, self._along - own - rho, (np.abs(lengths) + rho) / OVERSHOOT]
        )

        self.alpha, self._sums = np.zeros((2, outputs, rows))
        self._numbers: Any = np.zeros(outputs, NUMBERS)
        self._numbers["limit"], self._numbers["rho"], self._numbers["seed"] = goal.limit, rho, seed
        self.coefficients, self.scores = np.zeros((2, outputs, rows))
        self.intercepts, self.dual = np.zeros((2, outputs))
        self.primal, self.hull_distance = np.full((2, outputs), inf)
        self._visited, self._sketch = False, sketch

    @property
    def gap(self) -> float:
        return gap_of(self.primal.sum(), self.dual.sum())

    @property
    def pool_bytes(self) -> int:
        return self._pool.matrix.nbytes

    def release(self) -> None:
        """Free the pool's memory."""
        del self._pool

    def start_from(self, coefficients: Vector, intercepts: Vector) -> None:
        self.alpha[:], self._visited = coefficients * self.signs, True
        self._numbers["bias"] = intercepts + coefficients @ self._along
        self.check()

    def _clearance(self, rows: Indices, outputs: Any = slice(None)) -> Vector:
        """How far each row is from wanting another α for any output, in margins; at most 0 if it does or might."""
        signs, alpha, numbers = self.signs[:, rows], self.alpha[:, rows], self._numbers
        offsets = numbers["bias"] - np.einsum("ij,ij,j->i", self.alpha, self.signs, self._along)
        scores = self._sums[:, rows] + offsets[:, None] - numbers["imbalance"][:, None] * self._facts[rows, 3]
        beyond = signs * scores - 1
        at_limit = alpha == self.weights[rows] * self._goal.limit
        return np.where(alpha == 0, beyond, np.where(at_limit, -beyond, -np.abs(beyond)))[outputs].min(0)

    def _outside(self) -> Indices:
        return np.flatnonzero(self._ages == 0)

    def _sums_from(self, support: Indices, rows: Indices, points: Points) -> Vector:
        """Σ αyK over those of `support` that have any α, at each of the rows."""
        support = support[self.alpha[:, support].any(0)]
        if not (len(support) and len(rows)):
            return np.zeros((len(self.alpha), len(rows)))
        coefficients = torch.from_numpy((self.alpha[:, support] * self.signs[:, support]).T)
        return self.space.expand(points[rows], points[support], coefficients).T.cpu().numpy()

    def _ascend(self, outputs: Sequence[int], target: float, sweeps: float) -> list[int]:
        """Work on the pool's rows. Returns the outputs that did not reach the target."""
        rows, K = self._pool.rows, self._pool.matrix
        budget, shared, short = max(sweeps * len(rows) ** 2 / 4, LEAST_WORK), self._facts[rows], []

        def ascend(output: int, cancelled: threading.Event) -> None:
            # A copy of the record keeps the threads off each other's cache lines.
            numbers, alpha, signs = self._numbers[[output]][0], self.alpha[output], self.signs[output]
            sums, own, facts, order = self._sums[output, rows], alpha[rows], shared.copy(), np.arange(len(rows))
            facts[:, 0], end = signs[rows], numbers["work"] + budget
            while not cancelled.is_set() and numbers["work"] < end:
                totals = np.einsum("i,i,i", alpha, signs, self._along), alpha.sum()
                most = min(end, numbers["work"] + CALL_WORK)
                done = ascend_pool(K, order, sums, own, facts, numbers, *totals, target, most)
                self._sums[output, rows], alpha[rows], self._numbers[output] = sums, own, numbers
                if done:
                    return
            short.append(output)

        side_by_side(ascend, outputs, len(outputs) * len(rows) ** 2)
        return sorted(short)

    def _leap(self, output: int) -> bool:
        """Solve exactly for the pool's rows near a margin, once ascent has cost as much. Returns whether it did."""
        rows, K, numbers, signs = self._pool.rows, self._pool.matrix, self._numbers[output], self.signs[output]
        slots = np.flatnonzero(self._clearance(rows, [output]) < LEAP_NEAR)
        near, alpha = rows[slots], self.alpha[output]
        affordable = len(near) <= self._most_exact and LEAP_WORK * len(near) ** 3 <= numbers["work"]
        if not (affordable and self.space.kernel.is_positive and alpha[near].any()):
            return False
        square = K[np.ix_(slots, slots)].astype(float, copy=False)
        square[np.diag_indices(len(near))] += np.finfo(K.dtype).eps * len(near) ** 0.5 * self.diagonal[near]
        limits = self.weights[near] * self._goal.limit
        found = solve_exactly(square, signs[near], alpha[near], self._sums[output, near], limits, numbers["imbalance"])
        if found is None:
            return False
        sums = self._sums[output, rows]
        add_rows(K, slots, (found[0] - alpha[near]) * signs[near], sums)
        self._sums[output, rows], alpha[near] = sums, found[0]
        numbers["bias"], numbers["imbalance"] = found[1] + (alpha * signs) @ self._along, alpha @ signs
        return True

    def _solve(self, target: float) -> None:
        short = self._ascend(range(len(self.alpha)), target, SWEEPS)
        self._ascend([output for output in short if self._leap(output)], target, SWEEPS / 4)

    def _visit(self, rows: Indices, label: str) -> None:
        """Score rows that are outside the pool, and take in those that need it."""
        pool, features = self._pool, min(int(self.space.cost), 4096)
        size, rows = max(8, min(self._block, BLOCK_WORK // (pool.capacity * features))), self._random.permutation(rows)
        first = size if self._visited else min(size, FIRST_BLOCK)
        for block in self._track(
            [block for block in np.split(rows, range(first, len(rows), size)) if len(block)], label
        ):
            if self._sketch:
                self._sums[:, block] = self._sums_from(np.arange(len(self.weights)), block, self._sketch)
                block = block[self._clearance(block) <= SKETCH_ERROR]
            values = pool.values_of(block)
            self._sums[:, block] = self._sums_from(self._outside(), block, self.space.reference)
            if len(pool.rows):
                inside = torch.from_numpy((self.alpha[:, pool.rows] * self.signs[:, pool.rows]).copy()).to(values)
                self._sums[:, block] += (inside @ values.T).cpu().numpy()
            wanted = np.flatnonzero(self._clearance(block) <= 0)
            if len(wanted):
                slots = self._slots(len(wanted))
                self._ages[pool.rows[slots[slots < len(pool.rows)]]] = 0
                self._ages[block[wanted]] = self._ages.max() + 1
                pool.admit(block, wanted, slots, values)
                self._ascend(range(len(self.alpha)), ROUGH, SWEEPS / 4)

    def _slots(self, count: int) -> Indices:
        """First those of rows that have dropped out, then new ones, and then those of the most settled or oldest."""
        rows = self._pool.rows
        if not len(rows):
            return np.arange(count)
        clearance = self._clearance(rows).clip(min=0)
        idle = clearance > np.where(self.alpha[:, rows].any(0), SETTLED if self.space.cost <= CHEAP_COST else inf, IDLE)
        order = np.lexsort((self._ages[rows], -clearance, ~idle))
        new = np.arange(len(rows), min(self._pool.capacity, len(rows) + count))
        return np.sort(np.concatenate([order[: idle.sum()], new, order[idle.sum() :]])[:count])

    @np.errstate(over="ignore", invalid="ignore")  # looked for in the norm
    def check(self) -> None:
        """Balance α, score all the rows with it, and keep each output's model if it is the best so far."""
        self._sketch = None  # the exact scores are the better guide from here on
        alpha, signs, inside, order = self.alpha, self.signs, self._pool.rows, self._by_class
        totals = [torch.from_numpy((alpha * (signs == sign)).sum(1, keepdims=True)) for sign in (1, -1)]
        balanced = alpha * np.where(signs > 0, balancing(*totals).numpy(), balancing(*totals[::-1]).numpy())
        # The ascent goes on from its own α: the balanced one has left the bounds, if only by a hair.
        both = np.concatenate([balanced * signs, alpha * signs])
        support, outside = order[alpha[:, order].any(0)], order[self._ages[order] == 0]
        points, sums = self.space.reference, np.zeros_like(both)
        sums[:, inside] = self._pool.times(both[:, inside])
        for rows, sources in ((inside, support[self._ages[support] == 0]), (outside, support)):
            if len(rows) and len(sources):
                right, factors = points[sources], torch.from_numpy(both[:, sources].T)
                for block in self._track(np.split(rows, range(BLOCK, len(rows), BLOCK)), "scoring all rows"):
                    sums[:, block] += self.space.expand(points[block], right, factors).T.cpu().numpy()
        coefficients, (sums, self._sums[:]) = both[: len(alpha)], sums.reshape(2, *alpha.shape)

        intercepts = self._numbers["bias"] - coefficients @ self._along
        scores, total, norm = sums + intercepts[:, None], balanced.sum(1), (coefficients * sums).sum(1)
        loss = (hinge(torch.from_numpy(scores), torch.from_numpy(signs)).numpy() * self.weights).sum(1)
        if not np.isfinite(norm).all():
            raise ValueError("The SVM's objective overflows. Lower C, or scale the features.")
        # Where the kernel's values dwarf their differences, as far from the origin, rounding would pass for progress.
        error = self._rounding * np.linalg.norm(balanced, axis=1)
        doubt = np.where(error > NEGLIGIBLE, error * total, 0.0)
        for k, lowest in enumerate((scores * signs).min(1).tolist()):
            primal, factor = soft_objective(float(norm[k]), float(loss[k]), self._goal.C), 1.0
            lowest *= 1 - 1e-12  # or rounding could leave a margin just under 1, which a huge C would magnify
            feasible = lowest > 0 and (balanced[k] <= lowest * self._goal.limit * self.weights).all()
            if feasible and hard_objective(norm[k], lowest) < primal:
                primal, factor = hard_objective(norm[k], lowest), 1 / lowest
            primal += doubt[k] * factor**2
            if primal <= self.primal[k] or not self.space.kernel.is_positive:
                self.primal[k], self.intercepts[k] = primal, factor * intercepts[k]
                self.coefficients[k], self.scores[k] = factor * coefficients[k], factor * scores[k]
        dual = dual_objective(total, norm, 0, 0) - doubt
        self.dual = np.maximum(self.dual, dual) if self.space.kernel.is_positive else dual
        distance = 2 * np.sqrt(np.abs(norm) / self.spread) / np.where(total, total, np.nan)
        self.hull_distance = np.fmin(self.hull_distance, distance)

    def iterate(self, target: float) -> None:
        """Work towards this relative gap, and measure it."""
        if not self._visited:
            self._visit(self._outside(), "first pass")
            self._visited = True
        for near in NEAR:
            if len(outside := self._outside()) and len(rows := outside[self._clearance(outside) < near]):
                self._visit(rows, "rows near a margin")
            if len(outside) or near == NEAR[-1]:
                self._solve(target / 8)
        self.check()

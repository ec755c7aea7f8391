"""The rows that the kernel SVM is working on, with their kernel matrix, and dual coordinate ascent over them.

The bias and the centring are handled as in `ascent`, with the centre a mean of some rows in the kernel's space.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.formulas.duality import dual_step, row_gap
from torchgd.formulas.losses import hinge
from torchgd.jit.loops import entry
from torchgd.matrix.compiled import Indices, Vector
from torchgd.nn.space import Space
from torchgd.parallel import side_by_side
from torchgd.solvers.svm.ascent import shuffle

STRIP = 1024
GREED = 0.3  # a row is passed over if its violation is under this share of the largest: its step would cost the same


@entry
def ascend_pool(
    K: Any,
    order: Indices,
    sums: Vector,
    alpha: Vector,
    facts: Vector,
    numbers: Any,
    along: float,
    total: float,
    target: float,
    budget: float,
) -> bool:
    """Sweep until the pool's share of the relative gap is about `target`, or the work reaches `budget`; say which.

    Args:
        sums: each row's Σ αⱼyⱼK(xⱼ, x), which is kept up to date.
        facts: for each row its sign, its weight, its product with the centre, that less ρ and the centre's own, and
            its curvature.
        along, total: Σαy times the product with the centre, and Σα, over all the rows in or out of the pool.
    """
    threshold, limit = np.inf, numbers.limit
    while True:
        shuffle(order, numbers)
        gap, largest, moves = 0.0, 0.0, 0
        for i in order:
            y, weight, curvature = facts[i, 0], facts[i, 1], facts[i, 4]
            z = sums[i] - along - numbers.imbalance * facts[i, 3] + numbers.bias
            new = dual_step(alpha[i], 1 - y * z, curvature, 0.0, weight * limit)
            if new != alpha[i]:
                violation, change = abs(new - alpha[i]) * curvature, (new - alpha[i]) * y
                gap += row_gap(alpha[i], 1 - y * z, hinge(z, y), weight * limit, 0.0, curvature)
                largest = max(largest, violation)
                if violation >= threshold:
                    row = K[i]
                    for j in range(len(sums)):
                        sums[j] += change * row[j]
                    total, along, moves = total + new - alpha[i], along + change * facts[i, 2], moves + 1
                    alpha[i], numbers.imbalance = new, numbers.imbalance + change
        numbers.bias += numbers.rho * numbers.imbalance
        numbers.work += len(sums) * (moves / 4 + 8)
        balanced = abs(numbers.imbalance) <= max(1e-3 * target, 1e-15) * total
        if gap <= 0.5 * target * total and balanced:
            return True
        if numbers.work >= budget:
            return False
        threshold = GREED * largest


@entry
def add_rows(K: Any, rows: Indices, factors: Vector, sums: Vector) -> None:
    """sums += factors · K[rows]"""
    for k in range(len(rows)):
        if factors[k]:
            row, factor = K[rows[k]], factors[k]
            for j in range(len(sums)):
                sums[j] += factor * row[j]


@entry
def _write(K: Any, values: Any, chosen: Indices, slots: Indices, start: int, stop: int) -> None:
    """Copy some columns of the chosen rows of `values` to the slots' rows of K, and to its slots' columns."""
    for k in range(len(slots)):
        source, target = values[chosen[k], start:stop], K[slots[k], start:stop]
        for j in range(stop - start):
            target[j] = source[j]
    # Eight of K's rows at a time use half of each cache line that is read, and all stay in cache themselves.
    for first in range(start, stop, 8):
        for k in range(len(slots)):
            row, slot = np.uint64(chosen[k]), np.uint64(slots[k])
            for j in range(np.uint64(first), np.uint64(min(first + 8, stop))):
                K[j, slot] = values[row, j]


@entry
def _write_square(K: Any, values: Any, slots: Indices) -> None:
    for i in range(len(slots)):
        for j in range(len(slots)):
            K[slots[i], np.uint64(slots[j])] = values[i, j]


class Pool:
    """Up to `capacity` of the space's reference rows. Its matrix is on the host, whichever device computes it.

    Attributes:
        rows: which row is in each slot.
    """

    def __init__(self, space: Space, capacity: int, block: int) -> None:
        self._space, self.capacity = space, capacity
        # Memory that has not been written costs nothing, so a pool takes what it fills.
        self.matrix = np.empty((capacity, capacity), np.float32 if space.dtype == torch.float32 else np.float64)
        self._block = torch.from_numpy(np.empty(block * capacity, self.matrix.dtype)).to(space.device)
        self.rows: Indices = np.empty(0, np.int64)

    def values_of(self, rows: Indices) -> Tensor:
        """The kernel between a block of rows and the pool. The next call overwrites it."""
        points, out = self._space.reference, self._block[: len(rows) * len(self.rows)].view(len(rows), len(self.rows))
        return self._space.matrix(points[rows], points[self.rows], out) if len(self.rows) else out

    def admit(self, rows: Indices, chosen: Indices, slots: Indices, values: Tensor) -> None:
        """Put the chosen rows of a block in slots, which replace others or extend the pool.

        Args:
            values: from `values_of` for the block.
        """
        before, known = len(self.rows), values.cpu().numpy()
        self.rows = np.resize(self.rows, max(before, slots.max() + 1))
        self.rows[slots] = rows[chosen]
        strips = [(start, min(start + STRIP, before)) for start in range(0, before, STRIP)]
        side_by_side(lambda strip, _: _write(self.matrix, known, chosen, slots, *strip), strips, before * len(slots))
        new = self._space.reference[rows[chosen]]
        _write_square(self.matrix, self._space.matrix(new, new).cpu().numpy(), slots)

    def times(self, coefficients: Vector) -> Vector:
        """coefficients (outputs, slots) times the pool's matrix."""
        K = torch.from_numpy(self.matrix)[: len(self.rows), : len(self.rows)]
        return (torch.from_numpy(coefficients).to(K.dtype) @ K).double().numpy()

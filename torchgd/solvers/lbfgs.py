"""The memory of L-BFGS: the last few steps, and how the gradient changed over each (Nocedal, 1980).

The usual two loops are written as triangular systems (Byrd, Nocedal and Schnabel, 1994), so that the work is a few
matrix products. Vectors are (problems, size): independent problems have a memory each, and share the calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from torchgd.matrix.arrays import Floats, Vector

PAIRS = 6


def dots(a: Floats, b: Floats) -> Vector:
    return np.vecdot(a, b).astype(float)


@dataclass
class Memory:
    """A ring of pairs (s, y).

    Attributes:
        steps, changes: (problems, pairs, size).
        products: sᵢ·yⱼ where pair i is no newer than pair j, and otherwise 0. An empty pair has 1 with itself.
        count: of the pairs that were ever added.
    """

    steps: Floats
    changes: Floats
    products: Vector
    count: int = 0

    @classmethod
    def like(cls, vector: Floats) -> Self:
        steps, changes = np.zeros((2, len(vector), PAIRS, vector.shape[1]), vector.dtype)
        return cls(steps, changes, np.tile(np.eye(PAIRS), (len(vector), 1, 1)))

    def add(self, step: Floats, change: Floats, usable: np.ndarray) -> None:
        """The problems that are not `usable` get an empty pair."""
        slot, self.count = self.count % PAIRS, self.count + 1
        self.steps[:, slot], self.changes[:, slot] = step, change
        self.products[:, slot] = 0
        self.products[:, : self.count, slot] = (self.steps[:, : self.count] @ change[:, :, None])[:, :, 0]
        empty = ~(usable & (self.products[:, slot, slot] > 0))
        self.steps[empty, slot], self.changes[empty, slot], self.products[empty, :, slot] = 0, 0, np.eye(PAIRS)[slot]

    def solve(self, gradient: Floats, precondition: Callable[[Floats], Floats]) -> Floats:
        """The inverse Hessian times the gradient. `precondition` applies the first guess at it to several vectors."""
        if not self.count:
            return precondition(gradient[None])[0]
        used, newest, dtype = min(self.count, PAIRS), (self.count - 1) % PAIRS, gradient.dtype
        steps, changes, products = self.steps[:, :used], self.changes[:, :used], self.products[:, :used, :used]
        first = np.linalg.solve(products, steps @ gradient[:, :, None])
        both = np.stack([gradient - (first.mT.astype(dtype) @ changes)[:, 0], changes[:, newest]])
        result, along_change = precondition(both)
        # Scale the first guess so that it is right along the newest step.
        guessed = dots(changes[:, newest], along_change)
        result *= np.divide(products[:, newest, newest], guessed, out=np.ones(len(guessed)), where=guessed > 0)[:, None]
        rest = products.diagonal(0, 1, 2)[:, :, None] * first - changes @ result[:, :, None]
        result += (np.linalg.solve(products.mT, rest).mT.astype(dtype) @ steps)[:, 0]
        return result

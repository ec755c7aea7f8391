"""Models with one two-class machine for each pair of classes, laid out as in scikit-learn's SVC.

Rows are sorted by class, and each has one coefficient against every other class. So coefficients have the shape
(classes − 1, rows): a row of class a keeps the one against class b in *slot* b if b < a, and in slot b − 1 otherwise.
Pairs are numbered (0, 1), (0, 2), … (1, 2), …
"""

import threading
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray

from torchgd.matrix.arrays import Features, Indices, Vector, row_view
from torchgd.matrix.kernel_values import BLOCK_VALUES, KernelSpace, Points
from torchgd.runtime.parallel import side_by_side

# Rows that are predicted at a time. The more pairs, the fewer fit in cache.
FEWEST_ROWS = 32
MOST_ROWS = 1024


def slot_of(label: Indices | int, against: Indices | int) -> Indices:
    """Where a row of one class keeps its coefficient against another class."""
    return np.where(against < label, against, against - 1)


class Pairs:
    """The pairs of some classes, given each class's number of rows.

    Attributes:
        first, second: each pair's two classes.
        rows_of: each class's rows.
        numbers: the pair that each (slot, class) belongs to.
        signs: the target of each (slot, class). As in SVC, +1 is a pair's first class, but with two classes the second.
    """

    def __init__(self, sizes: Indices) -> None:
        classes = len(sizes)
        self.sizes = sizes
        self.rows_of = [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes).tolist()])]
        self.first, self.second = np.nonzero(~np.tri(classes, dtype=bool))
        self._places = (self.second - 1, self.first), (self.first, self.second)  # each pair's two (slot, class)
        self.numbers = np.empty((classes - 1, classes), np.int64)
        self.signs = np.empty((classes - 1, classes))
        first_sign = 1 if classes > 2 else -1
        for place, sign in zip(self._places, (first_sign, -first_sign), strict=True):
            self.numbers[place] = np.arange(len(self))
            self.signs[place] = sign

    def __len__(self) -> int:
        return len(self.first)

    def by_row(self, values: NDArray) -> NDArray:
        """Each pair's value at all of its rows, as (slots, rows)."""
        return np.repeat(values[self.numbers], self.sizes, axis=1)

    def reduce(self, operation: np.ufunc, values: NDArray) -> Vector:
        """From (slots, rows) to each pair's sum, say, or maximum. Every class must have a row."""
        by_class = operation.reduceat(values, [rows.start for rows in self.rows_of], axis=1, dtype=float)
        return operation(*(by_class[place] for place in self._places))

    def combine(self, sums: Callable[[list[slice]], ArrayLike], whole: bool) -> Vector:
        """Each machine's sum over its rows.

        Args:
            sums: given groups of rows, returns each group's sum for each slot, as (groups, slots, …).
            whole: each slot is a whole machine. That is so with two classes, and with version 0.1.0's
                models of one class against the rest.
        """
        if whole:
            return np.asarray(sums([slice(None)]))[0]
        by_class = np.asarray(sums(self.rows_of))
        of_first, of_second = (by_class[labels, slots] for slots, labels in self._places)
        return of_first + of_second

    def scores(self, space: KernelSpace, vectors: Points, beta: Vector, bias: Vector, X: Features) -> Vector:
        """Each machine's Σ βᵢK(xᵢ, x) + b, as (machines, rows of X)."""
        sums = partial(space.sums, beta, vectors, space.prepare(X))
        return self.combine(sums, whole=len(beta) == len(bias)) + bias[:, None]

    @cached_property
    def _sides(self) -> scipy.sparse.csr_array:
        """(classes, pairs): each class's sign in the pairs that it is part of."""
        bounds = np.arange(len(self.sizes) + 1) * len(self.numbers)
        return scipy.sparse.csr_array((self.signs.T.ravel(), self.numbers.T.ravel(), bounds))

    def _votes(self, scores: Vector) -> Vector:
        """SVC's scores for the classes: the number of pairs won, and under a third more or less to break ties."""
        opponents = len(self.numbers)
        wins = (self._sides @ np.sign(scores) + opponents) / 2
        confidence = self._sides @ scores
        return wins + confidence / (3 * (np.abs(confidence) + 1))

    def class_scores(
        self, space: KernelSpace, vectors: Points, beta: Vector, bias: Vector, X: Features, vote: bool = True
    ) -> Vector:
        """(rows of X, classes), or one column for two classes. Without `vote`, a column for each machine."""
        vote = vote and len(beta) != len(bias)
        size = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_VALUES // len(bias)))
        result = np.empty((X.shape[0], len(self.sizes) if vote else len(bias)))

        @np.errstate(invalid="ignore")  # the callers look for scores that are not finite
        def score(start: int, cancelled: threading.Event) -> None:
            scores = self.scores(space, vectors, beta, bias, row_view(X, start, start + size))
            result[start : start + size] = (self._votes(scores) if vote else scores).T

        cpu_work = 0 if space.device else len(result) * len(vectors)  # a device takes the blocks in turn
        side_by_side(score, range(0, len(result), size), cpu_work)
        return result

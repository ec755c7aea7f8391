"""How well scores put one class above the other: ROC AUC, average precision, and precision against recall."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Indices, Vector

MOST_SCORES = 2**18  # beyond this many, neighbours are counted as ties. That moves the AUC in about its sixth digit
RECALLS = (0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class Ranking:
    """The rows of each of two classes, counted by score. Those of two sets of rows add up to that of both.

    Attributes:
        scores: distinct and rising. A high one speaks for the second class.
        counts: (2, scores).

    Example:
        >>> Ranking.of(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1])).roc_auc()
        0.75
    """

    scores: Vector = field(default_factory=lambda: np.empty(0))
    counts: Vector = field(default_factory=lambda: np.empty((2, 0)))

    @classmethod
    def of(cls, scores: Vector, y: Indices) -> Self:
        return cls._merged(scores, np.array([y == 0, y == 1], float))

    @classmethod
    def _merged(cls, scores: Vector, counts: Vector) -> Self:
        """Sort the scores, and add up the counts of equal ones."""
        if not len(scores):
            return cls()
        order = np.argsort(scores)
        scores = scores[order]
        starts = np.flatnonzero(np.diff(scores, prepend=-np.inf))
        starts = starts[:: 1 + len(starts) // MOST_SCORES]
        return cls(scores[starts], np.add.reduceat(counts.take(order, 1), starts, 1))

    def __add__(self, other: "Ranking") -> "Ranking":
        if not len(self.scores):
            return other
        if not len(other.scores):
            return self
        return self._merged(np.append(self.scores, other.scores), np.append(self.counts, other.counts, 1))

    def flipped(self) -> "Ranking":
        """The same, with the first class as the one that is looked for."""
        return Ranking(-self.scores[::-1], self.counts[::-1, ::-1])

    def roc_auc(self) -> float:
        """The chance that a positive row scores above a negative one, with a tie as a half."""
        negatives, positives = self.counts
        return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))

    def _curve(self) -> tuple[Vector, Vector]:
        """The precision and recall of flagging each score and all above it, from the highest down."""
        false_alarms, hits = self.counts[:, ::-1].cumsum(1)
        return hits / (hits + false_alarms), hits / hits[-1]

    def average_precision(self) -> float:
        precision, recall = self._curve()
        return float(precision @ np.diff(recall, prepend=0))

    def thresholds(self) -> list[dict[str, float]]:
        """A few points of that curve: the highest scores that reach some recalls."""
        precision, recall = self._curve()
        flagged = self.counts.sum(0)[::-1].cumsum() / self.counts.sum()
        columns = {"score": self.scores[::-1], "precision": precision, "recall": recall, "flagged": flagged}
        places = np.unique(np.searchsorted(recall, RECALLS))
        return [{name: float(values[place]) for name, values in columns.items()} for place in places]

    def rows(self, most: int) -> tuple[NDArray[np.bool_], Vector]:
        """Whether each row is positive, and its score; of more than `most` rows, an even sample."""
        ends = self.counts.ravel().cumsum()
        places = np.searchsorted(ends, np.arange(0, ends[-1], 1 + ends[-1] // most), side="right")
        return places >= len(self.scores), self.scores[places % len(self.scores)]

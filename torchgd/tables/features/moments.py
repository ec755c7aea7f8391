"""The mean and the standard deviation of numbers that come a part at a time."""

from dataclasses import dataclass
from math import hypot, inf, sqrt
from typing import Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import rounding_of


@dataclass(frozen=True)
class Moments:
    """Those of two parts add up to those of both.

    >>> (Moments.of(np.array([1.0])) + Moments.of(np.array([5.0]))).centre_and_scale()
    (3.0, 2.0)
    """

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    low: float = inf
    high: float = -inf

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> Self:
        return cls.of_each(values[None])[0]

    @classmethod
    def of_each(cls, rows: NDArray[np.float64]) -> list[Self]:
        """Those of each row of a matrix, in which NaN is no number."""
        missing = np.isnan(rows)
        counts = np.full(len(rows), rows.shape[1])
        if missing.any():
            counts -= np.count_nonzero(missing, axis=1)
        lows = np.fmin.reduce(rows, axis=1, initial=inf)
        highs = np.fmax.reduce(rows, axis=1, initial=-inf)
        sizes = np.maximum(-lows, highs)
        sizes[sizes <= 0] = 1
        rows = rows / sizes[:, None]  # so that squares neither overflow nor vanish
        rows[missing] = 0
        means = rows.sum(axis=1) / np.maximum(counts, 1)
        rows -= means[:, None]
        rows[missing] = 0
        deviations = np.sqrt(np.square(rows, out=rows).sum(axis=1) / np.maximum(counts, 1))
        fields = counts, sizes * means, sizes * deviations, lows, highs
        return list(map(cls, *(field.tolist() for field in fields)))

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count:
            return other
        count = self.count + other.count
        own, share = self.count / count, other.count / count
        between = sqrt(own * share)
        spread = hypot(
            sqrt(own) * self.deviation, sqrt(share) * other.deviation, between * self.mean - between * other.mean
        )
        mean = own * self.mean + share * other.mean
        return Moments(count, mean, spread, min(self.low, other.low), max(self.high, other.high))

    def distance(self, point: float) -> float:
        """The root of the numbers' mean squared distance from a point."""
        return hypot(self.deviation, self.mean - point)

    @property
    def is_constant(self) -> bool:
        """Whether the numbers differ by no more than rounding."""
        return self.count > 0 and self.high - self.low <= rounding_of(np.float64) * max(-self.low, self.high)

    def centre_and_scale(self) -> tuple[float, float]:
        return (self.low, abs(self.low) or 1.0) if self.is_constant else (self.mean, self.deviation or 1.0)

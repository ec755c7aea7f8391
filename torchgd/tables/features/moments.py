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
        if not len(values):
            return cls()
        low, high = float(values.min()), float(values.max())
        size = max(-low, high) or 1.0
        values = values / size  # so that squares neither overflow nor vanish
        mean = float(values.mean())
        values -= mean
        return cls(len(values), size * mean, size * sqrt(np.square(values, out=values).mean()), low, high)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        own, share = self.count / (count or 1), other.count / (count or 1)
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

"""The penalty on a linear model's weights. The bias is never penalised."""

from typing import NamedTuple

from torchgd.formulas.operations import Number, where


def soft_threshold(w: Number, threshold: Number) -> Number:
    """w, moved towards zero by the threshold, and no further than zero."""
    return where(w > threshold, w - threshold, where(w < -threshold, w + threshold, 0.0))


def proximal_step(w: Number, slope: Number, curvature: Number, l1: Number, l2: Number) -> Number:
    """The v that minimises slope·(v − w) + curvature/2·(v − w)² + l1·|v| + l2/2·v²."""
    return soft_threshold(curvature * w - slope, l1) / (curvature + l2)


class Penalty(NamedTuple):
    """The elastic net: strength·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²).

    Attributes:
        strength: a regressor's alpha, or 1/C for a classifier.
        positive: whether the weights are kept at or above zero.
    """

    strength: float
    l1_ratio: float = 0.0
    positive: bool = False

    @property
    def is_smooth(self) -> bool:
        """Whether it has no kink at zero."""
        return not (self.l1 or self.positive)

    @property
    def l1(self) -> float:
        return self.strength * self.l1_ratio

    @property
    def l2(self) -> float:
        return self.strength * (1 - self.l1_ratio)

    def value(self, w: Number) -> Number:
        """Each weight's share."""
        return self.l1 * abs(w) + 0.5 * self.l2 * w * w

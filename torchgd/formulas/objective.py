"""What a linear model's solver minimises."""

from typing import NamedTuple

from torchgd.formulas.losses import Loss
from torchgd.formulas.penalties import Penalty


class Objective(NamedTuple):
    """Σ cᵢ·loss(w·xᵢ + b, yᵢ) + penalty(w), where cᵢ is row i's weight.

    Attributes:
        intercept: whether there is a bias b.
    """

    loss: Loss
    penalty: Penalty
    intercept: bool = True

    @property
    def scale(self) -> float:
        """The factor with which it is reported. A classifier's objective is written penalty + C·Σ loss."""
        return 1 / self.penalty.strength if self.loss.takes_classes and self.penalty.strength else 1.0

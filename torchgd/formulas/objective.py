"""What a linear model's solver minimises, and when it has come near enough."""

from typing import NamedTuple

from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import Number, where
from torchgd.formulas.penalties import Penalty

EXACT = 1e-13  # a relative gap that rounding alone explains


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


def allowed_gap(value: Number, tol: Number, constant: Number, floor: Number) -> Number:
    """The most by which a fit may end above the optimum. `solvers.yardstick` says why.

    Args:
        value: the fit's objective.
        constant: the best constant model's; infinite to hold the gap against the objective alone.
        floor: the least that the gap is held against, for an optimum of zero.
    """
    wanted = wanted_gap(value, tol, constant, floor)
    return where(wanted > EXACT * value, wanted, EXACT * value)


def wanted_gap(value: Number, tol: Number, constant: Number, floor: Number) -> Number:
    """The same without the allowance for rounding. It is negative if no gain shows above that."""
    gain = constant - value - EXACT * value
    scale = where(value > floor, value, floor)
    return tol * where(gain < scale, gain, scale)

"""Judge a trial step, and choose a shorter one, from the objective and its slope at the step's two ends."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Vector

Mask: TypeAlias = NDArray[np.bool_]

ARMIJO = 1e-4  # the share of the promised decrease that a step must bring
WOLFE = 0.9  # the share of its first slope above which a step has ended too soon


class Trial(NamedTuple):
    """One step for each of several problems.

    Attributes:
        length: as a multiple of the direction.
        before, after: the objective's slope along the step, at its start and at its end.
        rise: of the objective.
    """

    length: Vector
    before: Vector
    after: Vector
    rise: Vector

    def is_acceptable(self, noise: Vector) -> Mask:
        """The objective is convex, so it has fallen if it is still falling, even where rounding noise hides that."""
        fell = (self.rise < ARMIJO * self.before) | (self.after <= 0)
        level = (np.abs(self.rise) <= noise) & (self.after <= -0.5 * self.before)
        return (fell | level) & np.isfinite(self.after)

    def is_still_steep(self) -> Mask:
        return self.after < WOLFE * self.before

    def shorter_length(self) -> Vector:
        """The lowest point, if the objective is straight at first and then a parabola, as when rows cross a margin."""
        length, before, after, rise = self
        curved = np.minimum(1, 2 * (rise - before) / (after - before))  # the share of the step that is the parabola
        share = 1 - curved - before * curved**2 / (2 * (rise - before))
        return length * np.where(np.isfinite(share), share.clip(1e-4, 0.7), 1e-2)

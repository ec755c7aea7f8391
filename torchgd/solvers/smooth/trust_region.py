"""A limit on each class's part of a softmax step.

Among hundreds of classes a few always step too far, and the line search would cut back all of them for that.
"""

from dataclasses import dataclass

import numpy as np

from torchgd.matrix.arrays import Floats
from torchgd.matrix.rows import Rows


@dataclass
class TrustRegion:
    """Its radius is a typical change in a class's scores.

    Attributes:
        is_binding: whether it shortened most classes' parts of the last step.
    """

    radius: float = 1.0
    is_binding: bool = False

    def after_move(self, slope_share: float) -> None:
        """Double the radius if it was what ended a step, which still had this share of its first slope."""
        if self.is_binding and slope_share > 0.5:
            self.radius *= 2

    def limited(self, step: Floats, rows: Rows) -> Floats:
        """The step, a model, with each class's part cut to the radius."""
        weights, bias = step[:, :-1], step[:, -1]
        variance = rows.outline.variance.astype(step.dtype)
        mean = (rows.outline.mean - rows.offset).astype(step.dtype)
        sizes = np.sqrt(np.square(weights) @ variance + np.square(weights @ mean + bias))
        self.is_binding = bool(2 * np.count_nonzero(sizes > self.radius) > len(sizes))
        return step * (self.radius / np.maximum(sizes, self.radius))[:, None]

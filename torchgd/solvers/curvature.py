"""The curvature that Newton's method, and any method like it, should assume at each row."""

from torchgd.formulas.losses import SQUARED, Loss
from torchgd.formulas.operations import Number, where


def bounded_curvature(loss: Loss, z: Number, y: Number, slopes: Number) -> Number:
    """The loss's curvature, raised where it is so small beside the slope that Newton's step would be far too long."""
    if loss.tied:  # softmax's |slope| is at least its p(1 − p), and much more only on rows that are far wrong
        return abs(slopes)
    assert loss.curvature
    curvature = loss.curvature(z, y)
    if loss.takes_classes or loss is SQUARED:
        return curvature
    # Where a loss is straight, as Huber's is far out: a tenth of that of the parabola with this value and slope.
    return where(curvature > 0, curvature, 0.05 * slopes * slopes / loss.value(z, y))

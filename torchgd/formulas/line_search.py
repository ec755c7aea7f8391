"""The search along a line of a convex objective: judge a trial step, and choose the next one.

It keeps a bracket, between the longest step that was too short and the shortest that was too long (Nocedal and Wright,
2006, section 3.5). Compiled code may call these formulas, and `solvers.line_search` has the loop round them.
"""

from math import inf
from typing import NamedTuple

ARMIJO = 1e-4  # the share of the promised decrease that a step must bring


class Trial(NamedTuple):
    """A step along the line. The line's start is `Trial(0, 0, slope)`.

    Attributes:
        length: as a multiple of the direction.
        rise: of the objective, from the start.
        slope: the objective's derivative by the length, at the step's end.
    """

    length: float
    rise: float
    slope: float


UNBOUNDED = Trial(inf, inf, inf)  # the bracket's far end, until a step has been too long


def is_too_long(start: Trial, trial: Trial, noise: float) -> bool:
    """Whether the step fails Armijo's condition. Where rounding `noise` hides the rise, the slope decides."""
    if not (abs(trial.rise) < inf and abs(trial.slope) < inf):
        return True
    if trial.slope <= 0:  # a convex function that is still falling has fallen
        return False
    if abs(trial.rise) <= noise:
        return trial.slope > -0.5 * start.slope
    return trial.rise >= ARMIJO * trial.length * start.slope


def is_too_short(start: Trial, trial: Trial, flatness: float) -> bool:
    """Whether the step ends on more than this share of the first slope, and so fails Wolfe's condition."""
    return trial.slope < flatness * start.slope


def next_length(short: Trial, long: Trial) -> float:
    """The lowest point in the bracket, if the objective is straight at first and then a parabola.

    It has that shape where rows cross a margin, and a plain parabola is a special case.
    """
    if long.length == inf:
        return 2 * short.length
    width = long.length - short.length
    bend = (long.slope - short.slope) * width
    above_tangent = long.rise - short.rise - short.slope * width
    if not 0 < bend < inf:  # an overflow
        return short.length + 0.01 * width
    curved = 2 * above_tangent / bend  # the share of the bracket that the parabola takes
    if 0 < curved < inf:
        share = max(0.0, 1 - curved) - min(curved, 1.0) ** 2 * short.slope * width / (2 * above_tangent)
    else:  # rounding has spoilt the rises
        share = -short.slope * width / bend
    # The bracket must shrink, though a first step may be far too long.
    least = 0.1 if short.length > 0 else 1e-4
    return short.length + width * min(max(share, least), 0.9)

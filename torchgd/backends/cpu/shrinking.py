"""Weight decay in time that follows a sparse batch's entries, and not the number of weights.

Under a proportional rule, decay multiplies every weight by one number at each step. So the weights are stored as
w/factor: the factor takes the decay, and a step without decay, at a rate divided by the factor, takes the rest.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.operands import Batches, Course
from torchgd.formulas.rules import Update

SMALLEST_FACTOR = 1e-6  # past it the stored weights are multiplied out, before they can overflow


def without_decay(update: Update | None, averaged: bool) -> Update | None:
    """The update that takes this one's place, if its decay can go into a factor."""
    if update and update.decay and update.rule.proportional and not averaged:
        return update._replace(decay=False)
    return None


def _part(course: Course, steps: slice) -> Course:
    settings = course.settings[steps] if len(course.settings) > 1 else course.settings
    return course._replace(t=course.t + steps.start, settings=settings, averaged=course.averaged + steps.start)


def shrinking_runs(
    courses: Sequence[Course], batches: Batches
) -> Iterator[tuple[Sequence[Course], Batches, NDArray[np.float64]]]:
    """Split a run of steps. Each piece comes with the factor before each of its steps, and after the last."""
    (weight, bias), steps = courses, len(batches.sizes)
    assert weight.update
    settings = np.broadcast_to(weight.settings, (steps, weight.settings.shape[1]))
    (shrinks,) = weight.update.apply(1.0, 0.0, (), 1, list(settings.T))  # what a step makes of a weight of 1
    usable, start = (shrinks > SMALLEST_FACTOR) & (shrinks <= 1), 0
    while start < steps:
        factors = np.cumprod(np.where(usable[start:], shrinks[start:], 0), dtype=float)
        count = int(np.count_nonzero(factors > SMALLEST_FACTOR))
        taken = slice(start, start + max(count, 1))
        if count:
            rates = settings[taken].copy()
            rates[:, 1] /= factors[:count]
            own = _part(weight, taken)._replace(update=without_decay(weight.update, False), settings=rates)
        else:  # a step that wipes out or flips the weights is taken as it is
            own, factors = _part(weight, taken), np.ones(1)
        piece = Batches(batches.order, batches.starts[taken], batches.sizes[taken])
        yield (own, _part(bias, taken)), piece, np.append(1.0, factors[: max(count, 1)])
        start = taken.stop

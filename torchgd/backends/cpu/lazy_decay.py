"""Lazy L2 decay: store the weights as scale × v, so that a sparse step touches only its own columns.

Under plain SGD, decay multiplies every weight by one number at each step. The scale takes that, and a step without
decay, at a rate divided by the scale, takes the rest (Bottou, "Stochastic gradient descent tricks").
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu.workspace import Workspace
from torchgd.backends.operands import Batches, TrainedParameter
from torchgd.formulas.rules import Update

SMALLEST_SCALE = 1e-6  # past it the scale is applied to the stored weights, before they can overflow
MOST_STEPS = 1 << 14  # in a piece, which keeps its tables in cache


def without_decay(update: Update | None, averaged: bool) -> Update | None:
    """The update that takes this one's place, if its decay can be lazy."""
    if update and update.decay and update.rule.proportional and not averaged:
        return update._replace(decay=False)
    return None


def _part(trained: TrainedParameter, steps: slice) -> TrainedParameter:
    settings = trained.settings[steps] if len(trained.settings) > 1 else trained.settings
    return trained._replace(t=trained.t + steps.start, settings=settings, averaged=trained.averaged + steps.start)


def pieces(
    parameters: Sequence[TrainedParameter], batches: Batches, stored: Workspace
) -> Iterator[tuple[Sequence[TrainedParameter], Batches, NDArray[np.float64]]]:
    """Split a run of steps. Each piece comes with the scale before each of its steps, and moves `stored`'s on."""
    (weight, bias), steps = parameters, len(batches.sizes)
    assert weight.update
    (shrinks,) = weight.update.apply(1.0, 0.0, (), 1, list(weight.settings.T))  # what a step makes of a weight of 1
    shrinks = np.broadcast_to(np.where((shrinks > 0) & (shrinks <= 1), shrinks, 0.0), steps)
    start = 0
    while start < steps:
        if stored.scale * shrinks[start] <= SMALLEST_SCALE:
            stored.apply_scale()
        scales = np.append(stored.scale, shrinks[start : start + MOST_STEPS]).cumprod()
        count = int(np.count_nonzero(scales[1:] > SMALLEST_SCALE))
        taken = slice(start, start + max(count, 1))
        own = _part(weight, taken)
        if count:  # or else the step wipes out or flips the weights, and is taken as it is
            decay, rate, *rest = own.settings.T
            rates = np.stack(np.broadcast_arrays(decay, rate / scales[1 : count + 1], *rest), 1)
            own = own._replace(update=without_decay(weight.update, False), settings=rates)
        yield (own, _part(bias, taken)), batches.part(taken.start, taken.stop), scales
        stored.scale, start = float(scales[count]), taken.stop

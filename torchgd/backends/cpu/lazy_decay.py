"""Weight decay in time that follows a sparse batch's entries, and not the number of weights.

Under a proportional rule, decay multiplies every weight by one number at each step. So the weights are stored as
w/factor: the factor takes the decay, and a step without decay, at a rate divided by the factor, takes the rest.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu.workspace import Workspace
from torchgd.backends.operands import Batches, TrainedParameter
from torchgd.formulas.rules import Update

SMALLEST_FACTOR = 1e-6  # past it the stored weights are multiplied out, before they can overflow
MOST_STEPS = 1 << 14  # in a piece, which keeps its tables in cache


def without_decay(update: Update | None, averaged: bool) -> Update | None:
    """The update that takes this one's place, if its decay can go into a factor."""
    if update and update.decay and update.rule.proportional and not averaged:
        return update._replace(decay=False)
    return None


def _part(trained: TrainedParameter, steps: slice) -> TrainedParameter:
    settings = trained.settings[steps] if len(trained.settings) > 1 else trained.settings
    return trained._replace(t=trained.t + steps.start, settings=settings, averaged=trained.averaged + steps.start)


def shrinking_runs(
    parameters: Sequence[TrainedParameter], batches: Batches, stored: Workspace
) -> Iterator[tuple[Sequence[TrainedParameter], Batches, NDArray[np.float64]]]:
    """Split a run of steps. Each piece comes with the factor before each of its steps, and moves `stored`'s on."""
    (weight, bias), steps = parameters, len(batches.sizes)
    assert weight.update
    (shrinks,) = weight.update.apply(1.0, 0.0, (), 1, list(weight.settings.T))  # what a step makes of a weight of 1
    shrinks = np.broadcast_to(np.where((shrinks > 0) & (shrinks <= 1), shrinks, 0.0), steps)
    start = 0
    while start < steps:
        if stored.factor * shrinks[start] <= SMALLEST_FACTOR:
            stored.multiply_out()
        factors = np.append(stored.factor, shrinks[start : start + MOST_STEPS]).cumprod()
        count = int(np.count_nonzero(factors[1:] > SMALLEST_FACTOR))
        taken = slice(start, start + max(count, 1))
        own = _part(weight, taken)
        if count:  # or else the step wipes out or flips the weights, and is taken as it is
            decay, rate, *rest = own.settings.T
            rates = np.stack(np.broadcast_arrays(decay, rate / factors[1 : count + 1], *rest), 1)
            own = own._replace(update=without_decay(weight.update, False), settings=rates)
        yield (own, _part(bias, taken)), Batches(batches.order, batches.starts[taken], batches.sizes[taken]), factors
        stored.factor, start = float(factors[count]), taken.stop

"""Huber's threshold, from the residuals' own robust scale (Huber, 1964; Holland and Welsch, 1977)."""

from collections.abc import Callable

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector, Weights
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Rows, Sums

# δ is 1.345 standard deviations, at which normal noise is fitted 95% as efficiently as by least squares. The median
# size of such noise is 0.6745 of them.
DEVIATIONS = 1.345
MEDIANS = DEVIATIONS / 0.6745
BINS_PER_OCTAVE = 64
LOWEST_OCTAVE, OCTAVES = -1075, 2100  # the range of float64
SETTLED = 0.02  # δ stays once a fit changes it by less than this share
MOST_ROUNDS, ROUND_ITERATIONS = 20, 50  # a fit that is cut short goes on in the next round
RECENT_RESIDUALS = 100  # the fewest that a stream's δ is taken from, once there are as many
# A stream's δ stays until the residuals ask for this factor more or less, as a new one restarts the optimizer.
# Measured: following every change is no more accurate, and takes a tenth longer.
DRIFT = 1.25


def _usual_residual(rows: Rows, found: Weights) -> float:
    """The median size of those that are not zero, from a histogram, which adds up over shards and ranks."""
    weights = np.ascontiguousarray(found[0].T)

    def histogram(block: Block) -> Sums:
        sizes = np.abs(block.scores(weights, found[1]) - block.targets())
        counted = block.weighted(1.0 * ((sizes > 0) & np.isfinite(sizes)))
        bins = (np.log2(np.where(counted, sizes, 1)) - LOWEST_OCTAVE) * BINS_PER_OCTAVE
        return [np.bincount(bins.astype(int).ravel(), counted.ravel(), OCTAVES * BINS_PER_OCTAVE + 1)]

    (counts,) = rows.sum(histogram)
    used = np.flatnonzero(counts > 0)  # few of the bins
    if not len(used):
        return 1.0
    below = counts[used].cumsum()
    middle = used[np.searchsorted(below, below[-1] / 2)]
    return float(2 ** ((middle + 0.5) / BINS_PER_OCTAVE + LOWEST_OCTAVE))


def _median_target(rows: Rows) -> Vector:
    y, weights = rows.first_targets()
    y = y if weights is None else y[weights > 0]
    return np.median(y.reshape(len(y), -1), axis=0).astype(float)


def with_threshold(
    objective: Objective, rows: Rows, fit: Callable[[Objective, Weights], Weights]
) -> tuple[Objective, Weights]:
    """Fit, measure the residuals, and fit again, until δ settles. Returns the objective with it, and the last fit."""
    found = np.zeros((rows.outputs, rows.features)), _median_target(rows) * objective.intercept
    first = delta = MEDIANS * _usual_residual(rows, found)
    for _ in range(MOST_ROUNDS):
        found = fit(objective._replace(loss=objective.loss.with_parameters(delta)), found)
        # Where most rows can be fitted exactly, δ would shrink for ever.
        before, delta = delta, max(MEDIANS * _usual_residual(rows, found), 1e-6 * first)
        if abs(delta - before) <= SETTLED * before:
            break
    return objective._replace(loss=objective.loss.with_parameters(delta)), found


class RunningThreshold:
    """δ for a stream, from the residuals of rows that the model has yet to train on. It falls as the model improves.

    Args:
        earlier, rows: the δ of the rows that were trained on already, if any, and their number.
    """

    def __init__(self, earlier: float | None, rows: float) -> None:
        self.delta = earlier or 1.0
        self._sizes = np.full(int(min(rows, RECENT_RESIDUALS)) if earlier else 0, self.delta / MEDIANS)

    def update(self, scores: Vector, targets: Vector) -> None:
        new = np.abs(scores - targets)[scores != targets]
        self._sizes = np.append(self._sizes, new)[-max(len(new), RECENT_RESIDUALS) :]
        if len(new):
            # After rows that were fitted exactly, a target in units of δ must still be within float32's range.
            wanted = max(MEDIANS * float(np.median(self._sizes)), 1e-30 * float(np.abs(targets).max()))
            if not 1 / DRIFT < wanted / self.delta < DRIFT:
                self.delta = wanted

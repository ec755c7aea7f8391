"""Sequential minimal optimisation (SMO): solve a small SVM dual by changing two coefficients at a time.

The two are chosen as in LIBSVM, by the second-order rule of Fan, Chen and Lin (2005).
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.runtime.jit.loops import bits, entry, inner

# Compilers vectorise the maximum of integers, but not a search for its position. So the position goes into the lowest
# bits of each number, which changes it by under a part in a billion.
POSITION = (1 << 20) - 1
NOTHING = np.iinfo(np.int64).min


class Subproblem(NamedTuple):
    """The dual over some rows of a two-class SVM, while the other rows' coefficients stay fixed.

    Maximise Σ βy − ½ βᵀKβ, where β = αy, with lower ≤ β ≤ upper and Σβ unchanged. The slope for one β is its row's
    residual. At the optimum, no row whose β can rise has a larger residual than a row whose β can fall.
    """

    K: Floats
    beta: Vector
    residuals: Vector  # y − Σ βK: the target minus the score without its bias
    lower: Vector
    upper: Vector

    def undecided(self) -> Indices:
        """The rows that break that condition together with some other row."""
        rising = np.where(self.beta < self.upper, self.residuals, -np.inf)
        falling = np.where(self.beta > self.lower, self.residuals, np.inf)
        return np.flatnonzero((rising >= falling.min()) | (falling <= rising.max()))


@inner
def _key(number: float, position: int) -> int:
    """An integer that sorts as the number does, and ends in the position."""
    pattern = bits(number)
    return (pattern ^ ((pattern >> 63) & ~NOTHING)) & ~POSITION | position


@entry
def take_steps(problem: Subproblem, diagonal: Floats, precision: float, steps: int) -> bool:
    """Improve β and the residuals in place. Returns whether they reached the optimum, to `precision` in margins."""
    K, beta, residuals, lower, upper = problem
    i, j, step, top = 0, 0, 0.0, 0.0
    for done in range(steps + 1):
        # Apply the last step to the residuals, and find i: the largest residual whose β can rise.
        best, raised, lowered = NOTHING, K[i], K[j]
        for k in range(len(beta)):
            residual = residuals[k] - step * (np.float64(raised[k]) - lowered[k])
            residuals[k] = residual
            best = max(best, _key(residual - top, k) if beta[k] < upper[k] else NOTHING)
        if best == NOTHING or done == steps:
            return best == NOTHING
        i = best & POSITION

        # Find j: among the rows whose β can fall, the one with which i gains the most.
        best, widest, top, raised = 0, 0, residuals[i], K[i]
        flattest = 1e-12 * abs(diagonal[i]) + 1e-100  # stands in for the curvature between equal rows, which is 0
        for k in range(len(beta)):
            slope = top - residuals[k]
            slope = slope if (slope > 0) & (beta[k] > lower[k]) else 0.0
            curvature = np.float64(diagonal[i]) + diagonal[k] - 2 * np.float64(raised[k])
            gain = slope * slope / (curvature if curvature > flattest else flattest)
            best, widest = max(best, bits(gain) & ~POSITION | k), max(widest, bits(slope))
        if widest <= bits(precision):
            return True
        j = best & POSITION

        curvature = max(np.float64(diagonal[i]) + diagonal[j] - 2 * np.float64(raised[j]), flattest)
        room_above, room_below = upper[i] - beta[i], beta[j] - lower[j]
        step = min((top - residuals[j]) / curvature, room_above, room_below)
        beta[i] = upper[i] if step == room_above else beta[i] + step
        beta[j] = lower[j] if step == room_below else beta[j] - step
    return False

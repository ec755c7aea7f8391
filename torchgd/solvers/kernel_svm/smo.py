"""Sequential minimal optimisation (SMO): solve a small SVM dual by changing two coefficients at a time.

The two are chosen as in LIBSVM, by the second-order rule of Fan, Chen and Lin (2005).
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.runtime.jit.loops import bits, entry, inner

# Compilers vectorise the maximum of integers, but not a search for its position. So the position goes into the lowest
# bits of each number, which changes it by under a part in a billion.
POSITION_BITS = (1 << 20) - 1
ALL_BUT_SIGN = np.iinfo(np.int64).max
NO_ROW = np.iinfo(np.int64).min  # below the key of any row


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
    flipped = (pattern >> 63) & ALL_BUT_SIGN  # the bits of negative numbers sort in reverse
    return (pattern ^ flipped) & ~POSITION_BITS | position


@entry
def take_steps(problem: Subproblem, diagonal: Floats, precision: float, steps: int) -> bool:
    """Improve β and the residuals in place. Returns whether they reached the optimum, to `precision` in margins."""
    K, beta, residuals, lower, upper = problem
    i, j = 0, 0  # the rows whose β the last step raised and lowered
    step = 0.0
    highest = 0.0  # row i's residual
    for done in range(steps + 1):
        # Apply the last step to the residuals, and find i: the largest residual whose β can rise.
        best = NO_ROW
        K_i, K_j = K[i], K[j]
        for k in range(len(beta)):
            residual = residuals[k] - step * (np.float64(K_i[k]) - K_j[k])
            residuals[k] = residual
            # Less the last highest, so that the digits which the key drops are those of a small number.
            best = max(best, _key(residual - highest, k) if beta[k] < upper[k] else NO_ROW)
        if best == NO_ROW:
            return True
        if done == steps:
            return False
        i = best & POSITION_BITS
        highest = residuals[i]
        K_i = K[i]

        # Find j: among the rows whose β can fall, the one with which i gains the most. No slope or gain is negative,
        # so their bits sort as they do.
        best = 0
        steepest = 0
        least_curvature = 1e-12 * abs(diagonal[i]) + 1e-100  # stands in for that between equal rows, which is 0
        for k in range(len(beta)):
            slope = highest - residuals[k]
            slope = slope if (slope > 0) & (beta[k] > lower[k]) else 0.0
            curvature = np.float64(diagonal[i]) + diagonal[k] - 2 * np.float64(K_i[k])
            gain = slope * slope / (curvature if curvature > least_curvature else least_curvature)
            best = max(best, bits(gain) & ~POSITION_BITS | k)
            steepest = max(steepest, bits(slope))
        if steepest <= bits(precision):
            return True
        j = best & POSITION_BITS

        # Newton's step along that pair, cut short at the first bound.
        curvature = max(np.float64(diagonal[i]) + diagonal[j] - 2 * np.float64(K_i[j]), least_curvature)
        room_above = upper[i] - beta[i]
        room_below = beta[j] - lower[j]
        step = min((highest - residuals[j]) / curvature, room_above, room_below)
        beta[i] = upper[i] if step == room_above else beta[i] + step
        beta[j] = lower[j] if step == room_below else beta[j] - step
    return False

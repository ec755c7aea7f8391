"""Turning a classifier's scores into probabilities: softmax(scale·scores + offsets).

For two classes this is Platt's method, and without offsets it is temperature scaling. The offsets are a multiple of the
classes' log-frequencies, so there are two numbers to fit however many classes there are, and a few rows suffice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchgd.matrix.arrays import Indices, Vector

NEWTON_STEPS = 50
SETTLED = 1e-7  # of the log loss left to gain, as a share of it
FARTHEST = 10  # times the median: larger scores count as only so large, or one wild row would decide the scale
WORTH_OFFSETS = 0.01  # the share of the log loss that they must save


@dataclass(frozen=True, eq=False)
class Calibration:
    """Without offsets, the likeliest class is always the predicted one."""

    scale: float
    offsets: Vector | None = None

    def log_probabilities(self, scores: Vector) -> Vector:
        """From scores (rows, classes)."""
        logits = self.scale * scores
        if self.offsets is not None:
            logits += self.offsets
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        return logits


def in_turns(calibrations: Sequence[Calibration], scores: Vector, first_row: int) -> Vector | None:
    """The log-probabilities, with row i's from calibration i mod their number. None if there are none."""
    log_probabilities = np.empty_like(scores)
    for turn, calibration in enumerate(calibrations):
        rows = slice((turn - first_row) % len(calibrations), None, len(calibrations))
        log_probabilities[rows] = calibration.log_probabilities(scores[rows])
    return log_probabilities if calibrations else None


class Calibrator:
    """Fits a calibration to held-out rows, and to subsets of them.

    Args:
        scores, y: of the held-out rows.
        sizes: how many training rows each class had.
    """

    def __init__(self, scores: Vector, y: Indices, sizes: Indices) -> None:
        scores = np.asfortranarray(scores - scores.mean(1, keepdims=True))  # sums over a few classes are quicker so
        lengths = np.abs(scores).max(1, keepdims=True)
        self._unit = float(np.median(lengths) or lengths.mean() or 1)
        self._scores, self._y = scores / np.maximum(self._unit, lengths / FARTHEST), y
        frequencies = np.log(sizes + 1.0) if len(sizes) > 2 else np.array([0.0, 1.0])
        self._direction = frequencies - frequencies.mean()

        rows = np.arange(len(y))
        self._fitted, loss = self._newton(rows, np.ones(1))
        with_offsets, lower = self._newton(rows, np.append(self._fitted, 0))
        # Offsets let the likeliest class differ from the prediction, so they must gain more than chance would (by the
        # Bayesian information criterion), and enough to matter.
        if loss - lower > max(np.log(len(y)) / (2 * len(y)), WORTH_OFFSETS * loss):
            self._fitted = with_offsets

    def fitted(self, rows: Indices | None = None) -> Calibration:
        """The calibration of all the rows, or of these."""
        scale, *shift = self._fitted if rows is None or not len(rows) else self._newton(rows, self._fitted)[0]
        return Calibration(float(scale / self._unit), shift[0] * self._direction if shift else None)

    def _newton(self, rows: Indices, point: Vector) -> tuple[Vector, float]:
        """Minimise the mean log loss over the scale, and the offsets' factor if `point` has one."""
        scores, y, direction = self._scores.T[:, rows].T, self._y[rows], self._direction
        # As in Platt's method, one row in n + 2 is taken to be wrong, so that n right ones do not imply certainty.
        doubt = 1 / (len(y) + 2)
        true = np.array([scores[np.arange(len(y)), y].mean(), direction[y].mean()])[: len(point)]
        wanted = true * (1 - doubt * len(direction) / (len(direction) - 1))

        def evaluate(point: Vector) -> tuple[float, Vector, Vector]:
            logits = point[0] * scores + point[1:].sum() * direction
            top = logits.max(1)
            shares = np.exp(np.subtract(logits, top[:, None], out=logits), out=logits)
            totals = shares.sum(1)
            shares /= totals[:, None]
            weighted = shares * scores
            means, mixed = np.array([weighted.sum(1), shares @ direction]), weighted.sum(0) @ direction
            squares = [[np.einsum("ij,ij->", weighted, scores), mixed], [mixed, shares.sum(0) @ direction**2]]
            hessian, used = (squares - means @ means.T) / len(y), slice(len(point))
            value = float(np.mean(top + np.log(totals)) - point @ wanted)
            return value, means.mean(1)[used] - wanted, hessian[used, used]

        value, gradient, hessian = evaluate(point)
        length = 1.0
        for _ in range(NEWTON_STEPS):
            step = -length * np.linalg.lstsq(hessian, gradient)[0]
            if -step @ gradient < SETTLED * value:
                break
            # The scale stays positive, so that the probabilities rank the rows as the scores do.
            if point[0] + step[0] > 0 and (trial := evaluate(point + step))[0] < value:
                point, length, (value, gradient, hessian) = point + step, min(1.0, 2 * length), trial
            else:
                length /= 4
        return point, value

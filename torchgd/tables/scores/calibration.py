"""Turning a classifier's scores into probabilities: softmax(scale·scores + offsets).

For two classes this is Platt's method, and without offsets it is temperature scaling. The offsets are fitted as a
multiple of the classes' log-frequencies: two numbers however many classes there are, so that a few rows suffice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Indices, Vector

CALIBRATION_ROWS = 10_000  # ample for two parameters, even with a class of 1%
MOST_STEPS = 50
SETTLED = 1e-7  # of the log loss left to gain, as a share of it
FARTHEST = 10  # times the median: larger scores count as only so large, or one wild row would decide the scale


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


def cross_validated_log_probabilities(
    calibrations: Sequence[Calibration], scores: Vector, first_row: int
) -> Vector | None:
    """Row i's come from calibration i mod their number, which was fitted without it. None if there are none."""
    if not calibrations:
        return None
    log_probabilities = np.empty_like(scores)
    for fold, calibration in enumerate(calibrations):
        rows = slice((fold - first_row) % len(calibrations), None, len(calibrations))
        log_probabilities[rows] = calibration.log_probabilities(scores[rows])
    return log_probabilities


class ScoredRows(NamedTuple):
    """A model's scores (rows, classes) for a sample of rows, and their classes."""

    scores: Vector
    y: Indices

    def weights(self, sizes: Indices) -> Vector:
        """They add up to 1, and give each class of the sample the share that it has in `sizes`."""
        weights = (sizes / np.maximum(np.bincount(self.y, minlength=len(sizes)), 1))[self.y]
        return weights / weights.sum()

    def log_loss(self, calibration: Calibration, sizes: Indices) -> float:
        return float(-self.weights(sizes) @ calibration.log_probabilities(self.scores)[np.arange(len(self.y)), self.y])

    def mean_probabilities(self, calibration: Calibration, sizes: Indices) -> Vector:
        return self.weights(sizes) @ np.exp(calibration.log_probabilities(self.scores))

    def separation(self, calibration: Calibration, sizes: Indices) -> Vector:
        """For each class, its mean probability in its own rows less that in the others (Tjur's R²); or else NaN."""
        probabilities = np.exp(calibration.log_probabilities(self.scores))
        weights = self.weights(sizes)
        shares = np.bincount(self.y, weights, len(sizes))
        in_own = np.bincount(self.y, weights * probabilities[np.arange(len(self.y)), self.y], len(sizes))
        with np.errstate(invalid="ignore", divide="ignore"):
            return in_own / shares - (weights @ probabilities - in_own) / (1 - shares)


class Calibrator:
    """Fits a calibration to held-out rows, and to subsets of them.

    Args:
        sizes: how many rows of the whole file each class has. The held-out rows are weighted to match.
    """

    def __init__(self, held: ScoredRows, sizes: Indices) -> None:
        scores = np.asfortranarray(held.scores - held.scores.mean(1, keepdims=True))  # for quick sums over few classes
        lengths = np.abs(scores).max(1, keepdims=True)
        self._unit = float(np.median(lengths) or lengths.mean() or 1)
        self._scores = scores / np.maximum(self._unit, lengths / FARTHEST)
        self._y = held.y
        self._weights = held.weights(sizes)
        frequencies = np.log(sizes + 1.0) if len(sizes) > 2 else np.array([0.0, 1.0])
        self._direction = frequencies - frequencies.mean()

        rows = np.arange(len(held.y))
        self._fitted, loss = self._newton(rows, np.ones(1))
        with_offsets, loss_with_offsets = self._newton(rows, np.append(self._fitted, 0))
        count = 1 / self._weights.min()  # the sample stands for as many rows as its best sampled class implies
        # Offsets let the likeliest class differ from the prediction, so they must gain more than chance would. For two
        # classes they set the shares exactly, and Akaike's criterion is enough. For more it is the Bayesian one.
        by_chance = self._design_effect(count / sizes.sum()) if len(sizes) == 2 else np.log(count) / 2
        if count * (loss - loss_with_offsets) > by_chance:
            self._fitted = with_offsets

    def _design_effect(self, share_of_file: float) -> float:
        """The share of an offset's variance that is left when the two classes' shares come from the whole file."""
        probabilities = np.exp(Calibration(self._fitted[0]).log_probabilities(self._scores))[:, 1]
        errors = self._y - probabilities
        class_means = np.bincount(self._y, errors)[self._y] / np.bincount(self._y)[self._y]
        between_classes = self._weights @ np.square(class_means) / (self._weights @ np.square(errors))
        return float(1 - between_classes * max(0, 1 - share_of_file))

    def fitted(self, rows: Indices | None = None) -> Calibration:
        """The calibration of all the rows, or of these."""
        point = self._fitted
        if rows is not None and len(rows):
            point, _ = self._newton(rows, point)
        offsets = point[1] * self._direction if len(point) == 2 else None
        return Calibration(float(point[0] / self._unit), offsets)

    def _newton(self, rows: Indices, point: Vector) -> tuple[Vector, float]:
        """Minimise the mean log loss over the scale, and the offsets' factor if `point` has one."""
        scores = self._scores.T[:, rows].T  # still in Fortran order
        y = self._y[rows]
        direction = self._direction
        weights = self._weights[rows] / self._weights[rows].sum()
        used = slice(len(point))
        # As in Platt's method, one row in n + 2 is taken to be wrong, so that n right ones do not imply certainty.
        label_smoothing = 1 / (1 / weights.min() + 2)
        of_true_class = np.array([scores[np.arange(len(y)), y], direction[y]])[used] @ weights
        of_targets = of_true_class * (1 - label_smoothing * len(direction) / (len(direction) - 1))

        def evaluate(point: Vector) -> tuple[float, Vector, Vector]:
            """The loss, its gradient and its Hessian."""
            logits = point[0] * scores + point[1:].sum() * direction
            top = logits.max(1)
            probabilities = np.exp(np.subtract(logits, top[:, None], out=logits), out=logits)
            totals = probabilities.sum(1)
            probabilities /= totals[:, None]
            products = probabilities * scores
            means = np.array([products.sum(1), probabilities @ direction])
            mixed = weights @ products @ direction
            squares = [[(weights @ (products * scores)).sum(), mixed], [mixed, weights @ probabilities @ direction**2]]
            hessian = squares - (means * weights) @ means.T
            value = float(weights @ (top + np.log(totals)) - point @ of_targets)
            return value, (means @ weights)[used] - of_targets, hessian[used, used]

        value, gradient, hessian = evaluate(point)
        length = 1.0
        for _ in range(MOST_STEPS):
            step = -length * np.linalg.lstsq(hessian, gradient)[0]
            if -step @ gradient < SETTLED * value:
                break
            # The scale stays positive, so that the probabilities rank the rows as the scores do.
            trial = evaluate(point + step) if point[0] + step[0] > 0 else None
            if trial is not None and trial[0] < value:
                point = point + step
                value, gradient, hessian = trial
                length = min(1.0, 2 * length)
            else:
                length /= 4
        return point, value


def with_class_shares(calibration: Calibration, seen: ScoredRows, sizes: Indices, optimism: float) -> Calibration:
    """The calibration, with offsets moved if need be so that each class's mean probability is its share of the file.

    A calibration comes from one model and a few groups or the latest days, and is then given to another model.

    Args:
        seen: the final model's scores for a sample of all the rows.
        optimism: how much more `separation` it has on rows that it was trained on than on new ones. Of that, either
            a class's own rows or the others may have all, so the mean over `seen` may rightly be that far off.
    """
    counts = np.bincount(seen.y, minlength=len(sizes))
    is_sampled = counts > 0  # of very many classes, some may not be
    shares = np.bincount(seen.y, seen.weights(sizes), len(sizes))
    means = seen.mean_probabilities(calibration, sizes)
    wanted = np.where(is_sampled, means.clip(shares - (1 - shares) * optimism, shares + shares * optimism), means)
    wanted /= wanted.sum()

    def distance(means: Vector) -> float:
        """Pearson's χ² over its degrees of freedom: at 1, as far as chance moves the shares of so many rows."""
        errors = (means - wanted)[is_sampled] / shares[is_sampled]
        return float(counts[is_sampled] @ np.square(errors)) / (len(sizes) - 1)

    if distance(means) <= 1:
        return calibration
    offsets = np.zeros(len(sizes)) if calibration.offsets is None else calibration.offsets
    tiny = np.finfo(float).eps
    for _ in range(MOST_STEPS):  # of iterative scaling
        offsets = offsets + np.log((wanted + tiny) / (means + tiny))
        means = seen.mean_probabilities(Calibration(calibration.scale, offsets), sizes)
        if distance(means) < 0.1**2:
            break
    return Calibration(calibration.scale, offsets - offsets.mean())

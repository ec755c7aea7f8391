"""How good a model's predictions are, beside guessing, from totals that do not grow with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.classes import has_rare_class, positive_class
from torchgd.tables.features.moments import Moments
from torchgd.tables.scores.calibration import Calibration
from torchgd.tables.scores.ranking import Ranking

TOP = 3
WORST_LOG_LOSS = -np.log(np.finfo(float).eps)  # of one row, as in scikit-learn


@dataclass(frozen=True)
class RegressionScore:
    """The scores of two sets of rows add up to that of both.

    Attributes:
        errors: of their sizes, without signs.
        targets: of the true values.
    """

    targets: Moments = field(default_factory=Moments)
    errors: Moments = field(default_factory=Moments)

    @classmethod
    def of(cls, y: Vector, predicted: Vector) -> Self:
        return cls(Moments.of(y), Moments.of(np.abs(predicted - y)))

    @property
    def rows(self) -> int:
        return self.targets.count

    def __add__(self, other: Self) -> "RegressionScore":
        return RegressionScore(self.targets + other.targets, self.errors + other.errors)

    def figures(self, guess: float | None = None) -> dict[str, Any]:
        """What --json prints. The baseline always says `guess`, by default these rows' mean."""
        guess = self.targets.mean if guess is None else guess
        baseline = {"guess": guess, **self._closeness(self.targets.distance(guess))}
        return {**self._closeness(self.errors.distance(0)), "mae": self.errors.mean, "baseline": baseline}

    def _closeness(self, rmse: float) -> dict[str, float | None]:
        """R² is None where the targets do not vary."""
        targets = self.targets
        r2 = 1 - (rmse / targets.deviation) ** 2 if targets.low < targets.high else None
        return {"r2": r2, "rmse": rmse}


@dataclass(frozen=True)
class ClassScore:
    """The scores of two sets of rows add up to that of both.

    Attributes:
        counts: for each class, the rows that have it, those predicted to, and those that are both.
        in_top: the rows whose class is among the three best scores.
        log_loss: summed over the rows of known classes; NaN without probabilities.
        ranking: for two classes.
    """

    classes: Sequence[str]
    rows: int = 0
    counts: Any = 0
    in_top: int = 0
    log_loss: float = 0.0
    ranking: Ranking = field(default_factory=Ranking)

    @classmethod
    def of(cls, classes: Sequence[str], y: Indices, scores: Vector, log_probabilities: Vector | None) -> Self:
        """y holds indices into `classes`, with −1 for any other label. The arrays have a column for each class."""
        predicted = scores.argmax(1)
        known = np.flatnonzero(y >= 0)
        counts = [np.bincount(part, minlength=len(classes)) for part in (y[known], predicted, y[y == predicted])]
        in_top = 0
        log_loss = np.nan
        ranking = Ranking()
        if len(classes) > TOP:
            as_high = np.count_nonzero(scores >= scores[np.arange(len(y)), y, None], axis=1)
            in_top = int(np.count_nonzero(((as_high <= TOP) | (y == predicted))[known]))
        if log_probabilities is not None:
            log_loss = float(np.minimum(-log_probabilities[known, y[known]], WORST_LOG_LOSS).sum())
        if len(classes) == 2:
            ranking = Ranking.of((scores[known, 1] - scores[known, 0]) / 2, y[known])
        return cls(classes, len(y), np.stack(counts), in_top, log_loss, ranking)

    def __add__(self, other: Self) -> "ClassScore":
        return ClassScore(
            classes=self.classes,
            rows=self.rows + other.rows,
            counts=self.counts + other.counts,
            in_top=self.in_top + other.in_top,
            log_loss=self.log_loss + other.log_loss,
            ranking=self.ranking + other.ranking,
        )

    def figures(self, guess: float | None = None, calibration: Calibration | None = None) -> dict[str, Any]:
        """What --json prints.

        Args:
            guess: the index of the class that the baseline always says; by default these rows' commonest.
            calibration: to give the thresholds as probabilities too.
        """
        actual, predicted, right = self.counts
        commonest = int(actual.argmax() if guess is None else guess)
        known = max(1, actual.sum())
        precision = right / np.maximum(predicted, 1)
        recall = right / np.maximum(actual, 1)
        f1 = 2 * right / np.maximum(predicted + actual, 1)
        figures: dict[str, Any] = {"accuracy": right.sum() / self.rows, "balanced_accuracy": recall[actual > 0].mean()}
        baseline = {"accuracy": actual[commonest] / self.rows}
        baseline["balanced_accuracy"] = 1 / np.count_nonzero(actual) if actual[commonest] else 0
        if len(self.classes) > TOP:
            figures["top_3_accuracy"] = self.in_top / self.rows
            baseline["top_3_accuracy"] = np.sort(actual)[-TOP:].sum() / self.rows
        if not np.isnan(self.log_loss):
            shares = actual[actual > 0] / known
            figures["log_loss"] = self.log_loss / known
            baseline["log_loss"] = abs(shares @ np.log(shares))  # the classes' entropy
        figures = {name: float(value) for name, value in figures.items()}
        if len(self.classes) == 2 and actual.all():
            figures |= self._ranking_figures(calibration)
            baseline |= {"roc_auc": 0.5, "average_precision": actual[positive_class(actual)] / known}
        columns = zip(self.classes, precision.tolist(), recall.tolist(), f1.tolist(), actual.tolist(), strict=True)
        return {
            **figures,
            "rare_class": has_rare_class(actual),
            "baseline": {"guess": self.classes[commonest], **{name: float(value) for name, value in baseline.items()}},
            "classes": [dict(zip(("class", "precision", "recall", "f1", "rows"), row, strict=True)) for row in columns],
        }

    def _ranking_figures(self, calibration: Calibration | None) -> dict[str, Any]:
        positive, ranking = self._positive_ranking()
        thresholds = ranking.thresholds()
        if calibration:
            for point in thresholds:
                point["probability"] = float(_probability(calibration, positive, np.array([point["score"]]))[0])
        return {
            "roc_auc": ranking.roc_auc(),
            "average_precision": ranking.average_precision(),
            "positive_class": self.classes[positive],
            "thresholds": thresholds,
        }

    def _positive_ranking(self) -> tuple[int, Ranking]:
        positive = positive_class(self.counts[0])
        ranking = self.ranking if positive == 1 else self.ranking.flipped()
        return positive, ranking

    def curve_rows(
        self, calibration: Calibration | None, most: int = 100_000
    ) -> tuple[NDArray[np.bool_], Vector] | None:
        """For a precision-recall curve: whether each row is positive, and its probability or else its score."""
        if not len(self.ranking.scores):
            return None
        positive, ranking = self._positive_ranking()
        is_positive, scores = ranking.rows(most)
        if calibration:
            scores = _probability(calibration, positive, scores)
        return is_positive, scores


def _probability(calibration: Calibration, positive: int, scores: Vector) -> Vector:
    """Of the positive class, from its scores."""
    both = np.array([-scores, scores] if positive else [scores, -scores]).T
    return np.exp(calibration.log_probabilities(both)[:, positive])


Score = ClassScore | RegressionScore

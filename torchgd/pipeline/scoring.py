"""How good a model's predictions are, beside guessing, from totals that do not grow with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.data.features.moments import Moments


@dataclass(frozen=True)
class Score:
    """The scores of two sets of rows add up to that of both.

    Attributes:
        counts: for each class, the rows that have it, those predicted to, and those that are both.
        targets, errors: for a number, those of its values and of the predictions' errors.
    """

    classes: Sequence[str] | None
    rows: int = 0
    counts: Any = 0
    targets: Moments = field(default_factory=Moments)
    errors: Moments = field(default_factory=Moments)

    @classmethod
    def of(cls, classes: Sequence[str] | None, y: NDArray[Any], predicted: NDArray[Any]) -> Self:
        """y holds numbers, or indices into `classes` with −1 for any other label."""
        if classes is None:
            return cls(None, len(y), 0, Moments.of(y), Moments.of(predicted - y))
        counts = [np.bincount(part, minlength=len(classes)) for part in (y[y >= 0], predicted, y[y == predicted])]
        return cls(classes, len(y), np.stack(counts))

    def __add__(self, other: "Score") -> "Score":
        totals = self.counts + other.counts, self.targets + other.targets, self.errors + other.errors
        return Score(self.classes, self.rows + other.rows, *totals)

    def figures(self, guess: float | None = None) -> dict[str, Any]:
        """What --json prints; nothing if there are no rows.

        Args:
            guess: the baseline's number or class index. By default, these rows' mean or commonest class.
        """
        if not self.rows:
            return {}
        if self.classes is None:
            guess = self.targets.mean if guess is None else guess
            baseline = {"guess": guess, **self._closeness(self.targets.distance(guess))}
            return {"rows": self.rows, **self._closeness(self.errors.distance(0)), "baseline": baseline}
        actual, predicted, right = self.counts
        commonest = int(actual.argmax() if guess is None else guess)
        shares = right / np.maximum([predicted, actual, (predicted + actual) / 2], 0.5)
        return {
            "rows": self.rows,
            "accuracy": float(right.sum() / self.rows),
            "baseline": {"guess": self.classes[commonest], "accuracy": float(actual[commonest] / self.rows)},
            "classes": [
                {"class": name, "precision": precision, "recall": recall, "f1": f1, "rows": rows}
                for name, precision, recall, f1, rows in zip(
                    self.classes, *shares.tolist(), actual.tolist(), strict=True
                )
            ],
        }

    def _closeness(self, rmse: float) -> dict[str, float | None]:
        """R² is None where the targets do not vary."""
        targets = self.targets
        return {"r2": 1 - (rmse / targets.deviation) ** 2 if targets.low < targets.high else None, "rmse": rmse}

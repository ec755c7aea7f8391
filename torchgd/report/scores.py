"""How good a model's predictions are, beside guessing, and which features drive them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics


def score(
    y: NDArray[Any], predicted: NDArray[Any], seen: NDArray[Any], classes: Sequence[str] | None
) -> dict[str, Any]:
    """The figures that --json prints.

    Args:
        y: numbers, or indices into `classes` with −1 for any other label.
        seen: the targets whose commonest class or mean is the baseline's guess.
    """
    if classes is None:
        baseline = _errors(y, np.full(len(y), seen.mean()))
        return {"rows": len(y), **_errors(y, predicted), "baseline": {"guess": float(seen.mean()), **baseline}}
    commonest = int(np.bincount(seen[seen >= 0]).argmax())
    figures = metrics.precision_recall_fscore_support(y, predicted, labels=range(len(classes)), zero_division=0)
    return {
        "rows": len(y),
        "accuracy": float(np.mean(y == predicted)),
        "baseline": {"guess": classes[commonest], "accuracy": float(np.mean(y == commonest))},
        "classes": [
            {"class": name, "precision": float(precision), "recall": float(recall), "f1": float(f1), "rows": int(rows)}
            for name, precision, recall, f1, rows in zip(classes, *figures, strict=True)
        ],
    }


def _errors(y: NDArray[Any], predicted: NDArray[Any]) -> dict[str, float | None]:
    """R² is None where the targets do not vary."""
    return {
        "r2": float(metrics.r2_score(y, predicted)) if np.ptp(y) else None,
        "rmse": float(metrics.root_mean_squared_error(y, predicted)),
    }


def influential(
    weights: NDArray[np.floating],
    steps: NDArray[np.floating],
    classes: Sequence[str] | None,
    name: Callable[[int], str],
) -> list[dict[str, Any]]:
    """The features that move a linear model's scores most: by "effect", their weight times their usual step.

    For classes, those that speak most for each one. For a number, those that move it most either way.
    """
    weights = np.atleast_2d(weights)
    if classes and len(weights) == 1:
        weights = np.concatenate([-weights, weights])
    found = []
    labels: Sequence[str | None] = classes or (None,)
    for label, row in zip(labels, weights, strict=True):
        effects = row * steps
        sizes, count = (effects, 5) if classes else (np.abs(effects), 10)
        largest = np.argpartition(-sizes, min(count, len(sizes) - 1))[:count]
        for index in sorted(largest[sizes[largest] > 0], key=lambda index: -sizes[index]):
            found.append({"class": label, "feature": name(int(index)), "effect": float(effects[index])})
    return found

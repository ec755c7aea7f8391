"""Which features drive a model's predictions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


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

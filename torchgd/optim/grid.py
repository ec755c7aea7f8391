"""Grid search: evaluate a function everywhere on a grid, and optionally again on the cells around the best point."""

from collections.abc import Callable, Sequence
from math import inf, log10
from operator import index
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

MAX_EVALUATIONS = 10**9
CHUNK_POINTS = 1 << 16


class GridTooLarge(ValueError):
    """The grid has more points than may be evaluated."""


class GridResult(NamedTuple):
    """The lowest point that was found, the function's value there, and the number of points tried."""

    point: Tensor
    loss: float
    evaluations: int


def grid_search(
    function: Callable[[Tensor], Tensor | ArrayLike],
    bounds: Sequence[tuple[float, float]],
    points: int = 100,
    zooms: int = 0,
    *,
    max_evaluations: int = MAX_EVALUATIONS,
    chunk: int = CHUNK_POINTS,
) -> GridResult:
    """Minimise a function over a box. A point where it is not finite is never chosen.

    Args:
        function: maps float64 points (n, dimensions) to n values. `LossSurface` makes one of a linear model.
        bounds: the lowest and highest value on each axis.
        points: on each axis, both ends included.
        zooms: how often to search again between the best point's neighbours.
        max_evaluations: a larger search is refused before it starts.
        chunk: the most points in one call of the function.

    Example:
        >>> found = grid_search(lambda p: (p - 0.123).abs().sum(1), [(-1, 1)], points=11, zooms=5)
        >>> round(found.point.item(), 3), found.evaluations
        (0.123, 66)
    """
    box = np.array(bounds, dtype=float)
    holds_pairs = box.ndim == 2 and box.shape[1] == 2 and len(box) > 0
    if not (holds_pairs and np.isfinite(box).all() and (np.diff(box) >= 0).all()):
        raise ValueError("bounds must hold a pair of finite numbers (lowest, highest) for each axis.")
    points, zooms = index(points), index(zooms)
    if zooms < 0 or points < (4 if zooms else 2):
        raise ValueError(f"A grid needs at least 2 points, 4 to zoom, and 0 zooms or more, not {points} and {zooms}.")
    if min(index(chunk), max_evaluations) < 1:
        raise ValueError(f"chunk and max_evaluations must be at least 1, not {chunk} and {max_evaluations}.")
    evaluations = _count_evaluations(points, len(box), zooms, max_evaluations)

    low, high = box.T
    best = low
    lowest = inf
    for _ in range(1 + zooms):
        axes = np.linspace(low, high, points, axis=1)
        for start in range(0, points ** len(box), chunk):
            numbers = np.arange(start, min(start + chunk, points ** len(box)))
            places = np.unravel_index(numbers, [points] * len(box))
            tried = np.stack([axis[place] for axis, place in zip(axes, places, strict=True)], axis=1)
            value, row = _values(function, tried).min(0)
            if value < lowest:
                best = tried[int(row)].copy()
                lowest = float(value)
        if lowest == inf:
            raise ValueError("The function is not finite at any point of the grid.")
        cell = (high - low) / (points - 1)
        low = np.maximum(best - cell, box[:, 0])
        high = np.minimum(best + cell, box[:, 1])
    return GridResult(torch.from_numpy(best), lowest, evaluations)


def _count_evaluations(points: int, axes: int, zooms: int, limit: int) -> int:
    """Raises `GridTooLarge` if they are over the limit, or more than a 64-bit index can count."""
    digits = axes * log10(points) + log10(1 + zooms)
    if digits > 18:
        size = f"about 10^{digits:.0f}"
    else:
        evaluations = points**axes * (1 + zooms)
        if evaluations <= limit:
            return evaluations
        size = f"{evaluations:,}"
    raise GridTooLarge(
        f"A grid of {points:,} points on each of {axes:,} axes takes {size} evaluations, and the limit is {limit:,}."
    )


@torch.no_grad()
def _values(function: Callable[[Tensor], Tensor | ArrayLike], points: np.ndarray) -> Tensor:
    values = torch.as_tensor(function(torch.tensor(points)), dtype=torch.float64)
    if values.shape != (len(points),):
        raise ValueError(
            f"The function must return one value for each of {len(points):,} points, not shape {tuple(values.shape)}."
        )
    return values.nan_to_num(nan=inf, posinf=inf, neginf=inf)

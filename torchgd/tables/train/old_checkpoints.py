"""The settings and weights in a streamed checkpoint of version 1 or 2, whose solvers and splits are gone.

A fit goes on from those weights. Its objective is convex, so it ends at its own optimum however near they are.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Vector, Weights
from torchgd.tables.features.encoders import Indexed
from torchgd.tables.features.moments import Moments
from torchgd.tables.shards.shard_file import ShardSource


def settings_in(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those to agree with. The shards' fingerprint has changed since, and with it any alpha that the rows chose."""
    if "settings" in saved:
        changed = ("the data's fingerprint", "--alpha")
        return {name: value for name, value in saved["settings"].items() if name not in changed}
    group = saved["ranks"][0]["optimizer"]["param_groups"][0]
    return {name: group[name] for name in ("--target", "--balanced", "--C")}


def weights_in(saved: Mapping[str, Any], data: ShardSource) -> Weights | None:
    """None if they are for other features or classes than the data's, or are a gradient solver's."""
    classes = len(data.target.classes or ())
    shape = (classes if classes > 2 else 1, data.width)
    return _version_2_weights(saved, data, shape) if "settings" in saved else _version_1_weights(saved, data, shape)


def _version_2_weights(saved: Mapping[str, Any], data: ShardSource, shape: tuple[int, int]) -> Weights | None:
    """Its point had the bias last, and was for features moved to zero if they were over 30 deviations from it."""
    if not isinstance(saved["solver"], Mapping):
        return None
    outputs, width = shape
    point = saved["solver"]["state"]["point"].astype(float)
    if point.size != outputs * (width + 1):
        return None
    point = point.reshape(-1, outputs).T if len(point) == 1 else point  # softmax's outputs lay in one row
    if point.shape != (outputs, width + 1):
        return None
    means = data.means()
    variances = _counts_and_squares(data)[1] / data.rows - means**2
    return point[:, :-1], point[:, -1] - point[:, :-1] @ np.where(means**2 > 30**2 * variances, means, 0)


def _version_1_weights(saved: Mapping[str, Any], data: ShardSource, shape: tuple[int, int]) -> Weights | None:
    """They were for centred and scaled features and targets."""
    weights, bias = (saved["model"][name].double().numpy() for name in ("weight", "bias"))
    if weights.shape != shape:
        return None
    group = saved["ranks"][0]["optimizer"]["param_groups"][0]
    strength = 1 / group["--C"] if group["--C"] else group["--alpha"]
    centre, scale = _version_1_coordinates(data, strength / data.rows)
    weights = weights / scale
    offset, factor = 0.0, 1.0
    if data.target.classes is None:
        trained = (Moments.of(data.read(rows)[1]) for rows in data.row_ranges(held=False))
        offset, factor = sum(trained, Moments()).centre_and_scale()
    return weights * factor, (bias - weights @ centre) * factor + offset


def _counts_and_squares(data: ShardSource) -> tuple[Vector, Vector]:
    """For each feature, the rows in which it is not zero, and the sum of its squares."""
    counts, squares = np.zeros((2, data.width))
    for rows in data.row_ranges():
        X = sparse.csr_matrix(data.read(rows)[0], dtype=float)
        counts += X.getnnz(0)
        squares += np.ravel(X.power(2).sum(0))
    return counts, squares


def _version_1_coordinates(data: ShardSource, decay: float) -> tuple[Vector, Vector]:
    """The centre and scale that version 1 gave each feature. It left alone those within a factor of 4 of size 1."""
    sums = data.means() * data.rows
    counts, squares = _counts_and_squares(data)
    unmoved = np.zeros(data.width)
    if not isinstance(data.model.features[0], Indexed):
        sizes = np.sqrt(squares / np.maximum(counts, 1))
        return unmoved, np.where(sizes > 4, sizes, 1)
    dense = isinstance(data.read(data.row_ranges()[0])[0], np.ndarray)
    centre = np.where(dense or counts == data.rows, sums / data.rows, 0)
    varies = squares - centre * sums > 1e-12 * squares
    scale = np.sqrt((squares - varies * centre * sums) / np.maximum(counts, 1) + decay)
    scale[scale == 0] = 1
    needed = dense or np.any(np.abs(np.log(scale[varies])) > np.log(4)) or np.any(np.abs(centre) > 4 * scale)
    return (centre, scale) if needed else (unmoved, unmoved + 1)

"""The settings and weights in a streamed checkpoint of version 1 or 2, whose solvers and splits are gone.

A fit goes on from those weights. Its objective is convex, so it ends at its own optimum however near they are.

They are stored for features that the solver had moved and scaled, which is undone first, by the rules of that version.
Then they are carried over to today's features, by name.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Features, Targets, Vector, Weights
from torchgd.matrix.scaling import Scaling
from torchgd.runtime import storage
from torchgd.tables.features.encoders import Feature, Indexed
from torchgd.tables.features.moments import Moments
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train.feature_map import FeatureMap


class _OldRows:
    """All the rows, as the old features gave them. They stand in for those that an old fit was trained on."""

    def __init__(self, data: ShardSource, features: list[Feature]) -> None:
        self.data = data
        self.map = FeatureMap(features, data.model.features)

    def shards(self) -> Iterator[tuple[Features, Targets]]:
        for X, y in map(self.data.read, self.data.row_ranges()):
            yield self.map.old_rows(X), y

    def totals(self) -> Vector:
        """For each feature, the rows in which it is not zero, its sum, and the sum of its squares."""
        totals = np.zeros((3, len(self.map.shift)))
        for X in (sparse.csr_matrix(X) for X, _ in self.shards()):
            totals += X.getnnz(0), np.ravel(X.sum(0)), np.ravel(X.power(2).sum(0))
        return totals

    def target_centre_and_scale(self, with_held: bool) -> tuple[float, float]:
        if self.data.target.classes:
            return 0.0, 1.0
        if self.data.old_target and not with_held:
            centre, scale = self.data.old_target
            return centre, scale
        targets = (y for _, y in map(self.data.read, self.data.row_ranges()))
        return sum(map(Moments.of, targets), Moments()).centre_and_scale()


class OldCheckpoint:
    """Made from a file's path and content.

    Attributes:
        settings: those that a resumed fit must agree with.
        width: the number of features, or 0 if a gradient solver's own file is gone.
    """

    def __init__(self, path: Path, saved: Mapping[str, Any]) -> None:
        self._is_version_1 = "settings" not in saved
        self._is_descent = isinstance(saved.get("solver"), list)
        descent = path.with_name(f"{path.name}.descent")
        if self._is_version_1:
            options = saved["ranks"][0]["optimizer"]["param_groups"][0]
            self.settings = {name: options[name] for name in ("--target", "--balanced", "--C")}
            self._stored = _parameters_of_fit(saved)
        else:
            options = saved["settings"]
            changed = ("the data's fingerprint", "--alpha")  # the split has changed, and any alpha that the rows chose
            self.settings = {name: value for name, value in options.items() if name not in changed}
            if not self._is_descent:
                self._stored = _point_of(saved["solver"]["state"])
            elif descent.exists():
                self._stored = _parameters_of_fit(storage.read(descent, "checkpoint"))
            else:
                self._stored = np.zeros((0, 0)), np.zeros(0)
        self._penalty = 1 / options["--C"] if options["--C"] else options["--alpha"]
        self.width = self._stored[0].shape[1]

    def weights(self, data: ShardSource, is_refit: bool, delta: float | None) -> Weights | None:
        """For today's features. None if the old ones are not known.

        Args:
            is_refit: whether the fit is that of all the rows.
            delta: Huber's δ, if that is the loss.
        """
        if not (data.old_features and self.width):
            return None
        rows = _OldRows(data, data.old_features)
        offset, factor = 0.0, 1.0
        if self._is_version_1:
            centre, scale = _version_1_coordinates(rows, self._penalty / data.rows)
            offset, factor = rows.target_centre_and_scale(with_held=False)  # in both of its fits
        elif self._is_descent:
            centre, scale = _descent_coordinates(rows, self._penalty)
            offset, factor = rows.target_centre_and_scale(with_held=is_refit)
            if delta:
                offset, factor = float(np.median(next(rows.shards())[1])), delta
        else:
            centre, scale = _smooth_coordinates(rows)
        weights, bias = self._stored
        weights = weights / scale
        return rows.map.new_weights((weights * factor, (bias - weights @ centre) * factor + offset))


def _parameters_of_fit(saved: Mapping[str, Any]) -> Weights:
    """From a checkpoint of `fit`: the mean of the steps, if it had begun to take one."""
    has_average = saved["average"] and saved["ranks"][0]["averaged"]
    weights, bias = saved["average"] if has_average else (saved["model"]["weight"], saved["model"]["bias"])
    return weights.double().numpy(), bias.double().numpy()


def _point_of(state: Mapping[str, Any]) -> Weights:
    """From the state of version 2's default solver."""
    point = state["point"].astype(float)
    if len(point) == 1:  # softmax's outputs lay in one row
        point = point.reshape(-1, len(state["totals"])).T
    return point[:, :-1], point[:, -1]


def _smooth_coordinates(rows: _OldRows) -> tuple[Vector, Vector]:
    """Version 2's default solver moved a feature to zero if it was over 30 deviations from there."""
    _, means, mean_squares = rows.totals() / rows.data.rows
    return np.where(means**2 > 30**2 * (mean_squares - means**2), means, 0), np.ones(len(means))


def _descent_coordinates(rows: _OldRows, penalty: float) -> tuple[Vector, Vector]:
    """Version 2's gradient solvers scaled the features as today's do."""
    scaling = Scaling(len(rows.map.shift), centred=True)
    for X, _ in rows.shards():
        scaling.observe(X)
    scaling.adapt(penalty / scaling.rows)
    return scaling.centre.astype(float), scaling.scale.astype(float)


def _version_1_coordinates(rows: _OldRows, decay: float) -> tuple[Vector, Vector]:
    """Version 1 left alone the features within a factor of 4 of size 1."""
    data = rows.data
    counts, sums, squares = rows.totals()
    unmoved = np.zeros(len(counts))
    if not isinstance(data.model.features[0], Indexed):
        sizes = np.sqrt(squares / np.maximum(counts, 1))
        return unmoved, np.where(sizes > 4, sizes, 1)
    dense = isinstance(next(rows.shards())[0], np.ndarray)
    centre = np.where(dense or counts == data.rows, sums / data.rows, 0)
    varies = squares - centre * sums > 1e-12 * squares
    scale = np.sqrt((squares - varies * centre * sums) / np.maximum(counts, 1) + decay)
    scale[scale == 0] = 1
    needed = dense or np.any(np.abs(np.log(scale[varies])) > np.log(4)) or np.any(np.abs(centre) > 4 * scale)
    return (centre, scale) if needed else (unmoved, unmoved + 1)

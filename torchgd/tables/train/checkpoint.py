"""Keeping a streamed fit's state in a file after each pass, and going on from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Vector, Weights
from torchgd.progress import Watcher
from torchgd.runtime import storage
from torchgd.tables.features.encoders import Indexed
from torchgd.tables.features.moments import Moments
from torchgd.tables.messages import option
from torchgd.tables.notes import Notes
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train.options import Streaming

KIND = "checkpoint"
FOLDING = "the folding of punctuation"  # one of the settings


def check_checkpoints(streaming: Streaming, out: Path | None) -> None:
    """Raise before the training if a checkpoint is in the way."""
    first, second = streaming.checkpoints
    if not (first and second):
        return
    if out and streaming.resume:
        storage.discard_drafts(out)
    if second.exists() and not first.exists():
        raise ValueError(f"{second} is left from a run whose {first} is gone. Delete it too, to start afresh")
    if out and out.resolve() in (first.resolve(), second.resolve()):
        raise ValueError(
            option("out") + " and " + option("checkpoint") + f" would both write to {out}. Give each its own name"
        )
    if first.exists() and not streaming.resume:
        raise ValueError(
            f"{first} exists. Add " + option("resume", True) + " to go on from it, or delete it to start afresh"
        )


def folds_punctuation(streaming: Streaming) -> bool:
    """A fit goes on with the features that it began with, and version 1 kept curly and straight marks apart."""
    if not ((path := streaming.checkpoints[0]) and path.exists()):
        return True
    saved = storage.read(path, KIND)
    with storage.blaming(path):
        return "solver" in saved and saved["settings"].get(FOLDING, False)


class FitCheckpoint:
    """The solvers' `Checkpoint`. Every rank has the same state, and the first alone touches the file.

    Args:
        settings: what a resumed fit must agree on, by the names that an error should use.

    Attributes:
        state, watched: the solver's and the watcher's, if the file had them.
        start: the weights in a file of version 1, whose solver is gone.
        watcher: the fit's, once it has one.
    """

    def __init__(self, path: Path, settings: Mapping[str, object], data: ShardSource, notes: Notes) -> None:
        ranks = data.ranks
        self.path, self._ranks = path, ranks
        self._settings = {**settings, "the number of ranks": ranks.size, "the data's fingerprint": data.fingerprint}
        self.watcher = Watcher()
        with ranks.together():
            found = self._read(data, notes) if ranks.rank == 0 else (None, None, None)
        self.state, self.watched, self.start = ranks.first(found)

    def _read(self, data: ShardSource, notes: Notes) -> tuple[Any, Any, Weights | None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        storage.discard_drafts(self.path)
        if not self.path.exists():
            return None, None, None
        saved = storage.read(self.path, KIND)
        with storage.blaming(self.path):
            current = "solver" in saved
            theirs = saved["settings"] if current else _version_1_settings(saved)
        differing = [
            f"{name} is {_shown(self._settings[name])} here and {_shown(value)} there"
            for name, value in theirs.items()
            if self._settings.get(name, value) != value
        ]
        if differing:
            raise ValueError(
                f"{self.path} is the checkpoint of another fit: {'; '.join(differing)}. To start afresh, delete it"
            )
        with storage.blaming(self.path):
            if current:
                return saved["solver"], saved["watcher"], None
            if (start := _version_1_start(saved, data)) is None:
                notes.add([f"{self.path} is for other features or classes than the file now gives, so it is not used"])
            return None, None, start

    def save(self, state: Any) -> None:
        with self._ranks.together():
            if self._ranks.rank == 0:
                storage.write(
                    self.path, KIND, {"settings": self._settings, "solver": state, "watcher": self.watcher.state()}
                )


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "not given" if value is None else str(value)


def _version_1_settings(saved: Any) -> dict[str, Any]:
    """Those that the command kept in its optimizer. Its fingerprint of the data cannot be made again."""
    group = saved["ranks"][0]["optimizer"]["param_groups"][0]
    return {"--target": group["--target"], "--balanced": group["--balanced"], "--C": group["--C"]}


def _version_1_start(saved: Any, data: ShardSource) -> Weights | None:
    """Its weights, which were for centred and scaled features and targets. None if the features have changed since."""
    weights, bias = (saved["model"][name].double().numpy() for name in ("weight", "bias"))
    classes = len(data.target.classes or ())
    if weights.shape != (classes if classes > 2 else 1, data.width):
        return None
    group = saved["ranks"][0]["optimizer"]["param_groups"][0]
    centre, scale = _version_1_coordinates(data, (1 / group["--C"] if group["--C"] else group["--alpha"]) / data.rows)
    weights = weights / scale
    offset, factor = 0.0, 1.0
    if data.model.target.classes is None:
        trained = (Moments.of(data.read(span)[1]) for span in data.spans(held=False))
        offset, factor = sum(trained, Moments()).centre_and_scale()
    return weights * factor, (bias - weights @ centre) * factor + offset


def _version_1_coordinates(data: ShardSource, decay: float) -> tuple[Vector, Vector]:
    """The centre and scale that version 1 gave each feature. It left alone those within a factor of 4 of size 1."""
    sums, (counts, squares, unmoved) = data.means() * data.rows, np.zeros((3, data.width))
    for span in data.spans():
        X = sparse.csr_matrix(data.read(span)[0], dtype=float)
        counts += X.getnnz(0)
        squares += np.ravel(X.power(2).sum(0))
    if not isinstance(data.model.features[0], Indexed):
        sizes = np.sqrt(squares / np.maximum(counts, 1))
        return unmoved, np.where(sizes > 4, sizes, 1)
    dense = isinstance(data.read(data.spans()[0])[0], np.ndarray)
    centre = np.where(dense or counts == data.rows, sums / data.rows, 0)
    varies = squares - centre * sums > 1e-12 * squares
    scale = np.sqrt((squares - varies * centre * sums) / np.maximum(counts, 1) + decay)
    scale[scale == 0] = 1
    needed = dense or np.any(np.abs(np.log(scale[varies])) > np.log(4)) or np.any(np.abs(centre) > 4 * scale)
    return (centre, scale) if needed else (unmoved, unmoved + 1)

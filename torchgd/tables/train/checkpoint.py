"""Keeping a streamed fit's state in a file after each pass, and going on from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torchgd.matrix.arrays import Weights
from torchgd.progress import Watcher
from torchgd.runtime import storage
from torchgd.tables.messages import joined, option
from torchgd.tables.notes import Notes
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train import old_checkpoints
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
        return saved.get("settings", {}).get(FOLDING, False)


class _Found(NamedTuple):
    state: Any = None
    watched: dict[str, Any] | None = None
    start: Weights | None = None


class FitCheckpoint:
    """The solvers' `Checkpoint`. Every rank has the same state, and the first alone touches the file.

    Args:
        settings: what a resumed fit must agree on, by the names that an error should use.

    Attributes:
        state, watched: the solver's and the watcher's, if the file had them.
        start: the weights in a file of an earlier version.
        watcher: the fit's, once it has one.
    """

    def __init__(self, path: Path, settings: Mapping[str, object], data: ShardSource, notes: Notes) -> None:
        self.path = path
        self.watcher = Watcher()
        self._ranks = data.ranks
        self._settings = {**settings, "the number of ranks": data.ranks.size}
        self._settings["the data's fingerprint"] = data.fingerprint
        with data.ranks.together():
            found = self._read(data, notes) if data.ranks.rank == 0 else _Found()
        self.state, self.watched, self.start = data.ranks.first(found)

    def _read(self, data: ShardSource, notes: Notes) -> _Found:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        storage.discard_drafts(self.path)
        if not self.path.exists():
            return _Found()
        saved = storage.read(self.path, KIND)
        with storage.blaming(self.path):
            is_current = "state" in saved
            theirs = saved["settings"] if is_current else old_checkpoints.settings_in(saved)
        self._require_same(theirs)
        with storage.blaming(self.path):
            if is_current:
                return _Found(saved["state"], saved["watcher"])
            start = old_checkpoints.weights_in(saved, data)
        if start is None:
            notes.add([f"{self.path} is for other features, classes or solvers than this version's, so it is not used"])
            return _Found()
        return _Found(watched=saved.get("watcher"), start=start)

    def _require_same(self, theirs: Mapping[str, object]) -> None:
        differences = [
            name + f" is {_shown(ours)} here and {_shown(theirs[name])} there"
            for name, ours in self._settings.items()
            if theirs.get(name, ours) != ours
        ]
        if differences:
            raise ValueError(
                f"{self.path} is the checkpoint of another fit: "
                + joined("; ", differences)
                + ". To start afresh, delete it"
            )

    def save(self, state: Any) -> None:
        with self._ranks.together():
            if self._ranks.rank == 0:
                content = {"settings": self._settings, "state": state, "watcher": self.watcher.state()}
                storage.write(self.path, KIND, content)


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "not given" if value is None else str(value)

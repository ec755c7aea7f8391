"""Keeping a streamed fit's state in a file after each pass, and going on from it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torchgd.matrix.arrays import Weights
from torchgd.progress import Watcher
from torchgd.runtime import storage
from torchgd.tables.messages import joined, option
from torchgd.tables.notes import Notes
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.old_checkpoints import OldCheckpoint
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


def suited_to_checkpoints(recipe: Recipe, streaming: Streaming) -> Recipe:
    """The recipe for the shards that a fit needs in order to go on.

    A fit keeps the features that it began with, and version 1 kept curly and straight marks apart.
    """
    for path in reversed(streaming.checkpoints):  # the first has the last word
        if path and path.exists():
            saved = storage.read(path, KIND)
            with storage.blaming(path):
                recipe = replace(recipe, folds_punctuation=saved.get("settings", {}).get(FOLDING, False))
                if "state" not in saved:
                    recipe = replace(recipe, old_width=OldCheckpoint(path, saved).width or recipe.old_width)
    return recipe


class _Found(NamedTuple):
    state: Any = None
    watched: dict[str, Any] | None = None
    start: Weights | None = None
    is_old: bool = False


class FitCheckpoint:
    """The solvers' `Checkpoint`. Every rank has the same state, and the first alone touches the file.

    Args:
        settings: what a resumed fit must agree on, by the names that an error should use.

    Attributes:
        state, watched: the solver's and the watcher's, if the file had them.
        is_old: whether the file is of an earlier version, and needs `upgrade`.
        start: the weights that the fit took over from such a file.
        watcher: the fit's, once it has one.
    """

    def __init__(self, path: Path, settings: Mapping[str, object], data: ShardSource, notes: Notes) -> None:
        self.path = path
        self.watcher = Watcher()
        self._data = data
        self._notes = notes
        self._old: OldCheckpoint | None = None
        self._settings = {**settings, "the number of ranks": data.ranks.size}
        self._settings["the data's fingerprint"] = data.fingerprint
        with data.ranks.together():
            found = self._read() if data.ranks.rank == 0 else _Found()
        self.state, self.watched, self.start, self.is_old = data.ranks.first(found)

    def _read(self) -> _Found:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        storage.discard_drafts(self.path)
        if not self.path.exists():
            return _Found()
        saved = storage.read(self.path, KIND)
        with storage.blaming(self.path):
            if "state" in saved:
                theirs = saved["settings"]
                found = _Found(saved["state"], saved["watcher"], saved.get("start"))
            else:
                self._old = OldCheckpoint(self.path, saved)
                theirs = self._old.settings
                found = _Found(watched=saved.get("watcher"), is_old=True)
        self._require_same(theirs)
        return found

    def upgrade(self, rows: int, outputs: int, delta: float | None) -> None:
        """Take over an earlier version's weights, for a fit of this size and perhaps with Huber's δ.

        They are saved at once, as a gradient solver replaces the file that held them before it has made a pass.
        """
        start = None
        with self._data.ranks.together(), storage.blaming(self.path):
            if self._old:
                start = self._old.weights(self._data, rows == self._data.rows, delta)
        start = self._data.ranks.first(start)
        if start and len(start[1]) == outputs:
            self.start = start
        else:
            self.watched = None
            self._notes.add([f"{self.path} is for other features or classes than the file gives, so it is not used"])
        self._write(None, self.watched)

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
        self._write(state, self.watcher.state())

    def _write(self, state: Any, watched: dict[str, Any] | None) -> None:
        with self._data.ranks.together():
            if self._data.ranks.rank == 0:
                content = {"settings": self._settings, "state": state, "watcher": watched, "start": self.start}
                storage.write(self.path, KIND, content)


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "not given" if value is None else str(value)

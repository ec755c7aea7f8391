"""A training's rows from shards on disk, for one process or for each of torchrun's."""

from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Event

import numpy as np
from rich.console import Console

from torchgd.data.features.roles import Role
from torchgd.data.readers.table import Rows
from torchgd.matrix.arrays import Features, Floats, Indices, Targets
from torchgd.pipeline.notes import Notes
from torchgd.pipeline.shards.cache import cache_path, open_converted
from torchgd.pipeline.shards.conversion import Recipe
from torchgd.pipeline.shards.converted import Converted
from torchgd.pipeline.sources import EncodedRows, Processes
from torchgd.report.terminal import speaks

BEAT_SECONDS = 0.5


class ShardSource:
    """The features are learned once, and serve `everything` too."""

    def __init__(self, data: Converted, ranks: Processes) -> None:
        self.data, self._ranks = data, ranks
        self.target, self.rows_read, self.rows = data.model.target, data.rows_read, data.rows
        self.roles: Mapping[str, Role] = data.roles

    def _share(self, trained: bool, held: bool, sizes: Indices, rows: int) -> EncodedRows:
        data, ranks = self.data, self._ranks
        spans, sizes = data.spans(trained, held, ranks.rank, ranks.size), sizes if len(sizes) else np.array([rows])
        return EncodedRows(data.model, lambda index: data.read(spans[index]), len(spans), sizes, True, ranks)

    def split(self) -> tuple[EncodedRows, EncodedRows]:
        data = self.data
        if data.trained_rows < self._ranks.size:
            raise ValueError(f"{data.trained_rows} rows to train on are too few for {self._ranks.size} ranks")
        held = self._share(False, True, data.sizes - data.trained_sizes, data.rows - data.trained_rows)
        return self._share(True, False, data.trained_sizes, data.trained_rows), held

    def everything(self) -> EncodedRows:
        return self._share(True, True, self.data.sizes, self.data.rows)

    def sample(self) -> tuple[Features, Targets]:
        return self.data.read(self.data.spans()[0])

    def means(self) -> Floats:
        return self.data.sums / self.rows

    def folds(self, of_everything: bool) -> list[tuple[Rows, Rows]]:
        raise ValueError("cross-validation needs the rows in memory")


class _Conversion:
    """Shows a conversion's progress, and ends it once `left` is set."""

    def __init__(self, notes: Notes, opening: str) -> None:
        self.notes: list[str] = []
        self.left, self.started = Event(), False
        self.status = Console(stderr=True, quiet=not (notes.show and speaks())).status("")
        self._say, self._opening = notes.say, opening

    def tick(self, status: str) -> None:
        if self.left.is_set():
            raise CancelledError
        if not self.started:
            self.started = True
            self._say(self._opening)
            self.status.start()
        self.status.update(status)


@contextmanager
def open_shards(
    file: Path, recipe: Recipe, folder: Path | None, ranks: Processes, notes: Notes
) -> Iterator[ShardSource]:
    """Convert the file, unless the cache has it.

    Another thread does that, while the ranks meet at short intervals: one long wait for each other would time out.
    """
    cache = cache_path(file, folder)
    conversion = _Conversion(notes, f"Converting {file} into shards in {cache}")
    with ThreadPoolExecutor(1) as pool:
        future, fingerprints = pool.submit(open_converted, file, recipe, cache, conversion), [None]
        try:
            while not all(fingerprints):
                wait([future], BEAT_SECONDS)
                with ranks.together():
                    fingerprint = future.result().fingerprint if future.done() else None
                fingerprints = ranks.gather(fingerprint)
        finally:
            conversion.left.set()
            conversion.status.stop()
            notes.add(conversion.notes)
    with closing(future.result()) as data:
        if len(set(fingerprints)) > 1:
            raise ValueError("the ranks were given different files or options. Every machine needs the same whole file")
        if not conversion.started:
            notes.say(f"Using the shards in {cache}")
        notes.add(data.notes)
        yield ShardSource(data, ranks)

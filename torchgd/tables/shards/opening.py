"""Getting a file's shards ready, for one process or for each of torchrun's."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from rich.console import Console

from torchgd.report.terminal import speaks
from torchgd.runtime.ranks import Ranks
from torchgd.tables.messages import from_json
from torchgd.tables.notes import Notes
from torchgd.tables.shards.cache import POLL_SECONDS, cache_path, open_cache
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train.examples import Recipe


@contextmanager
def open_shards(path: Path, recipe: Recipe, folder: Path | None, ranks: Ranks, notes: Notes) -> Iterator[ShardSource]:
    """Convert the file, unless the cache has it.

    Another thread does that, while the ranks meet at short intervals: one long wait for each other would time out.
    """
    cache = cache_path(path, folder)
    started, cancelled = Event(), Event()
    spinner = Console(stderr=True, quiet=not (notes.show and speaks())).status("")
    found = Notes(show=False)  # until the spinner has stopped

    def tick(status: str) -> None:
        if cancelled.is_set():
            raise CancelledError
        if not started.is_set():
            started.set()
            notes.say(f"Converting {path} into shards in {cache}")
            spinner.start()
        spinner.update(status)

    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(open_cache, path, recipe, cache, tick, found)
        fingerprints = [None]
        try:
            while not all(fingerprints):
                wait([opening], POLL_SECONDS)
                with ranks.together():
                    file, index = opening.result() if opening.done() else (None, {})
                fingerprints = ranks.gather(index.get("fingerprint"))
        finally:
            cancelled.set()
            spinner.stop()
            notes.add(found.told)
    assert file
    with file:
        if len(set(fingerprints)) > 1:
            raise ValueError("the ranks were given different files or options. Every machine needs the same whole file")
        if not started.is_set():
            notes.say(f"Using the shards in {cache}")
        notes.add(map(from_json, index["notes"]))
        yield ShardSource(file, index, ranks)

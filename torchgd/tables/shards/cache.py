"""Where a file's shards are kept between runs: in one cache file for each data file, which is replaced when stale.

A process goes on reading the cache file that it opened, whatever replaces it or deletes it meanwhile.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, TypeAlias

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from torchgd.tables.messages import option
from torchgd.tables.notes import Notes
from torchgd.tables.read.files import BLOCK_BYTES
from torchgd.tables.shards.conversion import Tick, convert, files_of, release_memory
from torchgd.tables.shards.disk_shuffle import SUFFIX
from torchgd.tables.shards.shard_file import digest, is_intact, is_shard_file, read_index
from torchgd.tables.train.examples import Recipe

POLL_SECONDS = 0.2  # the longest that a wait goes without a sign of life
ANOTHER_FOLDER = option("cache") + " names another folder"
Opened: TypeAlias = tuple[IO[bytes], dict[str, Any]]  # a shard file and its index


def cache_path(path: Path, folder: Path | None) -> Path:
    """The cache file of a data file."""
    folder = folder.expanduser() if folder else user_cache_path("torchgd") / "shards"
    path = path.resolve()
    name = re.sub(r"[^\w.-]+", "_", path.name)[:40]
    return folder / f"{name}-{digest(os.fsencode(path))}.shards"


def _identity(path: Path) -> str:
    """No program can put back a file's change time. Its two ends are for file systems with a coarse clock."""
    if path.is_dir():
        return digest(*(os.fsencode(file) + _identity(file).encode() for file in files_of(path)))
    with path.open("rb") as file:
        facts = os.fstat(file.fileno())
        head = file.read(BLOCK_BYTES)
        file.seek(max(0, facts.st_size - BLOCK_BYTES))
        return digest(
            head, file.read(), f"{facts.st_size} {facts.st_ino} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode()
        )


def _key(path: Path, recipe: Recipe) -> list[str]:
    """The file, the options, and the code that reads it."""
    tables = Path(__file__).parents[1]
    sources = (source.read_bytes() for source in sorted(tables.rglob("*.py")))
    return [_identity(path), json.dumps(asdict(recipe), sort_keys=True), digest(*sources)]


def open_cache(path: Path, recipe: Recipe, cache: Path, tick: Tick, notes: Notes) -> Opened:
    """The file's shards, made first if need be. Of several processes, one does that and the rest wait."""
    seen = _version(cache)
    if found := _open_if_fresh(cache, _key(path, recipe)):
        return found
    try:
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(cache.with_suffix(".lock"), tick):
            key = _key(path, recipe)
            if _version(cache) != seen and (found := _open_if_fresh(cache, key)):
                return found
            _write(path, recipe, cache, key, tick, notes)
            return (file := cache.open("rb")), read_index(file)
    except OSError as error:
        if error.filename == str(path) or not error.errno:
            raise
        cause = os.strerror(error.errno)
        raise OSError(f"the shards cannot be written to {cache.parent}: {cause}. " + ANOTHER_FOLDER) from error


def _version(cache: Path) -> tuple[int, int] | None:
    """Tells whether another process has replaced the file, without reading all of it again."""
    return ((facts := cache.stat()).st_ino, facts.st_mtime_ns) if cache.is_file() else None


def _open_if_fresh(cache: Path, key: list[str]) -> Opened | None:
    with ExitStack() as stack, suppress(FileNotFoundError, NotADirectoryError):
        file = stack.enter_context(cache.open("rb"))
        if not is_shard_file(file):
            raise ValueError(f"{cache} does not hold torchgd's shards, so it is left alone. " + ANOTHER_FOLDER)
        if is_intact(file) and (index := read_index(file))["key"] == key:
            stack.pop_all()
            return file, index
    return None


@contextmanager
def _locked(path: Path, tick: Tick) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(POLL_SECONDS)
        except Timeout:
            tick("waiting for another process that converts it")
    try:
        yield
    finally:
        lock.release()


def _write(path: Path, recipe: Recipe, cache: Path, key: list[str], tick: Tick, notes: Notes) -> None:
    scratch = cache.with_suffix(".scratch")
    scratch.mkdir(mode=0o700, exist_ok=True)
    draft = scratch / "draft"
    _sweep(draft)  # after a process that was killed
    try:
        with draft.open("xb") as file:
            draft.chmod(0o600)  # it holds the user's data
            convert(path, recipe, cache, scratch, file, key, tick, notes)
        if _identity(path) != key[0]:
            raise ValueError(f"{path} changed while it was being read. Try again once it is complete")
        draft.replace(cache)
    finally:
        release_memory()
        _sweep(draft)
        with suppress(OSError):  # someone has put something else in it
            scratch.rmdir()


def _sweep(draft: Path) -> None:
    """Delete it, and the piles beside it."""
    for file in [draft, *draft.parent.glob(f"[0-9]*{SUFFIX}")]:
        file.unlink(missing_ok=True)

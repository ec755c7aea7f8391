"""Where a file's shards are kept between runs: in one cache file for each data file, which is replaced when stale.

A process goes on reading the cache file that it opened, whatever replaces it or deletes it meanwhile.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from torchgd.data.readers.parquet import is_parquet
from torchgd.data.readers.reading import WORKBOOKS
from torchgd.pipeline.shards import disk_shuffle as piles
from torchgd.pipeline.shards.array_file import ArrayWriter, is_array_file, is_intact, read_index
from torchgd.pipeline.shards.conversion import Observer, Recipe, convert, files_of
from torchgd.pipeline.shards.converted import Converted

ENDS_BYTES = 2**16
DRAFT = "draft"
POLL_SECONDS = 0.2


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def can_stream(path: Path) -> bool:
    return is_parquet(path) or (path.is_file() and path.suffix.lower() not in WORKBOOKS)


def cache_path(path: Path, folder: Path | None) -> Path:
    """The cache file of a data file. Raises unless that is one that can be streamed."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not can_stream(path):
        kind = "a workbook" if path.is_file() else "a folder of texts" if path.is_dir() else "a pipe or a device"
        raise ValueError(
            f"{path} is {kind}, and only a CSV, TSV, LIBSVM or Parquet file can be streamed. Save it as one, or train "
            "without --stream, --checkpoint and torchrun"
        )
    folder = folder.expanduser() if folder else user_cache_path("torchgd") / "shards"
    path = path.resolve()
    name = re.sub(r"[^\w.-]+", "_", path.name)[:40]
    return folder / f"{name}-{_digest(os.fsencode(path))}.shards"


def _identity(path: Path) -> str:
    """No program can put back a file's change time. Its two ends are for file systems with a coarse clock."""
    if path.is_dir():
        return _digest(*(os.fsencode(file) + _identity(file).encode() for file in files_of(path)))
    with path.open("rb") as file:
        facts, head = os.fstat(file.fileno()), file.read(ENDS_BYTES)
        file.seek(max(0, facts.st_size - ENDS_BYTES))
        return _digest(
            head, file.read(), f"{facts.st_size} {facts.st_ino} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode()
        )


def _key(path: Path, recipe: Recipe) -> list[str]:
    """The file, the options, and the code that reads it."""
    package = Path(__file__).parents[2]
    sources = (
        source.read_bytes() for name in ("data", "pipeline") for source in sorted((package / name).rglob("*.py"))
    )
    return [_identity(path), json.dumps(asdict(recipe), sort_keys=True), _digest(*sources)]


def open_converted(path: Path, recipe: Recipe, cache: Path, observer: Observer) -> Converted:
    """The file's shards, made first if need be. Of several processes, one does that and the rest wait."""
    seen = _version(cache)
    if found := _open_if_fresh(cache, _key(path, recipe)):
        return found
    try:
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(cache.with_suffix(".lock"), observer):
            key = _key(path, recipe)
            if _version(cache) != seen and (found := _open_if_fresh(cache, key)):
                return found
            _write(path, recipe, cache, key, observer)
            return Converted(file := cache.open("rb"), read_index(file))
    except OSError as error:
        if error.filename == str(path) or not error.errno:
            raise
        cause = os.strerror(error.errno)
        raise OSError(
            f"the shards cannot be written to {cache.parent}: {cause}. --cache names another folder"
        ) from error


def _version(cache: Path) -> tuple[int, int] | None:
    """Tells whether another process has replaced the file, without reading all of it again."""
    return ((facts := cache.stat()).st_ino, facts.st_mtime_ns) if cache.is_file() else None


def _open_if_fresh(cache: Path, key: list[str]) -> Converted | None:
    with ExitStack() as stack, suppress(FileNotFoundError, NotADirectoryError):
        file = stack.enter_context(cache.open("rb"))
        if not is_array_file(file):
            raise ValueError(
                f"{cache} does not hold torchgd's shards, so it is left alone. --cache names another folder"
            )
        if is_intact(file) and (index := read_index(file))["key"] == key:
            stack.pop_all()
            return Converted(file, index)
    return None


@contextmanager
def _locked(path: Path, observer: Observer) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(POLL_SECONDS)
        except Timeout:
            observer.tick("waiting for another process that converts it")
    try:
        yield
    finally:
        lock.release()


def _write(path: Path, recipe: Recipe, cache: Path, key: list[str], observer: Observer) -> None:
    scratch = cache.with_suffix(".scratch")
    scratch.mkdir(mode=0o700, exist_ok=True)
    _sweep(scratch)  # after a process that was killed
    try:
        with (scratch / DRAFT).open("xb") as file, closing(ArrayWriter(file)) as writer:
            (scratch / DRAFT).chmod(0o600)  # it holds the user's data
            index = convert(path, recipe, scratch, writer, observer)
            if _identity(path) != key[0]:
                raise ValueError(f"{path} changed while it was being read. Try again once it is complete")
            # Equal shards may stand for other columns or classes.
            names = json.dumps([index["target"], index["roles"], [shard["rows"] for shard in index["shards"]]])
            writer.finish({**index, "key": key, "fingerprint": _digest(f"{writer.checksum} {names}".encode())})
        (scratch / DRAFT).replace(cache)
    finally:
        _sweep(scratch)
        with suppress(OSError):  # someone has put something else in it
            scratch.rmdir()


def _sweep(scratch: Path) -> None:
    for file in [scratch / DRAFT, *scratch.glob(f"[0-9]*{piles.SUFFIX}")]:
        file.unlink(missing_ok=True)

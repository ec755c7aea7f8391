"""Work for a second core while `train` is busy with a large file."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

T = TypeVar("T")
MODULES = ("torchgd.estimators", "torchgd.report.tensorboard", "torchgd.report.scores")
LARGE_BYTES = 2**23  # a smaller file is read at once, and a fault in it need not wait for the loading to end
SWITCH_SECONDS = 1e-4  # each call into Arrow gives up the interpreter, and waits this long to get it back


@contextmanager
def preloading(file: Path, target: str | None) -> Iterator[Callable[[], object]]:
    """Load torch and scikit-learn, which takes seconds, while a table is read. Gives a function that waits for them.

    Call it before anything that imports scikit-learn, which looks into torch and must not find it half loaded.
    """
    table = {".csv", ".tsv", ".parquet"}.intersection(map(str.lower, file.suffixes))
    if not (table and target and file.is_file() and file.stat().st_size > LARGE_BYTES):
        yield lambda: None
        return
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(load_libraries).result


def load_libraries() -> None:
    """Import them, without holding up another thread for long."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        for name in MODULES:
            import_module(name)
    finally:
        sys.setswitchinterval(before)


@contextmanager
def fitting_meanwhile(fit: Callable[[list[Any]], T]) -> Iterator[Callable[[], T]]:
    """Start a fit, which takes callbacks, and give a function that waits for its result. Leaving early ends it."""
    left = Event()

    def stop_if_left(run: Any) -> None:
        if left.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(fit, [stop_if_left]).result
        finally:
            left.set()

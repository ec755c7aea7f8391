"""How many threads to use, and running independent pieces of work on them."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, TypeVar

from threadpoolctl import LibController, ThreadpoolController

from torchgd.runtime.cgroups import cpu_quota

Item = TypeVar("Item")
Result = TypeVar("Result")

PARALLEL_WORK = 1 << 19  # entries to visit, below which starting threads costs more than it saves

_worker = threading.local()


def thread_count() -> int:
    """torch's if it is loaded, otherwise OMP_NUM_THREADS or the cores; never more than the process's CPU quota.

    Inside a task of `side_by_side` it is that task's share.
    """
    if share := getattr(_worker, "threads", 0):
        return share
    return max(1, math.ceil(min(_threads_wanted(), cpu_quota())))


def _threads_wanted() -> int:
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return torch_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # "4,2" gives nested levels their own
    if asked.isdecimal():
        return int(asked)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def side_by_side(task: Callable[[Item, threading.Event], object], items: Sequence[Item], work: float) -> None:
    """Run the task on each item, on `thread_count` threads. It must return soon after the event is set.

    Args:
        work: how many entries the tasks visit in all. Below `PARALLEL_WORK` they run on this thread.
    """
    threads = min(thread_count(), len(items))
    cancelled = threading.Event()
    if threads < 2 or work < PARALLEL_WORK:
        for item in items:
            task(item, cancelled)
        return
    waiting = iter(list(items))
    share = thread_count() // threads

    def take_turns() -> None:
        before = getattr(_worker, "threads", 0)
        _worker.threads = share
        try:
            for item in waiting:
                if not cancelled.is_set():
                    task(item, cancelled)
        except BaseException:
            cancelled.set()
            raise
        finally:
            _worker.threads = before

    with one_blas_thread(), ThreadPoolExecutor(threads - 1) as pool:
        try:
            helpers = [pool.submit(take_turns) for _ in range(threads - 1)]
            take_turns()
            for helper in helpers:
                helper.result()
        finally:
            cancelled.set()


def map_on_threads(task: Callable[[Item], Result], items: Iterable[Item], most_threads: float) -> Iterator[Result]:
    """The same as `map`. It holds an item or a result for each thread, and one more."""
    threads = int(min(thread_count(), most_threads))
    items = iter(items)
    first = list(islice(items, 2))
    items = chain(iter(first), items)
    is_single = len(first) < 2
    del first  # which would keep those items in memory
    if threads < 2 or is_single:
        yield from map(task, items)
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(pool.submit(task, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=not running, cancel_futures=True)  # the garbage collector must not wait for a thread


# An abandoned `read_ahead` may be closed by the garbage collector. An executor that is collected along with it has
# already ended its thread by then, and the closing would wait for ever.
_readers: set[ThreadPoolExecutor] = set()


def read_ahead(
    items: Iterable[Item], start: Callable[[], object] | None = None, patience: float | None = None, depth: int = 1
) -> Generator[Item, None, None]:
    """The same items, each made in another thread while the one before it is used.

    Args:
        start: called first in that thread.
        patience: the most seconds that Ctrl-C or an error waits for the item being made, which may have stalled.
        depth: how many items to be ahead.
    """
    reader = ThreadPoolExecutor(1, "torchgd-reader", start)
    iterator = iter(items)
    _readers.add(reader)
    coming: deque[Future[Item | None]] = deque()
    try:
        coming.extend(reader.submit(next, iterator, None) for _ in range(depth))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, iterator, None))
            yield item
    finally:
        for unwanted in coming:
            unwanted.cancel()
        closing = reader.submit(getattr(iterator, "close", lambda: None))
        wait([closing], patience)
        reader.shutdown(wait=closing.done())
        _readers.discard(reader)


@cache
def _blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


_limiting = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's and SciPy's products on the thread that asks. Their own threads spin, and would hold up ours."""
    if not _limiting.acquire(blocking=False):  # two at once would each restore what the other had set
        yield
        return
    before = []
    try:
        for library in _blas_libraries():  # threadpoolctl's own `limit` takes a tenth of a small fit
            before.append((library, library.get_num_threads()))
            library.set_num_threads(1)
        yield
    finally:
        for library, threads in before:
            library.set_num_threads(threads)
        _limiting.release()


def over_blocks(
    task: Callable[[Iterator[slice]], Result], length: int, size: int, most_threads: int = 256, fewest: int = 2
) -> list[Result]:
    """Give each thread its share of a range, in slices of this size. Returns what the task made of each share.

    Each thread's matrix products stay on that thread, so that copying and casting run in parallel too.

    Args:
        fewest: the number of slices that is worth a thread.
    """
    slices = [slice(start, start + size) for start in range(0, length, size)]
    shares = min(thread_count(), most_threads, len(slices) // fewest)
    if shares < 2:
        return [task(iter(slices))]
    results: dict[int, Result] = {}

    def run(share: int, cancelled: threading.Event) -> None:
        results[share] = task(piece for piece in slices[share::shares] if not cancelled.is_set())

    side_by_side(run, range(shares), PARALLEL_WORK)
    return [results[share] for share in range(shares)]


class kept(cached_property[Item]):
    """`cached_property` without the lock that, in Python 3.11, makes every instance in every thread take turns."""

    def __init__(self, function: Callable[[Any], Item]) -> None:
        super().__init__(function)
        self.lock = nullcontext()

"""Run independent pieces of work on torch's number of threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")

PARALLEL_WORK = 1 << 19  # entries to visit, below which starting threads costs more than it saves

# A forked child has none of torch's threads, and would wait on them for ever. DataLoader's workers do the same.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def side_by_side(task: Callable[[Item, threading.Event], object], items: Sequence[Item], work: float) -> None:
    """Run the task on each item, on torch's number of threads. It must return soon after the event is set."""
    threads, cancelled = min(torch.get_num_threads(), len(items)), threading.Event()
    if threads < 2 or work < PARALLEL_WORK:
        for item in items:
            task(item, cancelled)
        return
    with ThreadPoolExecutor(threads) as pool:
        try:
            for _ in pool.map(lambda item: cancelled.is_set() or task(item, cancelled), items):
                pass
        finally:
            cancelled.set()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def over_blocks(task: Callable[[Iterator[slice]], Any], length: int, size: int, most_threads: int = 256) -> list[Any]:
    """Give each thread its share of a range, in slices of this size. Returns what the task made of each share.

    Each thread's matrix products stay on that thread, so that copying and casting run in parallel too.
    """
    slices = [slice(start, start + size) for start in range(0, length, size)]
    shares = min(torch.get_num_threads(), most_threads, len(slices) // 2)
    if shares < 2:
        return [task(iter(slices))]
    results: list[Any] = [None] * shares

    def run(share: int, cancelled: threading.Event) -> None:
        results[share] = task(piece for piece in slices[share::shares] if not cancelled.is_set())

    with _libraries().limit(limits=1, user_api="blas"):
        side_by_side(run, range(shares), PARALLEL_WORK)
    return results

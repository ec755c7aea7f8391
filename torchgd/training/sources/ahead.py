"""Read the next chunk while this one trains."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
PATIENCE = 0.5  # seconds that Ctrl-C or an error waits for the read in progress, which may have stalled


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _work_alone(openmp: ThreadpoolController) -> None:
    """A second team of OpenMP threads would take the cores from the training's. The limit is this thread's own."""
    torch.get_num_threads()  # or torch would set it again at its first operation here
    openmp.limit(limits=1)


def read_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items. One other thread runs the generator from its start to its end, one item ahead."""
    reader = ThreadPoolExecutor(1, "torchgd-reader", _work_alone, (_openmp(),))
    try:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
    finally:
        closed = wait([reader.submit(items.close)], PATIENCE).done
        reader.shutdown(wait=bool(closed))

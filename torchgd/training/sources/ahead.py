"""Read the next chunk while this one trains."""

import sys
from collections.abc import Generator
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from torchgd import parallel

T = TypeVar("T")
PATIENCE = 0.5  # seconds that Ctrl-C or an error waits for the read in progress, which may have stalled


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _start_reader(openmp: ThreadpoolController, stream: torch.cuda.Stream | None) -> None:
    """Copies to a GPU go on the training's stream, which keeps them in order with its work."""
    if stream is not None:
        torch.cuda.set_stream(stream)
    # A second team of OpenMP threads would take the cores from the training's. The limit is this thread's own, except
    # on Windows, where it would hold for the whole process.
    if sys.platform != "win32":
        torch.get_num_threads()  # or torch would set it again at its first operation here
        openmp.limit(limits=1)


def read_ahead(items: Generator[T, None, None], device: torch.device) -> Generator[T, None, None]:
    """The same items. One other thread runs the generator from its start to its end, one item ahead."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return parallel.read_ahead(items, partial(_start_reader, _openmp(), stream), PATIENCE)

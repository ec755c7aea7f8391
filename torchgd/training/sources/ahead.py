"""What another thread prepares while the fit trains: the next chunk, or the next epochs' orders."""

import sys
from collections.abc import Generator, Iterator
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from torchgd.runtime import parallel

T = TypeVar("T")
PATIENCE = 0.5  # seconds that Ctrl-C or an error waits for the read in progress, which may have stalled
ROWS_AHEAD = 1 << 19  # as many as an accelerator trains on in one call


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


def _endless_orders(rows: int, generator: torch.Generator, pinned: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Each with the generator's state after it. torch reuses pinned memory, and copies from it without waiting."""
    while True:
        order = torch.empty(rows, dtype=torch.int64, device="cpu", pin_memory=pinned)
        yield torch.randperm(rows, generator=generator, out=order, device="cpu"), generator.get_state()


class OrdersAhead:
    """`draw_orders` for one number of rows, done in advance while an accelerator trains.

    The thread uses a copy of the generator. The original advances only when an order is taken, as checkpoints need.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state = torch.empty(0, dtype=torch.uint8, device="cpu")  # the generator's, after the last order taken
        self._coming: Generator[tuple[Tensor, Tensor], None, None] | None = None

    def __call__(self, rows: int, epochs: int, generator: torch.Generator) -> Tensor:
        if not self._coming or not torch.equal(self._state, generator.get_state()):  # the fit may have gone back
            self.close()
            coming = _endless_orders(rows, generator.clone_state(), pinned=self._device.type == "cuda")
            self._coming = parallel.read_ahead(coming, patience=0, depth=max(1, ROWS_AHEAD // rows))
        orders = torch.empty(epochs, rows, dtype=torch.int64, device=self._device)
        for own in orders:
            order, self._state = next(self._coming)
            own.copy_(order, non_blocking=True)
        generator.set_state(self._state)
        return orders.flatten()

    def close(self) -> None:
        """Stop the thread."""
        if self._coming:
            self._coming.close()

"""Each epoch's shuffled order of the rows. It is drawn on the host, so that every device takes the same steps."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

ROWS_AHEAD = 1 << 19  # as many as an accelerator trains on in one call
FEWEST_ROWS = 10_000  # whose order takes longer to draw than to hand over from a thread


def draw_orders(rows: int, epochs: int, generator: torch.Generator) -> Tensor:
    """The epochs' orders, end to end."""
    orders = torch.empty(epochs, rows, dtype=torch.int64, device="cpu")
    for own in orders:
        torch.randperm(rows, generator=generator, out=own, device="cpu")
    return orders.flatten()


def _next_order(out: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return torch.randperm(len(out), generator=generator, out=out, device="cpu"), generator.get_state()


class OrdersAhead:
    """`draw_orders` for one number of rows, done in advance by a thread while an accelerator trains.

    The thread uses a copy of the generator. The original advances only when an order is taken, as checkpoints need.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1, "torchgd-shuffler")
        self._coming: deque[Future[tuple[Tensor, Tensor]]] = deque()
        self._copy, self._state = torch.Generator(), torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, rows: int, epochs: int, generator: torch.Generator) -> Tensor:
        if not torch.equal(self._state, generator.get_state()):  # the first call, or the fit has gone back
            self._copy, self._coming = generator.clone_state(), deque()
        while len(self._coming) < epochs + max(1, ROWS_AHEAD // rows):
            # torch reuses pinned memory, and copies from it without waiting.
            out = torch.empty(rows, dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda")
            self._coming.append(self._thread.submit(_next_order, out, self._copy))
        orders = torch.empty(epochs, rows, dtype=torch.int64, device=self._device)
        for own in orders:
            order, self._state = self._coming.popleft().result()
            own.copy_(order, non_blocking=True)
        generator.set_state(self._state)
        return orders.flatten()

"""Each epoch's shuffled order of the rows. It is drawn on the host, so that every device takes the same steps."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor


def draw_orders(rows: int, epochs: int, generator: torch.Generator) -> Tensor:
    """The epochs' orders, end to end."""
    orders = torch.empty(epochs, rows, dtype=torch.int64, device="cpu")
    for own in orders:
        torch.randperm(rows, generator=generator, out=own, device="cpu")
    return orders.flatten()


class OrdersAhead:
    """`draw_orders`, which a thread repeats in advance while an accelerator trains.

    The thread uses a copy of the generator. The original advances only when an order is taken, as checkpoints need.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "torchgd-shuffler")
        self._coming: tuple[tuple[int, int, bytes], torch.Generator, Future[Tensor]] | None = None

    def __call__(self, rows: int, epochs: int, generator: torch.Generator) -> Tensor:
        def request() -> tuple[int, int, bytes]:
            return rows, epochs, generator.get_state().numpy().tobytes()

        if self._coming and self._coming[0] == request():
            _, copy, drawing = self._coming
            orders = drawing.result()
            generator.set_state(copy.get_state())
        else:
            orders = draw_orders(rows, epochs, generator)
        copy = generator.clone_state()
        self._coming = request(), copy, self._thread.submit(draw_orders, rows, epochs, copy)
        return orders

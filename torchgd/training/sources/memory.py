"""Rows in memory."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchgd.training.rows import TensorRows, cut
from torchgd.training.sources.ahead import OrdersAhead
from torchgd.training.sources.base import Chunk, Chunks, ReadOptions, Source, checksums

FEWEST_ROWS = 10_000  # whose order takes longer to draw than to hand over from a thread


def draw_orders(rows: int, epochs: int, generator: torch.Generator) -> Tensor:
    """The epochs' shuffled orders, end to end. They are drawn on the host, so every device takes the same steps."""
    orders = torch.empty(epochs, rows, dtype=torch.int64, device="cpu")
    for own in orders:
        torch.randperm(rows, generator=generator, out=own, device="cpu")
    return orders.flatten()


class InMemory(Source):
    """All the rows as one chunk, which may hold the steps of several epochs."""

    def __init__(self, options: ReadOptions, rows: TensorRows) -> None:
        self.options = options
        self.sample = self.rows = rows
        ahead = not (rows.X.is_cpu or options.single_pass) and len(rows) >= FEWEST_ROWS
        self._ahead = OrdersAhead(rows.X.device) if ahead else None

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        size = len(self.sample)
        draw = self._ahead or draw_orders
        order = draw(size, len(epochs), generator) if generator else None
        yield Chunk(self.sample, cut(size, self.batch_size, len(epochs), order))

    def passes(self, epochs: int) -> float:
        return epochs

    def fingerprint(self) -> Mapping[str, object]:
        return checksums([self.sample])

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()

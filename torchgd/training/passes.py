"""Take an engine over an epoch's chunks, and add up what it finds."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.history import History
from torchgd.training.averaging import RankAveraging
from torchgd.training.divergence import is_running_away, loss_at_zero_weights, reference_loss
from torchgd.training.engine import Engine
from torchgd.training.engine_choice import choose_engine, kept_faithful
from torchgd.training.ranks import Ranks
from torchgd.training.sources import Chunk, InMemory, Source

KEPT_STEPS = 1 << 20  # a streamed epoch keeps the losses of about this many of its last steps, so memory stays flat


class Tally(NamedTuple):
    """Each epoch's loss over all ranks; the number of this rank's steps, and the losses of the last epoch's."""

    losses: NDArray[np.float64]
    steps: int
    step_losses: NDArray[np.float64]


def _end_to_end(arrays: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


class Passes:
    """The training in a fit's epochs.

    Args:
        engine_name: as `fit` was given it, for the chunks to come.
        generator: draws each epoch's order; None keeps the rows' own.

    Attributes:
        reference: from the first epoch on, a loss for an epoch that any sound descent gets below, if there is one.
    """

    def __init__(
        self,
        source: Source,
        engine: Engine,
        engine_name: str,
        generator: torch.Generator | None,
        ranks: Ranks,
        interval: int | None,
    ) -> None:
        self.task, self.engine, self.generator, self.ranks = engine.task, engine, generator, ranks
        self.source = source
        self.exchange = RankAveraging(self.task, source.size, ranks, interval) if ranks.size > 1 else None
        self.reference: float | None = None
        self._engine_name = engine_name
        self._terms = 1  # how many rows' losses an epoch's loss adds up

    @property
    def epochs_per_call(self) -> int:
        """How many epochs are worth one call to `take`, when nothing must happen between them."""
        return self.engine.epochs_per_call if isinstance(self.source, InMemory) and not self.exchange else 1

    def keep_faithful(self) -> None:
        successor = kept_faithful(self.engine)
        if successor is not self.engine:
            self.engine, self._engine_name = successor, successor.name

    def _turn_to(self, chunk: Chunk) -> bool:
        """Have an engine for the chunk's rows. Says if it is a new one."""
        if chunk.rows is self.engine.task.rows:
            return False
        task = replace(self.task, rows=chunk.rows, batch_size=self.source.options.batch_of(chunk.rows))
        self.engine = choose_engine(task, self._engine_name).following(self.engine)
        return True

    def _chunks(self, done: int, epochs: int) -> Generator[Chunk, None, None]:
        source = self.source
        if isinstance(source, InMemory):
            yield source.repeated(epochs, self.generator)
        else:
            yield from source.chunks(done, self.generator)

    def _steps_expected(self, history: History) -> int:
        size = self.source.size
        return ceil(size / self.task.batch_size) if size else history.steps // max(1, history.epochs)

    def take(self, history: History, epochs: int) -> Tally:
        """Train for the epochs that follow the history's."""
        chunks = self._chunks(history.epochs, epochs)
        try:
            return self._take(chunks, history, epochs)
        finally:
            self.engine.write_back()
            chunks.close()

    def runs_away(self, history: History, finished: bool) -> bool:
        """Whether the losses show divergence. Growth from a start near the optimum counts only past zero weights'."""
        if self.reference is None or not is_running_away(history, self.reference, finished):
            return False
        self.reference = max(self.reference, self._terms * max(self.ranks.gather(loss_at_zero_weights(self.task))))
        return is_running_away(history, self.reference, finished)

    def _take(self, chunks: Iterable[Chunk], history: History, epochs: int) -> Tally:
        exchange, mean = self.exchange, self.task.reduction == "mean"
        totals, rows, steps, first_loss, references = np.zeros(epochs), 0, 0, None, [0.0]
        recent: deque[NDArray[np.float64]] = deque()
        kept = 0
        if exchange:
            exchange.begin(self._steps_expected(history))
        for chunk in chunks:
            new, sizes = self._turn_to(chunk), chunk.steps.sizes[: len(chunk.steps.sizes) // epochs]
            pieces = exchange.pieces(self.engine, chunk.steps) if exchange else [chunk.steps]
            losses = _end_to_end([self.engine.train(piece, write_back=False) for piece in pieces])
            if not history.epochs and (new or not steps):
                first_loss = losses[0] / (1 if mean else sizes[0]) if first_loss is None else first_loss
                references.append(reference_loss(self.engine.task, first_loss))
            with np.errstate(all="ignore"):
                by_epoch = losses.reshape(epochs, -1)
                # Not a matrix product, which would wake the threads of NumPy's BLAS to spin beside ours.
                totals += np.einsum("es,s->e", by_epoch, sizes) if mean else by_epoch.sum(1)
            rows, steps = rows + int(sizes.sum()), steps + len(losses)
            recent.append(by_epoch[-1])
            kept += len(recent[-1])
            while kept - len(recent[0]) >= KEPT_STEPS:
                kept -= len(recent.popleft())
        if exchange:
            exchange.finish(self.engine)

        all_totals, all_rows, all_references = zip(*self.ranks.gather((totals, rows, max(references))), strict=True)
        self._terms = 1 if mean else sum(all_rows)
        if not history.epochs:
            self.reference = float(max(all_references)) * self._terms or None
        with np.errstate(all="ignore"):
            return Tally(np.sum(all_totals, 0) / (sum(all_rows) if mean else 1), steps, _end_to_end(list(recent)))

"""Take the engine over each epoch's chunks of rows, and record what it finds."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from math import ceil, nan
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from torchgd.history import Run
from torchgd.training.averaging import RankAveraging
from torchgd.training.divergence import DivergenceCheck
from torchgd.training.engine import Engine
from torchgd.training.rows import all_finite
from torchgd.training.snapshots import Snapshot, trained_parameters
from torchgd.training.sources import Chunk, InMemory, Source

Losses: TypeAlias = NDArray[np.float64]

KEPT_STEPS = 1 << 20  # a streamed epoch keeps the losses of about this many of its last steps, so memory stays flat


def current_lr(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr", nan))


def _end_to_end(arrays: list[Losses]) -> Losses:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


class _Tally:
    """Adds up the losses of some epochs, a chunk at a time.

    Attributes:
        totals: the sum of the rows' losses in each epoch.
        rows: in one epoch.
        first_loss: the first batch's, for one row.
        recent: the losses of the last epoch's last steps.
    """

    def __init__(self, epochs: int, mean: bool) -> None:
        self._mean = mean
        self.totals = np.zeros(epochs)
        self.rows = 0
        self.steps = 0
        self.first_loss = 0.0
        self.recent: deque[Losses] = deque()
        self._recent_steps = 0

    def add(self, losses: Losses, sizes: NDArray[np.int64]) -> float:
        """Take a chunk's steps in all the epochs. Returns its mean loss for a row in the last."""
        by_epoch = losses.reshape(len(self.totals), -1)
        sizes = sizes[: by_epoch.shape[1]]
        with np.errstate(all="ignore"):
            # Not a matrix product, which would wake the threads of NumPy's BLAS to spin beside ours.
            sums = np.einsum("es,s->e", by_epoch, sizes) if self._mean else by_epoch.sum(1)
            self.totals += sums
        if not self.steps:
            self.first_loss = float(losses[0] / (1 if self._mean else sizes[0]))
        rows = int(sizes.sum())
        self.rows += rows
        self.steps += len(losses)
        self.recent.append(by_epoch[-1])
        self._recent_steps += len(sizes)
        while self._recent_steps - len(self.recent[0]) >= KEPT_STEPS:
            self._recent_steps -= len(self.recent.popleft())
        return sums[-1] / rows


class Trainer:
    """The training in a fit's epochs.

    Args:
        generator: draws each epoch's order; None keeps the rows' own.

    Attributes:
        initial: the model and the optimizer as the first epoch found them.
    """

    def __init__(
        self, run: Run, source: Source, engine: Engine, generator: torch.Generator | None, sync_every: int | None
    ) -> None:
        self.run = run
        self.source = source
        self.engine = engine
        self.generator = generator
        self.exchange = RankAveraging(engine, source.size, run.ranks, sync_every) if run.ranks.size > 1 else None
        self.divergence = DivergenceCheck(engine.task, run.ranks)
        self.initial: Snapshot | None = None
        self._joins_epochs = isinstance(source, InMemory) and not self.exchange

    def averaged(self) -> AbstractContextManager[None]:
        """Put the weights in place, for a while, as callbacks are to see them."""
        return self.engine.average.installed() if self.engine.average else nullcontext()

    def train(self, most: int) -> bool:
        """Train for one epoch, or up to `most` where that is quicker. Returns False if the descent has diverged.

        An epoch that leaves numbers which are not finite is undone.
        """
        run = self.run
        history = run.history
        engine = self.engine
        optimizer = engine.task.optimizer
        epochs = min(most, engine.epochs_per_call) if most > 1 and self._joins_epochs else 1
        lr = current_lr(optimizer)
        before = Snapshot(run.model, optimizer)
        self.initial = self.initial or before
        order_state = self.generator.get_state() if self.generator and epochs > 1 else None

        with closing(self.source.chunks(range(history.epochs, history.epochs + epochs), self.generator)) as chunks:
            try:
                losses, steps, run.step_losses = self._take(chunks, epochs)
            finally:
                engine.write_back()
        finite = np.isfinite(losses).all() and all(all_finite(p.detach()) for p in trained_parameters(optimizer))
        if not finite or (epochs > 1 and self.divergence.has_climbed(losses.max())):
            with engine.uninterrupted:
                before.restore()
            if epochs == 1:
                run.undone_steps = steps
                return False
            # Go over the same epochs singly, to end at the one where it went wrong.
            self._joins_epochs = False
            if self.generator and order_state is not None:
                self.generator.set_state(order_state)
            return self.train(1)

        with engine.uninterrupted:
            history.add_epochs(losses, run.clock.lap())
            history.lr += [lr] * epochs
            history.steps += steps
        return not self.divergence.is_running_away(history, finished=history.epochs == run.epochs)

    def _take(self, chunks: Iterable[Chunk], epochs: int) -> tuple[Losses, int, Losses]:
        """Returns each epoch's loss over all ranks, the number of this rank's steps, and the last epoch's losses."""
        engine = self.engine
        exchange = self.exchange
        history = self.run.history
        tally = _Tally(epochs, engine.task.criterion.mean)
        if exchange:
            exchange.begin(self._expected_steps())
        for chunk in chunks:
            engine.use_rows(chunk.rows, self.source.options.batch_of(chunk.rows))
            pieces = exchange.pieces(chunk.steps) if exchange else [chunk.steps]
            losses = _end_to_end([engine.train(piece, write_back=False) for piece in pieces])
            loss_per_row = tally.add(losses, chunk.steps.sizes)
            if self.source.rows is None:
                self.divergence.note_chunk(chunk.rows, loss_per_row)
        if exchange:
            exchange.finish()

        everyones = self.run.ranks.gather((tally.totals, tally.rows, tally.first_loss))
        totals, rows, first_losses = zip(*everyones, strict=True)
        self.divergence.note_epoch(sum(rows), None if history.epochs else max(first_losses))
        with np.errstate(all="ignore"):
            epoch_losses = np.sum(totals, 0) / (sum(rows) if engine.task.criterion.mean else 1)
        return epoch_losses, tally.steps, _end_to_end(list(tally.recent))

    def _expected_steps(self) -> int:
        """In an epoch on this rank; 0 before a stream's first."""
        if self.source.size:
            return ceil(self.source.size / self.engine.task.batch_size)
        return self.run.history.steps // max(1, self.run.history.epochs)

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
from torchgd.runtime.ranks import Ranks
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


class Trainer:
    """The training in a fit's epochs.

    Args:
        generator: draws each epoch's order; None keeps the rows' own.

    Attributes:
        initial: the model and the optimizer as the first epoch found them.
    """

    def __init__(
        self,
        run: Run,
        source: Source,
        engine: Engine,
        generator: torch.Generator | None,
        ranks: Ranks,
        sync_every: int | None,
    ) -> None:
        self.run, self.source, self.engine, self.generator, self.ranks = run, source, engine, generator, ranks
        self.exchange = RankAveraging(engine, source.size, ranks, sync_every) if ranks.size > 1 else None
        self.divergence = DivergenceCheck(engine.task, ranks)
        self.initial: Snapshot | None = None
        self._joins_epochs = isinstance(source, InMemory) and not self.exchange

    def averaged(self) -> AbstractContextManager[None]:
        """Put the weights in place, for a while, as callbacks are to see them."""
        return self.engine.average.installed() if self.engine.average else nullcontext()

    def train(self, most: int) -> bool:
        """Train for one epoch, or up to `most` where that is quicker. Returns False if the descent has diverged.

        An epoch that leaves numbers which are not finite is undone.
        """
        run, history, engine, generator = self.run, self.run.history, self.engine, self.generator
        epochs = min(most, engine.epochs_per_call) if most > 1 and self._joins_epochs else 1
        before, lr = Snapshot(run.model, run.optimizer), current_lr(run.optimizer)
        self.initial = self.initial or before
        random_state = generator.get_state() if generator and epochs > 1 else None

        with closing(self.source.chunks(range(history.epochs, history.epochs + epochs), generator)) as chunks:
            try:
                losses, steps, step_losses = self._take(chunks, epochs)
            finally:
                engine.write_back()
        finite = np.isfinite(losses).all() and all(all_finite(p.detach()) for p in trained_parameters(run.optimizer))
        if not finite or (epochs > 1 and self.divergence.has_climbed(losses.max())):
            with engine.uninterrupted:
                before.restore()
            if epochs == 1:
                return False
            # Go over the same epochs singly, to end at the one where it went wrong.
            self._joins_epochs = False
            if generator and random_state is not None:
                generator.set_state(random_state)
            return self.train(1)

        with engine.uninterrupted:
            run.add_epochs(losses)
            history.lr += [lr] * epochs
            history.steps += steps
        run.step_losses = step_losses
        return not self.divergence.is_running_away(history, finished=history.epochs == run.epochs)

    def _take(self, chunks: Iterable[Chunk], epochs: int) -> tuple[Losses, int, Losses]:
        """Returns each epoch's loss over all ranks, the number of this rank's steps, and the last epoch's losses."""
        engine, exchange, history, size = self.engine, self.exchange, self.run.history, self.source.size
        mean = engine.task.criterion.mean
        totals, rows, steps, first_loss = np.zeros(epochs), 0, 0, 0.0
        recent: deque[Losses] = deque()
        kept = 0
        if exchange:
            exchange.begin(ceil(size / engine.task.batch_size) if size else history.steps // max(1, history.epochs))
        for chunk in chunks:
            engine.turn_to(chunk.rows, self.source.options.batch_of(chunk.rows))
            pieces = exchange.pieces(chunk.steps) if exchange else [chunk.steps]
            losses = _end_to_end([engine.train(piece, write_back=False) for piece in pieces])
            by_epoch = losses.reshape(epochs, -1)
            sizes = chunk.steps.sizes[: by_epoch.shape[1]]
            with np.errstate(all="ignore"):
                # Not a matrix product, which would wake the threads of NumPy's BLAS to spin beside ours.
                own = np.einsum("es,s->e", by_epoch, sizes) if mean else by_epoch.sum(1)
                totals += own
            if not steps:
                first_loss = float(losses[0] / (1 if mean else sizes[0]))
            count = int(sizes.sum())
            if size is None:
                self.divergence.note_chunk(chunk.rows, own[-1] / count)
            rows, steps = rows + count, steps + len(losses)
            recent.append(by_epoch[-1])
            kept += len(recent[-1])
            while kept - len(recent[0]) >= KEPT_STEPS:
                kept -= len(recent.popleft())
        if exchange:
            exchange.finish()

        all_totals, all_rows, first_losses = zip(*self.ranks.gather((totals, rows, first_loss)), strict=True)
        self.divergence.note_epoch(sum(all_rows), None if history.epochs else max(first_losses))
        with np.errstate(all="ignore"):
            return np.sum(all_totals, 0) / (sum(all_rows) if mean else 1), steps, _end_to_end(list(recent))

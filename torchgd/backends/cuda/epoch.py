"""Train a linear model with `epoch_kernel`: lay the work out over the card, and prepare each launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchgd.backends.cuda.epoch_kernel import epoch_kernel
from torchgd.backends.cuda.exchange import new_mailboxes
from torchgd.backends.cuda.launch import Launcher, processors
from torchgd.backends.cuda.tracing import Traced, traced_loss, traced_update
from torchgd.backends.operands import Batches, EpochKernel, TrainedParameter, TrainingProblem, WorkspaceCache

# `scripts/check_cuda.py` searches over the first three.
SLICE_BYTES = 256  # of a row, for one program
TILE_BYTES = 16 << 10  # the tile in use and the one on its way are both in registers
WARPS = 4  # and twice as many for slices that are wider than they read at once
WIDEST_SLICE_BYTES = 16 << 10
TALLEST_TILE = 128
MOST_TILES = 128  # for one step; beyond that, matrix products are quicker


class Tiling(NamedTuple):
    """Each output's weights are cut into `slices` of `wide` features. A batch is `tiles` tiles of `tall` rows."""

    wide: int
    slices: int
    tall: int
    tiles: int


def _tied_outputs(problem: TrainingProblem) -> int:
    return problem.outputs if problem.loss.tied else 1


def _tiling(problem: TrainingProblem, batch_size: int) -> Tiling:
    """Programs that wait for each other must all run at once, so there are no more of them than processors."""
    features = problem.X.shape[1]
    itemsize = problem.X.dtype.itemsize
    most_slices = max(1, min(processors(problem.X.device) // problem.outputs, 32))
    wide = next_power_of_2(features)
    if wide * itemsize * batch_size > 2 * TILE_BYTES or wide * itemsize > 4096:  # else exchanging scores takes longer
        wide = min(wide, max(SLICE_BYTES // itemsize, next_power_of_2(cdiv(features, most_slices))))
    row_bytes = max(wide, 2 * next_power_of_2(_tied_outputs(problem))) * itemsize
    tall = max(1, min(TILE_BYTES // row_bytes, next_power_of_2(batch_size), TALLEST_TILE))
    return Tiling(wide, cdiv(features, wide), tall, cdiv(batch_size, tall))


def suits(problem: TrainingProblem, batch_size: int) -> bool:
    """Whether the kernel can train on this problem, and sooner than matrix products."""
    at_once = processors(problem.X.device)
    tiling = _tiling(problem, batch_size)
    return (
        not problem.hidden
        and problem.clip_norm is None
        and not problem.X.is_sparse_csr
        and len(problem.X) < 1 << 31
        and _tied_outputs(problem) <= at_once
        and tiling.wide * problem.X.dtype.itemsize <= WIDEST_SLICE_BYTES
        and cdiv(problem.outputs, at_once) * tiling.tiles <= MOST_TILES
    )


class Epoch(EpochKernel):
    """Trains on one problem that `suits`, a run of steps at a time. It borrows nothing between runs."""

    def __init__(self, problem: TrainingProblem, batch_size: int, passes: float, workspaces: WorkspaceCache) -> None:
        self._problem = problem
        self._tiling = _tiling(problem, batch_size)
        self._places: tuple[tuple[bytes, bytes], Tensor, Tensor] | None = None

    def _order(self, batches: Batches) -> Tensor:
        """Each batch's rows, filled with −1 to whole tiles, and then two batches of none."""
        key = batches.starts.tobytes(), batches.sizes.tobytes()  # the same in every epoch
        if self._places is None or self._places[0] != key:
            bounds = np.zeros((2, len(batches.sizes) + 2, 1), np.int64)
            bounds[:, :-2, 0] = batches.starts, batches.sizes
            starts, sizes = torch.from_numpy(bounds).to(self._problem.X.device, non_blocking=True)
            offsets = torch.arange(self._tiling.tiles * self._tiling.tall, device=starts.device)
            padding = offsets >= sizes
            self._places = key, (starts + offsets).masked_fill_(padding, 0), padding
        _, places, padding = self._places
        assert batches.order is not None
        return batches.order.take(places).masked_fill_(padding, -1).int()

    def _schedule(self, parameters: Sequence[TrainedParameter], updates: Sequence[Traced], batches: Batches) -> Tensor:
        """A row for each step: the factor on its loss, and then the scalars that each update takes."""
        X = self._problem.X
        steps = np.arange(len(batches.sizes), dtype=np.float64)
        columns: list = [1 / batches.sizes if self._problem.mean else 1]
        with np.errstate(all="ignore"):
            for trained, update in zip(parameters, updates, strict=True):
                columns += update.on_host((trained.t + steps, trained.averaged + 1 + steps, *trained.settings.T), float)
            table = np.empty((len(steps), len(columns)), f"f{X.itemsize}")
            for number, column in enumerate(columns):
                table[:, number] = column
        return torch.from_numpy(table).to(X.device, non_blocking=True)

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Launch the kernel, and wait for its losses."""
        problem = self._problem
        X = problem.X
        outputs = problem.outputs
        tied = _tied_outputs(problem)
        wide, slices, tall, tiles = self._tiling
        steps = len(batches.sizes)
        updates = [traced_update(own.update, own.average is not None) for own in parameters]
        weight, bias = updates
        losses = X.new_empty((outputs, steps, tall))
        mailboxes = new_mailboxes(2 * outputs * slices * tall, like=X)  # each program has two exchanges
        contiguous = [tuple(tensor.contiguous() for tensor in trained.tensors) for trained in parameters]
        tables = self._order(batches), self._schedule(parameters, updates, batches), losses, mailboxes
        arguments = X, problem.y, problem.weights, *tables, *contiguous, X.shape[1], steps, tiles
        formulas = traced_loss(problem.loss).blocks, weight.blocks, weight.scalar_count, bias.blocks, bias.scalar_count
        shapes = tall, wide, slices, next_power_of_2(slices), tied, next_power_of_2(tied)
        warps = 2 * WARPS if wide * X.itemsize > 512 * WARPS else WARPS  # a warp reads 512 bytes at once
        together = slices > 1 or tied > 1
        # Without a stated limit the assembler spills registers, to make room for more programs than there are.
        launch = Launcher(epoch_kernel, outputs * slices, warps, arguments, formulas + shapes, together, maxnreg=255)
        launch(*arguments)
        for trained, results in zip(parameters, contiguous, strict=True):
            for tensor, result in zip(trained.tensors, results, strict=True):
                if result is not tensor:
                    tensor.copy_(result)
            torch._C._increment_version(trained.tensors)  # autograd cannot see a kernel's writes
        return losses.sum((0, 2), dtype=torch.float64).cpu()

"""Traced loops over a whole batch's gradients: add up the shards', clip them, and update the parameters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.records import RowBlock, UpdateCall, row_range
from torchgd.backends.cpu.updates import Updater
from torchgd.formulas.rules import Update
from torchgd.runtime.jit.records import Doubles, Reals, Word
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, register_lanes, when

_NORM_GUARD = 1e-6  # torch.nn.utils.clip_grad_norm_ adds this to the norm that it divides by


class Updates(NamedTuple):
    """What follows each batch for one layer, in the order of its `updates`. None is nothing."""

    weight: Update | None
    weight_average: Update | None
    bias: Update | None
    bias_average: Update | None


class Gradient(NamedTuple):
    """The gradient of a block of one parameter. Its padding, and the gap after it, hold zeros."""

    values: Reals
    size: Word
    shards: Word
    shard_stride: Word  # elements from one shard's gradient to the next shard's

    # For clipping. Even and odd steps each have a row of `squares`, so that none is written while it is read.
    squares: Doubles  # a column for the squared length of each gradient in the model, and then one that is not read
    gradients: Word  # in the model
    number: Word  # of this one's column
    clip_norm: Doubles

    def squares_at(self, step: Value) -> Pointer:
        return self.squares + (step & 1) * (self.gradients + 1)

    def vectors(self, lanes: int) -> Iterator[Pointer]:
        for at in loop(0, self.size, lanes):
            yield self.values + at


def add_up_shards(dtype: np.dtype, gradient_at: Value, block_at: Value) -> None:
    """Add the other shards' gradients to the first's. A batch of fewer rows than shards leaves some without any."""
    gradient = gradient_at.read(Gradient, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    for shard in loop(1, gradient.shards):
        start, stop = row_range(shard, gradient.shards, block.batch_size)
        with when(start < stop):
            for vector in gradient.vectors(lanes):
                vector.add((vector + shard * gradient.shard_stride).load(lanes))


def measure(dtype: np.dtype, gradient_at: Value, block_at: Value) -> None:
    """Note the gradient's squared length."""
    gradient = gradient_at.read(Gradient, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = 2 * register_lanes(dtype)
    total = Variable(block.step.zeros(np.float64, lanes))
    for vector in gradient.vectors(lanes):
        values = vector.load(lanes).to(np.float64)
        total.add(values * values)
    gradient.squares_at(block.step)[gradient.number] = total.value.sum()


def clip(dtype: np.dtype, gradient_at: Value, block_at: Value) -> None:
    """Once all the gradients are measured: g ×= min(1, clip_norm / their joint length)"""
    gradient = gradient_at.read(Gradient, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    total = Variable(block.step.zeros(np.float64))
    for number in loop(0, gradient.gradients):
        total.add(gradient.squares_at(block.step)[number])
    factor = gradient.clip_norm[0] / (total.value.sqrt() + _NORM_GUARD)
    with when(factor < 1):
        for vector in gradient.vectors(lanes):
            vector.store(vector.load(lanes) * factor)


def apply_update(update: Update, dtype: np.dtype, call_at: Value, block_at: Value) -> None:
    """Make an `UpdateCall` on every element."""
    call = call_at.read(UpdateCall)
    block = block_at.read(RowBlock)
    Updater.at_step(update, dtype, call, block.step).update_range(call.gradient, 0, call.size)

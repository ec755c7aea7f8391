"""Traced code that reads the labels, and applies a loss to a block of scores."""

from typing import Any

import numpy as np

from torchgd.backends.cpu.records import Labels, Part
from torchgd.formulas.losses import Loss
from torchgd.jit.simd import Value, Variable, joined, lanes_of, loop, when


def targets(part: Any, dtype: np.dtype, rows: list[Value], output: Value, lanes: int) -> Value:
    """Each row's targets for so many of the part's outputs from this one on, end to end."""
    labels, first = part.labels.read(Labels), part.first + output
    y = Variable(first.zeros(dtype, lanes * len(rows)))
    with when(labels.classes != 0):
        own = joined([first.counting(lanes) - labels.classes.pointer(np.int64)[row] for row in rows]) == 0
        y.set(own.choose(y.value.like(1.0), -1.0))
    with when(labels.classes == 0):
        real = output.counting(lanes) < part.width if lanes > 1 else None
        y.set(
            joined([(labels.targets.pointer(dtype) + row * labels.outputs + first).load(lanes, real) for row in rows])
        )
    return y.value


def row_weights(labels: Any, dtype: np.dtype, rows: list[Value]) -> Value:
    weights = Variable(rows[0].zeros(dtype, len(rows)) + 1)
    with when(labels.weights != 0):
        weights.set(joined([(labels.weights.pointer(dtype) + row).load(1) for row in rows]))
    return weights.value


def batch_share(labels: Any, size: Value) -> Value:
    """Each row's share of its batch's loss."""
    return (labels.mean != 0).choose(1 / size.to(np.float64), 1.0)


def prefetch_labels(part: Any, dtype: np.dtype, *rows: Value) -> None:
    labels = part.labels.read(Labels)
    first = (labels.classes != 0).choose(labels.classes, labels.targets + part.first * dtype.itemsize)
    pitch = (labels.classes != 0).choose(8, labels.outputs * dtype.itemsize)
    for row in rows:
        (first + row * pitch).pointer(dtype).prefetch()
    with when(labels.weights != 0):
        for row in rows:
            (labels.weights.pointer(dtype) + row).prefetch()


def compare(
    loss: Loss,
    dtype: np.dtype,
    part_at: Value,
    order_at: Value,
    count: Value,
    done: Value,
    batch_size: Value,
    factor_at: Value,
) -> Value:
    """Add the bias to the block's scores, replace them with their slopes, and return the block's share of the loss.

    `done` rows of the batch came before the block: the bias gradient starts afresh when that is 0. The true weights
    are the stored ones times the double at `factor_at`.
    """
    part = part_at.read(Part)
    labels = part.labels.read(Labels)
    order, lanes = order_at.pointer(np.int64), lanes_of(dtype)
    share = batch_share(labels, batch_size)
    factor = factor_at.pointer(np.float64).constant(0)
    total = Variable(count.zeros(np.float64, lanes))

    for output in loop(0, part.width, lanes):
        real = output.counting(lanes) < part.width
        bias = (part.bias.pointer(dtype) + output).load(lanes)
        bias_gradient = part.bias_gradient.pointer(dtype) + output
        slope_sum = Variable(count.zeros(dtype, lanes))
        for i in loop(0, count):
            scores = part.scores.pointer(dtype) + i * part.pitch + output
            z, y = scores.load(lanes) * factor + bias, targets(part, dtype, [order[i]], output, lanes)
            weight = row_weights(labels, dtype, [order[i]]).lane(0)
            slope = real.choose(loss.slope(z, y) * (share * weight), 0.0)
            total.add(real.choose(loss.value(z, y) * weight, 0.0).to(np.float64))
            slope_sum.add(slope)
            scores.store(slope)
        bias_gradient.store(slope_sum.value + (done == 0).choose(0.0, bias_gradient.load(lanes)))
    return total.value.sum() * share

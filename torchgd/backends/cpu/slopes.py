"""Traced code that reads the labels, and applies a loss to a block of scores."""

import torch

from torchgd.backends.cpu.job import Labels, Part
from torchgd.backends.cpu.lanes import Value, Variable, lanes_of, loop, when
from torchgd.formulas.losses import Loss


def targets(part: Part, dtype: torch.dtype, row: Value, output: Value, lanes: int) -> Value:
    """A row's targets for the part's outputs from this one on."""
    labels, first = part.labels.read(Labels), part.first + output
    y = Variable(row.zeros(dtype, lanes))
    with when(labels.classes != 0):
        y.set((first.counting(lanes) == labels.classes.pointer(torch.int64)[row]).choose(y.value.like(1.0), -1.0))
    with when(labels.classes == 0):
        real = output.counting(lanes) < part.width if lanes > 1 else None
        y.set((labels.targets.pointer(dtype) + row * labels.outputs + first).load(lanes, real))
    return y.value


def row_weight(labels: Labels, dtype: torch.dtype, row: Value) -> Value:
    weight = Variable(row.zeros(dtype).like(1.0))
    with when(labels.weights != 0):
        weight.set(labels.weights.pointer(dtype)[row])
    return weight.value


def prefetch_labels(part: Part, dtype: torch.dtype, row: Value) -> None:
    labels = part.labels.read(Labels)
    target = labels.targets + (row * labels.outputs + part.first) * dtype.itemsize
    (labels.classes != 0).choose(labels.classes + 8 * row, target).pointer(dtype).prefetch()
    with when(labels.weights != 0):
        (labels.weights.pointer(dtype) + row).prefetch()


def compare(
    loss: Loss,
    dtype: torch.dtype,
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
    order, lanes = order_at.pointer(torch.int64), lanes_of(dtype)
    share = (labels.mean != 0).choose(1 / batch_size.to(torch.float64), 1.0)
    factor = factor_at.pointer(torch.float64).constant(0)
    total = Variable(count.zeros(torch.float64, lanes))

    for output in loop(0, part.width, lanes):
        real = output.counting(lanes) < part.width
        bias = (part.bias.pointer(dtype) + output).load(lanes)
        bias_gradient = part.bias_gradient.pointer(dtype) + output
        slope_sum = Variable((done == 0).choose(0.0, bias_gradient.load(lanes)))
        for i in loop(0, count):
            scores = part.scores.pointer(dtype) + i * part.pitch + output
            z, y = scores.load(lanes) * factor + bias, targets(part, dtype, order[i], output, lanes)
            weight = row_weight(labels, dtype, order[i])
            slope = real.choose(loss.slope(z, y) * (share * weight), 0.0)
            total.add(real.choose(loss.value(z, y) * weight, 0.0).to(torch.float64))
            slope_sum.add(slope)
            scores.store(slope)
        bias_gradient.store(slope_sum.value)
    return total.value.sum() * share

"""The traced loop that applies a loss to a block of scores."""

import torch

from torchgd.backends.cpu.job import Labels, Part
from torchgd.backends.cpu.lanes import Value, Variable, cases, lanes_of, loop
from torchgd.formulas.losses import Loss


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

    for has_classes in cases((labels.classes != 0).to(torch.int64), (0, 1)):
        for has_weights in cases((labels.weights != 0).to(torch.int64), (0, 1)):
            for output in loop(0, part.width, lanes):
                real = output.counting(lanes) < part.width
                bias = (part.bias.pointer(dtype) + output).load(lanes)
                bias_gradient = part.bias_gradient.pointer(dtype) + output
                slope_sum = Variable((done == 0).choose(0.0, bias_gradient.load(lanes)))
                for i in loop(0, count):
                    row, scores = order[i], part.scores.pointer(dtype) + i * part.pitch + output
                    if has_classes:
                        own = (part.first + output).counting(lanes) == labels.classes.pointer(torch.int64)[row]
                        y = own.choose(bias.like(1.0), -1.0)
                    else:
                        y = (labels.targets.pointer(dtype) + row * labels.outputs + part.first + output).load(
                            lanes, real
                        )
                    z = scores.load(lanes) * factor + bias
                    weight = labels.weights.pointer(dtype)[row] if has_weights else 1.0
                    slope = real.choose(loss.slope(z, y) * (share * weight), 0.0)
                    total.add(real.choose(loss.value(z, y) * weight, 0.0).to(torch.float64))
                    slope_sum.add(slope)
                    scores.store(slope)
                bias_gradient.store(slope_sum.value)
    return total.value.sum() * share

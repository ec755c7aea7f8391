"""Traced code that reads each row's targets and its weight in the loss."""

import numpy as np

from torchgd.backends.cpu.records import Layer, RowBlock
from torchgd.backends.cpu.tiles import joined
from torchgd.runtime.jit.simd import Value, Variable, when


def targets(layer: Layer, rows: list[Value], output: Value, lanes: int) -> Value:
    """Each row's targets for so many of the layer's outputs from this one on, end to end."""
    labels = [layer.y + row * layer.y_stride for row in rows]
    y = Variable(output.zeros(layer.dtype, lanes * len(rows)))
    with when(layer.has_classes != 0):
        classes = (layer.first_output + output).counting(lanes)
        is_own = joined([classes - label.pointer(np.int64)[0] for label in labels]) == 0
        y.set(is_own.choose(y.value.like(1.0), -1.0))
    with when(layer.has_classes == 0):
        real = output.counting(lanes) < layer.width if lanes > 1 else None
        y.set(joined([(label.pointer(layer.dtype) + output).load(lanes, real) for label in labels]))
    return y.value


def row_weights(layer: Layer, rows: list[Value]) -> Value:
    weights = Variable(rows[0].zeros(layer.dtype, len(rows)) + 1)
    with when(layer.row_weights.address != 0):
        weights.set(joined([(layer.row_weights + row).load(1) for row in rows]))
    return weights.value


def batch_share(layer: Layer, block: RowBlock) -> Value:
    """Each row's share of its batch's loss."""
    return (layer.mean != 0).choose(1 / block.batch_size.to(np.float64), 1.0)


def prefetch_labels(layer: Layer, *rows: Value) -> None:
    for row in rows:
        (layer.y + row * layer.y_stride).pointer(layer.dtype).prefetch()
    with when(layer.row_weights.address != 0):
        for row in rows:
            (layer.row_weights + row).prefetch()

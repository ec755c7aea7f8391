"""Traced code that reads each row's targets and its weight in the loss."""

import numpy as np

from torchgd.backends.cpu.records import Block, Part
from torchgd.backends.cpu.tiles import joined
from torchgd.runtime.jit.simd import Value, Variable, when


def targets(part: Part, rows: list[Value], output: Value, lanes: int) -> Value:
    """Each row's targets for so many of the part's outputs from this one on, end to end."""
    labels = [part.y + row * part.y_stride for row in rows]
    y = Variable(output.zeros(part.dtype, lanes * len(rows)))
    with when(part.has_classes != 0):
        classes = (part.first_output + output).counting(lanes)
        is_own = joined([classes - label.pointer(np.int64)[0] for label in labels]) == 0
        y.set(is_own.choose(y.value.like(1.0), -1.0))
    with when(part.has_classes == 0):
        real = output.counting(lanes) < part.width if lanes > 1 else None
        y.set(joined([(label.pointer(part.dtype) + output).load(lanes, real) for label in labels]))
    return y.value


def row_weights(part: Part, rows: list[Value]) -> Value:
    weights = Variable(rows[0].zeros(part.dtype, len(rows)) + 1)
    with when(part.row_weights.address != 0):
        weights.set(joined([(part.row_weights + row).load(1) for row in rows]))
    return weights.value


def batch_share(part: Part, block: Block) -> Value:
    """Each row's share of its batch's loss."""
    return (part.mean != 0).choose(1 / block.batch_size.to(np.float64), 1.0)


def prefetch_labels(part: Part, *rows: Value) -> None:
    for row in rows:
        (part.y + row * part.y_stride).pointer(part.dtype).prefetch()
    with when(part.row_weights.address != 0):
        for row in rows:
            (part.row_weights + row).prefetch()

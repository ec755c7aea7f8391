"""Traced code that reads each row's targets and its weight in the loss."""

import numpy as np

from torchgd.backends.cpu.records import Labels, Part
from torchgd.jit.simd import Value, Variable, joined, when


def targets(part: Part, dtype: np.dtype, rows: list[Value], output: Value, lanes: int) -> Value:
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


def row_weights(labels: Labels, dtype: np.dtype, rows: list[Value]) -> Value:
    weights = Variable(rows[0].zeros(dtype, len(rows)) + 1)
    with when(labels.weights != 0):
        weights.set(joined([(labels.weights.pointer(dtype) + row).load(1) for row in rows]))
    return weights.value


def batch_share(labels: Labels, size: Value) -> Value:
    """Each row's share of its batch's loss."""
    return (labels.mean != 0).choose(1 / size.to(np.float64), 1.0)


def prefetch_labels(part: Part, dtype: np.dtype, *rows: Value) -> None:
    labels = part.labels.read(Labels)
    first = (labels.classes != 0).choose(labels.classes, labels.targets + part.first * dtype.itemsize)
    pitch = (labels.classes != 0).choose(8, labels.outputs * dtype.itemsize)
    for row in rows:
        (first + row * pitch).pointer(dtype).prefetch()
    with when(labels.weights != 0):
        for row in rows:
            (labels.weights.pointer(dtype) + row).prefetch()

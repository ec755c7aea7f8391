"""The traced loop over steps on one dense row each.

Such a step is so short that its time is the wait for each result in turn. So one kernel does it all, an output at a
time, and neither the score nor the gradient goes to memory.
"""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from torchgd.backends.cpu.dense_by_feature import masked_strides
from torchgd.backends.cpu.labels import prefetch_labels, row_weights, targets
from torchgd.backends.cpu.records import Job, Labels, Part, RowArrays, Schedule, UpdateCall
from torchgd.backends.cpu.updates import element_updater
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.formulas.rules import RUNNING_MEAN, Update
from torchgd.jit.simd import Pointer, Value, Variable, loop, register_lanes, when

SUMS = 4  # a lone sum would wait on itself at every addition
AHEAD_BYTES, MOST_AHEAD = 4096, 16  # how far on rows are prefetched


def _dot(row: Pointer, weights: Pointer, features: Value, coming: Pointer) -> Value:
    lanes = register_lanes(row.dtype)
    whole, total = features & -(SUMS * lanes), Variable(features.zeros(row.dtype, lanes))
    with when(whole > 0):
        sums = [Variable(total.value) for _ in range(SUMS)]
        for at in loop(0, whole, SUMS * lanes):
            for i, own in enumerate(sums):
                if i % 2 == 0:
                    (coming + at + i * lanes).prefetch()
                own.add((row + at + i * lanes).load(lanes) * (weights + at + i * lanes).load(lanes))
        total.set(sum((own.value for own in sums[1:]), sums[0].value))
    for at, mask in masked_strides(whole, features, lanes):
        (coming + at).prefetch()
        total.add((row + at).load(lanes, mask) * (weights + at).load(lanes, mask))
    return total.value.sum().spread(1)


def train_row_by_row(
    loss: Loss,
    dtype: np.dtype,
    updates: tuple[Update | None, Update | None],
    averaged: tuple[bool, bool],
    job_at: Value,
    number: Value,
) -> None:
    """Take one range of outputs through all the job's steps. The updates are the weight's and the bias's."""
    job = job_at.read(Job)
    part = job.parts.read(Part, number)
    rows, labels, order = part.rows.read(RowArrays), part.labels.read(Labels), job.order.pointer(np.int64)
    X, lanes, padded = rows.values.pointer(dtype), register_lanes(dtype), part.output_stride
    ahead = (number.like(AHEAD_BYTES // dtype.itemsize) // rows.features + 1).at_most(MOST_AHEAD)
    means = [Update(RUNNING_MEAN) if own else None for own in averaged]
    kinds = updates[0], means[0], updates[1], means[1]

    def updater(kind: int, step: Value) -> Callable[[Value, Value], None] | None:
        update, i = kinds[kind], sum(map(bool, kinds[:kind]))
        call, schedule = job.updates.read(UpdateCall, number * job.update_count + i), job.schedules.read(Schedule, i)
        settings = schedule.settings + step * schedule.stride
        return update and element_updater(update, dtype, call.tensors, schedule.t + step, settings)

    for step in loop(0, job.steps):
        start = job.starts.pointer(np.int64)[step]
        index, coming = order[start], order[(start + ahead).at_most(job.order_size - 1)]
        row, coming_row = X + index * rows.features, X + coming * rows.features
        (coming_row + rows.features + -1).prefetch()
        prefetch_labels(part, dtype, coming)
        update_weights, average_weights, update_bias, average_bias = (updater(kind, step) for kind in range(4))
        factor, total = row_weights(labels, dtype, [index]), Variable(step.zeros(np.float64, 1))

        for output in loop(0, part.width):
            first, bias = output * padded, part.bias.pointer(dtype) + output
            weights = part.weight.pointer(dtype) + first
            z, y = (
                _dot(row, weights, rows.features, coming_row) + bias.load(1),
                targets(part, dtype, [index], output, 1),
            )
            slope = evaluate(loss.slope, z, y) * factor
            total.add((evaluate(loss.value, z, y) * factor).to(np.float64))
            if update_weights:
                with when((slope != 0).any()) if updates[0] and updates[0].rests else nullcontext():
                    for at, mask in masked_strides(step.like(0), rows.features, lanes):
                        update_weights(first + at, (row + at).load(lanes, mask) * slope.lane(0))
            if average_weights:
                for at in loop(0, padded, lanes):
                    average_weights(first + at, (weights + at).load(lanes))
            if update_bias:
                update_bias(output, slope)
            if average_bias:
                average_bias(output, bias.load(1))
        (job.losses.pointer(np.float64) + number * job.steps + step).store(total.value)

"""The traced loop over steps on one dense row each, in the layout of `dense_by_feature`.

Such a step is so short that its time is the wait for each result in turn. So one kernel does it all, an output at a
time, and neither the score nor the gradient goes to memory.
"""

from contextlib import nullcontext

import numpy as np

from torchgd.backends.cpu.gradients import Updates
from torchgd.backends.cpu.labels import prefetch_labels, row_weights, targets
from torchgd.backends.cpu.records import Call, Job, Layer, ThreadPart, UpdateCall
from torchgd.backends.cpu.tiles import dot_products, masked_strides
from torchgd.backends.cpu.updates import Updater
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.runtime.jit.processor import subnormals_flushed
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, register_lanes, when

AHEAD_BYTES = 4096  # rows are prefetched so far on,
MOST_AHEAD = 16  # but by no more than so many rows


def _step(loss: Loss, updates: Updates, long: bool, layer: Layer, step: Value, number: Value, coming: Pointer) -> Value:
    """Take a step on the row of that number, and return its loss."""
    row = layer.dense_row(number)
    lanes = register_lanes(layer.dtype)
    update_weights, average_weights, update_bias, average_bias = (
        update and Updater.at_step(update, layer.dtype, layer.updates.read(UpdateCall, i), step)
        for i, update in enumerate(updates)
    )
    factor = row_weights(layer, [number])
    total = Variable(step.zeros(np.float64, 1))
    for output in loop(0, layer.width):
        first = output * layer.weight_stride
        bias = layer.bias + output
        z = dot_products([row], [layer.weight + first], 0, layer.features, [coming], long)[0] + bias.load(1)
        y = targets(layer, [number], output, 1)
        slope = evaluate(loss.slope, z, y) * factor
        total.add((evaluate(loss.value, z, y) * factor).to(np.float64))
        if update_weights:
            with when((slope != 0).any()) if update_weights.update.rests else nullcontext():
                for at, mask in masked_strides(0, layer.features, lanes):
                    update_weights(first + at, (row + at).load(lanes, mask) * slope.lane(0))
        if average_weights:
            for at in loop(first, first + layer.weight_stride, lanes):
                average_weights(at, (layer.weight + at).load(lanes))
        if update_bias:
            update_bias(output, slope)
        if average_bias:
            average_bias(output, bias.load(1))
    return total.value


def train_row_by_row(loss: Loss, updates: Updates, long: bool, dtype: np.dtype, job_at: Value, number: Value) -> None:
    """Take one range of outputs through all the job's steps, in place of `training_loop.train`.

    The part's only call names its layer. `long` is that of `dot_products`.
    """
    job = job_at.read(Job)
    layer = job.parts.read(ThreadPart, number).calls.read(Call).record.read(Layer, dtype=dtype)
    ahead = (number.like(AHEAD_BYTES // dtype.itemsize) // layer.features + 1).at_most(MOST_AHEAD)
    with subnormals_flushed(job_at):
        for step in loop(0, job.steps):
            start = job.starts[step]
            later = job.order[(start + ahead).at_most(job.order_size - 1)]
            coming = layer.dense_row(later)
            prefetch_labels(layer, later)
            job.losses[number * job.steps + step] = _step(loss, updates, long, layer, step, job.order[start], coming)

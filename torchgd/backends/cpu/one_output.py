"""The traced gradient of a single output on dense rows, in the layout of `dense_by_feature`.

A group of rows gives one vector of scores, so that the loss wastes no lanes. The group then adds to the gradient at
once, while it is still in the first level of cache.
"""

import numpy as np

from torchgd.backends.cpu.dense_by_feature import masked_strides
from torchgd.backends.cpu.labels import batch_share, prefetch_labels, row_weights, targets
from torchgd.backends.cpu.records import Job, Labels, Part, RowArrays, upcoming
from torchgd.backends.cpu.training_loop import share_of_batch
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.jit.simd import Value, Variable, lane_sums, loop, register_lanes, when

MAX_GROUP = 8  # rows; each needs a register for its address
AHEAD_BYTES, MOST_AHEAD = 8192, 32  # how far on rows are prefetched
BLOCK = 2048  # rows that are added up apart, since small terms lose their digits in a long sum


def differentiate(loss: Loss, dtype: np.dtype, group: int, job_at: Value, number: Value, step: Value) -> Value:
    """As `training_loop.differentiate`. A group has at most as many rows as a vector has lanes."""
    job, lanes = job_at.read(Job), register_lanes(dtype)
    part = job.parts.read(Part, number)
    rows, labels = part.rows.read(RowArrays), part.labels.read(Labels)
    start, count, size = share_of_batch(job, part, step)
    order, X = job.order.pointer(np.int64) + start, rows.values.pointer(dtype)
    row_at = upcoming(job.order + 8 * start, job.order_size - start, count, size - count)
    ahead = (count.like(AHEAD_BYTES // dtype.itemsize) // rows.features).at_most(MOST_AHEAD - group) + group
    share, total = batch_share(labels, size), Variable(count.zeros(np.float64, group))
    gradient, slope_sum = part.weight_gradient.pointer(dtype), Variable(total.value)

    for i in loop(0, count, group):
        # A short group is filled with its last row, at no weight.
        indices, real = [order[(i + r).at_most(count - 1)] for r in range(group)], i.counting(group) < count
        tile, later = [X + row * rows.features for row in indices], [row_at(i + r + ahead) for r in range(group)]
        coming = [X + row * rows.features for row in later]
        prefetch_labels(part, dtype, *later)
        for row in coming:
            (row + rows.features + -1).prefetch(level=2)
        factors = row_weights(labels, dtype, indices)
        sums = [Variable(count.zeros(dtype, lanes)) for _ in tile]
        for at, mask in masked_strides(i.like(0), rows.features, lanes):
            w = (part.weight.pointer(dtype) + at).load(lanes, mask)
            for row, own in zip(tile, sums, strict=True):
                own.add((row + at).load(lanes, mask) * w)
            for row in coming[: group // 2]:
                (row + at).prefetch(level=2)
        z = lane_sums([own.value for own in sums]) + part.bias.pointer(dtype)[0]
        y = targets(part, dtype, indices, i.like(0), 1)
        slopes = real.choose(evaluate(loss.slope, z, y) * (factors * share), 0.0)
        total.add(real.choose(evaluate(loss.value, z, y) * factors, 0.0).to(np.float64))
        slope_sum.add(slopes.to(np.float64))

        block_sum = (i < BLOCK).choose(part.weight_gradient, part.scratch).pointer(dtype)
        for at, mask in masked_strides(i.like(0), rows.features, lanes):
            terms = ((row + at).load(lanes, mask) * slopes.lane(r) for r, row in enumerate(tile))
            (block_sum + at).store(sum(terms, (i & (BLOCK - 1) == 0).choose(0.0, (block_sum + at).load(lanes))))
            for row in coming[group // 2 :]:
                (row + at).prefetch(level=2)
        with when((i >= BLOCK) & (((i + group) & (BLOCK - 1) == 0) | (i + group >= count))):
            for at in loop(0, rows.features, lanes):
                (gradient + at).store((gradient + at).load(lanes) + (block_sum + at).load(lanes))
    part.bias_gradient.pointer(dtype)[0] = slope_sum.value.sum()
    return total.value.sum() * share

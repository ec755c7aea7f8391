"""The traced gradient of a single output on dense rows, in the layout of `dense`.

A group of rows gives one vector of scores, so that the loss wastes no lanes. The group then adds to the gradient at
once, while it is still in the first level of cache.
"""

import torch

from torchgd.backends.cpu.ahead import upcoming
from torchgd.backends.cpu.dense import masked_strides
from torchgd.backends.cpu.job import Job, Labels, Part, Rows
from torchgd.backends.cpu.lanes import Value, Variable, lane_sums, lanes_of, loop
from torchgd.backends.cpu.slopes import batch_share, prefetch_labels, row_weights, targets
from torchgd.backends.cpu.steps import share_of_batch
from torchgd.formulas.losses import Loss

AHEAD_BYTES, MOST_AHEAD = 8192, 32  # how far on rows are prefetched


def differentiate(loss: Loss, dtype: torch.dtype, group: int, job_at: Value, number: Value, step: Value) -> Value:
    """As `steps.differentiate`. A group has at most as many rows as a vector has lanes."""
    job, lanes = job_at.read(Job), lanes_of(dtype)
    part = job.parts.read(Part, number)
    rows, labels = part.rows.read(Rows), part.labels.read(Labels)
    start, count, size = share_of_batch(job, part, step)
    order, X = job.order.pointer(torch.int64) + start, rows.values.pointer(dtype)
    row_at = upcoming(job.order + 8 * start, job.order_size - start, count, size - count)
    ahead = (count.like(AHEAD_BYTES // dtype.itemsize) // rows.features).at_most(MOST_AHEAD - group) + group
    share, total = batch_share(labels, size), Variable(count.zeros(torch.float64, group))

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
        slopes = real.choose(loss.slope(z, y) * (factors * share), 0.0)
        total.add(real.choose(loss.value(z, y) * factors, 0.0).to(torch.float64))

        bias_gradient = part.bias_gradient.pointer(dtype)
        bias_gradient[0] = slopes.sum() + (i == 0).choose(0.0, bias_gradient[0])
        for at, mask in masked_strides(i.like(0), rows.features, lanes):
            place = part.weight_gradient.pointer(dtype) + at
            terms = ((row + at).load(lanes, mask) * slopes.lane(r) for r, row in enumerate(tile))
            place.store(sum(terms, (i == 0).choose(0.0, place.load(lanes))))
            for row in coming[group // 2 :]:
                (row + at).prefetch(level=2)
    return total.value.sum() * share

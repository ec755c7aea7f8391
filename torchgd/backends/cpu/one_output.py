"""The traced gradient of a single output on dense rows, in the layout of `dense_by_feature`.

A group of rows gives one vector of scores, so that the loss wastes no lanes. The group then adds to the gradient at
once, while it is still in the first level of cache.
"""

import numpy as np

from torchgd.backends.cpu.labels import batch_share, prefetch_labels, row_weights, targets
from torchgd.backends.cpu.records import Layer, RowBlock
from torchgd.backends.cpu.tiles import dot_products, masked_strides
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.runtime.jit.simd import Value, Variable, loop, register_lanes, when

MAX_GROUP = 8  # rows; each needs a register for its address
AHEAD_BYTES = 8192  # rows are prefetched so far on,
MOST_AHEAD = 32  # but by no more than so many rows
BLOCK = 2048  # rows that are added up apart, since small terms lose their digits in a long sum


def differentiate(loss: Loss, dtype: np.dtype, group: int, layer_at: Value, block_at: Value) -> Value:
    """Score, compare and accumulate, and return the loss. A group has at most as many rows as a vector has lanes."""
    layer = layer_at.read(Layer, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    ahead = (block.size.like(AHEAD_BYTES // dtype.itemsize) // layer.features).at_most(MOST_AHEAD - group) + group
    share = batch_share(layer, block)
    total, slope_sum = (Variable(share.zeros(np.float64, group)) for _ in range(2))
    gradient = (block.done == 0).choose(layer.weight_gradient.address, layer.scratch).pointer(dtype)

    for i in loop(0, block.size, group):
        # A short group is filled with its last row, at no weight.
        numbers = [block.rows[(i + r).at_most(block.size - 1)] for r in range(group)]
        real = i.counting(group) < block.size
        later = [block.upcoming(i + r + ahead) for r in range(group)]
        rows = list(map(layer.dense_row, numbers))
        coming = list(map(layer.dense_row, later))
        prefetch_labels(layer, *later)
        factors = row_weights(layer, numbers)
        z = dot_products(rows, [layer.weight], 0, layer.features, coming[: group // 2])[0] + layer.bias[0]
        y = targets(layer, numbers, i.like(0), 1)
        slopes = real.choose(evaluate(loss.slope, z, y) * (factors * share), 0.0)
        total.add(real.choose(evaluate(loss.value, z, y) * factors, 0.0).to(np.float64))
        slope_sum.add(slopes.to(np.float64))

        for at, mask in masked_strides(0, layer.features, lanes):
            terms = ((row + at).load(lanes, mask) * slopes.lane(r) for r, row in enumerate(rows))
            gradient[at] = sum(terms, (i == 0).choose(0.0, (gradient + at).load(lanes)))
            for row in coming[group // 2 :]:
                (row + at).prefetch(level=2)
        for row in coming[group // 2 :]:
            (row + (layer.features - 1)).prefetch(level=2)

    with when(block.done != 0):
        for at in loop(0, layer.features, lanes):
            (layer.weight_gradient + at).add((gradient + at).load(lanes))
    layer.bias_gradient.add(slope_sum.value.sum(), afresh=block.done == 0)
    return total.value.sum() * share

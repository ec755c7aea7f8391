"""The kernel that takes many training steps of a linear model in one launch.

A program owns one slice of one output's weights, and keeps it and its state in registers from the first step to the
last. For each tile of rows it computes its slice's part of the scores, and exchanges that with the programs that own
the other slices. If the loss ties the outputs together, their scores are exchanged as well. Every program then knows
the slopes, and updates its own slice. Sums are taken in a fixed order, so the results are reproducible.

The first slice's program owns the output's bias too. So programs share no memory that changes, but for their mailboxes.
"""

import triton
import triton.language as tl

from torchgd.backends.cuda.exchange import exchange


@triton.jit
def _load_all(tensors: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        values = values + (tl.load(tensors[i] + at, mask, other=0.0),)
    return values


@triton.jit
def _load_scalars(table: tl.tensor, count: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(count):
        values = values + (tl.load(table + i),)
    return values


@triton.jit
def _tile(X: tl.tensor, rows: tl.tensor, columns: tl.tensor, features: tl.tensor) -> tl.tensor:
    return tl.load(X + rows.to(tl.int64) * features + columns, (rows >= 0) & (columns < features), other=0.0)


@triton.jit(do_not_specialize=["steps", "tiles"])
def epoch_kernel(
    X: tl.tensor,
    y: tl.tensor,
    row_weights: tl.tensor,
    order: tl.tensor,
    schedule: tl.tensor,
    losses: tl.tensor,
    mailboxes: tl.tensor,
    weight_tensors: tl.tuple,
    bias_tensors: tl.tuple,
    features: tl.int32,
    steps: tl.int32,
    tiles: tl.int32,
    loss: tl.constexpr,
    weight_update: tl.constexpr,
    weight_scalars: tl.constexpr,
    bias_update: tl.constexpr,
    bias_scalars: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    slices: tl.constexpr,
    padded_slices: tl.constexpr,
    tied: tl.constexpr,
    padded_tied: tl.constexpr,
) -> None:
    """`order` holds `tiles` tiles of `tall` row numbers for each step, and two spare tiles. Row −1 is none.

    `schedule` has a row for each step: each row's share of the loss, then the scalars of both updates. `tied` is the
    number of outputs that the loss takes together: all of them, or 1.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    output, outputs = (tl.program_id(0) // slices).to(tl.int64), tl.num_programs(0) // slices
    own_slice = tl.program_id(0) % slices
    columns = own_slice * wide + tl.arange(0, wide)[None, :]
    # What is known for each row lies across the tile's own axes. That keeps Triton from giving both one layout.
    down, across = tl.arange(0, tall)[:, None], tl.arange(0, tall)[None, :]
    group = tl.arange(0, padded_tied)[:, None] + (output if tied == 1 else 0)  # the outputs that the loss sees
    owns_bias = own_slice == 0
    # The mailboxes for each output's slices come first, and then those for each slice's outputs.
    slice_group = output * slices
    output_group = (slices + own_slice) * outputs

    weight = _load_all(weight_tensors, output * features + columns, columns < features)
    bias = _load_all(bias_tensors, output, owns_bias)
    tl.debug_barrier()  # or one warp could store its results before another has loaded its copy of the start
    x = _tile(X, tl.load(order + down), columns, features)
    # Loads run ahead of the arithmetic, across steps too: a tile by one turn, and its row numbers by two.
    next_rows = tl.load(order + tall + down)
    turn = 0
    for step in range(steps):
        share = tl.load(schedule)
        for_weight = _load_scalars(schedule + 1, weight_scalars)
        for_bias = _load_scalars(schedule + 1 + weight_scalars, bias_scalars)
        schedule += 1 + weight_scalars + bias_scalars
        weight_gradient, slope_sums = tl.zeros((1, wide), dtype), tl.zeros((tall,), dtype)
        loss_sums = tl.zeros((padded_tied, tall), dtype)
        for _ in range(tiles):
            rows = tl.load(order + across)
            order += tall
            if y.dtype.element_ty == tl.int64:
                targets = tl.where(tl.load(y + rows, rows >= 0, other=0) == group, 1.0, -1.0).to(dtype)
            else:
                targets = tl.load(y + rows.to(tl.int64) * outputs + group, (rows >= 0) & (group < outputs), other=0.0)
            factors = (rows >= 0).to(dtype)
            if row_weights is not None:
                factors = tl.load(row_weights + rows, rows >= 0, other=0.0)
            next_x = _tile(X, next_rows, columns, features)
            next_rows = tl.load(order + tall + down)

            scores = tl.sum(x * weight[0], 1) + tl.where(owns_bias, bias[0], 0.0)
            if slices > 1:
                parts = exchange(scores, mailboxes, slice_group, turn, own_slice, slices, padded_slices)
                scores = tl.sum(parts, 0)
            if tied > 1:
                scores = exchange(scores, mailboxes, output_group, turn, output, tied, padded_tied)
            else:
                scores = scores[None, :]
            values, slopes = loss((scores, targets), None, group < outputs, dtype)
            counted = (factors != 0) & (group == output)
            slopes = tl.sum(tl.where(counted, slopes * (factors * share), 0.0), 0)
            loss_sums += tl.where(counted, values * factors, 0.0)
            weight_gradient += tl.sum(slopes[:, None] * x, 0, keep_dims=True)
            slope_sums += slopes
            x = next_x
            turn += 1

        if own_slice == 0:
            tl.store(losses + (output * steps + step) * tall + across + 0 * group, loss_sums * share, group == output)
        new = weight_update(weight + (weight_gradient,), for_weight, None, dtype)
        # Lanes past the last feature stay zero, whatever the rule makes of a zero gradient.
        stepped: tl.tuple = (tl.where(columns < features, new[0], 0.0),)
        for i in tl.static_range(1, len(new)):
            stepped = stepped + (new[i],)
        weight = stepped
        bias = bias_update(bias + (tl.sum(slope_sums, 0),), for_bias, None, dtype)

    for j in tl.static_range(len(weight_tensors)):
        tl.store(weight_tensors[j] + output * features + columns, weight[j], columns < features)
    for j in tl.static_range(len(bias_tensors)):
        tl.store(bias_tensors[j] + output, bias[j], owns_bias)

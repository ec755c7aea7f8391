"""Traced loops over dense rows. A part's weights lie as (outputs, features), with vectors along the features.

Both loops are matrix products that keep a tile of sums in registers and read the rows in place, wherever the
shuffle put them.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Part, RowArrays, upcoming
from torchgd.jit.simd import REGISTERS, Value, Variable, lane_sums, loop, register_lanes, strides, tiles, when

TILE_ROWS, TILE_OUTPUTS, TILE_VECTORS = 4, 3, 4
SCORED_OUTPUTS = REGISTERS // TILE_ROWS * 3 // 4  # in a tile of scores, whose sums take ¾ of the registers
MAX_BLOCK = 64
SCORE_SPAN, GRADIENT_SPAN = 4096, 256  # bytes of each row that are worked on together, to stay in cache


def scratch_bytes(width: int) -> int:
    """For each tile of outputs: a count, and for each row an address and four slopes."""
    return -(-width // TILE_OUTPUTS) * _LIST_WORDS * 8


_LIST_WORDS = 8 + MAX_BLOCK * 5


def masked_strides(start: Value, stop: Value, step: int) -> Iterator[tuple[Value, Value | None]]:
    """Cover a range in whole steps, then in one that overhangs. Yields the position, and for that last one a mask.

    The mask is for the weights too: a rule or an overflow can leave NaN in their padding.
    """
    whole = stop - ((stop - start) & (step - 1))
    for at in loop(start, whole, step):
        yield at, None
    with when(whole < stop):
        yield whole, whole.counting(step) < stop


def score(
    dtype: np.dtype, part_at: Value, order_at: Value, count: Value, visible: Value, left: Value, skip: Value
) -> None:
    """scores = rows · weightsᵀ. The last arguments are those of `upcoming`."""
    row_at = upcoming(order_at, visible, left, skip)
    part = part_at.read(Part)
    rows = part.rows.read(RowArrays)
    order, X, lanes = order_at.pointer(np.int64), rows.values.pointer(dtype), register_lanes(dtype)
    padded, span = part.output_stride, SCORE_SPAN // dtype.itemsize
    ahead = (rows.features < span // 8).choose(count.like(4 * TILE_ROWS), 2 * TILE_ROWS)  # short rows pass sooner

    for start in loop(0, rows.features, span):
        stop = (start + span).at_most(rows.features)
        for i, tall in strides(0, count, TILE_ROWS):
            tile = [X + order[i + r] * rows.stride for r in range(tall)]
            coming = [X + row_at(i + r + ahead) * rows.stride for r in range(tall)]
            for r in range(tall):
                prefetch_labels(part, dtype, order[i + r])
                # Further on, a first line alone, to have its page's address translated.
                (X + row_at(i + r + 3 * ahead) * rows.stride + start).prefetch(level=2)
            for output, wide in tiles(part.width, SCORED_OUTPUTS):
                weights = [part.weight.pointer(dtype) + (output + c) * padded for c in range(wide)]
                # A lone sum would wait on itself at every addition, so it takes wider vectors.
                step = lanes * (4 if tall * wide == 1 else 1)
                sums = [[Variable(count.zeros(dtype, step)) for _ in weights] for _ in tile]
                for at, mask in masked_strides(start, stop, step):
                    w = [(weight + at).load(step, mask) for weight in weights]
                    for row, next_row, row_sums in zip(tile, coming, sums, strict=True):
                        (next_row + at).prefetch(level=2)
                        x = (row + at).load(step, mask)
                        for c in range(wide):
                            row_sums[c].add(x * w[c])
                for next_row in coming:
                    (next_row + stop + -1).prefetch(level=2)
                for c in range(wide):
                    totals = lane_sums([row_sums[c].value for row_sums in sums])
                    for r in range(tall):
                        scores = part.scores.pointer(dtype) + (i + r) * part.pitch + output
                        scores[c] = totals.lane(r) + (start == 0).choose(0.0, scores[c])


def accumulate(dtype: np.dtype, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += slopesᵀ · rows, starting from zero when no rows of the batch are `done`."""
    part = part_at.read(Part)
    rows = part.rows.read(RowArrays)
    order, lanes = order_at.pointer(np.int64), register_lanes(dtype)
    padded, span = part.output_stride, GRADIENT_SPAN // dtype.itemsize

    def list_of(output: Value) -> tuple:
        words = part.scratch + output // TILE_OUTPUTS * (_LIST_WORDS * 8)
        return words.pointer(np.int64), words.pointer(np.int64) + 8, (words + 8 * (8 + MAX_BLOCK)).pointer(dtype)

    # Most of a hinge's slopes are zero: list, for each tile of outputs, the rows that have any.
    for output in loop(0, part.width, TILE_OUTPUTS):
        length, offsets, slopes = list_of(output)
        in_tile = count.like(0).counting(4) < (part.width - output).at_most(TILE_OUTPUTS)
        listed = Variable(count.like(0))
        for i in loop(0, count):
            slope = (part.scores.pointer(dtype) + i * part.pitch + output).load(4)
            offsets[listed.value] = order[i] * rows.stride
            (slopes + listed.value * 4).store(slope)
            listed.add(((slope != 0) & in_tile).any().to(np.int64))
        length[0] = listed.value

    for start in loop(0, rows.features, span):
        stop = (start + span).at_most(rows.features)
        for output, wide in tiles(part.width, TILE_OUTPUTS):
            length, offsets, slopes = list_of(output)
            for at, tile_mask in masked_strides(start, stop, TILE_VECTORS * lanes):
                overhangs = tile_mask is not None
                places = [at + v * lanes for v in range(TILE_VECTORS)]
                masks = [place.counting(lanes) < stop if overhangs else None for place in places]
                sums = [[Variable(count.zeros(dtype, lanes)) for _ in range(wide)] for _ in places]
                gradients = [part.weight_gradient.pointer(dtype) + (output + c) * padded for c in range(wide)]
                for gradient, place in product(gradients, places[::2]):
                    (gradient + place).prefetch()
                # Each tile of outputs fetches another line of the rows' next span.
                coming = span + (output & 1) * 2 * lanes
                for i in loop(0, length[0]):
                    row = rows.values.pointer(dtype) + at + offsets[i]
                    (row + coming).prefetch()
                    row_slopes = [slopes[i * 4 + c] for c in range(wide)]
                    for v, mask in enumerate(masks):
                        x = (row + v * lanes).load(lanes, mask)
                        for c in range(wide):
                            sums[v][c].add(x * row_slopes[c])
                for place, place_sums in zip(places, sums, strict=True):
                    with when(place < stop) if overhangs else nullcontext():
                        for gradient, total in zip(gradients, place_sums, strict=True):
                            before = (done == 0).choose(0.0, (gradient + place).load(lanes))
                            (gradient + place).store(before + total.value)

"""Traced loops over dense rows. A layer's weights lie as (outputs, features), with vectors along the features.

Both loops read the rows in place, wherever the shuffle put them.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Layer, RowBlock
from torchgd.backends.cpu.tiles import Tile, dot_products, masked_strides, tiles
from torchgd.runtime.jit.simd import REGISTERS, Pointer, Value, Variable, loop, register_lanes, strides, when

TILE_ROWS = 4
TILE_OUTPUTS = 3
TILE_VECTORS = 4
SCORED_OUTPUTS = REGISTERS // TILE_ROWS * 3 // 4  # in a tile of scores, whose sums take ¾ of the registers
CACHED_OUTPUTS = 48  # whose spans of weights fill at most half of the second-level cache
# Bytes of each row that are worked on together, to stay in cache.
SCORE_SPAN = 4096
GRADIENT_SPAN = 256


def _cached_weights(layer: Layer, span: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Cover the weights in ranges of features and of outputs that stay in cache while all the rows pass."""
    for start in loop(0, layer.features, span):
        for output in loop(0, layer.width, CACHED_OUTPUTS):
            yield start, (start + span).at_most(layer.features), output, (output + CACHED_OUTPUTS).at_most(layer.width)


def _output_tiles(first: Value, stop: Value, coming: list[Pointer]) -> Iterator[tuple[Value, int, list[Pointer]]]:
    """Cover a range of outputs in tiles. Yields a tile's first output, its width, and the rows that it prefetches.

    Each tile fetches one of the coming rows, so that memory is busy all the time, and the last makes sure of them all.
    """
    whole_tiles = (stop - first - 1) // SCORED_OUTPUTS
    for number in loop(0, whole_tiles):
        address = coming[-1].address
        for r, row in enumerate(coming[:-1]):
            address = (number == r).choose(row.address, address)
        yield first + number * SCORED_OUTPUTS, SCORED_OUTPUTS, [address.pointer(coming[0].dtype)]
    last = first + whole_tiles * SCORED_OUTPUTS
    for _, wide in tiles(stop - last, SCORED_OUTPUTS):
        yield last, wide, coming


def score(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """scores = rows · weightsᵀ"""
    layer = layer_at.read(Layer, dtype=dtype)
    block = layer.own_block(block_at.read(RowBlock))
    span = SCORE_SPAN // dtype.itemsize
    ahead = (layer.features < span // 8).choose(block.size.like(4 * TILE_ROWS), 2 * TILE_ROWS)  # short rows pass sooner

    for start, stop, first_output, last_output in _cached_weights(layer, span):
        for i, tall in strides(0, block.size, TILE_ROWS):
            rows = [layer.dense_row(block.rows[i + r]) for r in range(tall)]
            coming = [layer.dense_row(block.upcoming(i + r + ahead)) for r in range(tall)]
            for r in range(tall):
                prefetch_labels(layer, block.rows[i + r])
                # Further on, a first line alone, to have its page's address translated.
                (layer.dense_row(block.upcoming(i + r + 3 * ahead)) + start).prefetch(level=2)
            for output, wide, fetched in _output_tiles(first_output, last_output, coming):
                weights = [layer.weight + (output + c) * layer.weight_stride for c in range(wide)]
                for c, products in enumerate(dot_products(rows, weights, start, stop, fetched)):
                    for r in range(tall):
                        (layer.scores_of(i + r) + output + c).add(products.lane(r), afresh=start == 0)


class _SlopeList:
    """In the layer's scratch: the rows that have any slope for one tile of outputs, and 4 slopes for each."""

    HEADER_BYTES = 64
    ROW_BYTES = 8 * (1 + 4)

    def __init__(self, layer: Layer, block: RowBlock, output: Value) -> None:
        list_bytes = self.HEADER_BYTES + block.size * self.ROW_BYTES
        self.length = (layer.scratch + output // TILE_OUTPUTS * list_bytes).pointer(np.int64)
        self.offsets = self.length + self.HEADER_BYTES // 8
        self.slopes = (self.offsets + block.size).address.pointer(layer.dtype)


def scratch_bytes(width: int, block_size: int) -> int:
    return -(-width // TILE_OUTPUTS) * (_SlopeList.HEADER_BYTES + block_size * _SlopeList.ROW_BYTES)


def _list_slopes(layer: Layer, block: RowBlock) -> None:
    """Most of a hinge's slopes are zero, and those rows can be skipped."""
    for output in loop(0, layer.width, TILE_OUTPUTS):
        listed = _SlopeList(layer, block, output)
        length = Variable(output.like(0))
        in_tile = output.like(0).counting(4) < (layer.width - output).at_most(TILE_OUTPUTS)
        for i in loop(0, block.size):
            slopes = (layer.scores_of(i) + output).load(4)
            listed.offsets[length.value] = block.rows[i] * layer.row_stride
            listed.slopes[length.value * 4] = slopes
            length.add(((slopes != 0) & in_tile).any().to(np.int64))
        listed.length[0] = length.value


def accumulate(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """gradient += slopesᵀ · rows"""
    layer = layer_at.read(Layer, dtype=dtype)
    block = layer.own_block(block_at.read(RowBlock))
    lanes = register_lanes(dtype)
    span = GRADIENT_SPAN // dtype.itemsize
    _list_slopes(layer, block)

    for start in loop(0, layer.features, span):
        stop = (start + span).at_most(layer.features)
        for output, wide in tiles(layer.width, TILE_OUTPUTS):
            listed = _SlopeList(layer, block, output)
            gradients = [layer.weight_gradient + (output + c) * layer.weight_stride for c in range(wide)]
            for at, tile_mask in masked_strides(start, stop, TILE_VECTORS * lanes):
                overhangs = tile_mask is not None
                places = [at + v * lanes for v in range(TILE_VECTORS)]
                masks = [place.counting(lanes) < stop if overhangs else None for place in places]
                for gradient, place in product(gradients, places[::2]):
                    (gradient + place).prefetch()
                # Each tile of outputs fetches another line of the rows' next span.
                coming = span + (output & 1) * 2 * lanes
                tile = Tile(at.zeros(dtype, lanes), TILE_VECTORS, wide)
                for i in loop(0, listed.length[0]):
                    row = layer.X + at + listed.offsets[i]
                    (row + coming).prefetch()
                    vectors = ((row + v * lanes).load(lanes, mask) for v, mask in enumerate(masks))
                    tile.add(vectors, [listed.slopes[i * 4 + c] for c in range(wide)])
                for place, sums in zip(places, tile.sums, strict=True):
                    with when(place < stop) if overhangs else nullcontext():
                        for gradient, total in zip(gradients, sums, strict=True):
                            (gradient + place).add(total, afresh=block.done == 0)

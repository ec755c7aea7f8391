"""Traced loops over dense rows, with vectors along the outputs. A layer's weights lie as (features, outputs).

Both loops multiply single elements of the rows, in place, by vectors of the other matrix. No vector's lanes are ever
added up, which is where short rows lose their time in `dense_by_feature`.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Block, Layer
from torchgd.backends.cpu.tiles import Tile, tiles
from torchgd.runtime.jit.simd import LINE_BYTES, REGISTERS, Pointer, Value, loop, register_lanes, strides, when

TILE_VECTORS = 3 if REGISTERS > 16 else 2
TALLEST = 8  # of a tile. Each row needs a register for its address
SCORE_SPAN, GRADIENT_SPAN = 256, 96  # features that are worked on together, to stay in cache


def _tiles(layer: Layer, start: Value, stop: Value) -> Iterator[tuple[Value, int, Value, int]]:
    """Cover the outputs, and a range of rows or features, in tiles.

    Yields a tile's first output, its number of vectors, its start in the range, and its height.
    """
    lanes = register_lanes(layer.dtype)
    for vector, wide in tiles((layer.width + lanes - 1) // lanes, TILE_VECTORS):
        first = start
        for tall in (min(TALLEST, (REGISTERS - wide - 1) // wide), 4, 2, 1):
            last = first + (stop - first) // tall * tall
            for at in loop(first, last, tall):
                yield vector * lanes, wide, at, tall
            first = last


def _vectors(first: Pointer, count: int) -> list[Value]:
    lanes = register_lanes(first.dtype)
    return [(first + v * lanes).load(lanes) for v in range(count)]


def _add_tile(tile: Tile, corner: Pointer, stride: Value, afresh: Value) -> None:
    """Add a tile's sums to a matrix."""
    for r, sums in enumerate(tile.sums):
        for v, total in enumerate(sums):
            (corner + r * stride + v * total.lanes).add(total, afresh)


def score(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """scores = rows · weights"""
    layer, lanes, line = layer_at.read(Layer, dtype=dtype), register_lanes(dtype), LINE_BYTES // dtype.itemsize
    block = layer.own_block(block_at.read(Block))
    for start in loop(0, layer.features, SCORE_SPAN):
        stop = (start + SCORE_SPAN).at_most(layer.features)
        for output, wide, i, tall in _tiles(layer, start.like(0), block.size):
            rows = [layer.dense_row(block.rows[i + r]) for r in range(tall)]
            later = [block.upcoming(i + r + tall) for r in range(tall)]
            coming = list(map(layer.dense_row, later))
            with when((output == 0) & (start == 0)):
                prefetch_labels(layer, *later)
                for row in coming:
                    for feature in (layer.features & -line, layer.features - 1):  # what whole lines leave over
                        (row + feature).prefetch()
            tile = Tile(i.zeros(dtype, lanes), tall, wide)
            for first, length in strides(start, stop, line):
                if length == line:
                    with when(output == 0):
                        for row in coming:
                            (row + first).prefetch()
                for feature in loop(first, first + length):
                    weights = layer.weight + feature * layer.weight_stride + output
                    tile.add((row[feature] for row in rows), _vectors(weights, wide))
            _add_tile(tile, layer.scores_of(i) + output, layer.pitch, afresh=start == 0)


def accumulate(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """gradient += rowsᵀ · slopes"""
    layer, lanes, line = layer_at.read(Layer, dtype=dtype), register_lanes(dtype), LINE_BYTES // dtype.itemsize
    block = layer.own_block(block_at.read(Block))
    for start in loop(0, layer.features, GRADIENT_SPAN):
        for output, wide, feature, tall in _tiles(layer, start, (start + GRADIENT_SPAN).at_most(layer.features)):
            corner = layer.weight_gradient + feature * layer.weight_stride + output
            for r in range(tall):
                (corner + r * layer.weight_stride).prefetch(count=wide * lanes)
            tile = Tile(feature.zeros(dtype, lanes), tall, wide)
            for i in loop(0, block.size):
                row = layer.dense_row(block.rows[i]) + feature
                (row + line).prefetch()
                tile.add((row[r] for r in range(tall)), _vectors(layer.scores_of(i) + output, wide))
            _add_tile(tile, corner, layer.weight_stride, afresh=block.done == 0)

"""Traced loops over dense rows, with vectors along the outputs. A layer's weights lie as (features, outputs).

Both loops multiply single elements of the rows, in place, by vectors of the other matrix. No vector's lanes are ever
added up, which is where short rows lose their time in `dense_by_feature`.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Block, Layer
from torchgd.backends.cpu.tiles import Tile, tiles
from torchgd.runtime.jit.simd import LINE_BYTES, REGISTERS, Pointer, Value, Variable, loop, register_lanes, when

TILE_VECTORS = 3 if REGISTERS > 16 else 2
TALLEST = 8  # of a tile. Each row needs a register for its address
SCORE_SPAN, GRADIENT_SPAN = 256, 48  # features that are worked on together, to stay in cache
TERMS_PER_FETCH = 64  # of a tile's sums: time for memory to deliver the lines that can be asked for at once
LINES_TOGETHER = 4


class _RowsAhead:
    """Prefetches half of the next block's rows, a few lines at a time, while a kernel works through this block.

    Args:
        half: 0 or 1. Scoring fetches one half and accumulating the other, so that memory is busy all the time.
        fetches: about how many times `fetch` will be reached.
    """

    def __init__(self, layer: Layer, block: Block, half: int, fetches: Value) -> None:
        self._layer, self._block = layer, block
        self._line = LINE_BYTES // layer.dtype.itemsize
        self._row = Variable(block.size + (half * block.size >> 1))
        self._stop = (layer.own_rows.address == 0).choose(block.size + ((half + 1) * block.size >> 1), 0)
        self._feature = Variable(block.size.like(0))
        groups = block.size * ((layer.features + self._line) // (LINES_TOGETHER * self._line) + 1) >> 1
        self._groups = groups // fetches.at_least(1) + 1

    def fetch(self) -> None:
        for _ in loop(0, (self._row.value < self._stop).choose(self._groups, 0)):
            row, start = self._layer.dense_row(self._block.upcoming(self._row.value)), self._feature.value
            for line in range(LINES_TOGETHER):
                (row + (start + line * self._line).at_most(self._layer.features - 1)).prefetch(level=2)
            ends_row = start + (LINES_TOGETHER - 1) * self._line >= self._layer.features - 1
            self._feature.set(ends_row.choose(0, start + LINES_TOGETHER * self._line))
            self._row.set(ends_row.choose(self._row.value + 1, self._row.value))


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


def _tile_count(layer: Layer, length: Value) -> Value:
    """At least so many tiles cover a range."""
    return (length // TALLEST + 1) * (layer.width // (TILE_VECTORS * register_lanes(layer.dtype))).at_least(1)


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
    layer, lanes = layer_at.read(Layer, dtype=dtype), register_lanes(dtype)
    block = layer.own_block(block_at.read(Block))
    ahead = _RowsAhead(
        layer, block, 0, _tile_count(layer, block.size) * (layer.features // TERMS_PER_FETCH).at_least(1)
    )
    with when(layer.own_rows.address == 0):
        for i in loop(0, block.size):
            prefetch_labels(layer, block.rows[i])
    for start in loop(0, layer.features, SCORE_SPAN):
        stop = (start + SCORE_SPAN).at_most(layer.features)
        for output, wide, i, tall in _tiles(layer, start.like(0), block.size):
            rows = [layer.dense_row(block.rows[i + r]) for r in range(tall)]
            tile = Tile(i.zeros(dtype, lanes), tall, wide)
            for first in loop(start, stop, TERMS_PER_FETCH):
                ahead.fetch()
                for feature in loop(first, (first + TERMS_PER_FETCH).at_most(stop)):
                    weights = layer.weight + feature * layer.weight_stride + output
                    tile.add((row[feature] for row in rows), _vectors(weights, wide))
            _add_tile(tile, layer.scores_of(i) + output, layer.pitch, afresh=start == 0)


def accumulate(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """gradient += rowsᵀ · slopes"""
    layer, lanes = layer_at.read(Layer, dtype=dtype), register_lanes(dtype)
    block = layer.own_block(block_at.read(Block))
    ahead = _RowsAhead(layer, block, 1, _tile_count(layer, layer.features))
    for start in loop(0, layer.features, GRADIENT_SPAN):
        for output, wide, feature, tall in _tiles(layer, start, (start + GRADIENT_SPAN).at_most(layer.features)):
            ahead.fetch()
            corner = layer.weight_gradient + feature * layer.weight_stride + output
            for r in range(tall):
                (corner + r * layer.weight_stride).prefetch(count=wide * lanes)
            tile = Tile(feature.zeros(dtype, lanes), tall, wide)
            for i in loop(0, block.size):
                row = layer.dense_row(block.rows[i]) + feature
                (row + LINE_BYTES // dtype.itemsize).prefetch()
                tile.add((row[r] for r in range(tall)), _vectors(layer.scores_of(i) + output, wide))
            _add_tile(tile, corner, layer.weight_stride, afresh=block.done == 0)

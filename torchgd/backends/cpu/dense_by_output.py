"""Traced loops over dense rows, with vectors along the outputs. A layer's weights lie as (features, outputs).

Both loops multiply single elements of the rows, in place, by vectors of the other matrix. No vector's lanes are ever
added up, which is where short rows lose their time in `dense_by_feature`.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Layer, RowBlock
from torchgd.backends.cpu.tiles import Tile, tiles
from torchgd.runtime.jit.simd import (
    LINE_BYTES,
    REGISTER_BYTES,
    REGISTERS,
    Pointer,
    Value,
    Variable,
    loop,
    register_lanes,
    strides,
    when,
)

TILE_VECTORS = 3 if REGISTERS > 16 else 2
TALLEST = 8  # of a tile. Each row needs a register for its address
LONG_ROW = 128  # features
LONG_AHEAD = 8  # long rows are prefetched so many rows on,
SHORT_AHEAD = 32  # and short ones, which pass sooner, so many
# Features that are worked on together, to stay in cache.
SCORE_SPAN = 256
GRADIENT_SPAN = 96
FAR_APART = 1024  # bytes between a panel's rows, from which it lies on more pages than the processor keeps at hand


def scratch_bytes(block_size: int) -> int:
    """For a copy of a `_Panel`."""
    return max(SCORE_SPAN, block_size) * TILE_VECTORS * REGISTER_BYTES


class _Panel:
    """Some rows of a matrix, so many vectors wide, which a column of tiles multiplies by.

    If they lie far apart, they are first copied together into the layer's scratch.
    """

    def __init__(self, layer: Layer, corner: Pointer, stride: Value, rows: Value, wide: int) -> None:
        self._wide = wide
        self._lanes = register_lanes(layer.dtype)
        copied = stride * layer.dtype.itemsize >= FAR_APART
        with when(copied):
            for row in loop(0, rows):
                for v in range(wide):
                    vector = (corner + row * stride + v * self._lanes).load(self._lanes)
                    layer.scratch.pointer(layer.dtype)[(row * wide + v) * self._lanes] = vector
        self._corner = copied.choose(layer.scratch, corner.address).pointer(layer.dtype)
        self._stride = copied.choose(wide * self._lanes, stride)

    def vectors(self, row: Value) -> list[Value]:
        return [(self._corner + row * self._stride + v * self._lanes).load(self._lanes) for v in range(self._wide)]


def _columns(layer: Layer) -> Iterator[tuple[Value, int]]:
    """Cover the outputs in columns of tiles. Yields the first output and the number of vectors."""
    lanes = register_lanes(layer.dtype)
    for vector, wide in tiles((layer.width + lanes - 1) // lanes, TILE_VECTORS):
        yield vector * lanes, wide


def _column_tiles(start: Value, stop: Value, wide: int) -> Iterator[tuple[Value, int]]:
    """Cover a range of rows or features in tiles as tall as the registers allow. Yields position and height."""
    for tall in (min(TALLEST, (REGISTERS - wide - 1) // wide), 4, 2, 1):
        whole = start + (stop - start) // tall * tall
        for at in loop(start, whole, tall):
            yield at, tall
        start = whole


def _add_tile(tile: Tile, corner: Pointer, stride: Value, afresh: Value) -> None:
    """Add a tile's sums to a matrix."""
    for r, sums in enumerate(tile.sums):
        for v, total in enumerate(sums):
            (corner + r * stride + v * total.lanes).add(total, afresh)


class _ComingRows:
    """Prefetches a range of features of the next tile's rows, if the condition `wanted` holds."""

    def __init__(
        self, layer: Layer, block: RowBlock, first: Value, count: int, last_feature: Value, wanted: Value
    ) -> None:
        self._dtype = layer.dtype
        self._wanted = wanted
        self._addresses = [Variable(first.like(0)) for _ in range(count)]
        with when(wanted):
            numbers = [block.upcoming(first + r) for r in range(count)]
            prefetch_labels(layer, *numbers)
            for address, row in zip(self._addresses, map(layer.dense_row, numbers), strict=True):
                address.set(row.address)
                for feature in (last_feature & -(LINE_BYTES // layer.dtype.itemsize), last_feature):
                    (row + feature).prefetch()  # what whole lines leave over

    def fetch_line(self, feature: Value) -> None:
        with when(self._wanted):
            for address in self._addresses:
                (address.value.pointer(self._dtype) + feature).prefetch()


def score(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """scores = rows · weights"""
    layer = layer_at.read(Layer, dtype=dtype)
    lanes = register_lanes(dtype)
    line = LINE_BYTES // dtype.itemsize
    block = layer.own_block(block_at.read(RowBlock))
    ahead = (layer.features < LONG_ROW).choose(block.size.like(SHORT_AHEAD), LONG_AHEAD)
    for start in loop(0, layer.features, SCORE_SPAN):
        stop = (start + SCORE_SPAN).at_most(layer.features)
        for output, wide in _columns(layer):
            corner = layer.weight + start * layer.weight_stride + output
            weights = _Panel(layer, corner, layer.weight_stride, stop - start, wide)
            fetches = (output == 0) & layer.reads_data
            for i, tall in _column_tiles(start.like(0), block.size, wide):
                rows = [layer.dense_row(block.rows[i + r]) for r in range(tall)]
                coming = _ComingRows(layer, block, i + ahead, tall, stop - 1, fetches)
                tile = Tile(i.zeros(dtype, lanes), tall, wide)
                for first, length in strides(start, stop, line):
                    if length == line:
                        coming.fetch_line(first)
                    for feature in loop(first, first + length):
                        tile.add((row[feature] for row in rows), weights.vectors(feature - start))
                _add_tile(tile, layer.scores_of(i) + output, layer.pitch, afresh=start == 0)


def accumulate(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """gradient += rowsᵀ · slopes"""
    layer = layer_at.read(Layer, dtype=dtype)
    lanes = register_lanes(dtype)
    line = LINE_BYTES // dtype.itemsize
    block = layer.own_block(block_at.read(RowBlock))
    for start in loop(0, layer.features, GRADIENT_SPAN):
        for output, wide in _columns(layer):
            slopes = _Panel(layer, layer.scores + output, layer.pitch, block.size, wide)
            for feature, tall in _column_tiles(start, (start + GRADIENT_SPAN).at_most(layer.features), wide):
                corner = layer.weight_gradient + feature * layer.weight_stride + output
                for r in range(tall):
                    (corner + r * layer.weight_stride).prefetch(count=wide * lanes)
                tile = Tile(feature.zeros(dtype, lanes), tall, wide)
                for i in loop(0, block.size):
                    row = layer.dense_row(block.rows[i]) + feature
                    (row + line).prefetch()
                    tile.add((row[r] for r in range(tall)), slopes.vectors(i))
                _add_tile(tile, corner, layer.weight_stride, afresh=block.done == 0)

"""Traced loops over dense rows, with vectors along the outputs. A part's weights lie as (features, pitch).

No vector's lanes are ever added up, which is where short rows lose their time in `dense_by_feature`.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Block, Part
from torchgd.backends.cpu.tiles import Tile, tiles
from torchgd.runtime.jit.simd import LINE_BYTES, REGISTERS, Pointer, Value, loop, register_lanes, strides, when

BLOCK = 64
TILE_VECTORS = 3
ROWS_AHEAD = 8


def _tiles(part: Part, length: Value) -> Iterator[tuple[Value, int, Value, int]]:
    """The first output and number of vectors of each tile, and its start and height along the length."""
    lanes = register_lanes(part.dtype)
    for vector, wide in tiles(part.pitch // lanes, TILE_VECTORS):
        for at, tall in strides(0, length, 8 if 8 * wide < REGISTERS - wide else 4):
            yield vector * lanes, wide, at, tall


def _vectors(first: Pointer, count: int) -> list[Value]:
    lanes = register_lanes(first.dtype)
    return [(first + v * lanes).load(lanes) for v in range(count)]


def _placed(tile: Tile, corner: Pointer, pitch: Value) -> Iterator[tuple[Pointer, Value]]:
    """Each of the tile's sums, with its place in a matrix."""
    for r, sums in enumerate(tile.sums):
        for v, total in enumerate(sums):
            yield corner + r * pitch + v * total.lanes, total


def score(dtype: np.dtype, part_at: Value, block_at: Value) -> None:
    """scores = rows · weights"""
    part, block = part_at.read(Part, dtype=dtype), block_at.read(Block)
    span = 2 * LINE_BYTES // dtype.itemsize
    for output, wide, i, tall in _tiles(part, block.size):
        tile = Tile(i.zeros(dtype, register_lanes(dtype)), tall, wide)
        rows = [part.dense_row(block.rows[i + r]) for r in range(tall)]
        for start in loop(0, part.features, span):
            stop = (start + span).at_most(part.features)
            with when(output == 0):
                for r in loop(i, i + tall):
                    coming = block.upcoming(r + ROWS_AHEAD)
                    for at in (start, (start + stop) >> 1, stop - 1):
                        (part.dense_row(coming) + at).prefetch(level=2)
                    prefetch_labels(part, coming)
            for feature in loop(start, stop):
                tile.add((row[feature] for row in rows), _vectors(part.weight + feature * part.pitch + output, wide))
        for place, total in _placed(tile, part.scores_of(i) + output, part.pitch):
            place.store(total)


def accumulate(dtype: np.dtype, part_at: Value, block_at: Value) -> None:
    """gradient += rowsᵀ · slopes"""
    part, block = part_at.read(Part, dtype=dtype), block_at.read(Block)
    for output, wide, feature, tall in _tiles(part, part.features):
        tile = Tile(feature.zeros(dtype, register_lanes(dtype)), tall, wide)
        for i in loop(0, block.size):
            row = part.dense_row(block.rows[i]) + feature
            tile.add((row[r] for r in range(tall)), _vectors(part.scores_of(i) + output, wide))
        for place, total in _placed(tile, part.weight_gradient + feature * part.pitch + output, part.pitch):
            place.add(total, afresh=block.done == 0)

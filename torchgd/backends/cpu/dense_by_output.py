"""Traced loops over dense rows, with vectors along the outputs. A part's weights lie as (features, pitch).

No vector's lanes are ever added up, which is where short rows lose their time in `dense_by_feature`.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Part, RowArrays, upcoming
from torchgd.jit.simd import LINE_BYTES, REGISTERS, Pointer, Value, Variable, loop, register_lanes, strides, tiles, when

BLOCK = 64
TILE_VECTORS = 3
ROWS_AHEAD = 8


class _Tile:
    """Sums in registers: for each of `tall` numbers, its products with `wide` vectors."""

    def __init__(self, zero: Value, tall: int, wide: int) -> None:
        self._lanes, self._sums = zero.lanes, [[Variable(zero) for _ in range(wide)] for _ in range(tall)]

    def add(self, numbers: list[Pointer], vectors: Pointer) -> None:
        loaded = [(vectors + v * self._lanes).load(self._lanes) for v in range(len(self._sums[0]))]
        for number, sums in zip(numbers, self._sums, strict=True):
            for total, vector in zip(sums, loaded, strict=True):
                total.add(vector * number[0])

    def results(self, corner: Pointer, pitch: Value) -> Iterator[tuple[Pointer, Value]]:
        """Each sum, and its place in a matrix."""
        for r, sums in enumerate(self._sums):
            for v, total in enumerate(sums):
                yield corner + r * pitch + v * self._lanes, total.value


def _tiles(pitch: Value, length: Value, lanes: int) -> Iterator[tuple[Value, int, Value, int]]:
    """The first output and number of vectors of each tile, and its start and height along the length."""
    for vector, wide in tiles(pitch // lanes, TILE_VECTORS):
        for at, tall in strides(0, length, 8 if 8 * wide < REGISTERS - wide else 4):
            yield vector * lanes, wide, at, tall


def score(
    dtype: np.dtype, part_at: Value, order_at: Value, count: Value, visible: Value, left: Value, skip: Value
) -> None:
    """scores = rows · weights. The last arguments are those of `upcoming`."""
    row_at, part = upcoming(order_at, visible, left, skip), part_at.read(Part)
    rows, lanes, span = part.rows.read(RowArrays), register_lanes(dtype), 2 * LINE_BYTES // dtype.itemsize
    order, X = order_at.pointer(np.int64), rows.values.pointer(dtype)
    for output, wide, i, tall in _tiles(part.pitch, count, lanes):
        tile, own = (
            _Tile(count.zeros(dtype, lanes), tall, wide),
            [X + order[i + r] * rows.stride for r in range(tall)],
        )
        for start in loop(0, rows.features, span):
            stop = (start + span).at_most(rows.features)
            with when(output == 0):
                for r in loop(i, i + tall):
                    row = row_at(r + ROWS_AHEAD)
                    for at in (start, (start + stop) >> 1, stop - 1):
                        (X + row * rows.stride + at).prefetch(level=2)
                    prefetch_labels(part, dtype, row)
            for feature in loop(start, stop):
                tile.add([row + feature for row in own], part.weight.pointer(dtype) + feature * part.pitch + output)
        for place, total in tile.results(part.scores.pointer(dtype) + i * part.pitch + output, part.pitch):
            place.store(total)


def accumulate(dtype: np.dtype, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += rowsᵀ · slopes, starting from zero when no rows of the batch are `done`."""
    part = part_at.read(Part)
    rows, lanes = part.rows.read(RowArrays), register_lanes(dtype)
    for output, wide, feature, tall in _tiles(part.pitch, rows.features, lanes):
        tile = _Tile(count.zeros(dtype, lanes), tall, wide)
        for i in loop(0, count):
            row = rows.values.pointer(dtype) + feature + order_at.pointer(np.int64)[i] * rows.stride
            tile.add([row + r for r in range(tall)], part.scores.pointer(dtype) + i * part.pitch + output)
        for place, total in tile.results(
            part.weight_gradient.pointer(dtype) + feature * part.pitch + output, part.pitch
        ):
            place.store(total + (done == 0).choose(0.0, place.load(lanes)))

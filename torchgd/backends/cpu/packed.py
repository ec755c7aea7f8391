"""Traced loops over rows packed to their non-zeros.

A part's weights lie as (features, width), so that each non-zero is one multiply-add on a vector of outputs.
Weights too wide for the registers are worked on a tile at a time. A *line* is one feature's weights in one tile.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Part, RowArrays, upcoming
from torchgd.backends.cpu.updates import arrays, element_updater
from torchgd.formulas.rules import Update
from torchgd.jit.simd import Pointer, Value, Variable, lanes_of, loop, register_lanes, strides, when
from torchgd.matrix.packing import UNROLL

TILE_VECTORS = 6
LOOK_AHEAD = 3  # rows whose entries are prefetched; their bounds are prefetched from twice as far
LIST_AHEAD = 16  # listed features whose weights are prefetched
MOST_LISTED = 1 << 32


class Packing(NamedTuple):
    """What the loops are compiled for."""

    dtype: np.dtype
    column_dtype: np.dtype
    width: int  # of a tile
    tiles: int
    distant: bool  # whether the weights are too many for the cache


class _Row:
    """One row's entries."""

    def __init__(self, packing: Packing, rows_at: Value, row: Value) -> None:
        rows = rows_at.read(RowArrays)
        self.bounds = [bound.pointer(np.int64) + row for bound in (rows.starts, rows.stops)]
        start, self.length = self.bounds[0][0], self.bounds[1][0] - self.bounds[0][0]
        self._tiles = packing.tiles
        self.columns = rows.columns.pointer(packing.column_dtype) + start
        self.values = rows.values.pointer(packing.dtype) + start

    def feature(self, entry: Value) -> Value:
        return self.columns[entry].to(np.int64)

    def line(self, entry: Value, tile: Value | int) -> Value:
        return self.feature(entry) * self._tiles + tile

    def prefetch(self, entry: Value) -> None:
        for array in (self.values, self.columns):
            (array + entry).prefetch()


def _rows_and_tiles(packing: Packing, count: Value) -> Iterator[tuple[Value, Value | int]]:
    for i in loop(0, count):
        for tile in loop(0, count.like(packing.tiles)) if packing.tiles > 1 else [0]:
            yield i, tile


def score(
    packing: Packing, part_at: Value, order_at: Value, count: Value, visible: Value, left: Value, skip: Value
) -> None:
    """scores = rows · weights. The last arguments are those of `upcoming`."""
    row_at = upcoming(order_at, visible, left, skip)
    part, order, dtype, width = part_at.read(Part), order_at.pointer(np.int64), packing.dtype, packing.width
    for i, tile in _rows_and_tiles(packing, count):
        row, coming, later = (_Row(packing, part.rows, row_at(i + k * LOOK_AHEAD) if k else order[i]) for k in range(3))
        for bound in later.bounds:
            bound.prefetch()
        prefetch_labels(part, dtype, row_at(i + LOOK_AHEAD))
        if packing.distant and width >= lanes_of(dtype):  # narrower loads are few enough to overlap by themselves
            following = _Row(packing, part.rows, row_at(i + 1))
            for entry in loop(0, following.length):
                (part.weight.pointer(dtype) + following.line(entry, tile) * width).prefetch(count=width)
        # Enough separate sums to keep the adders busy, and no more than the registers hold.
        sums = [Variable(count.zeros(dtype, width)) for _ in range(UNROLL // max(2, width // register_lanes(dtype)))]
        for entry, step in strides(0, row.length, UNROLL):
            coming.prefetch(entry)
            for u in range(step):
                weights = (part.weight.pointer(dtype) + row.line(entry + u, tile) * width).load(width)
                sums[u % len(sums)].add(weights * row.values[entry + u])
        (part.scores.pointer(dtype) + i * part.pitch + tile * packing.width).store(
            sum((s.value for s in sums[1:]), sums[0].value)
        )


def _gradients(packing: Packing, part: Part, order_at: Value, count: Value) -> Iterator[tuple[Value, Value]]:
    """Each entry's line, and its term of that line's gradient."""
    for i, tile in _rows_and_tiles(packing, count):
        slopes = (part.scores.pointer(packing.dtype) + i * part.pitch + tile * packing.width).load(packing.width)
        with when((slopes != 0).any()):
            row = _Row(packing, part.rows, order_at.pointer(np.int64)[i])
            for entry, step in strides(0, row.length, UNROLL):
                for u in range(step):
                    yield row.line(entry + u, tile), slopes * row.values[entry + u]


def accumulate(packing: Packing, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += rowsᵀ · slopes, starting from zero when no rows of the batch are `done`."""
    part, width = part_at.read(Part), packing.width
    gradient = part.weight_gradient.pointer(packing.dtype)
    with when(done == 0):
        for line in loop(0, part.rows.read(RowArrays).features * packing.tiles):
            (gradient + line * width).store(count.zeros(packing.dtype, width))
    for line, term in _gradients(packing, part, order_at, count):
        place = gradient + line * width
        place.store(place.load(width) + term)


def scratch_bytes(packing: Packing, features: int) -> int:
    """For a list of the features that a batch touches: their gradients, each feature's place in it, and the list."""
    return features * packing.tiles * (packing.width * packing.dtype.itemsize + 8) + 4 * LIST_AHEAD


def _is_increasing(row: _Row) -> Value:
    increasing = Variable(row.length.like(1))
    for entry in loop(1, row.length):
        increasing.set(increasing.value & ((row.feature(entry - 1) - row.feature(entry)) >> 63))
    return increasing.value != 0


def update_touched(
    packing: Packing,
    update: Update,
    tensors: Value,
    part_at: Value,
    t: Value,
    settings: Value,
    order_at: Value,
    count: Value,
) -> None:
    """Update the weights of the batch's features alone, from its slopes. The update must rest at zero."""
    part, update_at = part_at.read(Part), element_updater(update, packing.dtype, tensors, t, settings)
    # Terms need no adding up if the steps for them add up, or if no feature has two. The latter saves time only
    # where the weights are narrow: wide ones gain more from being prefetched through the list.
    separate = Variable(count.like(int(update.rule.proportional)) != 0)
    if not update.rule.proportional and packing.width < lanes_of(packing.dtype):
        with when(count == 1):
            separate.set(_is_increasing(_Row(packing, part.rows, order_at.pointer(np.int64)[0])))
    with when(separate.value):
        for line, term in _gradients(packing, part, order_at, count):
            update_at(line * packing.width, term)
    if not update.rule.proportional:
        with when(separate.value == 0):
            terms = _gradients(packing, part, order_at, count)
            _update_sums(packing, part, terms, update_at, arrays(update, packing.dtype, tensors))


def _update_sums(
    packing: Packing,
    part: Part,
    terms: Iterator[tuple[Value, Value]],
    update_at: Callable[[Value, Value], None],
    updated: list[Pointer],
) -> None:
    """Add up the terms in a list, which stays in cache however far apart the lines lie, and leave it all zero."""
    dtype, width, lines = packing.dtype, packing.width, part.rows.read(RowArrays).features * packing.tiles
    sums = part.scratch.pointer(dtype)
    places = (part.scratch + lines * (width * dtype.itemsize)).pointer(np.int32)
    listed, length = places + lines, Variable(lines.like(0))
    for line, term in terms:
        known = places[line].to(np.int64)  # from 1; 0 for none
        new = (known - 1) >> 63  # a comparison would become a branch, which no processor could predict
        length.add(new)
        place = known + new * length.value
        places[line], listed[place - 1] = place, line
        total = sums + (place - 1) * width
        total.store(total.load(width) + term)
    for i in loop(0, length.value):
        line, total = listed[i].to(np.int64), sums + i * width
        if packing.distant:
            for array in updated:
                (array + listed[i + LIST_AHEAD].to(np.int64) * width).prefetch(count=width)
        update_at(line * width, total.load(width))
        total.store(i.zeros(dtype, width))
        places[line] = i.like(0)

"""Traced loops over rows packed to their non-zeros.

A layer's weights lie as (features, width), so that each non-zero is one multiply-add on a vector of outputs.
Weights too wide for the registers are worked on a tile at a time. A *line* is one feature's weights in one tile.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.labels import prefetch_labels
from torchgd.backends.cpu.records import Layer, RowBlock, UpdateCall
from torchgd.backends.cpu.updates import Updater
from torchgd.formulas.rules import Update
from torchgd.matrix.packing import UNROLL
from torchgd.runtime.jit.simd import Value, Variable, lanes_of, loop, register_lanes, strides, when

TILE_VECTORS = 8
BLOCK_SIZE = 16  # rows, which stay in the first level of cache from their scores to their gradient
BOUNDS_AHEAD = 20  # so many rows ahead, prefetch a row's bounds;
PAGE_AHEAD = 10  # its first entry, to have its page looked up;
LOOK_AHEAD = 3  # and all its entries
LIST_AHEAD = 16  # listed features whose weights are prefetched
MOST_LISTED = 1 << 32
SMALLEST_SCALE = 1e-6  # past it the scale is applied to the stored weights, before they can overflow


class Packing(NamedTuple):
    """What the loops are compiled for."""

    dtype: np.dtype
    column_dtype: np.dtype
    width: int  # of a tile
    tiled: bool  # whether a feature's weights are several tiles
    distant: bool  # whether a row's weights are likely to be out of the cache


def _tile_count(packing: Packing, layer: Layer) -> Value | int:
    return layer.weight_stride // packing.width if packing.tiled else 1


class _Row:
    """One row's entries."""

    def __init__(self, packing: Packing, layer: Layer, row: Value) -> None:
        start = layer.starts[row]
        self._tiles = _tile_count(packing, layer)
        self.length = layer.stops[row] - start
        self.columns = layer.columns.pointer(packing.column_dtype) + start
        self.values = layer.X + start

    def feature(self, entry: Value) -> Value:
        return self.columns[entry].to(np.int64)

    def line(self, entry: Value, tile: Value | int) -> Value:
        return self.feature(entry) * self._tiles + tile


def _rows_and_tiles(packing: Packing, layer: Layer, block: RowBlock) -> Iterator[tuple[Value, Value | int]]:
    for i in loop(0, block.size):
        for tile in loop(0, i.like(_tile_count(packing, layer))) if packing.tiled else [0]:
            yield i, tile


def score(packing: Packing, layer_at: Value, block_at: Value) -> None:
    """scores = rows · weights"""
    dtype, width = packing.dtype, packing.width
    layer = layer_at.read(Layer, dtype=dtype)
    block = block_at.read(RowBlock)
    for i, tile in _rows_and_tiles(packing, layer, block):
        row = _Row(packing, layer, block.rows[i])
        coming = _Row(packing, layer, block.upcoming(i + LOOK_AHEAD))
        for bounds in (layer.starts, layer.stops):
            (bounds + block.upcoming(i + BOUNDS_AHEAD)).prefetch()
        later = _Row(packing, layer, block.upcoming(i + PAGE_AHEAD))
        for array in (later.values, later.columns):
            array.prefetch(level=2)
        prefetch_labels(layer, block.upcoming(i + LOOK_AHEAD))
        if packing.distant and width >= lanes_of(dtype):  # narrower loads are few enough to overlap by themselves
            following = _Row(packing, layer, block.upcoming(i + 1))
            for entry in loop(0, following.length):
                (layer.weight + following.line(entry, tile) * width).prefetch(count=width)
        # Enough separate sums to keep the adders busy, and no more than the registers hold.
        sums = [Variable(i.zeros(dtype, width)) for _ in range(UNROLL // max(2, width // register_lanes(dtype)))]
        for entry, step in strides(0, row.length, UNROLL):
            for array in (coming.values, coming.columns):
                (array + entry).prefetch()
            for u in range(step):
                weights = (layer.weight + row.line(entry + u, tile) * width).load(width)
                sums[u % len(sums)].add(weights * row.values[entry + u])
        layer.scores_of(i)[tile * width] = sum((own.value for own in sums[1:]), sums[0].value)


def _gradients(packing: Packing, layer: Layer, block: RowBlock) -> Iterator[tuple[Value, Value]]:
    """Each entry's line, and its term of that line's gradient."""
    for i, tile in _rows_and_tiles(packing, layer, block):
        slopes = (layer.scores_of(i) + tile * packing.width).load(packing.width)
        with when((slopes != 0).any()):
            row = _Row(packing, layer, block.rows[i])
            for entry, step in strides(0, row.length, UNROLL):
                for u in range(step):
                    yield row.line(entry + u, tile), slopes * row.values[entry + u]


def accumulate(packing: Packing, layer_at: Value, block_at: Value) -> None:
    """gradient += rowsᵀ · slopes"""
    layer = layer_at.read(Layer, dtype=packing.dtype)
    block = block_at.read(RowBlock)
    with when(block.done == 0):
        for at in loop(0, layer.weight_size, packing.width):
            layer.weight_gradient[at] = at.zeros(packing.dtype, packing.width)
    for line, term in _gradients(packing, layer, block):
        (layer.weight_gradient + line * packing.width).add(term)


def scratch_bytes(packing: Packing, lines: int) -> int:
    """For a list of the lines that a batch touches: their gradients, each line's place in it, and the list."""
    return lines * (packing.width * packing.dtype.itemsize + 8) + 4 * LIST_AHEAD


def _is_increasing(row: _Row) -> Value:
    increasing = Variable(row.length.like(1))
    for entry in loop(1, row.length):
        increasing.set(increasing.value & ((row.feature(entry - 1) - row.feature(entry)) >> 63))
    return increasing.value != 0


def _decay_lazily(packing: Packing, layer: Layer, updater: Updater) -> None:
    """Lazy L2 decay: store the weights as scale × v, so that a sparse step touches only its own columns.

    Under plain SGD, decay multiplies every weight by one number. The scale takes that, and the updater is left with a
    step without decay, at a rate divided by the scale (Bottou, "Stochastic gradient descent tricks").
    """
    (shrink,) = updater.update.apply(1.0, 0.0, (), 1, updater.settings)  # what the step makes of a weight of 1
    scale = Variable(layer.scale[0] * shrink)
    with when((scale.value <= SMALLEST_SCALE) | (scale.value > 1)):
        for at in loop(0, layer.weight_size, packing.width):
            layer.weight[at] = (layer.weight + at).load(packing.width) * scale.value
        scale.set(shrink.like(1.0))
    layer.scale[0] = scale.value
    updater.update = updater.update._replace(decay=False)
    updater.settings[1] /= scale.value


def update_touched(packing: Packing, update: Update, layer_at: Value, block_at: Value) -> None:
    """In place of `accumulate` and the weight's update: update only the features that the block, a whole batch, has.

    The rule must rest at zero, and may have weight decay only if it is proportional.
    """
    layer = layer_at.read(Layer, dtype=packing.dtype)
    block = block_at.read(RowBlock)
    updater = Updater.at_step(update, packing.dtype, layer.updates.read(UpdateCall), block.step)
    if update.decay:
        _decay_lazily(packing, layer, updater)
    # Terms need no adding up if the steps for them add up, or if no feature has two. The latter saves time only
    # where the weights are narrow: wide ones gain more from being prefetched through the list.
    separate = Variable(block.size.like(int(update.rule.proportional)) != 0)
    if not update.rule.proportional and packing.width < lanes_of(packing.dtype):
        with when(block.size == 1):
            separate.set(_is_increasing(_Row(packing, layer, block.rows[0])))
    with when(separate.value):
        for line, term in _gradients(packing, layer, block):
            updater(line * packing.width, term)
    if not update.rule.proportional:
        with when(separate.value == 0):
            _update_sums(packing, layer, block, updater)


def _update_sums(packing: Packing, layer: Layer, block: RowBlock, updater: Updater) -> None:
    """Add up the terms in a list, which stays in cache however far apart the lines lie, and leave it all zero."""
    dtype = packing.dtype
    width = packing.width
    lines = layer.features * _tile_count(packing, layer)
    sums = layer.scratch.pointer(dtype)
    places = (sums + lines * width).address.pointer(np.int32)
    listed = places + lines
    length = Variable(lines.like(0))
    for line, term in _gradients(packing, layer, block):
        known = places[line].to(np.int64)  # from 1; 0 for none
        new = (known - 1) >> 63  # a comparison would become a branch, which no processor could predict
        length.add(new)
        place = known + new * length.value
        places[line] = place
        listed[place - 1] = line
        (sums + (place - 1) * width).add(term)
    for i in loop(0, length.value):
        line = listed[i].to(np.int64)
        total = sums + i * width
        if packing.distant:
            for array in updater.arrays:
                (array + listed[i + LIST_AHEAD].to(np.int64) * width).prefetch(count=width)
        updater(line * width, total.load(width))
        total.store(i.zeros(dtype, width))
        places[line] = i.like(0)

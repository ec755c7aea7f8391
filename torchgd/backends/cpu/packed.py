"""Traced loops over rows packed to their non-zeros.

A part's weights lie as (features, width), so that each non-zero is one multiply-add on a vector of outputs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchgd.backends.cpu.ahead import upcoming
from torchgd.backends.cpu.job import Part, Rows
from torchgd.backends.cpu.lanes import Value, Variable, lanes_of, loop, strides, when
from torchgd.backends.cpu.slopes import prefetch_labels
from torchgd.backends.cpu.updates import arrays, element_updater
from torchgd.formulas.rules import Update

UNROLL = 8
LOOK_AHEAD = 3  # rows whose entries are prefetched; their bounds are prefetched from twice as far
LIST_AHEAD = 16  # listed features whose weights are prefetched
MOST_LISTED = 1 << 32


class Packing(NamedTuple):
    """What the loops are compiled for."""

    dtype: torch.dtype
    column_dtype: torch.dtype | None  # None for dense rows, whose entries are all their features in turn
    width: int
    distant: bool  # whether the weights are too many for the cache


class _Row:
    """One row's entries."""

    def __init__(self, packing: Packing, rows_at: Value, row: Value) -> None:
        rows = rows_at.read(Rows)
        if packing.column_dtype:
            self.bounds = [bound.pointer(torch.int64) + row for bound in (rows.starts, rows.stops)]
            start, self.length = self.bounds[0][0], self.bounds[1][0] - self.bounds[0][0]
            self.columns = rows.columns.pointer(packing.column_dtype) + start
        else:
            self.bounds, start, self.length, self.columns = [], row * rows.features, rows.features, None
        self.values = rows.values.pointer(packing.dtype) + start

    def feature(self, entry: Value) -> Value:
        return self.columns[entry].to(torch.int64) if self.columns else entry

    def prefetch(self, entry: Value) -> None:
        for array in filter(None, (self.values, self.columns)):
            (array + entry).prefetch()


def score(
    packing: Packing, part_at: Value, order_at: Value, count: Value, visible: Value, left: Value, skip: Value
) -> None:
    """scores = rows · weights. The last arguments are those of `upcoming`."""
    row_at = upcoming(order_at, visible, left, skip)
    part, order, (dtype, _, width, _) = part_at.read(Part), order_at.pointer(torch.int64), packing
    for i in loop(0, count):
        row, coming, later = (_Row(packing, part.rows, row_at(i + k * LOOK_AHEAD) if k else order[i]) for k in range(3))
        for bound in later.bounds:
            bound.prefetch()
        prefetch_labels(part, dtype, row_at(i + LOOK_AHEAD))
        # Enough separate sums to keep the adders busy, and no more than the registers hold.
        sums = [Variable(count.zeros(dtype, width)) for _ in range(UNROLL // max(2, width // lanes_of(dtype)))]
        for entry, step in strides(0, row.length, UNROLL):
            coming.prefetch(entry)
            for u in range(step):
                weights = (part.weight.pointer(dtype) + row.feature(entry + u) * width).load(width)
                sums[u % len(sums)].add(weights * row.values[entry + u])
        (part.scores.pointer(dtype) + i * part.pitch).store(sum((s.value for s in sums[1:]), sums[0].value))


def _gradients(packing: Packing, part: Any, order_at: Value, count: Value) -> Iterator[tuple[Value, Value]]:
    """Each entry's feature, and its term of that feature's gradient."""
    for i in loop(0, count):
        slopes = (part.scores.pointer(packing.dtype) + i * part.pitch).load(packing.width)
        with when((slopes != 0).any()):
            row = _Row(packing, part.rows, order_at.pointer(torch.int64)[i])
            for entry, step in strides(0, row.length, UNROLL):
                for u in range(step):
                    yield row.feature(entry + u), slopes * row.values[entry + u]


def accumulate(packing: Packing, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += rowsᵀ · slopes, starting from zero when no rows of the batch are `done`."""
    part, width = part_at.read(Part), packing.width
    gradient = part.weight_gradient.pointer(packing.dtype)
    with when(done == 0):
        for feature in loop(0, part.rows.read(Rows).features):
            (gradient + feature * width).store(count.zeros(packing.dtype, width))
    for feature, term in _gradients(packing, part, order_at, count):
        place = gradient + feature * width
        place.store(place.load(width) + term)


def scratch_bytes(features: int) -> int:
    """For each feature its place in a list of those that a batch touches, and then that list."""
    return 8 * features + 4 * LIST_AHEAD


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
    part, (dtype, _, width, _) = part_at.read(Part), packing
    update_at = element_updater(update, dtype, tensors, t, settings)
    if update.rule.proportional:  # so a step for each term adds up to the step for their sum
        for feature, term in _gradients(packing, part, order_at, count):
            update_at(feature * width, term)
        return

    # The sums go in a list, which stays in cache however far apart the features lie.
    places, gradient = part.scratch.pointer(torch.int32), part.weight_gradient.pointer(dtype)
    listed, length = places + part.rows.read(Rows).features, Variable(count.like(0))
    for feature, term in _gradients(packing, part, order_at, count):
        known = places[feature].to(torch.int64)  # from 1; 0 for none
        new = known == 0
        length.add(new.to(torch.int64))
        place = new.choose(length.value, known)
        places[feature], listed[place - 1] = place, feature
        total = gradient + (place - 1) * width
        total.store(new.choose(0.0, total.load(width)) + term)
    for i in loop(0, length.value):
        feature = listed[i].to(torch.int64)
        if packing.distant:
            for array in arrays(update, dtype, tensors):
                (array + listed[i + LIST_AHEAD].to(torch.int64) * width).prefetch(count=width)
        update_at(feature * width, (gradient + i * width).load(width))
        places[feature] = count.like(0)


def pack(dtype: torch.dtype, column_dtype: torch.dtype, job: Value, part: Value) -> None:
    """Pack one part's rows of a dense matrix into its share of the entries. Rows that do not fit are left unset."""
    task = job.read(PackJob)
    values, columns = task.values.pointer(dtype), task.columns.pointer(column_dtype)
    end = Variable(part * task.capacity)
    for row in loop(task.rows * part // task.parts, task.rows * (part + 1) // task.parts):
        start = end.value
        with when(start + task.features + UNROLL <= (part + 1) * task.capacity):
            x = task.dense.pointer(dtype) + row * task.features
            for feature, step in strides(0, task.features, UNROLL):
                (x + feature + 512).prefetch()
                for u in range(step):
                    # Writing every element and advancing past the non-zeros needs no branch.
                    value = x[feature + u]
                    values[end.value], columns[end.value] = value, feature + u
                    end.add((value != 0).to(torch.int64))
            # Zero entries fill the row to whole unrolled steps, which saves a mispredicted branch for each use.
            (values + end.value).store(row.zeros(dtype, UNROLL))
            (columns + end.value).store(row.zeros(column_dtype, UNROLL))
            end.add((start - end.value) & (UNROLL - 1))
            task.starts.pointer(torch.int64)[row] = start
            task.stops.pointer(torch.int64)[row] = end.value


class PackJob(NamedTuple):
    dense: int
    rows: int
    features: int
    parts: int
    capacity: int  # entries that each part may write
    values: int
    columns: int
    starts: int
    stops: int

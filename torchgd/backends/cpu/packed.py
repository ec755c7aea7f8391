"""Traced loops over rows packed to their non-zeros.

A part's weights lie as (features, width), so that each non-zero is one multiply-add on a vector of outputs.
"""

from typing import NamedTuple

import torch

from torchgd.backends.cpu.ahead import upcoming
from torchgd.backends.cpu.job import Part, Rows
from torchgd.backends.cpu.lanes import Value, Variable, lanes_of, loop, strides, when
from torchgd.backends.cpu.updates import element_updater
from torchgd.formulas.rules import Update

UNROLL = 8
LOOK_AHEAD = 3  # rows whose entries are prefetched; their bounds are prefetched from twice as far


class Packing(NamedTuple):
    """What the loops are compiled for."""

    dtype: torch.dtype
    column_dtype: torch.dtype | None  # None for dense rows, whose entries are all their features in turn
    width: int


class _Row:
    """One row's entries."""

    def __init__(self, packing: Packing, rows_at: Value, row: Value) -> None:
        rows, self._width = rows_at.read(Rows), packing.width
        if packing.column_dtype:
            self.bounds = [bound.pointer(torch.int64) + row for bound in (rows.starts, rows.stops)]
            start, self.length = self.bounds[0][0], self.bounds[1][0] - self.bounds[0][0]
            self.columns = rows.columns.pointer(packing.column_dtype) + start
        else:
            self.bounds, start, self.length, self.columns = [], row * rows.features, rows.features, None
        self.values = rows.values.pointer(packing.dtype) + start

    def place(self, entry: Value) -> Value:
        """Where the weights of an entry's feature begin."""
        return (self.columns[entry].to(torch.int64) if self.columns else entry) * self._width

    def prefetch(self, entry: Value) -> None:
        for array in filter(None, (self.values, self.columns)):
            (array + entry).prefetch()


def score(
    packing: Packing, part_at: Value, order_at: Value, count: Value, visible: Value, left: Value, skip: Value
) -> None:
    """scores = rows · weights. The last arguments are those of `upcoming`."""
    row_at = upcoming(order_at, visible, left, skip)
    part, order, (dtype, _, width) = part_at.read(Part), order_at.pointer(torch.int64), packing
    for i in loop(0, count):
        row, coming, later = (_Row(packing, part.rows, row_at(i + k * LOOK_AHEAD) if k else order[i]) for k in range(3))
        for bound in later.bounds:
            bound.prefetch()
        # Enough separate sums to keep the adders busy, and no more than the registers hold.
        sums = [Variable(count.zeros(dtype, width)) for _ in range(UNROLL // max(2, width // lanes_of(dtype)))]
        for entry, step in strides(0, row.length, UNROLL):
            coming.prefetch(entry)
            for u in range(step):
                weights = (part.weight.pointer(dtype) + row.place(entry + u)).load(width)
                sums[u % len(sums)].add(weights * row.values[entry + u])
        (part.scores.pointer(dtype) + i * part.pitch).store(sum((s.value for s in sums[1:]), sums[0].value))


def accumulate(packing: Packing, clear: bool, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += rowsᵀ · slopes; with `clear`, starting from zero when no rows of the batch are `done`."""
    part, order, (dtype, _, width) = part_at.read(Part), order_at.pointer(torch.int64), packing
    gradient = part.weight_gradient.pointer(dtype)
    if clear:
        with when(done == 0):
            for feature in loop(0, part.rows.read(Rows).features):
                (gradient + feature * width).store(count.zeros(dtype, width))
    for i in loop(0, count):
        slopes = (part.scores.pointer(dtype) + i * part.pitch).load(width)
        with when((slopes != 0).any()):
            row = _Row(packing, part.rows, order[i])
            for entry, step in strides(0, row.length, UNROLL):
                for u in range(step):
                    place = gradient + row.place(entry + u)
                    place.store(place.load(width) + slopes * row.values[entry + u])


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
    """Update the weights of the batch's features alone, and clear their gradient. The update must rest at zero."""
    part, order, (dtype, _, width) = part_at.read(Part), order_at.pointer(torch.int64), packing
    update_at = element_updater(update, dtype, tensors, t, settings)
    for i in loop(0, count):
        row = _Row(packing, part.rows, order[i])
        for entry in loop(0, row.length):
            place = row.place(entry)
            gradient = part.weight_gradient.pointer(dtype) + place
            g = gradient.load(width)
            with when((g != 0).any()):  # also passes over a feature that an earlier row had
                update_at(place, g)
                gradient.store(g.like(0.0))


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

"""Traced loops over rows packed to their non-zeros.

A part's weights lie as (features, width), so that each non-zero is one multiply-add on a vector of outputs.
"""

from typing import NamedTuple

import torch

from torchgd.backends.cpu.job import Part, Rows
from torchgd.backends.cpu.lanes import Value, Variable, lanes_of, loop, strides, when
from torchgd.backends.cpu.updates import element_updater
from torchgd.formulas.rules import Update

UNROLL = 8
LOOK_AHEAD = 3  # rows whose entries are prefetched; their bounds are prefetched from twice as far


class Packing(NamedTuple):
    """What the loops are compiled for."""

    dtype: torch.dtype
    column_dtype: torch.dtype
    width: int


class _Entries:
    def __init__(self, packing: Packing, rows_at: Value) -> None:
        rows = rows_at.read(Rows)
        self.features = rows.features
        self.values, self.columns = rows.values.pointer(packing.dtype), rows.columns.pointer(packing.column_dtype)
        self.starts, self.stops = rows.starts.pointer(torch.int64), rows.stops.pointer(torch.int64)
        self.width = packing.width

    def place(self, entry: Value) -> Value:
        """Where the weights of an entry's feature begin."""
        return self.columns[entry].to(torch.int64) * self.width


def score(packing: Packing, part_at: Value, order_at: Value, count: Value) -> None:
    """scores = rows · weights"""
    part, order = part_at.read(Part), order_at.pointer(torch.int64)
    entries, (dtype, _, width) = _Entries(packing, part.rows), packing
    for i in loop(0, count):
        (entries.starts + order[i + 2 * LOOK_AHEAD]).prefetch()
        (entries.stops + order[i + 2 * LOOK_AHEAD]).prefetch()
        start = entries.starts[order[i]]
        to_coming = entries.starts[order[i + LOOK_AHEAD]] - start
        # Enough separate sums to keep the adders busy, and no more than the registers hold.
        sums = [Variable(count.zeros(dtype, width)) for _ in range(UNROLL // max(2, width // lanes_of(dtype)))]
        for entry, step in strides(start, entries.stops[order[i]], UNROLL):
            (entries.values + to_coming + entry).prefetch()
            (entries.columns + to_coming + entry).prefetch()
            for u in range(step):
                weights = (part.weight.pointer(dtype) + entries.place(entry + u)).load(width)
                sums[u % len(sums)].add(weights * entries.values[entry + u])
        (part.scores.pointer(dtype) + i * part.pitch).store(sum((s.value for s in sums[1:]), sums[0].value))


def accumulate(packing: Packing, clear: bool, part_at: Value, order_at: Value, count: Value, done: Value) -> None:
    """gradient += rowsᵀ · slopes; with `clear`, starting from zero when no rows of the batch are `done`."""
    part, order = part_at.read(Part), order_at.pointer(torch.int64)
    entries, (dtype, _, width) = _Entries(packing, part.rows), packing
    gradient = part.weight_gradient.pointer(dtype)
    if clear:
        with when(done == 0):
            for feature in loop(0, entries.features):
                (gradient + feature * width).store(count.zeros(dtype, width))
    for i in loop(0, count):
        slopes = (part.scores.pointer(dtype) + i * part.pitch).load(width)
        with when((slopes != 0).any()):
            for entry, step in strides(entries.starts[order[i]], entries.stops[order[i]], UNROLL):
                for u in range(step):
                    place = gradient + entries.place(entry + u)
                    place.store(place.load(width) + slopes * entries.values[entry + u])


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
    part, order = part_at.read(Part), order_at.pointer(torch.int64)
    entries, (dtype, _, width) = _Entries(packing, part.rows), packing
    update_at = element_updater(update, dtype, tensors, t, settings)
    for i in loop(0, count):
        for entry in loop(entries.starts[order[i]], entries.stops[order[i]]):
            place = entries.place(entry)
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

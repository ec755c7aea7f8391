"""Choosing the rows to hold out, and the folds of cross-validation: at random, by group or by time.

For the last two each row has a key: its time, or a hash of its group. Rows are cut apart only between different keys,
so the held-out rows are all later than the others, or share no group with them. In a table with many copied rows, as
after oversampling, each row and its copies are a group.
"""

import zlib
from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.features.encoders import Number
from torchgd.tables.features.learning import learn_features
from torchgd.tables.features.roles import Role, assign_roles
from torchgd.tables.messages import option
from torchgd.tables.read.table import Rows, Table
from torchgd.tables.train.examples import Examples
from torchgd.tables.train.options import Split

FOLDS = 5
NOTATION = r"[\s\pZ]+|^\+?0*|\.0*$"  # "Acme Ltd." and "acme  ltd" are one group, as are 7, 007 and 7.0
CALIBRATION_ROWS = 10_000  # ample for two parameters, even with a class of 1%
COPIES = 0.2  # the share of the rows from which copies are kept together
AGREEMENT = 0.95  # rows that are equal by chance differ in their target more often than copies do
FEWEST_KINDS = 20  # different rows
COMPARED_ROWS, COMPARED_VALUES = 100_000, 2**22  # the most in which copies are looked for; the values are LIBSVM's
Folds = list[tuple[Rows, Rows]]


class Splitter:
    """Splits a table, or each part of a file in the same way.

    Args:
        sample: all the rows, or a random sample of them. A column of groups is left out of its roles.
        rows: how many there are in all.
        calibration_only: hold out no more rows than calibrating probabilities needs.
    """

    def __init__(self, split: Split, sample: Examples, rows: int, calibration_only: bool = False) -> None:
        self._split, self._share, self._cut = split, split.holdout, np.inf
        self._classes = max(1, len(sample.sizes))
        if calibration_only:
            self._share = min(split.holdout, CALIBRATION_ROWS / rows) if sample.target.classes else 0
        self.column = sample.table.find(name) if (name := split.group or split.time) else ""
        if self.column and self.column == sample.target.column:
            raise ValueError(
                f"{self.column!r} is the target, so it cannot also be " + option("group") + " or " + option("time")
            )
        if split.group and sample.roles[self.column].reason != "as asked":  # no new row will have these values
            sample.roles[self.column] = Role("ignore", "it groups the rows")
        if split.time:
            self._time = _time_reader(sample, self.column)
        self._inputs = [name for name, role in sample.roles.items() if role.kind != "ignore"]
        self._by_keys = bool(self.column) or _has_copies(sample, self._inputs)
        if self._by_keys and self._share:
            (self._cut,) = self._cuts(self._keys(sample.table)[sample.rows], [1 - self._share])
        self.restart()

    def restart(self) -> None:
        """Begin a pass over the file's parts."""
        self._seen = np.zeros(self._classes, np.int64)

    def __call__(self, examples: Examples) -> tuple[Rows, Rows]:
        """The rows to train on, and those to hold out."""
        if not self._share:
            return examples.rows, examples.rows[:0]
        if self._by_keys:
            keys = self._keys(examples.table)[examples.rows]
            held = keys > self._cut
            if not self.column:
                copies = np.delete(examples.rows, np.unique(keys, return_index=True)[1])
                examples.table.note(copies, "a copy of an earlier row. Copies are held out together, or not at all")
        else:
            held = self._at_random(examples)
        return examples.rows[~held], examples.rows[held]

    def _at_random(self, examples: Examples) -> np.ndarray:
        """A mask of the same share of each class, counting the earlier parts. Every class keeps a row to train on."""
        seed, part = self._split.seed, examples.table.part
        order, sizes = _shuffled_by_class(examples, examples.rows, [seed, part] if part else [seed])
        seen = np.stack([self._seen, self._seen + sizes])
        due = np.minimum(np.rint(self._share * seen).astype(int), np.maximum(seen - 1, 0))
        self._seen += sizes
        held = np.zeros(len(order), bool)
        for start, count in zip(np.cumsum(sizes) - sizes, due[1] - due[0], strict=True):
            held[order[start : start + count]] = True
        return held

    def folds(self, examples: Examples, rows: Rows) -> Folds:
        """Pairs of places in `rows` to train on and to score. By time, each fold trains on all that came before it."""
        if self._by_keys:
            keys, pieces = self._keys(examples.table)[rows], FOLDS + bool(self._split.time)
            edges = [-np.inf, *np.unique(self._cuts(keys, np.arange(1, pieces) / pieces)), np.inf]
        else:
            order, _ = _shuffled_by_class(examples, rows, [self._split.seed])  # each fold gets its share of each
            keys, edges = np.empty(len(rows)), list(range(-1, FOLDS))
            keys[order] = np.arange(len(rows)) % FOLDS
        folds = []
        for low, high in pairwise(edges[bool(self._split.time) :]):
            scored = (low < keys) & (keys <= high)
            folds.append((np.flatnonzero(keys <= low if self._split.time else ~scored), np.flatnonzero(scored)))
        return folds

    def _cuts(self, keys: Vector, shares: list[float] | Vector) -> Vector:
        """For each share, the key that leaves most nearly that share of the rows at or below it, and some above."""
        values, counts = np.unique(keys, return_counts=True)
        if np.count_nonzero(np.isfinite(values)) < 2:
            raise ValueError(f"the rows cannot be split by {self.column!r}, which has only one value")
        below = counts.cumsum()[:-1] / len(keys)
        return values[[np.abs(below - share).argmin() for share in shares]]

    def _keys(self, table: Table) -> Vector:
        if self._split.time:
            times = self._time.read(table).values
            table.note(np.flatnonzero(np.isnan(times)), "no time, so the row is never held out", self.column)
            return np.nan_to_num(times, nan=-np.inf)
        if not self.column:
            return _scrambled(_row_hashes(table, self._inputs) + np.uint64(self._split.seed << 32))
        names, codes = table.levels(self.column)
        hashes = _hashes(pc.replace_substring_regex(pc.utf8_lower(names), NOTATION, ""))
        return _scrambled(hashes + np.uint64(self._split.seed << 32))[codes]


def _hashes(texts: pa.Array) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, texts.cast(pa.binary()).to_pylist()), np.uint64, len(texts))


def _row_hashes(table: Table, columns: list[str]) -> np.ndarray:
    """Equal for rows that have the same cells in these columns, or the same LIBSVM features."""
    if (X := table.matrix) is not None:
        entries = _scrambled(X.data.astype(float).view(np.uint64) + X.indices.astype(np.uint64)).astype(np.uint64)
        return np.diff(np.append(np.uint64(0), entries.cumsum())[X.indptr])
    hashes = np.zeros(len(table), np.uint64)
    for names, codes in map(table.levels, columns):
        hashes = _scrambled(hashes + _hashes(names)[codes]).astype(np.uint64)
    return hashes


def _has_copies(sample: Examples, inputs: list[str]) -> bool:
    """Whether many rows are copies. Those of few kinds, or of categories alone, repeat by chance, as new rows will."""
    table, count = sample.table, COMPARED_ROWS
    if table.matrix is not None:
        count = min(count, int(np.searchsorted(table.matrix.indptr, COMPARED_VALUES)))
    elif all(sample.roles[name].kind == "category" for name in inputs):
        return False
    columns, rows = {name: table.columns[name][:count] for name in inputs}, sample.rows[sample.rows < count]
    matrix = None if table.matrix is None else table.matrix[:count]
    top = replace(table, columns=columns, places=table.places[:count], matrix=matrix)
    if any(len(pc.unique(top.text(name))) > (1 - COPIES) * len(top) for name in inputs):  # which is quick to see
        return False
    _, firsts, kinds = np.unique(_row_hashes(top, inputs)[rows], return_index=True, return_inverse=True)
    y, repeats = sample.y[rows], len(rows) - len(firsts)
    copies = int(np.count_nonzero(y[firsts][kinds] == y)) - len(firsts)
    return len(firsts) >= FEWEST_KINDS and copies >= max(COPIES * len(rows), AGREEMENT * repeats)


def _shuffled_by_class(examples: Examples, rows: Rows, seed: list[int]) -> tuple[Rows, Indices]:
    """Places in `rows`, class by class and otherwise in a random order; and how many each class has."""
    order = np.random.default_rng(seed).permutation(len(rows))
    if not examples.target.classes:
        return order, np.array([len(rows)])
    y = examples.y[rows].astype(np.int16)  # which is quick to sort
    return order[np.argsort(y[order], kind="stable")], np.bincount(y, minlength=len(examples.sizes))


def _time_reader(sample: Examples, column: str) -> Number:
    """The feature that reads the column as dates or numbers, whether or not the model uses it."""
    role = sample.roles[column]
    if role.kind not in ("number", "date"):
        alone = replace(sample.table, columns={column: sample.table.columns[column]})
        role = assign_roles(alone, "", None, len(alone))[column]
    if role.kind not in ("number", "date"):
        cell = sample.table.cell(sample.rows[0], column)
        raise ValueError(option("time") + f" needs a column of dates or numbers, and {column!r} holds {cell}")
    return cast(Number, learn_features([(sample.table, sample.rows)], {column: role})[0])


def _scrambled(numbers: np.ndarray) -> Vector:
    """SplitMix64's mixing function, after which similar names and seeds give unrelated keys."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return (numbers >> np.uint64(11)).astype(float)

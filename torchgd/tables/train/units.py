"""Which rows must stay on one side of a split: those of a group, or a row and its copies. Such rows are a *unit*.

A row's *key* is a hash of its group, or of its inputs, and its *entry* is that with its target. A `Tally` counts the
rows of each entry.
"""

import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.tables.read.cells import Mask
from torchgd.tables.read.schema import Role
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.roles import FEW, IN_ORDER
from torchgd.tables.sniff.samples import scrambled
from torchgd.tables.train.examples import Examples

Hashes: TypeAlias = NDArray[np.uint64]

NOTATION = r"[\s\pZ]+|^\+?0*|\.0*$"  # "Acme Ltd." and "acme  ltd" are one group, as are 7, 007 and 7.0
TARGET_BITS = 20  # an entry is one integer, which is quick to sort: the key's high bits, then these for the target
MOST_ENTRIES = 2**18  # kept from a file's earlier parts
COMMON_SHARE = 0.01  # a row that makes up more of a file was not copied, but is common


def fractions(hashes: Hashes) -> Vector:
    """Evenly spread from 0 to below 1, and equal for entries of the same key."""
    return (hashes >> TARGET_BITS) / 2 ** (64 - TARGET_BITS)


def group_entries(examples: Examples, column: str, seed: int) -> Hashes:
    """For each row, its group and its class."""
    names, codes = examples.table.levels(column)
    keys = _text_hashes(pc.replace_substring_regex(pc.utf8_lower(names), NOTATION, ""))
    return _entries(keys[codes[examples.rows]], examples.row_classes.astype(np.uint64), seed)


def row_entries(examples: Examples, seed: int, is_whole: bool) -> Hashes:
    """For each row, its inputs and its class or number.

    Args:
        is_whole: these are all the rows. Once some columns have told them all apart, the others need not be read.
    """
    table, roles = examples.table, examples.roles
    keys = _hashed_rows(table, roles, until_distinct=True) if is_whole else row_keys(table, roles)
    y = examples.y[examples.rows]
    targets = y.astype(np.uint64) if examples.target.classes else scrambled(_bits(y)) >> np.uint64(64 - TARGET_BITS)
    return _entries(keys[examples.rows], targets, seed)


def row_keys(table: Table, roles: Mapping[str, Role]) -> Hashes:
    """A hash of each row's inputs, which the table keeps."""
    return table.cached((row_keys, *roles.items()), lambda: _hashed_rows(table, roles, until_distinct=False))


def _hashed_rows(table: Table, roles: Mapping[str, Role], until_distinct: bool) -> Hashes:
    keys = np.zeros(len(table), np.uint64)
    next_check = 2
    for count, hashes in enumerate(input_hashes(table, roles), 1):
        keys = scrambled(keys + hashes)
        if until_distinct and count == next_check:
            if np.diff(np.sort(keys)).all():
                break
            next_check *= 2
    return keys


def _entries(keys: Hashes, targets: Hashes, seed: int) -> Hashes:
    keys = scrambled(keys + scrambled(np.array([seed], np.uint64)))
    return (keys_of(keys) << np.uint64(TARGET_BITS)) | targets


def compared_roles(roles: Mapping[str, Role]) -> dict[str, Role]:
    """The columns in which copies are equal. They may have been given ticket numbers of their own."""
    return {name: role for name, role in roles.items() if role.kind != "ignore" and role.reason != IN_ORDER.reason}


def input_hashes(table: Table, roles: Mapping[str, Role]) -> Iterator[Hashes]:
    """For each input column, a number for each cell that is equal where the cells are, in any part of the file."""
    if table.matrix is not None:
        yield _matrix_hashes(table.matrix)
    for name, role in compared_roles(roles).items():
        if role.kind == "number":
            yield _bits(table.numbers(name).values)
        elif role.kind == "date":
            yield _bits(table.dates(name).values)
        else:
            texts, codes = table.levels(name)
            yield _text_hashes(texts)[codes]


def _bits(values: Floats) -> Hashes:
    return np.ascontiguousarray(values, float).view(np.uint64)


def _text_hashes(texts: pa.Array) -> Hashes:
    checksums = np.fromiter(map(zlib.crc32, texts.cast(pa.large_binary()).to_pylist()), np.uint64, len(texts))
    return checksums | (pc.binary_length(texts).to_numpy().astype(np.uint64) << 32)


def _matrix_hashes(X: sparse.csr_matrix) -> Hashes:
    """Rows that differ have different products with a random vector."""
    from torchgd.matrix.sparse_block import SparseBlock  # Numba is loaded, as it has read the file

    direction = _random_vector(1 << X.shape[1].bit_length())[: X.shape[1], None]
    block = SparseBlock(X, np.empty(X.shape[0]), None, 1, direction.dtype)
    return _bits(block.scores(direction, np.zeros(1))[:, 0])


@lru_cache(1)
def _random_vector(length: int) -> Vector:
    """A longer one begins with a shorter one, so parts of different widths agree."""
    return np.random.default_rng(0).random(length)


class Tally:
    """How many rows each entry has, in memory that does not grow with the file.

    When a class has too many entries, it keeps those whose key's fraction is below a limit. The same keys are kept in
    every part, so their counts are exact (distinct sampling: Gibbons, 2001). Large units are kept as well.

    Attributes:
        entries: sorted, which is a random order of their keys.
        limits: for each class; 1 while it has kept all.
    """

    def __init__(self, classes: int) -> None:
        self.entries: Hashes = np.empty(0, np.uint64)
        self.counts: Indices = np.empty(0, np.intp)
        self.limits = np.ones(classes)
        self.rows = 0

    @property
    def has_equal_rows(self) -> bool:
        return bool(self.counts.max(initial=1) > 1)

    def classes_of(self, entries: Hashes) -> Indices:
        """A regression's rows count as one class."""
        return targets_of(entries) if len(self.limits) > 1 else np.zeros(len(entries), np.intp)

    def is_sampled(self, entries: Hashes) -> Mask:
        """Whether all the rows of these entries were counted."""
        return fractions(entries) < self.limits[self.classes_of(entries)]

    def is_common(self) -> Mask:
        """Which entries are of a row that is natural by its count alone, such as that of every idle account."""
        keys = key_indices(self.entries)
        if keys[-1] < max(FEW, len(self.limits)):  # so few different rows, or one for each class, are categories
            return np.ones(len(keys), bool)
        equal_rows = np.bincount(keys, self.counts)[keys]

        # Oversampling repeats all of a class's rows, so a common row must also stand out from the rest of its class.
        values, classes = np.unique(targets_of(self.entries), return_inverse=True)
        if len(values) > FEW:  # fewer, such as ratings, may have been oversampled in a regression too
            classes = self.classes_of(self.entries)
        usual_count = np.exp(np.bincount(classes, np.log(self.counts))[classes] / np.bincount(classes)[classes])
        oversampling = usual_count / usual_count.min()
        return equal_rows > np.maximum(COMMON_SHARE * self.rows, FEW / 2 * oversampling)

    def add(self, entries: Hashes) -> None:
        """Count the rows of one more part."""
        self.rows += len(entries)
        entries, counts = np.unique(entries, return_counts=True)
        if not len(self.entries):
            self.entries, self.counts = entries, counts
            return
        entries = np.concatenate([self.entries, entries])
        order = np.argsort(entries, kind="stable")  # which merges two sorted runs
        starts = np.flatnonzero(_starts_run(entries[order]))
        self.entries = entries[order[starts]]
        self.counts = np.add.reduceat(np.concatenate([self.counts, counts])[order], starts)
        self._thin()

    def _thin(self) -> None:
        classes = self.classes_of(self.entries)
        priorities = fractions(self.entries) / self.counts
        while True:
            kept = priorities < self.limits[classes]
            sizes = np.bincount(classes[kept], minlength=len(self.limits))
            if sizes.sum() <= MOST_ENTRIES:
                break
            self.limits[sizes >= sizes.max() / 2] /= 2
        self.entries, self.counts = self.entries[kept], self.counts[kept]


def _low_bits(hashes: Hashes) -> Indices:
    return (hashes & (2**TARGET_BITS - 1)).astype(np.intp)


def targets_of(entries: Hashes) -> Indices:
    return _low_bits(entries)


def keys_of(entries: Hashes) -> Hashes:
    return entries >> np.uint64(TARGET_BITS)


def _starts_run(values: Hashes) -> Mask:
    return np.append(True, values[1:] != values[:-1])


def key_indices(entries: Hashes) -> Indices:
    """Of sorted entries: the number of each one's key, from 0."""
    return _starts_run(keys_of(entries)).cumsum() - 1


def look_up(hashes: Hashes, known: Hashes) -> tuple[Mask, Indices]:
    """Which hashes are among the sorted `known` ones, and where those are."""
    # Most are ruled out by a table of a few of their bits, far more quickly than by a search.
    is_known = np.isin(_low_bits(keys_of(hashes)), _low_bits(keys_of(known)), kind="table")
    candidates = hashes[is_known]
    places = np.empty(len(candidates), np.intp)
    order = np.argsort(candidates)  # a search in order stays in the cache
    places[order] = np.searchsorted(known, candidates[order]).clip(max=len(known) - 1)
    found = known[places] == candidates
    is_known[is_known] = found
    return is_known, places[found]

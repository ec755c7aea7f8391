"""Telling copies, as from oversampling, from *natural repeats*: rows that are equal by chance, as new rows will be too.

Splitting copies flatters a model, and holding natural repeats out together wrongs it as much. A file may have both, so
we estimate how many of its equal rows are natural. The evidence is rows that are nearly equal, which no copying makes.
"""

from functools import reduce

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.read.cells import Mask
from torchgd.tables.read.column import Rows
from torchgd.tables.sniff.roles import FEW, IDENTIFIER_NAME
from torchgd.tables.sniff.samples import TESTED_ROWS, some_rows
from torchgd.tables.train import units
from torchgd.tables.train.examples import Examples

NEARLY_ALL = 0.9  # a larger natural share counts as all, since the estimates fall a little short
COMMON_SHARE = 0.01  # a row that makes up more of a file was not copied, but is common


def count_originals(tally: units.Tally, natural_shares: Vector) -> Vector:
    """For each of the tally's entries, how many of its rows are not copies of another. It is an average, not whole."""
    counts = tally.counts.astype(float)
    if not tally.has_equal_rows:
        return counts
    copies_of_each = (1 - natural_shares[tally.classes_of(tally.entries)]) * (counts - 1)
    return np.where(_is_common(tally), counts, counts / (1 + copies_of_each))


def _is_common(tally: units.Tally) -> Mask:
    """Which entries are of a row that is natural by its count alone, such as that of every idle account."""
    keys = units.key_indices(tally.entries)
    if keys[-1] < max(FEW, len(tally.limits)):  # so few different rows, or one for each class, are categories
        return np.ones(len(keys), bool)
    equal_rows = np.bincount(keys, tally.counts)[keys]

    # Oversampling repeats all of a class's rows, so a common row must also stand out from the rest of its class.
    classes = tally.classes_of(tally.entries)
    usual_count = np.exp(np.bincount(classes, np.log(tally.counts))[classes] / np.bincount(classes)[classes])
    oversampling = usual_count / usual_count.min()
    return equal_rows > np.maximum(COMMON_SHARE * tally.rows, FEW / 2 * oversampling)


def natural_shares(sample: Examples) -> Vector:
    """For each class, the share of its pairs of equal rows that are natural repeats.

    Each kind of evidence may miss some of them, so the one that finds most counts.

    Args:
        sample: all the rows, or a random sample of them.
    """
    chosen = some_rows(np.arange(len(sample.rows)), TESTED_ROWS)
    entries = units.row_entries(sample, seed=0, is_whole=False)[chosen]
    tally = units.Tally(sample.class_count)
    tally.add(entries)
    if not tally.has_equal_rows:
        return np.zeros(sample.class_count)
    first_rows = sample.rows[chosen[np.unique(entries, return_index=True)[1]]]
    rows = _DistinctRows(sample, first_rows, tally)
    shares = np.max([rows.by_odds(), rows.by_variants(), rows.by_lookup()], axis=0)
    return np.where(shares > NEARLY_ALL, 1, shares.clip(min=0))


class _DistinctRows:
    """One row for each of a tally's entries. A row's *neighbours* are the rows that differ from it in one column."""

    def __init__(self, sample: Examples, rows: Rows, tally: units.Tally) -> None:
        self._sample = sample
        columns = [_codes(hashes[rows]) for hashes in units.input_hashes(sample.table, sample.roles)]
        self._columns = np.array(columns, np.min_scalar_type(max(map(np.max, columns))))
        self._counts = tally.counts.astype(float)
        self._classes = tally.classes_of(tally.entries)
        self._targets = units.targets_of(tally.entries)
        self._keys = units.key_indices(tally.entries)
        self._equal_inputs = self._rows_with_same(self._keys)
        self._tried = self._columns[some_rows(np.arange(len(self._columns)), FEW)]
        self._neighbours = [self._count_neighbours(column) for column in self._tried]

        # A model can learn a row by heart only through its rare values, so such rows matter most.
        self._with_rarest_value = reduce(np.minimum, map(self._rows_with_same, self._columns))
        self._weights = np.where(_is_common(tally), 0, self._counts / self._with_rarest_value)
        self._equals = self._mean(self._counts - 1, self._weights)  # of the average row, natural or not

    def _rows_with_same(self, codes: Indices) -> Vector:
        return np.bincount(codes, self._counts)[codes].astype(float)

    def _sum(self, values: Vector) -> Vector:
        """For each class."""
        return np.bincount(self._classes, values, self._sample.class_count).astype(float)

    def _mean(self, values: Vector, weights: Vector) -> Vector:
        return _ratio(self._sum(weights * values), self._sum(weights))

    def _count_neighbours(self, column: Indices) -> Vector:
        """The columns that this one determines, as a product does its price, are free to differ with it."""
        first_with_value = np.unique(column, return_index=True)[1][column]
        must_agree = (self._columns != self._columns.take(first_with_value, axis=1)).any(axis=1)
        factors = np.random.default_rng(0).integers(2**63, size=len(must_agree)) * must_agree
        rest = np.einsum("c,cr->r", factors, self._columns)  # a hash of those cells of each row
        return self._rows_with_same(_codes(rest)) - self._equal_inputs

    def _expected_equals(self, column: Indices, own: Vector, neighbours: Vector) -> Vector:
        """The neighbours times the odds of the row's value. Its `own` rows do not count, as they may be copies."""
        with_value = self._rows_with_same(column)
        odds = (with_value - own) / np.maximum(self._counts.sum() - with_value - neighbours, 1)
        return self._mean(neighbours * np.minimum(odds, FEW), self._weights)

    def by_odds(self) -> Vector:
        """If ten rows are like mine but for their sex, about ten should be like mine altogether.

        That finds them all if one of the columns, or the target, is independent of the rest.
        """
        disagreeing = self._equal_inputs - self._counts
        expected = [self._expected_equals(self._targets, self._counts, disagreeing)]
        for column, neighbours in zip(self._tried, self._neighbours, strict=True):
            equals = self._expected_equals(column, self._equal_inputs, neighbours)
            expected.append(equals - self._mean(disagreeing, self._weights))
        return _ratio(np.max(expected, axis=0), self._equals)

    def by_variants(self) -> Vector:
        """Where rows come in clusters, a typical row repeats and its variants do not. Copying treats them alike.

        So we compare the repeats of all distinct rows with those of the ones that have many neighbours.
        """
        # Only those that share the row's rarest value: any two texts differ in one column, and are not alike.
        near = np.minimum(np.sum(self._neighbours, axis=0), self._with_rarest_value - self._equal_inputs)
        counted = (self._weights > 0).astype(float)
        weights = counted * np.square(near + self._equal_inputs - self._counts)
        repeats = self._counts - 1
        of_all = self._mean(repeats, counted)
        of_variants = self._mean(repeats, weights)
        variance = self._mean(np.square(repeats - of_all[self._classes]), counted)
        standard_error = np.sqrt(variance * _ratio(self._sum(np.square(weights)), np.square(self._sum(weights))))
        is_evident = (self._sum(weights) > 0) & (of_all - of_variants > 3 * standard_error)
        # The average row has this many copies, if each distinct one was drawn again as often as the variants repeat.
        copies = of_variants * (of_variants + 2) / (of_variants + 1)
        return is_evident * _ratio(self._equals - copies, self._equals)

    def by_lookup(self) -> Vector:
        """Where one category settles all the inputs there are no neighbours, so we go by how files are usually made.

        Copying spares a class, or makes a copy or two of a row, or makes equally many of each. The further the repeats
        go beyond all that, the surer we are that they are natural.
        """
        roles = units.compared_roles(self._sample.roles)
        is_lookup = any(
            role.kind == "category" and not IDENTIFIER_NAME.search(name) and column.max() == self._keys[-1]
            for (name, role), column in zip(roles.items(), self._columns, strict=False)
        )
        is_large = self._sum(self._counts) > FEW
        if not (is_lookup and is_large.any()):
            return np.zeros(len(is_large))
        others = self._equal_inputs - 1
        mean = self._mean(others, self._counts)
        variance = self._mean(np.square(others - mean[self._classes]), self._counts)  # by chance, as large as the mean
        repeats = np.minimum(mean, 2 * variance)[is_large].min()
        return np.full(len(is_large), 1 - (2 / max(repeats, 2)) ** 2)


def _codes(hashes: units.Hashes | Indices) -> Indices:
    return np.unique(hashes, return_inverse=True)[1]


def _ratio(numerators: Vector, denominators: Vector) -> Vector:
    return np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=denominators > 0)

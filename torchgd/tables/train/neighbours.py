"""How many of a table's equal rows its columns would give by chance, going by the rows that are nearly equal.

Copying makes no nearly equal rows, but for the few copies that someone has edited. Columns that depend on each other
give more equal rows than this finds.
"""

from functools import reduce

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.tables.read.column import Rows
from torchgd.tables.sniff.roles import FEW, IDENTIFIER_NAME
from torchgd.tables.sniff.samples import TESTED_ROWS, some_rows
from torchgd.tables.train import units
from torchgd.tables.train.examples import Examples

CONVINCING_SHARE = 0.1


def credence(share: Vector | float) -> Vector:
    """From 0 to 1: how far to believe a sign that shows in this share of the equal rows. A handful may be edits."""
    return np.square(share / CONVINCING_SHARE).clip(max=1)


def chance_shares(sample: Examples, file_rows: int) -> Vector:
    """For each class, the share of its pairs of equal rows that chance explains.

    Args:
        sample: all the `file_rows`, or a random sample of them.
    """
    chosen = some_rows(np.arange(len(sample.rows)), TESTED_ROWS)
    entries = units.row_entries(sample, seed=0, is_whole=False)[chosen]
    tally = units.Tally(sample.class_count)
    tally.add(entries)
    if not tally.has_equal_rows:
        return np.zeros(sample.class_count)
    first_rows = sample.rows[chosen[np.unique(entries, return_index=True)[1]]]
    rows = _DistinctRows(sample, first_rows, tally)
    repeated = np.bincount(tally.classes_of(tally.entries), tally.counts - 1, sample.class_count)
    standard_error = 1 / np.sqrt(repeated + 2)  # a few equal rows cannot show that chance explains them all
    # Each kind of evidence may miss some, so the one that finds most counts.
    by_neighbours = np.maximum(rows.by_odds(), rows.by_variants()).clip(0, 1 - standard_error)
    by_lookup = rows.by_lookup(share_of_file=len(chosen) / file_rows)
    return by_neighbours.clip(min=max(by_lookup, rows.by_disagreement()))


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
        self._weights = np.where(tally.is_common(), 0, self._counts / self._with_rarest_value)
        self._equals = self._mean(self._counts - 1, self._weights)  # of the average row, natural or not

    def _rows_with_same(self, codes: Indices) -> Vector:
        return np.bincount(codes, self._counts)[codes].astype(float)

    def _sum(self, values: Vector) -> Vector:
        """For each class."""
        return np.bincount(self._classes, values, self._sample.class_count).astype(float)

    def _mean(self, values: Vector, weights: Vector) -> Vector:
        return ratio(self._sum(weights * values), self._sum(weights))

    def _count_neighbours(self, column: Indices) -> Vector:
        """The columns that this one determines, as a product does its price, are free to differ with it."""
        must_agree = (self._columns != self._columns.take(_first_with_value(column), axis=1)).any(axis=1)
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
        most = np.max(expected, axis=0)
        return ratio(most, np.maximum(most, self._equals))

    def by_variants(self) -> Vector:
        """Where rows come in clusters, a typical row repeats and its variants do not. Copying treats them alike.

        So we compare the repeats of all distinct rows with those of the ones that have many neighbours.
        """
        # Only those that share the row's rarest value: any two texts differ in one column, and are not alike.
        near = np.minimum(np.sum(self._neighbours, axis=0), self._with_rarest_value - self._equal_inputs)
        counted = (self._weights > 0).astype(float)
        weights = counted * np.square(near)
        log_counts = np.log(self._counts)  # so that a few huge counts have little say
        of_all = self._mean(log_counts, counted)
        variance = self._mean(np.square(log_counts - of_all[self._classes]), counted)
        standard_error = np.sqrt(variance * ratio(self._sum(np.square(weights)), np.square(self._sum(weights))))
        is_evident = (self._sum(weights) > 0) & (of_all - self._mean(log_counts, weights) > 3 * standard_error)
        # The average row has this many copies, if each distinct one was drawn again as often as the variants repeat.
        of_variants = self._mean(self._counts - 1, weights)
        copies = of_variants * (of_variants + 2) / (of_variants + 1)
        with_variants = self._mean(near > 0, counted * (self._counts > 1))
        return is_evident * credence(with_variants) * ratio(self._equals - copies, self._equals)

    def by_disagreement(self) -> float:
        """Copies agree in their target, so an input with two targets repeats by nature, however rare the second is."""
        targets = np.bincount(self._keys)
        is_repeated = np.bincount(self._keys, self._counts) > 1
        return min(0.5, float(np.mean(targets[is_repeated] > 1)))

    def by_lookup(self, share_of_file: float) -> float:
        """Where one category settles the inputs there are few neighbours, so we go by how files are usually made.

        Categories alone are there to be met again, and equal rows whose targets disagree were not copied. The counts
        then decide, from even odds. Otherwise each value of the category may name one record: copying spares the usual
        classes, or gives a row a copy or two, and what goes beyond that is put down to chance.

        Args:
            share_of_file: that is in the sample, where a row has only that share of its equals.
        """
        roles = units.compared_roles(self._sample.roles)
        categories = [
            column
            for (name, role), column in zip(roles.items(), self._columns, strict=False)
            if role.kind == "category" and not IDENTIFIER_NAME.search(name)
        ]
        if not categories:
            return 0.0
        weights = np.minimum(self._counts, FEW) * (self._weights > 0)  # so that a few huge counts have little say
        class_repeats = self._mean(self._counts - 1, weights)[self._classes]
        usual_repeats = float(np.median(class_repeats))
        beyond_copying = 1 - (2 / max(2, usual_repeats / share_of_file)) ** 4

        rows = self._counts * (class_repeats <= usual_repeats)
        disagreeing = rows @ (self._equal_inputs - self._counts) / max(1, rows @ (self._equal_inputs - 1))
        by_chance = rows @ (1 - self._rows_with_same(self._targets) / self._counts.sum()) / rows.sum()
        noise = float(disagreeing / by_chance) if by_chance else 0.0
        noisiness = float(credence(noise))
        has_only_categories = all(role.kind == "category" for role in roles.values())

        left_to_counts = 1.0 if has_only_categories else noisiness
        share = max(left_to_counts / 2, (1 - noisiness) * beyond_copying)
        return share * self._how_settled(max(categories, key=np.max), noise)

    def _how_settled(self, category: Indices, noise: float) -> float:
        """From 0 to 1: how nearly the category settles the inputs that repeat.

        A value's inputs other than its usual ones are *variants*. They must be few, and must be of the same thing: a
        product at a new price keeps its target, while a second house in a street does not. The result is 0 once half
        of the rows are variants, or they disagree half as often as any two rows.

        Args:
            noise: how often even equal inputs disagree, as a share of how often any two rows do.
        """
        rows = np.flatnonzero(np.isin(category, category[self._equal_inputs > 1]))
        rows = rows[np.argsort(-self._counts[rows], kind="stable")]
        usual = rows[_first_with_value(category[rows])]
        is_variant = self._keys[rows] != self._keys[usual]

        usual_targets = self._targets[usual[is_variant]]
        disagreeing = np.count_nonzero(self._targets[rows[is_variant]] != usual_targets)
        by_chance = np.sum(1 - np.bincount(self._targets)[usual_targets] / len(self._targets))
        disagreement = (disagreeing - noise * by_chance) / max(1, by_chance)
        return float(max(0, 1 - 2 * max(is_variant.mean(), disagreement)))


def _first_with_value(values: Indices) -> Indices:
    _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    return firsts[codes]


def _codes(hashes: units.Hashes | Indices) -> Indices:
    return np.unique(hashes, return_inverse=True)[1]


def ratio(numerators: Floats, denominators: Vector | Indices) -> Vector:
    """0 where the denominator is."""
    return np.divide(numerators, denominators, out=np.zeros(np.shape(numerators)), where=denominators > 0)

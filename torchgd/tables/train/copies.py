"""Telling copies, as from oversampling, from *natural repeats*: rows that are equal by chance, as new rows will be too.

Splitting copies flatters a model, and holding natural repeats out together wrongs it as much. A file may have both.
Its columns say whether rows can repeat by nature (`neighbours`), and then its counts say how many do (`repeats`).
"""

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.sniff.roles import FEW
from torchgd.tables.train import repeats, units
from torchgd.tables.train.neighbours import credence, ratio


def count_copies(tally: units.Tally, chance_shares: Vector) -> Vector:
    """For each of the tally's entries, how many copies one of its rows has on average.

    Args:
        chance_shares: as `neighbours` gives them.
    """
    equals = np.where(tally.is_common(), 0.0, tally.counts - 1)
    by_chance = chance_shares[tally.classes_of(tally.entries)]
    fewest = equals * (1 - credence(by_chance))
    if (fewest == equals).all():  # as in most tables of measurements
        return fewest
    unexplained = tally.counts * equals * (1 - by_chance)
    return np.max([fewest, _by_counts(tally, unexplained), _common_divisors(tally) - 1], axis=0).clip(max=equals)


def _common_divisors(tally: units.Tally) -> Indices:
    """For each entry, that of its class's counts, however large they are. A few counts may have one by chance."""
    classes = tally.classes_of(tally.entries)
    divisors = np.zeros(len(tally.limits), np.intp)
    np.gcd.at(divisors, classes, tally.counts)
    return np.where(np.bincount(classes)[classes] > FEW, divisors[classes], 1)


def _by_counts(tally: units.Tally, unexplained: Vector) -> Vector:
    """Each kind of target is set against all the others. Copies of one kind make those of the rest likely."""
    kinds = _kinds_of_target(tally)
    if kinds.max() < 2:  # one fit serves both
        contrasts = [(_Sides(tally, unexplained, kinds), np.ones(len(kinds), bool))]
    else:
        masks = (kinds == kind for kind in np.unique(kinds[unexplained > 0]))
        contrasts = [(_Sides(tally, unexplained, 1 - is_own), is_own) for is_own in masks]
    copies = np.zeros(len(kinds))
    if any(sides.model.shows_copies() for sides, _ in contrasts):
        for sides, is_decided in contrasts:
            copies[is_decided] = sides.copies()[is_decided]
    return copies


def _kinds_of_target(tally: units.Tally) -> Indices:
    """For each entry. Targets whose rows repeat about equally often were copied alike.

    They are parted into two kinds in turn, since rows that disagree are evidence only if they are of different kinds.
    """
    targets = np.unique(units.targets_of(tally.entries), return_inverse=True)[1]
    # A target with few entries is drawn towards the usual.
    usual = np.median(tally.counts)
    mean_counts = (np.bincount(targets, tally.counts) + FEW * usual) / (np.bincount(targets) + FEW)
    levels = np.rint(2 * np.log2(mean_counts / usual))
    return np.unique(2 * levels + np.arange(len(levels)) % 2, return_inverse=True)[1][targets]


class _Sides:
    """A tally's entries on two sides, numbered 0 and 1."""

    def __init__(self, tally: units.Tally, unexplained: Vector, sides: Indices) -> None:
        self._tally = tally
        self._sides = sides
        self._keys = units.key_indices(tally.entries)
        self._counts = self._by_side_and_key(tally.counts).astype(np.intp)
        is_complete = units.fractions(tally.entries) < tally.limits.min()  # the tally has all classes of these inputs
        fitted = np.unique(self._keys[is_complete & ~tally.is_common()])
        self.model = repeats.CountModel(self._counts[:, fitted], self._by_side_and_key(unexplained)[:, fitted])

    def _by_side_and_key(self, values: Vector | Indices) -> Vector:
        sums = np.bincount(2 * self._keys + self._sides, values, 2 * self._keys[-1] + 2)
        return sums.astype(float).reshape(-1, 2).T

    def copies(self) -> Vector:
        """For each entry. A side's copies are shared among its targets' pairs of equal rows."""
        copied_pairs = self._counts * self.model.explained().copies(self._counts)
        equals = self._tally.counts - 1
        pairs = self._by_side_and_key(self._tally.counts * equals)
        return equals * ratio(copied_pairs, pairs)[self._sides, self._keys]

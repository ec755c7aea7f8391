"""Telling copies, as from oversampling, from *natural repeats*: rows that are equal by chance, as new rows will be too.

Splitting copies flatters a model, and holding natural repeats out together wrongs it as much. A file may have both.
Its columns say whether rows can repeat by nature (`neighbours`), and then its counts say how many do (`repeats`).
"""

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.sniff.roles import FEW
from torchgd.tables.train import repeats, units
from torchgd.tables.train.copying import Copies
from torchgd.tables.train.neighbours import credence, ratio


def draw_copies(tally: units.Tally, chance_shares: Vector, random: np.random.Generator) -> Copies:
    """For each of the tally's entries. Where the file leaves a doubt, they are drawn by their probability.

    Args:
        chance_shares: as `neighbours` gives them.
    """
    counts = np.where(tally.is_common(), 1, tally.counts)
    classes = tally.classes_of(tally.entries)
    all_copies = Copies(counts - 1.0, counts * (counts - 1.0))
    if not chance_shares[classes[counts > 1]].any():  # as in most tables of measurements
        return all_copies

    # A class that is there several times over is judged by one of them, in which chance explains more of the pairs.
    divisors = _common_divisors(tally)
    times = np.minimum(divisors, counts)
    once = counts // times
    pairs_in_all = np.bincount(classes, all_copies.pairs, len(chance_shares))
    pairs_of_different_rows = np.bincount(classes, counts * (counts - times), len(chance_shares))
    by_chance = ratio(chance_shares * pairs_in_all, pairs_of_different_rows).clip(max=1)[classes]

    extra_rows, pairs = _by_counts(tally, tally.counts // divisors, once * (once - 1) * (1 - by_chance), random)
    found = Copies(*np.minimum([counts - once + extra_rows, times**2 * (pairs + once) - counts], all_copies))

    # The counts of the remaining rows may be natural, but copying gives such counts too. There the columns decide.
    is_one_original = random.random(len(counts)) < (1 - credence(by_chance)) ** _relative_sizes(counts, classes)
    return Copies(*np.where(is_one_original, all_copies, found))


def _relative_sizes(counts: Indices, classes: Indices) -> Vector:
    """At least 1. An entry twice as large as its class's other repeated ones has two chances of a second original."""
    usual_counts = ratio(np.bincount(classes, counts * (counts > 1)).astype(float), np.bincount(classes, counts > 1))
    return ratio(counts.astype(float), usual_counts[classes]).clip(min=1)


def _common_divisors(tally: units.Tally) -> Indices:
    """For each entry, that of its class's counts, however large they are. A few counts may have one by chance."""
    classes = tally.classes_of(tally.entries)
    divisors = np.zeros(len(tally.limits), np.intp)
    np.gcd.at(divisors, classes, tally.counts)
    return np.where(np.bincount(classes)[classes] > FEW, divisors[classes], 1)


def _by_counts(tally: units.Tally, counts: Indices, unexplained: Vector, random: np.random.Generator) -> Copies:
    """Each kind of target is set against all the others. Copies of one kind make those of the rest likely."""
    kinds = _kinds_of_target(tally, counts)
    if kinds.max() < 2:  # one fit serves both
        contrasts = [(_Sides(tally, counts, unexplained, kinds), np.ones(len(kinds), bool))]
    else:
        masks = (kinds == kind for kind in np.unique(kinds[unexplained > 0]))
        contrasts = [(_Sides(tally, counts, unexplained, 1 - is_own), is_own) for is_own in masks]
    copies = np.zeros((2, len(kinds)))
    if any(sides.model.shows_copies() for sides, _ in contrasts):
        for sides, is_decided in contrasts:
            copies = np.where(is_decided, sides.draw(random), copies)
    return Copies(*copies)


def _kinds_of_target(tally: units.Tally, counts: Indices) -> Indices:
    """For each entry. Targets whose rows repeat about equally often were copied alike.

    They are parted into two kinds in turn, since rows that disagree are evidence only if they are of different kinds.
    """
    targets = np.unique(units.targets_of(tally.entries), return_inverse=True)[1]
    # A target with few entries is drawn towards the usual.
    usual = np.median(counts)
    mean_counts = (np.bincount(targets, counts) + FEW * usual) / (np.bincount(targets) + FEW)
    levels = np.rint(2 * np.log2(mean_counts / usual))
    return np.unique(2 * levels + np.arange(len(levels)) % 2, return_inverse=True)[1][targets]


class _Sides:
    """A tally's entries on two sides, numbered 0 and 1."""

    def __init__(self, tally: units.Tally, counts: Indices, unexplained: Vector, sides: Indices) -> None:
        self._of_entries = counts
        self._sides = sides
        self._keys = units.key_indices(tally.entries)
        self._counts = self._by_side_and_key(counts).astype(np.intp)
        is_complete = units.fractions(tally.entries) < tally.limits.min()  # the tally has all classes of these inputs
        fitted = np.unique(self._keys[is_complete & ~tally.is_common()])
        self.model = repeats.CountModel(self._counts[:, fitted], self._by_side_and_key(unexplained)[:, fitted])

    def _by_side_and_key(self, values: Vector | Indices) -> Vector:
        sums = np.bincount(2 * self._keys + self._sides, values, 2 * self._keys[-1] + 2)
        return sums.astype(float).reshape(-1, 2).T

    def draw(self, random: np.random.Generator) -> Copies:
        """For each entry. A side's copies are shared among its targets, by the most that each could have."""
        drawn = self.model.explained().draw(self._counts, random)
        counts = self._of_entries
        return Copies(self._shared(drawn.extra_rows, counts - 1), self._shared(drawn.pairs, counts * (counts - 1)))

    def _shared(self, of_sides: Vector, most: Indices) -> Vector:
        return most * ratio(of_sides, self._by_side_and_key(most))[self._sides, self._keys]

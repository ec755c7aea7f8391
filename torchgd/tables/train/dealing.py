"""Dealing whole units of rows to the two sides of a split, so that each class gets its share."""

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.read.cells import Mask
from torchgd.tables.train import units
from torchgd.tables.train.copying import Copies
from torchgd.tables.train.neighbours import ratio
from torchgd.tables.train.units import Hashes


def deal(owners: Indices, classes: Indices, counts: Indices, share: float) -> Mask:
    """Which units to hold out, of those numbered from 0 in the order in which to take them.

    The class in the fewest units chooses first, among the units that have it, and later classes make up their share
    from what is left (iterative stratification: Sechidis and others, 2011). A class has a unit on each side if it can.

    Args:
        owners, classes, counts: unit `owners[i]` has `counts[i]` rows of class `classes[i]`.

    Example:
        >>> deal(np.arange(4), np.array([0, 0, 0, 1]), np.array([9, 2, 2, 5]), share=0.2).tolist()
        [False, True, False, False]
    """
    held = np.zeros(owners.max(initial=-1) + 1, bool)
    trained = held.copy()
    by_class = np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1])
    for members in sorted(by_class, key=lambda members: (len(members), counts[members].sum())):
        own = owners[members]
        rows = counts[members]
        due = share * rows.sum() - rows[held[own]].sum()
        free = np.flatnonzero(~held[own] & ~trained[own])
        free = free[np.argsort(rows[free] > due, kind="stable")]  # a unit that is too large must not block the others
        taken = rows[free].cumsum() - rows[free] / 2 <= due
        if round(due) and not held[own].any():
            taken[:1] = True
        if not trained[own].any():
            taken[-1:] = False
        held[own[free[taken]]] = True
        trained[own[free[~taken]]] = True
    return held


def cut(rows: Indices, copies: Copies, random: np.random.Generator) -> tuple[Indices, Indices]:
    """For each entry: a number of equal units, and how many of its rows they share. The other rows stay single.

    Example:
        Ten rows may be five originals twice over, or three originals of which one is there eight times.

        >>> copies = Copies(extra_rows=np.array([5, 7]), pairs=np.array([10, 56]))
        >>> [part.tolist() for part in cut(np.array([10, 10]), copies, np.random.default_rng(0))]
        [[5, 1], [10, 8]]
    """

    def rounded(values: Vector) -> Indices:  # to be right on average
        return np.floor(values + random.random(len(values))).astype(np.intp)

    # Spread evenly over u units, e extra rows make (e + u) * e / u pairs.
    unit_counts = rounded(ratio(np.square(copies.extra_rows), copies.pairs - copies.extra_rows))
    extra_rows = rounded(copies.extra_rows)
    unit_counts = np.minimum(unit_counts.clip(min=1), np.minimum(extra_rows, rows - extra_rows))
    return unit_counts, unit_counts + extra_rows


class DealtCopies:
    """The entries that have copies, cut into units and dealt out.

    Args:
        copies: of each of the tally's entries.

    Attributes:
        extra_rows: for each of the tally's entries, its rows less its units.
        shortfall: for each class, the rows by which these units miss their share.
    """

    def __init__(self, tally: units.Tally, copies: Copies, share: float, random: np.random.Generator) -> None:
        places = np.flatnonzero(copies.extra_rows)
        shared_units, shared_rows = cut(tally.counts[places], Copies(*np.take(copies, places, axis=1)), random)
        self.extra_rows = np.zeros(len(tally.counts), np.intp)
        self.extra_rows[places] = shared_rows - shared_units

        has_copies = shared_rows > shared_units
        self._shared_units = shared_units[has_copies]
        self._shared_rows = shared_rows[has_copies]
        self._entries = tally.entries[places[has_copies]]
        self._rows = tally.counts[places[has_copies]]
        self._seen = np.zeros(len(self._entries), np.intp)
        unit_counts = self._shared_units + self._rows - self._shared_rows
        self._first_units = unit_counts.cumsum() - unit_counts

        # An entry's first rows go to its shared units in turn, and each later one is a unit.
        owners = np.repeat(np.arange(len(self._entries)), unit_counts)
        turns = np.arange(len(owners)) - self._first_units[owners]
        sizes = np.ceil((self._shared_rows[owners] - turns) / self._shared_units[owners]).astype(np.intp)
        sizes[turns >= self._shared_units[owners]] = 1
        classes = tally.classes_of(self._entries)[owners]

        order = random.permutation(len(sizes))
        self._held = np.empty(len(sizes), bool)
        self._held[order] = deal(np.arange(len(sizes)), classes[order], sizes[order], share)
        self.shortfall = np.bincount(classes, sizes * (share - self._held), len(tally.limits)).astype(float)

    def __len__(self) -> int:
        return len(self._entries)

    def held_out(self, entries: Hashes) -> tuple[Mask, Mask]:
        """Which of a part's rows belong to these entries, and which of those are held out."""
        is_known, places = units.look_up(entries, self._entries)
        sizes = np.bincount(places, minlength=len(self._entries))
        earlier = np.empty(len(places), np.intp)  # equal rows before each
        earlier[np.argsort(places)] = np.arange(len(places)) + np.repeat(self._seen + sizes - sizes.cumsum(), sizes)
        earlier %= self._rows[places]  # the tally of a large file may have missed some
        self._seen += sizes
        shared_units, shared_rows = self._shared_units[places], self._shared_rows[places]
        turns = np.where(earlier < shared_rows, earlier % shared_units, earlier - shared_rows + shared_units)
        return is_known, self._held[self._first_units[places] + turns]

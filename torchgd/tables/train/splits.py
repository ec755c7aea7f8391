"""Choosing the rows to hold out, and the folds of cross-validation.

A row belongs to a unit: its group, its copies, or itself alone. Whole units are dealt out, in a random order, so that
each class gets its share. A split by time takes the latest rows instead. Folds are that same split, made repeatedly.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.features.encoders import Date, Number
from torchgd.tables.features.learning import unscaled
from torchgd.tables.messages import option
from torchgd.tables.read.cells import Mask
from torchgd.tables.read.dates import DAY
from torchgd.tables.read.schema import Role
from torchgd.tables.read.table import Table
from torchgd.tables.scores.calibration import CALIBRATION_ROWS
from torchgd.tables.sniff.samples import scrambled
from torchgd.tables.train import copies, neighbours, units
from torchgd.tables.train.copying import Copies
from torchgd.tables.train.dealing import DealtCopies, deal
from torchgd.tables.train.examples import Examples
from torchgd.tables.train.options import Splitting
from torchgd.tables.train.units import Hashes

FOLDS = 5
Folds: TypeAlias = list[tuple[Indices, Indices]]


class Splitter:
    """Splits a table, or a file's parts. `survey` each part, and then call the splitter on each, once.

    Args:
        sample: all the rows, or a random sample of them. A column of groups is left out of its roles.
        rows: how many there are in all.
        calibration_only: hold out no more rows than calibrating probabilities needs.
    """

    def __init__(self, split: Splitting, sample: Examples, rows: int, calibration_only: bool = False) -> None:
        self._seed = split.seed
        self._roles = sample.roles
        self._share = split.holdout
        if calibration_only:
            self._share = min(split.holdout, CALIBRATION_ROWS / rows) if sample.target.classes else 0
        self._column = sample.table.find(name) if (name := split.group or split.time) else ""
        if self._column and self._column == sample.target.column:
            options = option("group") + " or " + option("time")
            raise ValueError(f"{self._column!r} is the target, so it cannot also be " + options)
        if split.group and sample.roles[self._column].reason != "as asked":  # no new row will have these values
            sample.roles[self._column] = Role("ignore", "it groups the rows")
        self._time = _time_reader(sample, self._column) if split.time else None
        self._rule = self._new_rule(sample, self._share, rows)

    def _new_rule(self, sample: Examples, share: float, rows: int) -> "_Latest | _Groups | _RowsAndCopies":
        if self._time:
            return _Latest(sample, share, self._time)
        if self._column:
            return _Groups(sample, share, self._seed, self._column)
        return _RowsAndCopies(sample, share, self._seed, rows)

    def prepare(self, table: Table) -> None:
        """Hash a part's rows beforehand. Several threads may do this at once."""
        if self._share and isinstance(self._rule, _RowsAndCopies):
            units.row_keys(table, self._roles)

    def survey(self, part: Examples) -> None:
        if self._share:
            self._rule.survey(part)

    def __call__(self, part: Examples) -> tuple[Indices, Indices]:
        """The rows to train on, and those to hold out."""
        if not (self._share and len(part.rows)):
            return part.rows, part.rows[:0]
        if not self._rule.can_split:
            raise ValueError(f"the rows cannot be split by {self._column!r}, which has only one value")
        if self._time:
            undated = np.flatnonzero(np.isnan(self._time.read(part.table).values))
            part.table.note(undated, "no time, so the row is never held out", self._column)
        held = self._rule.held_out(part)
        return part.rows[~held], part.rows[held]

    def describe(self) -> str:
        """What the user cannot tell from the options: where time was cut, or what became of equal rows."""
        return self._rule.describe() if self._share else ""

    def folds(self, examples: Examples, rows: Indices) -> Folds:
        """Pairs of places in `rows` to train on and to score. By time, each fold trains on all that came before it."""
        places = np.arange(len(rows))
        left = places
        folds = []
        for pieces in range(FOLDS + 1 if self._time else FOLDS, 1, -1):
            remaining = replace(examples, rows=rows[left])
            rule = self._new_rule(remaining, 1 / pieces, len(left))
            rule.survey(remaining)
            if not rule.can_split:
                break
            held = rule.held_out(remaining)
            left, scored = left[~held], left[held]
            folds.append((left if self._time else np.delete(places, scored), scored))
        if not self._time:
            folds.append((np.delete(places, left), left))
        return folds


class _Groups:
    """A unit is the rows with the same value in a column."""

    def __init__(self, sample: Examples, share: float, seed: int, column: str) -> None:
        self._share = share
        self._entries = partial(units.group_entries, column=column, seed=seed)
        self._tally = units.Tally(sample.class_count)

    def survey(self, part: Examples) -> None:
        self._tally.add(self._entries(part))

    @property
    def can_split(self) -> bool:
        return len(self._keys) > 1

    @cached_property
    def _keys(self) -> Hashes:
        return np.unique(units.keys_of(self._tally.entries))

    @cached_property
    def _held(self) -> Mask:
        """For each of the groups that the survey found."""
        entries, counts = self._tally.entries, self._tally.counts
        groups = units.key_indices(entries)
        held = deal(groups, self._tally.classes_of(entries), counts, self._share)
        if not held.any():  # as when each group has a class of its own
            sizes = np.bincount(groups, counts).astype(np.intp)
            held = deal(np.arange(len(sizes)), np.zeros_like(sizes), sizes, self._share)
        return held

    def held_out(self, part: Examples) -> Mask:
        keys = units.keys_of(self._entries(part))
        held = units.fractions(scrambled(keys)) < self._share  # chance decides for other groups, alike in all parts
        is_known, places = units.look_up(keys, self._keys)
        held[is_known] = self._held[places]
        return held

    def describe(self) -> str:
        return ""


class _RowsAndCopies:
    """A unit is a row, with its copies if it has any."""

    can_split = True

    def __init__(self, sample: Examples, share: float, seed: int, rows: int) -> None:
        self._share = share
        self._random = np.random.default_rng(seed)
        self._random_for_copies = self._random.spawn(1)[0]  # which leaves the single rows their order
        self._seed = seed
        self._rows = rows
        self._entries_of_whole: Hashes | None = None
        self._tally = units.Tally(sample.class_count)
        self._seen = np.zeros(sample.class_count, np.intp)  # of each class's single rows, in the parts so far
        # A whole table is measured only if it proves to have equal rows. A file's part is not kept until then.
        self._whole = sample if len(sample.rows) == rows else None
        self._chance_shares = np.zeros(sample.class_count)
        if share and not self._whole:
            self._chance_shares = neighbours.chance_shares(sample, rows)

    def _entries(self, part: Examples) -> Hashes:
        """A whole table's are worked out once."""
        if len(part.rows) < self._rows:
            return units.row_entries(part, self._seed, is_whole=False)
        if self._entries_of_whole is None:
            self._entries_of_whole = units.row_entries(part, self._seed, is_whole=True)
        return self._entries_of_whole

    def survey(self, part: Examples) -> None:
        self._tally.add(self._entries(part))

    @cached_property
    def _copies_of_each(self) -> Copies:
        if not self._tally.has_equal_rows:
            return Copies(*np.zeros((2, len(self._tally.counts))))
        chance_shares = neighbours.chance_shares(self._whole, self._rows) if self._whole else self._chance_shares
        return copies.draw_copies(self._tally, chance_shares, self._random_for_copies)

    @cached_property
    def _natural_shares(self) -> Vector:
        """For each class, the share of a repeated row's equals that are not its copies."""
        tally = self._tally
        counted = tally.is_sampled(tally.entries) & ~tally.is_common()
        classes = tally.classes_of(tally.entries[counted])
        equals = np.bincount(classes, tally.counts[counted] - 1, len(tally.limits))
        copied = np.bincount(classes, (self._copies_of_each.pairs / tally.counts)[counted], len(tally.limits))
        return neighbours.ratio((equals - copied).astype(float), equals)

    @cached_property
    def _copies(self) -> DealtCopies:
        return DealtCopies(self._tally, self._copies_of_each, self._share, self._random_for_copies)

    def held_out(self, part: Examples) -> Mask:
        classes = part.row_classes
        if not self._copies and self._tally.limits.min() == 1:
            return self._deal_single_rows(classes)
        entries = self._entries(part)
        held = np.empty(len(entries), bool)
        has_copies, held_copies = self._copies.held_out(entries)
        held[has_copies] = held_copies

        # A large file has rows that the tally knows nothing of. Their equals are copies as often as their class's are.
        hashes = scrambled(entries)
        may_have_copies = ~self._tally.is_sampled(entries) & (units.fractions(hashes) >= self._natural_shares[classes])
        may_have_copies[may_have_copies] = ~units.look_up(entries[may_have_copies], self._tally.entries)[0]
        held[may_have_copies] = units.fractions(scrambled(hashes[may_have_copies])) < self._share

        is_single = ~(has_copies | may_have_copies)
        held[is_single] = self._deal_single_rows(classes[is_single])
        return held

    def _deal_single_rows(self, classes: Indices) -> Mask:
        """The share of each class, counting the earlier parts. Every class keeps a row to train on."""
        sizes = np.bincount(classes, minlength=len(self._seen))
        seen = np.stack([self._seen, self._seen + sizes])
        leeway = min(self._share, 1 - self._share) * seen / 2  # so that the single rows stay on both sides
        due = np.rint(self._share * seen + self._copies.shortfall.clip(-leeway, leeway)).astype(int)
        due_before, due_after = np.minimum(due, np.maximum(seen - 1, 0))
        self._seen += sizes
        order = self._random.permutation(len(classes))
        narrow = classes.astype(np.min_scalar_type(len(sizes)))  # which is quick to sort
        order = order[np.argsort(narrow[order], kind="stable")]
        held = np.zeros(len(classes), bool)
        for start, count in zip(sizes.cumsum() - sizes, due_after - due_before, strict=True):
            held[order[start : start + count]] = True
        return held

    def describe(self) -> str:
        tally = self._tally
        if self._copies:
            return (
                f"{self._percentage(self._copies.extra_rows)} of the rows are copies, or repeat more than chance "
                "explains. They are held out with their originals, so the score is for rows that the file does not have"
            )
        if tally.has_equal_rows:
            return (
                f"{self._percentage(tally.counts - 1)} of the rows repeat another, as by chance. They are split like "
                "any rows, so the score is for new rows that repeat as often"
            )
        return ""

    def _percentage(self, rows: Indices) -> str:
        """Of the file's rows, from so many of each of the tally's entries."""
        tally = self._tally
        each_stands_for = tally.is_sampled(tally.entries) / tally.limits[tally.classes_of(tally.entries)]
        share = min(0.99, max(rows @ each_stands_for, rows.sum()) / tally.rows)
        return f"{100 * share:.2g}%"


class _Latest:
    """Holds out all the rows from one time on. A random sample of the rows shows which time that is."""

    def __init__(self, sample: Examples, share: float, time: Number) -> None:
        self._time = time
        times, counts = np.unique(self._times(sample), return_counts=True)
        self.can_split = np.count_nonzero(np.isfinite(times)) > 1
        later = 1 - counts.cumsum()[:-1] / counts.sum()
        self._cut = times[1 + np.abs(later - share).argmin()] if self.can_split else np.inf

    def _times(self, part: Examples) -> Vector:
        return np.nan_to_num(self._time.read(part.table).values[part.rows], nan=-np.inf)

    def survey(self, part: Examples) -> None:
        pass

    def held_out(self, part: Examples) -> Mask:
        return self._times(part) >= self._cut

    def describe(self) -> str:
        cut = f"{self._cut:.15g}"
        if isinstance(self._time, Date):
            cut = str(np.datetime64(round(self._cut * DAY), "s")).removesuffix("T00:00:00")
        return f"The rows with {self._time.column!r} from {cut} on are held out"


def _time_reader(sample: Examples, column: str) -> Number:
    """The feature that reads the column as dates or numbers, whether or not the model uses it."""
    role = sample.table.schema.roles[column]
    if role.kind not in ("number", "date"):
        cell = sample.table.cell(sample.rows[0], column)
        raise ValueError(option("time") + f" needs a column of dates or numbers, and {column!r} holds {cell}")
    return unscaled(column, role)

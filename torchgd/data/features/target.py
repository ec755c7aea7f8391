"""The column to predict: its classes or numbers, and the rows that have one."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.data.features.roles import FEW, as_number
from torchgd.data.readers.spelling import MISSING, NUMBER, distinct_values, places_in, value_key
from torchgd.data.readers.table import SAMPLE_ROWS, Rows, Table, listed

MAX_CLASSES = 10_000
UNKNOWN = -1  # the code of a label that is none of the classes
LARGEST = 1e150  # of a number to predict, whose square must be finite


@dataclass
class Census:
    """A file's number of rows, and how many have each spelling of the target: None once those are too many to count."""

    rows: int = 0
    counts: Counter[str] | None = field(default_factory=Counter)

    def add(self, table: Table, column: str, count: bool = True) -> None:
        self.rows += len(table)
        if count and self.counts is not None:
            levels = table.levels(column)
            # Before the spellings are compared, so that a million of them are refused at once.
            if len(levels.values) <= 4 * MAX_CLASSES:
                self.counts.update(levels.counts())
            if max(len(levels.values), len(self.counts)) > 4 * MAX_CLASSES:
                self.counts = None

    def has_over_two(self) -> bool:
        """Whether there are more than two different numbers."""
        return self.counts is None or sum(bool(NUMBER.fullmatch(key)) for key in set(map(value_key, self.counts))) > 2


@dataclass
class Target:
    """A column of `classes`, which a model knows by their indices; or, if that is None, of numbers in `unit`."""

    column: str
    classes: list[str] | None
    unit: str = ""

    @classmethod
    def learn(
        cls, table: Table, column: str, regression: bool | None, spelling: str, census: Census | None = None
    ) -> Self:
        """Unless `regression` says, numbers with more than two values are for regression and all else is classes.

        Args:
            census: of the file, if the table is a random sample of it.
        """
        number = None if regression is False else as_number(table, column)
        values = table.numbers(column, number.unit).values if number else None
        if regression or (values is not None and (_over_two_values(values) or (census and census.has_over_two()))):
            return cls(column, None, number.unit if number else "")

        if census is None:
            (census := Census()).add(table, column)
        classes = None if census.counts is None else distinct_values(census.counts, spelling)
        if classes is None or len(classes) > min(MAX_CLASSES, max(FEW, census.rows / 2)):
            count = f"over {4 * MAX_CLASSES:,}" if classes is None else f"{len(classes):,}"
            raise ValueError(
                f"{table.source}: the target {column!r} has {count} different values in {census.rows:,} rows. The "
                f"limit is {MAX_CLASSES:,} classes, with two rows each on average. For numbers, use "
                "train --model regression"
            )
        if len(classes) < 2:
            found = f"only {classes[0]!r}" if classes else "no values"
            raise ValueError(f"{table.source}: the target {column!r} has {found}, and two classes are needed")
        if len({value_key(name) for name in classes}) < len(classes) and spelling == "auto":
            table.notes.append(f"{table.source}: classes that differ only in case stay apart; see --spelling merge")
        return cls(column, classes)

    def sizes(self, census: Census) -> NDArray[np.int64]:
        """How many of the file's rows each class has."""
        counts = census.counts or Counter()
        places = places_in(self.classes or (), list(counts))
        return np.bincount(places + 1, list(counts.values()), len(self.classes or ()) + 1)[1:].astype(np.int64)

    def read(self, table: Table) -> tuple[NDArray[Any], Rows]:
        """Every row's number or class index, and the rows that have one."""
        values, missing = self._numbers(table) if self.classes is None else self._codes(table, self.classes)
        rows = np.flatnonzero(~missing)
        if not table.total("targets", len(rows)) and table.is_last:
            raise ValueError(f"{table.source} has no row with a value for {self.column!r}")
        missing[table.broken] = False  # they have their own note
        if self.classes is None:
            missing[table.numbers(self.column, self.unit).strays] = False
        table.note(np.flatnonzero(missing), f"no value for {self.column!r}, so the row is left out")
        return values, rows

    def _numbers(self, table: Table) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        values, strays = table.numbers(self.column, self.unit)
        missing = np.isnan(values)
        words = table.found("words", strays, self.column)
        if words.count > table.total("target numbers", np.count_nonzero(~missing)) and table.is_last:
            raise ValueError(f"{words.first.where}: {words.first.text} is not a number, and regression needs numbers")
        if len(strays):
            fault = f"{table.cell(strays[0], self.column)} is not a number"
            table.note(strays, f"{fault}, so the row is left out", self.column, "stray")
        if len(huge := np.flatnonzero(np.abs(values) > LARGEST)):
            raise ValueError(f"{table.where(huge[0], self.column)}: {table.cell(huge[0], self.column)} is too large")
        return values, missing

    def _codes(self, table: Table, classes: list[str]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        cells, codes = table.levels(self.column)
        spellings = cells.to_pylist()
        places = places_in(classes, spellings)
        missing = (places == UNKNOWN) & np.array([value_key(cell) in MISSING for cell in spellings])
        respelled = [
            index
            for index, (cell, place) in enumerate(zip(spellings, places, strict=True))
            if place != UNKNOWN and cell != classes[place] and not NUMBER.fullmatch(cell)
        ]
        if respelled:
            rows = np.flatnonzero(np.isin(codes, respelled))
            same = f"{table.cell(rows[0], self.column)} is read as {classes[places[codes[rows[0]]]]!r}"
            table.note(
                rows, f"{same}; --spelling exact, in training, keeps such labels apart", self.column, "respelled"
            )
        unknown, fault = np.flatnonzero(((places == UNKNOWN) & ~missing)[codes]), "is none of the model's classes"
        others = table.found("other labels", unknown, self.column)
        if 2 * others.count > table.total("labels", np.count_nonzero(~missing[codes])) and table.is_last:
            _, where, cell = others.first
            raise ValueError(f"{where}: {cell} {fault}, and nor are most labels. The classes are {listed(classes)}")
        if len(unknown):
            cell = table.cell(unknown[0], self.column)
            table.note(unknown, f"{cell} {fault}, and counts as an error", self.column, "unknown")
        return places[codes], missing[codes]


def _over_two_values(values: NDArray[np.float64]) -> bool:
    return any(len(np.unique(part[~np.isnan(part)])) > 2 for part in (values[:SAMPLE_ROWS], values))

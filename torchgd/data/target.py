"""The column to predict: its classes or numbers, and the rows that have one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.data.roles import FEW, as_number
from torchgd.data.spelling import MISSING, NUMBER, distinct_values, places_in, value_key
from torchgd.data.table import SAMPLE_ROWS, Rows, Table, listed

MAX_CLASSES = 10_000
UNKNOWN = -1  # the code of a label that is none of the classes
LARGEST = 1e150  # of a number to predict, whose square must be finite


@dataclass
class Target:
    """A column of `classes`, which a model knows by their indices; or, if that is None, of numbers in `unit`."""

    column: str
    classes: list[str] | None
    unit: str = ""

    @classmethod
    def learn(cls, table: Table, column: str, regression: bool | None = None, spelling: str = "auto") -> Self:
        """Unless `regression` says, numbers with more than two values are for regression and all else is classes."""
        number = None if regression is False else as_number(table, column)
        if regression or (number and _over_two_values(table.numbers(column, number.unit).values)):
            return cls(column, None, number.unit if number else "")

        levels = table.levels(column)
        # Before the spellings are compared, so that a million of them are refused at once.
        classes = None if len(levels.values) > 4 * MAX_CLASSES else distinct_values(levels.counts(), spelling)
        count = len(levels.values if classes is None else classes)
        if classes is None or count > MAX_CLASSES or count > max(FEW, len(table) / 2):
            raise ValueError(
                f"{table.source}: the target {column!r} has {count:,} different values in {len(table):,} rows. The "
                f"limit is {MAX_CLASSES:,} classes, with two rows each on average. For numbers, use "
                "train --model regression"
            )
        if len(classes) < 2:
            found = f"only {classes[0]!r}" if classes else "no values"
            raise ValueError(f"{table.source}: the target {column!r} has {found}, and two classes are needed")
        if len({value_key(name) for name in classes}) < len(classes) and spelling == "auto":
            table.notes.append(f"{table.source}: classes that differ only in case stay apart; see --spelling merge")
        return cls(column, classes)

    def read(self, table: Table) -> tuple[NDArray[Any], Rows]:
        """Every row's number or class index, and the rows that have one."""
        values, missing = self._numbers(table) if self.classes is None else self._codes(table, self.classes)
        rows = np.flatnonzero(~missing)
        if not len(rows):
            raise ValueError(f"{table.source} has no row with a value for {self.column!r}")
        missing[table.broken] = False  # they have their own note
        if self.classes is None:
            missing[table.numbers(self.column, self.unit).strays] = False
        table.note(np.flatnonzero(missing), f"no value for {self.column!r}, so the row is left out")
        return values, rows

    def _numbers(self, table: Table) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        values, strays = table.numbers(self.column, self.unit)
        missing = np.isnan(values)
        if len(strays):
            fault = f"{table.cell(strays[0], self.column)} is not a number"
            if len(strays) > np.count_nonzero(~missing):
                raise ValueError(f"{table.where(strays[0], self.column)}: {fault}, and regression needs numbers")
            table.note(strays, f"{fault}, so the row is left out", self.column)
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
            table.note(rows, f"{same}; --spelling exact, in training, keeps such labels apart", self.column)
        if len(unknown := np.flatnonzero(((places == UNKNOWN) & ~missing)[codes])):
            fault = f"{table.cell(unknown[0], self.column)} is none of the model's classes"
            if 2 * len(unknown) > np.count_nonzero(~missing[codes]):
                where = table.where(unknown[0], self.column)
                raise ValueError(f"{where}: {fault}, and nor are most labels. The classes are {listed(classes)}")
            table.note(unknown, f"{fault}, and counts as an error", self.column)
        return places[codes], missing[codes]


def _over_two_values(values: NDArray[np.float64]) -> bool:
    return any(len(np.unique(part[~np.isnan(part)])) > 2 for part in (values[:SAMPLE_ROWS], values))

"""The column to predict: its classes or numbers, and the rows that have one."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchgd.tables.features.encoders import ABSENT, UNKNOWN, match_labels
from torchgd.tables.features.roles import FEW, as_number, distinct, number_role
from torchgd.tables.read.column import SAMPLE_ROWS, Floats, Mask, Rows, is_text
from torchgd.tables.read.libsvm import LABEL_WEIGHTS
from torchgd.tables.read.numbers import UnitRule
from torchgd.tables.read.reading import FILE
from torchgd.tables.read.spelling import (
    MISSING,
    NUMBER,
    ZERO_PADDED,
    Vocabulary,
    distinct_values,
    is_whole_number,
    na_among_codes,
    value_key,
)
from torchgd.tables.read.table import Table, listed

MAX_CLASSES = 10_000
LIBSVM_CLASSES = 100  # the most whole-numbered labels that are taken for classes in a LIBSVM file
KEEP_NA = "; in training, --spelling exact makes it a class"
LARGEST = 1e150  # of a number to predict, whose square must be finite


@dataclass
class Census:
    """A file's number of rows, and how many have each spelling of the target: None once those are too many to count."""

    rows: int = 0
    counts: Counter[str] | None = field(default_factory=Counter)

    def add(self, table: Table, column: str, count: bool = True) -> Self:
        self.rows += len(table)
        if count and self.counts is not None:
            levels = table.levels(column)
            # Before the spellings are compared, so that a million of them are refused at once.
            if len(levels.values) <= 4 * MAX_CLASSES:
                self.counts.update(levels.counts())
            if max(len(levels.values), len(self.counts)) > 4 * MAX_CLASSES:
                self.counts = None
        return self

    def has_over_two(self) -> bool:
        """Whether there are more than two different numbers."""
        return self.counts is None or sum(bool(NUMBER.fullmatch(key)) for key in set(map(value_key, self.counts))) > 2


@dataclass
class Target:
    """A column of `classes`, which a model knows by their indices; or, if that is None, of numbers.

    Attributes:
        unit, convention, unit_rule: how the training file wrote the numbers, as for `Table.numbers`.
        label_type: what the classes are in Python: "text", "integer", "float" or "boolean".
    """

    column: str
    classes: list[str] | None
    unit: str = ""
    convention: str | None = None
    unit_rule: UnitRule = "optional"
    label_type: str = "text"

    @cached_property
    def labels(self) -> NDArray[np.generic]:
        """The classes in their own type."""
        classes = self.classes or []
        if self.label_type == "boolean":
            return np.array([value_key(name) == "true" for name in classes])
        if self.label_type == "text":
            return np.array(classes, object)
        return np.array([(int if self.label_type == "integer" else float)(value_key(name)) for name in classes])

    @classmethod
    def learn(
        cls, table: Table, column: str, regression: bool | None, spelling: str, census: Census | None = None
    ) -> Self:
        """Unless `regression` says, numbers with more than two values are for regression and all else is classes.

        So are codes such as 01, and a LIBSVM file's labels if they are a few whole numbers.

        Args:
            census: of the file, if the table is a random sample of it.
        """
        if _is_measured(table, column, census) if regression is None else regression:
            _, _, unit, unit_rule = number_role(table.column(column))
            return cls(column, None, unit, table.numbers(column, unit, None, unit_rule).convention, unit_rule)
        classes = _classes(table, column, spelling, census or Census().add(table, column))
        return cls(column, classes, label_type=_label_type(table, column, classes))

    def sizes(self, census: Census) -> NDArray[np.int64]:
        """How many of the file's rows each class has."""
        counts = census.counts or Counter()
        places = Vocabulary(self.classes or ()).find(list(counts))
        return np.bincount(places + 1, list(counts.values()), len(self.classes or ()) + 1)[1:].astype(np.int64)

    def read(self, table: Table) -> tuple[Floats | NDArray[np.int32], Rows]:
        """Every row's number or class index, and the rows that have one."""
        values, known, absent = self._numbers(table) if self.classes is None else self._codes(table, self.classes)
        known[table.totals] = absent[table.totals] = absent[table.broken] = False  # which have their own notes
        rows = np.flatnonzero(known)
        if not table.total("targets", len(rows)) and table.is_last:
            raise ValueError(f"{table.source} has no row with a value for {self.column!r}")
        if len(gaps := np.flatnonzero(absent)):
            first = table.cell(gaps[0], self.column)
            word = "" if first == "''" else f" ({first} means missing{'' if self.classes is None else KEEP_NA})"
            table.note(gaps, f"no value for {self.column!r}{word}, so the row is left out", topic="gap")
        return values, rows

    def _numbers(self, table: Table) -> tuple[Floats, Mask, Mask]:
        """The values, whether each row has one, and whether its cell is missing."""
        values, strays, _ = table.numbers(self.column, self.unit, self.convention, self.unit_rule)
        absent = np.isnan(values)
        known, absent[strays] = ~absent, False
        words = table.found("words", strays, self.column)
        if words.count > table.total("target numbers", np.count_nonzero(known)) and table.is_last:
            raise ValueError(f"{words.first.where}: {words.first.text} is not a number, and regression needs numbers")
        table.note(strays, "{cell} is not a number, so the row is left out", self.column)
        if len(huge := np.flatnonzero(np.abs(values) > LARGEST)):
            raise ValueError(f"{table.where(huge[0], self.column)}: {table.cell(huge[0], self.column)} is too large")
        return values, known, absent

    def _codes(self, table: Table, classes: list[str]) -> tuple[NDArray[np.int32], Mask, Mask]:
        """The same, with the classes' indices as values."""
        places = match_labels(table, self.column, Vocabulary(classes))[table.levels(self.column).codes]
        places[table.totals] = ABSENT
        unknown, absent, fault = np.flatnonzero(places == UNKNOWN), places == ABSENT, "is none of the model's classes"
        others = table.found("other labels", unknown, self.column)
        if 2 * others.count > table.total("labels", np.count_nonzero(~absent)) and table.is_last:
            _, where, cell = others.first
            raise ValueError(f"{where}: {cell} {fault}, and nor are most labels. The classes are {listed(classes)}")
        table.note(unknown, f"{{cell}} {fault}, and counts as an error", self.column)
        return np.maximum(places, UNKNOWN), ~absent, absent


def _is_measured(table: Table, column: str, census: Census | None) -> bool:
    """Whether the target is for regression, if the user did not say."""
    if not (role := as_number(table, column)):
        return False
    values = table.numbers(column, role.unit, None, role.unit_rule).values
    over_two = any(distinct(part) > 2 for part in (values[:SAMPLE_ROWS], values)) or (census and census.has_over_two())
    if not over_two or table.matrix is None:
        return bool(over_two)
    labels = [
        label for label in (census or Census().add(table, column)).counts or () if value_key(label) not in MISSING
    ]
    return not (0 < len(set(map(value_key, labels))) <= LIBSVM_CLASSES and all(map(is_whole_number, labels)))


def _classes(table: Table, column: str, spelling: str, census: Census) -> list[str]:
    counts, source = census.counts or Counter[str](), f"{table.source}: the target {column!r}"
    # A typed file has nulls for what is missing, so its text is all labels.
    kept = counts if column in table.not_numbers and table.has_nulls else ()
    if spelling == "auto" and not kept and (doubtful := na_among_codes(counts)):
        row = (table.levels(column).values.take(table.levels(column).codes)).index(doubtful[0]).as_py()
        raise ValueError(
            f"{table.where(row, column) if row >= 0 else source}: {doubtful[0]!r} may be a class like the others, or "
            "mean a missing value. --spelling exact makes it a class, and --spelling merge leaves its rows out"
        )
    classes = distinct_values(counts, spelling, kept if spelling == "auto" else ())
    if table.place_word == FILE and (not classes or len(classes) == len(table)):
        raise ValueError(
            f"{table.source} seems to have one file for each class, or tables. A folder needs a folder for each class, "
            "with a file for each text. Or join the files into one table, with a column for the class"
        )
    if census.counts is None or len(classes) > min(MAX_CLASSES, max(FEW, census.rows / 2)):
        count = f"over {4 * MAX_CLASSES:,}" if census.counts is None else f"{len(classes):,}"
        raise ValueError(
            f"{source} has {count} different values in {census.rows:,} rows. The limit is {MAX_CLASSES:,} classes, "
            "with two rows each on average. For numbers, use train --model regression"
        )
    if len(classes) < 2:
        found = f"only {classes[0]!r}" if classes else "no values"
        hint = f". {LABEL_WEIGHTS}" if table.matrix is not None and not classes else ""
        if classes and (words := [cell for cell in counts if cell and value_key(cell) in MISSING]):
            hint = f" ({words[0]!r} means missing{KEEP_NA})"
        raise ValueError(f"{source} has {found}, and two classes are needed{hint}")
    if len({value_key(name) for name in classes}) < len(classes) and spelling == "auto":
        table.notes.append(f"{source} has classes that differ only in case or notation; --spelling merge joins them")
    return classes


def _label_type(table: Table, column: str, classes: list[str]) -> str:
    """As the file stores the labels, or as pandas would read them from text."""
    cells, keys = table.column(column).cells, set(map(value_key, classes))
    if (column in table.not_numbers and is_text(cells)) or table.place_word == FILE or len(keys) < len(classes):
        return "text"
    if keys == {"true", "false"}:
        return "boolean"
    if not all(map(NUMBER.fullmatch, classes)) or any(re.match(ZERO_PADDED, name) for name in classes):
        return "text"
    whole = not pa.types.is_floating(cells.type) and all(name.lstrip("+-").isdigit() for name in classes)
    return "integer" if whole else "float"

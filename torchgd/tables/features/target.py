"""The column to predict: its classes or numbers, and the rows that have one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from torchgd.tables.features.encoders import match_labels
from torchgd.tables.messages import option
from torchgd.tables.read.cells import Mask
from torchgd.tables.read.column import Floats, Rows
from torchgd.tables.read.numbers import UnitRule, is_number
from torchgd.tables.read.schema import Role
from torchgd.tables.read.spelling import UNKNOWN, Vocabulary, value_key
from torchgd.tables.read.table import Table

KEEP_NA = "; in training, " + option("spelling", "exact") + " makes it a class"
LARGEST = 1e150  # of a number to predict, whose square must be finite


@dataclass
class Target:
    """A column of `classes`, which a model knows by their indices; or, if that is None, of numbers.

    Attributes:
        unit, convention, unit_rule: how the training file wrote the numbers, as in a `Role`.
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

    @property
    def role(self) -> Role:
        if self.classes is None:
            return Role("number", unit=self.unit, unit_rule=self.unit_rule, convention=self.convention)
        return Role("category")

    def cells(self, table: Table) -> tuple[Floats | NDArray[np.int32], Mask, Rows]:
        """Every row's number or class index; whether it has one; and the rows whose cell is something else."""
        if self.classes is None:
            values, strays = table.numbers(self.column)
            return values, ~np.isnan(values), strays
        places = match_labels(table, self.column, Vocabulary(self.classes))[table.levels(self.column).codes]
        return np.maximum(places, UNKNOWN), places >= 0, np.flatnonzero(places == UNKNOWN)

    def read(self, table: Table) -> tuple[Floats | NDArray[np.int32], Rows]:
        """Every row's number or class index, and the rows to use. The others get notes."""
        values, is_used, others = self.cells(table)
        is_absent = ~is_used
        is_absent[others] = is_absent[table.broken] = False
        if self.classes is None:
            for row in np.flatnonzero(np.abs(values) > LARGEST)[:1]:
                raise ValueError(f"{table.where(row, self.column)}: {table.cell(row, self.column)} is too large")
            table.note_cells(others, self.column, "is not a number, so the row is left out")
        elif len(others):
            is_stray = self._are_stray_words(table, others)
            advice = "; in training, naming the target with " + option("category") + " makes it a class"
            table.note_cells(others[is_stray], self.column, "is not a number, so the row is left out" + advice)
            table.note_cells(others[~is_stray], self.column, "is none of the model's classes, and counts as an error")
            is_used[others[~is_stray]] = True
        if len(gaps := np.flatnonzero(is_absent)):
            message = f"no value for {self.column!r}"
            if (cell := table.cell(gaps[0], self.column)) != "''":
                message += f" ({cell} means missing" + (KEEP_NA if self.classes else "") + ")"
            table.note(gaps, message + ", so the row is left out", topic="no target")
        return values, np.flatnonzero(is_used)

    def _are_stray_words(self, table: Table, rows: Rows) -> Mask:
        """Among classes that are all numbers, any other cell stands for a missing one."""
        if not all(map(is_number, self.classes or ())):
            return np.zeros(len(rows), bool)
        cells, codes = table.levels(self.column)
        return np.array([not is_number(cell) for cell in cells.to_pylist()])[codes[rows]]

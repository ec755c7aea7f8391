"""A table made ready for training: its target, and what its other columns are."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Features, Vector, row_view
from torchgd.tables.features.encoders import Feature, width_of
from torchgd.tables.features.encoding import encode
from torchgd.tables.features.learning import learn_features
from torchgd.tables.features.roles import FEW, Role, assign_roles
from torchgd.tables.features.target import Census, Target
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.layout import Reading
from torchgd.tables.read.libsvm import LABEL, has_long_values
from torchgd.tables.read.reading import FILE
from torchgd.tables.read.table import Rows, Table, listed
from torchgd.tables.train.options import Split

MAX_WEIGHTS = 500_000_000  # features times classes
SUMMED_ROWS = 2**14
MANY_CODES, LONE_SHARE = 1000, 0.05  # numbers as classes are suspect beyond so many, or if this share occur once
PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*)(\.\d*)?([eE][+-]?\d+)?", re.ASCII)  # with no padding of zeros


@dataclass
class Examples:
    """What a model learns from.

    Attributes:
        y: the class index or number of each of the table's rows.
        rows: those that have one.
        sizes: how many rows of the file each class has.
    """

    table: Table
    target: Target
    roles: dict[str, Role]
    y: NDArray[Any]
    rows: Rows
    spelling: str
    sizes: NDArray[np.int64]

    @classmethod
    def of(
        cls,
        table: Table,
        target: str | None = None,
        *,
        regression: bool | None = None,
        kinds: Mapping[str, str] | None = None,
        spelling: str = "auto",
        census: Census | None = None,
    ) -> Self:
        """Find the target and every other column's role.

        Args:
            target: the column to predict. LIBSVM files and folders need none.
            regression: None decides by the target's values.
            kinds: "number", "category", "text" or "ignore", for columns whose role the user chose.
            spelling: as for `distinct_values`.
            census: of the file, if the table is a random sample of it.
        """
        table.is_training = True
        column = target_column(table, target)
        asked = {table.find(name): kind for name, kind in (kinds or {}).items()}.get(column)
        if asked and regression is None:
            regression = asked == "number"
        learned = Target.learn(table, column, regression, spelling, census)
        y, rows = learned.read(table)
        if len(rows) < 2 and table.is_whole:
            raise ValueError(f"{table.source} has one row to learn from, and at least two are needed")
        sizes = np.zeros(0, np.int64)
        if learned.classes:
            sizes = learned.sizes(census) if census else np.bincount(y[rows])
        examples = cls(table, learned, {}, y, rows, spelling, sizes)
        if asked != "category":
            examples._refuse_continuous_classes()
        examples._note_lone_rows()
        examples.roles = assign_roles(table, learned.column, kinds, census.rows if census else len(table))
        return examples

    @property
    def lacks_digits(self) -> bool:
        """Whether a LIBSVM file was read as float32, but proves to be a regression or to have too long values."""
        if (matrix := self.table.matrix) is None or matrix.dtype != np.float32:
            return False
        return self.target.classes is None or has_long_values(matrix)

    @property
    def class_count(self) -> int:
        """A regression's rows count as one class."""
        return len(self.target.classes) if self.target.classes else 1

    @property
    def row_classes(self) -> NDArray[np.intp]:
        """The class of each of `rows`."""
        return self.y[self.rows] if self.target.classes else np.zeros(len(self.rows), np.intp)

    def with_part(self, table: Table) -> Self:
        """Another part of the same file, read in the same way."""
        table.is_training = True
        y, rows = self.target.read(table)
        examples = replace(self, table=table, y=y, rows=rows)
        examples._note_lone_rows()
        return examples

    def _refuse_continuous_classes(self) -> None:
        """Codes are few, or are numbered in a run, or each have several rows. Measurements are none of those."""
        classes = self.target.classes or []
        repeated = len(classes) <= MANY_CODES and np.count_nonzero(self.sizes == 1) <= LONE_SHARE * len(classes)
        if len(classes) <= FEW or repeated or not all(map(PLAIN_NUMBER.fullmatch, classes)):
            return
        values = np.array(classes, float)
        if (values % 1).any() or np.ptp(values) > 2 * len(values):
            raise ValueError(
                f"{self.table.source}: the target {self.target.column!r} looks continuous, with {len(classes):,} "
                f"different numbers from {values.min():g} to {values.max():g}, and this model predicts classes. Use "
                "--model regression, or if they are classes, name the target with --category too"
            )

    def _note_lone_rows(self) -> None:
        if (self.sizes == 1).any():
            lone = self.rows[self.sizes[self.y[self.rows]] == 1]
            self.table.note(lone, "the only row of its class: is the label right?", self.target.column)

    def prepare(self, rows: Rows) -> tuple[TableModel, Any]:
        """A model with its features learned from `rows` and no estimator yet, and the matrix of the whole table."""
        model = self.untrained(learn_features([(self.table, rows)], self.roles, self.spelling))
        return model, encode(model.features, self.table, model.dtype)

    def untrained(self, features: list[Feature]) -> TableModel:
        """A model with these features and no estimator yet."""
        width, outputs = width_of(features), len(self.target.classes or ())
        if outputs > 2 and width * outputs > MAX_WEIGHTS:
            raise ValueError(
                f"{self.table.source}: {width:,} features for each of {outputs:,} classes are more than the limit of "
                f"{MAX_WEIGHTS:,} weights"
            )
        return TableModel(features, self.target, None if self.table.header else self.table.filled_width())


@dataclass(frozen=True)
class Recipe:
    """All that shapes a file's features and shards. Most fields are as for `Examples.of`.

    Attributes:
        calibration_only: another file gives the score, so the held-out rows serve only to calibrate probabilities.
        float64: keep all the digits of a LIBSVM file's values, whatever its labels are.
        folds_punctuation: false only for shards that must suit a checkpoint from before that was done.
    """

    target: str | None
    reading: Reading
    split: Split
    kinds: Mapping[str, str]
    spelling: str
    regression: bool | None = None
    calibration_only: bool = False
    float64: bool = False
    folds_punctuation: bool = True

    def __post_init__(self) -> None:
        names = [self.target] if self.target else []
        float32 = False if self.float64 else None if self.regression is None else not self.regression
        object.__setattr__(self, "reading", replace(self.reading, names=names, float32=float32))

    def examples(self, table: Table, census: Census | None = None) -> Examples:
        return Examples.of(
            table, self.target, regression=self.regression, kinds=self.kinds, spelling=self.spelling, census=census
        )


def target_column(table: Table, target: str | None) -> str:
    if target is None and table.matrix is None and table.place_word != FILE:
        raise ValueError(f"name the column to predict with --target. {table.source} has {listed([*table.columns])}")
    return table.find(target or LABEL)


def take(matrix: Features, rows: Rows) -> Features:
    """Sorted, distinct rows of a matrix, with no copy if they are all of them."""
    if len(rows) == matrix.shape[0]:
        return matrix
    return matrix.take(rows, axis=0) if isinstance(matrix, np.ndarray) else matrix[rows]


def row_blocks(X: Features) -> Iterator[Features]:
    """Views of some rows at a time, for work that would otherwise make a float64 copy of the whole matrix."""
    return (row_view(X, start, start + SUMMED_ROWS) for start in range(0, X.shape[0], SUMMED_ROWS))


def column_sums(X: Features) -> Vector:
    """In float64, with no float64 copy of the whole matrix."""
    if isinstance(X, np.ndarray):
        return np.einsum("ij->j", X, dtype=float)
    return sum((np.ones(block.shape[0]) @ block for block in row_blocks(X)), np.zeros(X.shape[1]))

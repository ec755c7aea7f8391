"""A table made ready for training: its target, and what its other columns are."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Features, Vector, row_view
from torchgd.matrix.scores import COMPILED_ENTRIES
from torchgd.tables.features.encoders import Feature, width_of
from torchgd.tables.features.encoding import encode
from torchgd.tables.features.learning import learn_features
from torchgd.tables.features.target import Target
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.column import Rows
from torchgd.tables.read.libsvm import has_long_values
from torchgd.tables.read.schema import Reading, Role
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.roles import EMPTY
from torchgd.tables.sniff.training import sniff_training
from torchgd.tables.train.options import Splitting

MAX_WEIGHTS = 500_000_000  # features times classes
BLOCK_ROWS = 2**14  # summed or moved at a time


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
        cls, tables: Table | Iterable[Table], target: str | None = None, spelling: str = "auto", **choices: Any
    ) -> Self:
        """The first of the tables, once `sniff_training` has decided from them all what the columns hold."""
        tables = [tables] if isinstance(tables, Table) else tables
        schema, found, roles, sizes = sniff_training(tables, target, spelling=spelling, **choices)
        table = next(iter(tables)).with_schema(schema)
        examples = cls(table, found, roles, *found.read(table), spelling, sizes)
        examples._note_lone_rows()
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
        table = table.with_schema(self.table.schema)
        y, rows = self.target.read(table)
        examples = replace(self, table=table, y=y, rows=rows)
        examples._note_lone_rows()
        return examples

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
        if self.table.schema.has_header:
            return TableModel(features, self.target, None)
        filled = (place for place, name in enumerate(self.table.columns, 1) if self.roles.get(name) != EMPTY)
        return TableModel(features, self.target, max(filled))  # separators at the lines' ends add no column


@dataclass(frozen=True)
class Recipe:
    """All that shapes a file's features and shards. Most fields are as for `sniff_training`.

    Attributes:
        calibration_only: another file gives the score, so the held-out rows serve only to calibrate probabilities.
        float64: keep all the digits of a LIBSVM file's values, whatever its labels are.
        folds_punctuation: false only for shards that must suit a checkpoint from before that was done.
        old_width: the number of features in an earlier version's checkpoint, which the shards are then to name.
    """

    target: str | None
    reading: Reading
    split: Splitting
    kinds: Mapping[str, str]
    spelling: str
    regression: bool | None = None
    calibration_only: bool = False
    float64: bool = False
    folds_punctuation: bool = True
    old_width: int = 0

    def __post_init__(self) -> None:
        names = [self.target] if self.target else []
        float32 = None if self.regression is None else not self.regression
        if self.float64:
            float32 = False
        object.__setattr__(self, "reading", replace(self.reading, names=names, float32=float32))

    def examples(self, tables: Table | Iterable[Table]) -> Examples:
        choices = {"regression": self.regression, "kinds": self.kinds}
        return Examples.of(tables, self.target, self.spelling, group=self.split.group, time=self.split.time, **choices)


def take(matrix: Features, rows: Rows) -> Features:
    """Sorted, distinct rows of a matrix, with no copy if they are all of them."""
    if len(rows) == matrix.shape[0]:
        return matrix
    return matrix.take(rows, axis=0) if isinstance(matrix, np.ndarray) else matrix[rows]


def row_blocks(X: Features) -> Iterator[Features]:
    """Views of some rows at a time, for work that would otherwise make a float64 copy of the whole matrix."""
    return (row_view(X, start, start + BLOCK_ROWS) for start in range(0, X.shape[0], BLOCK_ROWS))


def column_sums(X: Features) -> Vector:
    """In float64, with no float64 copy of the whole matrix."""
    if isinstance(X, np.ndarray):
        return np.einsum("ij->j", X, dtype=float)
    if "numba" in sys.modules and X.nnz >= COMPILED_ENTRIES:  # as for a LIBSVM file
        from torchgd.matrix.sparse_block import SparseBlock

        ones = np.ones((X.shape[0], 1))
        return SparseBlock(X, ones, None, 1, ones.dtype).column_sums(ones)[:, 0].astype(float)
    return sum((np.ones(block.shape[0]) @ block for block in row_blocks(X)), np.zeros(X.shape[1]))

"""A table made ready for training: its target, what its other columns are, and a split of its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.data.encoding import encode, learn_features
from torchgd.data.features import width_of
from torchgd.data.libsvm import LABEL
from torchgd.data.model import TableModel
from torchgd.data.reading import FILE
from torchgd.data.roles import Role, assign_roles
from torchgd.data.table import Rows, Table, listed
from torchgd.data.target import Target

MAX_WEIGHTS = 500_000_000  # features times classes


@dataclass
class Examples:
    """What a model learns from.

    Attributes:
        y: the class index or number of each of the table's rows.
        rows: those that have one.
    """

    table: Table
    target: Target
    roles: dict[str, Role]
    y: NDArray[Any]
    rows: Rows
    spelling: str

    @classmethod
    def of(
        cls,
        table: Table,
        target: str | None = None,
        *,
        regression: bool | None = None,
        kinds: Mapping[str, str] | None = None,
        spelling: str = "auto",
    ) -> Self:
        """Find the target and every other column's role.

        Args:
            target: the column to predict. LIBSVM files and folders need none.
            regression: None decides by the target's values.
            kinds: "number", "category", "text" or "ignore", for columns whose role the user chose.
            spelling: as for `distinct_values`.
        """
        if target is None and table.matrix is None and table.place_word != FILE:
            raise ValueError(f"name the column to predict with --target. {table.source} has {listed([*table.columns])}")
        table.is_training = True
        learned = Target.learn(table, table.find(target or LABEL), regression, spelling)
        y, rows = learned.read(table)
        if len(rows) < 2:
            raise ValueError(f"{table.source} has one row to learn from, and at least two are needed")
        if learned.classes:
            lone = rows[np.bincount(y[rows])[y[rows]] == 1]
            table.note(lone, "the only row of its class: is the label right?", learned.column)
        return cls(table, learned, assign_roles(table, learned.column, kinds), y, rows, spelling)

    def split(self, share: float, seed: int) -> tuple[Rows, Rows]:
        """Rows to train on, and `share` of each class to hold out. Every class keeps a row to train on."""
        order = np.random.default_rng(seed).permutation(len(self.rows))
        groups = self.y[self.rows].astype(np.int16) if self.target.classes else np.zeros(len(order), np.int16)
        order = order[np.argsort(groups[order], kind="stable")]
        sizes = np.bincount(groups)
        held = np.zeros(len(order), bool)
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            held[order[start : start + min(round(share * size), size - 1)]] = True
        return self.rows[~held], self.rows[held]

    def prepare(self, rows: Rows) -> tuple[TableModel, Any]:
        """A model with its features learned from `rows` and no estimator yet, and the matrix of the whole table."""
        features = learn_features(self.table, self.roles, rows, self.spelling)
        width, outputs = width_of(features), len(self.target.classes or ())
        if outputs > 2 and width * outputs > MAX_WEIGHTS:
            raise ValueError(
                f"{self.table.source}: {width:,} features for each of {outputs:,} classes are more than the limit of "
                f"{MAX_WEIGHTS:,} weights"
            )
        model = TableModel(features, self.target, None if self.table.header else self.table.filled_width(), None)
        return model, encode(features, self.table, model.dtype)


def take(matrix: Any, rows: Rows) -> Any:
    """Sorted, distinct rows of a matrix, with no copy if they are all of them."""
    if len(rows) == matrix.shape[0]:
        return matrix
    return matrix.take(rows, axis=0) if isinstance(matrix, np.ndarray) else matrix[rows]

"""The model that the command line trains: an estimator, with what it needs to read a user's file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.features.encoders import Feature, Indexed
from torchgd.data.features.encoding import encode
from torchgd.data.features.target import Target
from torchgd.data.readers.layout import Reading
from torchgd.data.readers.reading import read_parts, table_from_arrow
from torchgd.data.readers.table import Table
from torchgd.pipeline.scoring import Score

BLOCK_CELLS = 2**24  # scored at a time


@dataclass
class TableModel:
    """Predicts from a file's or a data frame's columns as they are.

    Attributes:
        features: how the columns become the estimator's input, in order.
        width: None if the training file named its columns; or else how many it had, as they then go by position.
        estimator: fitted to numbers, or to indices into the target's classes.
    """

    features: list[Feature]
    target: Target
    width: int | None
    estimator: Any

    @property
    def dtype(self) -> type[np.floating]:
        """A class needs few digits, and a predicted number may need many."""
        return np.float64 if self.target.classes is None else np.float32

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs."""
        return list(dict.fromkeys(feature.column for feature in self.features if not isinstance(feature, Indexed)))

    def read(self, path: str | os.PathLike[str], reading: Reading | None = None) -> Table:
        """Read a file, helped by knowing which columns it should have."""
        (table,) = self.read_parts(path, reading, whole=True)
        return table

    def read_parts(
        self, path: str | os.PathLike[str], reading: Reading | None = None, whole: bool = False
    ) -> Iterator[Table]:
        """The same, a part at a time."""
        inputs = self.inputs
        labels = (self.target.classes or []) if len(inputs) == 1 else None
        reading = replace(reading or Reading(), names=[*inputs, self.target.column], labels=labels)
        return map(self._with_known_names, read_parts(path, reading, whole))

    def _with_known_names(self, table: Table) -> Table:
        inputs = self.inputs
        if len(inputs) == len(table.columns) == 1 and not table.header:
            return _renamed(table, inputs)
        if self.width is None or table.matrix is not None:
            return table
        names = [str(place) for place in range(1, self.width + 1)]
        if len(table.columns) == self.width - 1:
            return _renamed(table, [name for name in names if name != self.target.column])
        if not table.filled_width() <= self.width <= len(table.columns):
            raise ValueError(
                f"{table.source} has {len(table.columns)} columns. The training file had {self.width} and no header, "
                "so this one needs the same columns in the same order, with or without the target"
            )
        return _renamed(table, names)

    def predict(self, data: Any) -> NDArray[Any]:
        """Each row's label or number; None or NaN for a row that is malformed.

        Args:
            data: a file's path, a `Table`, a data frame or a dict of columns.
        """
        if isinstance(data, str | os.PathLike):
            data = self.read(data)
        table = data if isinstance(data, Table) else table_from_arrow("the data", pa.table(data))
        return self.spell(self.apply("predict", self.matrix(table)), table)

    def matrix(self, table: Table) -> Any:
        return encode(self.features, table, self.dtype)

    def apply(self, method: str, X: Any) -> NDArray[Any]:
        """One of the estimator's methods on the matrix, in blocks that fit in memory."""
        dense_only = sparse.issparse(X) and not self.estimator.__sklearn_tags__().input_tags.sparse
        step = max(1, BLOCK_CELLS // max(len(self.target.classes or "1"), X.shape[1] if dense_only else 1))
        blocks = (X if step >= X.shape[0] else X[start : start + step] for start in range(0, X.shape[0], step))
        return np.concatenate([getattr(self.estimator, method)(X.toarray() if dense_only else X) for X in blocks])

    def scores(self, X: Any) -> NDArray[np.floating]:
        """A column for each class, of which the largest wins: decision values, or naive Bayes' log-probabilities."""
        scores = self.apply(
            "decision_function" if hasattr(self.estimator, "decision_function") else "predict_log_proba", X
        )
        return np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores

    def score(self, X: Any, y: NDArray[Any]) -> Score:
        """How well it predicts these numbers or class indices."""
        classes = self.target.classes
        return Score.of(classes, y, self.apply("predict", X)) if len(y) else Score(classes)

    def spell(self, predicted: NDArray[Any], table: Table) -> NDArray[Any]:
        """The estimator's predictions for a table, as `predict` gives them."""
        classes = self.target.classes
        values = predicted.astype(np.float64) if classes is None else np.array(classes, object)[predicted]
        values[table.broken] = None
        return values


def _renamed(table: Table, names: Sequence[str]) -> Table:
    return replace(table, columns=dict(zip(names, table.columns.values(), strict=False)))

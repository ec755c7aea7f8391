"""Where a training's rows come from. This has the source for a table in memory, and `shards` has the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Features, Floats, Indices, Targets, Vector, row_view
from torchgd.runtime.ranks import ALONE, Ranks
from torchgd.tables.features.target import Target
from torchgd.tables.messages import option
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.read.column import SAMPLE_ROWS
from torchgd.tables.read.reading import read_table
from torchgd.tables.read.schema import Role
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.roles import FEW
from torchgd.tables.train.examples import BLOCK_ROWS, Examples, Recipe, column_sums, take
from torchgd.tables.train.splits import Folds, Splitter


@dataclass
class EncodedRows:
    """Rows as features and targets, in shards.

    Attributes:
        model: has the features, and is not fitted.
        read: gives one of this process's `shards` as (X, y). Each is a fair sample of the rows.
        sizes: the number of rows of each class, in all the processes. For a regression, of all rows as one.
        streamed: whether they lie on disk. If not, there is one shard.
    """

    model: TableModel
    read: Callable[[int], tuple[Features, Targets]]
    shards: int
    sizes: Indices
    streamed: bool = False
    ranks: Ranks = ALONE

    @classmethod
    def of(cls, model: TableModel, X: Features, y: Targets) -> "EncodedRows":
        return cls(model, lambda index: (X, y), 1, model.class_sizes(y))

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __iter__(self) -> Iterator[tuple[Features, Targets]]:
        return map(self.read, range(self.shards))

    def usual_target(self) -> float:
        """What a baseline would always say: their commonest class, or their mean."""
        if self.model.target.classes:
            return int(self.sizes.argmax())
        return float(sum(self.ranks.gather(sum(np.sum(y / len(self)) for _, y in self))))


class TableSource(ABC):
    """A file's `rows` that have a target, out of its `rows_read`.

    Attributes:
        split_note: what `Splitter.describe` says.
    """

    target: Target
    roles: Mapping[str, Role]
    rows_read: int
    rows: int
    split_note: str

    @abstractmethod
    def split(self) -> tuple[EncodedRows, EncodedRows]:
        """The rows to train on, and those held out."""

    @abstractmethod
    def everything(self) -> EncodedRows: ...

    @abstractmethod
    def held_in_everything(self) -> EncodedRows:
        """The held-out rows, with the features of `everything`."""

    @abstractmethod
    def means(self) -> Vector:
        """Each feature's mean in `everything`."""

    def columns(self) -> list[dict[str, str]]:
        """What --json prints of the roles."""
        return [{"name": name, "kind": role.kind, "reason": role.reason} for name, role in self.roles.items()]

    def describe_task(self, rows: EncodedRows, regression: bool | None) -> str:
        """`regression` is what the user asked for."""
        if self.target.classes:
            task = f"classification: {self.target.column!r} has {len(self.target.classes):,} classes"
        else:
            task = f"regression: {self.target.column!r} is a number"
            values = set(rows.read(0)[1][:SAMPLE_ROWS])
            if regression is None and len(values) <= FEW and not any(value % 1 for value in values):
                task += ". If its values are classes, add " + option("model", "svm")
        return f"{self.rows_read:,} rows, of which {self.rows:,} are used. The task is " + task


class MemorySource(TableSource):
    """The features of `split` are learned without the rows to be scored, and those of `everything` from all."""

    def __init__(self, data: Path | Table, recipe: Recipe, notes: Notes) -> None:
        self._recipe = recipe
        self._notes = notes
        self._owns_table = isinstance(data, Path)
        examples = self._read(data, recipe)
        if examples.lacks_digits:
            examples = self._read(data, replace(recipe, float64=True))
        with notes.on(examples.table):
            self._splitter = Splitter(recipe.split, examples, len(examples.rows), recipe.calibration_only)
            self._splitter.survey(examples)
            self._trained, self._held = self._splitter(examples)
        self.split_note = self._splitter.describe()
        self._examples = examples
        self.target = examples.target
        self.roles = examples.roles
        self.rows_read = len(examples.table)
        self.rows = len(examples.rows)
        self._everything: EncodedRows | None = None

    def _read(self, data: Path | Table, recipe: Recipe) -> Examples:
        with self._notes.on(read_table(data, recipe.reading) if isinstance(data, Path) else data) as table:
            return recipe.examples(table)

    def _encoded(self, model: TableModel, X: Features, rows: Indices) -> EncodedRows:
        return EncodedRows.of(model, take(X, rows), take(self._examples.y, rows))

    def split(self) -> tuple[EncodedRows, EncodedRows]:
        examples = self._examples
        is_libsvm = examples.table.matrix is not None
        # A LIBSVM file's features are used as they are, so there is nothing to learn from the rows to be scored.
        learns_once = self._recipe.calibration_only or not len(self._held) or is_libsvm
        with self._notes.on(examples.table):
            model, X = examples.prepare(examples.rows if learns_once else self._trained)
        if is_libsvm and self._owns_table and sparse.issparse(X):
            return self._split_sparse_in_place(model, X)
        if isinstance(X, np.ndarray) and not learns_once:
            return self._split_dense_in_place(model, X)
        training, held = self._encoded(model, X, self._trained), self._encoded(model, X, self._held)
        if learns_once:
            self._everything = self._encoded(model, X, examples.rows) if len(held) else training
        return training, held

    def _split_dense_in_place(self, model: TableModel, X: Floats) -> tuple[EncodedRows, EncodedRows]:
        """Copy the held-out rows, and move the others up into their places."""
        held = self._encoded(model, X, self._held)
        for start in range(0, len(self._trained), BLOCK_ROWS):
            rows = self._trained[start : start + BLOCK_ROWS]
            X[start : start + len(rows)] = X.take(rows, axis=0)
        return EncodedRows.of(model, X[: len(self._trained)], self._examples.y[self._trained]), held

    def _split_sparse_in_place(self, model: TableModel, X: sparse.csr_matrix) -> tuple[EncodedRows, EncodedRows]:
        """Move the held-out rows last, as in a shard. Copying both sides would double the memory that X takes."""
        examples = self._examples
        count = len(self._trained)
        examples.table = replace(examples.table, matrix=None)  # whose values X shares
        examples.rows = np.concatenate([self._trained, self._held])
        ends = np.append(0, np.diff(X.indptr)[examples.rows].cumsum()).astype(X.indptr.dtype)
        blocks = (X[self._trained[start : start + BLOCK_ROWS]] for start in range(0, count, BLOCK_ROWS))
        filled = 0
        for block in chain(blocks, [X[self._held]]):  # only the held-out rows are copied before anything moves
            X.data[filled : filled + block.nnz] = block.data
            X.indices[filled : filled + block.nnz] = block.indices
            filled += block.nnz
        X.indptr = ends
        y = examples.y[examples.rows]

        def between(start: int, stop: int) -> EncodedRows:
            return EncodedRows.of(model, row_view(X, start, stop), y[start:stop])

        self._everything = between(0, self.rows)
        return between(0, count), between(count, self.rows)

    def everything(self) -> EncodedRows:
        if self._everything is None:
            self._everything = self._encoded(*self._examples.prepare(self._examples.rows), self._examples.rows)
        return self._everything

    def held_in_everything(self) -> EncodedRows:
        X, y = self.everything().read(0)
        is_held = np.zeros(len(self._examples.y), bool)
        is_held[self._held] = True
        places = np.flatnonzero(is_held[self._examples.rows])
        return EncodedRows.of(self.everything().model, take(X, places), y[places])

    def means(self) -> Vector:
        return column_sums(self.everything().read(0)[0]) / self.rows

    def folds(self) -> Folds:
        """For cross-validation on the rows that are not to be scored."""
        rows = self._examples.rows if self._recipe.calibration_only else self._trained
        return self._splitter.folds(self._examples, rows)

"""Where a training's rows come from. This is the source for a table in memory; `shards.source` has the other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from torchgd.data.features.roles import Role
from torchgd.data.features.target import Target
from torchgd.data.readers.table import Rows, Table
from torchgd.matrix.arrays import Features, Floats, Indices, Targets
from torchgd.pipeline.examples import Examples, column_sums, take
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.notes import Notes
from torchgd.pipeline.shards.conversion import Recipe
from torchgd.pipeline.splits import Splitter

if TYPE_CHECKING:
    from torchgd.training.ranks import Ranks


class OneProcess:
    """Stands in for torchrun's `Ranks`, which need torch."""

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def first(self, value: Any) -> Any:
        return value

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()


Processes: TypeAlias = "OneProcess | Ranks"


@dataclass
class EncodedRows:
    """Rows as features and targets, in shards.

    Attributes:
        model: has the features, and is not fitted.
        read: gives one of this process's `shards` as (X, y).
        sizes: the number of rows of each class, in all the processes. For a regression, of all rows as one.
        streamed: whether they lie on disk. If not, there is one shard.
    """

    model: TableModel
    read: Callable[[int], tuple[Features, Targets]]
    shards: int
    sizes: Indices
    streamed: bool = False
    ranks: Processes = OneProcess()  # noqa: RUF009

    @classmethod
    def of(cls, model: TableModel, X: Features, y: Targets) -> "EncodedRows":
        classes = model.target.classes
        sizes = np.bincount(y, minlength=len(classes)) if classes else np.array([len(y)])
        return cls(model, lambda index: (X, y), 1, sizes)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __iter__(self) -> Iterator[tuple[Features, Targets]]:
        return map(self.read, range(self.shards))


class Source(Protocol):
    """A file's rows that have a target."""

    target: Target
    roles: Mapping[str, Role]
    rows_read: int
    rows: int

    def split(self) -> tuple[EncodedRows, EncodedRows]:
        """The rows to train on and those held out. The features are not learned from rows that are to be scored."""

    def everything(self) -> EncodedRows: ...

    def means(self) -> Floats:
        """Each feature's mean in `everything`."""

    def sample(self) -> tuple[Features, Targets]:
        """All the rows of `everything`, or a fair sample of them."""

    def folds(self, of_everything: bool) -> list[tuple[Rows, Rows]]:
        """For cross-validation on the rows to train on, or on all."""


class MemorySource:
    """The features of `everything` are learned again, from all the rows."""

    def __init__(self, table: Table, recipe: Recipe, notes: Notes) -> None:
        self._notes = notes
        choices = {"regression": recipe.regression, "kinds": recipe.kinds, "spelling": recipe.spelling}
        with notes.on(table):
            examples = self._examples = Examples.of(table, recipe.target, **choices)  # type: ignore[arg-type]
            self._splitter = Splitter(recipe.split, examples, len(examples.rows))
            self._trained, self._held = self._splitter(examples)
        # A LIBSVM file's features are used as they are, so there is nothing to learn from the rows to be scored.
        self._learns_once = recipe.split.calibration_only or not len(self._held) or table.matrix is not None
        self._everything: EncodedRows | None = None
        self.target, self.rows_read, self.rows = examples.target, len(table), len(examples.rows)
        self.roles: Mapping[str, Role] = examples.roles

    def _encoded(self, model: TableModel, X: Features, rows: Rows) -> EncodedRows:
        return EncodedRows.of(model, take(X, rows), take(self._examples.y, rows))

    def split(self) -> tuple[EncodedRows, EncodedRows]:
        with self._notes.on(self._examples.table):
            model, X = self._examples.prepare(self._examples.rows if self._learns_once else self._trained)
        training, held = self._encoded(model, X, self._trained), self._encoded(model, X, self._held)
        if self._learns_once:
            self._everything = self._encoded(model, X, self._examples.rows) if len(held) else training
        return training, held

    def everything(self) -> EncodedRows:
        if self._everything is None:
            self._everything = self._encoded(*self._examples.prepare(self._examples.rows), self._examples.rows)
        return self._everything

    def sample(self) -> tuple[Features, Targets]:
        return self.everything().read(0)

    def means(self) -> Floats:
        return column_sums(self.sample()[0]) / self.rows

    def folds(self, of_everything: bool) -> list[tuple[Rows, Rows]]:
        return self._splitter.folds(self._examples, self._examples.rows if of_everything else self._trained)

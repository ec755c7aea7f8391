"""What `train`, `compare` and `evaluate` have in common: opening the files, holding rows out and scoring."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.data.features.roles import FEW, Role
from torchgd.data.features.target import Target
from torchgd.data.readers.layout import Reading
from torchgd.data.readers.reading import read_table
from torchgd.data.readers.table import SAMPLE_ROWS, Table
from torchgd.pipeline.examples import Examples, take
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.scoring import Score
from torchgd.report.summary import Section
from torchgd.report.terminal import note, print_table


@contextmanager
def telling(table: Table, told: list[str]) -> Iterator[Table]:
    """Show the table's notes that are not yet in `told`. Also after an error, which they may explain."""
    try:
        yield table
    finally:
        tell(table.notes, told)


@contextmanager
def telling_parts(tables: Iterator[Table], told: list[str]) -> Iterator[Iterator[Table]]:
    """The same for a file's parts, once they have all been read."""
    with telling(next(tables), told) as first:
        yield chain([first], tables)


@contextmanager
def telling_warnings(told: list[str]) -> Iterator[None]:
    """Show a fit's warnings as notes, each once, without Python's file and line."""

    def warn(message: object, *_: object) -> None:
        tell([f"Warning: {message}"], told)

    with warnings.catch_warnings():
        vars(warnings)["showwarning"] = warn
        yield


def tell(messages: Iterable[str], told: list[str]) -> None:
    for message in messages:
        if message not in told:
            told.append(message)
            note(message, "yellow")


def open_examples(file: Path, target: str | None, reading: Reading, told: list[str], **choices: Any) -> Examples:
    with telling(read_table(file, replace(reading, names=[target] if target else [])), told) as table:
        examples = Examples.of(table, target, **choices)
    y = examples.y[examples.rows[:SAMPLE_ROWS]]
    announce(file, examples.target, len(table), len(examples.rows), y, choices.get("regression"))
    return examples


def announce(file: Path, target: Target, rows_read: int, rows: int, y: NDArray[Any], regression: bool | None) -> None:
    """Say what the task is. y holds some of the targets, and `regression` is what the user asked for."""
    if target.classes:
        task = f"classification: {target.column!r} has {len(target.classes):,} classes"
    else:
        task = f"regression: {target.column!r} is a number"
        values = set(y[:SAMPLE_ROWS])
        if regression is None and len(values) <= FEW and not any(value % 1 for value in values):
            task += ". If its values are classes, add --model svm"
    note(f"{file}: {rows_read:,} rows, of which {rows:,} are used. The task is {task}")


def open_model(path: Path) -> TableModel:
    """A model of the command line, or an estimator that `torchgd.save` wrote."""
    from torchgd.pipeline.model_file import load

    model = load(path)
    if not isinstance(model, TableModel):
        raise ValueError(
            f"{path} holds a {type(model).__name__} saved from Python, which does not know how to read a file's "
            "columns. Use it through torchgd.load, or make a model with torchgd train"
        )
    return model


def labelled(model: TableModel, table: Table) -> tuple[Any, NDArray[Any]]:
    """The matrix and targets of the rows that have a target."""
    X = model.matrix(table)
    y, rows = model.target.read(table)
    return take(X, rows), y[rows]


def score_file(model: TableModel, file: Path, reading: Reading, told: list[str]) -> tuple[Score, int]:
    """The score on a file of any size, and its number of rows."""
    score, rows = Score(model.target.classes), 0
    with telling_parts(model.read_parts(file, reading), told) as tables:
        for table in tables:
            score, rows = score + model.score(*labelled(model, table)), rows + len(table)
    return score, rows


def score_title(rows: int, test: Path | None = None) -> str:
    return f"Score on the {rows:,} rows of {test.name}" if test else f"Score on {rows:,} held-out rows"


@dataclass
class Trial:
    """Rows to train on and rows to score, with features learned from the former alone.

    Attributes:
        model: those features, with no estimator yet.
        test: (X, y), or None if no rows are held out.
        title: says which rows are scored.
    """

    model: TableModel
    train: tuple[Any, NDArray[Any]]
    test: tuple[Any, NDArray[Any]] | None
    title: str

    @classmethod
    def of(
        cls, examples: Examples, test: Path | None, reading: Reading, holdout: float, seed: int, told: list[str]
    ) -> Self:
        rows, held = examples.split(0 if test else holdout, seed)
        with telling(examples.table, told):
            model, X = examples.prepare(rows)
        train = take(X, rows), examples.y[rows]
        if test is None:
            scored = (take(X, held), examples.y[held]) if len(held) else None
            return cls(model, train, scored, score_title(len(held)))
        with telling(model.read(test, reading), told) as table:
            scored = labelled(model, table)
        return cls(model, train, scored, score_title(len(scored[1]), test))

    def score(self, estimator: Any) -> dict[str, Any]:
        """Empty without rows to score."""
        if self.test is None:
            return {}
        seen = self.train[1]
        guess = int(np.bincount(seen).argmax()) if self.model.target.classes else float(seen.mean())
        return replace(self.model, estimator=estimator).score(*self.test).figures(guess)


def describe_columns(roles: Mapping[str, Role]) -> list[dict[str, str]]:
    return [{"name": name, "kind": role.kind, "reason": role.reason} for name, role in roles.items()]


def show(result: Mapping[str, Any] | list[Any], sections: Iterable[Section], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for section in sections:
        if section.rows:
            print()
            print_table(*section)

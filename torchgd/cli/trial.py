"""What `train`, `compare` and `evaluate` have in common: opening the files, holding rows out and scoring."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from torchgd.data.examples import Examples, take
from torchgd.data.layout import Reading
from torchgd.data.model import TableModel
from torchgd.data.reading import read_table
from torchgd.data.roles import FEW
from torchgd.data.table import SAMPLE_ROWS, Table
from torchgd.report.summary import Section
from torchgd.report.terminal import note, print_table


@contextmanager
def telling(table: Table, told: list[str]) -> Iterator[Table]:
    """Show the table's notes that are not yet in `told`. Also after an error, which they may explain."""
    try:
        yield table
    finally:
        _tell(table.notes, told)


@contextmanager
def telling_warnings(told: list[str]) -> Iterator[None]:
    """Show a fit's warnings as notes, each once, without Python's file and line."""

    def tell(message: object, *_: object) -> None:
        _tell([f"Warning: {message}"], told)

    with warnings.catch_warnings():
        vars(warnings)["showwarning"] = tell
        yield


def _tell(messages: Iterable[str], told: list[str]) -> None:
    for message in messages:
        if message not in told:
            told.append(message)
            note(message, "yellow")


def open_examples(file: Path, target: str | None, reading: Reading, told: list[str], **choices: Any) -> Examples:
    with telling(read_table(file, replace(reading, names=[target] if target else [])), told) as table:
        examples = Examples.of(table, target, **choices)
    column, classes = examples.target.column, examples.target.classes
    if classes:
        task = f"classification: {column!r} has {len(classes):,} classes"
    else:
        task = f"regression: {column!r} is a number"
        values = set(examples.y[examples.rows[:SAMPLE_ROWS]])
        if choices.get("regression") is None and len(values) <= FEW and not any(value % 1 for value in values):
            task += ". If its values are classes, add --model svm"
    note(f"{file}: {len(table):,} rows, of which {len(examples.rows):,} are used. The task is {task}")
    return examples


def open_model(path: Path) -> TableModel:
    """A model of the command line, or an estimator that `torchgd.save` wrote."""
    from torchgd.data.model_file import load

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
            return cls(model, train, scored, f"Score on {len(held):,} held-out rows")
        with telling(model.read(test, reading), told) as table:
            scored = labelled(model, table)
        return cls(model, train, scored, f"Score on the {len(scored[1]):,} rows of {test.name}")

    def score(self, estimator: Any) -> dict[str, Any]:
        """Empty without rows to score."""
        from torchgd.report.scores import score

        if self.test is None:
            return {}
        X, y = self.test
        predicted = replace(self.model, estimator=estimator).apply("predict", X)
        return score(y, predicted, self.train[1], self.model.target.classes)


def describe_columns(examples: Examples) -> list[dict[str, str]]:
    return [{"name": name, "kind": role.kind, "reason": role.reason} for name, role in examples.roles.items()]


def show(result: Mapping[str, Any] | list[Any], sections: Iterable[Section], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for section in sections:
        if section.rows:
            print()
            print_table(*section)

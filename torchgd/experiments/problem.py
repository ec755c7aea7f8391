"""The least-squares problem that `explain` draws and `race` solves: minimise J = ½ Σ (w·x + b − y)²."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.nn import Adaline
from torchgd.report.terminal import note
from torchgd.tables.features.encoding import feature_name
from torchgd.tables.notes import Notes
from torchgd.tables.read.column import Rows
from torchgd.tables.read.reading import read_table
from torchgd.tables.read.schema import Reading
from torchgd.tables.read.spelling import NameIndex
from torchgd.tables.read.table import listed
from torchgd.tables.train.examples import Examples, take
from torchgd.tables.train.options import Splitting
from torchgd.tables.train.splits import Splitter

START = -0.9  # of every weight, as in the worked examples
MAX_FEATURES = 2_000  # the curvature is a square matrix of them
MAX_CELLS = 50_000_000


class Curvatures(NamedTuple):
    """The Hessian's eigenvalues from the least to L, and its eigenvectors, without those along which J is flat."""

    values: NDArray[np.float64]
    directions: NDArray[np.float64]


@dataclass
class LeastSquaresProblem:
    """Rows in float64, and what to call them.

    Attributes:
        y: ±1 for classes, and otherwise numbers.
        box: the range of (b, w₁, w₂, …) for a grid search.
        lr: the rate of a worked example.
    """

    name: str
    X: NDArray[np.float64]
    y: NDArray[np.float64]
    box: Sequence[tuple[float, float]]
    features: Sequence[str] = ()
    target: str = "y"
    classes: Sequence[str] = ()
    lr: float | None = None

    @property
    def start(self) -> NDArray[np.float64]:
        return np.full(1 + self.X.shape[1], START)

    def model(self, point: NDArray[np.float64] | None = None) -> Adaline:
        """A new model at the point (b, w₁, w₂, …), or at the start."""
        if point is None:
            point = self.start
        model = Adaline(self.X.shape[1], dtype=torch.float64)
        model.load_state_dict({"bias": torch.tensor(point[:1]), "weight": torch.tensor(point[None, 1:])})
        return model

    @cached_property
    def design(self) -> NDArray[np.float64]:
        """X behind a column of ones, which makes the bias a weight like any other."""
        return np.c_[np.ones(len(self.X)), self.X]

    @cached_property
    def curvatures(self) -> Curvatures:
        values, vectors = np.linalg.eigh(self.design.T @ self.design)
        curved = values > values[-1] * len(values) * 1e-15
        return Curvatures(values[curved], vectors[:, curved])


def worked_example(example: str) -> LeastSquaresProblem:
    """Both are from sadr0b0t's article on gradient descent and ADALINE (Habr, 2019)."""
    columns, y = {
        "one-feature": ([[1, 2, 6, 8, 10]], [-1, -1, 1, 1, 1]),
        "two-features": (
            [[2, 3, 1, 5, 10, 1, 6, 7, 10, 6, 7], [1, 1, 2, 2, 3, 5, 6, 6, 7, 8, 8]],
            [-1, -1, -1, -1, 1, -1, 1, 1, 1, 1, 1],
        ),
    }[example]
    box = [(-10.0, 10.0)] + [(-1.0, 1.0)] * len(columns)
    return LeastSquaresProblem(str(example), np.column_stack(columns).astype(float), np.array(y, float), box, lr=0.001)


def read_problem(
    file: Path,
    reading: Reading,
    columns: dict[str, Any],
    target: str | None,
    wanted: Sequence[str] | None = None,
    positive: str | None = None,
    most_drawn: int | None = None,
) -> LeastSquaresProblem:
    """The user's file, with numbers standardised so that one start and one box suit any data.

    Args:
        wanted: the columns to use as features; by default all.
        positive: the class to tell from the rest; by default the last.
        most_drawn: the problem is to be drawn, so keep about this many complete rows, of one or two features.
    """
    reading = replace(reading, names=[target] if target else [])
    with Notes().on(read_table(file, reading)) as table:
        examples = Examples.of(table, target, regression=False if positive else None, **columns)
        _keep_features(examples, wanted)
        rows = _rows_to_draw(examples, most_drawn) if most_drawn else examples.rows
        model, matrix = examples.prepare(rows)
    width = matrix.shape[1]
    if most_drawn and width > 2:
        raise ValueError(f"a picture has room for one or two features, and {file} gives {width:,}")
    if width > MAX_FEATURES or len(rows) * width > MAX_CELLS:
        raise ValueError(
            f"{file} gives {len(rows):,} rows of {width:,} features, and the limits are {MAX_FEATURES:,} "
            f"features and {MAX_CELLS:,} cells. Choose columns with --feature or --ignore"
        )
    X = take(matrix, rows)
    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, float)
    features = [feature_name(model.features, number) for number in range(width)]
    if table.matrix is not None:  # a LIBSVM file's features come as they are
        X = np.column_stack([_standardised(column) for column in X.T])

    y = examples.y[rows]
    target = examples.target.column or "y"
    classes = examples.target.classes
    if classes:
        y, classes = _signs(y, classes, positive)
    else:
        y = _standardised(y)
    if y.min() == y.max():
        raise ValueError(f"{file}: {target!r} is the same in all the rows that are used")
    task = "two classes" if classes else "a number (--positive takes it for classes)"
    note(f"{file}: {len(rows):,} of {len(table):,} rows are used, to predict {target!r} as {task}")
    note("Numbers are standardised to a mean of 0 and a deviation of 1, and weights and losses are in those units")
    box = [(-2.0, 2.0)] * (1 + width)
    return LeastSquaresProblem(file.resolve().name, X, y, box, features, target, classes or ())


def _keep_features(examples: Examples, wanted: Sequence[str] | None) -> None:
    if not wanted:
        return
    chosen = list(map(examples.table.find, wanted))
    for name in chosen:
        if name not in examples.roles:
            raise ValueError(f"{name!r} is the target, and cannot be a feature too")
        if examples.roles[name].kind == "ignore":
            raise ValueError(f"{name!r} is left out ({examples.roles[name].reason}). --number takes it in")
    examples.roles = {name: examples.roles[name] for name in chosen}


def _rows_to_draw(examples: Examples, most: int) -> Rows:
    table = examples.table
    used = {name: role for name, role in examples.roles.items() if role.kind != "ignore"}
    numeric = [name for name, role in used.items() if role.kind in ("number", "date")]
    if len(used) > 2 or len(numeric) < len(used):
        choice = f"Choose with --feature among {listed(numeric)}" if numeric else "--number takes a column for numbers"
        raise ValueError(f"a picture needs one or two columns of numbers, not {listed([*used])}. {choice}")
    for name, role in used.items():
        values = (table.dates(name) if role.kind == "date" else table.numbers(name)).values
        missing = np.isnan(values[examples.rows])
        table.note(examples.rows[missing], "no number to draw, so the row is left out", name)
        examples.rows = examples.rows[~missing]
    if len(examples.rows) < 2:
        raise ValueError(f"{table.source} has fewer than two complete rows to draw")
    if len(examples.rows) <= most:
        return examples.rows
    rows, _ = Splitter(Splitting(holdout=1 - most / len(examples.rows)), examples, len(examples.rows))(examples)
    table.file_notes.add(table.source, f"the pictures use a sample of {len(rows):,} rows")
    return rows


def _standardised(values: np.ndarray) -> NDArray[np.float64]:
    centred = values - values.mean()
    centred /= np.abs(centred).max() or 1  # so that squares neither overflow nor vanish
    return centred / (centred.std() or 1)


def _signs(y: np.ndarray, classes: list[str], positive: str | None) -> tuple[NDArray[np.float64], list[str]]:
    """±1 for each row, and the names of −1 and +1."""
    name = classes[-1] if positive is None else NameIndex(classes).find(positive)
    if name is None:
        raise ValueError(f"--positive {positive!r} is none of the classes, which are {listed(classes)}")
    others = [other for other in classes if other != name]
    if len(others) > 1:
        note(f"{name!r} is told from the other {len(others):,} classes. --positive chooses the class")
    negative = others[0] if len(others) == 1 else "the rest"
    return np.where(y == classes.index(name), 1.0, -1.0), [negative, name]

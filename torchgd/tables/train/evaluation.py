"""Scoring a fitted model on held-out rows or on a file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torchgd.matrix.arrays import Features, Targets
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.read.schema import Reading
from torchgd.tables.read.table import Table
from torchgd.tables.scores.calibration import Calibration, cross_validated_log_probabilities
from torchgd.tables.scores.scoring import ClassScore, RegressionScore, Score
from torchgd.tables.train.examples import take


def score(
    model: TableModel, shards: Iterable[tuple[Features, Targets]], calibrations: Sequence[Calibration] = ()
) -> Score:
    """How well the model predicts the numbers or class indices of these (X, y).

    Args:
        calibrations: to use for each shard's rows in turn, in place of the model's own.
    """
    classes = model.target.classes
    calibrations = calibrations or ([model.calibration] if model.calibration else [])
    total: Any = ClassScore(classes) if classes else RegressionScore()
    for X, y in shards:
        for rows, scores in model.blocks(X):
            if classes:
                log_probabilities = cross_validated_log_probabilities(calibrations, scores, rows.start)
                total += ClassScore.of(classes, y[rows], scores, log_probabilities)
            else:
                total += RegressionScore.of(y[rows], scores[:, 0])
    return total


class LabelledFile:
    """The rows of a file of any size that have a target, encoded a part at a time. They can be read once.

    The first part is encoded at once, so that a file that does not suit the model fails before any long work.
    """

    def __init__(self, model: TableModel, file: Path | Table, reading: Reading, notes: Notes) -> None:
        self.rows_read = 0
        self._parts = self._encoded(model, file, reading, notes)
        self._first = next(self._parts)

    def _encoded(
        self, model: TableModel, file: Path | Table, reading: Reading, notes: Notes
    ) -> Iterator[tuple[Features, Targets]]:
        opened = [file] if isinstance(file, Table) else model.open(file, reading, labelled=True)
        with notes.on(next(iter(opened))):
            for table in model.read_parts(opened, labelled=True):
                X, (y, rows) = model.matrix(table), model.target.read(table)
                self.rows_read += len(table)
                yield take(X, rows), y[rows]

    def __iter__(self) -> Iterator[tuple[Features, Targets]]:
        return chain([self._first], self._parts)


def figures(model: TableModel, score: Score, guess: float | None = None) -> dict[str, Any]:
    """What --json prints of a score; nothing if it has no rows. The baseline always says `guess`."""
    if not score.rows:
        return {}
    return score.figures(guess, model.calibration) if isinstance(score, ClassScore) else score.figures(guess)


def score_title(rows: int, test: Path | None = None) -> str:
    return f"Score on the {rows:,} rows of {test.name}" if test else f"Score on {rows:,} held-out rows"

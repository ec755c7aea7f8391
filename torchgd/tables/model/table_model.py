"""The model that the command line trains: an estimator, with what it needs to read a user's file."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchgd.matrix.arrays import Features, Floats, Indices, Targets, Vector, row_view
from torchgd.tables.features.encoders import Feature, Indexed, build_features, columns_of, describe_features, width_of
from torchgd.tables.features.encoding import encode, encode_record
from torchgd.tables.features.target import Target
from torchgd.tables.messages import option
from torchgd.tables.model.predictor import Predictor
from torchgd.tables.notes import speaking_python, warn
from torchgd.tables.read.frames import SOURCE, table_of
from torchgd.tables.read.reading import open_file
from torchgd.tables.read.schema import DEFAULTS, Reading
from torchgd.tables.read.table import Table
from torchgd.tables.scores.calibration import Calibration
from torchgd.tables.sniff.later import read_later

BLOCK_CELLS = 2**20  # scored at a time


@dataclass(eq=False, repr=False)
class TableModel:
    """Predicts from a user's columns as they are. Several threads may call it at once.

    Its methods take a record (a dict), a list of records, a dict of columns, a pandas, polars or Arrow table, or a
    file's path with any of `Reading`'s options. They warn of cells that they cannot use.

    Attributes:
        features: how the columns become the estimator's input, in order.
        width: None if the training file named its columns; or else how many it had, as they then go by position.
        predictor: fitted to numbers, or to indices into the target's classes.
        calibration: turns a classifier's scores into probabilities.
        means: of the estimator's inputs in the training rows.
        training: the settings that it was trained with.
        report: what `train --json` prints. It is not saved.
    """

    features: list[Feature]
    target: Target
    width: int | None
    predictor: Predictor | None = None
    calibration: Calibration | None = None
    means: Floats | None = None
    training: dict[str, Any] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        kind = self.predictor.name if self.predictor else "not fitted"
        return f"TableModel({kind}, target={self.target.column!r}, {width_of(self.features):,} features)"

    def describe(self) -> dict[str, Any]:
        """The model as plain data, as a file holds it."""
        return {
            "type": "table",
            "features": describe_features(self.features),
            "target": asdict(self.target),
            "width": self.width,
            "estimator": self.predictor and self.predictor.content,
            "calibration": self.calibration and asdict(self.calibration),
            "means": self.means,
            "training": self.training,
        }

    @classmethod
    def build(cls, content: dict[str, Any], **more: Any) -> Self:
        """The reverse of `describe`. Version 1 has no calibration, means or training."""
        model = cls(build_features(content["features"]), Target(**content["target"]), content["width"], **more)
        model.means = content.get("means")
        model.training = content.get("training", {})
        if content["estimator"]:
            model.predictor = Predictor(content["estimator"])
            saved = content.get("calibration")
            model.calibration = Calibration(**saved) if saved else model.predictor.own_calibration()
        return model

    @property
    def fitted(self) -> Predictor:
        """`predictor`, which is None only during training."""
        assert self.predictor
        return self.predictor

    @property
    def estimator(self) -> Any:
        """The estimator itself, which takes the encoded rows of `matrix`."""
        return self.fitted.estimator

    @cached_property
    def classes_(self) -> NDArray[Any]:
        """The labels, in the order of the columns of `predict_proba` and `decision_function`."""
        if self.target.classes is None:
            raise AttributeError("a model that predicts a number has no classes_")
        return self.target.labels

    @property
    def dtype(self) -> type[np.floating]:
        """A predicted number may need many digits. A class needs few, unless the features are not standardised."""
        first = self.features[0]
        needs_float64 = isinstance(first, Indexed) and first.needs_float64
        return np.float64 if self.target.classes is None or needs_float64 else np.float32

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs."""
        return columns_of(self.features)

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Each feature, with its columns of the matrix."""
        start = 0
        for feature in self.features:
            yield feature, slice(start, start + feature.width)
            start += feature.width

    def class_sizes(self, y: Targets) -> Indices:
        """How many of these rows each class has. A regression's rows count as one class."""
        return np.bincount(y, minlength=len(self.target.classes)) if self.target.classes else np.array([len(y)])

    def read(self, path: str | os.PathLike[str], reading: Reading | None = None) -> Table:
        """Read a file, helped by knowing which columns it should have."""
        (table,) = self.read_parts(self.open(path, reading, whole=True))
        return table

    def open(
        self, path: str | os.PathLike[str], reading: Reading | None = None, whole: bool = False, labelled: bool = False
    ) -> Iterable[Table]:
        """As `open_file`, with the same help. Unless the rows are `labelled`, to be scored, every record stays."""
        inputs = self.inputs
        labels = None
        if len(inputs) == 1:
            labels = self.target.classes or []
        names = [*inputs, self.target.column]
        reading = replace(reading or DEFAULTS, names=names, labels=labels, every_record=not labelled)
        return open_file(path, reading, whole)

    def read_parts(self, tables: Iterable[Table], labelled: bool = False) -> Iterator[Table]:
        """Check an opened file, settle what the model leaves open about it, and give its batches for `matrix`."""
        return read_later(tables, self.features, self.target, self.width, labelled)

    def predict(self, data: Any, **reading: Any) -> NDArray[Any]:
        """Each row's label or number; None or NaN for a row that is malformed."""
        scores = self._scores_of(data, reading)
        if self.target.classes is None:
            return scores[:, 0]
        labels = self.classes_[scores.argmax(1)]
        malformed = np.isnan(scores[:, 0])
        return np.where(malformed, np.array(None), labels) if malformed.any() else labels

    def decision_function(self, data: Any, **reading: Any) -> Vector:
        """The scores (rows, classes), of which the largest wins. For two classes (rows,): above 0 is `classes_[1]`."""
        self.require_classes("decision_function")
        scores = self._scores_of(data, reading)
        return (scores[:, 1] - scores[:, 0]) / 2 if scores.shape[1] == 2 else scores

    def predict_proba(self, data: Any, **reading: Any) -> Vector:
        """Each class's probability, as (rows, classes)."""
        calibration = self.calibration
        if calibration is None:
            with speaking_python():
                calibration = self.require_calibration("predict_proba")
        return np.exp(calibration.log_probabilities(self._scores_of(data, reading)))

    def require_classes(self, asked: str) -> None:
        if self.target.classes is None:
            raise ValueError(asked + " is for classes, and this model predicts a number")

    def require_calibration(self, asked: str) -> Calibration:
        self.require_classes(asked)
        if self.calibration is None:
            cause = "was trained with no rows held out" if self.training else "was saved by torchgd 0.1"
            raise ValueError(
                f"this model has no calibration, and so no probabilities: it {cause}. Train it again with some rows "
                "held out, or with " + option("model", "logistic")
            )
        return self.calibration

    def _scores_of(self, data: Any, reading: dict[str, Any]) -> Vector:
        """A single record is encoded directly if it can be. Anything else becomes a table first."""
        record = data[0] if isinstance(data, list) and len(data) == 1 else data
        if isinstance(record, Mapping) and not reading:
            cells = {str(name): cell for name, cell in record.items()}
            if encoded := encode_record(self.features, cells, self.dtype):
                row, remarks = encoded
                for column, remark in remarks:
                    warn(f"{SOURCE}, row 0, column {column!r}: {remark}", stacklevel=3)
                return self.scores(row)
        with speaking_python(stacklevel=4) as notes:
            (table,) = self._opened(data, Reading(**reading))
            if not len(table):
                return np.empty((0, len(self.target.classes) if self.target.classes else 1))
            with notes.on(table):
                (table,) = self.read_parts([table])
                scores = self.scores(self.matrix(table))
        scores[table.broken] = np.nan
        return scores

    def _opened(self, data: object, reading: Reading) -> Iterable[Table]:
        if isinstance(data, str | os.PathLike):
            return self.open(data, reading, whole=True)
        inputs = self.inputs
        if isinstance(data, Mapping):
            # A record's list of numbers, such as an embedding, would otherwise be taken for a column.
            lists = (cell for name, cell in data.items() if f"{name}[0]" in inputs and isinstance(cell, Collection))
            if any(isinstance(next(iter(cell), None), Real) for cell in lists):
                data = [data]
        return [table_of(data, reading, inputs)]

    def matrix(self, table: Table) -> Features:
        """The estimator's input, for a table from `read` or `read_parts`."""
        return encode(self.features, table, self.dtype)

    def blocks(self, X: Features) -> Iterator[tuple[slice, Vector]]:
        """The scores of some rows at a time, so that many classes take little memory."""
        columns = len(self.target.classes) if self.target.classes else 1
        if self.fitted.needs_dense:
            columns = max(columns, X.shape[1])
        step = max(1, BLOCK_CELLS // columns)
        for start in range(0, X.shape[0], step):
            stop = min(start + step, X.shape[0])
            yield slice(start, stop), self._by_class(self.fitted.scores(row_view(X, start, stop)))

    def _by_class(self, scores: Vector) -> Vector:
        """The estimator's scores, with a column for each of the target's classes. Two classes' are −z and z."""
        if self.target.classes is None:
            return scores
        if scores.shape[1] == 1:
            scores = np.array([-scores[:, 0], scores[:, 0]]).T
        if scores.shape[1] == len(self.target.classes):
            return scores
        # A split by group or time left some classes without a row to train on. They come last.
        filled = np.repeat(scores.min(1, keepdims=True) - 1, len(self.target.classes), axis=1)
        filled[:, self.fitted.attributes["classes_"]] = scores
        return filled

    def scores(self, X: Features) -> Vector:
        """A column for each class, of which the largest wins; or one with the predicted number."""
        blocks = [scores for _, scores in self.blocks(X)]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

"""Learning each column's features from the training rows, which may come a part at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchgd.tables.features.encoders import (
    Category,
    Date,
    Feature,
    HashedText,
    Indexed,
    Number,
    Text,
    term_counts,
    width_of,
)
from torchgd.tables.features.moments import Moments
from torchgd.tables.features.text import BUCKETS
from torchgd.tables.messages import joined, option
from torchgd.tables.read.column import Rows, in_groups
from torchgd.tables.read.libsvm import MAX_INDEX, has_long_values
from torchgd.tables.read.schema import Role
from torchgd.tables.read.spelling import MISSING, distinct_values, na_among_codes, value_key
from torchgd.tables.read.table import Table

MAX_VALUES = 500_000  # categories of a column, or terms of a text. The commonest are kept

# Each takes the parts of a file with `add`, and then gives its blocks of features with `features`.
Learner: TypeAlias = "_Numbers | _Categories | _Terms | _Buckets | _UsedIndices"


def learn_features(
    parts: Iterable[tuple[Table, Rows]],
    roles: Mapping[str, Role],
    spelling: str = "auto",
    hashed: bool = False,
    folds_punctuation: bool = True,
) -> list[Feature]:
    """The features of every column in use, from these rows alone.

    Args:
        hashed: count a text's terms in buckets. That is needed for more than one part.
        folds_punctuation: treat curly and straight marks alike.
    """
    learners: list[Learner] = []
    for table, rows in parts:
        learners = learners or _learners(table, roles, spelling, hashed, folds_punctuation)
        for learner in learners:
            learner.add(table, rows)
    places = {name: place for place, name in enumerate(roles)}
    features: list[Feature] = [feature for learner in learners for feature in learner.features()]
    features.sort(key=lambda feature: 0 if isinstance(feature, Indexed) else places[feature.column])
    if not width_of(features):
        raise ValueError(f"{table.source} has no column to learn from" + _why_none(roles))
    for feature in features:
        if isinstance(feature, Category | Text) and feature.width >= MAX_VALUES:
            kept = "categories" if isinstance(feature, Category) else "terms"
            message = f"column {feature.column!r} keeps only its {MAX_VALUES:,} commonest {kept}"
            table.file_notes.add(table.source, message)
    return features


def analyzers_for(role: Role) -> Sequence[str]:
    return ("words", "characters") if role.is_short else ("words",)


def unscaled(column: str, role: Role) -> Number:
    """The feature of a column of numbers or dates, before it has learned anything."""
    if role.kind == "date":
        return Date(column, "", 0, 1, False, role.convention, with_time=True)
    return Number(column, role.unit, 0, 1, False, role.convention, role.unit_rule)


def _why_none(roles: Mapping[str, Role]) -> str:
    if not roles:
        return ". Is " + option("separator") + " needed?"
    reasons = joined("", (f"; {name!r} is left out (" + role.reason + ")" for name, role in islice(roles.items(), 10)))
    return reasons + ". " + option("number") + ", " + option("category") + " or " + option("text") + " takes one in"


def _learners(table: Table, roles: Mapping[str, Role], spelling: str, hashed: bool, folds: bool) -> list[Learner]:
    if table.matrix is not None:
        return [_UsedIndices()]
    numbers = [unscaled(name, role) for name, role in roles.items() if role.kind in ("number", "date")]
    learners: list[Learner] = [_Numbers(numbers)]
    for name, role in roles.items():
        if role.kind == "category":
            learners.append(_Categories(name, spelling, folds))
        elif role.kind == "text":
            kind = _Buckets if hashed else _Terms
            learners += [kind(name, analyzer, folds) for analyzer in analyzers_for(role)]
    return learners


class _Numbers:
    """All the columns of numbers and dates. Short ones are measured together, since a wide table has thousands."""

    def __init__(self, features: list[Number]) -> None:
        self._features = features
        self._moments = [Moments()] * len(features)
        self._rows = 0

    def add(self, table: Table, rows: Rows) -> None:
        table.parse_numbers(feature.column for feature in self._features if feature.kind == "number")
        found: list[Moments] = []
        for group in in_groups(self._features, len(table)):
            columns = [feature.read(table).values for feature in group]
            values = np.stack(columns) if len(columns) > 1 else columns[0][None]
            found += Moments.of_each(values if len(rows) == len(table) else values.take(rows, axis=1))
        self._moments = [before + new for before, new in zip(self._moments, found, strict=True)]
        self._rows += len(rows)

    def features(self) -> list[Number]:
        for feature, moments in zip(self._features, self._moments, strict=True):
            feature.mean, feature.scale = moments.centre_and_scale()
            if moments.is_constant:
                feature.scale = np.inf  # which makes the feature 0, so that no solver scales its rounding errors up
            feature.flags_missing = 0 < moments.count < self._rows
        return self._features


class _Categories:
    def __init__(self, column: str, spelling: str, folds: bool) -> None:
        self._column = column
        self._spelling = spelling
        self._folds = folds
        self._counts = Counter[str]()

    def add(self, table: Table, rows: Rows) -> None:
        if len(self._counts) > 2 * MAX_VALUES:  # what is common in the file is not rare in a fair sample of it
            self._counts = Counter(dict(self._counts.most_common(MAX_VALUES)))
        self._counts.update(table.levels(self._column).counts(rows))

    def features(self) -> list[Category]:
        counts = +self._counts
        kept = na_among_codes(counts) if self._spelling == "auto" else ()
        values = distinct_values(counts, self._spelling, kept, self._folds)
        if len(values) > MAX_VALUES:
            values = sorted(values, key=counts.__getitem__, reverse=True)[:MAX_VALUES]
        if not values or any(value_key(cell) in MISSING for cell in counts.keys() - values):
            values.append("")
        return [Category(self._column, values, folds_punctuation=self._folds)]


def _commonest(rows_with: NDArray[np.integer], rows: int) -> tuple[Rows, NDArray[np.float32]]:
    """The terms to keep, from the number of rows that have each; and their smoothed inverse document frequency."""
    kept = np.flatnonzero(rows_with)
    if len(kept) > MAX_VALUES:
        kept = np.sort(kept[np.argsort(-rows_with[kept], kind="stable")[:MAX_VALUES]])
    return kept, (np.log((1 + rows) / (1 + rows_with[kept])) + 1).astype(np.float32)


class _Terms:
    def __init__(self, column: str, analyzer: str, folds: bool) -> None:
        self._source = column, analyzer
        self._folds = folds

    def add(self, table: Table, rows: Rows) -> None:
        counts = term_counts(table, *self._source, hashed=False, folds_punctuation=self._folds)
        kept, idf = _commonest(counts.rows_with_each(rows), len(rows))
        self._feature = Text(*self._source, counts.terms.take(kept).to_pylist(), idf, folds_punctuation=self._folds)

    def features(self) -> list[Text]:
        return [self._feature]


class _Buckets:
    def __init__(self, column: str, analyzer: str, folds: bool) -> None:
        self._source = column, analyzer
        self._folds = folds
        self._rows = 0
        self._rows_with = np.zeros(BUCKETS, np.int64)
        self._names: dict[int, str] = {}

    def add(self, table: Table, rows: Rows) -> None:
        counts = term_counts(table, *self._source, hashed=True, folds_punctuation=self._folds)
        if not self._rows:  # the first part's terms name the buckets
            self._names = dict(zip(counts.buckets.tolist(), counts.terms.to_pylist(), strict=True))
        self._rows_with[counts.buckets] += counts.rows_with_each(rows)
        self._rows += len(rows)

    def features(self) -> list[HashedText]:
        kept, idf = _commonest(self._rows_with, self._rows)
        names = [self._names.get(bucket, "") for bucket in kept.tolist()]
        return [HashedText(*self._source, names, idf, kept.astype(np.int32), folds_punctuation=self._folds)]


class _UsedIndices:
    """A LIBSVM file's, in all of its rows."""

    def __init__(self) -> None:
        self._used = np.zeros(MAX_INDEX + 1, bool)  # pages that stay zero take no memory
        self._width = 0
        self._needs_float64 = False

    def add(self, table: Table, rows: Rows) -> None:
        matrix = cast(sparse.csr_matrix, table.matrix)
        lowest = matrix.indices.min(initial=matrix.shape[1])
        if not self._used[lowest : matrix.shape[1]].all():  # the first parts have often shown them all
            self._used[matrix.indices] = True
        self._width = max(self._width, matrix.shape[1])
        self._needs_float64 |= has_long_values(matrix)

    def features(self) -> list[Indexed]:
        return [Indexed(np.flatnonzero(self._used[: self._width]).astype(np.int32), self._needs_float64)]

"""Learning each column's features from the training rows, which may come a part at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

import numpy as np
import pyarrow.compute as pc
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
from torchgd.tables.features.roles import Role
from torchgd.tables.features.text import BUCKETS
from torchgd.tables.read.column import Rows
from torchgd.tables.read.libsvm import MAX_INDEX, has_long_values
from torchgd.tables.read.spelling import MISSING, distinct_values, na_among_codes, value_key
from torchgd.tables.read.table import Table

MAX_VALUES = 500_000  # categories of a column, or terms of a text. The commonest are kept
SHORT_TEXT = 300  # characters on average, below which words alone are too few and runs of characters help

# Each takes the parts of a file with `add`, and then gives one block of features with `feature`.
Learner: TypeAlias = "_Numbers | _Categories | _Terms | _Buckets | UsedIndices"


def learn_features(
    parts: Iterable[tuple[Table, Rows]],
    roles: Mapping[str, Role],
    spelling: str = "auto",
    hashed: bool = False,
    folds_punctuation: bool = True,
) -> list[Feature]:
    """The features of every column in use, from these rows alone. Each part must be a fair sample of the file.

    Args:
        hashed: count a text's terms in buckets. That is needed for more than one part.
        folds_punctuation: treat curly and straight marks alike.
    """
    learners: list[Learner] | None = None
    for table, rows in parts:
        learners = _learners(table, roles, spelling, hashed, folds_punctuation) if learners is None else learners
        for learner in learners:
            learner.add(table, rows)
    features = [learner.feature() for learner in learners or ()]
    if not width_of(features):
        left_out = "".join(f"; {name!r} is left out ({role.reason})" for name, role in list(roles.items())[:10])
        way_out = "--number, --category or --text takes one in" if roles else "Is --separator needed?"
        raise ValueError(f"{table.source} has no column to learn from{left_out}. {way_out}")
    for feature in features:
        if isinstance(feature, Category | Text) and feature.width >= MAX_VALUES:
            kept = "categories" if isinstance(feature, Category) else "terms"
            message = f"{table.source}: column {feature.column!r} keeps only its {MAX_VALUES:,} commonest {kept}"
            table.notes.extend([message] * (message not in table.notes))
    return features


def analyzers_for(table: Table, column: str) -> Sequence[str]:
    is_short = (pc.sum(pc.utf8_length(table.text(column))).as_py() or 0) < SHORT_TEXT * len(table)
    return ("words", "characters") if is_short else ("words",)


def _learners(table: Table, roles: Mapping[str, Role], spelling: str, hashed: bool, folds: bool) -> list[Learner]:
    learners: list[Learner] = [] if table.matrix is None else [UsedIndices()]
    for name, role in roles.items():
        if role.kind == "number":
            learners.append(_Numbers(Number(name, role.unit, 0, 1, False, unit_rule=role.unit_rule)))
        elif role.kind == "date":
            learners.append(_Numbers(Date(name, "", 0, 1, False, with_time=True)))
        elif role.kind == "category":
            learners.append(_Categories(name, spelling, folds))
        elif role.kind == "text":
            kind = _Buckets if hashed else _Terms
            learners += [kind(name, analyzer, folds) for analyzer in analyzers_for(table, name)]
    return learners


class _Numbers:
    def __init__(self, unscaled: Number) -> None:
        self._unscaled, self._moments, self._rows = unscaled, Moments(), 0
        self._convention: str | None = None

    def add(self, table: Table, rows: Rows) -> None:
        values, _, convention = self._unscaled.read(table)
        self._convention = convention or self._convention
        values = values if len(rows) == len(values) else values[rows]
        missing = np.isnan(values)
        self._moments += Moments.of(values[~missing] if missing.any() else values)
        self._rows += len(rows)

    def feature(self) -> Number:
        (mean, scale), gaps = self._moments.centre_and_scale(), 0 < self._moments.count < self._rows
        if self._moments.is_constant:
            scale = np.inf  # which makes the feature 0, so that no solver scales its rounding errors up
        return replace(self._unscaled, mean=mean, scale=scale, flags_missing=gaps, convention=self._convention)


class _Categories:
    def __init__(self, column: str, spelling: str, folds: bool) -> None:
        self._column, self._spelling, self._folds, self._counts = column, spelling, folds, Counter[str]()

    def add(self, table: Table, rows: Rows) -> None:
        if len(self._counts) > 2 * MAX_VALUES:  # what is common in the file is not rare in a fair sample of it
            self._counts = Counter(dict(self._counts.most_common(MAX_VALUES)))
        self._counts.update(table.levels(self._column).counts(rows))

    def feature(self) -> Category:
        counts = +self._counts
        kept = na_among_codes(counts) if self._spelling == "auto" else ()
        values = distinct_values(counts, self._spelling, kept, self._folds)
        if len(values) > MAX_VALUES:
            values = sorted(values, key=counts.__getitem__, reverse=True)[:MAX_VALUES]
        missing = any(value_key(cell) in MISSING for cell in counts.keys() - values)
        return Category(self._column, [*values, ""] if missing or not values else values, folds_punctuation=self._folds)


def _commonest(rows_with: NDArray[np.integer], rows: int) -> tuple[Rows, NDArray[np.float32]]:
    """The terms to keep, from the number of rows that have each; and their smoothed inverse document frequency."""
    kept = np.flatnonzero(rows_with)
    if len(kept) > MAX_VALUES:
        kept = np.sort(kept[np.argsort(-rows_with[kept], kind="stable")[:MAX_VALUES]])
    return kept, (np.log((1 + rows) / (1 + rows_with[kept])) + 1).astype(np.float32)


class _Terms:
    def __init__(self, column: str, analyzer: str, folds: bool) -> None:
        self._source, self._folds = (column, analyzer), folds

    def add(self, table: Table, rows: Rows) -> None:
        counts = term_counts(table, *self._source, hashed=False, folds_punctuation=self._folds)
        kept, idf = _commonest(counts.rows_with_each(rows), len(rows))
        self._feature = Text(*self._source, counts.terms.take(kept).to_pylist(), idf, folds_punctuation=self._folds)

    def feature(self) -> Text:
        return self._feature


class _Buckets:
    def __init__(self, column: str, analyzer: str, folds: bool) -> None:
        self._source, self._folds = (column, analyzer), folds
        self._rows, self._rows_with = 0, np.zeros(BUCKETS, np.int64)
        self._names: dict[int, str] = {}

    def add(self, table: Table, rows: Rows) -> None:
        counts = term_counts(table, *self._source, hashed=True, folds_punctuation=self._folds)
        if not self._rows:  # the first part's terms name the buckets
            self._names = dict(zip(counts.buckets.tolist(), counts.terms.to_pylist(), strict=True))
        self._rows_with[counts.buckets] += counts.rows_with_each(rows)
        self._rows += len(rows)

    def feature(self) -> HashedText:
        kept, idf = _commonest(self._rows_with, self._rows)
        names = [self._names.get(bucket, "") for bucket in kept.tolist()]
        return HashedText(*self._source, names, idf, kept.astype(np.int32), folds_punctuation=self._folds)


class UsedIndices:
    """A LIBSVM file's, in all of its rows. The parts may be any."""

    def __init__(self) -> None:
        self._used, self._width = np.zeros(MAX_INDEX + 1, bool), 0  # pages that stay zero take no memory
        self._needs_float64 = False

    def add(self, table: Table, rows: Rows | None = None) -> None:
        matrix = cast(sparse.csr_matrix, table.matrix)
        self._used[matrix.indices] = True
        self._width = max(self._width, matrix.shape[1])
        self._needs_float64 |= has_long_values(matrix)

    def feature(self) -> Indexed:
        return Indexed(np.flatnonzero(self._used[: self._width]).astype(np.int32), self._needs_float64)

"""Learning each column's features from the training rows, which may come a part at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.data.features.encoders import (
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
from torchgd.data.features.moments import Moments
from torchgd.data.features.roles import Role
from torchgd.data.features.text import BUCKETS, buckets_of, in_buckets
from torchgd.data.readers.libsvm import MAX_INDEX
from torchgd.data.readers.spelling import MISSING, distinct_values, value_key
from torchgd.data.readers.table import Rows, Table

MAX_CATEGORIES = 10_000  # the commonest are kept
MAX_TERMS = 500_000
COUNTED = 10 * MAX_CATEGORIES  # spellings whose counts are carried from part to part
SHORT_TEXT = 300  # characters on average, below which words alone are too few and runs of characters help


def learn_features(
    parts: Iterable[tuple[Table, Rows]], roles: Mapping[str, Role], spelling: str = "auto", hashed: bool = False
) -> list[Feature]:
    """The features of every column in use, from these rows alone. Each part must be a fair sample of the file.

    Args:
        hashed: count a text's terms in buckets. That is needed for more than one part.
    """
    learners: list[Any] | None = None
    for table, rows in parts:
        learners = _learners(table, rows, roles, spelling, hashed) if learners is None else learners
        for learner in learners:
            learner.add(table, rows)
    features = [learner.feature() for learner in learners or ()]
    if not width_of(features):
        left_out = "".join(f"; {name!r} is left out ({role.reason})" for name, role in list(roles.items())[:10])
        way_out = "--number, --category or --text takes one in" if roles else "Is --separator needed?"
        raise ValueError(f"{table.source} has no column to learn from{left_out}. {way_out}")
    return features


def _learners(table: Table, rows: Rows, roles: Mapping[str, Role], spelling: str, hashed: bool) -> list[Any]:
    learners: list[Any] = [] if table.matrix is None else [UsedIndices()]
    for name, role in roles.items():
        if role.kind in ("number", "date"):
            learners.append(_Numbers(Number if role.kind == "number" else Date, name, role.unit))
        elif role.kind == "category":
            learners.append(_Categories(name, spelling))
        elif role.kind == "text":
            cells, codes = table.levels(name)
            short = pc.utf8_length(cells).to_numpy()[codes[rows]].sum() < SHORT_TEXT * len(rows)
            kind = _Buckets if hashed else _Terms
            learners += [kind(name, analyzer) for analyzer in ("words", "characters")[: 1 + short]]
    return learners


class _Numbers:
    def __init__(self, kind: type[Number], column: str, unit: str) -> None:
        self._plain, self._moments, self._rows = kind(column, unit, 0, 1, False), Moments(), 0

    def add(self, table: Table, rows: Rows) -> None:
        values = self._plain.read(table).values
        values = values if len(rows) == len(values) else values[rows]
        missing = np.isnan(values)
        self._moments += Moments.of(values[~missing] if missing.any() else values)
        self._rows += len(rows)

    def feature(self) -> Number:
        plain, moments = self._plain, self._moments
        return type(plain)(plain.column, plain.unit, *moments.centre_and_scale(), 0 < moments.count < self._rows)


class _Categories:
    def __init__(self, column: str, spelling: str) -> None:
        self._column, self._spelling, self._counts = column, spelling, Counter[str]()

    def add(self, table: Table, rows: Rows) -> None:
        if len(self._counts) > 2 * COUNTED:  # what is common in the file is not rare in a fair sample of it
            self._counts = Counter(dict(self._counts.most_common(COUNTED)))
        self._counts.update(table.levels(self._column).counts(rows))

    def feature(self) -> Category:
        counts = self._counts
        values = distinct_values(counts, self._spelling)
        if len(values) > MAX_CATEGORIES:
            values = sorted(values, key=counts.__getitem__, reverse=True)[:MAX_CATEGORIES]
        missing = any(count and value_key(cell) in MISSING for cell, count in counts.items())
        return Category(self._column, [*values, ""] if missing or not values else values)


def _commonest(rows_with: NDArray[Any], rows: int) -> tuple[Rows, NDArray[np.float32]]:
    """The terms to keep, from the number of rows that have each; and their smoothed inverse document frequency."""
    seen = np.flatnonzero(rows_with)
    kept = np.sort(seen[np.argsort(-rows_with[seen], kind="stable")[:MAX_TERMS]])
    return kept, (np.log((1 + rows) / (1 + rows_with[kept])) + 1).astype(np.float32)


class _Terms:
    def __init__(self, column: str, analyzer: str) -> None:
        self._source = column, analyzer

    def add(self, table: Table, rows: Rows) -> None:
        terms, counts = term_counts(table, *self._source)
        kept, idf = _commonest(np.bincount(counts[rows].indices, minlength=len(terms)), len(rows))
        self._feature = Text(*self._source, terms.take(kept).to_pylist(), idf)

    def feature(self) -> Text:
        return self._feature


class _Buckets:
    def __init__(self, column: str, analyzer: str) -> None:
        self._source, self._rows, self._rows_with = (column, analyzer), 0, np.zeros(BUCKETS, np.int64)
        self._names: dict[int, str] = {}

    def add(self, table: Table, rows: Rows) -> None:
        terms, counts = term_counts(table, *self._source)
        buckets, counts = buckets_of(terms), counts[rows]
        if not self._rows:  # each bucket is named after its commonest term in the first part
            rows_with = np.bincount(counts.indices, minlength=len(terms))
            order = np.argsort(rows_with, kind="stable")[np.count_nonzero(rows_with == 0) :]
            self._names = dict(zip(buckets[order].tolist(), terms.take(order).to_pylist(), strict=True))
        np.add.at(self._rows_with, in_buckets(counts, buckets, BUCKETS).indices, 1)
        self._rows += len(rows)

    def feature(self) -> HashedText:
        kept, idf = _commonest(self._rows_with, self._rows)
        names = [self._names.get(bucket, "") for bucket in kept.tolist()]
        return HashedText(*self._source, names, idf, kept.astype(np.int32))


class UsedIndices:
    """A LIBSVM file's, in all of its rows. The parts may be any."""

    def __init__(self) -> None:
        self._used, self._width = np.zeros(MAX_INDEX + 1, bool), 0  # pages that stay zero take no memory

    def add(self, table: Table, rows: Rows | None = None) -> None:
        from torchgd.data.compiled import mark_used

        mark_used(table.matrix.indices, self._used)
        self._width = max(self._width, table.matrix.shape[1])

    def feature(self) -> Indexed:
        return Indexed(np.flatnonzero(self._used[: self._width]).astype(np.int32))

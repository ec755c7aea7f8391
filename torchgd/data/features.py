"""Turning columns into features. Each kind learns from the training rows alone, and is plain data once it has."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.spelling import MISSING, distinct_values, places_in, value_key
from torchgd.data.table import Numbers, Rows, Table
from torchgd.data.text import Counts, count_terms

MAX_CATEGORIES = 10_000  # the commonest are kept
MAX_TERMS = 500_000
FARTHEST = 1e18  # standard deviations from the mean, whose square float32 still holds


class Slots(NamedTuple):
    """A block of features with at most one entry in each row: its value, at its index within the block."""

    indices: NDArray[np.int32] | int
    values: NDArray[Any]


@dataclass
class Number:
    """(x − mean) / scale. A missing cell takes the mean, and sets a second feature if `flags_missing`."""

    kind: ClassVar = "number"
    column: str
    unit: str
    mean: float
    scale: float
    flags_missing: bool

    @classmethod
    def learn(cls, table: Table, column: str, rows: Rows, unit: str = "") -> Self:
        values = cls(column, unit, 0, 1, False)._read(table).values
        values = values if len(rows) == len(values) else values[rows]
        missing = np.isnan(values)
        values = values[~missing] if missing.any() else values
        if not len(values):
            return cls(column, unit, 0.0, 1.0, False)
        low, high = values.min(), values.max()
        if low == high:  # where rounding would leave a tiny scale
            return cls(column, unit, float(low), float(abs(low) or 1), bool(missing.any()))
        size = max(-low, high)
        values = values / size  # so that squares neither overflow nor vanish
        mean = values.mean()
        values -= mean
        scale = np.sqrt(np.square(values, out=values).mean())
        return cls(column, unit, float(mean * size), float(scale * size), bool(missing.any()))

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def name(self, index: int) -> str:
        return f"{self.column} is missing" if index else self.column

    def _read(self, table: Table) -> Numbers:
        return table.numbers(self.column, self.unit)

    def encode(self, table: Table) -> Any:
        values, strays = self._read(table)
        missing = np.isnan(values)
        if len(strays) > 1 and missing.all():
            where, cell = table.where(strays[0], self.column), table.cell(strays[0], self.column)
            unit = f" in {self.unit}" if self.unit else ""
            raise ValueError(f"{where}: {cell} is not a {self.kind}{unit}, and nor is any other cell of the column")
        if len(strays):
            cell = table.cell(strays[0], self.column)
            table.note(strays, f"{cell} is not a {self.kind}, and is taken as missing", self.column)
        with np.errstate(over="ignore"):
            values = values - self.mean
            values /= self.scale
        values[missing] = 0
        if max(-values.min(), values.max()) > FARTHEST:
            row = int(np.abs(values).argmax())
            raise ValueError(f"{table.where(row, self.column)}: {table.cell(row, self.column)} is too large")
        if not self.flags_missing:
            return Slots(0, values)
        values[missing] = 1
        return Slots(missing.astype(np.int32), values)


class Date(Number):
    """The days since 1970 of a date, as a number."""

    kind: ClassVar = "date"

    def _read(self, table: Table) -> Numbers:
        return table.dates(self.column)


@dataclass
class Category:
    """One feature for each of `values`, where "" stands for a missing cell. Any other value sets none."""

    kind: ClassVar = "category"
    column: str
    values: list[str]

    @classmethod
    def learn(cls, table: Table, column: str, rows: Rows, spelling: str = "auto") -> Self:
        counts = table.levels(column).counts(rows)
        values = distinct_values(counts, spelling)
        if len(values) > MAX_CATEGORIES:
            values = sorted(values, key=counts.__getitem__, reverse=True)[:MAX_CATEGORIES]
        missing = any(count and value_key(cell) in MISSING for cell, count in counts.items())
        return cls(column, [*values, ""] if missing or not values else values)

    @property
    def width(self) -> int:
        return len(self.values)

    def name(self, index: int) -> str:
        return f"{self.column} = {self.values[index]}" if self.values[index] else f"{self.column} is missing"

    def encode(self, table: Table) -> Any:
        cells, codes = table.levels(self.column)
        spellings = cells.to_pylist()
        places = places_in(self.values, spellings)
        missing = [index for index in np.flatnonzero(places < 0) if value_key(spellings[index]) in MISSING]
        unseen = places < 0
        unseen[missing] = False
        if "" in self.values:
            places[missing] = self.values.index("")
        if unseen.any() and not table.is_training:
            rows = np.flatnonzero(unseen[codes])
            cell = table.cell(rows[0], self.column)
            table.note(rows, f"the model does not know {cell}, so it counts for no category", self.column)
        return Slots(np.maximum(places, 0)[codes], (places >= 0)[codes])


@dataclass
class Text:
    """TF-IDF of the analyzer's terms: (1 + ln count) · idf, and then each row scaled to length 1."""

    kind: ClassVar = "text"
    column: str
    analyzer: str
    terms: list[str]
    idf: NDArray[np.float32]

    @classmethod
    def learn(cls, table: Table, column: str, rows: Rows, analyzer: str) -> Self:
        terms, counts = _counts(table, column, analyzer)
        counts = counts[rows]
        rows_with = np.bincount(counts.indices, minlength=len(terms))
        kept = np.sort(np.argsort(-rows_with, kind="stable")[: min(MAX_TERMS, np.count_nonzero(rows_with))])
        idf = _weighting().fit(counts).idf_[kept] if len(kept) else np.empty(0)
        return cls(column, analyzer, terms.take(kept).to_pylist(), idf.astype(np.float32))

    @property
    def width(self) -> int:
        return len(self.terms)

    def name(self, index: int) -> str:
        """A run of characters has a star where its word goes on."""
        term = self.terms[index]
        return f'"{term}"' if self.analyzer == "words" else f'"*{term}*"'.replace("* ", "").replace(" *", "")

    def encode(self, table: Table) -> Any:
        terms, counts = _counts(table, self.column, self.analyzer)
        places = pc.index_in(terms, pa.array(self.terms, pa.string())).fill_null(-1).to_numpy()[counts.indices]
        if not self.terms:
            return sparse.csr_matrix((len(table), 0), dtype=np.float32)
        weighting = _weighting()
        weighting.idf_ = self.idf
        return weighting.transform(_moved(counts, places, self.width), copy=False)


@dataclass
class Indexed:
    """A LIBSVM file's features as they are: one for each index that it used, so that gaps cost no memory."""

    kind: ClassVar = "indexed"
    indices: NDArray[np.int32]

    @classmethod
    def learn(cls, table: Table) -> Self:
        return cls(np.sort(pc.unique(table.matrix.indices).to_numpy()).astype(np.int32))

    @property
    def width(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return f"feature {self.indices[index]}"

    def encode(self, table: Table) -> Any:
        matrix, first, last = table.matrix, int(self.indices[0]), int(self.indices[-1])

        def rows_with(entries: NDArray[np.bool_]) -> Rows:
            return np.unique(np.searchsorted(matrix.indptr, np.flatnonzero(entries), side="right") - 1)

        if first and len(below := rows_with(matrix.indices == 0)):
            raise ValueError(f"{table.where(below[0])}: has index 0, but the training file counted its features from 1")
        if not first and len(table) > 1 and matrix.indices.all() and matrix.shape[1] - 1 == last + 1:
            raise ValueError(f"{table.source} seems to count its features from 1, but the training file did from 0")
        places = np.zeros(max(last + 1, matrix.shape[1]), np.int32)  # pages that stay zero take no memory
        places[self.indices] = np.arange(1, self.width + 1)
        places = places[matrix.indices] - 1
        table.note(rows_with(places < 0), "indices that the training file never had are not used")
        return _moved(matrix, places, self.width)


Feature = Number | Category | Text | Indexed
KINDS: dict[str, type[Feature]] = {kind.kind: kind for kind in (Number, Date, Category, Text, Indexed)}


def width_of(features: Iterable[Feature]) -> int:
    return sum(feature.width for feature in features)


def _moved(matrix: Any, places: NDArray[np.int32], width: int) -> Any:
    """A CSR matrix with each entry moved to the column in `places`, or dropped where that is −1."""
    parts = matrix.data * (places >= 0), np.maximum(places, 0), matrix.indptr.copy()
    moved = sparse.csr_matrix(parts, (matrix.shape[0], width))
    moved.eliminate_zeros()
    moved.sort_indices()
    return moved


def _counts(table: Table, column: str, analyzer: str) -> Counts:
    return table.cached(("terms", column, analyzer), lambda: count_terms(table.levels(column), analyzer))


def _weighting() -> Any:
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer(sublinear_tf=True)

"""Turning columns into features. Each kind is plain data, which `learning` finds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.features.text import Counts, buckets_of, count_terms, in_buckets
from torchgd.data.readers.spelling import MISSING, places_in, value_key
from torchgd.data.readers.table import Numbers, Rows, Table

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

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def name(self, index: int) -> str:
        return f"{self.column} is missing" if index else self.column

    def read(self, table: Table) -> Numbers:
        return table.numbers(self.column, self.unit)

    def encode(self, table: Table) -> Any:
        values, strays = self.read(table)
        missing = np.isnan(values)
        words = table.found("words", strays, self.column)
        numbers = table.total(("numbers", self.column), len(values) - np.count_nonzero(missing))
        if table.is_last and words.count > 1 and not numbers:
            _, where, cell = words.first
            unit = f" in {self.unit}" if self.unit else ""
            raise ValueError(f"{where}: {cell} is not a {self.kind}{unit}, and nor is any other cell of the column")
        if len(strays):
            cell = table.cell(strays[0], self.column)
            table.note(strays, f"{cell} is not a {self.kind}, and is taken as missing", self.column, "stray")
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

    def read(self, table: Table) -> Numbers:
        return table.dates(self.column)


@dataclass
class Category:
    """One feature for each of `values`, where "" stands for a missing cell. Any other value sets none."""

    kind: ClassVar = "category"
    column: str
    values: list[str]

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
            table.note(rows, f"the model does not know {cell}, so it counts for no category", self.column, "unseen")
        return Slots(np.maximum(places, 0)[codes], (places >= 0)[codes])


@dataclass
class Text:
    """TF-IDF of the analyzer's terms: (1 + ln count) · idf, and then each row scaled to length 1."""

    kind: ClassVar = "text"
    column: str
    analyzer: str
    terms: list[str]
    idf: NDArray[np.float32]

    @property
    def width(self) -> int:
        return len(self.terms)

    def name(self, index: int) -> str:
        """A run of characters has a star where its word goes on."""
        term = self.terms[index]
        return f'"{term}"' if self.analyzer == "words" else f'"*{term}*"'.replace("* ", "").replace(" *", "")

    def encode(self, table: Table) -> Any:
        from sklearn.feature_extraction.text import TfidfTransformer

        if not self.terms:
            return sparse.csr_matrix((len(table), 0), dtype=np.float32)
        terms, counts = term_counts(table, self.column, self.analyzer)
        weighting = TfidfTransformer(sublinear_tf=True)
        weighting.idf_ = self.idf
        return weighting.transform(in_buckets(counts, self._places(terms), self.width).sorted_indices(), copy=False)

    def _places(self, terms: pa.Array) -> NDArray[np.int32]:
        return pc.index_in(terms, pa.array(self.terms, pa.string())).fill_null(-1).to_numpy()


@dataclass
class HashedText(Text):
    """The same, of the terms' hashes: one feature for each of `buckets`. `terms` has an example for each, or ""."""

    kind: ClassVar = "hashed text"
    buckets: NDArray[np.int32]

    def name(self, index: int) -> str:
        return super().name(index) if self.terms[index] else f"a rare term of {self.column}"

    def _places(self, terms: pa.Array) -> NDArray[np.int32]:
        return pc.index_in(buckets_of(terms), pa.array(self.buckets)).fill_null(-1).to_numpy()


@dataclass
class Indexed:
    """A LIBSVM file's features as they are: one for each index that it used, so that gaps cost no memory."""

    kind: ClassVar = "indexed"
    indices: NDArray[np.int32]

    @property
    def width(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return f"feature {self.indices[index]}"

    def encode(self, table: Table) -> Any:
        matrix, first, last = table.matrix, int(self.indices[0]), int(self.indices[-1])

        def rows_with(entries: NDArray[np.bool_]) -> Rows:
            return np.unique(np.searchsorted(matrix.indptr, np.flatnonzero(entries), side="right") - 1)

        lowest = matrix.indices.min(initial=last + 1)
        has_zero = not lowest
        if first and has_zero:
            where = table.where(rows_with(matrix.indices == 0)[0])
            raise ValueError(f"{where}: has index 0, but the training file counted its features from 1")
        # It does if its indices run from 1 at the lowest to just past the training file's.
        against = table.total("from 0", has_zero or matrix.shape[1] > last + 2)
        shifted = table.total("from 1", matrix.shape[1] == last + 2)
        if not first and table.is_last and shifted and not against and (table.part or len(table) > 1):
            raise ValueError(f"{table.source} seems to count its features from 1, but the training file did from 0")
        if last - first + 1 == self.width and first <= lowest and matrix.shape[1] <= last + 1:
            places = matrix.indices - np.int32(first)
        else:
            places = np.zeros(max(last + 1, matrix.shape[1]), np.int32)  # pages that stay zero take no memory
            places[self.indices] = np.arange(1, self.width + 1)
            places = places.take(matrix.indices) - 1
        values, shape = matrix.data, (len(table), self.width)
        if places.min(initial=0) >= 0 and values.all():
            return sparse.csr_matrix((values, places, matrix.indptr), shape)
        table.note(rows_with(places < 0), "indices that the training file never had are not used")
        known = sparse.csr_matrix((values * (places >= 0), np.maximum(places, 0), matrix.indptr.copy()), shape)
        known.eliminate_zeros()
        return known


Feature = Number | Category | Text | Indexed
KINDS: dict[str, type[Feature]] = {kind.kind: kind for kind in (Number, Date, Category, Text, HashedText, Indexed)}


def width_of(features: Iterable[Feature]) -> int:
    return sum(feature.width for feature in features)


def describe_features(features: Iterable[Feature]) -> list[dict[str, Any]]:
    return [{"kind": feature.kind, **vars(feature)} for feature in features]


def build_features(described: Iterable[dict[str, Any]]) -> list[Feature]:
    return [KINDS[fields.pop("kind")](**fields) for fields in described]


def term_counts(table: Table, column: str, analyzer: str) -> Counts:
    return table.cached(("terms", column, analyzer), lambda: count_terms(table.levels(column), analyzer))

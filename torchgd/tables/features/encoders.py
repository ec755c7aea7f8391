"""Turning columns into features. Each kind is plain data, which `learning` finds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchgd.tables.features.text import Counts, Pieces
from torchgd.tables.read.column import PLACEHOLDERS, Numbers, Rows
from torchgd.tables.read.dates import REAL_DAYS
from torchgd.tables.read.numbers import UnitRule
from torchgd.tables.read.spelling import MISSING, Vocabulary, is_whole_number, value_key
from torchgd.tables.read.table import Table

FARTHEST = 1e18  # standard deviations from the mean, whose square float32 still holds
UNKNOWN, ABSENT = -1, -2  # the index of a label that the model does not know, and of a missing cell
PLAIN_WHOLE = re.compile(r"-?[0-9]{1,15}")  # means the same with either decimal mark
Matrix = NDArray[np.floating] | sparse.csr_matrix


class Slots(NamedTuple):
    """A block of features with at most one entry in each row: its value, at its index within the block."""

    indices: NDArray[np.int32] | int
    values: NDArray[np.floating] | NDArray[np.bool_]


@dataclass
class Number:
    """(x − mean) / scale. A missing cell takes the mean, and sets a second feature if `flags_missing`.

    Attributes:
        unit, convention, unit_rule: how the training file wrote the column, as for `Table.numbers`.
    """

    kind: ClassVar = "number"
    column: str
    unit: str
    mean: float
    scale: float
    flags_missing: bool
    convention: str | None = None
    unit_rule: UnitRule = "optional"

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def name(self, index: int) -> str:
        return f"{self.column} is missing" if index else self.column

    def read(self, table: Table) -> Numbers:
        return table.numbers(self.column, self.unit, self.convention, self.unit_rule)

    def encode_cell(self, cell: object) -> tuple[int, float] | None:
        """The index and value of a Python cell's one entry; None unless the cell is plain, with nothing to note."""
        if isinstance(cell, np.integer | np.float64) or (isinstance(cell, str) and PLAIN_WHOLE.fullmatch(cell)):
            cell = float(cell)
        if cell is None or (isinstance(cell, float) and cell != cell):
            return self.width - 1, self.flags_missing
        if isinstance(cell, int | float) and self.kind == "number" and self.unit_rule != "required":
            return (0, value) if abs(value := (cell - self.mean) / self.scale) <= FARTHEST else None
        return None

    def encode(self, table: Table) -> Slots:
        values, strays, _ = self.read(table)
        missing = np.isnan(values)
        words = table.found("words", strays[:0] if self._are_placeholders(table, strays) else strays, self.column)
        numbers = table.total(("numbers", self.column), len(values) - np.count_nonzero(missing))
        if table.is_last and words.count > 1 and not numbers:
            _, where, cell = words.first
            unit = f" in {self.unit}" if self.unit else ""
            raise ValueError(f"{where}: {cell} is not a {self.kind}{unit}, and nor is any other cell of the column")
        table.note(strays, f"{{cell}} is not a {self.kind}, and is taken as missing", self.column)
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

    def _are_placeholders(self, table: Table, rows: Rows) -> bool:
        """Whether these cells are a few words such as "-", which may well be all that a later batch has."""
        if table.is_training or not len(rows):
            return False
        cells, codes = table.levels(self.column)
        words = cells.take(np.unique(codes[rows]))
        return len(words) <= PLACEHOLDERS and not re.search("[1-9]", "".join(words.to_pylist()))


@dataclass
class Date(Number):
    """A date as days since 1970: `with_time`, or else whole days. `convention` is the order of its fields."""

    kind: ClassVar = "date"
    with_time: bool = False

    def read(self, table: Table) -> Numbers:
        days, strays, order = table.dates(self.column, self.convention, self.with_time)
        unreal = self.with_time & ((days < REAL_DAYS[0]) | (days >= REAL_DAYS[1]))
        return Numbers(np.where(unreal, np.nan, days), np.union1d(strays, np.flatnonzero(unreal)), order)


@dataclass
class Category:
    """One feature for each of `values`, where "" stands for a missing cell. Any other value sets none.

    Attributes:
        folds_punctuation: whether curly and straight marks are alike. They are not in a model that lacks this setting.
    """

    kind: ClassVar = "category"
    column: str
    values: list[str]
    folds_punctuation: bool = False

    @property
    def width(self) -> int:
        return len(self.values)

    def name(self, index: int) -> str:
        return f"{self.column} = {self.values[index]}" if self.values[index] else f"{self.column} is missing"

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.values, self.folds_punctuation)

    def encode_cell(self, cell: object) -> tuple[int, float] | None:
        text, places = "" if cell is None else str(cell).strip(), self._vocabulary.places
        if text in places and (isinstance(cell, str) or text.lower() not in MISSING):
            return places[text], 1
        if text.lower() in MISSING and self._vocabulary.find([text])[0] == UNKNOWN:
            return places.get("", 0), "" in places
        return None

    def encode(self, table: Table) -> Slots:
        places = match_labels(table, self.column, self._vocabulary)
        places[places == ABSENT] = self._vocabulary.places.get("", ABSENT)
        codes = table.levels(self.column).codes
        if (places == UNKNOWN).any() and not table.is_training:
            rows = np.flatnonzero((places == UNKNOWN)[codes])
            table.note(rows, "the model does not know {cell}, so it counts for no category", self.column)
        return Slots(np.maximum(places, 0)[codes], (places >= 0)[codes])


def match_labels(table: Table, column: str, vocabulary: Vocabulary) -> NDArray[np.int32]:
    """Each distinct cell's index in the vocabulary, or UNKNOWN or ABSENT. Other spellings get a note."""
    levels, known = table.levels(column), vocabulary.known
    cells = levels.values.to_pylist()
    places, respelled = vocabulary.find(cells), np.zeros(len(cells), bool)
    for index, cell in enumerate(cells):
        if cell in vocabulary.places:
            continue
        if places[index] == UNKNOWN:
            places[index] = ABSENT if value_key(cell) in MISSING else UNKNOWN
        else:  # formats differ in how they write whole numbers and booleans, which is no news
            are_whole = is_whole_number(cell) and is_whole_number(known[places[index]])
            respelled[index] = not are_whole and cell.lower() not in ("true", "false")
    if respelled.any():
        rows = np.flatnonzero(respelled[levels.codes])
        hint = "; --spelling exact keeps such labels apart" if table.is_training else ""
        table.note(rows, f"{{cell}} is read as {known[places[levels.codes[rows[0]]]]!r}{hint}", column, "respelled")
    return places


@dataclass
class Text:
    """TF-IDF of the analyzer's terms: (1 + ln count) · idf, and then each row scaled to length 1.

    Attributes:
        folds_punctuation: as for a `Category`.
    """

    kind: ClassVar = "text"
    column: str
    analyzer: str
    terms: list[str]
    idf: NDArray[np.float32]
    folds_punctuation: bool = field(default=False, kw_only=True)

    @property
    def width(self) -> int:
        return len(self.terms)

    def name(self, index: int) -> str:
        """A run of characters has a star where its word goes on."""
        term = self.terms[index]
        return f'"{term}"' if self.analyzer == "words" else f'"*{term}*"'.replace("* ", "").replace(" *", "")

    def encode(self, table: Table) -> sparse.csr_matrix:
        counts = term_counts(table, self.column, self.analyzer, isinstance(self, HashedText), self.folds_punctuation)
        places = self._places(counts)  # which rise, since both lists of terms are sorted
        known, rows_with = counts.matrix[:, places >= 0], np.zeros(self.width + 1, np.int32)
        rows_with[1 + places[places >= 0]] = np.diff(known.indptr)
        values = np.log(known.data, out=known.data)
        values += 1
        values *= np.repeat(self.idf, rows_with[1:])
        # Turning columns into rows leaves each row's indices sorted, at less cost than a sort.
        matrix = sparse.csc_matrix((values, known.indices, rows_with.cumsum()), (len(table), self.width)).tocsr()
        sizes = np.diff(matrix.indptr)
        lengths = np.sqrt(np.add.reduceat(np.square(matrix.data), matrix.indptr[:-1][sizes > 0]))
        matrix.data /= np.repeat(lengths, sizes[sizes > 0])
        return matrix

    @cached_property
    def _indices(self) -> dict[str, int]:
        return dict(zip(self.terms, range(self.width), strict=True))

    def _places(self, counts: Counts) -> NDArray[np.int32]:
        return np.fromiter(map(self._indices.get, counts.terms.to_pylist(), repeat(-1)), np.int32)


@dataclass
class HashedText(Text):
    """The same, of the terms' hashes: one feature for each of `buckets`. `terms` has an example for each, or ""."""

    kind: ClassVar = "hashed text"
    buckets: NDArray[np.int32]

    def name(self, index: int) -> str:
        return super().name(index) if self.terms[index] else f"a rare term of {self.column}"

    def _places(self, counts: Counts) -> NDArray[np.int32]:
        places = np.searchsorted(self.buckets, counts.buckets).astype(np.int32)
        return np.where(np.append(self.buckets, -1)[places] == counts.buckets, places, np.int32(-1))


@dataclass
class Indexed:
    """A LIBSVM file's features as they are: one for each index that it used, so that gaps cost no memory.

    Attributes:
        needs_float64: whether the values have too many digits for float32, even to tell classes apart.
    """

    kind: ClassVar = "indexed"
    indices: NDArray[np.int32]
    needs_float64: bool = False

    @property
    def width(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return f"feature {self.indices[index]}"

    def encode(self, table: Table) -> sparse.csr_matrix:
        matrix, first, last = cast(sparse.csr_matrix, table.matrix), int(self.indices[0]), int(self.indices[-1])

        def rows_with(entries: NDArray[np.bool_]) -> Rows:
            return np.unique(np.searchsorted(matrix.indptr, np.flatnonzero(entries), side="right") - 1)

        lowest = matrix.indices.min(initial=last + 1)
        if first and not lowest:
            where = table.where(rows_with(matrix.indices == 0)[0])
            raise ValueError(f"{where}: has index 0, but the training file counted its features from 1")
        # A file counts from 1, unlike the training file, if it never uses 0 and ends one past the last known index.
        against = table.total("from 0", not lowest or matrix.shape[1] > last + 2)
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
    return [
        {"kind": feature.kind} | {field.name: getattr(feature, field.name) for field in fields(feature)}
        for feature in features
    ]


def build_features(described: Iterable[dict[str, Any]]) -> list[Feature]:
    return [KINDS[values.pop("kind")](**values) for values in described]


def term_counts(table: Table, column: str, analyzer: str, hashed: bool, folds_punctuation: bool = True) -> Counts:
    pieces = table.cached(("pieces", column), lambda: Pieces.of(table.text(column)))
    settings = analyzer, hashed, folds_punctuation
    return table.cached(("terms", column, settings), lambda: Counts(pieces, *settings))

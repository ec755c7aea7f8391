"""Turning columns into features. Each kind is plain data, which `learning` finds."""

import datetime
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from torchgd.tables.features.text import Counts, Pieces
from torchgd.tables.messages import option
from torchgd.tables.read.column import Numbers, Rows, in_groups
from torchgd.tables.read.dates import REAL_DAYS, parse_date, stored_day
from torchgd.tables.read.numbers import EITHER_WAY, UnitRule
from torchgd.tables.read.schema import Role
from torchgd.tables.read.spelling import ABSENT, UNKNOWN, Vocabulary
from torchgd.tables.read.table import Table, shown

FARTHEST = 1e18  # standard deviations from the mean, whose square float32 still holds
PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
NO_CATEGORY = "the model does not know {}, so it counts for no category"
RESPELLED = "{} is read as {!r}"
Matrix = NDArray[np.floating] | sparse.csr_matrix


class Slots(NamedTuple):
    """A block of features with at most one entry in each row: its value, at its index within the block."""

    indices: NDArray[np.int32] | int
    values: NDArray[np.floating] | NDArray[np.bool_]


@dataclass
class Number:
    """(x − mean) / scale. A missing cell takes the mean, and sets a second feature if `flags_missing`.

    Attributes:
        unit, convention, unit_rule: how the training file wrote the column, as in a `Role`.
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

    @property
    def role(self) -> Role:
        return Role(self.kind, unit=self.unit, unit_rule=self.unit_rule, convention=self.convention)

    def read(self, table: Table) -> Numbers:
        return table.numbers(self.column)

    def read_cell(self, cell: object) -> float | None:
        """The same for one of Python's values that is not missing. None if it takes a table to tell."""
        if self.unit_rule == "required":
            return None
        if isinstance(cell, (int, float, np.integer, np.floating)) and not isinstance(cell, np.timedelta64):
            return float(cell)
        if isinstance(cell, str) and PLAIN_NUMBER.fullmatch(cell):
            has_known_mark = self.convention == "." or (self.convention is None and not EITHER_WAY.match(cell))
            return float(cell) if has_known_mark or "." not in cell else None
        return None

    def encode_cell(self, cell: object, notes: list[tuple[str, str]]) -> tuple[int, float] | None:
        """The index and value of a Python cell's one entry; None if it takes a table to tell."""
        if cell is None or (isinstance(cell, float) and cell != cell):
            return self.width - 1, self.flags_missing
        value = self.read_cell(cell)
        if value is None:
            return None
        value = (value - self.mean) / self.scale
        return (0, value) if abs(value) <= FARTHEST else None


def encode_numbers(features: Sequence[Number], table: Table, dtype: DTypeLike) -> Iterator[Slots]:
    """Each one's block. Short columns are standardised together, since a wide table has thousands."""
    table.parse_numbers(feature.column for feature in features if feature.kind == "number")
    for group in in_groups(features, len(table)):
        values = np.empty((len(group), len(table)))
        with np.errstate(over="ignore"):
            for feature, own in zip(group, values, strict=True):
                numbers, strays = feature.read(table)
                table.note_cells(strays, feature.column, f"is not a {feature.kind}, and is taken as missing")
                np.subtract(numbers, feature.mean, out=own)
            missing = np.isnan(values)
            values /= np.array([feature.scale for feature in group])[:, None]
        values[missing] = 0
        if not max(-values.min(), values.max()) <= FARTHEST:
            index, row = divmod(int(np.abs(values).argmax()), len(table))
            column = group[index].column
            raise ValueError(f"{table.where(row, column)}: {table.cell(row, column)} is too large")
        for feature, own, gaps in zip(group, values.astype(dtype, copy=False), missing, strict=True):
            if feature.flags_missing:
                own[gaps] = 1
            yield Slots(gaps.astype(np.int32) if feature.flags_missing else 0, own)


@dataclass
class Date(Number):
    """A date as days since 1970: `with_time`, or else whole days. `convention` is the order of its fields."""

    kind: ClassVar = "date"
    with_time: bool = False

    def read(self, table: Table) -> Numbers:
        days, strays = table.dates(self.column, with_time=self.with_time)
        if not self.with_time:  # as in version 1, which took every year as it came
            return Numbers(days, strays)
        unreal = (days < REAL_DAYS[0]) | (days >= REAL_DAYS[1])
        return Numbers(np.where(unreal, np.nan, days), np.union1d(strays, np.flatnonzero(unreal)))

    def read_cell(self, cell: object) -> float | None:
        if isinstance(cell, np.datetime64):
            cell = cell.astype("M8[us]").item()
        if isinstance(cell, str):
            days = parse_date(cell.strip(), self.convention)
        elif isinstance(cell, datetime.date) and cell == cell:  # pandas' NaT is a date too
            days = stored_day(cell)
        else:
            return None
        return days if self.with_time and REAL_DAYS[0] <= days < REAL_DAYS[1] else None


@dataclass
class Category:
    """One feature for each of `values`, where "" stands for a missing cell. Any other value sets none.

    Attributes:
        folds_punctuation: whether curly and straight marks are alike. They are not in a model that lacks this setting.
    """

    kind: ClassVar = "category"
    role: ClassVar = Role("category")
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

    def encode_cell(self, cell: object, notes: list[tuple[str, str]]) -> tuple[int, float] | None:
        """As for a `Number`. `notes` gets the column's name with anything that the user should hear."""
        text = _as_text(cell)
        if text is None:
            return None
        place, is_respelled = self._vocabulary.match(text)
        if place == ABSENT:
            place = self._vocabulary.places.get("", ABSENT)
        elif place == UNKNOWN:
            notes.append((self.column, NO_CATEGORY.format(shown(text))))
        elif is_respelled:
            notes.append((self.column, RESPELLED.format(shown(text), self.values[place])))
        return (place, 1) if place >= 0 else (0, 0)

    def encode(self, table: Table) -> Slots:
        places = match_labels(table, self.column, self._vocabulary)
        places[places == ABSENT] = self._vocabulary.places.get("", ABSENT)
        codes = table.levels(self.column).codes
        if (places == UNKNOWN).any() and not table.schema.is_training:
            rows = np.flatnonzero((places == UNKNOWN)[codes])
            table.note(rows, NO_CATEGORY.format(table.cell(rows[0], self.column)), self.column, topic=NO_CATEGORY)
        return Slots(np.maximum(places, 0)[codes], (places >= 0)[codes])


def _as_text(cell: object) -> str | None:
    """One of Python's values as a column's `levels` would have it. None if it takes a table to tell."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, np.floating | np.bool_):
        cell = cell.item()
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell).lower() if isinstance(cell, int | np.integer) and not isinstance(cell, np.timedelta64) else None


def match_labels(table: Table, column: str, vocabulary: Vocabulary) -> NDArray[np.int32]:
    """Each distinct cell's index in the vocabulary, or UNKNOWN or ABSENT. Other spellings get a note."""
    cells, codes = table.levels(column)
    places, respelled = np.array(list(map(vocabulary.match, cells.to_pylist())), np.int32).T
    if respelled.any():
        rows = np.flatnonzero(respelled[codes])
        message = RESPELLED.format(table.cell(rows[0], column), vocabulary.known[places[codes[rows[0]]]])
        if table.schema.is_training:
            message += "; " + option("spelling", "exact") + " keeps such labels apart"
        table.note(rows, message, column, topic=RESPELLED)
    return places.copy()


@dataclass
class Text:
    """TF-IDF of the analyzer's terms: (1 + ln count) · idf, and then each row scaled to length 1.

    Attributes:
        folds_punctuation: as for a `Category`.
    """

    kind: ClassVar = "text"
    role: ClassVar = Role("text")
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
        known = counts.matrix[:, places >= 0]
        rows_with = np.zeros(self.width + 1, np.int32)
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
        matrix = cast(sparse.csr_matrix, table.matrix)
        first, last = int(self.indices[0]), int(self.indices[-1])

        def rows_with(entries: NDArray[np.bool_]) -> Rows:
            return np.unique(np.searchsorted(matrix.indptr, np.flatnonzero(entries), side="right") - 1)

        lowest = matrix.indices.min(initial=last + 1)
        if first and not lowest:
            where = table.where(rows_with(matrix.indices == 0)[0])
            raise ValueError(f"{where}: has index 0, but the training file counted its features from 1")
        if last - first + 1 == self.width and first <= lowest and matrix.shape[1] <= last + 1:
            places = matrix.indices - np.int32(first)
        else:
            places = np.zeros(max(last + 1, matrix.shape[1]), np.int32)  # pages that stay zero take no memory
            places[self.indices] = np.arange(1, self.width + 1)
            places = places.take(matrix.indices) - 1
        values = matrix.data
        shape = (len(table), self.width)
        if places.min(initial=0) >= 0 and (values != 0).all():
            return sparse.csr_matrix((values, places, matrix.indptr), shape)
        table.note(rows_with(places < 0), "indices that the training file never had are not used")
        known = sparse.csr_matrix((values * (places >= 0), np.maximum(places, 0), matrix.indptr.copy()), shape)
        known.eliminate_zeros()
        return known


Feature = Number | Category | Text | Indexed
KINDS: dict[str, type[Feature]] = {kind.kind: kind for kind in (Number, Date, Category, Text, HashedText, Indexed)}


def width_of(features: Iterable[Feature]) -> int:
    return sum(feature.width for feature in features)


def columns_of(features: Iterable[Feature]) -> list[str]:
    """Those that the features need."""
    return list(dict.fromkeys(feature.column for feature in features if not isinstance(feature, Indexed)))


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

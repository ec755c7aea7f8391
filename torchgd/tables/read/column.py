"""One column's cells, and what they would be as labels, numbers or dates. Each is worked out once, when asked for."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.runtime.parallel import kept, side_by_side
from torchgd.tables.read import numbers
from torchgd.tables.read.cells import (
    Mask,
    as_mask,
    filled_cells,
    has_character,
    is_text,
    is_word,
    may_begin_with_zeros,
    text_buffers,
    without_missing,
)
from torchgd.tables.read.dates import parse_dates, stored_days
from torchgd.tables.read.numbers import UnitRule
from torchgd.tables.read.spelling import ZERO_PADDED

Rows = NDArray[np.intp]
Floats = NDArray[np.float64]
T = TypeVar("T")
GROUP_CELLS = 2**16  # short columns are worked on together, in groups of so many cells, to save calls
SAMPLE_ROWS = 200
STRAY_SHARE = 0.05  # of a column's cells may be unlike the rest, and change nothing about what it is
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# A workbook's or a data frame's column of both numbers and text. Every cell has `text`, as it is shown.
MIXED = pa.struct({"text": pa.large_string(), "number": pa.float64()})


class Levels(NamedTuple):
    """A column as its distinct cells, trimmed, and each row's index among them. An empty cell is ""."""

    values: pa.Array
    codes: NDArray[np.int32]

    def counts(self, rows: Rows | slice = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.codes[rows], minlength=len(self.values))
        return dict(zip(self.values.to_pylist(), counts.tolist(), strict=True))


class Numbers(NamedTuple):
    """A column as finite numbers or NaN.

    Attributes:
        strays: the rows whose cell is neither a number nor missing.
    """

    values: Floats
    strays: Rows


class Evidence(NamedTuple):
    """What cells show about the convention that they are written in: a decimal mark, or an order of dates.

    Attributes:
        against: for each convention that is ruled out, the first row that only another can read.
        doubtful: the first row on whose value the remaining conventions differ.
    """

    against: dict[str, int]
    doubtful: int | None = None


class _Plain(NamedTuple):
    """Numbers as programs write them, and the one decimal mark that they may have."""

    numbers: Numbers
    mark: str | None = None


class _Written(NamedTuple):
    """Numbers as people write them: each distinct cell's value with either decimal mark, and its unit."""

    by_mark: dict[str, Floats]
    units: pa.DictionaryArray

    @classmethod
    def of(cls, cells: pa.Array) -> "_Written":
        digits, units = numbers.split_units(cells)
        by_mark = {mark: numbers.parse(digits, mark) for mark in numbers.MARKS}
        return cls(by_mark, units.fill_null("").dictionary_encode())

    def part(self, cells: slice) -> "_Written":
        return _Written({mark: values[cells] for mark, values in self.by_mark.items()}, self.units[cells])


class Column:
    """Text as it was written, or the typed cells of Parquet, a workbook or a data frame."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        self.cells = cells
        self.is_text = is_text(cells)
        self._is_mixed = not self.is_text and cells.type == MIXED
        self._is_duration = not self.is_text and pa.types.is_duration(cells.type)

    @kept
    def text(self) -> pa.ChunkedArray:
        if self._is_mixed:
            return pc.struct_field(self.cells, "text")
        return self.cells if self.is_text else self.cells.cast(pa.large_string())

    @kept
    def levels(self) -> Levels:
        if not len(self.cells):
            return Levels(pa.array([], pa.large_string()), np.empty(0, np.int32))
        # Cleaning after a first pass touches each distinct cell once, and not each row.
        raw = self.text.cast(pa.large_string()).dictionary_encode(null_encoding="encode").combine_chunks()
        cells = pc.utf8_trim_whitespace(raw.dictionary.fill_null(""))
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():  # Arrow composes accents only from version 26
            cells = pa.array([unicodedata.normalize("NFC", cell) for cell in cells.to_pylist()], cells.type)
        clean = cells.dictionary_encode()
        return Levels(clean.dictionary, clean.indices.to_numpy()[raw.indices.to_numpy()])

    def numbers(self, unit: str = "", mark: str | None = None, unit_rule: UnitRule = "optional") -> Numbers:
        """The cells as numbers in `unit`. Without a decimal `mark`, each cell is read with whichever fits it."""
        if self._is_mixed:
            stored = numbers.as_floats(self._stored)
            if unit == "%":  # a spreadsheet stores 25% as 0.25
                stored = np.where(as_mask(pc.ends_with(self.text, "%")), 100 * stored, stored)
            values, strays = self._typed_by_hand.numbers(unit, mark, unit_rule)
            return Numbers(np.where(np.isfinite(stored), stored, values), strays)
        if self._is_duration and unit in PER_SECOND:
            return _finite(self.numbers().values * PER_SECOND[unit] / PER_SECOND[self.cells.type.unit])
        if self._plain and (mark is None or self._plain.mark in (None, mark)):
            return self._plain.numbers
        if self._plain and self._mark_evidence.doubtful is not None:  # so each of its marks may group thousands
            values, strays = self._plain.numbers
            is_grouped = as_mask(pc.match_substring(self.text, self._plain.mark))
            return Numbers(np.where(is_grouped, np.rint(1000 * values), values), strays)
        by_mark, units = self._written
        values = by_mark[mark] if mark else np.where(np.isnan(by_mark["."]), by_mark[","], by_mark["."])
        factors = np.array([numbers.factor(written, unit, unit_rule) for written in units.dictionary.to_pylist()])
        return self._by_row(values * factors[units.indices.to_numpy()])

    def evidence(self, kind: str) -> Evidence:
        """About the decimal mark if `kind` is "number", or about the order if it is "date"."""
        return self._order_evidence if kind == "date" else self._mark_evidence

    @kept
    def _mark_evidence(self) -> Evidence:
        if self._is_mixed:
            return self._typed_by_hand._mark_evidence
        if not self._plain:
            return self._evidence(self._written.by_mark)
        mark = self._plain.mark
        if not mark:
            return Evidence({})
        first = (self.cells[0].as_py() or "").strip()
        if mark in first and not numbers.EITHER_WAY.match(first):  # as is usual
            return Evidence({numbers.OTHER_MARK[mark]: 0})
        if not has_character(self.cells, mark):
            return Evidence({})
        for end in (SAMPLE_ROWS, None):
            cells = pc.utf8_trim_whitespace(self.text[:end])
            marked = as_mask(pc.match_substring(cells, mark))
            proof = marked & ~as_mask(pc.match_substring_regex(cells, numbers.EITHER_WAY.pattern))
            if proof.any():
                return Evidence({numbers.OTHER_MARK[mark]: int(proof.argmax())})
        return Evidence({}, int(marked.argmax()))

    @property
    def has_plain_decimals(self) -> bool:
        """Whether it has only missing cells and numbers without a unit, of which the first has a fraction."""
        if not self._plain or self._is_duration or not len(self.cells):
            return False
        values, strays = self._plain.numbers
        return not len(strays) and values[0] % 1 > 0 and self._mark_evidence.doubtful is None

    @kept
    def units(self) -> Counter[str]:
        """How many distinct numbers have each unit or currency sign, or none ("")."""
        if self._plain:
            return Counter(["s" if self._is_duration else ""])
        if self.stores_dates:
            return Counter()
        by_mark, units = self._written
        return Counter(units.filter(np.isfinite(np.fmin(*by_mark.values()))).cast(pa.string()).to_pylist())

    @property
    def may_have_units(self) -> bool:
        """False for digits and punctuation alone, which is far quicker to find than `units`."""
        if not self.is_text:
            return self._is_mixed
        has_letters = any(text[ends[0] : ends[-1]].max(initial=0) > ord("9") for ends, text in text_buffers(self.cells))
        return has_letters or has_character(self.cells, "%")

    @property
    def usual_unit(self) -> str:
        """The unit that most numbers have, of those that have one."""
        return max(self.units.keys() - {""}, key=lambda unit: (self.units[unit], unit), default="")

    def is_mostly_numbers(self) -> bool:
        values, strays = self.numbers(self.usual_unit)
        return bool(np.count_nonzero(~np.isnan(values)) > len(strays))

    @property
    def stores_percentages(self) -> bool:
        """Whether it is a workbook's, with numbers that are shown as percentages."""
        return self._is_mixed and has_character(self.text.filter(self._stored.is_valid()), "%")

    @property
    def stores_dates(self) -> bool:
        """Whether its cells are typed as dates, or are all in ISO 8601."""
        return self._timestamps is not None

    def count(self, word: str) -> int:
        return int(as_mask(pc.equal(pc.utf8_trim_whitespace(self.text), word)).sum())

    @kept
    def is_zero_padded(self) -> bool:
        """Whether it has cells like 007, as only codes do. A rare one is a slip, unless it is as long as most."""
        rows, lengths = self.zero_padded()
        if not len(rows):
            return False
        filled = np.count_nonzero(filled_cells(self.text))
        return bool(len(rows) > STRAY_SHARE * filled or (lengths == self.usual_length).any())

    def zero_padded(self) -> tuple[Rows, NDArray[np.integer]]:
        """The rows with cells like 007, and the lengths of those."""
        if not self.is_text or not may_begin_with_zeros(self.cells):
            return np.empty(0, np.intp), np.empty(0, np.intp)
        cells = pc.utf8_trim_whitespace(self.text)
        rows = np.flatnonzero(as_mask(pc.starts_with(cells, "0")))
        rows = rows[as_mask(pc.match_substring_regex(cells.take(rows), ZERO_PADDED))]
        return rows, pc.binary_length(cells.take(rows)).to_numpy()

    @kept
    def usual_length(self) -> int:
        """That of over half of the filled cells, or 0 if there is none."""
        lengths = pc.binary_length(without_missing(self.text).drop_null()).to_numpy()
        counts = np.bincount(lengths, minlength=1)
        return int(counts.argmax()) if 2 * counts.max() > len(lengths) else 0

    def dates(self, order: str | None = None, with_time: bool = True) -> Numbers:
        """The cells as days since 1970. Without an `order`, each cell is read in whichever fits it."""
        if (stored := self._timestamps) is not None and (with_time or stored is self.cells):
            return _finite(stored_days(stored, with_time))
        by_order, time = self._written_dates
        days = by_order[order] if order else np.fmin.reduce(list(by_order.values()))
        return self._by_row(days + time if with_time else days)

    @kept
    def _order_evidence(self) -> Evidence:
        if self.stores_dates:
            return Evidence({})
        by_order, time = self._written_dates
        return self._evidence({order: days + time for order, days in by_order.items()})

    @kept
    def _written_dates(self) -> tuple[dict[str, Floats], Floats]:
        return parse_dates(self.levels.values)

    @kept
    def _timestamps(self) -> pa.ChunkedArray | None:
        """The quick way, for typed dates and for ISO 8601 as programs write it."""
        if pa.types.is_timestamp(self.cells.type) or pa.types.is_date(self.cells.type):
            return self.cells
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                self.text[:SAMPLE_ROWS].cast(pa.timestamp("us", zone))  # a cast is slow to fail
                return self.text.cast(pa.timestamp("us", zone))
        return None

    @kept
    def _plain(self) -> _Plain | None:
        """The quick way, for typed numbers and for numbers as programs write them."""
        if self._is_duration:
            return _Plain(_finite(numbers.as_floats(self.cells.cast(pa.int64()))))
        if self._is_mixed or pa.types.is_temporal(self.cells.type):
            return None
        if not self.is_text:
            return _Plain(_finite(numbers.as_floats(self.cells)))
        marks = [mark for mark in numbers.MARKS if has_character(self.cells, mark)]
        if len(marks) > 1:
            return None
        for prepare in (lambda cells: cells, without_missing):
            with suppress(pa.ArrowInvalid):
                for cells in map(prepare, (self.cells[:SAMPLE_ROWS], self.cells)):  # a cast is slow to fail
                    values = numbers.as_floats(pc.replace_substring(cells, ",", ".") if "," in marks else cells)
                return _Plain(_finite(values), *marks)
        return None

    @kept
    def _written(self) -> _Written:
        return _Written.of(self.levels.values)

    @property
    def _stored(self) -> pa.ChunkedArray:
        """The cells of a mixed column that are stored as numbers."""
        return pc.struct_field(self.cells, "number")

    @kept
    def _typed_by_hand(self) -> "Column":
        """The cells of a mixed column that are stored as text."""
        return Column(pc.if_else(self._stored.is_null(), self.text, None))

    def _evidence(self, readings: dict[str, Floats]) -> Evidence:
        """From each distinct cell's value in each convention."""
        codes = self.levels.codes
        readable = ~np.isnan(np.fmin.reduce(list(readings.values())))
        failures = {convention: readable & np.isnan(values) for convention, values in readings.items()}
        against = {convention: int(cells[codes].argmax()) for convention, cells in failures.items() if cells.any()}
        left = [values for convention, values in readings.items() if convention not in against]
        differ = np.max(left, 0) > np.min(left, 0) if left else np.zeros(0, bool)
        return Evidence(against, int(differ[codes].argmax()) if differ.any() else None)

    def _by_row(self, values: Floats) -> Numbers:
        """From the value of each distinct cell."""
        stray = ~np.isfinite(values) & self._is_filled
        codes = self.levels.codes
        return Numbers(np.where(stray, np.nan, values)[codes], np.flatnonzero(stray[codes]))

    @kept
    def _is_filled(self) -> Mask:
        return filled_cells(self.levels.values)


def in_groups(columns: Sequence[T], rows: int) -> Iterator[Sequence[T]]:
    size = max(1, GROUP_CELLS // max(1, rows))
    return (columns[start : start + size] for start in range(0, len(columns), size))


def parse_numbers(columns: Sequence[Column]) -> None:
    """Parse equally long columns ahead of their use: long ones side by side, and short ones many in one call."""
    waiting = [column for column in columns if column.is_text and "_plain" not in vars(column)]
    rows = len(waiting[0].cells) if waiting else 0
    if rows:
        side_by_side(lambda group, _: _parse_group(group), list(in_groups(waiting, rows)), rows * len(waiting))


def _parse_group(group: Sequence[Column]) -> None:
    """Arrow takes longer to compile a pattern than to match it against a short column."""
    likely = [column for column in group if not is_word(column.cells[0].as_py() or "")]
    if len(likely) > 1 and len({column.cells.type.id for column in likely}) == 1:
        chunks = [chunk for column in likely for chunk in column.cells.chunks]
        plain = Column(pa.chunked_array([pa.concat_arrays(chunks)]))._plain
        if plain and not len(plain.numbers.strays):
            for column, values in zip(likely, plain.numbers.values.reshape(len(likely), -1), strict=True):
                column._plain = _Plain(Numbers(values, plain.numbers.strays), plain.mark)
    others = [column for column in group if not column._plain]
    if len(others) > 1:
        written = _Written.of(pa.concat_arrays([column.levels.values for column in others]))
        start = 0
        for column in others:
            end = start + len(column.levels.values)
            column._written = written.part(slice(start, end))
            start = end


def _finite(values: Floats) -> Numbers:
    infinite = np.isinf(values)
    return Numbers(np.where(infinite, np.nan, values) if infinite.any() else values, np.flatnonzero(infinite))

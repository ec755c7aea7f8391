"""One column's cells, and what they would be as labels, numbers or dates. Each is worked out once, when asked for."""

import unicodedata
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.runtime.parallel import kept
from torchgd.tables.read import numbers
from torchgd.tables.read.dates import parse_dates, stored_days
from torchgd.tables.read.numbers import UnitRule
from torchgd.tables.read.spelling import MISSING, ZERO_PADDED

Rows = NDArray[np.intp]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
SAMPLE_ROWS = 200
STRAY_SHARE = 0.05  # of a column's cells may be unlike the rest, and change nothing about what it is
PLACEHOLDERS = 3  # different words, such as "-" or "unknown", may stand for a column's missing numbers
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
        convention: the decimal mark or the order of a date's fields, if anything has settled it.
    """

    values: Floats
    strays: Rows
    convention: str | None = None


class Evidence(NamedTuple):
    """What cells show about the convention that they are written in: a decimal mark, or an order of dates.

    Attributes:
        against: for each convention that is ruled out, the first row that only another can read.
        doubtful: the first row on whose value the remaining conventions differ.
    """

    against: dict[str, int]
    doubtful: int | None = None


class Column:
    """Text as it was written, or the typed cells of Parquet, a workbook or a data frame."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        self.cells = cells

    @kept
    def text(self) -> pa.ChunkedArray:
        if self.cells.type == MIXED:
            return pc.struct_field(self.cells, "text")
        return self.cells if is_text(self.cells) else self.cells.cast(pa.large_string())

    @kept
    def levels(self) -> Levels:
        # Cleaning after a first pass touches each distinct cell once, and not each row.
        raw = self.text.cast(pa.large_string()).dictionary_encode(null_encoding="encode").combine_chunks()
        cells = pc.utf8_trim_whitespace(raw.dictionary.fill_null(""))
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():  # Arrow composes accents only from version 26
            cells = pa.array([unicodedata.normalize("NFC", cell) for cell in cells.to_pylist()], cells.type)
        clean = cells.dictionary_encode()
        return Levels(clean.dictionary, clean.indices.to_numpy()[raw.indices.to_numpy()])

    def numbers(self, unit: str = "", mark: str | None = None, unit_rule: UnitRule = "optional") -> Numbers:
        """The cells as numbers in `unit`. Without a decimal `mark`, each cell is read with whichever fits it."""
        if self.cells.type == MIXED:
            stored = numbers.as_floats(self._stored)
            if unit == "%":  # a spreadsheet stores 25% as 0.25
                stored = np.where(as_mask(pc.ends_with(self.text, "%")), 100 * stored, stored)
            values, strays, _ = self._typed_by_hand.numbers(unit, mark, unit_rule)
            return Numbers(np.where(np.isfinite(stored), stored, values), strays)
        if pa.types.is_duration(self.cells.type) and unit in PER_SECOND:
            return _finite(self.numbers().values * PER_SECOND[unit] / PER_SECOND[self.cells.type.unit])
        if self._plain and (mark is None or self._plain.convention in (None, mark)):
            return self._plain
        by_mark, units = self._written
        values = by_mark[mark] if mark else np.where(np.isnan(by_mark["."]), by_mark[","], by_mark["."])
        factors = np.array([numbers.factor(written, unit, unit_rule) for written in units.dictionary.to_pylist()])
        return self._by_row(values * factors[units.indices.to_numpy()])

    @kept
    def mark_evidence(self) -> Evidence:
        if self.cells.type == MIXED:
            return self._typed_by_hand.mark_evidence
        if not self._plain:
            return self._evidence(self._written[0])
        if not (mark := self._plain.convention):
            return Evidence({})
        for cells in map(pc.utf8_trim_whitespace, (self.text[:end] for end in (SAMPLE_ROWS, None))):
            marked = as_mask(pc.match_substring(cells, mark))
            if (proof := marked & ~as_mask(pc.match_substring_regex(cells, numbers.EITHER_WAY))).any():
                return Evidence({numbers.OTHER_MARK[mark]: int(proof.argmax())})
        return Evidence({}, int(marked.argmax()))

    @kept
    def units(self) -> Counter[str]:
        """How many distinct numbers have each unit or currency sign, or none ("")."""
        if self._plain:
            return Counter(["s" if pa.types.is_duration(self.cells.type) else ""])
        if self._timestamps is not None:
            return Counter()
        by_mark, units = self._written
        return Counter(units.filter(np.isfinite(np.fmin(*by_mark.values()))).cast(pa.string()).to_pylist())

    @property
    def usual_unit(self) -> str:
        """The unit that most numbers have, of those that have one."""
        return max(self.units.keys() - {""}, key=lambda unit: (self.units[unit], unit), default="")

    def is_mostly_numbers(self) -> bool:
        values, strays, _ = self.numbers(self.usual_unit)
        return bool(np.count_nonzero(~np.isnan(values)) > len(strays))

    @property
    def stores_percentages(self) -> bool:
        """Whether it is a workbook's, with numbers that are shown as percentages."""
        return self.cells.type == MIXED and contains(self.text.filter(self._stored.is_valid()), "%")

    def count(self, word: str) -> int:
        return int(as_mask(pc.equal(pc.utf8_trim_whitespace(self.text), word)).sum())

    @kept
    def is_zero_padded(self) -> bool:
        """Whether it has cells like 007, as only codes do. A rare one is a slip, unless it is as long as most."""
        if not is_text(self.cells):
            return False
        cells = pc.utf8_trim_whitespace(self.text).drop_null()
        zeros = cells.filter(pc.starts_with(cells, "0"))
        if not len(padded := zeros.filter(pc.match_substring_regex(zeros, ZERO_PADDED))):
            return False
        as_long = pc.sum(pc.equal(pc.binary_length(cells), len(padded[0].as_py()))).as_py()
        return bool(len(padded) > STRAY_SHARE * len(cells) or 2 * as_long > len(cells))

    def dates(self, order: str | None = None, with_time: bool = True) -> Numbers:
        """The cells as days since 1970. Without an `order`, each cell is read in whichever fits it."""
        if (stored := self._timestamps) is not None and (with_time or stored is self.cells):
            return _finite(stored_days(stored, with_time))
        by_order, time = self._written_dates
        days = by_order[order] if order else np.fmin.reduce(list(by_order.values()))
        return self._by_row(days + time if with_time else days)

    @kept
    def order_evidence(self) -> Evidence:
        if self._timestamps is not None:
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
    def _plain(self) -> Numbers | None:
        """The quick way, for typed numbers and for numbers as programs write them, with the mark that they have."""
        if pa.types.is_duration(self.cells.type):
            return _finite(numbers.as_floats(self.cells.cast(pa.int64())))
        if self.cells.type == MIXED or pa.types.is_temporal(self.cells.type):
            return None
        if not is_text(self.cells):
            return _finite(numbers.as_floats(self.cells))
        marks = [mark for mark in numbers.MARKS if contains(self.cells, f"[{mark}]")]
        for prepare in (lambda cells: cells, _without_missing) if len(marks) < 2 else ():
            with suppress(pa.ArrowInvalid):
                for cells in map(prepare, (self.cells[:SAMPLE_ROWS], self.cells)):  # a cast is slow to fail
                    values = numbers.as_floats(pc.replace_substring(cells, ",", ".") if "," in marks else cells)
                return _finite(values, *marks)
        return None

    @kept
    def _written(self) -> tuple[dict[str, Floats], pa.DictionaryArray]:
        """Each distinct cell's value with either decimal mark, and its unit."""
        digits, units = numbers.split_units(self.levels.values)
        return {mark: numbers.parse(digits, mark) for mark in numbers.MARKS}, units.fill_null("").dictionary_encode()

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
        codes, readable = self.levels.codes, ~np.isnan(np.fmin.reduce(list(readings.values())))
        failures = {convention: readable & np.isnan(values) for convention, values in readings.items()}
        against = {convention: int(cells[codes].argmax()) for convention, cells in failures.items() if cells.any()}
        left = [values for convention, values in readings.items() if convention not in against]
        differ = np.max(left, 0) > np.min(left, 0) if left else np.zeros(0, bool)
        return Evidence(against, int(differ[codes].argmax()) if differ.any() else None)

    def _by_row(self, values: Floats) -> Numbers:
        """From the value of each distinct cell."""
        stray, codes = ~np.isfinite(values) & self._is_filled, self.levels.codes
        return Numbers(np.where(stray, np.nan, values)[codes], np.flatnonzero(stray[codes]))

    @kept
    def _is_filled(self) -> Mask:
        return as_mask(_without_missing(self.levels.values).is_valid())


def is_text(cells: pa.ChunkedArray) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def blank_cells(text: pa.ChunkedArray) -> Mask:
    return ~as_mask(pc.and_not(pc.not_equal(text, ""), pc.utf8_is_space(text)))


def contains(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Whether the cells' joined text has a match, which is far quicker to find than one in each cell."""
    for chunk in filter(len, cells.chunks):
        _, offsets, text = chunk.buffers()
        ends = np.frombuffer(offsets, f"i{4 if chunk.type == pa.string() else 8}", chunk.offset + len(chunk) + 1)
        joined = pa.Array.from_buffers(chunk.type, 1, [None, pa.py_buffer(ends[[chunk.offset, -1]]), text])
        if pc.match_substring_regex(joined, pattern)[0].as_py():
            return True
    return False


def as_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _without_missing(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)), None, cells)


def _finite(values: Floats, mark: str | None = None) -> Numbers:
    infinite = np.isinf(values)
    return Numbers(np.where(infinite, np.nan, values) if infinite.any() else values, np.flatnonzero(infinite), mark)

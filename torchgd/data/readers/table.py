"""The rows of a user's file, each with its place in the file, and the ways to read a column of them."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsInt, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.data.readers import numbers
from torchgd.data.readers.findings import Example, Finding, Findings
from torchgd.data.readers.spelling import MISSING, find_name

T = TypeVar("T")
Rows = NDArray[np.intp]
SAMPLE_ROWS = 200
LISTED = 40  # names in a message
_MISSING = pa.array(sorted(MISSING))


class Levels(NamedTuple):
    """A column as its distinct cells, trimmed, and each row's index among them. An empty cell is ""."""

    values: pa.Array
    codes: NDArray[np.int32]

    def counts(self, rows: Rows | slice = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.codes[rows], minlength=len(self.values))
        return dict(zip(self.values.to_pylist(), counts.tolist(), strict=True))


class Numbers(NamedTuple):
    """A column as finite numbers or NaN, and the rows whose cell is neither a number nor missing."""

    values: NDArray[np.float64]
    strays: Rows


@dataclass(eq=False)
class Table:
    """What `read_table` gives; or one of the parts of a file that `read_parts` does.

    Attributes:
        source: the file's name, for messages.
        columns: text as it was written, or a Parquet file's numbers.
        places: each row's line or row number from 1, or its file in a folder.
        place_word: what `places` counts.
        header: whether the file named its columns. If not, they are "1", "2", ...
        broken: the rows that could not be split into the columns. Their cells are empty.
        matrix: a LIBSVM file's features, as a SciPy CSR matrix with a column for each index from 0.
        separator: a CSV file's.
        decimal: the decimal mark, if the user named it.
        findings: about the whole file, from the parts that were read so far.
        part, is_last: this part's number, and whether none follows. What depends on every row is judged at the last.
        is_training: whether a model learns from it. Values that only its held-out rows have are then no news.
    """

    source: str
    columns: dict[str, pa.ChunkedArray]
    places: NDArray[Any]
    place_word: str = "line"
    header: bool = True
    broken: Rows = field(default_factory=lambda: np.empty(0, np.intp))
    matrix: Any = None
    separator: str | None = None
    decimal: str | None = None
    findings: Findings = field(default_factory=Findings)
    part: int = 0
    is_last: bool = True
    is_training: bool = False
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def notes(self) -> list[str]:
        """What the user should be told about how the file was read."""
        return self.findings.notes

    @property
    def is_whole(self) -> bool:
        return self.is_last and not self.part

    def filled_width(self) -> int:
        """The number of columns, not counting empty ones at the end."""
        columns = list(self.columns.values())
        while columns and is_blank(columns[-1]):
            columns.pop()
        return len(columns)

    def where(self, row: int, column: str | None = None) -> str:
        return f"{self.source}, {self.place_word} {self.places[row]}" + (f", column {column!r}" if column else "")

    def found(self, topic: Hashable, rows: Rows, column: str | None = None, text: str | None = None) -> Finding:
        """Add these rows to those of the file's other parts. The first is kept with `text`, or else with its cell."""
        finding = self.findings[topic, column]
        if len(rows):
            text = self.cell(rows[0], column) if text is None and column else text or ""
            finding.add(self.part, len(rows), Example(self.places[rows[0]], self.where(rows[0], column), text))
        return finding

    def total(self, topic: Hashable, count: SupportsInt) -> int:
        """A count of this part's, with those of the file's other parts."""
        self.findings[topic].add(self.part, int(count))
        return self.findings[topic].count

    def note(self, rows: Rows, message: str, column: str | None = None, topic: str = "") -> None:
        """Record something about these rows, if there are any. A message that quotes the first needs a `topic`."""
        if len(rows):
            self.found(topic or message, rows, column, message)
            self.findings.note((topic or message, column))

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its case and spacing."""
        if name in self.columns:
            return name
        found = self.cached(("name", name), lambda: find_name(name, self.columns))
        if found is None:
            hint = "" if self.header else ". It was read as having no header: if it has one, add --header"
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {listed([*self.columns])}{hint}")
        return found

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Parse a column once, however many models are fitted to its rows."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def cell(self, row: int, name: str) -> str:
        """A cell, shortened and quoted for a message."""
        value = self.columns[self.find(name)][row].as_py()
        text = "" if value is None else str(value).strip()
        return repr(text if len(text) <= LISTED else text[:LISTED] + "…")

    def levels(self, name: str) -> Levels:
        name = self.find(name)
        return self.cached(("levels", name), lambda: _levels(self.columns[name]))

    def numbers(self, name: str, unit: str = "") -> Numbers:
        """The column as numbers, which may have `unit` beside them.

        Raises:
            ValueError: nothing in the file shows whether 1.234 or 1,234 is over a thousand.
        """
        name = self.find(name)
        if (plain := self._plain_numbers(name)) is not None:
            return plain
        return self.cached(("numbers", name, unit), lambda: self._written_numbers(name, unit))

    def dates(self, name: str) -> Numbers:
        """The column as days since 1970."""
        cells, codes = self.levels(name)
        return self.cached(("dates", name), lambda: _by_row(numbers.parse_dates(cells), cells, codes))

    def has_numbers(self, name: str) -> bool:
        """False if no cell looks like a number, which the distinct cells show with no pass over the rows."""
        name = self.find(name)
        return self._plain_numbers(name) is not None or len(self._split(name)[0].drop_null()) > 0

    def unit(self, name: str) -> str:
        """The currency sign or unit that most of the column's numbers have, or ""."""
        name = self.find(name)
        if self._plain_numbers(name) is not None:
            return ""
        units = self._split(name)[1].drop_null().value_counts()
        return units[int(np.argmax(units.field("counts")))]["values"].as_py() if len(units) else ""

    def _plain_numbers(self, name: str) -> Numbers | None:
        """The quick way, for a column of numbers as programs write them."""

        def compute() -> Numbers | None:
            column = self.columns[name]
            if not is_text(column):
                return _finite(numbers.as_floats(column))
            usual = self.top_mark() or ("," if self.separator == ";" else ".")
            if usual == "." and "," not in self.findings.marks.get(name, ()):
                for prepare in (lambda cells: cells, _without_missing):
                    with suppress(pa.ArrowInvalid):
                        numbers.as_floats(prepare(column[:SAMPLE_ROWS]))  # a cast is slow to fail
                        values = numbers.as_floats(prepare(column))
                        if not self.is_whole and (fractions := values > np.floor(values)).any():
                            row = np.flatnonzero(fractions)[:1]  # if the points group thousands, any cell shows it
                            doubtful = re.match(numbers.EITHER_WAY, column[row[0]].as_py().strip())
                            self._hold_to(name, ".", row if doubtful else row[:0])
                        return _finite(values)
            return None

        return self.cached(("plain", name), compute)

    def _split(self, name: str) -> tuple[pa.Array, pa.Array]:
        return self.cached(("split", name), lambda: numbers.split_units(self.levels(name).values.cast(pa.string())))

    def _written_numbers(self, name: str, unit: str) -> Numbers:
        cells, codes = self.levels(name)
        digits, units = self._split(name)
        digits = pc.if_else(pc.is_in(units, pa.array(["", unit])), digits, None)
        evident = self.decimal or numbers.evident_mark(digits)
        earlier = min(self.findings.marks.get(name, ()), default=None)
        mark = evident or earlier or self.top_mark() or self._usual_mark(name, digits)
        if not self.is_whole:
            doubtful = pc.match_substring_regex(digits, numbers.EITHER_WAY).fill_null(False)
            rows = np.flatnonzero(doubtful.to_numpy(zero_copy_only=False)[codes])
            if evident or len(rows):
                self._hold_to(name, mark, rows)
        values = numbers.parse(digits, mark)
        if not self.decimal and np.isnan(values).any():  # 12,5 typed among 12.5s can mean one thing only
            values = np.where(np.isnan(values), numbers.parse(digits, numbers.OTHER_MARK[mark]), values)
        return _by_row(values, cells, codes)

    def top_mark(self) -> str | None:
        """The decimal mark that the user named, or that the file's first rows show."""
        if not self.findings.top_mark:
            texts = [column[:SAMPLE_ROWS] for column in self.columns.values() if is_text(column)]
            cells = pa.chunked_array([chunk.cast(pa.string()) for text in texts for chunk in text.chunks], pa.string())
            self.findings.top_mark.append(self.decimal or numbers.evident_mark(numbers.split_units(cells.unique())[0]))
        return self.findings.top_mark[0]

    def _hold_to(self, name: str, mark: str, rows: Rows) -> None:
        """Stop if the file's parts differ in a column's mark, and it has cells that read either way, as `rows` do."""
        doubt = self.found("either way", rows, name)
        (marks := self.findings.marks.setdefault(name, set())).add(mark)
        if len(marks) > 1 and doubt.count:
            raise _ambiguity(doubt.first.where, doubt.first.text, "the parts of the file do not agree")

    def _usual_mark(self, name: str, digits: pa.Array) -> str:
        """The point, unless files with this separator could well mean a cell the other way."""
        doubtful = pc.match_substring_regex(digits, numbers.EITHER_WAY)
        if self.separator != ";":
            doubtful = pc.and_(doubtful, pc.match_substring(digits, ","))
        # A few such cells among words are no reason to stop.
        mostly_numbers = 2 * digits.null_count <= len(digits) + 1
        if self.separator != "," and mostly_numbers and pc.any(doubtful).as_py():
            row = int(np.argmax(self.levels(name).codes == pc.index(doubtful, True).as_py()))
            raise _ambiguity(self.where(row, name), self.cell(row, name), "nothing in the file shows which")
        return "."


def _ambiguity(where: str, cell: str, reason: str) -> ValueError:
    return ValueError(
        f"{where}: {cell} may have decimals or thousands, and {reason}. Name the decimal mark: --decimal point or "
        "--decimal comma"
    )


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_blank(column: pa.ChunkedArray) -> bool:
    return is_text(column) and not pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()


def listed(names: Sequence[str], limit: int = LISTED) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:LISTED]) for name in names[:limit]) + more


def _levels(column: pa.ChunkedArray) -> Levels:
    raw = column.cast(pa.large_string()).dictionary_encode(null_encoding="encode").combine_chunks()
    # Trimming after the first pass touches each distinct cell once, and not each row.
    trimmed = pc.utf8_trim_whitespace(raw.dictionary.fill_null(""))
    clean = pc.utf8_normalize(trimmed, "NFC").dictionary_encode()
    return Levels(clean.dictionary, clean.indices.to_numpy()[raw.indices.to_numpy()])


def _without_missing(cells: Any) -> Any:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _MISSING), None, cells)


def _by_row(values: NDArray[np.float64], cells: pa.Array, codes: NDArray[np.int32]) -> Numbers:
    """From the value of each distinct cell."""
    stray = ~np.isfinite(values) & _without_missing(cells).is_valid().to_numpy(zero_copy_only=False)
    return Numbers(np.where(stray, np.nan, values)[codes], np.flatnonzero(stray[codes]))


def _finite(values: NDArray[np.float64]) -> Numbers:
    infinite = np.isinf(values)
    return Numbers(np.where(infinite, np.nan, values) if infinite.any() else values, np.flatnonzero(infinite))

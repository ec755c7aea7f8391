"""The rows of a user's file, each with its place in the file, and the conventions that its columns are read in."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, SupportsInt, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.tables.read.column import (
    SAMPLE_ROWS,
    Column,
    Evidence,
    Levels,
    Numbers,
    Rows,
    as_mask,
    blank_cells,
    is_text,
)
from torchgd.tables.read.dates import ORDERS
from torchgd.tables.read.findings import Example, Finding, Findings
from torchgd.tables.read.layout import DEFAULTS, Reading
from torchgd.tables.read.numbers import MARKS, UnitRule
from torchgd.tables.read.spelling import find_name

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

T = TypeVar("T")
LISTED = 40  # names in a message
SINGLE_QUOTES = (
    "The file's fields are in single quotation marks. Save it with double ones, as only those enclose a field"
)
# The option that names each convention.
DECIMAL_OPTIONS = {mark: f"--decimal {name}" for mark, name in MARKS.items()}
DATE_OPTIONS = {order: f"--dates {order}" for order in ORDERS}


@dataclass(eq=False)
class Table:
    """What `read_table` gives; or one of the parts of a file that `read_parts` does.

    Attributes:
        source: the file's name, for messages.
        columns: text as it was written, or typed cells.
        places: each row's line or row number from 1, or its file in a folder.
        place_word: what `places` counts.
        reading: the user's options.
        header: whether the file named its columns. If not, they are "1", "2", ...
        broken: the rows that could not be split into the columns. Their cells are empty.
        totals: the rows that add up others, if they were kept so that every record gets a prediction.
        matrix: a LIBSVM file's features, as a SciPy CSR matrix with a column for each index from 0.
        separator: a CSV file's.
        not_numbers: the columns that a typed file stores as text or as categories.
        has_nulls: whether the format marks missing cells itself, as Parquet and data frames do.
        index: the columns that hold a data frame's row labels.
        findings: about the whole file, from the parts that were read so far.
        part, is_last: this part's number, and whether none follows. What depends on every row is judged at the last.
        is_training: whether a model learns from it. Values that only its held-out rows have are then no news.
    """

    source: str
    columns: Mapping[str, pa.ChunkedArray]
    places: NDArray[Any]
    place_word: str = "line"
    reading: Reading = DEFAULTS
    header: bool = True
    broken: Rows = field(default_factory=lambda: np.empty(0, np.intp))
    totals: Rows = field(default_factory=lambda: np.empty(0, np.intp))
    matrix: "csr_matrix | None" = None
    separator: str | None = None
    not_numbers: Collection[str] = ()
    has_nulls: bool = False
    index: Collection[str] = ()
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
        while columns and is_text(columns[-1]) and blank_cells(columns[-1]).all():
            columns.pop()
        return len(columns)

    def row(self, row: int) -> list[str]:
        """A row of a table of text."""
        return [(cells[row].as_py() or "").strip() for cells in self.columns.values()]

    def empty_rows(self) -> Rows:
        """Those of a table of text."""
        empty = np.ones(len(self), bool)
        for cells in self.columns.values():
            if empty.all():
                empty = blank_cells(cells)
            elif empty.any():
                empty[empty] = blank_cells(cells.filter(empty))
        return np.flatnonzero(empty)

    def without(self, rows: Rows) -> Self:
        if not len(rows):
            return self
        keep = np.ones(len(self), bool)
        keep[rows] = False
        columns, moved = {name: cells.filter(keep) for name, cells in self.columns.items()}, np.cumsum(keep) - 1
        return replace(
            self, columns=columns, places=self.places[keep], broken=moved[self.broken], totals=moved[self.totals]
        )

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
        """Tell the user something about these rows, if there are any.

        Args:
            message: in which "{cell}" stands for the column's cell in the first of them.
            topic: joins the notes of a file's parts, if their messages differ.
        """
        if len(rows):
            text = message.replace("{cell}", self.cell(rows[0], column), 1) if column else message
            self.found(topic or message, rows, column, text)
            self.findings.note((topic or message, column))

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its case and spacing."""
        if name in self.columns:
            return name
        found = self.cached(("name", name), lambda: find_name(name, self.columns))
        if found is None:
            hint = "" if self.header else ". It was read as having no header: if it has one, add --header"
            if self.separator and len(self):
                top = [*self.columns, *self.row(0)]
                hint = f". {SINGLE_QUOTES}" if f"'{name}'".lower() in "".join(top).lower() else hint
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {listed([*self.columns])}{hint}")
        return found

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Parse a column once, however many models are fitted to its rows."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def cell(self, row: int, name: str) -> str:
        """A cell, shortened and quoted for a message."""
        text = (Column(self.columns[self.find(name)][row : row + 1]).text[0].as_py() or "").strip()
        return repr(text if len(text) <= LISTED else text[:LISTED] + "…")

    def column(self, name: str) -> Column:
        name = self.find(name)
        return self.cached(("column", name), lambda: Column(self.columns[name]))

    def text(self, name: str) -> pa.ChunkedArray:
        return self.column(name).text

    def levels(self, name: str) -> Levels:
        return self.column(name).levels

    def numbers(
        self, name: str, unit: str = "", decimal: str | None = None, unit_rule: UnitRule = "optional"
    ) -> Numbers:
        """The column as numbers.

        Args:
            unit, unit_rule: what may stand beside them.
            decimal: the mark that the model was trained with.

        Raises:
            ValueError: the column mixes decimal marks, or nothing shows whether 1.234 or 1,234 is over a thousand.
        """
        name, column = self.find(name), self.column(name)
        likely = partial(self._likely_mark, name, decimal)
        mark = self.reading.decimal or self._settle(name, DECIMAL_OPTIONS, column.mark_evidence, decimal, likely)
        if unit_rule == "required":
            self._require_unit(name, unit, mark)
        return column.numbers(unit, mark, unit_rule)._replace(convention=mark)

    def _require_unit(self, name: str, unit: str, mark: str | None) -> None:
        """Among percentages 0.25 may mean 25%, and among millions 500 may be no million."""
        column = self.column(name)
        bare = np.abs(np.where(as_mask(pc.match_substring(column.text, unit)), 0, column.numbers("", mark).values))
        if not (bare > 0).any():
            return
        written = np.abs(column.numbers(unit, mark).values[bare == 0])
        may_be_shares = np.nanmax(bare) <= 1 and (unit not in column.units or np.mean(written > 1) > 0.5)
        if unit != "%" or may_be_shares:
            row = int((bare > 0).argmax())
            raise ValueError(
                f"{self.where(row, name)}: {self.cell(row, name)} has no {unit} like the column's other numbers, so "
                f"its size is unclear. Write all of them with {unit}, or train on a file with none"
            )

    def dates(self, name: str, order: str | None = None, with_time: bool = True) -> Numbers:
        """The column as days since 1970. `order` is the one that the model was trained with.

        Raises:
            ValueError: the column mixes orders, or nothing shows which day 01/02/2024 is.
        """
        name, column = self.find(name), self.column(name)
        found = self.reading.dates or self._settle(name, DATE_OPTIONS, column.order_evidence, order, lambda: order)
        return column.dates(found, with_time)._replace(convention=found)

    def _settle(
        self,
        name: str,
        options: Mapping[str, str],
        evidence: Evidence,
        saved: str | None,
        likely: Callable[[], str | None],
    ) -> str | None:
        """The convention to read a column in: the one that its cells prove, or else the `likely` one.

        It is None if nothing settles it and no cell depends on it. The file's earlier parts count as evidence too.
        """
        against, assumed = self.findings.against.setdefault(name, {}), self.findings.assumed.setdefault(name, {})
        for convention, row in evidence.against.items():
            against.setdefault(convention, self._example(row, name))
        left = [convention for convention in options if convention not in against]
        if not left:
            first, *_, last = sorted(against[convention] for convention in options)
            fault = f"is not written like {first.text} ({self.place_word} {first.place}). Write them alike, or choose"
            raise ValueError(f"{last.where}: {last.text} {fault} with {' or '.join(options.values())}")
        guess = left[0] if len(left) == 1 else likely()
        chosen = guess if guess in left else None
        if evidence.doubtful is not None:
            assumed.setdefault(chosen, self._example(evidence.doubtful, name))
        for used, (_, where, cell) in assumed.items():
            if used not in left:
                reason = "the parts of the file do not agree" if used else "nothing in the file shows which"
                ways = " or ".join(options[way] for way in options if used or way in left)
                raise ValueError(f"{where}: {cell} can be read in several ways, and {reason}. Add {ways}")
        if saved and chosen and chosen != saved and (evidence.against or evidence.doubtful is not None):
            row = evidence.against.get(saved, evidence.doubtful or 0)
            message = f"written differently from the training file, so the column is read as with {options[chosen]}"
            self.note(np.array([row]), message, name)
        return chosen

    def _example(self, row: int, name: str) -> Example:
        return Example(self.places[row], self.where(row, name), self.cell(row, name))

    def _likely_mark(self, name: str, saved: str | None) -> str | None:
        """The decimal mark of a column whose own cells prove none."""
        doubtful = self.column(name).mark_evidence.doubtful
        if saved and doubtful is None:
            return saved
        # Where training settled the mark, only columns that had the same one then can show that it has changed.
        trained = self.findings.trained_marks
        shown = {mark for other, mark in self.top_marks().items() if not saved or trained.get(other) == saved}
        if shown:
            return shown.pop() if len(shown) == 1 else None
        if saved or doubtful is None:
            return saved
        # Files with decimal commas have semicolons or tabs between their fields.
        has_comma = "," in self.cell(doubtful, name)
        return "." if self.separator == "," or (self.separator != ";" and not has_comma) else None

    def top_marks(self) -> dict[str, str]:
        """The decimal mark of each column of numbers that proves one in the file's first rows."""
        if self.findings.top_marks is None:
            tops = {name: Column(cells[:SAMPLE_ROWS]) for name, cells in self.columns.items() if is_text(cells)}
            self.findings.top_marks = {
                name: mark
                for name, top in tops.items()
                for mark in MARKS
                if top.mark_evidence.against.keys() == MARKS.keys() - {mark} and top.is_mostly_numbers()
            }
        return self.findings.top_marks


def listed(names: Sequence[str], limit: int = LISTED) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:LISTED]) for name in names[:limit]) + more

"""A batch of a file's rows, whose columns are read as the file's schema says."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Generic, Self, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.tables.messages import joined, option
from torchgd.tables.read.cells import as_mask, blank_cells, is_text
from torchgd.tables.read.column import Column, Levels, Numbers, Rows, parse_numbers
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.schema import CONVENTIONS, FILE, Role, Schema
from torchgd.tables.read.spelling import NameIndex

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

T = TypeVar("T")
LISTED = 40  # names in a message, and characters of a cell
SINGLE_QUOTES = (
    "The file's fields are in single quotation marks. Save it with double ones, as only those enclose a field"
)


@dataclass(eq=False)
class Table:
    """One batch of a file's rows, or all of them.

    Attributes:
        columns: text as it was written, or typed cells.
        places: each row's line or row number.
        broken: the rows that could not be split into the columns. Their cells are empty.
        matrix: a LIBSVM file's features, as a SciPy CSR matrix with a column for each index from 0.
        file_notes: the notes on the whole file.
    """

    schema: Schema
    columns: Mapping[str, pa.ChunkedArray]
    places: NDArray[np.int64]
    broken: Rows = field(default_factory=lambda: np.empty(0, np.intp))
    matrix: "csr_matrix | None" = None
    file_notes: FileNotes = field(default_factory=FileNotes)
    _cache: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def source(self) -> str:
        return self.schema.source

    @property
    def notes(self) -> list[str]:
        """What the user should be told about how the file was read, so far."""
        return self.file_notes.messages()

    def with_schema(self, schema: Schema) -> Self:
        """The same cells, of which none is parsed again."""
        table = replace(self, schema=schema)
        table._cache = self._cache
        return table

    def without(self, rows: Rows) -> Self:
        if not len(rows):
            return self
        keep = np.ones(len(self), bool)
        keep[rows] = False
        columns = {name: cells.filter(keep) for name, cells in self.columns.items()}
        new_index = np.cumsum(keep) - 1
        return replace(self, columns=columns, places=self.places[keep], broken=new_index[self.broken])

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Parse a column once, however many models are fitted to its rows."""
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])

    def find(self, name: str) -> str:
        """The column that `name` means, whatever its case and spacing."""
        if name in self.columns:
            return name
        if found := self.cached(NameIndex, lambda: NameIndex(self.columns)).find(name):
            return found
        message = f"{self.source} has no column {name!r}. Its columns are {listed([*self.columns])}"
        if self.schema.separator and f"'{name}'".lower() in "".join([*self.columns, *self.row(0)]).lower():
            message += f". {SINGLE_QUOTES}"
        elif not self.schema.has_header:
            message += ". It was read as having no header: if it has one, add " + option("header", True)
        raise ValueError(message)

    def column(self, name: str) -> Column:
        if name not in self._cache:
            found = self.find(name)
            self._cache[name] = self.cached(found, lambda: Column(self.columns[found]))
        return cast(Column, self._cache[name])

    def text(self, name: str) -> pa.ChunkedArray:
        return self.column(name).text

    def levels(self, name: str) -> Levels:
        return self.column(name).levels

    def parse_numbers(self, names: Iterable[str]) -> None:
        """Get these columns ready for `numbers`, which is quicker for all at once."""
        parse_numbers([self.column(name) for name in names])

    def numbers(self, name: str, role: Role | None = None) -> Numbers:
        """The column as numbers, by its role in the schema unless another is given."""
        role = role or self.schema.roles[self.find(name)]
        if role.unit_rule == "required":
            self._require_unit(name, role)
        return self._read(name, role, partial(self.column(name).numbers, role.unit, unit_rule=role.unit_rule))

    def dates(self, name: str, role: Role | None = None, with_time: bool = True) -> Numbers:
        """The same, as days since 1970."""
        role = role or self.schema.roles[self.find(name)]
        return self._read(name, role, partial(self.column(name).dates, with_time=with_time))

    def _read(self, name: str, role: Role, parse: Callable[[str | None], Numbers]) -> Numbers:
        """Stops at a cell that shows the schema to be wrong, as one far below the rows that were sniffed can."""
        found = parse(role.convention)
        options = CONVENTIONS[role.kind]
        if self.schema.reading.convention(role.kind) or (role.convention and not len(found.strays)):
            return found
        evidence = self.column(name).evidence(role.kind)
        if role.convention in evidence.against:
            row = evidence.against[role.convention]
            raise ValueError(
                f"{self.where(row, name)}: {self.cell(row, name)} is not written like the rest of the column. Write "
                "them alike, or choose with " + joined(" or ", options.values())
            )
        if role.convention is None and (evidence.against or evidence.doubtful is not None):
            readings = [parse(convention).values for convention in options]
            for row in np.flatnonzero(np.fmax.reduce(readings) > np.fmin.reduce(readings))[:1]:
                raise ValueError(
                    f"{self.where(row, name)}: {self.cell(row, name)} can be read in several ways. Add "
                    + joined(" or ", options.values())
                )
        return found

    def _require_unit(self, name: str, role: Role) -> None:
        """Among percentages 0.25 may mean 25%, and among millions 500 may be no million."""
        column = self.column(name)
        unit = role.unit
        has_unit = as_mask(pc.match_substring(column.text, unit))
        bare = np.abs(np.where(has_unit, 0, column.numbers("", role.convention).values))
        if not (bare > 0).any():
            return
        written = np.abs(column.numbers(unit, role.convention).values[bare == 0])
        may_be_shares = np.nanmax(bare) <= 1 and (unit not in column.units or np.mean(written > 1) > 0.5)
        if unit != "%" or may_be_shares:
            row = int((bare > 0).argmax())
            raise ValueError(
                f"{self.where(row, name)}: {self.cell(row, name)} has no {unit} like the column's other numbers, so "
                f"its size is unclear. Write all of them with {unit}, or train on a file with none"
            )

    def row(self, row: int) -> list[str]:
        """A row of a table of text."""
        return [(cells[row].as_py() or "").strip() for cells in self.columns.values()]

    def is_empty(self, name: str) -> bool:
        cells = self.columns[name]
        return bool(blank_cells(cells).all()) if is_text(cells) else cells.null_count == len(cells)

    def unnamed(self) -> list[str]:
        """The columns that the header leaves without a name, as a separator at the end of each line does."""
        return [name for place, name in enumerate(self.columns, 1) if self.schema.has_header and name == str(place)]

    def where(self, row: int, column: str | None = None) -> str:
        if self.schema.format == "folder" and FILE in self.columns:
            place = f"file {self.columns[FILE][row].as_py()}"
        else:
            place = f"{self.schema.place_word} {self.places[row]}"
        return f"{self.source}, {place}" + (f", column {column!r}" if column else "")

    def cell(self, row: int, name: str) -> str:
        """A cell, for a message."""
        return shown(Column(self.columns[self.find(name)][row : row + 1]).text[0].as_py() or "")

    def note(self, rows: Rows, message: str, column: str | None = None, topic: str = "") -> None:
        """Tell the user something about these rows, if there are any.

        Args:
            topic: joins the notes of a file's batches, if their messages differ, as when they quote a cell.
        """
        if len(rows):
            first = rows[0]
            batch = int(self.places[0])
            where = self.where(first, column)
            self.file_notes.count((topic or message, column), batch, len(rows), int(self.places[first]), where, message)

    def note_cells(self, rows: Rows, column: str, message: str) -> None:
        """The same, where the message goes on from the first of these cells."""
        if len(rows):
            self.note(rows, f"{self.cell(rows[0], column)} " + message, column, topic=message)


class Batches(Generic[T]):
    """A file's batches, which can be gone through many times. Looking at the first alone reads nothing twice.

    Args:
        start: begins at the top of the file each time that it is called.
        if_none: the error's message if it gives nothing.
    """

    def __init__(self, start: Callable[[], Iterator[T]], if_none: str = "") -> None:
        self._start = start
        self._rest: Iterator[T] | None = start()
        first = next(self._rest, None)
        if first is None:
            raise ValueError(if_none)
        self.first: T = first
        self._has_more = True

    def __iter__(self) -> Iterator[T]:
        yield self.first
        if self._has_more:
            rest = self._rest or islice(self._start(), 1, None)
            self._rest = None
            second = next(rest, None)
            self._has_more = second is not None
            if second is not None:
                yield second
                del second  # so that its memory is free for the later ones
                yield from rest


def read(tables: Iterable[Table], schema: Schema) -> Iterator[Table]:
    """A file's batches, to be read as the schema says. Nothing about one depends on another."""
    return (table.with_schema(schema) for table in tables)


def shown(cell: str) -> str:
    """Shortened and quoted, for a message."""
    cell = cell.strip()
    return repr(cell if len(cell) <= LISTED else cell[:LISTED] + "…")


def listed(names: Sequence[str], limit: int = LISTED) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:LISTED]) for name in names[:limit]) + more

"""Settling each column's decimal mark, or the order of its dates' fields."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from torchgd.tables.messages import joined
from torchgd.tables.read.cells import is_text
from torchgd.tables.read.column import SAMPLE_ROWS, Column
from torchgd.tables.read.schema import CONVENTIONS, Role
from torchgd.tables.read.table import Table, shown


class _Cell(NamedTuple):
    """One to name in a message."""

    place: int
    text: str


class _Evidence:
    """What the cells of one column have shown so far.

    Attributes:
        against: for each convention that is ruled out, a cell that shows it.
        doubtful: a cell whose value depends on the convention.
    """

    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.kind = kind
        self.against: dict[str, _Cell] = {}
        self.doubtful: _Cell | None = None

    def add(self, table: Table) -> None:
        column = table.column(self.name)
        found = column.evidence(self.kind)
        for convention, row in found.against.items():
            self.against.setdefault(convention, _Cell(table.places[row], column.text[row].as_py()))
        if found.doubtful is not None and self.doubtful is None:
            self.doubtful = _Cell(table.places[found.doubtful], column.text[found.doubtful].as_py())

    @property
    def left(self) -> list[str]:
        return [convention for convention in CONVENTIONS[self.kind] if convention not in self.against]


def settle_conventions(tables: Iterable[Table], roles: Mapping[str, Role], is_training: bool) -> dict[str, Role]:
    """The roles, each with the convention that its column is to be read in.

    It reads on while a column has no proof: in training to the end, so that the model remembers any cell that shows
    one; later only while some cell's value depends on it.

    Args:
        roles: by the file's names for the columns. For a later file they have the training file's conventions.

    Raises:
        ValueError: a column mixes conventions, or nothing shows what 1.234 or 01/02/2024 means.
    """
    first = next(iter(tables))
    reading = first.schema.reading
    settled = dict(roles)
    evidence = {}
    for name, role in roles.items():
        if role.kind in CONVENTIONS:
            if named := reading.convention(role.kind):
                settled[name] = role._replace(convention=named)
            else:
                evidence[name] = _Evidence(name, role.kind)

    unproven = list(evidence.values())
    for table in tables:
        table.parse_numbers(own.name for own in unproven if own.kind == "number" and table is first)
        for own in unproven:
            own.add(table)
        unproven = [own for own in unproven if len(own.left) > 1]
        if not any(is_training or own.doubtful for own in unproven):
            break

    judge = _Judge(first, roles, evidence, is_training)
    return settled | {name: roles[name]._replace(convention=judge.convention(name)) for name in evidence}


class _Judge:
    """Weighs a column's own cells, then the file's other columns, then the training file, and last the separator."""

    def __init__(
        self, first: Table, roles: Mapping[str, Role], evidence: Mapping[str, _Evidence], is_training: bool
    ) -> None:
        self._first = first
        self._roles = roles
        self._evidence = evidence
        self._is_training = is_training

    def convention(self, name: str) -> str | None:
        own = self._evidence[name]
        trained = self._roles[name].convention
        options = CONVENTIONS[own.kind]
        left = own.left
        if not left:
            earlier, *_, later = sorted(own.against.values())
            raise ValueError(
                f"{self._where(later, name)}: {shown(later.text)} is not written like {shown(earlier.text)} "
                f"({self._first.schema.place_word} {earlier.place}). Write them alike, or choose with "
                + joined(" or ", options.values())
            )
        if len(left) == 1:
            chosen: str | None = left[0]
        else:
            likely = trained if own.kind == "date" else self._likely_mark(own.doubtful, trained)
            chosen = likely if likely in left else None
            if chosen is None and own.doubtful:
                raise ValueError(
                    f"{self._where(own.doubtful, name)}: {shown(own.doubtful.text)} can be read in several ways, and "
                    "nothing in the file shows which. Add " + joined(" or ", map(options.__getitem__, left))
                )
        if trained and chosen and chosen != trained and (cell := own.against.get(trained, own.doubtful)):
            change = "written differently from the training file, so the column is read as with " + options[chosen]
            self._first.file_notes.add(self._where(cell, name), change)
        return chosen

    def _likely_mark(self, doubtful: _Cell | None, trained: str | None) -> str | None:
        """The decimal mark of a column whose own cells prove none."""
        if trained:
            # Only columns that had the same mark in training can show that it has changed.
            marks = {mark for mark, then in self._proven_marks if doubtful and then == trained} or {trained}
        else:
            marks = {mark for mark, _ in self._proven_marks} | (self._marks_of_unused_columns if doubtful else set())
        if marks:
            return marks.pop() if len(marks) == 1 else None
        # Files with decimal commas have semicolons or tabs between their fields.
        separator = self._first.schema.separator
        if doubtful is None:  # a later file's unread rows may need a mark, but a model must not remember a guess
            return "." if separator == "," and not self._is_training else None
        return "." if separator == "," or (separator != ";" and "," not in doubtful.text) else None

    @cached_property
    def _proven_marks(self) -> set[tuple[str, str | None]]:
        """Each mark that a column proves, with the one that this column had in training."""
        numbers = (own for own in self._evidence.values() if own.kind == "number")
        return {(own.left[0], self._roles[own.name].convention) for own in numbers if len(own.left) == 1}

    @cached_property
    def _marks_of_unused_columns(self) -> set[str]:
        marks = set()
        for name, cells in self._first.columns.items():
            if name not in self._evidence and is_text(cells):
                top = Column(cells[:SAMPLE_ROWS])
                left = CONVENTIONS["number"].keys() - top.evidence("number").against.keys()
                if len(left) == 1 and top.is_mostly_numbers():
                    marks |= left
        return marks

    def _where(self, cell: _Cell, name: str) -> str:
        return f"{self._first.source}, {self._first.schema.place_word} {cell.place}, column {name!r}"

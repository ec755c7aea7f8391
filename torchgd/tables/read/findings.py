"""What is found out about a file as it is read, added up over its parts so that it is the same as for the whole."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Example(NamedTuple):
    """A row that something was found in: its place, that place in words, and what there is to say about it."""

    place: Any
    where: str
    text: str


@dataclass
class Finding:
    """How many rows something was found in, and the first of them."""

    count: int = 0
    first: Example = field(default=Example(None, "", ""))
    _latest: tuple[int, int] = (-1, 0)

    def add(self, part: int, count: int, first: Example | None = None) -> None:
        """Parts may come in any order. One that is looked at twice running is counted once."""
        self.count += count - (self._latest[1] if self._latest[0] == part else 0)
        self._latest = part, count
        if first and (self.first.place is None or first.place <= self.first.place):
            self.first = first


@dataclass
class Findings:
    """Shared by the parts of one file.

    Attributes:
        notes: what the user should be told about how the file was read.
        against: for each column, the decimal marks or date orders that are ruled out, each with a cell that shows it.
        assumed: for each column, the conventions that ambiguous cells were read in, each with the first such cell.
        top_marks: the decimal marks that the file's first rows prove, once those are looked at.
        trained_marks: the decimal marks that the model's columns had in training.
    """

    notes: list[str] = field(default_factory=list)
    against: dict[str, dict[str, Example]] = field(default_factory=dict)
    assumed: dict[str, dict[str | None, Example]] = field(default_factory=dict)
    top_marks: dict[str, str] | None = None
    trained_marks: dict[str, str | None] = field(default_factory=dict)
    _found: dict[Hashable, Finding] = field(default_factory=dict)
    _noted: dict[Hashable, int] = field(default_factory=dict)

    def __getitem__(self, topic: Hashable) -> Finding:
        return self._found.setdefault(topic, Finding())

    def recount(self) -> None:
        """Begin another pass over the same rows. The notes stay, and are brought up to date as it goes."""
        self._found.clear()

    def note(self, topic: Hashable) -> None:
        """Write the topic's note, or bring it up to date."""
        found = self[topic]
        more = f" (and {found.count - 1:,} more)" if found.count > 1 else ""
        at = self._noted.setdefault(topic, len(self.notes))
        self.notes[at : at + 1] = [f"{found.first.where}{more}: {found.first.text}"]

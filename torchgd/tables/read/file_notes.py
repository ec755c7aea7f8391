"""The notes on a file. Their counts are all that is carried from one batch to the next, and nothing reads them back."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class _Note:
    """What was found first in the file, and how many rows of each batch have it too."""

    place: int
    where: str
    text: str
    counts: dict[int, int] = field(default_factory=dict)

    def message(self) -> str:
        others = sum(self.counts.values()) - 1
        more = f" (and {others:,} more)" if others > 0 else ""
        return f"{self.where}{more}: " + self.text


class FileNotes:
    """Gives the same notes whatever the batches' sizes and order, and however often they are read."""

    def __init__(self) -> None:
        self._notes: dict[Hashable, _Note] = {}

    def add(self, where: str, text: str) -> None:
        """A note that needs no count."""
        self._notes[where, text] = _Note(0, where, text)

    def count(self, topic: Hashable, batch: int, rows: int, place: int, where: str, text: str) -> None:
        """Note that a batch has this many rows of a topic. The other arguments describe the first of them."""
        note = self._notes.setdefault(topic, _Note(place, where, text))
        if place < note.place:
            note = self._notes[topic] = _Note(place, where, text, note.counts)
        note.counts[batch] = rows

    def messages(self) -> list[str]:
        return [note.message() for note in list(self._notes.values())]  # a copy: another thread may still be reading

"""What the user is told along the way: on standard error by a command, and as warnings in Python."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchgd.tables.messages import in_python
from torchgd.tables.read.table import Table


class Notes:
    """Collects the notes on one task, each once.

    Args:
        show: whether to write them, and the task's progress, to standard error as they come.
    """

    def __init__(self, show: bool = True) -> None:
        self.show = show
        self.told: list[str] = []

    def say(self, message: str, style: str = "") -> None:
        """Report progress, which is not kept."""
        if self.show:
            from torchgd.report.terminal import note  # a program that only serves predictions is spared Rich

            note(message, style)

    def add(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.told:
                self.told.append(message)
                self.say(message, "yellow")

    @contextmanager
    def on(self, table: Table) -> Iterator[Table]:
        """Add the notes on the table's file at the end, also after an error, which they may explain."""
        try:
            yield table
        finally:
            self.add(table.notes)

    @contextmanager
    def on_warnings(self) -> Iterator[None]:
        """Turn a fit's warnings into notes, without Python's file and line."""
        with warnings.catch_warnings():
            if self.show:
                vars(warnings)["showwarning"] = lambda message, *_: self.add([f"Warning: {message}"])
            yield


def warn(message: str, stacklevel: int) -> None:
    """Give a note to a caller in Python."""
    warnings.warn(in_python(message), stacklevel=stacklevel + 1)


@contextmanager
def speaking_python(show: bool = False, stacklevel: int = 3) -> Iterator[Notes]:
    """For a call from Python: its notes become warnings, and they and its errors name keyword arguments."""
    notes = Notes(show)
    try:
        yield notes
    except (ValueError, OSError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (in_python(error.args[0]),)
        raise
    finally:
        for message in () if show else notes.told:
            warn(message, stacklevel + 1)

"""What the user is told along the way: on standard error by a command, and as warnings in Python."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from torchgd.tables.messages import Message, in_python
from torchgd.tables.read.table import Table

OPTION = re.compile(r"(?<![^ (])--(no-)?([a-zA-Z][a-z0-9-]*)(?: (\S*[\w)]))?")
SWITCHES = ("header", "quotes", "stream", "resume", "cv", "balanced", "keep_totals")
VALUES = re.compile(r"[\d.]+|windows-1252|point|comma|dmy|mdy|ymd|exact|merge|svm|logistic|regression|huber|cpu|cuda")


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
        """Add the table's notes at the end, also after an error, which they may explain."""
        try:
            yield table
        finally:
            self.add(table.notes)

    @contextmanager
    def on_parts(self, tables: Iterator[Table]) -> Iterator[Iterator[Table]]:
        """The same for a file's parts, which share their notes."""
        with self.on(next(tables)) as first:
            yield chain([first], tables)

    @contextmanager
    def on_warnings(self) -> Iterator[None]:
        """Turn a fit's warnings into notes, without Python's file and line."""
        with warnings.catch_warnings():
            if self.show:
                vars(warnings)["showwarning"] = lambda message, *_: self.add([f"Warning: {message}"])
            yield


def in_python_terms(message: str) -> str:
    """Spell a message's command-line options as keyword arguments.

    >>> in_python_terms("Add --model svm, --no-header or --decimal comma. See --ignore first")
    "Add model='svm', header=False or decimal='comma'. See ignore= first"
    """

    def keyword(match: re.Match[str]) -> str:
        negated, name, word = match[1], match[2].replace("-", "_"), match[3] or ""
        if VALUES.fullmatch(word):
            return f"{name}={word if word[0].isdigit() else repr(word)}"
        return f"{name}={not negated if name in SWITCHES else ''} {word}".rstrip()

    return in_python(message) if isinstance(message, Message) else OPTION.sub(keyword, message)


@contextmanager
def speaking_python(show: bool = False, stacklevel: int = 3) -> Iterator[Notes]:
    """For a call from Python: its notes become warnings, and they and its errors name keyword arguments."""
    notes = Notes(show)
    try:
        yield notes
    except (ValueError, OSError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (in_python_terms(error.args[0]),)
        raise
    finally:
        for message in () if show else notes.told:
            warnings.warn(in_python_terms(message), stacklevel=stacklevel + 1)

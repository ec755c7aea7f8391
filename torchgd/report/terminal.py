"""Messages and tables for the terminal. What they show stays text: never markup or a control sequence."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchgd.runtime.ranks import under_torchrun

# Not printable to Python, but part of ordinary writing: joiners in Persian and Hindi, and other spaces.
ORDINARY_CHARACTERS = "\n\u200b\u200c\u200d\u00a0\u202f\u3000"


def printable(text: str) -> str:
    r"""`text` with every control character but the line break spelled out.

    >>> printable("\x1b[2Jnaïve")
    '\\x1b[2Jnaïve'
    """
    return "".join(char if char.isprintable() or char in ORDINARY_CHARACTERS else repr(char)[1:-1] for char in text)


def speaks() -> bool:
    """Whether this process reports: of those that torchrun starts, only the first does."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def note(message: str, style: str = "", *, every_rank: bool = False) -> None:
    """Write a message to standard error, leaving standard output to results."""
    if not (every_rank or speaks()):
        return
    # Unwrapped, so that a path or a command can be copied whole.
    Console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


class Section(NamedTuple):
    """A table of a command's results.

    Attributes:
        rows: each maps the columns' headings to its cells. A cell that a row lacks is blank.
        left: the headings of the columns that hold words. The others hold numbers, and are aligned right.
    """

    title: str
    rows: Sequence[Mapping[str, str]]
    left: Collection[str] = ()


def print_tables(sections: Iterable[Section], console: Console) -> None:
    """Each table that has rows, after a blank line."""
    for title, rows, left in sections:
        table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
        table.min_width = cell_len(title)  # or a narrow table folds its title
        headings = dict.fromkeys(heading for row in rows for heading in row)
        for heading in headings:
            table.add_column(Text(printable(heading)), justify="left" if heading in left else "right", overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(row.get(heading, ""))) for heading in headings))
        if rows:
            console.print("", table)


def show(result: object, sections: Iterable[Section], as_json: bool, file_width: int | None = None) -> None:
    """Print a command's result on standard output: as JSON, or as its tables.

    Args:
        file_width: the room for a table in a file or a pipe, if its rows should stay on one line there.
    """
    if as_json:
        # JSON has no infinity, as for a hard margin's C, and no NaN. Reading the text back turns them into null.
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2))
    else:
        print_tables(sections, Console(width=None if sys.stdout.isatty() else file_width))

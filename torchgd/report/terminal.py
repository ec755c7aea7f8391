"""Messages and tables for the terminal. What they show stays text: never markup or a control sequence."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Not printable to Python, but part of ordinary writing: joiners in Persian and Hindi, and other spaces.
KEPT = "\n\u200b\u200c\u200d\u00a0\u202f\u3000"


def printable(text: str) -> str:
    r"""`text` with every control character but the line break spelled out.

    >>> printable("\x1b[2Jnaïve")
    '\\x1b[2Jnaïve'
    """
    return "".join(char if char.isprintable() or char in KEPT else repr(char)[1:-1] for char in text)


def speaks() -> bool:
    """Whether this process reports: of those that torchrun starts, only the first does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


def note(message: str, style: str = "", *, every_rank: bool = False) -> None:
    """Write a message to standard error, leaving standard output to results."""
    if not (every_rank or speaks()):
        return
    # Unwrapped, so that a path or a command can be copied whole.
    Console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


def print_table(
    title: str, columns: Mapping[str, str], rows: Sequence[Mapping[str, Any]], console: Console | None = None
) -> None:
    """Write a table to standard output, or to `console`.

    Args:
        columns: each column's heading, and the format string that makes its cell from a row, as "{accuracy:.2%}".
            A column with a format specification holds numbers, and is aligned right.
    """
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    table.min_width = cell_len(title)  # or a narrow table folds its title
    for heading, cell in columns.items():
        table.add_column(Text(printable(heading)), justify="right" if ":" in cell else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell.format_map(row))) for cell in columns.values()))
    (console or Console()).print(table)

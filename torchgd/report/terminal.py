"""Messages and tables for the terminal. What they show stays text: never markup or a control sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    r"""`text` with every control character but the line break spelled out.

    >>> printable("\x1b[2Jnaïve")
    '\\x1b[2Jnaïve'
    """
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def note(message: str, style: str = "") -> None:
    """Write a message to standard error, leaving standard output to results."""
    # Unwrapped, so that a path or a command can be copied whole.
    Console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


def print_table(title: str, columns: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a table to standard output.

    Args:
        columns: each column's heading, and the format string that makes its cell from a row, as "{accuracy:.2%}".
            A column with a format specification holds numbers, and is aligned right.
    """
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for heading, cell in columns.items():
        table.add_column(Text(printable(heading)), justify="right" if ":" in cell else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell.format_map(row))) for cell in columns.values()))
    Console().print(table)

"""Errors and notes that name an option, which is `--flag` on the command line and `keyword=` in Python."""

from collections.abc import Iterable
from typing import NamedTuple, Self


class _Option(NamedTuple):
    name: str
    value: str | float | bool | None

    def flag(self) -> str:
        name = self.name.replace("_", "-")
        if self.value is False:
            return f"--no-{name}"
        if self.value is None or self.value is True:
            return f"--{name}"
        return f"--{name} {self.value}"

    def keyword(self) -> str:
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value!r}"


class Message(str):
    """Text with options in it. As a string it has the command line's spelling, so any error or note can hold it.

    Build one with `+`. An f-string or `str.join` would keep only the command line's spelling.

    >>> message = "Add " + option("decimal", "comma") + " or " + option("header", False)
    >>> print(message)
    Add --decimal comma or --no-header
    >>> print(in_python(message))
    Add decimal='comma' or header=False
    """

    parts: tuple[str | _Option, ...]

    def __new__(cls, *pieces: str | _Option) -> Self:
        parts: list[str | _Option] = []
        for piece in pieces:
            parts += piece.parts if isinstance(piece, Message) else [piece]
        message = super().__new__(cls, "".join(part if isinstance(part, str) else part.flag() for part in parts))
        message.parts = tuple(parts)
        return message

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)


class OptionError(ValueError):
    """An option has a bad value, or does not go with another. The command line exits with status 2."""


def option(name: str, value: str | float | bool | None = None) -> Message:
    """An option by its keyword, as "l1_ratio", and perhaps with a value. A switch has the value True or False."""
    return Message(_Option(name, str(value) if isinstance(value, str) else value))  # an enum's member as plain text


def joined(separator: str, texts: Iterable[str]) -> Message:
    """As `separator.join(texts)`, keeping the options."""
    pieces = [piece for text in texts for piece in (separator, text)]
    return Message(*pieces[1:])


def in_python(text: str) -> str:
    """The text with its options as keyword arguments. All else stays as it is, even if it looks like a flag."""
    return "".join(part if isinstance(part, str) else part.keyword() for part in Message(text).parts)


def to_json(text: str) -> list[str | _Option]:
    return list(Message(text).parts)


def from_json(parts: list[str | list]) -> Message:
    return Message(*(part if isinstance(part, str) else _Option(*part) for part in parts))

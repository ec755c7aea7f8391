"""Fonts for labels in any script. matplotlib's own has little beyond Latin, Greek and Cyrillic."""

from collections.abc import Iterator
from functools import cache
from itertools import chain

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


@cache
def _characters(file: str) -> frozenset[int]:
    try:
        font = font_manager.get_font(file)
        # The "Last Resort" font has a box for every character.
        return frozenset() if "Last Resort" in font.family_name or not font.scalable else frozenset(font.get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


def _installed() -> Iterator[str]:
    """The system is asked last, for fonts that are newer than matplotlib's list."""
    yield from (entry.fname for entry in font_manager.fontManager.ttflist if entry.style == "normal")
    yield from sorted(font_manager.findSystemFonts())


@cache
def _family_with(character: str) -> str | None:
    for file in _installed():
        if ord(character) in _characters(file):
            font_manager.fontManager.addfont(file)
            return font_manager.get_font(file).family_name
    return None


def choose_fonts(figure: Figure) -> None:
    """Let each text fall back on installed fonts that have the characters which its own lacks."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            known = _characters(font_manager.findfont(text.get_fontproperties()))
            missing = (character for character in text.get_text() if ord(character) not in known and character != "\n")
            families = chain(text.get_fontfamily(), filter(None, map(_family_with, missing)))
            text.set_fontfamily(list(dict.fromkeys(families)))

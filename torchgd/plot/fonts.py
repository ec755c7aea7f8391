"""Fonts for labels in any script. matplotlib's own has little beyond Latin, Greek and Cyrillic."""

from collections.abc import Iterator
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def _font_files() -> Iterator[str]:
    """The default font comes first. The system is asked last, for fonts that are newer than matplotlib's list."""
    yield font_manager.findfont(font_manager.FontProperties())
    yield from [entry.fname for entry in font_manager.fontManager.ttflist if entry.style == "normal"]
    yield from sorted(font_manager.findSystemFonts())


def choose_fonts(figure: Figure) -> None:
    """Let the texts fall back on installed fonts that have the characters which the default one lacks."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    missing = {character for text in texts for character in text.get_text()} - {"\n"}
    for file in _font_files():
        if not missing:
            break
        with suppress(OSError, RuntimeError):  # a font that cannot be read
            font = font_manager.get_font(file)
            found = {character for character in missing if font.get_char_index(ord(character))}
            if found and font.scalable and "Last Resort" not in font.family_name:  # that has a box for everything
                if font.family_name not in font_manager.get_font_names():
                    font_manager.fontManager.addfont(file)
                missing -= found
                for text in texts:
                    text.set_fontfamily([*text.get_fontfamily(), font.family_name])

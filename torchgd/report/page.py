"""One HTML page that holds some pictures and explains them."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from torchgd.report.figures.files import data_url

STYLE = "body { font: 18px/1.5 sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em } img { max-width: 100% }"


class Exhibit(NamedTuple):
    file: Path
    title: str
    text: str


class Chapter(NamedTuple):
    title: str
    introduction: str
    exhibits: Sequence[Exhibit]


def write_page(path: Path, title: str, chapters: Iterable[Chapter]) -> None:
    """The pictures are inside the page, so it can be sent on alone."""
    lines = ["<!doctype html>", '<html lang="en">', '<meta charset="utf-8">']
    lines += ['<meta name="viewport" content="width=device-width">', f"<title>{escape(title)}</title>"]
    lines += [f"<style>{STYLE}</style>", f"<h1>{escape(title)}</h1>"]
    for chapter in chapters:
        lines += [f"<h2>{escape(chapter.title)}</h2>", f"<p>{escape(chapter.introduction)}</p>"]
        for file, heading, text in chapter.exhibits:
            lines += [f"<h3>{escape(heading)}</h3>", f"<p>{escape(text)}</p>"]
            lines.append(f'<img src="{data_url(file)}" alt="{escape(heading)}">')
    path.write_text("\n".join([*lines, "</html>\n"]), encoding="utf-8", errors="backslashreplace")

"""The text of a user's file, in the one form that the parsers take: UTF-8, with "\\n" at the end of every line."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import webencodings

from torchgd.tables.messages import option
from torchgd.tables.read.column import SAMPLE_ROWS

MAX_TEXT_BYTES = 16 * 2**30
BLOCK_BYTES = 2**20
PART_BYTES = 2**22
MAX_ROW_BYTES = 2**24
TOP_BYTES = 2**18  # of a file's first lines, which show how it is written
OPENERS: dict[str, Callable[..., IO[bytes] | io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)  # what they raise for a damaged file


class Part(NamedTuple):
    """Whole lines of a file's text, the number of lines before them, and whether they end the file."""

    text: bytearray
    before: int = 0
    ends_file: bool = True


def text_parts(path: Path, encoding: str, whole: bool = False) -> Iterator[Part]:
    """The text in parts of about PART_BYTES. The last has half of that at least, to show what its last row is.

    Args:
        encoding: a byte-order mark overrules it.
        whole: whether all the parts are to be held in memory, which limits their size.
    """
    if webencodings.lookup(encoding) is None:
        raise ValueError(
            option("encoding", encoding) + " is unknown. Some names: windows-1252, utf-16le, shift_jis, gbk"
        )
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    text = bytearray()
    lines_before, bytes_before = 0, 0
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            blocks, _ = webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), encoding, errors="strict")
            for block in blocks:
                added = newlines.decode(block).encode()
                open_line = len(text) - (text.rfind(b"\n") + 1)
                line_end = added.find(b"\n")
                if open_line + (len(added) if line_end < 0 else line_end) > MAX_ROW_BYTES:
                    line = lines_before + text.count(b"\n") + 1
                    raise ValueError(too_long(f"{path}, line {line},"))
                text += added
                if whole and bytes_before + len(text) > MAX_TEXT_BYTES:
                    limit = f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text. Training with "
                    raise ValueError(limit + option("stream", True) + " has no limit")
                end = text.find(b"\n", PART_BYTES) + 1
                if 0 < end <= len(text) - PART_BYTES / 2:
                    part = Part(text, lines_before, ends_file=False)
                    text = text[end:]
                    del part.text[end:]
                    lines_before += count_of("\n", part.text)
                    bytes_before += end
                    yield part
    except UnicodeDecodeError as error:
        line = lines_before + text.count(b"\n") + error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding} text. Name its encoding: "
            + option("encoding", "windows-1252")
            + " is usual for files from Excel in western Europe and the Americas"
        ) from error
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or is not compressed as its name says: {error}") from error
    yield Part(text.rstrip(b"\n") + b"\n", lines_before)  # blank lines at the end are no rows


def joined_parts(parts: Iterable[Part], count: int | None = None) -> Iterator[Part]:
    """The same text, in parts that are `count` times as long, or else in one."""
    parts = iter(parts)
    for first in parts:
        joined = first._replace(text=first.text.copy())
        for part in islice(parts, count and count - 1):  # each of which makes room for the next
            joined.text.extend(part.text)
            joined = joined._replace(ends_file=part.ends_file)
        yield joined


def with_short_start(parts: Iterable[Part]) -> Iterator[Part]:
    """The same text, with a first part that is quick to look through even where the file is held whole."""
    parts = iter(parts)
    text, before, ends_file = next(parts)
    end = text.find(b"\n", PART_BYTES) + 1
    if 0 < end < len(text):
        top = text[:end]
        yield Part(top, before, ends_file=False)
        yield Part(text[end:], before + count_of("\n", top), ends_file)
    else:
        yield Part(text, before, ends_file)
    yield from parts


def too_long(source: str) -> str:
    return f"{source} has a row longer than the limit of {MAX_ROW_BYTES >> 20} MiB"


def count_of(char: str, text: bytearray) -> int:
    """As `text.count`, but several times as fast."""
    codes = np.frombuffer(text, np.uint8)
    blocks = (codes[start : start + BLOCK_BYTES] for start in range(0, len(codes), BLOCK_BYTES))  # which stay in cache
    return sum(int(np.count_nonzero(block == ord(char))) for block in blocks)


def first_lines(text: bytearray) -> list[str]:
    """Enough lines to show how a file is written, with their ends: fewer if they are long."""
    lines: list[str] = []
    start = 0
    while len(lines) < (SAMPLE_ROWS if start < TOP_BYTES else 10) and (end := text.find(b"\n", start) + 1):
        lines.append(text[start:end].decode())
        start = end
    return lines


def end_of_lines(text: bytearray, count: int) -> int:
    """The index after the first `count` lines."""
    end = 0
    for _ in range(count):
        end = text.find(b"\n", end) + 1 or len(text)
    return end

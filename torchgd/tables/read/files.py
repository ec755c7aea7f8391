"""The text of a user's file, in the one form that the parsers take: UTF-8, with "\\n" at the end of every line."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import webencodings

MAX_TEXT_BYTES = 16 * 2**30
BLOCK_BYTES = 2**20
PART_BYTES = 2**22
MAX_ROW_BYTES = 2**24
OPENERS: dict[str, Callable[..., IO[bytes] | io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class Part(NamedTuple):
    """Whole lines of a file's text, the number of lines before them, and whether they end the file."""

    text: bytearray
    before: int = 0
    last: bool = True


def text_parts(path: Path, encoding: str, whole: bool = False) -> Iterator[Part]:
    """The text in parts of about PART_BYTES. The last has half of that at least, to show what its last row is.

    Args:
        encoding: a byte-order mark overrules it.
        whole: whether all the parts are to be held in memory, which limits their size.
    """
    if webencodings.lookup(encoding) is None:
        raise ValueError(f"--encoding {encoding} is unknown. Some names: windows-1252, utf-16le, shift_jis, gbk")
    newlines, text, before, size = io.IncrementalNewlineDecoder(None, translate=True), bytearray(), 0, 0
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            blocks, _ = webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), encoding, errors="strict")
            for block in blocks:
                added, line_start = newlines.decode(block).encode(), text.rfind(b"\n") + 1
                if len(text) - line_start + len(added.partition(b"\n")[0]) > MAX_ROW_BYTES:
                    line = before + text.count(b"\n") + 1
                    raise ValueError(too_long(f"{path}, line {line},"))
                text += added
                if whole and size + len(text) > MAX_TEXT_BYTES:
                    limit = f"the limit of {MAX_TEXT_BYTES >> 30} GiB of text"
                    raise ValueError(f"{path} holds more than {limit}. train --stream has no limit")
                if 0 < (end := text.find(b"\n", PART_BYTES) + 1) <= len(text) - PART_BYTES / 2:
                    part, text = Part(text, before, last=False), text[end:]
                    del part.text[end:]
                    before, size = before + count_of("\n", part.text), size + end
                    yield part
    except UnicodeDecodeError as error:
        line = before + text.count(b"\n") + error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding} text. Name its encoding: --encoding windows-1252 is "
            "usual for files from Excel in western Europe and the Americas"
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged, or is not compressed as its name says: {error}") from error
    yield Part(text if text.endswith(b"\n") else text + b"\n", before)


def joined(parts: Iterator[Part], count: int | None = None) -> Iterator[Part]:
    """The same text, in parts that are `count` times as long, or else in one."""
    for text, before, last in parts:
        for part in islice(parts, count and count - 1):
            text += part.text
            last = part.last
        yield Part(text, before, last)


def too_long(source: str) -> str:
    return f"{source} has a row longer than the limit of {MAX_ROW_BYTES >> 20} MiB"


def count_of(char: str, text: bytearray) -> int:
    """As `text.count`, but several times as fast."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(char)))


def first_lines(text: bytearray, count: int) -> list[str]:
    """Up to `count` lines, with their ends."""
    lines: list[str] = []
    start = 0
    while len(lines) < count and (end := text.find(b"\n", start) + 1):
        lines.append(text[start:end].decode())
        start = end
    return lines

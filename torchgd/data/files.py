"""The text of a user's file, in the one form that the parsers take: UTF-8, with "\\n" at the end of every line."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

MAX_TEXT_BYTES = 16 * 2**30
BLOCK_BYTES = 2**18
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def text_blocks(path: Path, encoding: str) -> Iterator[bytes]:
    """The text, piece by piece. A byte-order mark overrules `encoding`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        blocks, _ = webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), encoding, errors="strict")
        for block in blocks:
            yield newlines.decode(block).encode()


def read_text(path: Path, encoding: str) -> bytearray:
    """All of the text."""
    if webencodings.lookup(encoding) is None:
        raise ValueError(f"--encoding {encoding} is unknown. Some names: windows-1252, utf-16le, shift_jis, gbk")
    text = bytearray()
    try:
        for block in text_blocks(path, encoding):
            text += block
            if len(text) > MAX_TEXT_BYTES:
                raise ValueError(f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text")
    except UnicodeDecodeError as error:
        line = text.count(b"\n") + error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding} text. Name its encoding: --encoding windows-1252 is "
            "usual for files from Excel in western Europe and the Americas"
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged, or is not compressed as its name says: {error}") from error
    if not text.endswith(b"\n"):
        text += b"\n"
    return text


def first_lines(text: bytearray, count: int) -> list[str]:
    """Up to `count` lines, with their ends."""
    lines: list[str] = []
    start = 0
    while len(lines) < count and (end := text.find(b"\n", start) + 1):
        lines.append(text[start:end].decode())
        start = end
    return lines

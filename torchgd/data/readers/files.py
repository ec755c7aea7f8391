"""The text of a user's file, in the one form that the parsers take: UTF-8, with "\\n" at the end of every line."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import webencodings

MAX_TEXT_BYTES = 16 * 2**30
BLOCK_BYTES = 2**20
PART_BYTES = 2**22
MAX_ROW_BYTES = 2**24
COUNTED_BYTES = 2**23  # at a time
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


def count_of(char: str, text: bytes | bytearray) -> int:
    """As `text.count`, but several times as fast."""
    codes = np.frombuffer(text, np.uint8)
    blocks = (codes[at : at + COUNTED_BYTES] for at in range(0, len(codes), COUNTED_BYTES))
    return sum(int(np.count_nonzero(block == ord(char))) for block in blocks)


def text_blocks(path: Path, encoding: str) -> Iterator[bytes]:
    """The text, piece by piece. A byte-order mark overrules `encoding`."""
    if webencodings.lookup(encoding) is None:
        raise ValueError(f"--encoding {encoding} is unknown. Some names: windows-1252, utf-16le, shift_jis, gbk")
    newlines, lines, line_bytes, ended = io.IncrementalNewlineDecoder(None, translate=True), 0, 0, False
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            blocks, _ = webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), encoding, errors="strict")
            for block in blocks:
                if text := newlines.decode(block).encode():
                    if line_bytes + len(text.partition(b"\n")[0]) > MAX_ROW_BYTES:
                        raise ValueError(too_long(f"{path}, line {lines + 1},"))
                    line_bytes = len(text) - 1 - text.rfind(b"\n") if b"\n" in text else line_bytes + len(text)
                    lines, ended = lines + count_of("\n", text), text.endswith(b"\n")
                    yield text
    except UnicodeDecodeError as error:
        line = lines + error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding} text. Name its encoding: --encoding windows-1252 is "
            "usual for files from Excel in western Europe and the Americas"
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged, or is not compressed as its name says: {error}") from error
    if not ended:
        yield b"\n"


def read_text(path: Path, encoding: str) -> bytearray:
    """All of the text."""
    return text_of(within_limit(path, text_parts(path, encoding)))


def text_of(parts: Iterator[Part]) -> bytearray:
    text = bytearray()
    for part in parts:
        text += part.text
    return text


def within_limit(path: Path, parts: Iterator[Part]) -> Iterator[Part]:
    """The parts of a file that is to be held in memory."""
    size = 0
    for part in parts:
        if (size := size + len(part.text)) > MAX_TEXT_BYTES:
            raise ValueError(
                f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text. train --stream has no limit"
            )
        yield part


def text_parts(path: Path, encoding: str) -> Iterator[Part]:
    """The text in parts of about PART_BYTES. The last has half of that at least, to show what its last row is."""
    blocks: list[bytes] = []
    before = 0
    for block in text_blocks(path, encoding):
        blocks.append(block)
        ends = list(accumulate(map(len, blocks)))
        # A part ends in the first block past its size that has a line end, once enough follows.
        at = next((at for at, end in enumerate(ends) if end >= PART_BYTES and b"\n" in blocks[at]), None)
        if at is not None and ends[-1] - ends[at] >= PART_BYTES / 2:
            head, newline, tail = blocks[at].rpartition(b"\n")
            text, blocks = bytearray().join([*blocks[:at], head, newline]), [tail, *blocks[at + 1 :]]
            lines = count_of("\n", text)
            yield Part(text, before, last=False)
            before += lines
    yield Part(bytearray().join(blocks), before)


def joined(parts: Iterator[Part], count: int) -> Iterator[Part]:
    """The same text, in parts that are `count` times as long."""
    while group := list(islice(parts, count)):
        yield Part(bytearray().join(part.text for part in group), group[0].before, group[-1].last)


def too_long(source: str) -> str:
    return f"{source} has a row longer than the limit of {MAX_ROW_BYTES >> 20} MiB"


def first_lines(text: bytearray, count: int) -> list[str]:
    """Up to `count` lines, with their ends."""
    lines: list[str] = []
    start = 0
    while len(lines) < count and (end := text.find(b"\n", start) + 1):
        lines.append(text[start:end].decode())
        start = end
    return lines

"""Quotation marks in a CSV file: whether they enclose fields, and where the rows that they hold together end."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.read.files import MAX_ROW_BYTES, Part, count_of

WHOLE_LINES = "\x1f"  # a separator that text does not hold, for a file of one column
QUOTED = r'"[^"]*(?:""[^"]*)*"'
BACKSLASHED = r'"(?:[^"\\]|\\(?s:.))*"'  # Spark and MySQL escape a quotation mark so, where the standard doubles it
QUOTED_WITHOUT_ROWS = r'"(?:[^"\n]|"")*(?:[^"\t]|"")*"'  # no tab follows a line end


def is_optional(separator: str, asked: bool | None) -> bool:
    """Tab-separated text is often written with no quoting at all."""
    return separator in ("\t", WHOLE_LINES) and asked is None


def settle(source: str, part: Part, separator: str, asked: bool | None, notes: list[str]) -> tuple[bytearray, bool]:
    """The text, and whether marks enclose fields. One that is never closed would swallow the rows after it unseen."""
    text, mark = part.text, re.escape(separator)
    if asked is False or b'"' not in text:
        return text, False
    if _has_padded_fields(text, separator):
        text = bytearray(re.sub(rf"(?<![^{mark}\n]) *({QUOTED}) *(?=[{mark}\n])".encode(), rb"\1", text))
    # Where quoting is optional, a "field" that takes in a row is none.
    field = _field(separator, QUOTED_WITHOUT_ROWS if is_optional(separator, asked) else QUOTED) + f"[{mark}\n]"
    if (end := _end_of_repeats(field, text)) == len(text):
        return text, True
    if b'\\"' in text:
        doubled = bytearray(re.sub(rb'\\(["\\])', lambda match: match[1].replace(b'"', b'""'), text))
        if _end_of_repeats(field, doubled) == len(doubled):
            return doubled, True
    line = part.before + text.count(b"\n", 0, end) + 1
    fault = f"{source}, line {line}: a quotation mark opens a field and does not close it"
    if not is_optional(separator, asked):
        raise ValueError(f"{fault}. Mend it, or add --no-quotes to read quotation marks as ordinary text")
    notes.append(f"{fault}, so quotation marks are read as ordinary text")
    return text, False


def whole_rows(parts: Iterable[Part], separator: str) -> Iterator[Part]:
    """The same text, with a row whose quoted field is still open at the end of a part moved to the next."""
    moved = bytearray()
    for text, before, last in parts:
        if moved:
            text, before, moved = moved + text, before - count_of("\n", moved), bytearray()
        if not last and b'"' in text:
            padded = _has_padded_fields(text, separator)
            fields = (_field(separator, quoted, padded) for quoted in (QUOTED, BACKSLASHED))
            end = max(_end_of_repeats(f"{field}(?:[{re.escape(separator)}]{field})*\n", text) for field in fields)
            # A field that is open for longer than a row can be is never closed, as `settle` will say.
            if len(text) - end <= MAX_ROW_BYTES:
                text, moved = text[:end], text[end:]
        if text:
            yield Part(text, before, last)


def _field(separator: str, quoted: str, padded: bool = False) -> str:
    """The pattern of a field, which is `quoted` or else does not begin with a quotation mark."""
    ends, pad = re.escape(separator) + "\n", " " * padded
    return f'{" *" * padded}(?:{quoted} *|[^"{pad}{ends}][^{ends}]*|)'


def _end_of_repeats(pattern: str, text: bytearray) -> int:
    """How much of the text's start the pattern covers, repeated. Arrow's engine needs no memory to go back by."""
    end = 0
    while window := bytes(memoryview(text)[end : end + 2 * MAX_ROW_BYTES]):
        rest = pc.replace_substring_regex(pa.array([window]), f"^(?:{pattern})+", "")
        if not (covered := len(window) - pc.binary_length(rest)[0].as_py()):
            break
        end += covered
    return end


def _has_padded_fields(text: bytearray, separator: str) -> bool:
    return separator not in "\t " and bool(re.search(re.escape(separator.encode()) + rb' "[^"]', text))

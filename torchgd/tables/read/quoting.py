"""Quotation marks in a CSV file: whether they enclose fields, and where the rows that they hold together end."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.messages import option
from torchgd.tables.read.files import MAX_ROW_BYTES, Part, count_of

WHOLE_LINES = "\x1f"  # a separator that text does not hold, for a file of one column
QUOTED = r'"[^"]*(?:""[^"]*)*"'
BACKSLASHED = r'"(?:[^"\\]|\\(?s:.))*"'  # Spark and MySQL escape a quotation mark so, where the standard doubles it
QUOTED_WITHOUT_ROWS = r'"(?:[^"\n]|"")*(?:[^"\t]|"")*"'  # no tab follows a line end
LEFT_OPEN = "a quotation mark opens a field and does not close it"


def standard(source: str, part: Part, separator: str) -> Part:
    """The part with the standard's quoting. A mark that is never closed would swallow the rows after it unseen."""
    text, line = _standard_text(part, separator, QUOTED)
    if line is not None:
        way_out = "Mend it, or add " + option("quotes", False) + " to read quotation marks as ordinary text"
        raise ValueError(f"{source}, line {line}: {LEFT_OPEN}. " + way_out)
    return part._replace(text=text)


def line_left_open(parts: Iterable[Part], separator: str) -> int | None:
    """The first line on which a mark opens a field that is never closed, or that would take in a row."""
    lines = (_standard_text(part, separator, QUOTED_WITHOUT_ROWS)[1] for part in whole_rows(parts, separator))
    return next(filter(None, lines), None)


def whole_rows(parts: Iterable[Part], separator: str) -> Iterator[Part]:
    """The same text, with a row whose quoted field is still open at the end of a part moved to the next."""
    moved = bytearray()
    for text, before, ends_file in parts:
        if moved:
            text = moved + text
            before -= count_of("\n", moved)
            moved = bytearray()
        if not ends_file and b'"' in text:
            padded = _has_padded_fields(text, separator)
            fields = (_field(separator, quoted, padded) for quoted in (QUOTED, BACKSLASHED))
            end = max(_end_of_repeats(f"{field}(?:[{re.escape(separator)}]{field})*\n", text) for field in fields)
            # A field that is open for longer than a row can be is never closed, as `standard` will say.
            if len(text) - end <= MAX_ROW_BYTES:
                text, moved = text[:end], text[end:]
        if text:
            yield Part(text, before, ends_file)


def _standard_text(part: Part, separator: str, quoted: str) -> tuple[bytearray, int | None]:
    """The text with no spaces around quoted fields and with inner marks doubled; and the first line that is faulty."""
    text = part.text
    mark = re.escape(separator)
    if b'"' not in text:
        return text, None
    if _has_padded_fields(text, separator):
        text = bytearray(re.sub(rf"(?<![^{mark}\n]) *({QUOTED}) *(?=[{mark}\n])".encode(), rb"\1", text))
    field = _field(separator, quoted) + f"[{mark}\n]"
    end = _end_of_repeats(field, text)
    if end == len(text):
        return text, None
    if b'\\"' in text:
        doubled = bytearray(re.sub(rb'\\(["\\])', lambda match: match[1].replace(b'"', b'""'), text))
        if _end_of_repeats(field, doubled) == len(doubled):
            return doubled, None
    return text, part.before + text.count(b"\n", 0, end) + 1


def _field(separator: str, quoted: str, padded: bool = False) -> str:
    """The pattern of a field, which is `quoted` or else does not begin with a quotation mark."""
    ends = re.escape(separator) + "\n"
    if padded:
        return f' *(?:{quoted} *|[^" {ends}][^{ends}]*|)'
    return f'(?:{quoted} *|[^"{ends}][^{ends}]*|)'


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

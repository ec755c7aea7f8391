"""Quotation marks in a CSV file: whether they enclose fields, and where the rows that they hold together end."""

from collections.abc import Iterable, Iterator

import regex  # before Python 3.11.5, `re` mishandles possessive quantifiers

from torchgd.data.readers.files import MAX_ROW_BYTES, Part, count_of

WHOLE_LINES = "\x1f"  # a separator that text does not hold, for a file of one column
INSIDE = rb'(?:[^"]++|"")*+'
QUOTED = rb'"%b"' % INSIDE


def is_optional(separator: str, asked: bool | None) -> bool:
    """Tab-separated text is often written with no quoting at all."""
    return separator in ("\t", WHOLE_LINES) and asked is None


def settle(source: str, part: Part, separator: str, asked: bool | None, notes: list[str]) -> tuple[bytearray, bool]:
    """The text, and whether marks enclose fields. One that is never closed would swallow the rows after it unseen."""
    text = part.text
    if asked is False or b'"' not in text:
        return text, False
    mark = regex.escape(separator.encode())
    if _has_padded_fields(text, separator):
        text = bytearray(regex.sub(rb"(?<![^%b\n]) *+(%b) *+(?=[%b\n])" % (mark, QUOTED, mark), rb"\1", text))
    # Where quoting is optional, a "field" that takes in a row is none.
    field = rb'"(?:[^"\n]++|"")*+(?:[^"\t]++|"")*+"' if is_optional(separator, asked) else QUOTED
    sound = regex.compile(rb'(?:[^"]++|(?<![^%b\n])%b *+(?=[%b\n])|(?<=[^%b\n])")*+' % (mark, field, mark, mark))
    if (end := sound.match(text).end()) == len(text):  # type: ignore[union-attr]  # it always matches
        return text, True
    if b'\\"' in text and sound.fullmatch(doubled := _without_backslashes(text)):
        return doubled, True
    line = part.before + text.count(b"\n", 0, end) + 1
    fault = f"{source}, line {line}: a quotation mark opens a field and does not close it"
    if not is_optional(separator, asked):
        raise ValueError(f"{fault}. Mend it, or add --no-quotes to read quotation marks as ordinary text")
    notes.append(f"{fault}, so quotation marks are read as ordinary text")
    return text, False


def _without_backslashes(text: bytearray) -> bytearray:
    """Spark and MySQL escape a quotation mark with a backslash, where the standard doubles it."""
    return bytearray(regex.sub(rb'\\(["\\])', lambda match: match[1].replace(b'"', b'""'), text))


def _has_padded_fields(text: bytearray, separator: str) -> bool:
    return separator not in "\t " and bool(regex.search(regex.escape(separator.encode()) + rb' "[^"]', text))


def whole_rows(parts: Iterable[Part], separator: str) -> Iterator[Part]:
    """The same text, with a row whose quoted field is still open at the end of a part moved to the next."""
    mark, moved = regex.escape(separator.encode()), bytearray()
    for text, before, last in parts:
        if moved:
            text, before, moved = moved + text, before - count_of("\n", moved), bytearray()
        if not last and b'"' in text:
            pad = b" *+" * _has_padded_fields(text, separator)
            field = rb'(?:%b%b *+(?=[%b\n])|(?!%b"%b\Z)[^%b\n]*+)' % (pad, QUOTED, mark, pad, INSIDE, mark)
            rows = regex.match(rb'(?:[^"\n]*+\n|%b(?:%b%b)*+\n)*+' % (field, mark, field), text)
            # A field that is open for longer than a row can be is never closed, as `settle` will say.
            if rows and len(text) - rows.end() <= MAX_ROW_BYTES:
                text, moved = text[: rows.end()], text[rows.end() :]
        if text:
            yield Part(text, before, last)

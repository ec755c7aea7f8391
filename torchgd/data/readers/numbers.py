"""Numbers as people write them, with either decimal mark, grouped thousands, a currency sign or a unit; and dates."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray

OTHER_MARK = {".": ",", ",": "."}
EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is a little over one, or over a thousand
LONGEST = 64  # characters in a number
_PARTS = (
    r"^(?P<sign>[+-]?) ?(?P<before>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|Rs\.?|) ?"
    r"(?P<digits>[+-]?[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][+-]?\d+)?) ?(?P<after>[\p{Sc}%°\pL][\pL/²³23]{0,7}|)$"
)
# Those that can be read one way only, each with the pattern that its cells begin with.
DATE_FORMATS = {
    "%Y-%m-%d": r"\d{4}-\d\d?-\d\d?",
    "%Y/%m/%d": r"\d{4}/\d\d?/\d\d?",
    "%d.%m.%Y": r"\d\d?\.\d\d?\.\d{4}",
    "%d %b %Y": r"\d\d? [A-Za-z]{3,9} \d{4}",
    "%d-%b-%Y": r"\d\d?-[A-Za-z]{3}-\d{4}",
    "%b %d, %Y": r"[A-Za-z]{3,9} \d\d?, \d{4}",
}
DAY = 86_400  # seconds


def grammar(mark: str) -> str:
    """The pattern of a number with this decimal mark. Groups of two digits are India's."""
    point, group = f"[{mark}]", f"[{OTHER_MARK[mark]}' ]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+{group}\d{{3}})"
    return rf"^[+-]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?$"


def split_units(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's signed digits, and the unit before or after them; both are null where there is no number.

    >>> [part.to_pylist() for part in split_units(pa.array(["-$1,200", "(35)", "3.5 kg", "many"]))]
    [['-1,200', '-35', '3.5', None], ['$', '', 'kg', None]]
    """
    cells = pc.if_else(pc.less_equal(pc.binary_length(cells), LONGEST), cells, None)
    cells = pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC"))
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), "’", "'")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$", r"-\1")  # accountants' minus
    cells = pc.replace_substring_regex(cells, r"^(.*\d)-$", r"-\1")  # and SAP's
    sign, before, digits, after = pc.extract_regex(cells, _PARTS).flatten()
    return pc.binary_join_element_wise(sign, digits, ""), pc.binary_join_element_wise(before, after, "")


def is_number(cell: str) -> bool:
    """Whether one cell could be a number without a unit other than a currency or percent sign."""
    return len(cell) <= LONGEST and bool(_loose_number().fullmatch(cell.strip()))


@cache
def _loose_number() -> regex.Pattern[str]:
    return regex.compile(r"[(+−-]?\p{Sc}? ?[+-]?[.,]?\d[\d.,'\s]*(?:[eE][+-]?\d+)?[\p{Sc}%)]?")


def evident_mark(digits: pa.Array) -> str | None:
    """The decimal mark under which more of these are numbers, if there is one."""
    points, commas = (pc.sum(pc.match_substring_regex(digits, grammar(mark))).as_py() for mark in ".,")
    return None if points == commas else "." if points > commas else ","


def parse(digits: pa.Array, mark: str) -> NDArray[np.float64]:
    """The values, with NaN for what is no number with this decimal mark.

    >>> parse(pa.array(["1.234,5", "1 234", "12.5"]), ",").tolist()
    [1234.5, 1234.0, nan]
    """
    valid = pc.if_else(pc.match_substring_regex(digits, grammar(mark)), digits, None)
    plain = pc.replace_substring(pc.replace_substring_regex(valid, f"[{OTHER_MARK[mark]}' ]", ""), ",", ".")
    return as_floats(plain)


def parse_dates(cells: pa.Array) -> NDArray[np.float64]:
    """Days since 1970, with NaN for what is no date. A time of day is passed over.

    >>> parse_dates(pa.array(["1970-01-03T08:00", "4 Jan 1970", "01/02/1970"])).tolist()
    [2.0, 3.0, nan]
    """
    days = np.full(len(cells), np.nan)
    for form, pattern in DATE_FORMATS.items():
        (dates,) = pc.extract_regex(cells, rf"^(?P<date>{pattern})(?:[ T]\d\d?:[\d:.+ZAPM -]*)?$").flatten()
        days = np.fmin(days, as_floats(pc.strptime(dates, form, "s", error_is_null=True).cast(pa.int64())) / DAY)
    return days


def as_floats(cells: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """Raises pa.ArrowInvalid unless each cell is null or a number as programs write it."""
    return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)

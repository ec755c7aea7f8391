"""Numbers as people write them: with either decimal mark, grouped thousands, a currency sign or a unit."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray

# Whether a number may lack its column's unit, or must have it; or whether endings such as % and k are multiplied out.
UnitRule = Literal["optional", "required", "multiplied"]
MARKS = {".": "point", ",": "comma"}
OTHER_MARK = {".": ",", ",": "."}
EITHER_WAY = regex.compile(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")  # 1.234 is a little over one, or over a thousand
LONGEST = 64  # characters in a number
LONGEST_UNIT = 8  # characters. Checked apart from _PARTS, which would take three times as long to compile with it
MULTIPLES = {"": 1, "%": 0.01, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|Rs\.?"
_PARTS = (
    rf"^(?P<sign>[+-]?) ?(?P<before>{_CURRENCY}|) ?"
    r"(?P<digits>[+-]?[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][+-]?\d+)?) ?(?P<after>[\p{Sc}%°\pL][\pL/²³23]*|)$"
)
_POSSIBLE = r"^[^a-rt-z]*\d"  # no small letter but that of "Rs" comes before a number
_ANY_NUMBER = regex.compile(r"[(+−-]?\p{Sc}? ?[+-]?[.,]?\d[\d.,'\s]*(?:[eE][+-]?\d+)?[\p{Sc}%)]?")


def is_number(cell: str) -> bool:
    """Whether one cell could be a number without a unit other than a currency or percent sign."""
    return len(cell) <= LONGEST and bool(_ANY_NUMBER.fullmatch(cell.strip()))


def split_units(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's signed digits, and the unit before or after them; both are null where there is no number.

    >>> [part.to_pylist() for part in split_units(pa.array(["-$1,200", "(35)", "3.5 kg", "many"]))]
    [['-1,200', '-35', '3.5', None], ['$', '', 'kg', None]]
    >>> split_units(pa.array(["5 calories", "5 Kingsgate"]))[1].to_pylist()
    ['calories', None]
    """
    has_early_digit = pc.match_substring_regex(cells, r"(?s)^.{0,8}\pN")
    likely = pc.and_(pc.less_equal(pc.binary_length(cells), LONGEST), has_early_digit)
    cells = pc.if_else(likely, cells, None).cast(pa.string())
    cells = pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC"))
    if not pc.any(pc.match_substring_regex(cells, _POSSIBLE)).as_py():  # spares compiling _PARTS
        return pa.nulls(len(cells), pa.string()), pa.nulls(len(cells), pa.string())
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), "’", "'")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$", r"-\1")  # accountants' minus
    cells = pc.replace_substring_regex(cells, r"^(.*\d)-$", r"-\1")  # and SAP's
    parts = pc.extract_regex(cells, _PARTS)
    has_short_unit = pc.less_equal(pc.utf8_length(pc.struct_field(parts, "after")), LONGEST_UNIT)
    sign, before, digits, after = pc.if_else(has_short_unit, parts, None).flatten()
    return pc.binary_join_element_wise(sign, digits, ""), pc.binary_join_element_wise(before, after, "")


def parse(digits: pa.Array, mark: str) -> NDArray[np.float64]:
    """The values, with NaN for what is no number with this decimal mark. Groups of two digits are India's.

    >>> parse(pa.array(["1.234,5", "1 234", "12.5"]), ",").tolist()
    [1234.5, 1234.0, nan]
    """
    point = f"[{mark}]"
    group = f"[{OTHER_MARK[mark]}' ]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+{group}\d{{3}})"
    number = rf"^[+-]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?$"
    digits = pc.if_else(pc.match_substring_regex(digits, number), digits, None)
    for separator in (OTHER_MARK[mark], "'", " "):
        digits = pc.replace_substring(digits, separator, "")
    return as_floats(pc.replace_substring(digits, ",", "."))


def factor(written: str, unit: str, unit_rule: UnitRule) -> float:
    """What a number with the unit `written` is multiplied by in a column of `unit`; NaN if it does not belong there.

    >>> factor("", "kg", "optional"), factor("lb", "kg", "optional"), factor("$k", "$", "multiplied")
    (1, nan, 1000.0)
    """
    suffix = written.removeprefix(unit) if unit else regex.sub(_CURRENCY, "", written)  # which changes no size
    return MULTIPLES.get(suffix, np.nan) if unit_rule == "multiplied" or not suffix else np.nan


def as_floats(cells: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """Raises pa.ArrowInvalid unless each cell is null or a number as programs write it."""
    return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)

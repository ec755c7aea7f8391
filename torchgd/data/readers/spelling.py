"""When two spellings mean the same column, category or class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})  # as `value_key` spells them
NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
SHORT = 2  # letters in a code such as "a" or "Aa", whose case may carry meaning
RARE = 0.1  # of the commonest spelling's count: a slip, and not a code of its own


def name_key(name: str) -> str:
    """What is left of a column's name without its case, spaces and joining marks.

    >>> name_key(" Bill Length (mm)") == name_key("bill_length_mm")
    True
    """
    return re.sub(r"[\s_.()-]+", "", unicodedata.normalize("NFKC", name).casefold())


def value_key(value: str) -> str:
    """What is left of a label without its case, extra spaces, a final full stop, or a number's notation.

    >>> [value_key(value) for value in (">50K.", "New  York", "+1.0", "1e1")]
    ['>50k', 'new york', '1', '10']
    """
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().replace("\0", "").split())
    if NUMBER.fullmatch(key):
        digits = f"{Decimal(key):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return key.removesuffix(".") or key


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` means."""
    names = list(names)
    if name in names:
        return name
    key = name_key(name)
    matches = [other for other in names if key and name_key(other) == key]
    return matches[0] if len(matches) == 1 else None


def distinct_values(counts: Mapping[str, int], spelling: str = "auto") -> list[str]:
    """One spelling, the commonest, for each value that is not missing.

    Args:
        spelling: "exact" keeps every spelling apart, "NA" too; "merge" joins all with one `value_key`; "auto" joins
            them too, but for short codes that are common in both cases.

    >>> distinct_values({"Spam": 9, "spam.": 9, "NA": 3, "a": 5, "A": 5})
    ['A', 'a', 'Spam']
    """
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for value, count in sorted(counts.items()):
        if count and value:
            groups[value_key(value)][value] = count
    values = []
    for key in sorted(groups, key=lambda key: (float(key) if NUMBER.fullmatch(key) else np.inf, key)):
        (commonest, most), *others = groups[key].most_common()
        if spelling == "exact":
            values += sorted(groups[key])
        elif key not in MISSING:
            code = spelling == "auto" and len(key) <= SHORT and key.isalpha()
            values += sorted([commonest, *(value for value, count in others if code and count > RARE * most)])
    return values


def places_in(known: Sequence[str], values: Sequence[str]) -> NDArray[np.int32]:
    """Each value's index in `known`: of the same spelling, or else of the same key, or else −1."""
    exact = {value: index for index, value in enumerate(known)}
    if all(value in exact for value in values):
        return np.array([exact[value] for value in values], np.int32)
    keys = {value_key(value): index for value, index in reversed(exact.items())}
    return np.array([exact[value] if value in exact else keys.get(value_key(value), -1) for value in values], np.int32)

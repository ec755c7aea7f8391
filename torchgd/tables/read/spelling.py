"""When two spellings mean the same column, category or class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})  # as `value_key` spells them
NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
ZERO_PADDED = r"^0\d+$"
SHORT = 2  # letters in a code such as "a" or "Aa", whose case may carry meaning
RARE = 0.1  # of the commonest spelling's count: a slip, and not a code of its own
# Phones and word processors type these in place of a keyboard's marks.
TYPOGRAPHIC = dict.fromkeys("‘’‚‛‹›ʼ´′", "'") | dict.fromkeys("“”„‟«»″", '"') | {"–": "-", "—": "--"}


def plain_punctuation(text: str) -> str:
    """The text with straight quotation marks and apostrophes, and hyphens for dashes.

    >>> print(plain_punctuation("“It’s 9–5”"))
    "It's 9-5"
    """
    for mark, plain in () if text.isascii() else TYPOGRAPHIC.items():
        text = text.replace(mark, plain)
    return text


def name_key(name: str) -> str:
    """What is left of a column's name without its case, spaces and joining marks.

    >>> name_key(" Bill Length (mm)") == name_key("bill_length_mm")
    True
    """
    return re.sub(r"^\s*#|[\s_.()\ufeff-]+", "", unicodedata.normalize("NFKC", plain_punctuation(name)).casefold())


def value_key(value: str, folds_punctuation: bool = True) -> str:
    """What is left of a label without its case, extra spaces, curly marks, a final full stop, or a number's notation.

    >>> [value_key(value) for value in (">50K.", "New  York", "+1.0", "1e1")]
    ['>50k', 'new york', '1', '10']
    """
    value = plain_punctuation(value) if folds_punctuation else value
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().replace("\0", "").split())
    if NUMBER.fullmatch(key):
        digits = f"{Decimal(key):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if ":" in key:  # typed files differ in how many decimals they give a second
        key = re.sub(r"(?<=:\d\d)\.0+$", "", key)
    return key.removesuffix(".") or key


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` means."""
    names = list(names)
    if name in names:
        return name
    key = name_key(name)
    matches = [other for other in names if key and name_key(other) == key]
    return matches[0] if len(matches) == 1 else None


def is_whole_number(value: str) -> bool:
    """Whether it is a whole number in any notation, such as +1 or 1.0, and no code such as 01 or 1.10."""
    return bool(NUMBER.fullmatch(value)) and float(value).is_integer() and not re.match(ZERO_PADDED, value)


def na_among_codes(values: Collection[str]) -> list[str]:
    """The spellings of NA that look like most other values, and so may well not mean "missing".

    >>> na_among_codes(["EU", "NA", "APAC"]), na_among_codes(["yes", "no", "NA"])
    (['NA'], [])
    """

    def is_alike(value: str, na: str) -> bool:
        return 2 <= len(value) <= 5 and (value.isupper(), value.istitle()) == (na.isupper(), na.istitle())

    found = [value for value in values if value.lower() == "na"]
    others = [value for value in values if found and value.lower() not in MISSING]
    return [na for na in found if 2 * sum(value.isalpha() and is_alike(value, na) for value in others) > len(others)]


def distinct_values(
    counts: Mapping[str, int], spelling: str = "auto", kept: Collection[str] = (), folds_punctuation: bool = True
) -> list[str]:
    """One spelling, the commonest, for each value that is not missing.

    Args:
        spelling: "exact" keeps every spelling apart, "NA" too. "merge" joins all with one `value_key`. So does "auto",
            but for short codes that are common in both cases, and for numbers unless the column has only whole ones.
        kept: words for "missing" that are values here.

    >>> distinct_values({"Spam": 9, "spam.": 9, "NA": 3, "a": 5, "A": 5, "3.1": 1, "3.10": 1})
    ['3.1', '3.10', 'A', 'a', 'Spam']
    """
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for value, count in sorted(counts.items()):
        key = value_key(value, folds_punctuation)
        if count and value and (key not in MISSING or value in kept or spelling == "exact"):
            groups[key][value] = count
    has_codes = spelling == "auto" and not all(is_whole_number(value) for group in groups.values() for value in group)
    values = []
    for key in sorted(groups, key=lambda key: (float(key) if NUMBER.fullmatch(key) else np.inf, key)):
        (commonest, most), *others = groups[key].most_common()
        if spelling == "exact" or (has_codes and NUMBER.fullmatch(key)):
            values += sorted(groups[key])
        else:
            is_code = spelling == "auto" and len(key) <= SHORT and key.isalpha()
            common = (value for value, count in others if is_code and count > RARE * most)
            values += sorted([commonest, *(value for value in common if value.lower() == commonest.lower())])
    return values


class Vocabulary:
    """The classes or categories that a model knows. A cell matches one of the same spelling, or else of its key."""

    def __init__(self, known: Sequence[str], folds_punctuation: bool = True) -> None:
        self.known, self._key = known, partial(value_key, folds_punctuation=folds_punctuation)
        self.places = {value: index for index, value in enumerate(known)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {self._key(value): index for value, index in reversed(self.places.items())}

    def find(self, cells: Sequence[str]) -> NDArray[np.int32]:
        """Each cell's index among the known values, or −1."""
        exact = self.places
        places = [exact[cell] if cell in exact else self._by_key.get(self._key(cell), -1) for cell in cells]
        return np.array(places, np.int32)

"""When two spellings mean the same column, category or class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})  # as `value_key` spells them
NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
ZERO_PADDED = r"^0\d+$"
UNKNOWN, ABSENT = -1, -2  # the index of a label that the model does not know, and of a missing cell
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


class NameIndex:
    """Finds a column or a sheet by its name, or else by what is left of that as a `name_key`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @cached_property
    def _by_key(self) -> dict[str, str | None]:
        """None for a key that several names have."""
        by_key: dict[str, str | None] = {"": None}
        for name in self._names:
            key = name_key(name)
            by_key[key] = None if key in by_key else name
        return by_key

    def find(self, name: str) -> str | None:
        return name if name in self._names else self._by_key.get(name_key(name))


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
            but where letter case has a meaning, and for numbers unless the column has only whole ones.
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
        spellings = groups[key]
        if spelling == "exact" or (has_codes and NUMBER.fullmatch(key)):
            values += sorted(spellings)
        elif spelling == "auto" and len(spellings) > 1:
            values += sorted(_told_apart_by_case(spellings, key))
        else:
            values.append(spellings.most_common(1)[0][0])
    return values


def _told_apart_by_case(spellings: Counter[str], key: str) -> list[str]:
    """The commonest spelling, and others if their case has a meaning.

    It has in a short code that is common in both cases. It also has if a spelling that is no mere slip mixes its cases
    as nobody does by habit.

    >>> _told_apart_by_case(Counter(["AaBb", "aabb"]), "aabb"), _told_apart_by_case(Counter(["Yes", "YES"]), "yes")
    (['AaBb', 'aabb'], ['Yes'])
    """
    commonest, most = spellings.most_common(1)[0]
    cased = [value for value in spellings if value.lower() == commonest.lower()]
    common = [value for value in cased if spellings[value] > RARE * most]
    mixed = [value for value in cased if any(map(_has_mixed_case, re.findall(r"[^\W\d_]+", value)))]
    if len(mixed) > 1 or (len(common) > 1 and set(mixed) & set(common)):
        return cased
    if len(key) <= SHORT and key.isalpha():
        return common
    return [commonest]


def _has_mixed_case(word: str) -> bool:
    return word not in (word.lower(), word.upper(), word.capitalize())


class Vocabulary:
    """The classes or categories that a model knows. A cell matches one of the same spelling, or else of its key."""

    def __init__(self, known: Sequence[str], folds_punctuation: bool = True) -> None:
        self.known = known
        self._key = partial(value_key, folds_punctuation=folds_punctuation)
        self.places = {value: index for index, value in enumerate(known)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {self._key(value): index for value, index in reversed(self.places.items())}

    def match(self, cell: str) -> tuple[int, bool]:
        """The cell's index, or UNKNOWN or ABSENT; and whether the user should hear that it is spelled otherwise."""
        if cell in self.places:
            return self.places[cell], False
        key = self._key(cell)
        if key in self._by_key:
            place = self._by_key[key]
            # Formats differ in how they write whole numbers and booleans, which is no news.
            are_whole = is_whole_number(cell) and is_whole_number(self.known[place])
            return place, not are_whole and cell.lower() not in ("true", "false")
        if key in MISSING:
            return ABSENT, False
        if NUMBER.fullmatch(key) and abs(float(key)) < 1e38 and float(np.float32(key)) == float(key):
            # A float32 such as 0.1 has become 0.10000000149011612 on its way through Python.
            return self._by_key.get(self._key(str(np.float32(key))), UNKNOWN), False
        return UNKNOWN, False

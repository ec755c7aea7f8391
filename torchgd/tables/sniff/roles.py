"""Deciding from its sample what a column holds: numbers, dates, categories, text, or nothing of use."""

import re
from collections import Counter
from collections.abc import Collection
from statistics import fmean

import numpy as np
import pyarrow as pa

from torchgd.tables.features.text import length_in_words
from torchgd.tables.messages import option
from torchgd.tables.read.column import SAMPLE_ROWS, STRAY_SHARE, Column, Floats, Numbers
from torchgd.tables.read.dates import may_be_date
from torchgd.tables.read.numbers import MARKS, MULTIPLES
from torchgd.tables.read.schema import Role
from torchgd.tables.read.spelling import MISSING
from torchgd.tables.sniff.samples import Sample

FEW, MANY = 20, 100  # distinct values: no more than a plain category has, and more than most have
PLACEHOLDERS = 3  # different words, such as "unknown", may stand for a column's missing numbers
SHORT_TEXT = 300  # characters on average, below which words alone are too few and runs of characters help
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|row[\W_]?(number|no)?)$)|[a-z](Id|ID)$")
TIME_NAME = re.compile(
    r"(?i)^t$|(^|[\W_])((date)?time(stamp)?|date|step|period|second|minute|hour|day|week|month|quarter|year|age)s?(?![a-z])"
)
LIST_OF_NUMBERS = re.compile(r"\[(?=.*\.)\s*[-+\d.eE]+([\s,]+[-+\d.eE]+)+\s*\]", re.DOTALL)
EMPTY = Role("ignore", "empty")
COUNT = Role("ignore", "an identifier: it numbers the rows")
IN_ORDER = Role("number", "it follows the order of the rows")


def find_role(sample: Sample, alone: bool = False, is_time: bool = False) -> Role:
    """The role of a column for which the user chose none.

    Args:
        alone: it is the file's only input, and so is never left out as an identifier.
        is_time: the user has said that it tells the time.
    """
    if sample.column.has_plain_decimals and not sample.table.schema.is_typed:  # as thousands of columns may have
        return Role("number")
    may_identify = not (alone or is_time)
    named_as_id = may_identify and bool(IDENTIFIER_NAME.search(sample.name))
    if number := as_number(sample):
        whole = whole_numbers(sample.column, number)
        if whole is None:
            return number
        may_count = may_identify and not TIME_NAME.search(sample.name)
        if may_count and _counts_rows(whole, sample):
            return COUNT
        if not named_as_id:
            return IN_ORDER if may_count and not number.unit and _follows_rows(whole) else number
    elif not named_as_id and _holds_dates(sample.column):
        return Role("date")
    return _role_of_words(sample, alone, named_as_id)


def asked_role(sample: Sample, kind: str) -> Role:
    """The role of a column that the user gave to --number, --category or --text."""
    if kind == "number":
        role = Role("date") if _holds_dates(sample.column) else number_role(sample.column)
    else:
        role = text_role(sample.column) if kind == "text" else Role(kind)
    return role._replace(reason="as asked")


def number_role(column: Column, rare_units: Collection[str] = ()) -> Role:
    """The role that the column has if it holds numbers, with the unit that most of them have.

    Args:
        rare_units: those that the file has, but not this sample of it.
    """
    units = column.units + Counter(rare_units) if rare_units else column.units
    unit = column.usual_unit or max(rare_units, default="")
    if not unit:
        return Role("number")
    currency = re.sub(r"(k|K|M|B|bn)$", "", unit)
    endings = {written.removeprefix(currency) for written in units} & MULTIPLES.keys() - {"", "%"}
    # k means a thousand. K, M or B may be a unit or a code, unless the column has two of them.
    if "k" in endings or len(endings) > 1 or (currency and endings) or column.stores_percentages:
        currency = currency.removesuffix("%")
        return Role("number", f"in {currency}" if currency else "", currency, unit_rule="multiplied")
    # A unit of letters that few numbers have makes those strays: "3rd" among counts, or "2kg" among grams.
    if unit.isalpha() and (unit in rare_units or units[unit] < units[""]):
        return Role("number")
    return Role("number", f"in {unit}", unit, "required" if unit in MULTIPLES else "optional")


def text_role(column: Column) -> Role:
    counts = _counts(column)
    characters = sum(len(cell) * count for cell, count in counts.items())
    return Role("text", is_short=characters <= SHORT_TEXT * counts.total())


def as_number(sample: Sample) -> Role | None:
    """The role of a column of numbers, perhaps with a unit or a few stray words; None for any other column."""
    column = sample.column
    schema = sample.table.schema
    if sample.name in schema.categorical or not column.units or pa.types.is_boolean(column.cells.type):
        return None
    role = number_role(column)
    numbers = as_numbers(column, role)
    if not _fills(column, numbers):
        return None
    is_whole = _is_whole(numbers.values)
    if is_whole and column.is_zero_padded:
        return None
    # "1A" and "2A" are codes, where "1 kg" and "2 kg" are amounts.
    if len(role.unit) == 1 and role.unit.isupper() and distinct(numbers.values) <= FEW:
        return None
    # What a typed file stores as text is codes, such as postcodes or versions, unless it can only be amounts.
    if schema.is_typed and column.is_text and ((is_whole and not role.unit) or len(_counts(column)) <= FEW):
        return None
    return role


def as_numbers(column: Column, role: Role) -> Numbers:
    """Before the decimal mark is settled, which only a column of numbers needs."""
    return column.numbers(role.unit, None, role.unit_rule)


def whole_numbers(column: Column, role: Role) -> Floats | None:
    """The values if they are all whole, also if that takes reading 1.001 as over a thousand."""
    for mark in MARKS if column.evidence("number").doubtful is not None else [None]:
        values = column.numbers(role.unit, mark, role.unit_rule).values
        if _is_whole(values):
            return values
    return None


def distinct(values: Floats) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _is_whole(values: Floats) -> bool:
    return not (values > np.floor(values)).any()


def _holds_dates(column: Column) -> bool:
    """A few of its cells spare parsing all of most other columns."""
    values = column.levels.values
    some = values[:: 1 + len(values) // SAMPLE_ROWS].to_pylist()
    return (column.stores_dates or any(map(may_be_date, some))) and _fills(column, column.dates())


def _fills(column: Column, numbers: Numbers) -> bool:
    """Whether the column is these numbers or dates, but for a few stray cells or the same few words, as "unknown"."""
    found = len(numbers.values) - int(np.count_nonzero(np.isnan(numbers.values)))
    if not found or not len(numbers.strays):
        return found > 0
    if _is_ruled_out(column, numbers):
        return False
    words = _counts(column, numbers.strays)
    values = distinct(numbers.values)
    if values > 1:  # statistics programs write a dot for a missing number, and people a dash
        words = Counter({word: count for word, count in words.items() if word.strip(".-–—")})
    if found > words.total() and words.total() <= max(1, STRAY_SHARE * (found + words.total())):
        return True
    # In a short column even two cells are over that share. But "3+" is a value like the rest.
    if values > 1 and found > FEW / 2 and words.total() <= PLACEHOLDERS and not re.search(r"\d", "".join(words)):
        return True
    return values > FEW / 2 and len(words) <= PLACEHOLDERS


def _is_ruled_out(column: Column, numbers: Numbers) -> bool:
    """Whether cells that are written like the rest cannot be read, as 2014-15 after 2011-12, or 1,2,3 beside 1,3.

    Among many different values a rare one is a slip. One of only zeros and nines stands for a missing value.
    """
    readable = _counts(column, np.flatnonzero(~np.isnan(numbers.values)))
    alphabet = set("0123456789").union(*readable)
    alike = [word for word in _counts(column, numbers.strays) if alphabet >= set(word) and re.search("[1-8]", word)]
    has_few_values = len(readable) <= min(MANY, readable.total() / 2)
    return len(alike) > (0 if has_few_values else max(1, STRAY_SHARE * len(readable)))


def _counts(column: Column, rows: np.ndarray | slice = slice(None)) -> Counter[str]:
    """Of the cells that are not missing."""
    counts = column.levels.counts(rows)
    return Counter({cell: count for cell, count in counts.items() if count and cell.lower() not in MISSING})


def _distinct_share(counts: Counter[str], share: float) -> float:
    """The file's different values as a share of its filled cells, estimated from a sample (Chao and Lin, 2012)."""
    frequencies = Counter(counts.values())
    once, twice = frequencies[1], frequencies[2]
    unseen = once**2 / (2 * twice + once * share / (1 - share)) if once and share < 1 else 0
    return (len(counts) + unseen) * share / counts.total()


def _role_of_words(sample: Sample, alone: bool, named_as_id: bool) -> Role:
    """For a column that holds neither numbers nor dates."""
    counts = _counts(sample.column)
    if not counts:
        return EMPTY
    distinct_share = _distinct_share(counts, sample.share)
    has_enough_rows = counts.total() >= FEW / 2
    is_unique = distinct_share > 0.9 and has_enough_rows and not alone
    is_varied = distinct_share > 0.5
    if named_as_id:
        return Role("ignore", "an identifier") if is_unique else Role("category", "named as an identifier, but repeats")
    if sample.column.is_mostly_numbers():
        reason = _why_not_numbers(sample, len(counts) > FEW, is_varied)
        return Role("ignore" if is_unique else "category", reason and f"{reason}; see " + option("number"))

    some = list(counts)[:: max(1, len(counts) // SAMPLE_ROWS)]
    if len(counts) > 1 and all(map(LIST_OF_NUMBERS.fullmatch, some)):
        raise ValueError(
            f"{sample.table.source}: column {sample.name!r} holds lists of numbers. Give each number a column, or save "
            "the lists in a Parquet file, or leave them out with " + option("ignore")
        )
    words = fmean(map(length_in_words, some))
    are_phrases = words >= 2 and is_varied and has_enough_rows
    are_sentences = words >= 3 and (is_varied or len(counts) > MANY)
    if are_phrases or are_sentences or (alone and (is_varied or words >= 4)):
        return text_role(sample.column)
    if is_unique:
        return Role("ignore", f"an identifier: nearly every row differs, as {some[0][:FEW]!r}")
    if len(counts) > 3 * FEW:
        at_least = "over " if sample.share < 1 and 1 in counts.values() else ""
        return Role("category", f"{at_least}{len(counts):,} values, as {some[0][:FEW]!r}")
    return Role("category")


def _why_not_numbers(sample: Sample, has_many_values: bool, is_varied: bool) -> str:
    """Why a column of mostly numbers is taken for codes. With many values that have decimals or a unit, it stops."""
    table = sample.table
    name = sample.name
    column = sample.column
    role = number_role(column)
    numbers = as_numbers(column, role)
    if column.is_zero_padded and not len(numbers.strays):
        return "codes with leading zeros"
    if len(numbers.strays):
        row, fault = int(numbers.strays[0]), "is not a number like most of the column"
        are_codes = not is_varied and _is_ruled_out(column, numbers)
        if has_many_values and not are_codes and (role.unit or not _is_whole(numbers.values)):
            more = f" (and {len(numbers.strays) - 1:,} more)" if sample.share == 1 else ""
            raise ValueError(
                f"{table.where(row, name)}{more}: {table.cell(row, name)} {fault}. Say what the column is with "
                + (option("number") + " (which takes words as missing), " + option("category"))
                + (" or " + option("ignore"))
            )
    elif table.schema.is_typed and column.is_text:
        row, fault = int(np.isnan(numbers.values).argmin()), "is stored as text"
        advice = "so the column holds codes; " + option("number") + " reads it as numbers"
        table.file_notes.add(table.where(row, name), f"{table.cell(row, name)} {fault}, " + advice)
    else:
        return ""
    if not has_many_values:
        return ""
    return f"{table.cell(row, name)} ({table.schema.place_word} {table.places[row]}) {fault}"


def _counts_rows(values: Floats, sample: Sample) -> bool:
    """Whether whole numbers run on one by one, with one for each row of the file, in any order."""
    span = np.fmax.reduce(values) - np.fmin.reduce(values) + 1
    if abs(span - sample.rows) > STRAY_SHARE * sample.rows:
        return False
    filled = int(np.count_nonzero(~np.isnan(values)))
    return filled >= FEW / 2 and filled > sample.share * sample.rows / 2 and distinct(values) == filled


def _follows_rows(values: Floats) -> bool:
    """Whether most rows bring a new value, and those rise or fall down the file, as ticket numbers with gaps do."""
    values = values[~np.isnan(values)]
    _, first_rows = np.unique(values, return_index=True)
    if len(first_rows) < max(FEW, len(values)) / 2:
        return False
    rising = np.mean(np.diff(first_rows) > 0)
    return bool(min(rising, 1 - rising) <= STRAY_SHARE)

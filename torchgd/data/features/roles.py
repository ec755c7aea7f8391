"""Deciding what each column of a table is: a number, a category, a date, text, or of no use."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchgd.data.features.text import length_in_words
from torchgd.data.readers.numbers import parse_dates
from torchgd.data.readers.reading import FILE, TEXT
from torchgd.data.readers.spelling import MISSING
from torchgd.data.readers.table import SAMPLE_ROWS, Table

STRAY_SHARE = 0.05  # of a number column's cells may be words
FEW = 20  # distinct values: no more than a plain category has
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|row[\W_]?(number|no)?)$)|[a-z](Id|ID)$")
OTHER_DATE = re.compile(r"\d{1,4}[./-](\d{1,2}|[A-Za-z]{3})[./-]\d{2,4}\b.{0,15}")


class Role(NamedTuple):
    """What a column is taken for ("number", "category", "date", "text" or "ignore"), and why if that is not plain."""

    kind: str
    reason: str = ""
    unit: str = ""


def assign_roles(table: Table, target: str, overrides: Mapping[str, str] | None, rows: int) -> dict[str, Role]:
    """A role for every column but the target.

    Args:
        overrides: the kind that the user chose, by column.
        rows: in the file, of which the table may be a random sample.
    """
    chosen = {table.find(name): kind for name, kind in (overrides or {}).items()}
    if target in chosen:
        raise ValueError(f"{target!r} is the target: --model decides whether it holds classes or numbers")
    names = [name for name in table.columns if name != target]
    roles = {}
    for name in names:
        if name in chosen:
            roles[name] = Role(chosen[name], "as asked", table.unit(name) if chosen[name] == "number" else "")
        elif table.place_word == FILE:
            roles[name] = Role("text") if name == TEXT else Role("ignore", "not the content")
        else:
            roles[name] = _role(table, name, rows, alone=len(names) == 1)
    return roles


def as_number(table: Table, name: str) -> Role | None:
    """The role of a column of numbers, perhaps with a unit or a few stray words; None for any other column."""
    for unit in dict.fromkeys(["", table.unit(name)]) if table.has_numbers(name) else ():
        values, strays = table.numbers(name, unit)
        found = len(values) - np.count_nonzero(np.isnan(values))
        if not found:
            continue
        # "1A" and "2A" are codes, where "1 kg" and "2 kg" are amounts.
        if len(unit) == 1 and unit.isupper() and _distinct(values) <= FEW:
            continue
        few = found > len(strays) and len(strays) <= max(1, STRAY_SHARE * (found + len(strays)))
        # Many cells with the same few words, such as "unknown", among many different numbers.
        if few or (len(np.unique(table.levels(name).codes[strays])) <= 3 and _distinct(values) > FEW / 2):
            return Role("number", f"in {unit}" if unit else "", unit)
    return None


def _distinct(values: np.ndarray) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _role(table: Table, name: str, rows: int, alone: bool) -> Role:
    """A table's only input is never left out as an identifier."""
    named_as_id = bool(IDENTIFIER_NAME.search(name)) and not alone
    if number := as_number(table, name):
        values = table.numbers(name, number.unit).values
        if not alone and _counts_rows(values, rows):
            return Role("ignore", "an identifier: it numbers the rows")
        if not (named_as_id and np.all(np.nan_to_num(values) % 1 == 0)):
            return number

    counts = {cell: count for cell, count in table.levels(name).counts().items() if cell.lower() not in MISSING}
    filled = sum(counts.values())
    if not filled:
        return Role("ignore", "empty")
    unique = len(counts) > 0.9 * filled and filled >= FEW / 2
    if named_as_id:
        return Role("ignore", "an identifier") if unique else Role("category", "named as an identifier, but repeats")
    sample = list(counts)[:: max(1, len(counts) // SAMPLE_ROWS)]
    some_dates = not np.isnan(parse_dates(pa.array(sample))).all()
    if some_dates and np.count_nonzero(~np.isnan(table.dates(name).values)) >= (1 - STRAY_SHARE) * filled:
        return Role("date")
    if len(counts) > FEW and all(map(OTHER_DATE.fullmatch, sample)):
        return Role("ignore", "dates whose day and month could be swapped: write them as 2024-12-31")
    if len(counts) > FEW and table.has_numbers(name):
        strays = table.numbers(name, table.unit(name)).strays
        if filled > 2 * len(strays) > 0:
            return _mixed(table, name, int(strays[0]), len(strays), filled)
    length = fmean(map(length_in_words, sample))
    varied = len(counts) > filled / 2
    if (length >= 2 and varied and (filled >= FEW / 2 or length >= 3)) or (length >= 3 and len(counts) > 5 * FEW):
        return Role("text")
    if alone and (varied or length >= 4):
        return Role("text")
    if unique:
        return Role("ignore", f"an identifier: nearly every row differs, as {sample[0][:FEW]!r}")
    return Role("category", f"{len(counts):,} values, as {sample[0][:FEW]!r}" if len(counts) > 3 * FEW else "")


def _mixed(table: Table, name: str, row: int, words: int, filled: int) -> Role:
    """Mostly numbers, but with too many different words to pass over: codes, as a rule."""
    if np.any(np.nan_to_num(table.numbers(name, table.unit(name)).values) % 1) or table.unit(name):
        raise ValueError(
            f"{table.where(row, name)}: {table.cell(row, name)} is not a number like most of the column, and nor are "
            f"{words - 1:,} more of its {filled:,} cells. Mend them, or say what the column is with --number (which "
            "takes them as missing), --category or --ignore"
        )
    example = f"{table.cell(row, name)} ({table.place_word} {table.places[row]})"
    return Role("category", f"whole numbers among {words:,} cells like {example}; see --number")


def _counts_rows(values: np.ndarray, rows: int) -> bool:
    """Whether the values are those of 0, 1, 2, ... or 1, 2, 3, ... up to the number of rows, in any order."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    missed = FEW * (rows / len(values) - 1)  # how many of the first a sample may well lack
    if len(values) < FEW / 2 or not 0 <= low <= 1 + missed or not rows * 0.95 <= high - low + 1 <= rows * 1.05:
        return False
    values = values[~np.isnan(values)]
    return bool(np.all(values % 1 == 0)) and _distinct(values) == len(values)

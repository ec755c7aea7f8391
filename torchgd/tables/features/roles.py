"""Deciding what each column of a table is: a number, a category, a date, text, or of no use."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchgd.runtime.parallel import side_by_side
from torchgd.tables.features.text import length_in_words
from torchgd.tables.read.column import PLACEHOLDERS, SAMPLE_ROWS, STRAY_SHARE, Column, Floats, Numbers, is_text
from torchgd.tables.read.numbers import MULTIPLES, UnitRule
from torchgd.tables.read.reading import FILE, TEXT
from torchgd.tables.read.spelling import MISSING
from torchgd.tables.read.table import Table

FEW = 20  # distinct values: no more than a plain category has
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|row[\W_]?(number|no)?)$)|[a-z](Id|ID)$")
TIME_NAME = re.compile(
    r"(?i)^t$|(^|[\W_])(time|step|period|second|minute|hour|day|week|month|quarter|year|age)s?(?![a-z])"
)


class Role(NamedTuple):
    """What a column is taken for, and why if that is not plain.

    Attributes:
        kind: "number", "category", "date", "text" or "ignore".
        unit, unit_rule: a number's, as for `Table.numbers`.
    """

    kind: str
    reason: str = ""
    unit: str = ""
    unit_rule: UnitRule = "optional"


def assign_roles(table: Table, target: str, overrides: Mapping[str, str] | None, rows: int) -> dict[str, Role]:
    """A role for every column but the target.

    Args:
        overrides: the kind that the user chose, by column.
        rows: in the file, of which the table may be a random sample.
    """
    chosen = {table.find(name): kind for name, kind in (overrides or {}).items()}
    if chosen.get(target) in ("text", "ignore"):
        raise ValueError(f"{target!r} is the target, so it cannot be given to --{chosen[target]}")
    names = [name for name in table.columns if name != target]
    inputs = [name for name in names if name not in table.index and chosen.get(name) != "ignore"]
    # Parsing takes most of the time, and each column keeps what it has parsed.
    columns = [table.column(name) for name in inputs if name not in chosen]
    side_by_side(lambda column, _: column.units, columns, len(table) * len(columns))
    roles = {}
    for name in names:
        if chosen.get(name) == "number":
            column = table.column(name)
            roles[name] = (Role("date") if _is_dates(column) else number_role(column))._replace(reason="as asked")
        elif name in chosen:
            roles[name] = Role(chosen[name], "as asked")
        elif table.place_word == FILE:
            roles[name] = Role("text") if name == TEXT else Role("ignore", "not the content")
        elif name in table.index and inputs:
            roles[name] = Role("ignore", "a data frame's index")
        else:
            roles[name] = _role(table, name, rows, alone=len(inputs) <= 1)
    return roles


def number_role(column: Column) -> Role:
    """The role that the column has if it holds numbers, with the unit that most of them have."""
    units, unit = column.units, column.usual_unit
    currency = re.sub(r"(k|K|M|B|bn)$", "", unit)
    endings = {written.removeprefix(currency) for written in units} & MULTIPLES.keys() - {"", "%"}
    # k means a thousand. K, M or B may be a unit or a code, unless the column has two of them.
    if "k" in endings or len(endings) > 1 or (currency and endings) or column.stores_percentages:
        currency = currency.removesuffix("%")
        return Role("number", f"in {currency}" if currency else "", currency, unit_rule="multiplied")
    # A unit of letters that few numbers have makes those strays: "3rd" among counts, or "2kg" among grams.
    if unit.isalpha() and units[unit] < units[""]:
        unit = ""
    return Role("number", unit and f"in {unit}", unit, "required" if unit and unit in MULTIPLES else "optional")


def as_number(table: Table, name: str) -> Role | None:
    """The role of a column of numbers, perhaps with a unit or a few stray words; None for any other column."""
    column = table.column(name)
    if name in table.not_numbers or not column.units or pa.types.is_boolean(column.cells.type):
        return None
    role = number_role(column)
    numbers = _numbers(column, role)
    if not _fills(column, numbers) or (_is_whole(numbers.values) and column.is_zero_padded):
        return None
    # "1A" and "2A" are codes, where "1 kg" and "2 kg" are amounts.
    return None if len(role.unit) == 1 and role.unit.isupper() and distinct(numbers.values) <= FEW else role


def _fills(column: Column, numbers: Numbers) -> bool:
    """Whether the column is these numbers or dates, but for a few stray cells or the same few words, as "unknown"."""
    found, strays = np.count_nonzero(~np.isnan(numbers.values)), numbers.strays
    if found > len(strays) and len(strays) <= max(1, STRAY_SHARE * (found + len(strays))):
        return True
    return distinct(numbers.values) > FEW / 2 and len(np.unique(column.levels.codes[strays])) <= PLACEHOLDERS


def _numbers(column: Column, role: Role) -> Numbers:
    """Before the decimal mark is settled, which only a column of numbers needs."""
    return column.numbers(role.unit, None, role.unit_rule)


def distinct(values: Floats) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _is_whole(values: Floats) -> bool:
    return not any((part > np.floor(part)).any() for part in (values[:SAMPLE_ROWS], values))


def _is_dates(column: Column) -> bool:
    """A sample spares parsing all of most other columns."""
    sample = column.cells.take(np.arange(0, len(column.cells), 1 + len(column.cells) // (10 * SAMPLE_ROWS)))
    return not np.isnan(Column(sample).dates().values).all() and _fills(column, column.dates())


def _role(table: Table, name: str, rows: int, alone: bool) -> Role:
    """A table's only input is never left out as an identifier, nor is a count of days or the like."""
    column, named_as_id = table.column(name), bool(IDENTIFIER_NAME.search(name)) and not alone
    if number := as_number(table, name):
        values = table.numbers(name, number.unit, None, number.unit_rule).values
        if not (alone or TIME_NAME.search(name)) and _counts_rows(values, rows):
            return Role("ignore", "an identifier: it numbers the rows")
        if not (named_as_id and _is_whole(values)):
            return number
    elif not named_as_id and _is_dates(column):
        return Role("date")

    counts = {cell: count for cell, count in column.levels.counts().items() if cell.lower() not in MISSING}
    filled = sum(counts.values())
    if not filled:
        return Role("ignore", "empty")
    # In a sample of the file, a value's other rows are seen only as often as the sample's share of the rows.
    unique = filled - len(counts) < 0.1 * filled * len(table) / rows and filled >= FEW / 2
    if named_as_id:
        return Role("ignore", "an identifier") if unique else Role("category", "named as an identifier, but repeats")
    sample = list(counts)[:: max(1, len(counts) // SAMPLE_ROWS)]
    if column.is_mostly_numbers():
        reason = _why_not_numbers(table, name, many=len(counts) > FEW)
        return Role("ignore" if unique and not alone else "category", reason and f"{reason}; see --number")
    length = fmean(map(length_in_words, sample))
    varied = len(counts) > filled / 2
    if (length >= 2 and varied and (filled >= FEW / 2 or length >= 3)) or (length >= 3 and len(counts) > 5 * FEW):
        return Role("text")
    if alone and (varied or length >= 4):
        return Role("text")
    if unique and not alone:
        return Role("ignore", f"an identifier: nearly every row differs, as {sample[0][:FEW]!r}")
    return Role("category", f"{len(counts):,} values, as {sample[0][:FEW]!r}" if len(counts) > 3 * FEW else "")


def _why_not_numbers(table: Table, name: str, many: bool) -> str:
    """Why a column of mostly numbers is taken for codes. `many` with decimals or a unit are an error."""
    role = number_role(column := table.column(name))
    values, strays, _ = _numbers(column, role)
    if name in table.not_numbers and is_text(column.cells):
        rows, fault = np.flatnonzero(~np.isnan(values)), "is stored as text"
        if not column.is_zero_padded:
            table.note(rows, f"{{cell}} {fault}, so the column holds codes; --number reads it as numbers", name)
    elif len(strays):
        rows, fault = strays, "is not a number like most of the column"
    else:
        return "codes with leading zeros" if column.is_zero_padded else ""
    if many and (role.unit or not _is_whole(values)):
        raise ValueError(
            f"{table.where(rows[0], name)} (and {len(rows) - 1:,} more): {table.cell(rows[0], name)} {fault}. Say what "
            "the column is with --number (which takes words as missing), --category or --ignore"
        )
    return f"{table.cell(rows[0], name)} ({table.place_word} {table.places[rows[0]]}) {fault}" if many else ""


def _counts_rows(values: Floats, rows: int) -> bool:
    """Whether the values are those of 0, 1, 2, ... or 1, 2, 3, ... up to the number of rows, in any order."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    missed = FEW * (rows / len(values) - 1)  # how many of the first a sample may well lack
    if len(values) < FEW / 2 or not 0 <= low <= 1 + missed or not rows * 0.95 <= high - low + 1 <= rows * 1.05:
        return False
    values = values[~np.isnan(values)]
    return _is_whole(values) and distinct(values) == len(values)

"""Leaving out a report's totals: the rows that are labelled so, and that add up the rows above or end the file."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from torchgd.tables.messages import option
from torchgd.tables.read.cells import Mask, as_mask, contains, is_word
from torchgd.tables.read.column import SAMPLE_ROWS, Column, Floats, Rows
from torchgd.tables.read.table import Table

TOTAL = (
    r"(grand |sub-?|sous-)?totals?|sum|(zwischen)?summe|gesamt|(sub)?(totale|totaal)|suma|итого|всего|"
    r"合计|合計|总计|小计|小計|합계|소계"
)
LABEL = rf"(?i)^\s*((\S+ ){{0,3}}({TOTAL})|({TOTAL}):?( \S+){{1,3}}):?\s*$"  # as "North Total" or "Total North"
LABEL_COLUMNS = 3  # at the left, where a subtotal's label is looked for
FOOTER_ROWS = 2  # as "Total" and "Grand total"
TOTAL_TOLERANCE = 0.01  # the share by which a total may miss the sum of the rounded numbers above it


def without_totals(tables: Iterable[Table]) -> Iterator[Table]:
    """The batches of text without their totals. If any row has such a label, the file is read again to judge it."""

    @cache
    def totals() -> list[int]:
        labelled: list[int] = []
        for table in tables:
            labelled += table.places[_labelled(table)].tolist()
        footer = _footer(tables, last=table)
        others = np.setdiff1d(labelled, footer)
        return footer + (_subtotals(tables, others) if len(others) else [])

    for table in tables:
        reading = table.schema.reading
        if not (reading.keep_totals or reading.every_record):
            labelled = _labelled(table)
            if labelled.any() or _last_labels(table):
                is_total = np.isin(table.places, totals())
                table.note(np.flatnonzero(is_total), "a total, skipped; " + option("keep_totals", True) + " keeps it")
                doubt = "labelled like a total, but read as data. Delete such rows if they add up others"
                table.note(np.flatnonzero(labelled & ~is_total), doubt)
                table = table.without(np.flatnonzero(is_total))
        if len(table):
            yield table


def _labelled(table: Table) -> Mask:
    labelled = np.zeros(len(table), bool)
    for cells in islice(table.columns.values(), LABEL_COLUMNS):
        if contains(cells, f"(?i){TOTAL}"):
            labelled |= as_mask(pc.match_substring_regex(cells, LABEL))
    return labelled


def _last_labels(table: Table) -> list[tuple[str, str]]:
    """From the last row up, while a row's only word is one for "total": that word's column, and the word."""
    labels: list[tuple[str, str]] = []
    for row in range(len(table))[3:][::-1][:FOOTER_ROWS]:
        cells = ((name, (cells[row].as_py() or "").strip()) for name, cells in table.columns.items())
        words = list(islice(((name, cell) for name, cell in cells if is_word(cell)), 2))
        if len(words) != 1 or not re.fullmatch(rf"(?i)({TOTAL})[:.]?", words[0][1]):
            break
        labels += words
    return labels


def _footer(tables: Iterable[Table], last: Table) -> list[int]:
    """The places of the totals that end the file. A word that rows above have too is a value, as a brand is."""
    labels = _last_labels(last)
    counts = {(name, word): sum(own.column(name).count(word) for own in tables) for name, word in labels}
    while any(counts[label] > labels.count(label) for label in labels):
        labels.pop()
    return last.places[len(last) - len(labels) :].tolist()


def _subtotals(tables: Iterable[Table], labelled: Rows) -> list[int]:
    """Those of the labelled rows' places that add up, if most do. If few do, that is chance."""
    first = next(iter(tables))
    tops = {name: Column(cells[:SAMPLE_ROWS]) for name, cells in first.columns.items()}
    units = {name: top.usual_unit for name, top in tops.items() if top.is_mostly_numbers()}
    if not units:
        return []
    ruled_out = {mark for name in units for mark in tops[name].evidence("number").against}
    has_commas = "." in ruled_out or (first.schema.separator == ";" and "," not in ruled_out)
    mark = first.schema.reading.decimal or ("," if has_commas else ".")

    sums = _RunningSums(len(units))
    totals = []
    for table in tables:
        numbers = np.column_stack([Column(table.columns[name]).numbers(units[name], mark).values for name in units])
        start = 0
        for row in np.flatnonzero(np.isin(table.places, labelled)).tolist():
            sums.add(numbers[start:row])
            if sums.is_total(numbers[row]):
                totals.append(int(table.places[row]))
            start = row + 1
        sums.add(numbers[start:])
    return totals if 2 * len(totals) > len(labelled) else []


class _RunningSums:
    """The sums of the records so far, and what they were at each place where a total's rows may begin."""

    def __init__(self, width: int) -> None:
        self._now = np.zeros(1 + width)  # the first entry counts the rows
        self._starts = [self._now]  # at the top of the file, and after each total
        self._after_label = self._now

    def add(self, records: Floats) -> None:
        self._now = self._now + np.append(len(records), np.nansum(records, axis=0))

    def is_total(self, row: Floats) -> bool:
        """Whether a labelled row adds up the rows since such a place. If not, it is added as a record."""
        for depth in reversed(range(len(self._starts) + 1)):
            start = self._starts[depth] if depth < len(self._starts) else self._after_label
            if self._adds_up(row, self._now - start):
                self._starts[depth + 1 :] = [self._now]  # the totals within it are done with
                self._after_label = self._now
                return True
        self.add(row[None])
        self._after_label = self._now
        return False

    @staticmethod
    def _adds_up(row: Floats, sums: Floats) -> bool:
        """Half of the numbers must be sums, as others may be means. All must, to be the total of a single row."""
        telling = np.abs(row) > 0
        matches = np.count_nonzero(telling & (np.abs(sums[1:] - row) <= TOTAL_TOLERANCE * np.abs(row)))
        needed = np.count_nonzero(telling) / (2 if sums[0] > 1 else 1)
        return bool(matches and matches >= needed)

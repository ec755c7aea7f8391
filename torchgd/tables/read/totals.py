"""The rows of a report that add up others.

A report sets its totals apart in one way: by a label such as "Total North", by leaving some column empty, or not at
all. Each way is tried on the file's first rows, and one is believed only if the rows that it marks add up so often, and
to so many digits, that chance is ruled out. Evidence is counted in digits: n of them are a chance of 1 in 10ⁿ.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.read.column import Column, Floats, Mask, Rows, as_mask, blank_cells, contains
from torchgd.tables.read.layout import FEW_ROWS, is_word, numeric_columns
from torchgd.tables.read.spelling import value_key
from torchgd.tables.read.table import Table

TOTAL = (
    r"(grand |sub-?|sous-)?totals?|sum|(zwischen)?summe|gesamt|(sub)?(totale|totaal)|suma|итого|всего|"
    r"合计|合計|总计|小计|小計|합계|소계"
)
LABEL = rf"(?i)^\s*((\S+ ){{0,3}}({TOTAL})|({TOTAL}):?( \S+){{1,3}}):?\s*$"  # as "North Total" or "Total North"
LABEL_COLUMNS, SUMMED_COLUMNS = 3, 30  # at the left, where labels and where numbers are looked for
TOP_ROWS, TOP_BYTES = 10_000, 2**22  # the most that are read to see whether a file has totals
LEVELS = 4  # of totals within totals
FOOTER_ROWS = 2  # as "Total" and "Grand total"
KEEP = "--keep-totals takes it for data"
UNIT = 1e-4  # numbers are counted in whole units, so that their sums are exact
CERTAIN, HOPELESS = 4, -8  # digits of evidence
LABELLED, UNMARKED = 3, 2  # digits that labels are worth, and that each total which nothing marks must pay

Marking = Literal["labelled", "unmarked"] | int  # or else labelled or empty in the column of this index


def without_totals(tables: Iterator[Table]) -> Iterator[Table]:
    """The parts of a file without their totals. Where every record is to stay, they are listed in `totals` instead."""
    ahead: list[Table] = []

    def top(rows: int) -> pa.Table:
        while sum(map(len, ahead)) < rows and (table := next(tables, None)) is not None:
            ahead.append(table)
        return pa.concat_tables(map(_left_columns, ahead), promote_options="permissive")[:rows]

    # The first few rows show which columns hold numbers, and some thousands whether any rows add up.
    sample = [[cell or "" for cell in row.values()] for row in top(FEW_ROWS).to_pylist()]
    numeric = np.flatnonzero(numeric_columns(sample)).tolist()
    marking, sums, several_add_up = None, _Sums(len(numeric)), False
    if is_checked := bool(numeric) and not ahead[0].reading.keep_totals:
        row_bytes = sum(len(cell) for row in sample for cell in row) // len(sample) + 10 * len(ahead[0].columns)
        cells = top(min(TOP_ROWS, FEW_ROWS + TOP_BYTES // row_bytes))
        mark = _decimal_mark(ahead[0], [row[index] for row in sample for index in numeric])
        marking, several_add_up = _certain_marking(cells, _numbers(cells, numeric, mark))
    while (table := ahead.pop(0) if ahead else next(tables, None)) is not None:
        if is_checked and len(table):
            cells = _left_columns(table)
            labelled, totals = _labelled(cells), []
            if marking is not None:
                checked = sums.check(_numbers(cells, numeric, mark), _marked(cells, labelled, marking))
                totals = [row for row, digits in checked if digits >= 0]
            if not (several_add_up or table.reading.every_record):
                _refuse_ambiguous(table, [row for row in totals if not labelled[row]])
            table = _without(table, np.array(totals, np.intp), np.flatnonzero(labelled))
        yield table


def _refuse_ambiguous(table: Table, unlabelled: list[int]) -> None:
    """A row with words of its own and one sum may be a region's total, or a payment that settles the invoices above."""
    for row in unlabelled:
        if any(map(is_word, table.row(row))):
            raise ValueError(
                f"{table.where(row)}: a number here is the sum of those above it, and nothing shows whether the row is "
                "a total or a record. Label such rows 'Total' to have them skipped, or add --keep-totals"
            )


def _without(table: Table, totals: Rows, labelled: Rows) -> Table:
    footer = _footer(table)
    totals, doubtful = np.setdiff1d(totals, footer), np.setdiff1d(labelled, np.append(totals, footer))
    table.note(footer, f"a row of totals, skipped; {KEEP}")
    table.note(doubtful, "labelled like a total, but read as data. Delete such rows if they add up others")
    if table.reading.every_record:
        table.note(totals, f"a total of the rows above it, which gets a prediction but counts in no score; {KEEP}")
        return replace(table, totals=totals).without(footer)
    table.note(totals, f"a total of the rows above it, skipped; {KEEP}")
    return table.without(np.append(totals, footer))


def _footer(table: Table) -> Rows:
    """The file's last rows, whatever their numbers, if each one's only word is for "total", and is in no row above."""
    rows = np.arange(len(table) if table.is_last else 0)
    if len(rows) and not any(table.row(rows[-1])):
        rows = np.delete(rows, table.empty_rows())
    labels = []
    for row in rows[3:][::-1][:FOOTER_ROWS]:
        words = [(name, cell) for name, cell in zip(table.columns, table.row(row), strict=True) if is_word(cell)]
        if len(words) != 1 or not re.fullmatch(TOTAL, value_key(words[0][1]).removesuffix(":")):
            break
        labels += words
    while any(table.column(name).count(word) > labels.count((name, word)) for name, word in labels):
        labels.pop()
    return rows[len(rows) - len(labels) :]


def _left_columns(table: Table) -> pa.Table:
    return pa.table(dict(islice(table.columns.items(), SUMMED_COLUMNS)))


def _labelled(cells: pa.Table) -> Mask:
    labelled = np.zeros(len(cells), bool)
    for column in cells.columns[:LABEL_COLUMNS]:
        if contains(column, f"(?i){TOTAL}"):
            labelled |= as_mask(pc.match_substring_regex(column, LABEL))
    return labelled


def _decimal_mark(table: Table, numbers: list[str]) -> str:
    against = Column(pa.chunked_array([numbers])).mark_evidence.against
    has_commas = "." in against or (table.separator == ";" and "," not in against)
    return table.reading.decimal or ("," if has_commas else ".")


def _marked(cells: pa.Table, labelled: Mask, marking: Marking) -> Mask | None:
    if isinstance(marking, int):
        return labelled | blank_cells(cells.column(marking))
    return labelled if marking == "labelled" else None


def _certain_marking(top: pa.Table, numbers: Floats) -> tuple[Marking | None, bool]:
    """The way of marking totals that the first rows bear out best, if certain; and whether several columns add up."""
    labelled, evidence, several = _labelled(top), dict[Marking, float](), dict[Marking, bool]()
    gapped = [index for index, cells in enumerate(top.columns) if (blank_cells(cells) & ~labelled).any()]
    markings: list[Marking] = ["labelled", *gapped, "unmarked"]
    for marking in markings:
        evidence[marking] = LABELLED if marking == "labelled" else 0
        sums = _Sums(numbers.shape[1])
        for _, digits in sums.check(numbers, _marked(top, labelled, marking)):
            evidence[marking] += digits
            if evidence[marking] < HOPELESS:
                break
        several[marking] = sums.several_add_up
    best = max(markings, key=evidence.__getitem__)
    return best if evidence[best] >= CERTAIN else None, several[best]


def _numbers(cells: pa.Table, numeric: list[int], mark: str) -> Floats:
    values = np.column_stack([Column(cells.column(index)).numbers("", mark).values for index in numeric])
    return np.rint(values.clip(-(2**62) * UNIT, 2**62 * UNIT) / UNIT)


class _Sums:
    """Running sums, as the program that wrote a report keeps them.

    The first is of the rows since the last marked one. The others are since the last total of each level or above.
    """

    def __init__(self, width: int) -> None:
        self._sums = np.zeros((1 + LEVELS, width))
        self._steps = np.zeros((1 + LEVELS, width), np.int64)  # the greatest common divisors of what was added
        self._counts = np.zeros((1 + LEVELS, 1), np.int64)
        self._last, self.several_add_up = np.zeros(width), False

    def check(self, numbers: Floats, marked: Mask | None) -> Iterator[tuple[int, float]]:
        """Each row that may be a total, with its evidence: −1 for one that is none, or not certainly one."""
        rows = np.flatnonzero(~np.isnan(numbers).all(1))
        numbers, start = numbers[rows], 0
        for at in self._unmarked(numbers) if marked is None else np.flatnonzero(marked[rows]).tolist():
            self._add(numbers[start:at])
            level, digits, all_fit = self._compare(numbers[at])
            if not (adds_up := digits >= 0 and (all_fit or marked is not None)):
                self._add(numbers[at : at + 1])
            ended = slice(max(level, 1) + 1 if adds_up else 1)
            self._sums[ended] = self._steps[ended] = self._counts[ended] = 0
            start, digits = at + 1, digits - UNMARKED if marked is None else digits
            yield rows[at], digits if adds_up and digits >= 0 else -1
        self._add(numbers[start:])

    def _unmarked(self, numbers: Floats) -> Iterator[int]:
        """The rows that are worth comparing: added across the columns, they are close to one of the running sums."""
        sizes, start = np.nansum(numbers, 1), 0
        added = np.cumsum(sizes) - sizes
        before = self._sums.sum(1, keepdims=True)
        while start < len(sizes):
            rows = slice(start, start + 1000)  # and not all, since the sums change with each row that is found
            misses = np.abs(before + added[rows] - sizes[rows]).min(0)
            if len(near := np.flatnonzero(misses < 1e-3 * np.abs(sizes[rows]))):
                yield (at := start + near[0])
                start, before = at + 1, self._sums.sum(1, keepdims=True) - added[at] - sizes[at]
            else:
                start = rows.stop

    def _add(self, numbers: Floats) -> None:
        if len(numbers):
            whole = np.where(np.isnan(numbers), 0, numbers).astype(np.int64)
            self._sums += whole.sum(0, dtype=float)
            self._steps = np.gcd(self._steps, np.gcd.reduce(whole))
            self._counts += len(numbers)
            self._last = numbers[-1]

    def _compare(self, row: Floats) -> tuple[int, float, bool]:
        """The level that the row fits best, the evidence that this is no chance, and whether several numbers all fit.

        A sum counts for its digits in steps of what was added: so 100 + 200 for as little as 1 + 2, and zeros or a
        group of one for nothing. It may be off by rounding. A number that is no sum, as a mean is, costs a digit.
        """
        filled, misses = ~np.isnan(row), np.abs(self._sums - row)
        rounding = np.minimum(self._counts // 2 * self._steps.astype(float), np.abs(row) / 100)
        fits = (misses <= rounding) & (self._counts > 0)
        digits = np.log10(np.fmax(np.abs(row) / (self._steps + 2 * misses + 0.5), 1))
        totals = np.where(fits, digits, -1.0 * filled).sum(1)
        level = int(totals.argmax())
        total, telling = totals[level], fits[level] & (digits[level] > 0)
        # Columns that are multiples of one another, as of miles and kilometres, all add up if one does.
        shares = self._last[telling] / row[telling]
        if len(shares) > 1 and np.ptp(shares) < np.abs(shares[0]) / 1000:
            total = min(total, digits[level, telling].min())
        elif len(shares) > 1 and total >= 0:
            self.several_add_up = True
        return level, total, bool(1 < fits[level].sum() == filled.sum())

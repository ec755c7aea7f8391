"""Deciding whether the target holds numbers or classes, and which classes."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchgd.tables.features.target import KEEP_NA
from torchgd.tables.messages import option
from torchgd.tables.read.libsvm import LABEL_WEIGHTS
from torchgd.tables.read.numbers import is_number
from torchgd.tables.read.spelling import (
    MISSING,
    NUMBER,
    ZERO_PADDED,
    Vocabulary,
    distinct_values,
    is_whole_number,
    na_among_codes,
    value_key,
)
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.roles import FEW, MANY, as_number, as_numbers, distinct
from torchgd.tables.sniff.samples import Sample

MAX_CLASSES = 10_000
MAX_SPELLINGS = 4 * MAX_CLASSES
MANY_CODES, LONE_SHARE = 1000, 0.05  # numbers as classes are suspect beyond so many, or if this share occur once


def _are_numbers(classes: list[str]) -> bool:
    """Whether all are numbers, and none is a code such as 007."""
    return all(NUMBER.fullmatch(name) and not re.match(ZERO_PADDED, name) for name in classes)


class Labels:
    """The target's cells: a sample of them, and where that is not enough, a count of them all."""

    def __init__(self, tables: Iterable[Table], sample: Sample) -> None:
        self._tables = tables
        self._sample = sample
        self._schema = sample.table.schema
        self._subject = f"{self._schema.source}: the target {sample.name!r}"

    @cached_property
    def _counts(self) -> Counter[str] | None:
        """How many rows have each spelling. None if there are too many spellings for classes."""
        counts = Counter[str]()
        for table in self._tables:
            levels = table.levels(self._sample.name)
            if len(levels.values) > MAX_SPELLINGS:  # before a million of them become Python's strings
                return None
            counts.update(levels.counts())
            if len(counts) > MAX_SPELLINGS:
                return None
        return counts

    def are_measurements(self) -> bool:
        """Numbers with more than two values are, unless they are a LIBSVM file's few whole numbers."""
        role = as_number(self._sample)
        if role is None:
            return False
        is_libsvm = self._schema.format == "libsvm"
        if not is_libsvm and distinct(as_numbers(self._sample.column, role).values) > 2:
            return True
        if self._counts is None:
            return True
        labels = [label for label in self._counts if is_number(label)]
        values = len(set(map(value_key, labels)))
        return values > 2 and not (is_libsvm and values <= MANY and all(map(is_whole_number, labels)))

    def classes(self, spelling: str, are_asked_for: bool) -> list[str]:
        """One spelling for each class.

        Args:
            are_asked_for: the user has said that every value is a class.
        """
        if self._counts is None:
            raise self._too_many(f"over {MAX_SPELLINGS:,}")
        counts = self._counts if are_asked_for or spelling == "exact" else self._without_stray_words(self._counts)
        # Parquet and data frames have nulls for what is missing, so their text is all labels.
        is_all_labels = self._schema.format == "arrow" and self._sample.column.is_text
        if spelling == "auto" and not is_all_labels:
            self._refuse_doubtful_na(counts)
        classes = distinct_values(counts, spelling, counts if is_all_labels and spelling == "auto" else ())
        if self._schema.format == "folder" and len(classes) in (0, self._sample.rows):
            raise ValueError(
                f"{self._schema.source} seems to have one file for each class, or tables. A folder needs a folder for "
                "each class, with a file for each text. Or join the files into one table, with a column for the class"
            )
        if len(classes) > min(MAX_CLASSES, max(FEW, self._sample.rows / 2)):
            raise self._too_many(f"{len(classes):,}")
        if len(classes) < 2:
            raise self._too_few(classes, counts)
        if not are_asked_for:
            self._refuse_continuous(classes)
        if spelling == "auto" and len(set(map(value_key, classes))) < len(classes):
            advice = "has classes that differ only in case or notation; " + option("spelling", "merge") + " joins them"
            self._sample.table.file_notes.add(self._schema.source, f"the target {self._sample.name!r} " + advice)
        return classes

    def sizes(self, classes: list[str]) -> NDArray[np.int64]:
        """How many of the file's rows each class has."""
        vocabulary = Vocabulary(classes)
        sizes = np.zeros(len(classes), np.int64)
        for label, count in (self._counts or {}).items():
            place, _ = vocabulary.match(label)
            if place >= 0:
                sizes[place] += count
        return sizes

    def label_type(self, classes: list[str]) -> str:
        """As the file stores the labels, or as pandas would read them from text."""
        column = self._sample.column
        keys = set(map(value_key, classes))
        if (self._schema.is_typed and column.is_text) or self._schema.format == "folder" or len(keys) < len(classes):
            return "text"
        if keys == {"true", "false"}:
            return "boolean"
        if not _are_numbers(classes):
            return "text"
        is_whole = not pa.types.is_floating(column.cells.type) and all(name.lstrip("+-").isdigit() for name in classes)
        return "integer" if is_whole else "float"

    def _without_stray_words(self, counts: Counter[str]) -> Counter[str]:
        """Among numbers a word such as "." is missing, as in any column. But "3+" is a class, unless it is alone."""
        numbers = Counter({label: count for label, count in counts.items() if is_number(label)})
        are_strays = all(counts[label] == 1 or not re.search(r"\d", label) for label in counts.keys() - numbers.keys())
        if len(set(map(value_key, numbers))) > 1 and are_strays and as_number(self._sample):
            return numbers
        return counts

    def _refuse_doubtful_na(self, counts: Counter[str]) -> None:
        for label in na_among_codes(counts):
            name = self._sample.name
            found = []
            for table in self._tables:
                values, codes = table.levels(name)
                rows = np.flatnonzero(codes == values.index(label).as_py())
                found += [(table.places[row], table.where(row, name)) for row in rows[:1]]
            raise ValueError(
                f"{min(found)[1]}: {label!r} may be a class like the others, or mean a missing value. "
                + (option("spelling", "exact") + " makes it a class, and ")
                + (option("spelling", "merge") + " leaves its rows out")
            )

    def _refuse_continuous(self, classes: list[str]) -> None:
        """Codes are few, or are numbered in a run, or each have several rows. Measurements are none of those."""
        if len(classes) <= FEW or not _are_numbers(classes):
            return
        if len(classes) <= MANY_CODES and np.count_nonzero(self.sizes(classes) == 1) <= LONE_SHARE * len(classes):
            return
        values = np.array(classes, float)
        if (values % 1).any() or np.ptp(values) > 2 * len(values):
            raise ValueError(
                f"{self._subject} looks continuous, with {len(classes):,} different numbers from {values.min():g} to "
                f"{values.max():g}, and this model predicts classes. Use "
                + (option("model", "regression") + ", or if they are classes, name the target with ")
                + (option("category") + " too")
            )

    def _too_many(self, count: str) -> ValueError:
        return ValueError(
            f"{self._subject} has {count} different values in {self._sample.rows:,} rows. The limit is {MAX_CLASSES:,} "
            "classes, with two rows each on average. For numbers, train with " + option("model", "regression")
        )

    def _too_few(self, classes: list[str], counts: Counter[str]) -> ValueError:
        found = f"only {classes[0]!r}" if classes else "no values"
        message = f"{self._subject} has {found}, and two classes are needed"
        if not classes and self._schema.format == "libsvm":
            message += f". {LABEL_WEIGHTS}"
        elif classes and (words := [label for label in counts if label and value_key(label) in MISSING]):
            message += f" ({words[0]!r} means missing" + KEEP_NA + ")"
        return ValueError(message)

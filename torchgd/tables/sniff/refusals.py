"""Refusing a file whose columns, taken as a whole, do not hold what they must. Each check reads as far as it needs."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from scipy import sparse

from torchgd.tables.features.encoders import Indexed
from torchgd.tables.features.target import Target
from torchgd.tables.read.column import Rows
from torchgd.tables.read.table import Table, listed
from torchgd.tables.sniff.roles import PLACEHOLDERS


def require_numbers(tables: Iterable[Table], names: Sequence[str]) -> None:
    """These columns of numbers or dates must not hold only other things, such as amounts in another unit.

    In a later file they may hold only a few words such as "-", since all their values may well be missing.
    """
    strays = dict.fromkeys(names, 0)  # in the columns that have shown no number so far
    first_stray: dict[str, str] = {}
    for table in tables:
        for name in list(strays):
            role = table.schema.roles[name]
            values, rows = table.dates(name) if role.kind == "date" else table.numbers(name)
            if not np.isnan(values).all():
                del strays[name]
            elif len(rows) and (table.schema.is_training or not _are_placeholders(table, name, rows)):
                strays[name] += len(rows)
                unit = f" in {role.unit}" if role.unit else ""
                fault = f"{table.where(rows[0], name)}: {table.cell(rows[0], name)} is not a {role.kind}{unit}"
                first_stray.setdefault(name, fault)
        if not strays:
            return
    for name, count in strays.items():
        if count > 1:
            raise ValueError(f"{first_stray[name]}, and nor is any other cell of the column")


def _are_placeholders(table: Table, name: str, rows: Rows) -> bool:
    cells, codes = table.levels(name)
    words = cells.take(np.unique(codes[rows]))
    return len(words) <= PLACEHOLDERS and not re.search("[1-9]", "".join(words.to_pylist()))


def require_labels(tables: Iterable[Table], target: Target) -> None:
    """Most of the target's cells must be its numbers or its classes. A model needs two to learn from."""
    known = 0
    unknown = 0
    first_unknown = ""
    for table in tables:
        _, is_known, others = target.cells(table)
        known += int(np.count_nonzero(is_known))
        unknown += len(others)
        if known >= max(unknown, 2 if table.schema.is_training else 1):
            return
        if len(others) and not first_unknown:
            first_unknown = f"{table.where(others[0], target.column)}: {table.cell(others[0], target.column)}"
    if known and known >= unknown:
        raise ValueError(f"{table.source} has one row to learn from, and at least two are needed")
    if not unknown:
        raise ValueError(f"{table.source} has no row with a value for {target.column!r}")
    if target.classes is None:
        raise ValueError(f"{first_unknown} is not a number, and regression needs numbers")
    raise ValueError(
        f"{first_unknown} is none of the model's classes, and nor are most labels. The classes are "
        + listed(target.classes)
    )


def require_same_base(tables: Iterable[Table], feature: Indexed) -> None:
    """A LIBSVM file counts from 1, unlike the training file, if it never uses 0 and ends one past the last index."""
    if feature.indices[0]:
        return
    shifted_width = int(feature.indices[-1]) + 2
    rows = 0
    is_shifted = False
    for table in tables:
        matrix = cast(sparse.csr_matrix, table.matrix)
        if not matrix.indices.all() or matrix.shape[1] > shifted_width:
            return
        rows += len(table)
        is_shifted |= matrix.shape[1] == shifted_width
    if is_shifted and rows > 1:
        raise ValueError(f"{table.source} seems to count its features from 1, but the training file did from 0")

"""Refusing a file whose columns, taken as a whole, do not hold what they must. Each check reads as far as it needs."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from scipy import sparse

from torchgd.tables.features.encoders import Indexed
from torchgd.tables.features.target import Target
from torchgd.tables.messages import option
from torchgd.tables.read.column import Floats, Rows
from torchgd.tables.read.table import Table, listed
from torchgd.tables.sniff.roles import COUNT, IDENTIFIER_NAME, IN_ORDER, PLACEHOLDERS, number_role, whole_numbers

EXPLAINED = 0.01  # the share of the target's variance below which a column is of no account
TESTED_ROWS, TESTED_CLASSES = 2**16, 10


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
    known, unknown, first_unknown = 0, 0, ""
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
    shifted_width, rows, is_shifted = int(feature.indices[-1]) + 2, 0, False
    for table in tables:
        matrix = cast(sparse.csr_matrix, table.matrix)
        if not matrix.indices.all() or matrix.shape[1] > shifted_width:
            return
        rows += len(table)
        is_shifted |= matrix.shape[1] == shifted_width
    if is_shifted and rows > 1:
        raise ValueError(f"{table.source} seems to count its features from 1, but the training file did from 0")


def refuse_telling_counts(table: Table, target: Target) -> None:
    """Stop at a column that numbers the rows, with gaps or not, and yet predicts the target. A name may settle it.

    A dose from 1 to 100 must be kept, and a ticket number in a file sorted by class must not. Nothing tells them apart.

    Args:
        table: all the rows, or a random sample of them.
    """
    for name, role in table.schema.roles.items():
        if role.reason not in (COUNT.reason, IN_ORDER.reason) or IDENTIFIER_NAME.search(name):
            continue
        y, is_known, _ = target.cells(table)
        counts = whole_numbers(table.column(name), number_role(table.column(name)))
        if counts is None:
            continue
        rows = np.flatnonzero(is_known & ~np.isnan(counts))
        if len(rows) > TESTED_ROWS:
            rows = np.random.default_rng(0).choice(rows, TESTED_ROWS, replace=False)
        if len(rows) > 4 and _predicts(counts[rows], y[rows], target):
            finding = "numbers the rows" if role == COUNT else "follows the order of the rows"
            raise ValueError(
                f"{table.source}: column {name!r} {finding}, and yet predicts {target.column!r}. If it is a "
                "quantity, keep it with "
                + (option("number") + ". If it only reflects the order of the file, leave it out with ")
                + option("ignore")
            )


def _predicts(x: Floats, y: np.ndarray, target: Target) -> bool:
    """A likelihood-ratio test of a cubic in x: against the target's ranks, or against each of the commonest classes."""
    if target.classes is None:
        outcomes = np.searchsorted(np.sort(y), y)[:, None].astype(float)
    else:
        outcomes = (y[:, None] == np.argsort(-np.bincount(y))[:TESTED_CLASSES]).astype(float)
    outcomes -= outcomes.mean(axis=0)
    basis, _ = np.linalg.qr(np.vander((x - x.mean()) / np.ptp(x), 4))
    variation = np.square(outcomes).sum(axis=0)
    explained = np.square(basis.T @ outcomes).sum(axis=0)
    # However well a rare class is found, little of its variance is explained. An even one's variance is 1/4.
    of_no_account = EXPLAINED * (4 * variation / len(x) if target.classes else 1)
    by_chance = 1 - np.exp(-3 * np.log(len(x)) / (len(x) - 3))  # the Bayesian information criterion, for three terms
    return bool((explained > variation * np.maximum(of_no_account, by_chance)).any())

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
FITTED_ROWS, FITTING_STEPS = 2**12, 50  # in so many rows, chance explains less than `EXPLAINED`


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
        if len(rows) <= 4:
            continue
        rows = some_rows(rows, TESTED_ROWS)
        predicts = _predicts(counts[rows], _outcomes(y[rows], target), target)
        if not predicts and role == COUNT:  # before it is left out: a stronger column may hide its effect
            rows = some_rows(rows, FITTED_ROWS)
            predicts = _predicts(counts[rows], _unexplained(table, rows, y[rows], target), target)
        if predicts:
            finding = "numbers the rows" if role == COUNT else "follows the order of the rows"
            raise ValueError(
                f"{table.source}: column {name!r} {finding}, and yet predicts {target.column!r}. If it is a "
                "quantity, keep it with "
                + (option("number") + ". If it only reflects the order of the file, leave it out with ")
                + option("ignore")
            )


def some_rows(rows: Rows, most: int) -> Rows:
    """All of them, or so many at random."""
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)


def _outcomes(y: np.ndarray, target: Target) -> Floats:
    """Centred columns: the target's ranks, or one for each of the commonest classes."""
    if target.classes is None:
        outcomes = np.searchsorted(np.sort(y), y)[:, None].astype(float)
    else:
        outcomes = (y[:, None] == np.argsort(-np.bincount(y))[:TESTED_CLASSES]).astype(float)
    return outcomes - outcomes.mean(axis=0)


def _unexplained(table: Table, rows: Rows, y: np.ndarray, target: Target) -> Floats:
    """The outcomes that are left by a least-squares fit on the numbers, dates and categories; none if it is exact."""
    roles = table.schema.roles
    names = [name for name in roles if name != target.column and roles[name].kind in ("number", "date", "category")]
    nothing = np.empty((len(rows), 0))
    if not 0 < len(names) < len(rows):
        return nothing
    from scipy.sparse.linalg import lsqr  # which is slow to import, and seldom needed

    X = _unit_columns(table, rows, names)

    def residuals(values: Floats) -> Floats:
        return values - X @ lsqr(X, values, atol=0, btol=0, iter_lim=FITTING_STEPS)[0]

    if target.classes is None:
        y = y - y.mean()
        left = residuals(y)
        if np.square(left).sum() <= np.finfo(float).eps * np.square(y).sum():
            return nothing
        y = left
    outcomes = _outcomes(y, target)
    left = np.column_stack([residuals(outcome) for outcome in outcomes.T])
    return left[:, np.square(left).sum(axis=0) > np.finfo(float).eps * np.square(outcomes).sum(axis=0)]


def _unit_columns(table: Table, rows: Rows, names: Sequence[str]) -> sparse.csc_matrix:
    """Centred numbers and one-hot categories, in columns of length 1."""
    numbers, blocks = [np.ones(len(rows))], []
    for name in names:
        kind = table.schema.roles[name].kind
        if kind == "category":
            _, codes, sizes = np.unique(table.levels(name).codes[rows], return_inverse=True, return_counts=True)
            blocks.append(sparse.csc_matrix((sizes[codes] ** -0.5, (np.arange(len(rows)), codes))))
            continue
        values = (table.dates(name) if kind == "date" else table.numbers(name)).values[rows]
        if np.fmax.reduce(values) > np.fmin.reduce(values):
            values = values / np.nanmax(np.abs(values))  # so that no square overflows
            numbers.append(np.nan_to_num(values - np.nanmean(values)))
    dense = np.column_stack(numbers)
    return sparse.hstack([sparse.csc_matrix(dense / np.linalg.norm(dense, axis=0)), *blocks], format="csc")


def _predicts(x: Floats, outcomes: Floats, target: Target) -> bool:
    """A likelihood-ratio test of a cubic in x, against each of the outcomes."""
    basis, _ = np.linalg.qr(np.vander((x - x.mean()) / np.ptp(x), 4))
    variation = np.square(outcomes).sum(axis=0)
    explained = np.square(basis.T @ outcomes).sum(axis=0)
    # However well a rare class is found, little of its variance is explained. An even one's variance is 1/4.
    of_no_account = EXPLAINED * (4 * variation / len(x) if target.classes else 1)
    by_chance = 1 - np.exp(-3 * np.log(len(x)) / (len(x) - 3))  # the Bayesian information criterion, for three terms
    return bool((explained > variation * np.maximum(of_no_account, by_chance)).any())

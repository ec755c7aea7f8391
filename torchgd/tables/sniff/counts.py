"""Stopping at a column that numbers the rows and yet predicts the target."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy import sparse

from torchgd.tables.features.target import Target
from torchgd.tables.features.text import Counts, Pieces
from torchgd.tables.messages import option
from torchgd.tables.read.column import Floats, Rows
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.roles import COUNT, IDENTIFIER_NAME, IN_ORDER, number_role, whole_numbers
from torchgd.tables.sniff.samples import TESTED_ROWS, some_rows

EXPLAINED = 0.01  # the share of the target's variance below which a column is of no account
TESTED_CLASSES = 10
FITTED_ROWS, FITTING_STEPS = 2**12, 50  # in so many rows, chance explains less than `EXPLAINED`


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


def _outcomes(y: np.ndarray, target: Target) -> Floats:
    """Centred columns: the target's ranks, or one for each of the commonest classes."""
    if target.classes is None:
        outcomes = np.searchsorted(np.sort(y), y)[:, None].astype(float)
    else:
        outcomes = (y[:, None] == np.argsort(-np.bincount(y))[:TESTED_CLASSES]).astype(float)
    return outcomes - outcomes.mean(axis=0)


def _unexplained(table: Table, rows: Rows, y: np.ndarray, target: Target) -> Floats:
    """The outcomes that are left by a least-squares fit on the other columns; none if it is exact."""
    roles = table.schema.roles
    names = [name for name in roles if name != target.column and roles[name].kind != "ignore"]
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
    """Centred numbers, one-hot categories and counts of words, in columns of length 1."""
    numbers = [np.ones(len(rows))]
    blocks = []
    for name in names:
        kind = table.schema.roles[name].kind
        if kind == "category":
            _, codes, sizes = np.unique(table.levels(name).codes[rows], return_inverse=True, return_counts=True)
            blocks.append(sparse.csc_matrix((sizes[codes] ** -0.5, (np.arange(len(rows)), codes))))
            continue
        if kind == "text":
            blocks.append(_word_columns(table.text(name).take(rows)))
            continue
        values = (table.dates(name) if kind == "date" else table.numbers(name)).values[rows]
        if np.fmax.reduce(values) > np.fmin.reduce(values):
            values = values / np.nanmax(np.abs(values))  # so that no square overflows
            numbers.append(np.nan_to_num(values - np.nanmean(values)))
    dense = np.column_stack(numbers)
    return sparse.hstack([sparse.csc_matrix(dense / np.linalg.norm(dense, axis=0)), *blocks], format="csc")


def _word_columns(texts: pa.ChunkedArray) -> sparse.csc_matrix:
    """The commonest words. With as many words as rows a fit would be exact, and leave nothing to explain."""
    counts = Counts(Pieces.of(texts), "words").matrix
    rows_with_word = np.diff(counts.indptr)
    commonest = np.argsort(-rows_with_word, kind="stable")[: len(texts) // 2]
    counts = counts[:, commonest[rows_with_word[commonest] > 1]].astype(float)
    return counts @ sparse.diags(np.ravel(counts.power(2).sum(axis=0)) ** -0.5)


def _predicts(x: Floats, outcomes: Floats, target: Target) -> bool:
    """A likelihood-ratio test of a cubic in x, against each of the outcomes."""
    basis, _ = np.linalg.qr(np.vander((x - x.mean()) / np.ptp(x), 4))
    variation = np.square(outcomes).sum(axis=0)
    explained = np.square(basis.T @ outcomes).sum(axis=0)
    # However well a rare class is found, little of its variance is explained. An even one's variance is 1/4.
    of_no_account = EXPLAINED * (4 * variation / len(x) if target.classes else 1)
    by_chance = 1 - np.exp(-3 * np.log(len(x)) / (len(x) - 3))  # the Bayesian information criterion, for three terms
    return bool((explained > variation * np.maximum(of_no_account, by_chance)).any())

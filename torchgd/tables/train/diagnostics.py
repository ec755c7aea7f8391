"""Signs in the training rows that a score is not to be trusted."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from torchgd.matrix.arrays import Features, Indices, Targets, Vector, as_dense
from torchgd.solvers.solution import PERFECT_FIT
from torchgd.tables.features.encoders import Category, Number
from torchgd.tables.messages import option
from torchgd.tables.model.table_model import BLOCK_CELLS, TableModel
from torchgd.tables.read.schema import Role
from torchgd.tables.read.table import listed
from torchgd.tables.sniff.roles import FEW, IDENTIFIER_NAME
from torchgd.tables.train.examples import BLOCK_ROWS
from torchgd.tables.train.sources import EncodedRows

LEAK = 0.05  # of the disagreement between random rows, left between a column's neighbouring rows
EXTREME = 0.01  # the share of the rows that count as a few


def absent_classes(classes: Sequence[str], trained: Indices, held: Indices) -> Iterator[str]:
    """Notes on the classes that a side of the split lacks, from their sizes on each. A lone row has its own note."""
    if untrained := [classes[index] for index in np.flatnonzero(trained == 0).tolist()]:
        yield f"Only held-out rows have the class {listed(untrained)}, so the score counts them as errors"
    if unscored := [classes[index] for index in np.flatnonzero((held == 0) & (trained > 1)).tolist()]:
        yield f"No held-out row has the class {listed(unscored)}, so the score does not show how well it is found"


def warning_signs(model: TableModel, rows: EncodedRows) -> Iterator[str]:
    yield from _leaking_columns(model, *rows.read(0))
    if model.target.classes is None:
        yield from _extreme_targets(model, rows)


def repeating_identifiers(roles: Mapping[str, Role]) -> Iterator[str]:
    for name, role in roles.items():
        if role.kind == "category" and role.reason != "as asked" and IDENTIFIER_NAME.search(name):
            yield (
                f"{name!r} looks like an identifier, and its values repeat, which can flatter the score. "
                "If new rows will have others, add " + option("group", name)
            )


def _leaking_columns(model: TableModel, X: Features, y: Targets) -> Iterator[str]:
    """Notes on the numbers and categories that each alone predict the target almost perfectly.

    The rows are sorted by the column. If it settles the target, then neighbours agree on that, whatever the shape of
    the relation. Unlike a fit to the same rows, this is not fooled by a column with many rare values.
    """
    if len(model.inputs) < 2 or len(y) < FEW:
        return
    count = min(len(y), BLOCK_ROWS, max(FEW, BLOCK_CELLS // len(model.inputs)))
    rows = np.random.default_rng(0).choice(len(y), count, replace=False)  # in a random order, which settles ties
    X, y = _without_copies(X[rows], y[rows])
    count = len(y)
    X = X if isinstance(X, np.ndarray) else X.tocsc()
    if model.target.classes:
        by_chance = 1 - np.square(np.bincount(y) / count).sum()
    else:
        y = np.searchsorted(np.sort(y), y)  # ranks, so that a few large targets do not decide
        by_chance = 2 * y.var()
    columns = [(feature, span) for feature, span in model.spans() if isinstance(feature, Number | Category)]
    if not columns:
        return
    keys = np.array([_sort_key(feature, X[:, span]) for feature, span in columns])
    orders = np.argsort(keys, axis=1, kind="stable")
    steps = np.diff(y[orders])
    disagreements = steps != 0 if model.target.classes else np.square(steps, dtype=float)
    means = disagreements.mean(1)
    for index, (feature, _) in enumerate(columns):
        if isinstance(feature, Category):
            means[index] = disagreements[index, ~_between_repeated_values(keys[index, orders[index]])].mean()
        if means[index] < LEAK * by_chance:
            yield (
                f"The column {feature.column!r} alone predicts {model.target.column!r} almost perfectly. If it is "
                "a leak, which will not be known when you predict, leave it out with " + option("ignore")
            )


def _without_copies(X: Features, y: Targets) -> tuple[Features, Targets]:
    """A row's copies are its neighbours in every column, and agree with it. A few different rows are no copies."""
    direction = np.random.default_rng(0).random(X.shape[1] + 1)
    # BLAS may round equal rows differently.
    products = np.einsum("ij,j->i", X, direction[1:]) if isinstance(X, np.ndarray) else X @ direction[1:]
    rows = np.sort(np.unique(products + direction[0] * y, return_index=True)[1])
    return (X[rows], y[rows]) if FEW <= len(rows) < len(y) else (X, y)


def _between_repeated_values(keys: Vector) -> np.ndarray:
    """Of sorted keys' neighbouring pairs, those that join two runs. The order of categories says nothing about them."""
    same = np.pad(keys[1:] == keys[:-1], 1)
    return same[:-2] & ~same[1:-1] & same[2:]


def _sort_key(feature: Number | Category, block: Features) -> Vector:
    if isinstance(feature, Category):
        return block @ np.arange(1.0, 1 + feature.width)
    block = as_dense(block)
    return np.where(block[:, 1], np.inf, block[:, 0]) if feature.flags_missing else block[:, 0]


def _extreme_targets(model: TableModel, rows: EncodedRows) -> Iterator[str]:
    """A note if a few rows have most of the target's variance, and most of the model's squared error too."""
    middle = rows.ranks.first(float(np.median(rows.read(0)[1])))
    extreme_rows = 0
    farthest = 0.0
    squares = np.zeros((2, 2))  # of the distances from the middle and of the errors; in the extreme rows and in all
    for X, y in rows:  # each shard is a fair sample, so its most extreme rows stand for the file's
        distances = y - middle
        few = max(1, int(EXTREME * len(y)))
        extreme = np.argpartition(np.abs(distances), -few)[-few:]
        for sums, own in zip(squares, np.square([distances, model.scores(X)[:, 0] - y]), strict=True):
            sums += own[extreme].sum(), own.sum()
        extreme_rows += few
        farthest = max(farthest, distances.min(), distances.max(), key=abs)
    counts, extremes, totals = zip(*rows.ranks.gather((extreme_rows, farthest, squares)), strict=True)
    theirs, total = np.sum(totals, 0).T
    if len(rows) >= FEW and (theirs > total / 2).all() and total[1] > PERFECT_FIT * total[0]:
        way_out = "" if model.training.get("loss") == "huber" else ", or fit with " + option("loss", "huber")
        yield (
            f"A few extreme targets dominate: {sum(counts):,} of the {len(rows):,} rows have "
            f"{theirs[1] / total[1]:.0%} of the squared error. {model.target.column!r} reaches "
            f"{middle + max(extremes, key=abs):g} from a median of {middle:g}. "
            "Judge by the MAE, and check those rows" + way_out
        )

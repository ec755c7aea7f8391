"""What a glance at some of the rows suggests about all of them. It guides a solver, and decides no result."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Features, Targets, Vector, stored_values

SAMPLE_ENTRIES = 1 << 15  # a sample has about so many,
FEWEST_SAMPLED = 64  # but at least so many rows
PAIRED_ROWS = 32  # pairs of them, whose differences give the usual spread


class Outline(NamedTuple):
    """The rows' number and form, and a vector of each fact about the columns.

    Attributes:
        entries: stored in each row.
        filled: the share of the rows that store the column.
        usual_spread: about what the variance would be without the largest values.
        target_mean: of numbers; zero for classes.
    """

    rows: float
    entries: float
    dense: bool
    single_precision: bool
    filled: Vector
    mean: Vector
    variance: Vector
    usual_spread: Vector
    target_mean: Vector

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, sums: Sequence[Vector]) -> Self:
        """From `glance`, added up over the processes."""
        totals, counts, values, squares, differing, logarithms, targets = sums
        rows, entries, dense, single, sampled, pairs = totals.tolist()
        mean = values / max(sampled, 1)
        return cls(
            rows=rows,
            entries=entries / rows,
            dense=dense > 0,
            single_precision=single > 0,
            filled=counts / max(sampled, 1),
            mean=mean,
            variance=np.maximum(squares / max(sampled, 1) - mean**2, 0),
            usual_spread=differing / max(pairs, 1) * np.exp(2 * logarithms / np.maximum(differing, 1)),
            target_mean=targets / max(sampled, 1),
        )


def sample_size(X: Features) -> int:
    """How many of these rows to glance at."""
    return max(FEWEST_SAMPLED, SAMPLE_ENTRIES * X.shape[0] // max(1, stored_values(X).size))


@np.errstate(over="ignore", invalid="ignore")  # a solver refuses such rows, by name
def glance(X: Features, y: Targets, outputs: int, rows: int, entries: int) -> list[Vector]:
    """Sums over a sample of one process's `rows`, which store this many `entries` in all."""
    sampled, features = X.shape
    dense = not scipy.sparse.issparse(X)
    values = stored_values(X).astype(float)
    # The geometric mean of the differences between rows is a measure of spread that outliers hardly move.
    pairs = min(PAIRED_ROWS, sampled // 2)
    first = np.arange(pairs) * (sampled // 2) // max(pairs, 1)
    differences = abs(X[first] - X[first + sampled // 2])
    if dense:
        differs = differences != 0
        counts = np.full(features, sampled)
        sums = values.sum(0)
        squares = np.einsum("ij,ij->j", values, values)
        differing = differs.sum(0)
        logarithms = np.log(np.where(differs, differences, 1)).sum(0)
    else:
        counts = np.bincount(X.indices, minlength=features)
        sums = np.bincount(X.indices, values, features)
        squares = np.bincount(X.indices, values**2, features)
        differing = np.bincount(differences.indices, minlength=features)
        logarithms = np.bincount(differences.indices, np.log(differences.data), features)
    targets = y.reshape(sampled, -1).sum(0, dtype=float) if y.dtype.kind == "f" else np.zeros(outputs)
    totals = np.array([rows, entries, dense, X.dtype == np.float32, sampled, pairs])
    return [own.astype(float) for own in (totals, counts, sums, squares, differing, logarithms, targets)]

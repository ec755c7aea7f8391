"""Measure the objective's curvature in a pass over the rows, as far as a `HessianPlan` says.

With the bias eliminated, an output's Hessian is Σ hᵢ(xᵢ − μ)(xᵢ − μ)ᵀ + l2·I, where hᵢ is the loss's curvature at row
i and μ is the rows' mean under h. Every plan gives μ and the diagonal. The products between columns come from all the
rows, or from a sample that is drawn in proportion to h.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from torchgd.formulas.operations import Number
from torchgd.matrix.arrays import Features, Floats, Indices, Vector, as_dense, sparse_view
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Rows, Sums
from torchgd.solvers.smooth.plan import HessianPlan

GOLDEN = (5**0.5 - 1) / 2  # its multiples spread over [0, 1) more evenly than random numbers, and need no seed


class Drawn(NamedTuple):
    """A priority sample (Duffield, Lund and Thorup, 2007): the rows whose h, over a uniform number, passed a threshold.

    Attributes:
        outputs: for each drawn row, the output that it was drawn for.
        curvatures, priorities: its h, and that quotient.
        factors: the h of all the rows that it stands for, which is its own or the threshold.
    """

    outputs: Indices
    rows: Floats
    curvatures: Floats
    priorities: Floats
    factors: Floats


def measure(block: Block, curvature: Number, plan: HessianPlan, rows: Rows, totals: Vector | None) -> Sums:
    """One block's part of Σh, and then of the exact products; or of the rows that are kept, Σhx and Σhx².

    Args:
        curvature: each row's, for each output.
        totals: about what Σh is over all the rows, if that is known.
    """
    curvature = curvature[:, : plan.hessians]
    if plan.stride > 1:
        block = Block(block.X[:: plan.stride], block.y[:: plan.stride], None, block.outputs, block.dtype)
        curvature = curvature[:: plan.stride] * plan.stride
    on_host = block.fetch(curvature).T
    own_totals = block.total(curvature)
    if plan.by_rows:
        kept: object = (block.X, on_host)
    elif plan.sampled == np.inf:
        return [own_totals, _products(block, on_host, rows.outline.mean - rows.offset)]
    else:
        if totals is None:
            totals = own_totals * (rows.outline.rows / (len(block) * plan.stride))
        kept = _draw(block, on_host, plan.columns, totals[: plan.hessians] / plan.sampled)
    return [own_totals, [kept], *block.column_moments(curvature)]


def _products(block: Block, curvatures: Floats, origin: Vector) -> Vector:
    """Σ h·aaᵀ for each output, where a = (x − origin, 1)."""
    width = len(origin) + 1
    columns = np.ones((width, len(block)))
    np.subtract(as_dense(block.X).T, origin[:, None], out=columns[:-1])
    if len(curvatures) > width:  # one product serves many outputs
        pairs = (columns[:, None] * columns).reshape(width * width, -1)
        return (curvatures @ pairs.T).reshape(-1, width, width)
    products = np.empty((len(curvatures), width, width))
    for product, roots in zip(products, np.sqrt(curvatures, dtype=float), strict=True):
        scaled = columns * roots
        np.matmul(scaled, scaled.T, out=product)
    return products


def _draw(block: Block, curvatures: Floats, columns: Indices, thresholds: Vector) -> Drawn:
    uniform = np.arange(1, len(block) + 1) * GOLDEN
    uniform = (uniform - np.floor(uniform)).astype(curvatures.dtype)
    thresholds = thresholds.astype(curvatures.dtype)
    outputs, taken = np.divmod(np.flatnonzero(curvatures > thresholds[:, None] * uniform), len(block))
    own = curvatures[outputs, taken]
    rows = _gathered(block, taken, columns)
    return Drawn(outputs, rows, own, own / uniform[taken], np.maximum(own, thresholds[outputs]))


def _gathered(block: Block, taken: Indices, columns: Indices) -> Floats:
    X = block.X
    if len(columns) == X.shape[1]:
        return as_dense(X[taken].astype(block.dtype, copy=False))
    if len(taken) > len(block):  # as with many outputs
        return _dense_columns(X, columns, block.dtype)[taken]
    return _dense_columns(X[taken], columns, block.dtype)


def _dense_columns(X: Features, columns: Indices, dtype: np.dtype) -> Floats:
    """X[:, columns]. SciPy's own indexing takes time for each of the columns that are left out."""
    if isinstance(X, np.ndarray):
        return X[:, columns].astype(dtype, copy=False)
    places = np.zeros(X.shape[1], X.indices.dtype)  # all the others go to a first column, which is dropped
    places[columns] = np.arange(1, len(columns) + 1)
    shape = (X.shape[0], len(columns) + 1)
    narrow = sparse_view(csr_array, shape, X.data.astype(dtype, copy=False), places[X.indices], X.indptr)
    return narrow.toarray()[:, 1:]

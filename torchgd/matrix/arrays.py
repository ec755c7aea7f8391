"""The arrays that hold rows and weights, and small operations that take dense and sparse rows alike."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, DTypeLike, NDArray

Vector: TypeAlias = NDArray[np.float64]
Floats: TypeAlias = NDArray[np.floating]
Indices: TypeAlias = NDArray[np.int64]
SparseIndices: TypeAlias = NDArray[np.integer]  # SciPy's have 32 or 64 bits
Features: TypeAlias = Any  # (rows, features) of float32 or float64: a NumPy array, or SciPy's CSR matrix
Targets: TypeAlias = NDArray[Any]  # class indices (rows,), or numbers (rows, outputs)
Weights: TypeAlias = tuple[Vector, Vector]  # a linear model's w (outputs, features) and b (outputs,)

FAR = 30  # standard deviations from zero. Sums of squares about such a mean lose three of float32's seven digits


def stored_values(X: Features) -> Floats:
    return X.data if scipy.sparse.issparse(X) else X


def as_dense(X: Features) -> Floats:
    return X.toarray() if scipy.sparse.issparse(X) else X


def require_finite(summary: ArrayLike, values: Floats, name: str = "X") -> None:
    """Raise unless a sum over the values, or of their squares, is finite."""
    if not np.isfinite(summary).all():
        cause = "NaN" if np.isnan(values).any() else "infinity or a value too large to square"
        raise ValueError(f"Input {name} contains {cause}.")


def sparse_view(
    kind: type, shape: tuple[int, int], values: Floats, indices: SparseIndices, bounds: SparseIndices
) -> Features:
    """A CSR or CSC matrix of these very arrays. SciPy's constructor would copy a small part of a large one."""
    X = kind(shape, dtype=values.dtype)
    X.data, X.indices, X.indptr = values, indices, bounds
    return X


def row_view(X: Features, start: int, stop: int) -> Features:
    """X[start:stop], without a copy."""
    if not scipy.sparse.issparse(X):
        return X[start:stop]
    return sparse_rows(X.data, X.indices, X.indptr[start : stop + 1], X.shape[1])


def sparse_rows(values: Floats, indices: SparseIndices, bounds: SparseIndices, features: int) -> Features:
    """Some of a CSR matrix's rows without a copy, from its arrays and a run of its `indptr`."""
    entries = slice(bounds[0], bounds[-1])
    shape = (len(bounds) - 1, features)
    return sparse_view(scipy.sparse.csr_array, shape, values[entries], indices[entries], bounds - bounds[0])


def evenly_spaced(length: int, most: int) -> Indices:
    """At most this many of the indices below a length."""
    return np.linspace(0, length - 1, min(length, most)).astype(int)


def offset_for(mean: Vector, variance: Vector, dtype: DTypeLike, intercept: bool) -> Vector:
    """What to subtract from each column: its mean if that is far from zero, and a bias can make up for the move.

    The offset is a number of X's own `dtype`, as subtracting a nearby number is exact.
    """
    far = intercept & (mean**2 > FAR**2 * variance)
    return np.where(far, mean, 0).astype(dtype).astype(float)


def moved(X: Features, offset: Floats) -> Features:
    """X − offset. Of a sparse matrix, the columns whose offset is zero stay sparse."""
    if not (offset != 0).any():  # which is several times as quick as on the numbers
        return X
    if not scipy.sparse.issparse(X):
        return X - offset.astype(X.dtype)
    shifts = offset.astype(X.dtype)[X.indices]
    if np.count_nonzero(shifts) == X.shape[0] * np.count_nonzero(offset):  # every row stores the columns that move
        return sparse_view(scipy.sparse.csr_array, X.shape, X.data - shifts, X.indices, X.indptr)
    ones = scipy.sparse.csr_array(np.ones((X.shape[0], 1), X.dtype))
    return scipy.sparse.csr_array(X) - ones @ scipy.sparse.csr_array(offset[None].astype(X.dtype))


@cache
def rounding_of(dtype: np.dtype | type) -> float:
    """The share of a number's size within which differences are rounding, after a few operations."""
    return max(2 * float(np.finfo(dtype).eps), 1e-14)


def is_rounding(variance: Floats, mean: Floats, dtype: np.dtype | type) -> NDArray[np.bool_]:
    """Whether a column's values differ by rounding alone. It is then constant, and the bias stands for it."""
    return np.sqrt(variance) <= rounding_of(dtype) * np.abs(mean)


def signs_of(labels: Targets, output: Indices | int, outputs: int) -> Vector:
    """The ±1 targets of one output, or of an array of them. A single output stands for the second class."""
    positive_class = output if outputs > 1 else 1
    return (labels == positive_class) * 2.0 - 1.0

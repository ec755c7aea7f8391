"""One way for compiled loops to read a row, whether the data is dense or sparse. Sums are in float64."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchgd.solvers.compiled import entry, inner, prefetch

Vector: TypeAlias = NDArray[np.float64]


class Matrix(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]. Indices are unsigned, which spares Numba a test of each."""

    values: NDArray[Any]
    columns: NDArray[np.uint32]
    starts: NDArray[np.uint64]
    stops: NDArray[np.uint64]
    dense: bool  # then the entries are all the features in turn, and `columns` is empty


def matrix_of(values: Any, columns: Any, starts: Any, stops: Any) -> Matrix:
    """From arrays of any integer types; `columns` is None for dense rows."""

    def frozen(array: Any, dtype: Any) -> Any:
        # Numba compiles apart for arrays that can be written, so none here can.
        same_bits = array.dtype.itemsize == np.dtype(dtype).itemsize
        array = np.ascontiguousarray(array.view(dtype) if same_bits else array, dtype).view()
        array.flags.writeable = False
        return array

    dense = columns is None
    indices = frozen(np.empty(0, np.uint32) if dense else columns, np.uint32)
    return Matrix(frozen(values, values.dtype), indices, frozen(starts, np.uint64), frozen(stops, np.uint64), dense)


@inner
def length(X: Matrix, row: int) -> int:
    return np.int64(X.stops[row] - X.starts[row])  # type: ignore[return-value]


@inner
def entry_at(X: Matrix, row: int, k: int) -> tuple[Any, Any]:
    """The column and the value of a row's kth entry."""
    at = X.starts[row] + np.uint64(k)
    return np.uint64(k) if X.dense else np.uint64(X.columns[at]), np.float64(X.values[at])


@inner
def dot(X: Matrix, row: int, w: Vector) -> float:
    count = length(X, row)
    if X.dense:
        total = 0.0
        for k in range(count):
            total += X.values[X.starts[row] + np.uint64(k)] * w[k]
        return total
    # Four sums, as one would wait on itself at every entry.
    values, columns = X.values[X.starts[row] :], X.columns[X.starts[row] :]
    a = b = c = d = 0.0
    for quad in range(count >> 2):
        k = 4 * quad
        a += values[k] * w[columns[k]]
        b += values[k + 1] * w[columns[k + 1]]
        c += values[k + 2] * w[columns[k + 2]]
        d += values[k + 3] * w[columns[k + 3]]
    for k in range(count & 3):
        a += values[(count & -4) + k] * w[columns[(count & -4) + k]]
    return (a + b) + (c + d)


@inner
def add_row(X: Matrix, row: int, factor: float, w: Vector) -> None:
    """w += factor · row"""
    if X.dense:
        for k in range(length(X, row)):
            w[k] += factor * X.values[X.starts[row] + np.uint64(k)]
    else:
        for at in range(X.starts[row], X.stops[row]):
            w[X.columns[at]] += factor * X.values[at]


@inner
def prefetch_row(X: Matrix, row: int) -> None:
    for at in range(np.int64(X.starts[row]), np.int64(X.stops[row]) + 15, 16):
        prefetch(X.values, at)
        if not X.dense:
            prefetch(X.columns, at)


@inner
def inner_product(a: Vector, b: Vector) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inner
def assign(target: Vector, source: Vector, factor: float) -> None:
    for j in range(len(target)):
        target[j] = factor * source[j]


@inner
def score_rows(X: Matrix, w: Vector, bias: float, scores: Vector) -> None:
    for row in range(len(scores)):
        scores[row] = dot(X, row, w) + bias


@entry
def column_sums(X: Matrix, sums: Vector, squares: Vector, lengths: Vector) -> None:
    """Add up each column and its squares, and each row's squares."""
    for row in range(len(lengths)):
        total = 0.0
        for k in range(length(X, row)):
            column, value = entry_at(X, row, k)
            sums[column] += value
            squares[column] += value * value
            total += value * value
        lengths[row] = total


@entry
def multiply(X: Matrix, w: Vector, bias: float, scores: Vector) -> None:
    """scores = Xw + bias"""
    score_rows(X, w, bias, scores)

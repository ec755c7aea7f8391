"""One way for compiled loops to read a row, whether the data is dense or sparse, float32 or float64.

Each operation calls `row_kernels.operate` at the address that the `Matrix` holds, which says what its arguments mean.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, DTypeLike, NDArray

from torchgd.matrix.arrays import Features, Floats, Indices, Vector
from torchgd.matrix.block import BLOCK_ENTRIES
from torchgd.matrix.packing import pack_rows
from torchgd.matrix.row_kernels import (
    ADD,
    ADD_LINES,
    ADD_MOMENTS,
    ADD_OUTER,
    ADD_WEIGHTED,
    DOT,
    DOT_EACH,
    DOT_LINES,
    PREFETCHED,
    operate,
)
from torchgd.runtime.jit.compiler import call, traced_kernel
from torchgd.runtime.jit.loops import address, bits, entry, inner, prefetch
from torchgd.runtime.jit.simd import LINE_BYTES


class Matrix(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]. The vectors that it meets must be contiguous."""

    values: NDArray[np.uint8]  # their bytes
    columns: NDArray[np.int32]
    starts: Indices
    stops: Indices
    addresses: Indices  # a `row_kernels.Addresses`, whose first word is the kernel's own
    itemsize: int
    dense: bool  # then a row is `features` entries, and the columns and bounds are empty
    features: int


@cache
def _kernel(itemsize: int, dense: bool) -> int:
    return traced_kernel(operate, np.dtype(f"f{itemsize}"), dense).address


def _read_only(array: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """A flat view. Numba would compile everything a second time for arrays that can be written."""
    view = np.ascontiguousarray(array, dtype).reshape(-1)
    view.flags.writeable = False
    return view


def _matrix_of(values: Floats, features: int, columns: ArrayLike, starts: ArrayLike, stops: ArrayLike) -> Matrix:
    """From float32 or float64 values, and arrays of any integer types, which are empty for dense rows."""
    arrays = (
        _read_only(values).view(np.uint8),
        _read_only(columns, np.int32),
        _read_only(starts, np.int64),
        _read_only(stops, np.int64),
    )
    dense = np.size(starts) == 0
    addresses = np.array([_kernel(values.itemsize, dense), *(array.ctypes.data for array in arrays), features])
    return Matrix(*arrays, addresses=addresses, itemsize=values.itemsize, dense=dense, features=features)


def as_matrix(X: Features, packed: bool = False) -> Matrix:
    """With `packed`, a dense array that is mostly zeros and too large for the cache is copied as a sparse one."""
    features = X.shape[1]
    if scipy.sparse.issparse(X):
        return _matrix_of(X.data, features, X.indices, X.indptr[:-1], X.indptr[1:])
    if packed and X.size >= BLOCK_ENTRIES and (rows := pack_rows(X, np.int32)):
        return _matrix_of(rows.values, features, rows.columns, rows.starts, rows.stops)
    return _matrix_of(X, features, columns=(), starts=(), stops=())


@inner
def length(X: Matrix, row: int) -> int:
    return X.features if X.dense else X.stops[row] - X.starts[row]


@inner
def dot(X: Matrix, row: int, w: Vector) -> float:
    return call(X.addresses[0], (address(X.addresses), DOT, row, address(w)))


@inner
def add_row(X: Matrix, row: int, factor: float, w: Vector) -> None:
    """w += factor · row"""
    call(X.addresses[0], (address(X.addresses), ADD, row, address(w), 0, bits(factor)))


@inner
def add_weighted_row(X: Matrix, row: int, factor: float, weights: Vector, w: Vector) -> None:
    """w += factor · weights · row, element by element"""
    call(X.addresses[0], (address(X.addresses), ADD_WEIGHTED, row, address(w), address(weights), bits(factor)))


@inner
def add_moments(X: Matrix, row: int, factor: float, sums: Vector, squares: Vector) -> float:
    """sums += factor · row, and squares += factor · row². Returns the row's squared length."""
    return call(X.addresses[0], (address(X.addresses), ADD_MOMENTS, row, address(sums), address(squares), bits(factor)))


@inner
def add_outer_products(X: Matrix, count: int, rows: Indices, factors: Vector, gram: Vector) -> None:
    """gram += Σ factor · row·rowᵀ over the first `count` of a list.

    Each pair of columns is added once: in the lower triangle, unless a sparse row's columns are out of order.
    """
    call(X.addresses[0], (address(X.addresses), ADD_OUTER, count, address(gram), address(factors), address(rows)))


@entry
def _add_listed_products(X: Matrix, rows: Indices, factors: Vector, gram: Vector) -> None:
    add_outer_products(X, len(rows), rows, factors, gram)


def sparse_outer_products(X: Features, factors: Vector) -> Vector:
    """Σ factor · row·rowᵀ, for a CSR matrix without repeated entries. SciPy's product takes several times as long."""
    halves = np.zeros((X.shape[1], X.shape[1]))  # each pair of columns is on one side of the diagonal or the other
    used = np.flatnonzero(factors)
    _add_listed_products(as_matrix(X), used, factors[used], halves)
    return halves + halves.T - np.diag(halves.diagonal())


@inner
def dot_lines(X: Matrix, row: int, lines: Vector, scores: Vector) -> None:
    """scores = row · lines, for lines (features, outputs) with `LANES` outputs or a multiple of `WIDE`."""
    call(X.addresses[0], (address(X.addresses), DOT_LINES, row, address(lines), address(scores), lines.shape[1]))


@inner
def add_lines(X: Matrix, row: int, factors: Vector, lines: Vector) -> None:
    """lines += rowᵀ · factors, for `row_kernels.LANES` outputs."""
    call(X.addresses[0], (address(X.addresses), ADD_LINES, row, address(lines), address(factors)))


@inner
def prefetch_row(X: Matrix, row: int) -> None:
    start = row * X.features if X.dense else X.starts[row]
    stop = start + min(length(X, row), PREFETCHED)
    for at in range(start * X.itemsize, stop * X.itemsize + LINE_BYTES - 1, LINE_BYTES):
        prefetch(X.values, at)
    if not X.dense:
        per_line = LINE_BYTES // X.columns.itemsize
        for at in range(start, stop + per_line - 1, per_line):
            prefetch(X.columns, at)


@inner
def inner_product(a: Vector, b: Vector) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inner
def assign(target: Vector, source: Vector, factor: float) -> None:
    """target = factor · source"""
    for j in range(len(target)):
        target[j] = factor * source[j]


@entry
def score_rows(X: Matrix, w: Vector, bias: float, scores: Vector, first: int) -> float:
    """scores = Xw + bias, for the rows from `first` on. Returns their sum."""
    call(X.addresses[0], (address(X.addresses), DOT_EACH, first, address(w), address(scores), len(scores)))
    total = 0.0
    for row in range(len(scores)):
        scores[row] += bias
        total += scores[row]
    return total


@entry
def score_lines(
    X: Matrix, first: int, lines: Vector, biases: Vector, line: Vector, scores: Vector, best: Indices
) -> float:
    """Score the rows from `first` on, for several outputs. Returns the scores' sum.

    Args:
        lines: the weights, as for `dot_lines`.
        line: room for one row's products.
        scores, best: one of them gets the scores, or each row's best output. The other has no rows.
    """
    total = 0.0
    for row in range(len(scores) + len(best)):
        dot_lines(X, first + row, lines, line)
        highest = -np.inf
        winner = 0
        for output in range(len(biases)):
            score = line[output] + biases[output]
            winner = output if score > highest else winner  # a branch would often be mispredicted
            highest = score if score > highest else highest
            total += score
            if len(scores):
                scores[row, output] = score
        if len(best):
            best[row] = winner
    return total


@entry
def add_rows(X: Matrix, factors: Vector, result: Vector) -> None:
    """result += Xᵀ·factors"""
    for row in range(len(factors)):
        if factors[row] != 0:
            add_row(X, row, factors[row], result)

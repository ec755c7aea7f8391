"""Products of a whole `Matrix` with one vector, in float64 and on every thread.

They are bound by memory, so each reads a row once, however many things it does with it. BLAS would read the matrix
twice for Xᵀ(Xw), and would add up float32 rows in float32.

The rows are split into parts by their number of entries alone, so the sums are the same on any number of threads.
"""

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from torchgd.matrix.arrays import Vector
from torchgd.matrix.compiled import Matrix
from torchgd.matrix.row_kernels import LANES, Addresses, Row, read
from torchgd.runtime.jit.compiler import NativeFunction, traced_kernel
from torchgd.runtime.jit.records import Doubles, Word, words
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, strides
from torchgd.runtime.parallel import PARALLEL_WORK, side_by_side

GROUP = 4  # dense rows that share each read and write of a vector
PART_ENTRIES = 1 << 21  # dense ones. A new thread takes about as long as they do to reach a core of its own
SPARSE_ENTRY = 8  # takes as long as so many dense ones
PART_ROWS = 32  # dense ones, beside which it costs little to clear and add up the part's own sums
MOST_PARTS = 64
_UNUSED = np.empty(0)

_Product: TypeAlias = Literal["scores", "sums", "normal", "squares"]  # one for each public function


class _Job(NamedTuple):
    """`sums` and `squares` have a row for each part. With `squares`, the `scores` are the rows' squared lengths."""

    matrix: Word
    rows: Word
    parts: Word
    w: Doubles
    bias: Doubles
    factors: Doubles
    scores: Doubles
    sums: Doubles
    squares: Doubles


def _pieces(rows: list[Row], dense: bool) -> Iterator[tuple[Value, list[Value]]]:
    """Each column, or run of dense columns, with every row's values there."""
    if dense:
        for at, lanes in strides(0, rows[0].length, LANES):
            yield at, [row.piece(at, lanes).value for row in rows]
    else:
        for piece in rows[0].pieces():
            yield piece.column, [piece.value]


class _RowSums:
    """A sum along each of some rows, of vectors and of single numbers."""

    def __init__(self, rows: list[Row]) -> None:
        anchor = rows[0].length
        self._vectors = [Variable(anchor.zeros(np.float64, LANES)) for _ in rows]
        self._numbers = [Variable(anchor.zeros(np.float64)) for _ in rows]

    def add(self, terms: list[Value]) -> None:
        for total, term in zip(self._vectors if terms[0].lanes else self._numbers, terms, strict=True):
            total.add(term)

    def totals(self) -> list[Value]:
        return [vector.value.sum() + number.value for vector, number in zip(self._vectors, self._numbers, strict=True)]


def _combined(values: list[Value], factors: list[Value]) -> Value:
    first, *rest = (value * factor for value, factor in zip(values, factors, strict=True))
    return sum(rest, first)


def _dots(rows: list[Row], dense: bool, w: Pointer) -> list[Value]:
    if not dense:
        return [rows[0].dot(w)]
    sums = _RowSums(rows)
    for column, values in _pieces(rows, dense):
        weights = read(w + column, values[0].lanes)
        sums.add([value * weights for value in values])
    return sums.totals()


def _add_rows(rows: list[Row], dense: bool, factors: list[Value], sums: Pointer) -> None:
    for column, values in _pieces(rows, dense):
        (sums + column).add(_combined(values, factors))


def _add_rows_and_squares(
    rows: list[Row], dense: bool, factors: list[Value], sums: Pointer, squares: Pointer
) -> list[Value]:
    """Returns the rows' squared lengths."""
    lengths = _RowSums(rows)
    for column, values in _pieces(rows, dense):
        squared = [value * value for value in values]
        (sums + column).add(_combined(values, factors))
        (squares + column).add(_combined(squared, factors))
        lengths.add(squared)
    return lengths.totals()


def _store(values: list[Value], array: Pointer, places: list[Value]) -> None:
    for value, at in zip(values, places, strict=True):
        array[at] = value


def _pass(dtype: np.dtype, dense: bool, product: _Product, job_at: Value, part: Value) -> None:
    job = job_at.read(_Job)
    X = job.matrix.read(Addresses)
    sums = job.sums + part * X.features
    stop = job.rows * (part + 1) // job.parts
    group = GROUP if dense else 1
    for first in loop(job.rows * part // job.parts, stop, group):
        # A group that is not full repeats its last row, with a factor of 0.
        places = [(first + k).at_most(stop - 1) for k in range(group)]
        rows = [Row(dtype, dense, X, at) for at in places]
        if product == "scores":
            _store(_dots(rows, dense, job.w), job.scores, places)
            continue
        factors = [(first + k < stop).choose(job.factors[at], 0.0) for k, at in enumerate(places)]
        if product == "sums":
            _add_rows(rows, dense, factors, sums)
        elif product == "normal":
            scores = [dot + job.bias[0] for dot in _dots(rows, dense, job.w)]
            _add_rows(rows, dense, [factor * score for factor, score in zip(factors, scores, strict=True)], sums)
        else:
            squares = job.squares + part * X.features
            _store(_add_rows_and_squares(rows, dense, factors, sums, squares), job.scores, places)


@cache
def _kernel(itemsize: int, dense: bool, product: _Product) -> NativeFunction:
    return traced_kernel(_pass, np.dtype(f"f{itemsize}"), dense, product)


def _parts(X: Matrix) -> int:
    """A power of two, which most numbers of threads share evenly."""
    work = len(X.values) // X.itemsize if X.dense else SPARSE_ENTRY * int((X.stops - X.starts).sum())
    most = min(MOST_PARTS, work // max(PART_ENTRIES, PART_ROWS * X.features))
    return 1 << max(0, most.bit_length() - 1)


def _run(X: Matrix, product: _Product, w: Vector, bias: float, factors: Vector) -> tuple[Vector, Vector, Vector]:
    """The scores, and the sums and the squares as a row for each part."""
    rows = len(X.values) // (X.itemsize * X.features) if X.dense else len(X.starts)
    parts = _parts(X)
    job = _Job(
        matrix=X.addresses,
        rows=rows,
        parts=parts,
        w=np.ascontiguousarray(w, float),
        bias=np.array([bias], float),
        factors=np.ascontiguousarray(factors, float),
        scores=np.empty(rows if product in ("scores", "squares") else 0),
        sums=np.zeros((parts, 0 if product == "scores" else X.features)),
        squares=np.zeros((parts, X.features if product == "squares" else 0)),
    )
    kernel = _kernel(X.itemsize, X.dense, product)
    record = bytes(words(job))
    if parts == 1:
        kernel.run(record, 0)
    else:  # OpenMP's threads would start sooner, but stall for milliseconds whenever two of them share a core
        side_by_side(lambda part, cancelled: kernel.run(record, part), range(parts), PARALLEL_WORK)
    return job.scores, job.sums, job.squares


def _total(parts: Vector) -> Vector:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def times(X: Matrix, w: Vector) -> Vector:
    """Xw"""
    return _run(X, "scores", w, 0.0, _UNUSED)[0]


def transpose_times(X: Matrix, factors: Vector) -> Vector:
    """Xᵀ·factors"""
    return _total(_run(X, "sums", _UNUSED, 0.0, factors)[1])


def normal_product(X: Matrix, w: Vector, bias: float, factors: Vector) -> Vector:
    """Xᵀ(factors·(Xw + bias))"""
    return _total(_run(X, "normal", w, bias, factors)[1])


def sums_and_squares(X: Matrix, factors: Vector) -> tuple[Vector, Vector, Vector]:
    """Each column's Σ factorᵢ·xᵢ and Σ factorᵢ·xᵢ², and each row's squared length."""
    lengths, sums, squares = _run(X, "squares", _UNUSED, 0.0, factors)
    return _total(sums), _total(squares), lengths

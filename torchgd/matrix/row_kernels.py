"""What is done to a row of the data, as explicit vector code. Sums are in float64.

The solvers call it by address, so they are compiled once, and only this is compiled for each dtype and layout.

The code is traced (`runtime.jit.simd`): `loop`, `strides` and `when` run in the compiled code, and a plain `for` or
`if` while it is written. A *line* is one feature's weights for all the outputs. A *chain* is one of several partial
sums, to which neighbouring entries are added in turn, so that no addition waits for the one before.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, Variable, lanes_of, loop, strides, when

DOT, ADD, ADD_WEIGHTED, ADD_MOMENTS, ADD_OUTER, DOT_EACH, DOT_LINES, ADD_LINES = range(8)
GROUP = 8  # rows whose outer products are added at once. Their factors take half of AVX2's sixteen registers
PREFETCHED = 256  # entries, or 16 to 32 lines of the cache: about as many misses as a core can wait for at once
LANES = lanes_of(np.float64)
WIDE = 3 * LANES  # outputs whose scores are summed at once. Two chains of them fill most of the registers


class Addresses(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]."""

    kernel: Value
    values: Value
    columns: Value
    starts: Value
    stops: Value
    features: Value


def cases(value: Value, options: tuple[int, ...]) -> Iterator[int]:
    """Emit the loop's body once for each option, to run when the value equals it."""
    for option in options:
        with when(value == option):
            yield option


def read(array: Pointer, lanes: int) -> Value:
    """In float64: a vector, or for one lane a scalar."""
    return (array.load(lanes) if lanes > 1 else array[0]).to(np.float64)


def _registers(width: int, dtype: np.dtype) -> list[range]:
    """A line's lanes, a register at a time. LLVM would carry a vector of any other length round a loop in scalars."""
    lanes = lanes_of(dtype)
    return [range(start, min(start + lanes, width)) for start in range(0, width, lanes)]


class _Piece(NamedTuple):
    """One entry, or several neighbours in a dense row."""

    value: Value
    column: Value
    chain: int

    def of(self, vector: Pointer) -> Value:
        """The vector's elements at the same columns."""
        return read(vector + self.column, self.value.lanes)

    def add_to(self, vector: Pointer, amount: Value) -> None:
        vector[self.column] = self.of(vector) + amount


class Row:
    """One row's entries."""

    def __init__(self, dtype: np.dtype, dense: bool, X: Addresses, row: Value) -> None:
        self._columns: Pointer | None = None
        if dense:
            start = row * X.features
            self.length = X.features
        else:
            start = X.starts.pointer(np.int64)[row]
            self.length = X.stops.pointer(np.int64)[row] - start
            self._columns = X.columns.pointer(np.int32) + start
        self.values = X.values.pointer(dtype) + start

    def piece(self, at: Value, lanes: int = 1, chain: int = 0) -> _Piece:
        value = read(self.values + at, lanes)
        column = self._columns[at] if self._columns else at
        return _Piece(value, column, chain)

    def pieces(self) -> Iterator[_Piece]:
        """The whole row, in four chains: sparse entries one at a time, and dense ones a vector at a time."""
        steps = (4,) if self._columns else (4 * LANES, LANES)
        for at, step in strides(0, self.length, *steps):
            lanes = 1 if self._columns else min(step, LANES)
            for chain in range(step // lanes):
                yield self.piece(at + chain * lanes, lanes, chain)

    def dot(self, lines: Pointer, width: int = 1) -> Value:
        """The product with a matrix that has a line of `width` numbers for each feature, in its precision."""
        if width == 1:
            total = _Sum(self.length, dense=self._columns is None)
            for piece in self.pieces():
                total.add(piece, piece.value * piece.of(lines))
            return total.total()
        return self._dot_with_lines(lines, width)

    def _dot_with_lines(self, lines: Pointer, width: int) -> Value:
        parts = _registers(width, lines.dtype)
        chains = 2 if len(parts) <= 4 else 1  # as many as the registers hold
        sums = [[Variable(self.length.zeros(lines.dtype, len(part))) for part in parts] for _ in range(chains)]
        for at, step in strides(0, self.length, 2):
            for chain in range(step):
                piece = self.piece(at + chain)
                line = lines + piece.column.to(np.int64) * width
                for part, part_sum in zip(parts, sums[chain % chains], strict=True):
                    part_sum.add((line + part.start).load(len(part)) * piece.value)

        # Join the registers into one vector. A shuffle takes two of one length, so each is first repeated to that.
        result = self.length.zeros(lines.dtype, width)
        for part, first, *others in zip(parts, *sums, strict=True):
            whole = sum((other.value for other in others), first.value)
            repeated = whole.shuffled(whole, [(lane - part.start) % len(part) for lane in range(width)])
            result = result.shuffled(repeated, [width + lane if lane in part else lane for lane in range(width)])
        return result.to(np.float64)

    def add_to(self, lines: Pointer, factors: Value) -> None:
        """lines += rowᵀ·factors, for a scalar or for a vector as wide as a line."""
        if not factors.lanes:
            for piece in self.pieces():
                piece.add_to(lines, piece.value * factors)
            return
        parts = {
            part: factors.shuffled(factors, part).to(lines.dtype) for part in _registers(factors.lanes, lines.dtype)
        }
        for at in loop(0, self.length):
            piece = self.piece(at)
            line = lines + piece.column.to(np.int64) * factors.lanes
            for part, part_factors in parts.items():
                (line + part.start).add(part_factors * piece.value)

    def prefetch(self) -> None:
        length = self.length.at_most(PREFETCHED)
        arrays = [self.values, self._columns] if self._columns else [self.values]
        for array in arrays:
            per_line = LINE_BYTES // array.dtype.itemsize
            for at in loop(0, length + per_line - 1, per_line):
                (array + at).prefetch()


class _Sum:
    """A sum over a row's pieces, in their four chains.

    Args:
        anchor: any value of the function that is being traced.
    """

    def __init__(self, anchor: Value, dense: bool) -> None:
        self._dense = dense
        self._chains = [Variable(anchor.zeros(np.float64, LANES if dense else 0)) for _ in range(4)]
        self._remainder = Variable(anchor.zeros(np.float64))  # of a dense row's entries after its last whole vector

    def add(self, piece: _Piece, amount: Value) -> None:
        if self._dense and not amount.lanes:
            self._remainder.add(amount)
        else:
            self._chains[piece.chain].add(amount)

    def total(self) -> Value:
        a, b, c, d = (chain.value for chain in self._chains)
        total = (a + b) + (c + d)
        return total.sum() + self._remainder.value if self._dense else total


def _add_dense_outer_products(rows: list[Row], factors: list[Value], gram: Pointer, features: Value) -> None:
    """Each row of `gram` is taken to the end of the vector that holds its diagonal."""
    for i in loop(0, features):
        scaled = [row.piece(i).value * factor for row, factor in zip(rows, factors, strict=True)]
        stop = ((i + LANES) & -LANES).at_most(features)  # i + 1, rounded up to whole vectors
        for j, lanes in strides(0, stop, LANES):
            first, *rest = (row.piece(j, lanes).value * factor for row, factor in zip(rows, scaled, strict=True))
            rows[0].piece(j, lanes).add_to(gram + i * features, sum(rest, first))


def _add_sparse_outer_product(row: Row, factor: Value, gram: Pointer, features: Value) -> None:
    for i in loop(0, row.length):
        left = row.piece(i)
        for j in loop(0, i + 1):
            right = row.piece(j)
            right.add_to(gram + features * left.column, right.value * (left.value * factor))


def _add_outer_products(
    dtype: np.dtype, dense: bool, X: Addresses, count: Value, listed: Pointer, factors: Pointer, gram: Pointer
) -> None:
    if not dense:
        for k in loop(0, count):
            _add_sparse_outer_product(Row(dtype, dense, X, listed[k]), factors[k], gram, X.features)
        return
    for k in loop(0, count, GROUP):
        # A group that is not full repeats its last row, with a factor of 0.
        places = [(k + offset).at_most(count - 1) for offset in range(GROUP)]
        group_factors = [(k + offset < count).choose(factors[at], 0.0) for offset, at in enumerate(places)]
        group = [Row(dtype, dense, X, listed[at]) for at in places]
        _add_dense_outer_products(group, group_factors, gram, X.features)


def _dot_lines(row: Row, lines: Pointer, width: Value, scores: Pointer, outputs: int) -> None:
    """Of the first `outputs` in each line."""
    firsts = range(0, outputs, LANES)
    chains = [{first: Variable(width.zeros(np.float64, LANES)) for first in firsts} for _ in range(2)]
    for at, step in strides(0, row.length, 2):
        for chain in range(step):
            piece = row.piece(at + chain)
            for first, total in chains[chain].items():
                total.add((lines + width * piece.column + first).load(LANES) * piece.value)
    for first in firsts:
        scores[first] = chains[0][first].value + chains[1][first].value


def operate(
    dtype: np.dtype, dense: bool, address: Value, operation: Value, number: Value, a: Value, b: Value, c: Value
) -> Value:
    """Do one operation with the matrix whose `Addresses` lie at `address`. `matrix.compiled` says what each one does.

    The arguments are 64-bit words. `a` and `b` are the addresses of float64 arrays, and a factor comes as its bits.

    | operation | number | a | b | c |
    |---|---|---|---|---|
    | DOT | row | w | | |
    | ADD | row | w | | factor |
    | ADD_WEIGHTED | row | w | weights | factor |
    | ADD_MOMENTS | row | sums | squares | factor |
    | DOT_EACH | first row | w | scores | number of rows |
    | DOT_LINES | row | lines | scores | a line's width |
    | ADD_LINES | row | lines | factors | |
    | ADD_OUTER | number of rows | gram | factors | the address of their list |
    """
    X = address.read(Addresses)
    first = a.pointer(np.float64)
    second = b.pointer(np.float64)
    factor = c.view(np.float64)
    row_at = partial(Row, dtype, dense, X)
    total = _Sum(address, dense)

    for case in cases(operation, (DOT, ADD, ADD_WEIGHTED, ADD_MOMENTS)):
        for piece in row_at(number).pieces():
            if case == DOT:
                total.add(piece, piece.value * piece.of(first))
            elif case == ADD:
                piece.add_to(first, piece.value * factor)
            elif case == ADD_WEIGHTED:
                piece.add_to(first, piece.value * (piece.of(second) * factor))
            else:
                piece.add_to(first, piece.value * factor)
                piece.add_to(second, piece.value * factor * piece.value)
                total.add(piece, piece.value * piece.value)

    with when(operation == DOT_EACH):
        for k in loop(0, c):
            second[k] = row_at(number + k).dot(first)

    with when(operation == DOT_LINES):
        with when(c == LANES):
            _dot_lines(row_at(number), first, c.like(LANES), second, LANES)
        for k in loop(0, c - LANES, WIDE):  # any other width is a multiple of WIDE
            _dot_lines(row_at(number), first + k, c, second + k, WIDE)

    with when(operation == ADD_LINES):
        row_at(number).add_to(first, second.load(LANES))

    with when(operation == ADD_OUTER):
        _add_outer_products(dtype, dense, X, number, listed=c.pointer(np.int64), factors=second, gram=first)
    return total.total()

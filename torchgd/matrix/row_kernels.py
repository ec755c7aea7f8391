"""What is done to a row of the data, as explicit vector code. Sums are in float64.

The solvers call it by address, so they are compiled once, and only this is compiled for each dtype and layout.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, Variable, lanes_of, loop, strides, when

DOT, ADD, ADD_WEIGHTED, ADD_MOMENTS, ADD_OUTER, DOT_EACH, DOT_LINES, ADD_LINES = range(8)
GROUP = 8  # rows whose outer products are added at once
PREFETCHED = 256  # entries. The processor follows a longer row by itself
LANES = lanes_of(np.float64)
WIDE = 3 * LANES  # a line holds a feature's weights for LANES outputs, or for a multiple of this many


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
    chain: int  # pieces that follow each other add to different sums, as one would wait on itself

    def of(self, vector: Pointer) -> Value:
        return read(vector + self.column, self.value.lanes)

    def add_to(self, vector: Pointer, amount: Value) -> None:
        vector[self.column] = self.of(vector) + amount


class Row:
    """One row's entries."""

    def __init__(self, dtype: np.dtype, dense: bool, X: Addresses, row: Value) -> None:
        start = row * X.features if dense else X.starts.pointer(np.int64)[row]
        self.length = X.features if dense else X.stops.pointer(np.int64)[row] - start
        self.values = X.values.pointer(dtype) + start
        self._columns = None if dense else X.columns.pointer(np.int32) + start

    def piece(self, at: Value, lanes: int = 1, chain: int = 0) -> _Piece:
        return _Piece(read(self.values + at, lanes), self._columns[at] if self._columns else at, chain)

    def pieces(self) -> Iterator[_Piece]:
        for at, step in strides(0, self.length, *((4,) if self._columns else (4 * LANES, LANES))):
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
        parts = _registers(width, lines.dtype)
        chains = 2 if len(parts) <= 4 else 1
        sums = [[Variable(self.length.zeros(lines.dtype, len(part))) for part in parts] for _ in range(chains)]
        for at, step in strides(0, self.length, 2):
            for chain in range(step):
                piece = self.piece(at + chain)
                line = lines + piece.column.to(np.int64) * width
                for part, part_sum in zip(parts, sums[chain % chains], strict=True):
                    part_sum.add((line + part.start).load(len(part)) * piece.value)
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
            for part, own in parts.items():
                (line + part.start).add(own * piece.value)

    def prefetch(self) -> None:
        length = self.length.at_most(PREFETCHED)
        for array in (self.values, self._columns) if self._columns else (self.values,):
            per_line = LINE_BYTES // array.dtype.itemsize
            for at in loop(0, length + per_line - 1, per_line):
                (array + at).prefetch()


class _Sum:
    def __init__(self, anchor: Value, dense: bool) -> None:
        kinds = [(0, 0), *((LANES * dense, chain) for chain in range(4))]
        self._parts = {kind: Variable(anchor.zeros(np.float64, kind[0])) for kind in kinds}

    def add(self, piece: _Piece, amount: Value) -> None:
        self._parts[amount.lanes, piece.chain].add(amount)

    def total(self) -> Value:
        *rest, a, b, c, d = (part.value for part in self._parts.values())
        total = (a + b) + (c + d)
        return total.sum() + rest[0] if rest else total


def _add_outer_products(rows: list[Row], factors: list[Value], gram: Pointer, features: Value) -> None:
    """Of dense rows. A line is taken to the end of the vector that holds its diagonal."""
    for i in loop(0, features):
        own = [row.piece(i).value * factor for row, factor in zip(rows, factors, strict=True)]
        for j, lanes in strides(0, ((i + LANES) & -LANES).at_most(features), LANES):
            first, *rest = (row.piece(j, lanes).value * factor for row, factor in zip(rows, own, strict=True))
            rows[0].piece(j, lanes).add_to(gram + i * features, sum(rest, first))


def _add_sparse_outer_product(row: Row, factor: Value, gram: Pointer, features: Value) -> None:
    for i in loop(0, row.length):
        own = row.piece(i)
        for j in loop(0, i + 1):
            (piece := row.piece(j)).add_to(gram + features * own.column, piece.value * (own.value * factor))


def _dot_lines(row: Row, lines: Pointer, width: Value, out: Pointer, outputs: int) -> None:
    """Of the first `outputs` in each line."""
    sums = [{k: Variable(width.zeros(np.float64, LANES)) for k in range(0, outputs, LANES)} for _ in range(2)]
    for at, step in strides(0, row.length, 2):
        for chain in range(step):
            piece = row.piece(at + chain)
            for k, total in sums[chain].items():
                total.add((lines + width * piece.column + k).load(LANES) * piece.value)
    for k in sums[0]:
        out[k] = sums[0][k].value + sums[1][k].value


def operate(
    dtype: np.dtype, dense: bool, address: Value, operation: Value, number: Value, a: Value, b: Value, c: Value
) -> Value:
    """See `matrix` for each operation. `a` and `b` are arrays of float64, and a factor comes as its bits in `c`."""
    X, total = address.read(Addresses), _Sum(address, dense)
    first, second, factor = a.pointer(np.float64), b.pointer(np.float64), c.view(np.float64)
    row_at = partial(Row, dtype, dense, X)
    for case in cases(operation, (DOT, ADD, ADD_WEIGHTED, ADD_MOMENTS)):
        for piece in row_at(number).pieces():
            if case == DOT:
                total.add(piece, piece.value * piece.of(first))
            elif case == ADD_MOMENTS:
                piece.add_to(first, piece.value * factor)
                piece.add_to(second, piece.value * factor * piece.value)
                total.add(piece, piece.value * piece.value)
            else:
                piece.add_to(first, piece.value * (factor if case == ADD else piece.of(second) * factor))

    with when(operation == DOT_EACH):
        for k in loop(0, c):
            second[k] = row_at(number + k).dot(first)

    with when(operation == DOT_LINES):
        with when(c == LANES):
            _dot_lines(row_at(number), first, c.like(LANES), second, LANES)
        for k in loop(0, c - LANES, WIDE):
            _dot_lines(row_at(number), first + k, c, second + k, WIDE)

    with when(operation == ADD_LINES):
        row_at(number).add_to(first, second.load(LANES))

    with when(operation == ADD_OUTER):
        listed = c.pointer(np.int64)
        for k in loop(0, number, GROUP if dense else 1):
            if dense:  # a group that is not full repeats its last row, with a factor of 0
                places = [(k + offset).at_most(number - 1) for offset in range(GROUP)]
                shares = [(k + offset < number).choose(second[at], 0.0) for offset, at in enumerate(places)]
                _add_outer_products([row_at(listed[at]) for at in places], shares, first, X.features)
            else:
                _add_sparse_outer_product(row_at(listed[k]), second[k], first, X.features)
    return total.total()

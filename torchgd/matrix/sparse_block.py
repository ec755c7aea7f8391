"""A block of sparse rows with compiled products, which take all the outputs at once in vector instructions.

They are several times as quick as SciPy's for several outputs, and serve dense rows that are mostly zeros too.

The kernels are traced (`runtime.jit.simd`): `loop` and `when` run in the compiled code, and a plain `for` or `if` while
it is written. A *line* is one feature's numbers for all the outputs, and a *tile* is the part of it taken at once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Floats
from torchgd.matrix.block import Block
from torchgd.matrix.packing import PackedRows, pack_rows
from torchgd.runtime.jit.compiler import traced_kernel
from torchgd.runtime.jit.records import Integers, Reals, Word, words
from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, Variable, loop, strides, when
from torchgd.runtime.parallel import kept

TILE = 32  # outputs. Two sums of so many in float32 take half of AVX2's sixteen registers
CACHE_BYTES = 1 << 18  # of the smallest second-level cache in common use. Weights beyond it are prefetched
LINES_AHEAD = 24  # entries: about as many misses as a core can wait for at once
ENTRIES_AHEAD = 512  # half a page of 4 KiB, at whose end the processor's own prefetching stops


class _Job(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]. The two matrices have a column for each output."""

    values: Word
    columns: Word
    starts: Integers
    stops: Integers
    entries: Word
    rows: Word
    by_feature: Reals
    by_row: Reals
    outputs: Word


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    values: np.dtype
    columns: np.dtype
    dtype: np.dtype  # of the two matrices
    has_whole_tiles: bool
    rest: int  # outputs after the whole tiles
    prefetches_lines: bool


def _tiles(form: _Form, job: _Job) -> Iterator[tuple[Value, Pointer, Pointer, int]]:
    """For each row and each tile of outputs: the row's number, the tile's place in both matrices, and its width."""
    for row in loop(0, job.rows):
        for array in (job.values.pointer(form.values), job.columns.pointer(form.columns)):
            (array + job.starts[row] + ENTRIES_AHEAD).prefetch(count=32)
        of_row = job.by_row + row * job.outputs
        tiled_outputs = job.outputs - form.rest
        if form.has_whole_tiles:
            for first in loop(0, tiled_outputs, TILE):
                yield row, job.by_feature + first, of_row + first, TILE
        if form.rest:
            yield row, job.by_feature + tiled_outputs, of_row + tiled_outputs, form.rest


def _entries(form: _Form, job: _Job, row: Value, lines: Pointer, width: int) -> Iterator[tuple[Value, Pointer, int]]:
    """Each of a row's values, with its feature's line, and which of four independent sums it should go to."""
    values = job.values.pointer(form.values)
    columns = job.columns.pointer(form.columns)
    for at, step in strides(job.starts[row], job.stops[row], 4):
        coming = columns + (at + LINES_AHEAD).at_most(job.entries - step)
        entries = [((values + at)[chain], (columns + at)[chain]) for chain in range(step)]
        for chain, (value, column) in enumerate(entries):
            if form.prefetches_lines:  # a line may straddle one more of the cache's than its width needs
                (lines + _stride(form, job) * coming[chain].to(np.int64)).prefetch(count=width + 15)
            yield value.to(form.dtype), lines + _stride(form, job) * column.to(np.int64), chain


def _stride(form: _Form, job: _Job) -> Value | int:
    """The number of outputs, as a constant where it is one."""
    return job.outputs if form.has_whole_tiles else form.rest


def _multiply(form: _Form, address: Value) -> None:
    """by_row = X·by_feature"""
    job = address.read(_Job, dtype=form.dtype)
    for row, lines, scores, width in _tiles(form, job):
        chains = 4 if width <= TILE // 2 else 2  # as many as the registers hold
        sums = [Variable(address.zeros(form.dtype, width)) for _ in range(chains)]
        for value, line, chain in _entries(form, job, row, lines, width):
            sums[chain % chains].add(line.load(width) * value)
        first, *others = (partial_sum.value for partial_sum in sums)
        scores.store(sum(others, first))


def _add_transposed(form: _Form, squared: bool, address: Value) -> None:
    """by_feature += Xᵀ·by_row, or the same with the squares of X's entries."""
    job = address.read(_Job, dtype=form.dtype)
    for row, lines, of_row, width in _tiles(form, job):
        factors = of_row.load(width)
        with when((factors != 0).any()):
            for value, line, _ in _entries(form, job, row, lines, width):
                line.add(factors * (value * value if squared else value))


def _add_moments(form: _Form, address: Value) -> None:
    """For one output, `_add_transposed` plain and squared at once. The two sums of a feature share a line."""
    job = address.read(_Job, dtype=form.dtype)
    pairs = form._replace(rest=2)
    for row, lines, of_row, _ in _tiles(form, job):
        factor = of_row[0]
        with when(factor != 0):
            for value, line, _ in _entries(pairs, job, row, lines, 2):
                plain = factor * value
                squared = plain * value
                line.add(plain.spread(1).shuffled(squared.spread(1), (0, 1)))  # the two as one vector


def aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> Floats:
    """They begin where a line of the cache does, so that each row lies in as few of those as can be."""
    size = shape[0] * shape[1]
    zeros = np.zeros(size + LINE_BYTES, dtype)
    start = -zeros.ctypes.data % LINE_BYTES // dtype.itemsize
    return zeros[start : start + size].reshape(shape)


class SparseBlock(Block):
    """Dense rows that prove to have too few zeros for packing keep NumPy's products."""

    @kept
    def _packed(self) -> PackedRows | None:
        X = self.X
        if scipy.sparse.issparse(X):
            return PackedRows.of_csr(X.data, X.indices, X.indptr)
        return pack_rows(X, np.uint16 if X.shape[1] <= np.iinfo(np.uint16).max else np.int32)

    def _width(self, outputs: int) -> int:
        """Of a line. A power of two is whole vectors, none of which straddles two lines of the cache."""
        padded = 1 << (outputs - 1).bit_length()
        is_cached = padded * self.X.shape[1] * self.dtype.itemsize <= CACHE_BYTES  # or padding would cost memory's time
        return padded if is_cached and padded * self.dtype.itemsize <= LINE_BYTES else outputs

    def _padded(self, matrix: Floats) -> Floats:
        """With zeros after each row's outputs, up to a line's width."""
        count, outputs = matrix.shape
        width = self._width(outputs)
        if width == outputs:
            return np.ascontiguousarray(matrix, self.dtype)
        padded = aligned_zeros((count, width), self.dtype)
        padded[:, :outputs] = matrix
        return padded

    def _run(self, function: Callable[..., None], by_feature: Floats, by_row: Floats, *constants: bool) -> None:
        packed = self._packed
        assert packed
        outputs = by_row.shape[1]
        form = _Form(
            values=packed.values.dtype,
            columns=packed.columns.dtype,
            dtype=self.dtype,
            has_whole_tiles=outputs >= TILE,
            rest=outputs % TILE,
            prefetches_lines=outputs > 1 and by_feature.nbytes > CACHE_BYTES,  # it would slow one output's loop
        )
        job = _Job(*packed, len(packed.values), len(self), by_feature, by_row, outputs)
        traced_kernel(function, form, *constants).run(bytes(words(job)), 0)

    def scores(self, weights: Floats, bias: Floats) -> Floats:
        if not self._packed:
            return super().scores(weights, bias)
        scores = np.empty((len(self), self._width(self.outputs)), self.dtype)
        self._run(_multiply, self._padded(weights), scores)
        return np.add(scores[:, : self.outputs], bias, order=self._order)

    def column_sums(self, factors: Floats, squared: bool = False) -> Floats:
        if not self._packed:
            return super().column_sums(factors, squared)
        outputs = factors.shape[1]
        sums = aligned_zeros((self.X.shape[1], self._width(outputs)), self.dtype)
        self._run(_add_transposed, sums, self._padded(factors), squared)
        return sums[:, :outputs]

    def column_moments(self, factors: Floats) -> tuple[Floats, Floats]:
        if not self._packed or factors.shape[1] > 1:  # several outputs fill their lines already
            return super().column_moments(factors)
        sums = np.zeros((self.X.shape[1], 2), self.dtype)
        self._run(_add_moments, sums, np.ascontiguousarray(factors, self.dtype))
        return sums[:, :1], sums[:, 1:]

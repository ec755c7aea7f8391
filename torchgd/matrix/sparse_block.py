"""A block of sparse rows with compiled products, which take all the outputs at once in vector instructions.

They are several times as quick as SciPy's for several outputs, and serve dense rows that are mostly zeros too.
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
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, strides, when
from torchgd.runtime.parallel import kept

TILE = 32  # outputs that are held in registers at a time
# The weights of a wide model are beyond the cache, and are asked for this many entries before use. So are the rows
# themselves, as the processor's own prefetching stops at the end of each page.
LINES_AHEAD, ROWS_AHEAD = 24, 512
CACHE_BYTES = 1 << 18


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
    dtype: np.dtype
    tiled: bool  # whether there are whole tiles
    rest: int  # outputs after them
    wide: bool


def _tiles(form: _Form, job: _Job) -> Iterator[tuple[Value, Pointer, Pointer, int]]:
    """For each row and each tile of outputs: the row's number, the tile's place in both matrices, and its width."""
    for row in loop(0, job.rows):
        for array in (job.values.pointer(form.values), job.columns.pointer(form.columns)):
            (array + job.starts[row] + ROWS_AHEAD).prefetch(count=32)
        own, whole = job.by_row + row * job.outputs, job.outputs - form.rest
        for first in loop(0, whole, TILE) if form.tiled else ():
            yield row, job.by_feature + first, own + first, TILE
        if form.rest:
            yield row, job.by_feature + whole, own + whole, form.rest


def _entries(form: _Form, job: _Job, row: Value, lines: Pointer, width: int) -> Iterator[tuple[Value, Pointer, int]]:
    """Each of a row's values, with its feature's line, and which of four independent sums it should go to."""
    values, columns = job.values.pointer(form.values), job.columns.pointer(form.columns)
    for at, step in strides(job.starts[row], job.stops[row], 4):
        coming = columns + (at + LINES_AHEAD).at_most(job.entries - step)
        entries = [((values + at)[chain], (columns + at)[chain]) for chain in range(step)]
        for chain, (value, column) in enumerate(entries):
            if form.wide:
                (lines + _stride(form, job) * coming[chain].to(np.int64)).prefetch(count=width + 15)
            yield value.to(form.dtype), lines + _stride(form, job) * column.to(np.int64), chain


def _stride(form: _Form, job: _Job) -> Value | int:
    """The number of outputs, as a constant where it is one."""
    return job.outputs if form.tiled else form.rest


def _multiply(form: _Form, address: Value) -> None:
    """by_row = X·by_feature"""
    job = address.read(_Job, dtype=form.dtype)
    for row, lines, scores, width in _tiles(form, job):
        sums = [Variable(address.zeros(form.dtype, width)) for _ in range(4 if width <= TILE // 2 else 2)]
        for value, line, chain in _entries(form, job, row, lines, width):
            sums[chain % len(sums)].add(line.load(width) * value)
        scores.store(sum((own.value for own in sums[1:]), sums[0].value))


def _add_transposed(form: _Form, squared: bool, address: Value) -> None:
    """by_feature += Xᵀ·by_row, or the same with the squares of X's entries."""
    job = address.read(_Job, dtype=form.dtype)
    for row, lines, own, width in _tiles(form, job):
        factors = own.load(width)
        with when((factors != 0).any()):
            for value, line, _ in _entries(form, job, row, lines, width):
                line.add(factors * (value * value if squared else value))


def _add_moments(form: _Form, address: Value) -> None:
    """For one output, `_add_transposed` plain and squared at once. The two sums of a feature share a line."""
    job = address.read(_Job, dtype=form.dtype)
    pairs = form._replace(rest=2)
    for row, lines, own, _ in _tiles(form, job):
        factor = own[0]
        with when(factor != 0):
            for value, line, _ in _entries(pairs, job, row, lines, 2):
                product = factor * value
                line.add(product.spread(1).shuffled((product * value).spread(1), (0, 1)))


class SparseBlock(Block):
    @kept
    def _packed(self) -> PackedRows | None:
        X = self.X
        return PackedRows.of_csr(X.data, X.indices, X.indptr) if scipy.sparse.issparse(X) else pack_rows(X, np.int32)

    def _run(self, function: Callable[..., None], by_feature: Floats, by_row: Floats, *constants: bool) -> None:
        packed = self._packed
        assert packed
        outputs = by_row.shape[1]
        wide = by_feature.nbytes > CACHE_BYTES
        form = _Form(packed.values.dtype, packed.columns.dtype, self.dtype, outputs >= TILE, outputs % TILE, wide)
        kernel = traced_kernel(function, form, *constants)
        kernel.run(bytes(words(_Job(*packed, len(packed.values), len(self), by_feature, by_row, outputs))), 0)

    def scores(self, weights: Floats, bias: Floats) -> Floats:
        if not self._packed:
            return super().scores(weights, bias)
        scores = np.empty((len(self), self.outputs), self.dtype)
        self._run(_multiply, np.ascontiguousarray(weights, self.dtype), scores)
        return np.add(scores, bias, order=self._order)

    def column_sums(self, factors: Floats, squared: bool = False) -> Floats:
        if not self._packed:
            return super().column_sums(factors, squared)
        sums = np.zeros((self.X.shape[1], factors.shape[1]), self.dtype)
        self._run(_add_transposed, sums, np.ascontiguousarray(factors, self.dtype), squared)
        return sums

    def column_moments(self, factors: Floats) -> tuple[Floats, Floats]:
        if not self._packed or factors.shape[1] > 1:  # several outputs fill their lines already
            return super().column_moments(factors)
        sums = np.zeros((self.X.shape[1], 2), self.dtype)
        self._run(_add_moments, sums, np.ascontiguousarray(factors, self.dtype))
        return sums[:, :1], sums[:, 1:]

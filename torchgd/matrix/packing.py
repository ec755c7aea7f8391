"""Pack a dense matrix that is mostly zeros, such as images, to its non-zeros."""

from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchgd.runtime.jit.compiler import traced_kernel
from torchgd.runtime.jit.records import Integers, Reals, Word, words
from torchgd.runtime.jit.simd import Value, Variable, loop, strides, when
from torchgd.runtime.jit.threads import available_threads, run_parts

UNROLL = 8  # a packed row is filled with zero entries to a multiple of this, so that loops over it need no remainder
MAX_DENSITY = 0.3  # measured: with more non-zeros, dense loops are as quick

# Row n starts with the places of the bits that are set in n.
_SET_BITS = np.argsort(~np.arange(1 << UNROLL)[:, None] >> np.arange(UNROLL) & 1, kind="stable").astype(np.uint8)


class PackedRows(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]."""

    values: NDArray[np.floating]
    columns: NDArray[np.integer]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @classmethod
    def of_csr(cls, values: NDArray, columns: NDArray, bounds: NDArray) -> "PackedRows":
        """A CSR matrix's rows, which share its arrays if those are contiguous."""
        bounds = np.ascontiguousarray(bounds, np.int64)
        return cls(np.ascontiguousarray(values), np.ascontiguousarray(columns), bounds[:-1], bounds[1:])


class _Job(NamedTuple):
    dense: Reals
    rows: Word
    features: Word
    stride: Word
    parts: Word
    set_bits: Word
    capacity: Word  # entries that each part may write
    values: Reals
    columns: Word
    starts: Integers
    stops: Integers


def _pack(dtype: np.dtype, column_dtype: np.dtype, job_at: Value, part: Value) -> None:
    """Pack one part's rows of a dense matrix into its share of the entries. Rows that do not fit are left unset."""
    job = job_at.read(_Job, dtype=dtype)
    values = job.values
    columns = job.columns.pointer(column_dtype)
    end = Variable(part * job.capacity)
    ahead = (part.like(1024) // job.features + 1) * job.stride  # prefetch whole rows on, and over 1,024 elements
    for row in loop(job.rows * part // job.parts, job.rows * (part + 1) // job.parts):
        start = end.value
        x = job.dense + row * job.stride
        with when(start + job.features + UNROLL <= (part + 1) * job.capacity):
            # Writing a whole vector of columns and advancing past the non-zeros' needs no branch.
            for feature, step in strides(0, job.features, UNROLL):
                (x + ahead + feature).prefetch()
                is_entry = (x + feature).load(step) != 0
                lanes = (job.set_bits.pointer(np.uint8) + is_entry.true_lanes() * UNROLL).load(UNROLL)
                columns[end.value] = lanes.to(column_dtype) + feature
                end.add(is_entry.count_true())
            for entry in loop(start, end.value):
                values[entry] = x[columns[entry]]
            # Zero entries fill the row to whole unrolled steps, which saves a mispredicted branch for each use.
            (values + end.value).store(row.zeros(dtype, UNROLL))
            (columns + end.value).store(row.zeros(column_dtype, UNROLL))
            end.add((start - end.value) & (UNROLL - 1))
            job.starts[row] = start
            job.stops[row] = end.value


def sampled_density(X: NDArray[np.floating]) -> float:
    """The share of non-zeros in some rows from all over the matrix."""
    sample = X[:: max(1, len(X) // 64)]
    return np.count_nonzero(sample != 0) / sample.size


def pack_rows(X: NDArray[np.floating], column_type: DTypeLike) -> PackedRows | None:
    """The non-zeros of a float32 or float64 matrix; None if there are too many for packing to pay."""
    rows, features = X.shape
    threads = available_threads()
    if sampled_density(X) > MAX_DENSITY:
        return None
    if X.strides[1] != X.itemsize or not X.flags.aligned:
        X = X.copy()
    capacity = ceil(rows / threads) * (int(1.5 * MAX_DENSITY * features) + UNROLL) + 2 * features
    # Pages that are never written take no memory.
    values = np.empty(threads * capacity, X.dtype)
    columns = np.empty(threads * capacity, column_type)
    packed = PackedRows(values, columns, starts=np.full(rows, -1), stops=np.full(rows, -1))
    job = _Job(X, rows, features, X.strides[0] // X.itemsize, threads, _SET_BITS, capacity, *packed)
    run_parts(traced_kernel(_pack, X.dtype, columns.dtype), bytes(words(job)), threads)
    return packed if packed.stops.min() >= 0 else None

"""Pack a dense matrix that is mostly zeros, such as images, to its non-zeros."""

from array import array
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchgd.jit.compiler import traced_kernel
from torchgd.jit.simd import HAS_AVX512, Value, Variable, loop, register_lanes, strides, when
from torchgd.jit.threads import available_threads, run_parts

UNROLL = 8  # a packed row is filled with zero entries to a multiple of this, so that loops over it need no remainder
MAX_DENSITY = 0.3  # measured: with more non-zeros, dense loops are as quick


class PackedRows(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]."""

    values: NDArray[np.floating]
    columns: NDArray[np.integer]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]


class _Job(NamedTuple):
    dense: int
    rows: int
    features: int
    stride: int
    parts: int
    capacity: int  # entries that each part may write
    values: int
    columns: int
    starts: int
    stops: int


def _pack(dtype: np.dtype, column_dtype: np.dtype, job: Value, part: Value) -> None:
    """Pack one part's rows of a dense matrix into its share of the entries. Rows that do not fit are left unset."""
    task = job.read(_Job)
    values, columns = task.values.pointer(dtype), task.columns.pointer(column_dtype)
    end, ahead = Variable(part * task.capacity), (part.like(1024) // task.features + 1) * task.stride
    for row in loop(task.rows * part // task.parts, task.rows * (part + 1) // task.parts):
        start = end.value
        with when(start + task.features + UNROLL <= (part + 1) * task.capacity):
            x = task.dense.pointer(dtype) + row * task.stride
            for feature, step in strides(0, task.features, register_lanes(dtype) if HAS_AVX512 else UNROLL):
                (x + ahead + feature).prefetch()
                # Writing every element and advancing past the non-zeros needs no branch.
                if HAS_AVX512 and step > 1:
                    vector = (x + feature).load(step)
                    values[end.value] = vector.compressed(vector != 0)
                    columns[end.value] = feature.counting(step).compressed(vector != 0)
                    end.add((vector != 0).count_true())
                    continue
                for u in range(step):
                    value = x[feature + u]
                    values[end.value], columns[end.value] = value, feature + u
                    end.add((value != 0).to(np.int64))
            # Zero entries fill the row to whole unrolled steps, which saves a mispredicted branch for each use.
            (values + end.value).store(row.zeros(dtype, UNROLL))
            (columns + end.value).store(row.zeros(column_dtype, UNROLL))
            end.add((start - end.value) & (UNROLL - 1))
            task.starts.pointer(np.int64)[row] = start
            task.stops.pointer(np.int64)[row] = end.value


def sampled_density(X: NDArray[np.floating]) -> float:
    """The share of non-zeros in some rows from all over the matrix."""
    sample = X[:: max(1, len(X) // 64)]
    return np.count_nonzero(sample != 0) / sample.size


def pack_rows(X: NDArray[np.floating], column_type: DTypeLike) -> PackedRows | None:
    """The non-zeros of a float32 or float64 matrix; None if there are too many for packing to pay."""
    (rows, features), threads = X.shape, available_threads()
    if sampled_density(X) > MAX_DENSITY:
        return None
    if X.strides[1] != X.itemsize or not X.flags.aligned:
        X = X.copy()
    capacity = ceil(rows / threads) * (int(1.5 * MAX_DENSITY * features) + UNROLL) + 2 * features
    # Pages that are never written take no memory.
    values, columns = np.empty(threads * capacity, X.dtype), np.empty(threads * capacity, column_type)
    packed = PackedRows(values, columns, np.full(rows, -1), np.full(rows, -1))
    job = _Job(
        X.ctypes.data,
        rows,
        features,
        X.strides[0] // X.itemsize,
        threads,
        capacity,
        *(part.ctypes.data for part in packed),
    )
    run_parts(traced_kernel(_pack, X.dtype, columns.dtype), array("q", job).tobytes(), threads)
    return packed if packed.stops.min() >= 0 else None

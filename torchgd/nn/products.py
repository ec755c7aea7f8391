"""Products between rows that are mostly zero, on the CPU.

A few rows of the right side are written out as a *panel*, with one line for each feature that any of them has. Each
non-zero on the left then costs one multiply-add of a line, which stays in cache, into sums that stay in registers.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.precision import numpy_dtype
from torchgd.jit.compiler import traced_kernel
from torchgd.jit.simd import Pointer, Value, Variable, lanes_of, loop, strides, when
from torchgd.jit.threads import available_threads, run_parts
from torchgd.matrix.packing import pack_rows

VECTORS = 4  # in a line
OWN_LINES = 3  # before the features': zeros, the right side's terms, and the results of a panel that is not full
PARALLEL_PRODUCTS = 1 << 16


class Packed(NamedTuple):
    """Row i is the entries starts[i] up to stops[i]. Columns are int32, and the bounds int64."""

    values: Tensor
    columns: Tensor
    starts: Tensor
    stops: Tensor
    features: int

    def take(self, rows: Tensor | slice) -> "Packed":
        return self._replace(starts=self.starts[rows], stops=self.stops[rows])

    def multiply(self, right: "Packed", factor: float, terms: tuple[Tensor, Tensor], out: Tensor) -> None:
        """out[i, j] = factor · selfᵢ·rightⱼ + terms[0][i] + terms[1][j]. All are contiguous rows of one dtype."""
        width, features = VECTORS * lanes_of(numpy_dtype(out.dtype)), right.features
        parts = available_threads() if out.numel() >= PARALLEL_PRODUCTS else 1
        size = width * (OWN_LINES + min(features, width * int((right.stops - right.starts).max())))
        panels, scale = out.new_empty(parts, size), out.new_full((1,), factor)
        panels[:, : OWN_LINES * width] = 0
        places = np.zeros((parts, features), np.int32)  # NumPy's zeros cost nothing until they are touched
        job = [out.data_ptr(), out.stride(0), scale.data_ptr(), parts]
        job += [places.ctypes.data, features, panels.data_ptr(), size]
        for side, own in zip((self, right), terms, strict=True):
            job += [*(tensor.data_ptr() for tensor in (*side[:4], own)), len(own)]
        run_parts(traced_kernel(_multiply, numpy_dtype(out.dtype)), array("q", job).tobytes(), parts)


def pack(X: Tensor) -> Packed:
    if not X.is_sparse_csr and (arrays := pack_rows(X.numpy(force=True), np.int32)):
        return Packed._make((*map(torch.from_numpy, arrays), X.shape[1]))
    X = X.to_sparse_csr()
    bounds, columns = X.crow_indices().long().contiguous(), X.col_indices().int().contiguous()
    return Packed(X.values().contiguous(), columns, bounds[:-1], bounds[1:], X.shape[1])


class _Side(NamedTuple):
    values: Value
    columns: Value
    starts: Value
    stops: Value
    terms: Value
    rows: Value


class _Job(NamedTuple):
    """Two `_Side` records follow."""

    out: Value
    stride: Value
    factor: Value
    parts: Value
    places: Value  # of each feature's line. Those that the panel lacks have the line of zeros
    features: Value
    panels: Value
    panel_size: Value


def _multiply(dtype: np.dtype, address: Value, part: Value) -> None:
    job, lanes = address.read(_Job), lanes_of(dtype)
    left, right = ((address + 8 * len(_Job._fields)).read(_Side, side) for side in (0, 1))
    width, vectors, zero = VECTORS * lanes, range(0, VECTORS * lanes, lanes), part.zeros(dtype, lanes)
    panel = job.panels.pointer(dtype) + part * job.panel_size
    places = job.places.pointer(np.int32) + part * job.features

    def entries(side: _Side, row: Value, *unroll: int) -> Iterator[tuple[int, Pointer, Value]]:
        for at, step in strides(side.starts.pointer(np.int64)[row], side.stops.pointer(np.int64)[row], *unroll):
            for u in range(step):
                yield u, places + side.columns.pointer(np.int32)[at + u], side.values.pointer(dtype)[at + u]

    for first in loop(part * width, right.rows, job.parts * width):
        count, end = (right.rows - first).at_most(width), Variable(part.like(OWN_LINES * width))
        for lane in loop(0, count):
            panel[width + lane] = right.terms.pointer(dtype)[first + lane]
            for _, place, value in entries(right, first + lane):
                with when(place[0] == 0):
                    place[0] = end.value
                    for k in vectors:
                        panel[end.value + k] = zero
                    end.add(part.like(width))
                panel[lane + place[0]] += value * job.factor.pointer(dtype)[0]

        for row in loop(0, left.rows):
            sums = [{k: Variable(zero) for k in vectors} for _ in range(2)]  # one set would wait on itself
            for u, place, value in entries(left, row, 4):
                for k, total in sums[u % 2].items():
                    total.add((panel + place[0] + k).load(lanes) * value)
            out, term = job.out.pointer(dtype) + row * job.stride + first, left.terms.pointer(dtype)[row]
            for condition, target in ((count == width, out), (count < width, panel + 2 * width)):
                with when(condition):
                    for k in vectors:
                        target[k] = sums[0][k].value + sums[1][k].value + ((panel + width + k).load(lanes) + term)
            for lane in loop(0, count & (width - 1)):
                out[lane] = panel[2 * width + lane]

        for lane in loop(0, count):
            for _, place, _ in entries(right, first + lane):
                place[0] = part.like(0)

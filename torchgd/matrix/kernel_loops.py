"""The compiled loops behind `kernel_values`: products of sparse rows, and a kernel's formula over a block of products.

For sparse products, a few rows of the right side are written out as a dense *panel*, which has one line for each
feature that any of them uses. Each non-zero on the left then costs one vector multiply-add of a line.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.formulas.kernels import Kernel
from torchgd.jit.compiler import traced_kernel
from torchgd.jit.loops import entry
from torchgd.jit.simd import LINE_BYTES, Pointer, Value, Variable, loop, strides, when
from torchgd.matrix.arrays import Floats
from torchgd.matrix.packing import PackedRows

PANEL_BYTES = 4 * LINE_BYTES  # in one line of a panel
RESERVED_LINES = 2  # before the features' own: a line of zeros, and the results of a panel that is not full


class _Rows(NamedTuple):
    """The addresses of a `PackedRows`."""

    values: Value
    columns: Value
    starts: Value
    stops: Value
    length: Value


class _ProductJob(NamedTuple):
    """The left and the right `_Rows` follow this record."""

    out: Value
    stride: Value
    lines: Value  # where each feature's line starts in the panel. It is 0, the zeros, for a feature that has none
    panel: Value


def _multiply(dtype: np.dtype, address: Value) -> None:
    job, width = address.read(_ProductJob), PANEL_BYTES // dtype.itemsize
    left, right = ((address + 8 * len(job)).read(_Rows, side) for side in (0, 1))
    panel, lines, zeros = job.panel.pointer(dtype), job.lines.pointer(np.int32), address.zeros(dtype, width)

    def entries(rows: _Rows, row: Value, *unroll: int) -> Iterator[tuple[Pointer, Value]]:
        for at, step in strides(rows.starts.pointer(np.int64)[row], rows.stops.pointer(np.int64)[row], *unroll):
            for u in range(step):
                yield lines + rows.columns.pointer(np.int32)[at + u], rows.values.pointer(dtype)[at + u]

    panel[0] = zeros
    for first in loop(0, right.length, width):
        count, end = (right.length - first).at_most(width), Variable(address.like(RESERVED_LINES * width))
        for lane in loop(0, count):
            for line, value in entries(right, first + lane):
                with when(line[0] == 0):
                    line[0], panel[end.value] = end.value, zeros
                    end.add(address.like(width))
                panel[lane + line[0]] += value

        for row in loop(0, left.length):
            sums = Variable(zeros)
            for line, value in entries(left, row, 4):
                sums.add((panel + line[0]).load(width) * value)
            out = job.out.pointer(dtype) + row * job.stride + first
            with when(count == width):
                out[0] = sums.value
            with when(count < width):
                panel[width] = sums.value
                for lane in loop(0, count):
                    out[lane] = panel[width + lane]

        for lane in loop(0, count):
            for line, _ in entries(right, first + lane):
                line[0] = address.like(0)


def sparse_products(left: PackedRows, right: PackedRows, features: int, out: Floats) -> None:
    """out[i, j] = leftᵢ·rightⱼ. The values have `out`'s type, and the columns are int32."""
    most_lines = min(features, PANEL_BYTES // out.itemsize * int((right.stops - right.starts).max()))
    panel = np.empty((RESERVED_LINES + most_lines + 1) * PANEL_BYTES, np.uint8)
    lines = np.zeros(features, np.int32)  # NumPy's zeros cost nothing until they are touched
    aligned = panel.ctypes.data + -panel.ctypes.data % PANEL_BYTES
    job = [out.ctypes.data, out.strides[0] // out.itemsize, lines.ctypes.data, aligned]
    for rows in (left, right):
        job += [*(part.ctypes.data for part in rows), len(rows.starts)]
    traced_kernel(_multiply, out.dtype).run(array("q", job).tobytes(), 0)


class _FormulaJob(NamedTuple):
    """γ and c follow this record, as float64."""

    products: Value
    stride: Value
    rows: Value
    columns: Value
    left_lengths: Value
    right_lengths: Value


def _apply(name: str, degree: int, dtype: np.dtype, address: Value) -> None:
    job, lanes = address.read(_FormulaJob), LINE_BYTES // dtype.itemsize
    gamma, coef0 = ((address + 8 * len(job)).pointer(np.float64)[k].to(dtype) for k in (0, 1))
    kernel = Kernel(name, gamma, degree, coef0)
    for row in loop(0, job.rows):
        products, length = job.products.pointer(dtype) + row * job.stride, job.left_lengths.pointer(dtype)[row]
        for at, step in strides(0, job.columns, lanes):
            others = (job.right_lengths.pointer(dtype) + at).load(step)
            products[at] = kernel((products + at).load(step), length, others)


def apply_kernel(kernel: Kernel, products: Floats, left_lengths: Floats, right_lengths: Floats) -> None:
    """Turn a block of products into kernel values, in place and in one pass."""
    job = products.ctypes.data, products.strides[0] // products.itemsize, *products.shape
    addresses = array("q", [*job, left_lengths.ctypes.data, right_lengths.ctypes.data])
    parameters = array("d", [kernel.gamma, kernel.coef0])
    traced_kernel(_apply, kernel.name, kernel.degree, products.dtype).run(bytes(addresses) + bytes(parameters), 0)


@entry
def transpose(source: Floats, target: Floats) -> None:
    """target = source.T, in strips that use each cache line whole. NumPy's copy takes several times as long."""
    for first in range(0, len(source), 16):
        strip = source[first : first + 16]
        for column in range(source.shape[1]):
            for row in range(len(strip)):
                target[column, np.uint64(first + row)] = strip[row, column]

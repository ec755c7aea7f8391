"""The compiled loops behind `kernel_values`: products of sparse rows, and a kernel's formula over a block of products.

For sparse products, a few rows of the right side are written out as a dense *panel*, which has one line for each
feature that any of them uses. Each non-zero on the left then costs one vector multiply-add of a line.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from torchgd.formulas.kernels import Kernel
from torchgd.matrix.arrays import Floats
from torchgd.matrix.packing import PackedRows
from torchgd.runtime.jit.compiler import traced_kernel
from torchgd.runtime.jit.loops import entry
from torchgd.runtime.jit.records import Doubles, Integers, Reals, Word, words
from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, Variable, loop, strides, when

PANEL_BYTES = 4 * LINE_BYTES  # in one line of a panel
RESERVED_LINES = 2  # before the features' own: a line of zeros, and the results of a panel that is not full

Int32s: TypeAlias = Annotated[Any, np.int32]


class _Rows(NamedTuple):
    """A `PackedRows`, and its number of rows."""

    values: Reals
    columns: Int32s
    starts: Integers
    stops: Integers
    length: Word


class _ProductJob(NamedTuple):
    """The left and the right `_Rows` follow this record."""

    out: Reals
    stride: Word
    lines: Int32s  # where each feature's line starts in the panel. It is 0, the zeros, for a feature that has none
    panel: Reals


def _multiply(dtype: np.dtype, address: Value) -> None:
    job = address.read(_ProductJob, dtype=dtype)
    width = PANEL_BYTES // dtype.itemsize  # a line has a lane for each of so many rows of the right side
    left, right = ((address + 8 * len(job)).read(_Rows, side, dtype) for side in (0, 1))
    panel = job.panel
    zeros = address.zeros(dtype, width)

    def entries(rows: _Rows, row: Value, *unroll: int) -> Iterator[tuple[Pointer, Value]]:
        """For each non-zero of a row: its feature's place in `lines`, and its value."""
        for at, step in strides(rows.starts[row], rows.stops[row], *unroll):
            for u in range(step):
                yield job.lines + rows.columns[at + u], rows.values[at + u]

    panel[0] = zeros
    for first in loop(0, right.length, width):
        # Write the next rows of the right side into the panel. A feature gets its line when it is first met.
        count = (right.length - first).at_most(width)
        end = Variable(address.like(RESERVED_LINES * width))
        for lane in loop(0, count):
            for line, value in entries(right, first + lane):
                with when(line[0] == 0):
                    line[0] = end.value
                    panel[end.value] = zeros
                    end.add(address.like(width))
                panel[lane + line[0]] += value

        # Multiply each row of the left side with all of those at once.
        for row in loop(0, left.length):
            sums = Variable(zeros)
            for line, value in entries(left, row, 4):
                sums.add((panel + line[0]).load(width) * value)
            out = job.out + row * job.stride + first
            with when(count == width):
                out[0] = sums.value
            with when(count < width):
                panel[width] = sums.value
                for lane in loop(0, count):
                    out[lane] = panel[width + lane]

        # Free the lines for the next panel.
        for lane in loop(0, count):
            for line, _ in entries(right, first + lane):
                line[0] = address.like(0)


def sparse_products(left: PackedRows, right: PackedRows, features: int, out: Floats) -> None:
    """out[i, j] = leftᵢ·rightⱼ. The values have `out`'s type, and the columns are int32."""
    longest_row = int((right.stops - right.starts).max())
    most_lines = min(features, PANEL_BYTES // out.itemsize * longest_row)
    panel = np.empty((RESERVED_LINES + most_lines + 1) * PANEL_BYTES, np.uint8)
    lines = np.zeros(features, np.int32)  # NumPy's zeros cost nothing until they are touched
    aligned = panel.ctypes.data + -panel.ctypes.data % PANEL_BYTES
    job = _ProductJob(out, out.strides[0] // out.itemsize, lines, aligned)
    sides = _Rows(*left, len(left.starts)), _Rows(*right, len(right.starts))
    traced_kernel(_multiply, out.dtype).run(b"".join(map(words, [job, *sides])), 0)


class _FormulaJob(NamedTuple):
    products: Reals
    stride: Word
    rows: Word
    columns: Word
    left_lengths: Reals
    right_lengths: Reals
    parameters: Doubles  # γ and c


def _apply(name: str, degree: int, dtype: np.dtype, address: Value) -> None:
    job = address.read(_FormulaJob, dtype=dtype)
    lanes = LINE_BYTES // dtype.itemsize
    kernel = Kernel(name, job.parameters[0].to(dtype), degree, job.parameters[1].to(dtype))
    for row in loop(0, job.rows):
        products = job.products + row * job.stride
        length = job.left_lengths[row]
        for at, step in strides(0, job.columns, lanes):
            products[at] = kernel((products + at).load(step), length, (job.right_lengths + at).load(step))


def apply_kernel(kernel: Kernel, products: Floats, left_lengths: Floats, right_lengths: Floats) -> None:
    """Turn a block of products into kernel values, in place and in one pass."""
    rows, columns = products.shape
    stride = products.strides[0] // products.itemsize
    parameters = np.array([kernel.gamma, kernel.coef0], float)
    job = _FormulaJob(products, stride, rows, columns, left_lengths, right_lengths, parameters)
    traced_kernel(_apply, kernel.name, kernel.degree, products.dtype).run(bytes(words(job)), 0)


@entry
def transpose(source: Floats, target: Floats) -> None:
    """target = source.T, in strips that use each cache line whole. NumPy's copy takes several times as long."""
    for first in range(0, len(source), 16):
        strip = source[first : first + 16]
        for column in range(source.shape[1]):
            for row in range(len(strip)):
                target[column, np.uint64(first + row)] = strip[row, column]

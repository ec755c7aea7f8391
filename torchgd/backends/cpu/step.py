"""The optimizer step: one compiled call over a table of all the tensors' addresses."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from torchgd.backends.cpu.updates import update_range
from torchgd.backends.operands import Operands
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update
from torchgd.jit.compiler import array_at, call, plain_kernel, traced_kernel
from torchgd.jit.simd import CPU_FEATURES
from torchgd.jit.threads import available_threads, run_parts

ELEMENTS_PER_THREAD = 32768  # fewer take less time than waking a thread


@cache
def supports(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        # Without an instruction for the conversion, LLVM would call a library that is not there.
        return "+f16c" in CPU_FEATURES or "+fp-armv8" in CPU_FEATURES
    return dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)


class _Header(NamedTuple):
    """The start of a job. The gradients' addresses follow it, and then the settings."""

    kernel: int
    table: int  # for each parameter: its size, its counter's address or 0, its address, and those of its state
    rows: int
    columns: int
    elements: int
    t: int
    parts: int


_HEADER_BYTES = 8 * len(_Header._fields)


def _count(address: int, part: int) -> None:
    job = array_at(address, _Header)[0]
    for i in range(job.rows):
        counter = array_at(array_at(job.table, np.int64)[i * job.columns + 1], np.float32)
        counter[0] += np.float32(1)


def _step(address: int, part: int) -> None:
    """Update this part's equal share of all the elements."""
    job = array_at(address, _Header)[0]
    gradients = array_at(address + _HEADER_BYTES, np.int64)
    settings = address + _HEADER_BYTES + 8 * job.rows
    start, stop = job.elements * part // job.parts, job.elements * (part + 1) // job.parts
    for i in range(job.rows):
        row_at = job.table + 8 * i * job.columns
        row = array_at(row_at, np.int64)
        size = row[0]
        # Cuts on multiples of 64 keep each element in the same lane, so no result depends on the thread count.
        first = 0 if start <= 0 else size if start >= size else start // 64 * 64
        last = 0 if stop <= 0 else size if stop >= size else stop // 64 * 64
        if first < last:
            t = np.int64(array_at(row[1], np.float32)[0]) if row[1] else job.t
            call(job.kernel, (row_at + 16, gradients[i], t, settings, first, last))
        start -= size
        stop -= size


class Step:
    """The step for these parameters and this state. Each must be dense and share one layout with its gradient."""

    def __init__(self, update: Update, operands: Operands) -> None:
        dtype, count = operands.params[0].dtype, len(operands.params)
        self._table = np.array(operands.addresses(), np.int64).T.copy()
        elements = int(self._table[:, 0].sum())
        kernel = traced_kernel(update_range, update, numpy_dtype(dtype.to_real()))
        self._header = (kernel.address, self._table.ctypes.data, *self._table.shape, elements, operands.t)
        self._most_parts = elements // ELEMENTS_PER_THREAD
        self._pack = struct.Struct(f"{len(_Header._fields) + count}q{1 + len(update.rule.settings)}d").pack
        self._count, self._step = plain_kernel(_count) if operands.counters else None, plain_kernel(_step)

    def __call__(self, gradients: Sequence[int], settings: Sequence[Number]) -> None:
        """Step with the gradients at these addresses."""
        parts = min(self._most_parts, available_threads()) if self._most_parts > 1 else 1
        job = self._pack(*self._header, parts, *gradients, *settings)
        if self._count:
            self._count.run(job, 0)
        run_parts(self._step, job, parts)

"""The optimizer step: one compiled call over a table of all the tensors' addresses."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from torchgd.backends.cpu.updates import Updater
from torchgd.backends.operands import Operands
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update
from torchgd.runtime.jit.compiler import traced_kernel
from torchgd.runtime.jit.records import Integers, Word
from torchgd.runtime.jit.simd import CPU_FEATURES, Value, Variable, loop, when
from torchgd.runtime.jit.threads import available_threads, run_parts

ELEMENTS_PER_THREAD = 32768  # fewer take less time than waking a thread
SIZE, COUNTER, PRODUCT, TENSORS = range(4)  # the table has a row for each parameter: see `Operands.addresses`


@cache
def supports(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        # Without an instruction for the conversion, LLVM would call a library that is not there.
        return "+f16c" in CPU_FEATURES or "+fp-armv8" in CPU_FEATURES
    return dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)


class _Job(NamedTuple):
    """The gradients' addresses follow this record, and then the settings."""

    table: Integers
    rows: Word
    columns: Word
    elements: Word
    t: Word
    parts: Word


def _count(update: Update | None, job_at: Value) -> None:
    """Advance each parameter's count of steps and, given an update that has one, its product."""
    job = job_at.read(_Job)
    settings = job_at.pointer(np.float64) + len(job) + job.rows
    for i in loop(0, job.rows):
        row = job.table + i * job.columns
        counter = row[COUNTER].pointer(np.float32)
        counter[0] += 1
        if update:
            values = [settings.constant(k) for k in range(1 + len(update.rule.settings))]
            row[PRODUCT].pointer(np.float32)[0] *= update.factor(counter[0].to(np.float64), values)


def _cut(position: Value, size: Value) -> Value:
    """Cuts on multiples of 64 keep each element in the same lane, so no result depends on the thread count."""
    return (position >= size).choose(size, position.at_least(0) & -64)


def _step(update: Update, dtype: np.dtype, job_at: Value, part: Value) -> None:
    """Update this part's equal share of all the elements."""
    job = job_at.read(_Job)
    gradients = job_at.pointer(np.int64) + len(job)
    start = job.elements * part // job.parts
    stop = job.elements * (part + 1) // job.parts
    passed = Variable(part.like(0))
    for i in loop(0, job.rows):
        row = job.table + i * job.columns
        t = Variable(job.t)
        first = _cut(start - passed.value, row[SIZE])
        last = _cut(stop - passed.value, row[SIZE])
        passed.add(row[SIZE])
        with when(first < last):
            with when(row[COUNTER] != 0):
                t.set(row[COUNTER].pointer(np.float32)[0].to(np.int64))
            updater = Updater(update, dtype, (row + TENSORS).address, t.value, (gradients + job.rows).address)
            if update.rule.product:
                updater.settings[-1] = row[PRODUCT].pointer(np.float32)[0].to(np.float64)
            updater.update_range(gradients[i], first, last)


class Step:
    """The step for these parameters and this state. Each must be dense and share one layout with its gradient."""

    def __init__(self, update: Update, operands: Operands) -> None:
        dtype = operands.params[0].dtype
        count = len(operands.params)
        self._table = np.array(operands.addresses(), np.int64).T.copy()
        elements = int(self._table[:, SIZE].sum())
        self._header = (self._table.ctypes.data, *self._table.shape, elements, operands.t)
        self._most_parts = elements // ELEMENTS_PER_THREAD
        self._pack = struct.Struct(f"{len(_Job._fields) + count}q{1 + len(update.rule.settings)}d").pack
        self._count = traced_kernel(_count, update if operands.products else None) if operands.counters else None
        self._step = traced_kernel(_step, update, numpy_dtype(dtype.to_real()))

    def __call__(self, gradients: Sequence[int], settings: Sequence[Number]) -> None:
        """Step with the gradients at these addresses."""
        parts = min(self._most_parts, available_threads()) if self._most_parts > 1 else 1
        job = self._pack(*self._header, parts, *gradients, *settings)
        if self._count:
            self._count.run(job, 0)
        run_parts(self._step, job, parts)

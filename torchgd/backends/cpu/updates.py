"""The traced loop that applies an update rule to a run of elements. The optimizer step and the epoch share it."""

from functools import partial
from typing import Self

import numpy as np

from torchgd.backends.cpu.records import UpdateCall
from torchgd.backends.precision import apply_with_carry, own_carry
from torchgd.formulas.rules import Update
from torchgd.runtime.jit.simd import Pointer, Value, lanes_of, strides

BFLOAT16 = np.dtype(np.uint16)  # see `numpy_dtype`
PREFETCH_VECTORS = 16  # how far ahead


def _working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def _load(source: Pointer, lanes: int) -> Value:
    if source.dtype == BFLOAT16:
        return (source.load(lanes).to(np.int32) << 16).view(np.float32)
    return source.load(lanes).to(_working_dtype(source.dtype))


def _store(target: Pointer, value: Value) -> None:
    """Store a value that the target's type can hold exactly."""
    target.store(value.view(np.int32) >> 16 if target.dtype == BFLOAT16 else value)


def _rounded(value: Value, dtype: np.dtype) -> Value:
    """The nearest number that `dtype` holds, ties to even, still as float32."""
    if dtype == np.float16:
        return value.to(dtype).to(np.float32)
    bits = value.view(np.int32)
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).view(np.float32)
    return (value != value).choose(float("nan"), nearest)


class Updater:
    """Traced code for one step of an update.

    Args:
        tensors: the address of the addresses of the parameter, its state, and in half precision its carry.
        settings: the address of the update's settings, as doubles.
    """

    def __init__(self, update: Update, dtype: np.dtype, tensors: Value, t: Value, settings: Value) -> None:
        self.update = update
        self._dtype = dtype
        self._t = t.to(np.float64)
        self._has_carry = _working_dtype(dtype) != dtype
        states = len(update.rule.state) + (1 if self._has_carry else 0)
        dtypes = [dtype] + [_working_dtype(dtype)] * states
        self.arrays = [tensors.pointer(np.int64).constant(i).pointer(own) for i, own in enumerate(dtypes)]
        self.settings = [settings.pointer(np.float64).constant(i) for i in range(1 + len(update.rule.settings))]

    @classmethod
    def at_step(cls, update: Update, dtype: np.dtype, call: UpdateCall, step: Value) -> Self:
        return cls(update, dtype, call.tensors, call.t + step, call.settings + step * call.settings_stride)

    def __call__(self, at: Value, g: Value) -> None:
        """Update a vector of elements from this position on, given their gradient."""
        p, *state = (_load(array + at, g.lanes) for array in self.arrays)
        if self._has_carry:
            rounded = partial(_rounded, dtype=self._dtype)
            state[-1] = own_carry(p, state[-1], rounded)
            new = apply_with_carry(self.update, p, g, state, self._t, self.settings, rounded)
        else:
            new = self.update.apply(p, g, state, self._t, self.settings)
        for array, value in zip(self.arrays, new, strict=True):
            _store(array + at, p.like(value))

    def update_range(self, gradient_at: Value, start: Value | int, stop: Value) -> None:
        gradient = gradient_at.pointer(self._dtype)
        vector = lanes_of(_working_dtype(self._dtype))
        for at, lanes in strides(start, stop, 2 * vector, vector):
            if lanes > vector:  # the processor's own prefetching stops at the end of each page
                for array in (gradient, *self.arrays):
                    (array + at + PREFETCH_VECTORS * vector).prefetch()
            self(at, _load(gradient + at, lanes))

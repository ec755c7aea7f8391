"""The traced loop that applies an update rule to a run of elements. The optimizer step and the epoch share it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from torchgd.backends.precision import apply_with_carry, own_carry
from torchgd.formulas.rules import Update
from torchgd.jit.simd import Pointer, Value, lanes_of, strides

BFLOAT16 = np.dtype(np.uint16)  # see `numpy_dtype`


def _is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2


def _working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if _is_half(dtype) else dtype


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


def arrays(update: Update, dtype: np.dtype, tensors: Value) -> list[Pointer]:
    dtypes = [dtype, *[_working_dtype(dtype)] * (len(update.rule.state) + _is_half(dtype))]
    return [tensors.pointer(np.int64).constant(i).pointer(own) for i, own in enumerate(dtypes)]


def element_updater(
    update: Update, dtype: np.dtype, tensors: Value, t: Value, settings: Value
) -> Callable[[Value, Value], None]:
    """A traced function of a position and the gradient there, which updates that many elements.

    Args:
        tensors: the address of the addresses of the parameter, its state, and in half precision its carry.
        settings: the address of the update's settings, as doubles.
    """
    parameter, *state = arrays(update, dtype, tensors)
    scalars = [settings.pointer(np.float64).constant(i) for i in range(1 + len(update.rule.settings))]
    step = t.to(np.float64)

    def update_at(at: Value, g: Value) -> None:
        p, old = _load(parameter + at, g.lanes), [(tensor + at).load(g.lanes) for tensor in state]
        if _is_half(dtype):
            rounded = partial(_rounded, dtype=dtype)
            new = apply_with_carry(update, p, g, [*old[:-1], own_carry(p, old[-1], rounded)], step, scalars, rounded)
        else:
            new = update.apply(p, g, old, step, scalars)
        for tensor, value in zip((parameter, *state), new, strict=True):
            _store(tensor + at, value)

    return update_at


def update_range(
    update: Update,
    dtype: np.dtype,
    tensors: Value,
    gradient: Value,
    t: Value,
    settings: Value,
    start: Value,
    stop: Value,
) -> None:
    """Update the elements from `start` up to `stop`."""
    update_at = element_updater(update, dtype, tensors, t, settings)
    vector = lanes_of(_working_dtype(dtype))
    for at, lanes in strides(start, stop, 2 * vector, vector):
        if lanes > vector:  # the processor's own prefetching stops at the end of each page
            for array in (gradient.pointer(dtype), *arrays(update, dtype, tensors)):
                (array + at + 16 * vector).prefetch()
        update_at(at, _load(gradient.pointer(dtype) + at, lanes))

"""The optimizer step: one launch over a table of all the tensors' addresses."""

import struct
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cuda.launch import Launcher, current_stream, is_capturing, upload
from torchgd.backends.cuda.tracing import traced_factor, traced_update
from torchgd.backends.operands import Operands
from torchgd.backends.precision import working_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update

# `scripts/check_cuda.py` searches over these two.
BLOCK = 1024
WARPS = 4
DTYPES = {torch.float64: tl.float64, torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_NUMBERS = {int, float}
ANY_BITS = (1 << 62) + 1  # an example that Triton compiles for as a plain 64-bit integer
# The table has a column for each parameter, and these rows. The rows of its state's addresses come last.
FIRST_BLOCK, SIZE, FINISHED, COUNTER, PRODUCT, GRADIENT, PARAMETER, STATE = map(tl.constexpr, range(8))


def supports(dtype: torch.dtype) -> bool:
    return dtype.to_real() in DTYPES and dtype != torch.complex32


@triton.jit
def _array(entry: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr) -> tl.tensor:
    address = tl.load(entry).to(tl.pointer_type(dtype))
    if aligned:
        address = tl.multiple_of(address, 16)  # which allows loads of 16 bytes
    return address


@triton.jit
def _update(
    column: tl.tensor,
    count: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    scalars: tl.tuple,
    formula: tl.constexpr,
    states: tl.constexpr,
    dtype: tl.constexpr,
    working: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    parameter = _array(column + PARAMETER * count, dtype, aligned) + at
    p = tl.load(parameter, mask).to(working)
    g = tl.load(_array(column + GRADIENT * count, dtype, aligned) + at, mask).to(working)
    places: tl.tuple = ()
    state: tl.tuple = ()
    for i in tl.static_range(states):
        places = places + (_array(column + (STATE + i) * count, working, aligned) + at,)
        state = state + (tl.load(places[i], mask),)
    if dtype != working:
        carry = _array(column + (STATE + states) * count, working, aligned) + at
        exact = p + tl.load(carry, mask)
        p = tl.where(exact.to(dtype).to(working) == p, exact, p)  # as in `precision.own_carry`

    new = formula((p,) + state + (g,), scalars, None, working)
    rounded = new[0].to(dtype)
    tl.store(parameter, rounded, mask)
    if dtype != working:
        tl.store(carry, new[0] - rounded.to(working), mask)
    for i in tl.static_range(states):
        tl.store(places[i], new[1 + i], mask)


@triton.jit(do_not_specialize=["count", "step_number"])
def step_kernel(
    table: tl.tensor,
    count: tl.int32,
    step_number: tl.int32,
    settings: tl.tuple,
    factor_formula: tl.constexpr,
    scalar_formula: tl.constexpr,
    formula: tl.constexpr,
    states: tl.constexpr,
    dtype: tl.constexpr,
    working: tl.constexpr,
    counted: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program updates one block of one parameter. A setting is an address, or the bits of a float64."""
    index = -1
    for base in range(0, count, 128):
        candidates = base + tl.arange(0, 128)
        firsts = tl.load(table + FIRST_BLOCK * count + candidates, candidates < count, other=tl.num_programs(0))
        index += tl.sum((firsts <= tl.program_id(0)).to(tl.int32))
    column = table + index
    size = tl.load(column + SIZE * count)
    start = (tl.program_id(0) - tl.load(column + FIRST_BLOCK * count)) * block

    t = step_number.to(tl.float32)
    if counted:
        counter = _array(column + COUNTER * count, tl.float32, False)
        t = tl.load(counter) + 1
    scalars: tl.tuple = (t.to(tl.float64), t.to(tl.float64))
    for i in tl.static_range(len(settings)):
        if settings[i].dtype.is_ptr():
            scalars = scalars + (tl.load(settings[i]).to(tl.float64),)
        else:
            scalars = scalars + (settings[i].to(tl.int64).to(tl.float64, bitcast=True),)
    if factor_formula is not None:
        product_at = _array(column + PRODUCT * count, tl.float32, False)
        product = tl.load(product_at) * factor_formula(scalars, tl.float64)[0].to(tl.float32)
        scalars = scalars + (product.to(tl.float64),)
    scalars = scalar_formula(scalars, tl.float64)

    at = start + tl.arange(0, block)
    if start + block <= size:  # without a mask, loads can be wide
        _update(column, count, at, None, scalars, formula, states, dtype, working, aligned)
    else:
        _update(column, count, at, at < size, scalars, formula, states, dtype, working, aligned)

    if counted:
        # Every program of a parameter must have read its counter before it changes, so the last to finish writes it.
        tl.debug_barrier()
        if tl.atomic_add(column + FINISHED * count, 1, sem="relaxed") + 1 >= tl.cdiv(size, block):
            tl.store(counter, t)
            if factor_formula is not None:
                tl.store(product_at, product)
            tl.store(column + FINISHED * count, 0)


def _bits(numbers: Sequence[float]) -> tuple[int, ...]:
    """Triton would pass Python floats as float32."""
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


def _sent(
    table: NDArray[np.int64], device: torch.device, gradients: Sequence[int], stream: int = 0
) -> tuple[Tensor, bool]:
    """The table on the device, for use on that stream, and whether every tensor starts on a multiple of 16 bytes."""
    table = table.copy()
    table[GRADIENT.value] = gradients
    return upload(table.ravel(), device), not (table[GRADIENT.value :] % 16).any()


class Step:
    """The step for these parameters and this state. Each must be dense and share one layout with its gradient."""

    def __init__(self, update: Update, operands: Operands) -> None:
        first = operands.params[0]
        self._device = first.device
        self._card = first.get_device()
        self._t = operands.t
        self._has_product = bool(operands.products)
        sizes, counters, products, *addresses = operands.addresses()
        blocks = np.maximum(1, -(-np.array(sizes) // BLOCK))  # an empty parameter's counter advances too
        zeros = [0] * len(sizes)
        self._table = np.array([blocks.cumsum() - blocks, sizes, zeros, counters, products, zeros, *addresses])
        self._programs = int(blocks.sum())
        traced = traced_update(update)
        factor = traced_factor(update) if self._has_product else None
        dtypes = DTYPES[first.dtype.to_real()], DTYPES[working_dtype(first.dtype.to_real())]
        self._constants = (
            factor,
            traced.scalars,
            traced.blocks,
            len(update.rule.state),
            *dtypes,
            bool(operands.counters),
        )
        self._launchers: dict[tuple, Launcher] = {}
        # The allocator tends to hand out the same few sets of addresses for the gradients.
        self._sent = lru_cache(4)(partial(_sent, self._table, self._device))

    def _is_resident(self, setting: Number) -> bool:
        return isinstance(setting, Tensor) and setting.device == self._device

    def __call__(self, gradients: Sequence[int], settings: Sequence[Number]) -> None:
        """Step with the gradients at these addresses. The kernel itself reads a setting that is on the device."""
        if is_capturing(self._card):
            table, aligned = _sent(self._table, self._device, gradients)  # as part of the graph, and for it alone
        else:
            table, aligned = self._sent(tuple(gradients), current_stream(self._card))
        if self._has_product:
            settings = settings[:-1]  # the kernel supplies each parameter's own
        if _NUMBERS.issuperset(map(type, settings)):
            values: tuple = _bits(settings)
            variant: tuple = (aligned,)
        else:
            values = tuple(own if self._is_resident(own) else _bits([float(own)])[0] for own in settings)
            variant = aligned, *[getattr(value, "dtype", None) for value in values]
        if variant not in self._launchers:
            examples = table, len(gradients), self._t, tuple(ANY_BITS if type(own) is int else own for own in values)
            constants = *self._constants, aligned, BLOCK
            self._launchers[variant] = Launcher(step_kernel, self._programs, WARPS, examples, constants)
        self._launchers[variant](table, len(gradients), self._t, values)

"""The optimizer step: one launch over a table of all the tensors' addresses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchgd.backends.cuda.binding import DTYPES, apply, bound, form_of
from torchgd.backends.cuda.launch import current_stream, is_capturing, launch, upload
from torchgd.backends.operands import Operands
from torchgd.backends.precision import working_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update

BLOCK, WARPS = 2048, 8
# The table has a column for each parameter, and these rows. The rows of its state's addresses come last.
FIRST_BLOCK, SIZE, FINISHED, COUNTER, GRADIENT, PARAMETER, STATE = map(tl.constexpr, range(7))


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
    t: tl.tensor,
    settings: tl.tuple,
    formula: tl.constexpr,
    form: tl.constexpr,
    dtype: tl.constexpr,
    working: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    parameter = _array(column + PARAMETER * count, dtype, aligned) + at
    p = tl.load(parameter, mask).to(working)
    g = tl.load(_array(column + GRADIENT * count, dtype, aligned) + at, mask).to(working)
    places: tl.tuple = ()
    state: tl.tuple = ()
    for i in tl.static_range(form.state):
        places = places + (_array(column + (STATE + i) * count, working, aligned) + at,)
        state = state + (tl.load(places[i], mask),)
    if dtype != working:
        carry = _array(column + (STATE + form.state) * count, working, aligned) + at
        exact = p + tl.load(carry, mask)
        p = tl.where(exact.to(dtype).to(working) == p, exact, p)  # as in `precision.own_carry`

    new = apply(formula, form, p, g, state, t, settings)
    rounded = new[0].to(dtype)
    tl.store(parameter, rounded, mask)
    if dtype != working:
        tl.store(carry, new[0] - rounded.to(working), mask)
    for i in tl.static_range(form.state):
        tl.store(places[i], new[1 + i], mask)


@triton.jit(do_not_specialize=["count", "step_number"])
def step_kernel(
    table: tl.tensor,
    count: tl.int32,
    step_number: tl.int32,
    setting_addresses: tl.tuple,
    formula: tl.constexpr,
    form: tl.constexpr,
    dtype: tl.constexpr,
    working: tl.constexpr,
    counted: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program updates one block of one parameter."""
    index = -1
    for base in range(0, count, 128):
        candidates = base + tl.arange(0, 128)
        firsts = tl.load(table + FIRST_BLOCK * count + candidates, candidates < count, other=tl.num_programs(0))
        index += tl.sum((firsts <= tl.program_id(0)).to(tl.int32))
    column = table + index
    size, start = tl.load(column + SIZE * count), (tl.program_id(0) - tl.load(column + FIRST_BLOCK * count)) * block

    settings: tl.tuple = ()
    for i in tl.static_range(form.settings):
        settings = settings + (tl.load(setting_addresses[i]).to(working),)
    t = step_number.to(tl.float32)
    if counted:
        counter = _array(column + COUNTER * count, tl.float32, False)
        t = tl.load(counter) + 1

    at = start + tl.arange(0, block)
    if start + block <= size:  # without a mask, loads can be wide
        _update(column, count, at, None, t.to(working), settings, formula, form, dtype, working, aligned)
    else:
        _update(column, count, at, at < size, t.to(working), settings, formula, form, dtype, working, aligned)

    if counted:
        # Every program of a parameter must have read its counter before it changes, so the last to finish writes it.
        tl.debug_barrier()
        if tl.atomic_add(column + FINISHED * count, 1) + 1 >= tl.cdiv(size, block):
            tl.store(counter, t)
            tl.store(column + FINISHED * count, 0)


class Step:
    """The step for these parameters and this state. Each must be dense and share one layout with its gradient."""

    def __init__(self, update: Update, operands: Operands) -> None:
        dtype, count = operands.params[0].dtype.to_real(), len(operands.params)
        self._device, self._t = operands.params[0].device, operands.t
        sizes, counters, *addresses = operands.addresses()
        blocks = np.maximum(1, -(-np.array(sizes) // BLOCK))  # an empty parameter's counter advances too
        self._table = np.array([blocks.cumsum() - blocks, sizes, [0] * count, counters, [0] * count, *addresses])
        self._programs = int(blocks.sum())
        self._constants = {
            "formula": bound(update.rule.formula),
            "form": form_of(update),
            "dtype": DTYPES[dtype],
            "working": DTYPES[working_dtype(dtype)],
            "counted": bool(operands.counters),
        }
        self._sent: Any = None

    def _send(self, gradients: Sequence[int], numbers: list[float]) -> tuple[Tensor, tuple[Tensor, ...], bool]:
        """The table and the settings on the device, and whether every tensor starts on a multiple of 16 bytes."""
        table = self._table.copy()
        table[GRADIENT.value] = gradients
        # Two words for each setting keep them all aligned alike, which Triton would otherwise compile variants for.
        words = upload(np.concatenate([np.repeat(numbers, 2).view(np.int64), table.ravel()]), self._device)
        settings = words[: 2 * len(numbers)].view(torch.float64).split(2)
        return words[2 * len(numbers) :], settings, not (table[GRADIENT.value :] % 16).any()

    def __call__(self, gradients: Sequence[int], settings: Sequence[Number]) -> None:
        """Step with the gradients at these addresses. The kernel itself reads a setting that is on the device."""
        resident = [isinstance(setting, Tensor) and setting.device == self._device for setting in settings]
        numbers = [0.0 if there else float(setting) for setting, there in zip(settings, resident, strict=True)]
        if is_capturing(self._device):
            table, sent, aligned = self._send(gradients, numbers)  # as part of the graph, and for it alone
        else:
            # The allocator tends to hand out the same addresses for each step's gradients.
            key = gradients, numbers, current_stream(self._device)
            if self._sent is None or self._sent[0] != key:
                self._sent = key, self._send(gradients, numbers)
            table, sent, aligned = self._sent[1]
        addresses = tuple(own if there else copy for own, copy, there in zip(settings, sent, resident, strict=True))
        arguments = table, len(gradients), self._t, addresses
        launch(step_kernel, self._programs, WARPS, *arguments, **self._constants, aligned=aligned, block=BLOCK)

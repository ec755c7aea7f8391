"""Compile ordinary Python loops with Numba. They may call the formulas of the losses and the objectives."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from torchgd.formulas import duality, line_search, losses, objective, operations, penalties
from torchgd.runtime.jit.cache import cached, source_key
from torchgd.runtime.jit.compiler import Intrinsic, intrinsic, njit
from torchgd.runtime.jit.simd import I64, Value

Function = TypeVar("Function", bound=Callable[..., object])

# Reference counts would have the threads fight over the data's, so these loops allocate nothing and count none.
_OPTIONS: dict[str, object] = {"error_model": "numpy", "_nrt": False, "fastmath": {"reassoc", "contract"}}

_OPERATIONS_ON_SCALARS: dict[Callable[..., object], Callable[..., object]] = {
    operations.where: lambda condition, if_true, if_false: if_true if condition else if_false,
    operations.positive_part: lambda x: 0.0 if x <= 0 else x,
    operations.sqrt: lambda x: math.sqrt(x),
    operations.exp: lambda x: math.exp(x),
    operations.log: lambda x: math.log(x),
    operations.log1p: lambda x: math.log1p(x),
    operations.tanh: lambda x: math.tanh(x),
    operations.erf: lambda x: math.erf(x),
    operations.sign: lambda x: np.sign(x),
    operations.maximum: lambda a, b: b if a < b or b != b else a,
    operations.minimum: lambda a, b: b if a > b or b != b else a,
    operations.power: lambda base, exponent: base**exponent,
}
for _operation, _on_scalars in _OPERATIONS_ON_SCALARS.items():
    extending.overload(_operation, strict=False)(lambda *_, implementation=_on_scalars: implementation)

for _module in (losses, penalties, duality, objective, line_search):
    for _, _formula in inspect.getmembers(_module, inspect.isfunction):
        if _formula.__module__ == _module.__name__:
            extending.register_jitable(error_model="numpy")(_formula)


def inner(function: Function, **options: object) -> Function:
    """Compile a function that only other compiled functions call. The options are Numba's."""
    return njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS | options)


def entry(function: Function, **options: object) -> Function:
    """Compile a function that Python calls, with the GIL released. What it calls must be defined above it."""
    return cached(partial(njit, nogil=True, **_OPTIONS | options), function, source_key(function, inner))


@intrinsic
def address(context: Context, array: types.Array) -> Intrinsic | None:
    """In compiled code: where a contiguous array begins."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return (types.int64(array), emit) if array.is_c_contig else None


@intrinsic
def bits(context: Context, number: types.Float) -> Intrinsic:
    """In compiled code: a float's bits as an integer."""
    return types.int64(types.float64), lambda context, builder, signature, values: builder.bitcast(values[0], I64)


@intrinsic
def prefetch(context: Context, array: types.Array, index: types.Integer) -> Intrinsic:
    """In compiled code: ask for an element's cache line."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        element = builder.ptrtoint(builder.gep(data, [values[1]]), values[1].type)
        Value(builder, element).pointer(np.uint8).prefetch()

    return types.none(array, types.int64), emit

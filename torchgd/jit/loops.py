"""Compile the solvers' loops with Numba."""

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import torch
from numba import extending, types

from torchgd.formulas import duality, losses, operations
from torchgd.jit.compiler import cached, intrinsic
from torchgd.jit.simd import I64, Value

Function = TypeVar("Function", bound=Callable[..., Any])

# Reference counts would have the threads fight over the data's, so these loops allocate nothing and count none.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "fastmath": {"reassoc", "contract"}}
_FOLDERS = [Path(__file__).parent.parent / name for name in ("jit", "formulas", "matrix", "solvers")]
_SOURCES = hashlib.sha256(b"".join(p.read_bytes() for f in _FOLDERS for p in sorted(f.rglob("*.py")))).hexdigest()[:16]


@extending.overload(operations.where)
def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    def where(condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    return where


@extending.overload(operations.positive_part)
def _positive_part(x: Any) -> Any:
    return lambda x: 0.0 if x <= 0 else x


for _module in (losses, duality):
    for _, _formula in inspect.getmembers(_module, inspect.isfunction):
        if _formula.__module__ == _module.__name__:
            extending.register_jitable(error_model="numpy")(_formula)


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)  # type: ignore[call-overload]


def entry(function: Function) -> Function:
    """Compile a function that Python calls, with the GIL released. What it calls must be defined above it."""
    return cached(partial(numba.njit, nogil=True, **_OPTIONS), function, _SOURCES)


@intrinsic
def address(context: Any, array: Any) -> Any:
    """In compiled code: where a contiguous array begins."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return (types.int64(array), emit) if array.is_c_contig else None


@intrinsic
def bits(context: Any, number: Any) -> Any:
    """In compiled code: a float's bits as an integer."""
    return types.int64(types.float64), lambda context, builder, signature, values: builder.bitcast(values[0], I64)


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """In compiled code: ask for an element's cache line."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        Value(builder, builder.ptrtoint(builder.gep(data, [values[1]]), values[1].type)).pointer(torch.uint8).prefetch()

    return types.none(array, types.int64), emit

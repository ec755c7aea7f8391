"""Compile kernels through Numba.

Kernels call each other by address. A loss, a rule and a row format are therefore compiled once each, and not once
for each combination. All share one C signature: six integers, most of them addresses, in and a double out.
"""

import ctypes
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types
from numba.core.ccallback import CFunc

from torchgd.jit.cache import cached, digest, source_key
from torchgd.jit.simd import I64, Value
from torchgd.jit.switch import compiler_enabled, njit

intrinsic: Any = extending.intrinsic  # its stubs describe the typing function, not the call

ARGUMENTS = 6
_SIGNATURE = types.float64(*[types.int64] * ARGUMENTS)
_FUNCTION_TYPE = ir.FunctionType(ir.DoubleType(), [I64] * ARGUMENTS)


class NativeFunction:
    """Machine code that other kernels call at `address`, and Python through `run`, with the GIL released."""

    def __init__(self, body: Any, key: str) -> None:
        signature = _SIGNATURE.args, _SIGNATURE.return_type
        compiler = partial(CFunc, sig=signature, locals={}, options={"error_model": "numpy"})
        self._code = cached(compiler, _entry, key, _body=body)
        with compiler_enabled():
            self._code.compile()
        self.address = int(self._code.address or 0)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(self.address)


_body: Any = None  # each compiled copy of _entry sees its own


def _entry(a: int, b: int, c: int, d: int, e: int, f: int) -> float:
    return _body(a, b, c, d, e, f)


@cache
def traced_kernel(function: Callable[..., Value | None], *constants: Any) -> NativeFunction:
    """Compile `function(*constants, *arguments)`, which is written with the objects in `simd`.

    The cache's key is the generated code itself, so no edit to a formula, or to anything it calls, can go unseen.
    """
    count = len(inspect.signature(function).parameters) - len(constants)

    def emit(builder: ir.IRBuilder, arguments: Any) -> ir.Value:
        result = function(*constants, *(Value(builder, argument) for argument in arguments[:count]))
        return ir.DoubleType()(0.0) if result is None else result.ir

    @intrinsic
    def body(context: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
        return _SIGNATURE, lambda context, builder, signature, arguments: emit(builder, arguments)

    trial = ir.Function(ir.Module(), _FUNCTION_TYPE, "kernel")
    builder = ir.IRBuilder(trial.append_basic_block())
    builder.ret(emit(builder, trial.args))
    return NativeFunction(body, f"{function.__name__}_{digest(str(trial))}")


class Stage(NamedTuple):
    """A traced function with its constants."""

    function: Callable[..., Any]
    constants: tuple[Any, ...]

    def compiled(self) -> NativeFunction:
        return traced_kernel(self.function, *self.constants)


def _emit_call(builder: ir.IRBuilder, address: ir.Value, arguments: list[ir.Value]) -> ir.Value:
    function = builder.inttoptr(address, _FUNCTION_TYPE.as_pointer())
    return builder.call(function, arguments + [I64(0)] * (ARGUMENTS - len(arguments)))


def call_traced(address: Any, *arguments: Any) -> Value:
    """In traced code: call the kernel at an address."""
    return address.wrap(_emit_call(address.builder, address.ir, [argument.ir for argument in arguments]))


@cache
def plain_kernel(function: Callable[[int, int], None]) -> NativeFunction:
    """Compile `function(job, part)`, which is ordinary Numba code."""
    inner = njit(error_model="numpy", inline="always")(function)

    @njit(inline="always")
    def body(job: int, part: int, c: int, d: int, e: int, f: int) -> float:
        inner(job, part)
        return 0.0

    return NativeFunction(body, f"{function.__name__}_{source_key(function)}")


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """In Numba code: call the kernel at an address with a tuple of integers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _emit_call(builder, values[0], [builder.extract_value(values[1], i) for i in range(len(arguments))])

    return types.float64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def array_at(context: Any, address: Any, element: Any) -> Any:
    """In Numba code: the array at an address. Its elements are NumPy scalars or NamedTuples of integers."""
    if isinstance(element, types.NamedTupleClass):
        record = element.instance_class
        pointer = types.CPointer(types.NamedUniTuple(types.int64, len(record._fields), record))
    else:
        pointer = types.CPointer(element.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64, element), emit

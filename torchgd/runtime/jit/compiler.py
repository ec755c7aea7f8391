"""Compile through Numba: ordinary functions with `njit`, and traced ones into *kernels*.

Kernels call each other by address. A loss, a rule and a row format are therefore compiled once each, and not once
for each combination. All share one C signature: six integers, most of them addresses, in and a double out.
"""

import ctypes
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import Context, Signature

from torchgd.formulas.fingerprints import loss_fingerprints
from torchgd.runtime.jit.cache import cached, digest
from torchgd.runtime.jit.notice import Notice
from torchgd.runtime.jit.simd import I64, Pointer, Value

config: Any = numba.config  # which makes its attributes at run time
intrinsic: Any = extending.intrinsic  # its stubs describe the typing function, not the call

# What an `intrinsic` returns: the types of the call, and a function that emits its code.
Intrinsic: TypeAlias = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], object]]

ARGUMENTS = 6
_SIGNATURE = types.float64(*[types.int64] * ARGUMENTS)
_FUNCTION_TYPE = ir.FunctionType(ir.DoubleType(), [I64] * ARGUMENTS)
_notice = Notice()


@contextmanager
def _compiler_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT lets users debug their own functions as Python. Ours cannot run so."""
    with global_compiler_lock:
        before = config.DISABLE_JIT
        config.DISABLE_JIT = False
        try:
            yield
        finally:
            config.DISABLE_JIT = before


def _give_notice_if_slow(compiled: Any) -> None:
    """Numba calls its `_compiler` only for code that is not in the cache."""
    compiled._compiler.compile = _notice.compiling()(compiled._compiler.compile)


def njit(function: Callable, /, **options: Any) -> Any:
    """`numba.njit`, whatever NUMBA_DISABLE_JIT says."""
    with _compiler_enabled():
        dispatcher: Any = numba.njit(function, **options)
    dispatcher.compile = _compiler_enabled()(dispatcher.compile)
    _give_notice_if_slow(dispatcher)
    return dispatcher


class NativeFunction:
    """Machine code that other kernels call at `address`, and Python through `run`, with the GIL released."""

    def __init__(self, body: Callable[..., float], key: str) -> None:
        signature = _SIGNATURE.args, _SIGNATURE.return_type
        compiler = partial(CFunc, sig=signature, locals={}, options={"error_model": "numpy"})
        self._code = cached(compiler, _entry, key, _body=body)
        _give_notice_if_slow(self._code)
        with _compiler_enabled():
            self._code.compile()
        self.address = int(self._code.address or 0)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(self.address)


_body: Any = None  # each compiled copy of _entry sees its own


def _entry(a: int, b: int, c: int, d: int, e: int, f: int) -> float:
    return _body(a, b, c, d, e, f)


def traced_kernel(function: Callable[..., Value | None], *constants: Hashable) -> NativeFunction:
    """Compile `function(*constants, *arguments)`, which is written with the objects in `simd`.

    The cache's key is the generated code itself, so no edit to a formula, or to anything it calls, can go unseen.
    """
    return _compiled(function, constants, loss_fingerprints(constants))


@cache
def _compiled(function: Callable[..., Value | None], constants: tuple, fingerprints: Hashable) -> NativeFunction:
    """The fingerprints serve only as part of the key of `cache`."""
    count = len(inspect.signature(function).parameters) - len(constants)

    def emit(builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> ir.Value:
        result = function(*constants, *(Value(builder, argument) for argument in arguments[:count]))
        return ir.DoubleType()(0.0) if result is None else result.ir

    @intrinsic
    def body(context: Context, a: object, b: object, c: object, d: object, e: object, f: object) -> Intrinsic:
        return _SIGNATURE, lambda context, builder, signature, arguments: emit(builder, arguments)

    # Trace it once outside Numba, to have the code's text for the cache's key.
    trial = ir.Function(ir.Module(), _FUNCTION_TYPE, "kernel")
    builder = ir.IRBuilder(trial.append_basic_block())
    builder.ret(emit(builder, trial.args))
    return NativeFunction(body, f"{function.__name__}_{digest(str(trial))}")


def _emit_call(builder: ir.IRBuilder, address: ir.Value, arguments: list[ir.Value]) -> ir.Value:
    function = builder.inttoptr(address, _FUNCTION_TYPE.as_pointer())
    return builder.call(function, arguments + [I64(0)] * (ARGUMENTS - len(arguments)))


def on_stack(record: Sequence[Value | Pointer]) -> Value:
    """In traced code: write a record for a kernel to read, and return its address."""
    words = [field.address if isinstance(field, Pointer) else field for field in record]
    memory = Pointer(words[0].wrap(cgutils.alloca_once(words[0].builder, I64, len(words))), np.int64)
    for i, word in enumerate(words):
        memory[i] = word
    return memory.address


def call_traced(address: Value, *arguments: Value) -> Value:
    """In traced code: call the kernel at an address."""
    return address.wrap(_emit_call(address.builder, address.ir, [argument.ir for argument in arguments]))


@intrinsic
def call(context: Context, address: types.Integer, arguments: types.BaseTuple) -> Intrinsic:
    """In Numba code: call the kernel at an address with a tuple of integers."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return _emit_call(builder, values[0], [builder.extract_value(values[1], i) for i in range(len(arguments))])

    return types.float64(types.int64, types.UniTuple(types.int64, len(arguments))), emit

"""NUMBA_DISABLE_JIT lets users debug their own functions as Python. Ours cannot run so, and are compiled regardless."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

_config: Any = numba.config  # which makes its attributes at run time


@contextmanager
def compiler_enabled() -> Iterator[None]:
    with global_compiler_lock:
        before, _config.DISABLE_JIT = _config.DISABLE_JIT, False
        try:
            yield
        finally:
            _config.DISABLE_JIT = before


def njit(**options: Any) -> Callable[[Callable], Any]:
    """`numba.njit`, whatever that variable says."""

    def decorate(function: Callable) -> Any:
        with compiler_enabled():
            dispatcher = numba.njit(**options)(function)
        dispatcher.compile = compiler_enabled()(dispatcher.compile)
        return dispatcher

    return decorate

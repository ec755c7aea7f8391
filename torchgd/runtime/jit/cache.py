"""Keep compiled code on disk, under a name that changes whenever the source that went into it does."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import TypeVar

import numpy as np
from numba.core.caching import FunctionCache

Compiled = TypeVar("Compiled")


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:16]


@cache
def _source_digest(module: str) -> str:
    return digest(Path(inspect.getfile(sys.modules[module])).read_bytes())


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that this code reads, and the functions defined inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.startswith("torchgd.")


def _ingredients(value: object, seen: set[int]) -> Iterator[str]:
    """Digests of the torchgd modules whose functions and classes this value uses, and the constants that it reads."""
    if isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield digest(value.tobytes())
    elif isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item, seen)
    elif callable(value) and _is_ours(getattr(value, "__module__", None)) and id(value) not in seen:
        seen.add(id(value))
        yield _source_digest(value.__module__)
        function = inspect.unwrap(value)
        if isinstance(function, FunctionType):
            names = list(_names(function.__code__))
            used = [function.__globals__.get(name) for name in names]
            modules = [module for module in used if isinstance(module, ModuleType) and _is_ours(module.__name__)]
            used += [vars(module).get(name) for module in modules for name in names]
            used += [cell.cell_contents for cell in function.__closure__ or ()]
            yield from _ingredients((*used, *function.__annotations__.values()), seen)


def source_key(*functions: Callable[..., object]) -> str:
    """A name for the source that these functions reach. Numba itself notices edits to a function's own file alone."""
    return digest(" ".join(_ingredients(functions, set())))


class _TolerantCache(FunctionCache):
    """A damaged cache, or a full disk, only costs the time to compile."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            super().save_overload(sig, data)


def cached(compiler: Callable[[FunctionType], Compiled], function: Callable, key: str, **names: object) -> Compiled:
    """Give a lazy Numba compiler a copy of the function that also sees these names, with a cache file for the key."""
    copy = FunctionType(function.__code__, {**function.__globals__, **names}, argdefs=function.__defaults__)
    copy.__qualname__ = f"{function.__name__}_{key}"
    compiled = compiler(copy)
    with suppress(RuntimeError):  # no folder can be written
        compiled._cache = _TolerantCache(copy)  # type: ignore[attr-defined]
    return compiled

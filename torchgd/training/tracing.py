"""Run a module's `forward` on stand-ins, in such a way that the result shows all that it does.

The code of `forward` runs with a stand-in for `self`, and for every global that it reads. Through those it can reach
constants, other modules, parameters and the operations that are being recorded, and nothing else. So it cannot keep
state, draw random numbers or look at the data: the attempt raises `Untraceable`, and leaves the model untouched.

torch.fx does not serve here. It lets `forward` change the real model, takes a random choice for a constant, and while
it runs replaces `Module.__call__` for every thread.
"""

import builtins
import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import NoReturn, TypeAlias

from torch import Tensor, nn

from torchgd.training.criterion import has_hooks, overridden

Function: TypeAlias = Callable[..., object]

_CONSTANTS = (type(None), bool, int, float, str)
_PURE_BUILTINS = {name: getattr(builtins, name) for name in ("enumerate", "getattr", "int", "range", "reversed", "zip")}
# Instructions that would get around the stand-ins, or would catch their errors.
_REFUSED_INSTRUCTIONS = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"), "keeps state in a variable"),
    "IMPORT_NAME": "has an import statement",
    "MAKE_FUNCTION": "defines a function",
    "PUSH_EXC_INFO": "has a try or with statement",
}
_MISSING = object()


class Untraceable(Exception):
    """What a module does that cannot be recorded, as a phrase that follows its name."""


class Opaque:
    """A stand-in that `forward` may pass along, but not look into."""

    def __bool__(self) -> NoReturn:
        raise Untraceable("branches on a value that may change")

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable("branches on a value that may change")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # as `inspect` asks for
            raise AttributeError(name)
        raise Untraceable(f"uses {name}")


class TracedParameter(Opaque):
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter


class _TracedFunction(Opaque):
    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._function(*arguments, **keywords)


class _Globals(dict[str, object]):
    """A function's globals, each looked up when it is read."""

    def __init__(self, look_up: Callable[[str], object]) -> None:
        super().__init__(__builtins__={})
        self._look_up = look_up

    def __missing__(self, name: str) -> object:
        return self._look_up(name)


class _TracedModule:
    """Stands for a torch module or a Python module. Every attribute is the real one's, so it keeps none of its own."""

    def __init__(self, tracer: "Tracer", module: nn.Module | ModuleType) -> None:
        object.__setattr__(self, "parts", (tracer, module))

    def __getattribute__(self, name: str) -> object:
        tracer, module = _parts(self)
        return tracer.attribute(module, name)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Untraceable(f"keeps state in {name}")

    __delattr__ = __setattr__

    def __call__(self, *arguments: object, **keywords: object) -> object:
        tracer, module = _parts(self)
        return tracer.call(module, *arguments, **keywords)

    def __bool__(self) -> bool:
        _, module = _parts(self)
        return bool(module)

    def __len__(self) -> int:
        return len(_container(self))

    def __getitem__(self, key: int | slice) -> object:
        tracer, _ = _parts(self)
        return tracer.stand_in(_container(self)[key], f"item {key}")

    def __iter__(self) -> Iterator[object]:
        tracer, _ = _parts(self)
        return (tracer.stand_in(item, "an item") for item in _container(self))


def _parts(traced: _TracedModule) -> tuple["Tracer", nn.Module]:
    return object.__getattribute__(traced, "parts")


def _container(traced: _TracedModule) -> nn.Sequential:
    """The module, if it holds others as torch's own containers do."""
    _, module = _parts(traced)
    for name in ("__len__", "__getitem__", "__iter__"):
        if getattr(type(module), name).__module__ != nn.Sequential.__module__:
            raise Untraceable(f"uses a container that overrides {name}")
    return module  # type: ignore[return-value]


@lru_cache
def _refused_instruction(code: CodeType) -> str | None:
    used = {instruction.opname for instruction in dis.get_instructions(code)}
    return next((phrase for name, phrase in _REFUSED_INSTRUCTIONS.items() if name in used), None)


class Tracer:
    """Calls modules on stand-ins.

    Args:
        operations: what to call in place of each of torch's functions that `forward` may use.

    Attributes:
        running: the modules that are being called, outermost first. After an error, the last one is its source.
    """

    def __init__(self, operations: Mapping[Function, Function]) -> None:
        self._operations = {id(function): replacement for function, replacement in operations.items()}
        self._stand_ins: dict[int, tuple[object, object]] = {}
        self.running: list[nn.Module] = []

    def call(self, module: nn.Module, /, *arguments: object, **keywords: object) -> object:
        self.running.append(module)
        if has_hooks(module):
            raise Untraceable("has hooks")
        if overridden(module, nn.Module, ("__call__", "_call_impl", "__getattr__", "__getattribute__")):
            raise Untraceable("overrides how a module is called or read")
        result = self.forward_of(module)(*arguments, **keywords)
        self.running.pop()
        return result

    def forward_of(self, module: nn.Module) -> Function:
        """A subclass may know some modules without reading their code."""
        forward = self.attribute(module, "forward")
        assert callable(forward)
        return forward

    def attribute(self, module: nn.Module | ModuleType, name: str) -> object:
        """The stand-in for an attribute. Finding it runs no property, since that could do anything."""
        if name == "training":
            raise Untraceable("depends on the training mode")
        if isinstance(module, ModuleType):
            return self.stand_in(vars(module).get(name, _MISSING), name)
        of_class = next((vars(base)[name] for base in type(module).__mro__ if name in vars(base)), _MISSING)
        if name in vars(module) and not inspect.isdatadescriptor(of_class):
            return self.stand_in(vars(module)[name], name)
        if of_class is _MISSING:
            return self.stand_in(nn.Module.__getattr__(module, name), name)  # a parameter, a buffer or a submodule
        if isinstance(of_class, FunctionType):
            return _TracedFunction(partial(self._confined(of_class), self.stand_in(module, "self")))
        return self.stand_in(of_class, name)

    def stand_in(self, value: object, name: str) -> object:
        """The same value always gets the same one, so that `layer is self.layers[-1]` means what it did."""
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._new_stand_in(value, name)  # keeping the value keeps its id
        return self._stand_ins[id(value)][1]

    def _new_stand_in(self, value: object, name: str) -> object:
        if id(value) in self._operations:
            return _TracedFunction(self._operations[id(value)])
        if isinstance(value, nn.Module | ModuleType):
            return _TracedModule(self, value)
        if type(value) is nn.Parameter:
            return TracedParameter(value)
        if type(value) is tuple:
            return tuple(self.stand_in(item, name) for item in value)
        if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch."):
            return _TracedFunction(self._confined(value))
        raise Untraceable(f"uses {name}")

    def _confined(self, function: FunctionType) -> Function:
        """The same code, with stand-ins for all that it can reach."""
        code = function.__code__
        if phrase := _refused_instruction(code):
            raise Untraceable(phrase)

        def look_up(name: str) -> object:
            if name in function.__globals__:
                return self.stand_in(function.__globals__[name], name)
            return _PURE_BUILTINS.get(name) or self.stand_in(getattr(builtins, name), name)

        cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
        closure = tuple(CellType(self.stand_in(cell.cell_contents, name)) for cell, name in cells)
        defaults = tuple(self.stand_in(value, "a default argument") for value in function.__defaults__ or ())
        confined = FunctionType(code, _Globals(look_up), function.__name__, defaults, closure)
        keywords = function.__kwdefaults__ or {}
        confined.__kwdefaults__ = {name: self.stand_in(value, name) for name, value in keywords.items()}
        return confined

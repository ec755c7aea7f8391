"""An optimizer's settings: the checks on their values and names, and the defaults that its class declares."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from torch import Tensor

from torchgd.formulas.operations import Number

Group: TypeAlias = dict[str, Any]


def require_non_negative(values: dict[str, Number]) -> None:
    """Refuse a negative or NaN setting, in torch.optim's words."""
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"Invalid {name}: {value}")


def require_betas(betas: Sequence[float | Tensor]) -> None:
    """Refuse a β outside [0, 1), in torch.optim's words."""
    for i, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor betas[{i}] must be 1-element")
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {i}: {beta}")
    if isinstance(betas[0], Tensor) != isinstance(betas[1], Tensor):
        raise ValueError("betas must be either both floats or both Tensors")


def with_betas(group: Group) -> Group:
    """The group's settings, with its pair of betas under the names that formulas give them."""
    beta1, beta2 = group["betas"]
    return {**group, "beta1": beta1, "beta2": beta2}


@lru_cache
def declared_arguments(cls: type) -> dict[str, inspect.Parameter]:
    """The arguments that the class's constructor names, and those of the constructors that it inherits."""
    arguments: dict[str, inspect.Parameter] = {}
    for base in reversed(cls.__mro__[:-1]):
        if "__init__" in vars(base):
            arguments |= inspect.signature(vars(base)["__init__"]).parameters
    return {name: each for name, each in arguments.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def declared_defaults(cls: type, settings: Group) -> Group:
    """The class's own defaults for these settings. A state that was saved before a setting existed ran with those."""
    arguments = declared_arguments(cls)
    return {
        name: each.default for name, each in arguments.items() if name in settings and each.default is not each.empty
    }


class _WatchedGroup(dict):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> object:
        self.read.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self.read.add(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: object = None) -> object:
        self.read.add(name)
        return super().get(name, default)


def names_read(group: Group, *readers: Callable[[Group], object]) -> set[str]:
    """The keys that these functions look up in the group."""
    watched = _WatchedGroup(group)
    for reader in readers:
        reader(watched)
    return watched.read

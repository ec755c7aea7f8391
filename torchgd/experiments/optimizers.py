"""The optimizers that `--optimizer` names: torchgd's own, and a user's class as `package.module:Class`."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType

import torch
from torch.optim import Optimizer

from torchgd import optim

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": optim.SGD,
    "sgdm": optim.SGDM,
    "adagrad": optim.Adagrad,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
    "adadelta": optim.Adadelta,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "adamax": optim.Adamax,
}
TWINS: dict[str, Callable[..., Optimizer]] = {
    "sgd": torch.optim.SGD,
    "sgdm": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adadelta": torch.optim.Adadelta,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "adamax": torch.optim.Adamax,
}
WITH_MOMENTUM = ("sgdm", "adam", "adamw", "nadam", "radam", "adamax")
BETA_2 = 0.999  # torch's default for Adam and all its relatives


def momentum_setting(name: str, momentum: float | None) -> dict[str, object]:
    """The momentum, as the keyword that this optimizer takes it by."""
    if momentum is None:
        return {}
    return {"momentum": momentum} if name == "sgdm" else {"betas": (momentum, BETA_2)}


def optimizer_class(name: str) -> Callable[..., Optimizer]:
    """The class that a name, or a `package.module:Class`, stands for."""
    return OPTIMIZERS[name] if name in OPTIMIZERS else _users_class(name)


def check_usable(name: str, weight_decay: float) -> None:
    """Raise a ValueError unless the optimizer can be made from a rate alone, and would apply the weight decay."""
    kind = optimizer_class(name)
    try:
        optimizer = kind([{"params": [torch.zeros(1, requires_grad=True)]}], lr=1.0)
    except Exception as error:
        raise ValueError(
            f"{name} must take (params, lr=...), with defaults for its other settings. {_described(error)}"
        ) from error
    if "lr" not in optimizer.defaults:
        raise ValueError(f"{name} must keep its rate among its defaults, as 'lr', so that the rate can fall.")
    if weight_decay and "weight_decay" not in optimizer.defaults:
        raise ValueError(f"{name} has no setting weight_decay, so add --weight-decay 0.")


@cache
def _users_class(name: str) -> type[Optimizer]:
    module_name, _, class_name = name.partition(":")
    module = _imported(module_name)
    found = getattr(module, class_name, None)
    if found is None:
        raise ValueError(f"{getattr(module, '__file__', None) or module_name} has no class {class_name}.")
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{name} is not a subclass of torchgd.optim.RuleOptimizer or torch.optim.Optimizer.")
    return found


def _imported(name: str) -> ModuleType:
    """The module, from the current folder if it is there, as with `python -m`."""
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no module {name} in {folder}, and none is installed.") from error
        raise ValueError(f"importing {name} failed. {_described(error)}") from error
    finally:
        sys.path.remove(folder)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

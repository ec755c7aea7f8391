"""Gradient descent on PyTorch, written from the formulas and compiled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgd import nn, optim, plot
    from torchgd.history import Callback, History, Run
    from torchgd.optim.grid import grid_search
    from torchgd.pipeline.model_file import load, save
    from torchgd.training.divergence import DivergenceError
    from torchgd.training.fit import fit
    from torchgd.training.gradcheck import GradientReport, gradcheck
    from torchgd.training.ranks import launched
    from torchgd.training.rates import suggest_lr
    from torchgd.training.sources import Shards
    from torchgd.training.stopping import EarlyStopping, LossPlateau, WeightsSettled
    from torchgd.training.surface import LossSurface

__all__ = [
    "Callback",
    "DivergenceError",
    "EarlyStopping",
    "GradientReport",
    "History",
    "LossPlateau",
    "LossSurface",
    "Run",
    "Shards",
    "WeightsSettled",
    "fit",
    "gradcheck",
    "grid_search",
    "launched",
    "load",
    "nn",
    "optim",
    "plot",
    "save",
    "suggest_lr",
]

# Names load on first use, so that the command line can answer --help without importing torch.
_MODULES = {
    "pipeline.model_file": ("load", "save"),
    "optim.grid": ("grid_search",),
    "training.surface": ("LossSurface",),
    "training.divergence": ("DivergenceError",),
    "training.fit": ("fit",),
    "training.gradcheck": ("GradientReport", "gradcheck"),
    "history": ("Callback", "History", "Run"),
    "training.ranks": ("launched",),
    "training.rates": ("suggest_lr",),
    "training.sources": ("Shards",),
    "training.stopping": ("EarlyStopping", "LossPlateau", "WeightsSettled"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

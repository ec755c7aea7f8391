from . import nn, optim, plot
from .history import Callback, History, Run
from .optim.grid import grid_search
from .runtime.ranks import launched
from .tables.model.export import export
from .tables.model.model_file import load, save
from .tables.model.table_model import TableModel
from .tables.train.api import train
from .training.divergence import DivergenceError
from .training.fit import fit
from .training.gradcheck import GradientReport, gradcheck
from .training.rates import suggest_lr
from .training.sources import Shards
from .training.stopping import EarlyStopping, LossPlateau, WeightsSettled
from .training.surface import LossSurface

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
    "TableModel",
    "WeightsSettled",
    "export",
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
    "train",
]

"""Optimizers that take the place of torch.optim's."""

from torchgd.optim.adadelta import Adadelta
from torchgd.optim.adagrad import Adagrad
from torchgd.optim.adam import Adam, AdamW
from torchgd.optim.adamax import Adamax
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.direct_search import ConstantStepDescent, RandomSearch
from torchgd.optim.estimated import EstimatedGradientDescent, GradientRandomSearch
from torchgd.optim.nadam import NAdam
from torchgd.optim.radam import RAdam
from torchgd.optim.rmsprop import RMSprop
from torchgd.optim.sgd import SGD, SGDM

__all__ = [
    "SGD",
    "SGDM",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ConstantStepDescent",
    "EstimatedGradientDescent",
    "GradientRandomSearch",
    "NAdam",
    "RAdam",
    "RMSprop",
    "RandomSearch",
    "RuleOptimizer",
]

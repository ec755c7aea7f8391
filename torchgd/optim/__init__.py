"""Optimizers that take the place of torch.optim's."""

from torchgd.optim.adagrad import Adagrad
from torchgd.optim.adam import Adam, AdamW
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.direct_search import ConstantStepDescent, RandomSearch
from torchgd.optim.estimated import EstimatedGradientDescent, GradientRandomSearch
from torchgd.optim.sgd import SGD, SGDM

__all__ = [
    "SGD",
    "SGDM",
    "Adagrad",
    "Adam",
    "AdamW",
    "ConstantStepDescent",
    "EstimatedGradientDescent",
    "GradientRandomSearch",
    "RandomSearch",
    "RuleOptimizer",
]

"""Optimizers that take the place of torch.optim's."""

from torchgd.optim.adagrad import Adagrad
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.sgd import SGD, SGDM

__all__ = ["SGD", "SGDM", "Adagrad", "RuleOptimizer"]

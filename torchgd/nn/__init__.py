"""Models with a loss and a gradient in closed form."""

from torchgd.nn.kernel import KernelSVM
from torchgd.nn.linear import Adaline, LinearModel, LinearSVM, SoftmaxRegression
from torchgd.nn.mlp import MLP

__all__ = ["MLP", "Adaline", "KernelSVM", "LinearModel", "LinearSVM", "SoftmaxRegression"]

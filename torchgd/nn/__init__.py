"""Models with a loss and a gradient in closed form."""

from torchgd.nn.kernel import KernelSVM
from torchgd.nn.linear import Adaline, LinearModel, LinearSVM, SoftmaxRegression

__all__ = ["Adaline", "KernelSVM", "LinearModel", "LinearSVM", "SoftmaxRegression"]

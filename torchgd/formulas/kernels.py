"""Kernel functions K(x, x′), of the product x·x′ and the squared lengths of x and x′, as tensors."""

from dataclasses import dataclass

from torch import Tensor

KERNELS = ("linear", "poly", "rbf", "sigmoid")


@dataclass(frozen=True)
class Kernel:
    name: str
    gamma: float
    degree: int
    coef0: float

    def __call__(self, product: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """It overwrites `product`: a block of these is large, and is needed once."""
        if self.name == "linear":
            return product  # x·x′
        if self.name == "rbf":
            # exp(−γ‖x − x′‖²). Rounding can make the distance negative, and numbers below e⁻⁸⁰ are slow.
            return product.mul_(2 * self.gamma).sub_(self.gamma * left).sub_(self.gamma * right).clamp_(-80, 0).exp_()
        argument = product.mul_(self.gamma).add_(self.coef0)  # γx·x′ + c
        return argument.pow_(self.degree) if self.name == "poly" else argument.tanh_()

    @property
    def is_positive(self) -> bool:
        """Whether it is an inner product in some space. If not, the SVM's problem is not convex, and has no gap."""
        return self.name in ("linear", "rbf") or (self.name == "poly" and self.coef0 >= 0)

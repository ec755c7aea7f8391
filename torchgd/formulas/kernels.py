"""Kernel functions. Each is K(x, x′) = f(u), where u = a·x·x′ + b·(‖x‖² + ‖x′‖²) + c.

linear x·x′; polynomial (γx·x′ + c)ᵈ; RBF exp(−γ‖x − x′‖²); sigmoid tanh(γx·x′ + c)
"""

from dataclasses import dataclass
from math import log
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

KERNELS = ("linear", "poly", "rbf", "sigmoid")


@dataclass(frozen=True)
class Kernel:
    name: str
    gamma: float
    degree: int
    coef0: float

    @property
    def terms(self) -> tuple[float, float, float]:
        """a, b and c."""
        if self.name == "linear":
            return 1.0, 0.0, 0.0
        if self.name == "rbf":  # as a power of 2, which takes half the time of one of e
            return 2 * self.gamma / log(2), -self.gamma / log(2), 0.0
        return self.gamma, 0.0, self.coef0

    def apply(self, u: "Tensor") -> "Tensor":
        """f(u), in place: a block of these is large, and u is needed once."""
        if self.name == "rbf":
            return u.clamp_(-100, 0).exp2_()  # rounding can make a distance negative, and tinier numbers are slow
        if self.name == "poly":
            return u.pow_(self.degree)
        return u.tanh_() if self.name == "sigmoid" else u

    @property
    def is_positive(self) -> bool:
        """Whether it is an inner product in some space. If not, the SVM's problem is not convex, and has no gap."""
        return self.name in ("linear", "rbf") or (self.name == "poly" and self.coef0 >= 0)

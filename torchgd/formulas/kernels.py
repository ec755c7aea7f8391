"""Kernel functions, from the product x·x′ of two rows and their squared lengths.

linear x·x′; polynomial (γx·x′ + c)ᵈ; RBF exp(−γ‖x − x′‖²); sigmoid tanh(γx·x′ + c)
"""

from dataclasses import dataclass

from torchgd.formulas.operations import Number, exp, positive_part, tanh, where

KERNELS = ("linear", "poly", "rbf", "sigmoid")
LARGEST_EXPONENT = 69.0  # e⁻⁶⁹ is 1e-30. Smaller values lead to subnormal numbers, which processors handle slowly


def _whole_power(x: Number, degree: int) -> Number:
    """By repeated squaring, which is many times quicker than a general power."""
    if degree < 2:
        return x if degree else 0 * x + 1
    even = _whole_power(x * x, degree // 2)
    return even * x if degree % 2 else even


@dataclass(frozen=True)
class Kernel:
    """One of `KERNELS`, with the parameters γ, d and c under scikit-learn's names."""

    name: str
    gamma: Number
    degree: int
    coef0: Number

    def __call__(self, product: Number, length: Number, other_length: Number) -> Number:
        """K(x, x′), given x·x′, ‖x‖² and ‖x′‖²."""
        if self.name == "linear":
            return product
        if self.name == "rbf":
            exponent = self.gamma * positive_part(length + other_length - 2 * product)  # rounding can go below 0
            return exp(-where(exponent > LARGEST_EXPONENT, LARGEST_EXPONENT, exponent))
        argument = self.gamma * product + self.coef0
        return tanh(argument) if self.name == "sigmoid" else _whole_power(argument, self.degree)

    @property
    def is_positive(self) -> bool:
        """Whether it is an inner product in some space. If not, the SVM's problem is not convex, and has no gap."""
        return self.name in ("linear", "rbf") or (self.name == "poly" and self.coef0 >= 0)

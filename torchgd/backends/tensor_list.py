"""A list of tensors that a formula treats as one number, so that an accelerator gets one launch for each operation."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

Operand: TypeAlias = "TensorList | Tensor | float"


def _each(operation: Callable[..., Tensor], tensors: list[Tensor], *others: Operand) -> list[Tensor]:
    """For the operations that torch has no list form of."""
    columns = [other.tensors if isinstance(other, TensorList) else [other] * len(tensors) for other in others]
    return list(map(operation, tensors, *columns))


def _comparison(operation: Callable[..., Tensor]) -> Callable[["TensorList", Any], Any]:
    return lambda self, other: _Conditions(_each(operation, self.tensors, other), self.tensors[0].dtype)


def _all_at_once(name: str) -> Callable[["TensorList"], "TensorList"]:
    return lambda self: TensorList(getattr(torch, f"_foreach_{name}")(self.tensors))


def _operand(other: Operand) -> Any:
    return other.tensors if isinstance(other, TensorList) else other


class TensorList:
    """The tensors times a factor. A Python factor waits for the next sum, which applies it at no cost."""

    def __init__(self, tensors: Sequence[Tensor], factor: float = 1) -> None:
        self._tensors = list(tensors)
        self._factor = factor

    @property
    def tensors(self) -> list[Tensor]:
        if self._factor != 1:
            self._tensors = list(torch._foreach_mul(self._tensors, self._factor))
            self._factor = 1
        return self._tensors

    def __add__(self, other: Operand) -> "TensorList":
        if isinstance(other, Tensor):  # without alpha, torch would read it on the host
            return TensorList(torch._foreach_add(self.tensors, other, alpha=1.0))
        if not isinstance(other, TensorList):
            return TensorList(torch._foreach_add(self.tensors, other))
        plain, scaled = (other, self) if other._factor == 1 else (self, other)
        return TensorList(torch._foreach_add(plain.tensors, scaled._tensors, alpha=scaled._factor))

    def __mul__(self, other: Operand) -> "TensorList":
        if isinstance(other, TensorList | Tensor):
            return TensorList(torch._foreach_mul(self.tensors, _operand(other)))
        return TensorList(self._tensors, self._factor * other)

    def __truediv__(self, other: Operand) -> "TensorList":
        return TensorList(torch._foreach_div(self._tensors, _operand(other)), self._factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a number: use where(condition, a, b).")

    def __neg__(self) -> "TensorList":
        return self * -1

    def __sub__(self, other: Operand) -> "TensorList":
        return self + -other

    def __rsub__(self, other: Operand) -> "TensorList":
        return -self + other

    def __rtruediv__(self, other: Operand) -> "TensorList":
        return TensorList(torch._foreach_reciprocal(self.tensors)) * other

    def __pow__(self, other: Operand) -> "TensorList":
        return TensorList(torch._foreach_pow(self.tensors, self._each_has(other)))

    def __rpow__(self, base: float | Tensor) -> "TensorList":
        return TensorList(torch._foreach_pow(self._each_has(base), self.tensors))

    def maximum(self, other: Operand) -> "TensorList":
        return TensorList(torch._foreach_maximum(self.tensors, self._each_has(other)))

    def minimum(self, other: Operand) -> "TensorList":
        return TensorList(torch._foreach_minimum(self.tensors, self._each_has(other)))

    def _each_has(self, other: Operand) -> Any:
        return [other] * len(self.tensors) if isinstance(other, Tensor) else _operand(other)

    def repeated(self, condition: Tensor) -> "_Conditions":
        """One condition for all of the tensors."""
        return _Conditions([condition] * len(self._tensors), self._tensors[0].dtype)

    def choose(self, if_true: Operand, if_false: Operand) -> "TensorList":
        return (self != 0).choose(if_true, if_false)

    def sign(self) -> "TensorList":
        """torch's sign of NaN is 0, so add a term that is NaN there, and 0 elsewhere."""
        return TensorList(torch._foreach_sign(self.tensors)) + TensorList(torch._foreach_mul(self.tanh().tensors, 0.0))

    sqrt, exp, log, log1p = map(_all_at_once, ("sqrt", "exp", "log", "log1p"))
    tanh, erf, __abs__ = map(_all_at_once, ("tanh", "erf", "abs"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (torch.lt, torch.le, torch.gt, torch.ge))
    __eq__, __ne__ = map(_comparison, (torch.eq, torch.ne))


class _Conditions(TensorList):
    """The results of comparisons. In arithmetic they count as 0 or 1, in the type that was compared."""

    def __init__(self, truths: list[Tensor], dtype: torch.dtype) -> None:
        self._truths = truths
        self._dtype = dtype
        self._factor = 1

    @cached_property
    def _tensors(self) -> list[Tensor]:  # type: ignore[override]
        return [truth.to(self._dtype) for truth in self._truths]

    def choose(self, if_true: Operand, if_false: Operand) -> TensorList:
        if isinstance(if_true, int | float) and isinstance(if_false, int | float):  # torch would make them float32
            if_true = torch.full((), if_true, dtype=self._dtype, device=self._truths[0].device)
        return TensorList(_each(torch.where, self._truths, if_true, if_false))

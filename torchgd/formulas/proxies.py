"""Stand-ins for numbers, on which a user's formula is called so that it means the same on every back end."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from math import inf
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

# An array, a tensor, a list of tensors, a SIMD vector or a block of a GPU kernel: whatever has arithmetic.
Number: TypeAlias = Any
Operation = TypeVar("Operation", bound=Callable[..., Number])

_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne


def _method(operation: Callable[..., Number]) -> Callable[..., Any]:
    return lambda *operands: operands[0].apply(operation, operands)


def _arithmetic(operation: Callable[..., Number]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(operation), lambda self, other: self.apply(operation, (other, self))


class Proxy:
    """Sends every operator, and every function in `operations`, to one method."""

    __array_ufunc__ = None

    def apply(self, operation: Callable[..., Number], operands: Sequence[Number]) -> "Proxy":
        """The result of an operation, of whose operands this is one."""
        raise NotImplementedError

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __neg__, __abs__ = _method(operator.neg), _method(abs)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_method, _COMPARISONS)

    def __and__(self, other: Number) -> "Proxy":
        return self * other != 0

    def __or__(self, other: Number) -> "Proxy":
        return self + other != 0

    def __invert__(self) -> "Proxy":
        return self == 0

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a number: use where(condition, a, b).")


def takes_proxies(operation: Operation) -> Operation:
    """Let a function in `operations` be called on proxies too."""

    @wraps(operation)
    def dispatch(*operands: Number) -> Number:
        for operand in operands:
            if isinstance(operand, Proxy):
                return operand.apply(operation, operands)
        return operation(*operands)

    return cast(Operation, dispatch)


class Concrete(Proxy):
    """A Python number, an array or tensors, which follow the rules of compiled code.

    Those rules differ from Python's, NumPy's and torch's in three ways. Dividing by zero gives infinity. In arithmetic
    a comparison is 0 or 1, in the type that was compared. A choice between two constants has that type too.
    """

    def __init__(self, value: Number) -> None:
        self.value = value

    @property
    def truth(self) -> Number:
        """Where it is not zero."""
        return self.value != 0

    def constant(self, number: float) -> Number:
        """A scalar of this one's type."""
        return _scalar_like(self.value, number)

    def apply(self, operation: Callable[..., Number], operands: Sequence[Number]) -> "Concrete":
        values = list(map(value_of, operands))
        if all(isinstance(value, float) for value in values):
            result = np.asarray(operation(*map(np.float64, values))).item()
        else:
            result = operation(*values)
        if operation in _COMPARISONS:
            return _Comparison(result, max(values, key=_precedence))
        return Concrete(result)


def _precedence(value: Number) -> float:
    """Which operand gives a result its type: a list of tensors, or else the one with the most dimensions."""
    return -1 if isinstance(value, float) else getattr(value, "ndim", inf)


class _Comparison(Concrete):
    """It becomes a number only if it is used as one.

    Args:
        compared: the operand whose type it then takes.
    """

    def __init__(self, truth: Number, compared: Number) -> None:
        self._truth = truth
        self._compared = compared

    @property
    def truth(self) -> Number:
        return self._truth

    @cached_property
    def value(self) -> Number:
        if isinstance(self._truth, bool):
            return float(self._truth)
        if isinstance(self._truth, np.ndarray | np.generic):
            return self._truth.astype(self._compared.dtype)
        if hasattr(self._compared, "dtype"):
            return self._truth.to(self._compared.dtype)
        return self._truth  # the comparisons of a list of tensors are numbers already

    def constant(self, number: float) -> Number:
        return _scalar_like(self._compared, number)


def _scalar_like(values: Number, number: float) -> Number:
    if isinstance(values, np.ndarray):
        return values.dtype.type(number)
    return values.new_full((), number) if hasattr(values, "new_full") else number


def value_of(operand: Number) -> Number:
    """What a `Concrete` holds. A constant becomes a Python float, which takes the type of whatever it meets."""
    value = operand.value if isinstance(operand, Concrete) else operand
    return float(value) if isinstance(value, int | np.generic) else value

"""The functions that a formula may call, for whichever kind of number a back end passes in.

Python numbers and NumPy arrays are handled here. Any other type has a method of the same name, as tensors do. An
overflow gives infinity without a warning on all of them, and float32 stays float32.
"""

import math
import sys
from collections.abc import Callable, Sequence
from types import FunctionType

import numpy as np

from torchgd.formulas.proxies import Concrete, Number, takes_proxies, value_of

_NUMPY = (np.ndarray, np.generic)
_SCALARS = (int, float, np.generic)
_SHORT_ROW = 32  # outputs. NumPy finds the maxima of shorter rows sooner a column at a time


def _is_tensor(x: Number) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def _elementwise(name: str, x: Number) -> Number:
    if not isinstance(x, (int, float, *_NUMPY)):
        return getattr(x, name)()
    with np.errstate(all="ignore"):
        result = getattr(np, name)(x)
    return result if isinstance(x, _NUMPY) else float(result)


@takes_proxies
def sqrt(x: Number) -> Number:
    """The square root."""
    return _elementwise("sqrt", x)


@takes_proxies
def exp(x: Number) -> Number:
    """eˣ"""
    return _elementwise("exp", x)


@takes_proxies
def log(x: Number) -> Number:
    """The natural logarithm."""
    return _elementwise("log", x)


@takes_proxies
def log1p(x: Number) -> Number:
    """ln(1 + x), accurate for small x."""
    return _elementwise("log1p", x)


@takes_proxies
def tanh(x: Number) -> Number:
    """The hyperbolic tangent."""
    return _elementwise("tanh", x)


@takes_proxies
def erf(x: Number) -> Number:
    """The error function: 2/√π times the integral of e^(−u²) from 0 to x."""
    if isinstance(x, _NUMPY):
        from scipy import special  # slow to import

        return special.erf(x)
    return math.erf(x) if isinstance(x, int | float) else x.erf()


@takes_proxies
def sign(x: Number) -> Number:
    """−1, 0 or 1. NaN stays NaN."""
    if _is_tensor(x):
        return x.sign().where(x == x, x)  # torch's own sign of NaN is 0
    return _elementwise("sign", x)


def _extreme(name: str, a: Number, b: Number) -> Number:
    """The maximum or the minimum, by the method of whichever operand can take the other."""
    for own, other in ((a, b), (b, a)):
        if hasattr(own, name) and not _is_tensor(own):
            return getattr(own, name)(other)
    for own, other in ((a, b), (b, a)):
        if _is_tensor(own):
            return getattr(own, name)(other if _is_tensor(other) else own.new_full((), other))
    result = getattr(np, name)(a, b)
    return result if isinstance(a, _NUMPY) or isinstance(b, _NUMPY) else float(result)


@takes_proxies
def maximum(a: Number, b: Number) -> Number:
    """The larger of the two, or NaN if either is."""
    return _extreme("maximum", a, b)


@takes_proxies
def minimum(a: Number, b: Number) -> Number:
    """The smaller of the two, or NaN if either is."""
    return _extreme("minimum", a, b)


def power(base: Number, exponent: Number) -> Number:
    """`base ** exponent`, as a function because Triton has no such operator."""
    if isinstance(base, _NUMPY) or isinstance(exponent, _NUMPY):
        with np.errstate(all="ignore"):
            return base**exponent
    return base**exponent


@takes_proxies
def positive_part(x: Number) -> Number:
    """max(0, x). NaN stays NaN, and the derivative at 0 is 0."""
    return np.maximum(x, 0) if isinstance(x, _NUMPY) else where(x <= 0, 0.0, x)


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    """`if_true` where the condition holds, and `if_false` elsewhere."""
    if isinstance(condition, _SCALARS):
        return if_true if condition else if_false
    if not isinstance(condition, Concrete):
        return _choose(condition, if_true, if_false)
    branches = [value_of(if_true), value_of(if_false)]
    if all(isinstance(branch, float) for branch in branches):
        branches = [condition.constant(branch) for branch in branches]
    return Concrete(_choose(condition.truth, *branches))


@takes_proxies
def _choose(condition: Number, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, _SCALARS):
        return if_true if condition else if_false
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    if hasattr(condition, "choose"):
        return condition.choose(if_true, if_false)
    for branch in (if_true, if_false):
        if hasattr(branch, "repeated"):  # a list of tensors, and a tensor that holds one condition for them all
            return branch.repeated(condition).choose(if_true, if_false)
    import torch  # the condition is a tensor, so it is loaded already

    return torch.where(condition, if_true, if_false)


@takes_proxies
def row_max(x: Number) -> Number:
    """The largest of each row's outputs, as a column."""
    if isinstance(x, np.ndarray):
        return (np.asfortranarray(x) if x.shape[-1] < _SHORT_ROW else x).max(-1, keepdims=True)
    return x.row_max() if hasattr(x, "row_max") else x.max(-1, keepdim=True).values


@takes_proxies
def row_sum(x: Number) -> Number:
    """The sum of each row's outputs, as a column."""
    if isinstance(x, np.ndarray):
        return np.einsum("...i->...", x)[..., None]  # several times quicker than `sum` on short rows
    return x.row_sum() if hasattr(x, "row_sum") else x.sum(-1, keepdim=True)


@takes_proxies
def one_hot_max(x: Number) -> Number:
    """1 at the largest of each row's outputs and 0 at the others. A tie goes to the lowest index."""
    if isinstance(x, np.ndarray):
        result = np.zeros_like(x)
        np.put_along_axis(result, x.argmax(-1, keepdims=True), 1, -1)
        return result
    if hasattr(x, "one_hot_max"):
        return x.one_hot_max()
    return x.new_zeros(x.shape).scatter_(-1, x.argmax(-1, keepdim=True), 1)


def is_built_in(formula: Callable[..., Number]) -> bool:
    """Whether the formula is torchgd's own. Those read nothing that changes, and are written to need no proxies."""
    function = getattr(formula, "formula", formula)  # a loss's, with its parameters
    return isinstance(function, FunctionType) and (function.__module__ or "").startswith("torchgd.")


def _is_concrete(x: Number) -> bool:
    """Whether it has a value now, unlike the symbols on which compiled back ends call a formula."""
    return isinstance(x, (int, float, *_NUMPY)) or _is_tensor(x) or hasattr(x, "repeated")


def _call(formula: Callable[..., Number], arguments: Sequence[Number]) -> Number:
    try:
        return formula(*arguments)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The formula {getattr(formula, '__name__', formula)} cannot run on every back end. A formula may use only "
            "arithmetic, comparisons, other formulas and torchgd.formulas.operations: no torch, NumPy or math "
            f"functions, and no `if` on a number. A loss that reduces over a row needs tied=True. ({error})"
        ) from error


def evaluate(formula: Callable[..., Number], *arguments: Number) -> Number:
    """Call a formula on a back end's own kind of number. If it does what formulas may not, the error says so."""
    if is_built_in(formula) or not all(map(_is_concrete, arguments)):
        return _call(formula, arguments)
    proxies = [Concrete(value_of(argument)) for argument in arguments]

    def unwrapped(result: Number) -> Number:
        if not isinstance(result, Concrete):
            return result
        if getattr(result.value, "shape", None) == () or isinstance(result.value, float):  # no element entered it
            result = where(proxies[0] == 0, result, result)
        return result.value

    with np.errstate(all="ignore"):
        results = _call(formula, proxies)
        return tuple(map(unwrapped, results)) if isinstance(results, tuple | list) else unwrapped(results)

"""The two functions that a formula may call, for whichever kind of number a back end passes in."""

from typing import Any, TypeAlias

import torch

# A tensor, a list of tensors, a SIMD vector or a block of a GPU kernel: whatever has arithmetic.
Number: TypeAlias = Any


def sqrt(x: Number) -> Number:
    """The square root."""
    return x**0.5 if isinstance(x, int | float) else x.sqrt()


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    """`if_true` where the condition holds, and `if_false` elsewhere."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, if_true, if_false)
    return condition.choose(if_true, if_false)

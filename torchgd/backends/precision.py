"""How every back end treats half precision.

A float16 or bfloat16 parameter is updated in float32, with float32 state. One more float32 tensor, the carry, keeps
what rounding the parameter lost, so that updates too small to move it add up until they do.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchgd.formulas.operations import Number, where
from torchgd.formulas.rules import Update


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The same type as the CPU's kernels know it. NumPy has no bfloat16, so uint16 stands for its bits."""
    return np.dtype("uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def needs_carry(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16, torch.complex32)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic and of the state, for a parameter of this type."""
    if not needs_carry(dtype):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def own_carry(p: Number, carry: Number, rounded: Callable[[Number], Number]) -> Number:
    """The carry if rounding to p can have left it, and 0 if it belongs to a value that has been overwritten."""
    return where(rounded(p + carry) == p, carry, 0.0)


def apply_with_carry(
    update: Update,
    p: Number,
    g: Number,
    state: Sequence[Number],
    t: Number,
    settings: Sequence[Number],
    rounded: Callable[[Number], Number],
) -> tuple[Number, ...]:
    """`update.apply` for a state that ends in the carry. `rounded` rounds to the parameter's type and back."""
    exact, *new_state = update.apply(p + state[-1], g, state[:-1], t, settings)
    p = rounded(exact)
    return p, *new_state, exact - p

"""Turn formulas into Triton functions, by giving their unchanged code Triton's `sqrt` and `where`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from torchgd.formulas import operations, rules
from torchgd.formulas.rules import Update

DTYPES = {torch.float64: tl.float64, torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    # The default float32 root is approximate, and takes tiny numbers for zero.
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def _positive_part(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, x)


@cache
def bound(formula: Callable[..., Any]) -> Any:
    """The formula, and every function that it calls, as Triton code."""
    if formula is operations.positive_part:
        return _positive_part
    if formula in (operations.sqrt, operations.where):
        return _sqrt if formula is operations.sqrt else _where
    # Triton evaluates annotations, and its interpreter needs to find `tl`.
    names: dict[str, Any] = {"__name__": formula.__module__, "tl": tl, "Number": tl.tensor, "bool": tl.constexpr}
    for name in formula.__code__.co_names:
        if name in formula.__globals__:
            value = formula.__globals__[name]
            names[name] = bound(value) if callable(value) else tl.constexpr(value)
    return triton.jit(FunctionType(formula.__code__, names))


_descent_gradient = bound(rules.descent_gradient)


@dataclass(frozen=True)
class Form:
    """What `apply` must know about an update at compile time."""

    maximize: tl.constexpr
    decay: tl.constexpr
    takes_t: tl.constexpr
    state: tl.constexpr  # how many tensors
    settings: tl.constexpr  # how many numbers


@cache
def form_of(update: Update) -> Form:
    rule = update.rule
    facts = bool(update.maximize), bool(update.decay), rule.takes_t, len(rule.state), 1 + len(rule.settings)
    return Form(*map(tl.constexpr, facts))


@triton.jit
def apply(
    formula: tl.constexpr,
    form: tl.constexpr,
    p: tl.tensor,
    g: tl.tensor,
    state: tl.tuple,
    t: tl.tensor,
    settings: tl.tuple,
) -> tl.tuple:
    """`Update.apply`, in the form that Triton compiles."""
    g = _descent_gradient(p, g, settings[0], form.maximize, form.decay)
    arguments = (p, g) + state
    if form.takes_t:
        arguments = arguments + (t,)
    for i in tl.static_range(1, len(settings)):
        arguments = arguments + (settings[i],)
    return formula(*arguments)

"""The operations of `formulas.operations` as Triton functions, for the code that `tracing` writes.

A condition is held as the number 0 or 1. A row's outputs lie along axis 0, where `used` masks out the padding.
"""

import triton
import triton.language as tl


@triton.jit
def constant(value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((), value, dtype)


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    # The default float32 root is approximate, and takes tiny numbers for zero.
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The factor x/((1 + x) − 1) undoes the rounding of 1 + x (Goldberg, 1991, theorem 4)."""
    total = 1 + x
    kept = total - 1
    return tl.where(kept == 0, x, tl.log(total) * tl.where(kept == x, 1, x / kept))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1, tl.where(x < 0, -1, x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh |x| = −u/(u + 2), where u = eʸ − 1 and y = −2|x|. Near 0 the factor y/ln(eʸ) undoes the rounding of eʸ."""
    y = -2 * tl.abs(x)
    rounded = tl.exp(y)
    u = tl.where(rounded == 1, y, (rounded - 1) * tl.where(rounded > 0.5, y / tl.log(rounded), 1))
    return sign(x) * (-u / (u + 2))


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """With the special cases of C's pow, which the other back ends call."""
    size = tl.where(tl.abs(base) == 1, 1, tl.exp(exponent * tl.log(tl.abs(base))))
    of_whole = tl.where(exponent - 2 * tl.floor(exponent * 0.5) == 1, -size, size)
    of_fraction = tl.where(base == float("-inf"), size, float("nan"))
    of_negative = tl.where(exponent == tl.floor(exponent), of_whole, of_fraction)
    return tl.where(exponent == 0, 1, tl.where(base < 0, of_negative, size))


@triton.jit
def row_max(x: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(used, x, float("-inf")), 0, keep_dims=True)


@triton.jit
def row_sum(x: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(used, x, 0), 0, keep_dims=True)


@triton.jit
def one_hot_max(x: tl.tensor, used: tl.tensor) -> tl.tensor:
    outputs = tl.arange(0, x.shape[0])[:, None]
    first = tl.min(tl.where(used & (x == row_max(x, used)), outputs, x.shape[0]), 0, keep_dims=True)
    return (outputs == first).to(x.dtype)

"""exp and log on SIMD vectors, to within a few units in the last place. LLVM's own would take a lane at a time."""

from math import factorial, inf, nan
from math import log as ln
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchgd.runtime.jit.simd import Value

# ln 2 in two parts. The first has so few digits that its product with any exponent is exact (Cody and Waite).
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _polynomial(x: "Value", coefficients: list[float]) -> "Value":
    """Σ coefficients[k]·xᵏ, with even and odd terms apart so that half the multiplications need not wait."""
    square, halves = x * x, []
    for terms in (coefficients[::2], coefficients[1::2]):
        total = x.like(terms[-1])
        for coefficient in reversed(terms[:-1]):
            total = total * square + coefficient
        halves.append(total)
    return halves[0] + x * halves[1]


def exp(x: "Value") -> "Value":
    """eˣ = 2ⁿ·eʳ with |r| ≤ ln(2)/2, where a short Taylor series is exact. Subnormal results, which are slow, are 0."""
    info, integer = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    lowest, highest = ln(info.tiny) + 1, ln(info.max)
    shift = 1.5 * 2.0**info.nmant  # adding it rounds to an integer, and leaves that in the lowest bits
    shifted = x * (1 / ln(2)) + shift
    n = shifted - shift
    r = x - n * LN2_HIGH - n * LN2_LOW
    twice = _polynomial(r, [2 / factorial(k) for k in range(8 if info.bits == 32 else 14)])
    half_power = ((shifted.view(integer) + (info.maxexp - 2)) << info.nmant).view(x.dtype)  # 2ⁿ itself can overflow
    return (x < lowest).choose(0.0, (x > highest).choose(inf, twice * half_power))


def log(x: "Value") -> "Value":
    """ln x = n·ln 2 + 2·artanh((m − 1)/(m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2."""
    info, integer = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    subnormal, bias = x < float(info.tiny), info.maxexp - 1
    bits = subnormal.choose(x * 2.0**info.nmant, x).view(integer)
    one, root_half = (int(np.array(number, x.dtype).view(integer)) for number in (1, 0.5**0.5))
    exponent = ((bits + (one - root_half)) >> info.nmant) - bias
    m = (bits - (exponent << info.nmant)).view(x.dtype)
    n = exponent.to(x.dtype) - subnormal.choose(x.like(info.nmant), 0.0)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(5 if info.bits == 32 else 11)])
    ordinary = n * LN2_HIGH + (series + n * LN2_LOW)
    return (x > 0).choose((x < inf).choose(ordinary, inf), (x == 0).choose(x.like(-inf), nan))


def log1p(x: "Value") -> "Value":
    """ln(1 + x), corrected for what rounding 1 + x loses."""
    rounded = 1 + x
    lost = x - (rounded - 1)
    return log(rounded) + (abs(lost) > 0).choose(lost / rounded, 0.0)

"""exp, log, tanh and erf on SIMD vectors, to within a few units in the last place. LLVM's own take a lane at a time."""

from functools import cache
from math import erfc, factorial, inf, nan, pi, sqrt
from math import log as ln
from typing import TYPE_CHECKING

import numpy as np
from numpy.polynomial import chebyshev

if TYPE_CHECKING:
    from torchgd.runtime.jit.simd import Value

# ln 2 in two parts. The first has so few digits that its product with any exponent is exact (Cody and Waite).
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4
TANH_IS_ONE, ERF_IS_ONE = 20.0, 6.0  # from here on, to the precision of float64


def _polynomial(x: "Value", coefficients: list[float]) -> "Value":
    """Σ coefficients[k]·xᵏ, with even and odd terms apart so that half the multiplications need not wait."""
    square = x * x
    halves = []
    for terms in (coefficients[::2], coefficients[1::2]):
        total = x.like(terms[-1])
        for coefficient in reversed(terms[:-1]):
            total = total * square + coefficient
        halves.append(total)
    return halves[0] + x * halves[1]


def _integer_like(x: "Value") -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _split(x: "Value") -> tuple["Value", "Value"]:
    """2ⁿ⁻¹ and r, where x = n·ln 2 + r and |r| ≤ ln(2)/2. 2ⁿ itself can overflow."""
    info = np.finfo(x.dtype)
    integer = _integer_like(x)
    shift = 1.5 * 2.0**info.nmant  # adding it rounds to an integer, and leaves that in the lowest bits
    shifted = x * (1 / ln(2)) + shift
    n = shifted - shift
    half_power = ((shifted.view(integer) + (info.maxexp - 2)) << info.nmant).view(x.dtype)
    return half_power, x - n * LN2_HIGH - n * LN2_LOW


def _twice_exp_series(x: "Value") -> list[float]:
    """The Taylor coefficients of 2eʳ, as far as they matter in this precision for |r| ≤ ln(2)/2."""
    return [2 / factorial(k) for k in range(8 if x.dtype == np.float32 else 14)]


def exp(x: "Value") -> "Value":
    """eˣ = 2ⁿ·eʳ with |r| ≤ ln(2)/2, where a short Taylor series is exact. Subnormal results, which are slow, are 0."""
    info = np.finfo(x.dtype)
    lowest = ln(info.tiny) + 1
    highest = ln(info.max)
    half_power, r = _split(x)
    twice = _polynomial(r, _twice_exp_series(x))
    return (x < lowest).choose(0.0, (x > highest).choose(inf, twice * half_power))


def log(x: "Value") -> "Value":
    """ln x = n·ln 2 + 2·artanh((m − 1)/(m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2."""
    info = np.finfo(x.dtype)
    integer = _integer_like(x)
    subnormal = x < float(info.tiny)
    bias = info.maxexp - 1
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


def tanh(x: "Value") -> "Value":
    """tanh |x| = u/(u + 2), where u = e^(2|x|) − 1 = 2ⁿ(eʳ − 1) + (2ⁿ − 1) keeps its digits when x is small."""
    size = abs(x).minimum(TANH_IS_ONE)
    half_power, r = _split(2 * size)
    u = half_power * (r * _polynomial(r, _twice_exp_series(x)[1:])) + (2 * half_power - 1)
    return (u / (u + 2)).with_sign_of(x)


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """e^(x²)·erfc x for 1 ≤ x ≤ 6, fitted by a polynomial in u = (13x − 33)/(5x + 15), which runs from −1 to 1."""
    u = chebyshev.chebpts2(4 * degree)
    x = (33 + 15 * u) / (13 - 5 * u)
    scaled_erfc = np.exp(x * x) * [erfc(each) for each in x]
    return chebyshev.cheb2poly(chebyshev.chebfit(u, scaled_erfc, degree)).tolist()


def erf(x: "Value") -> "Value":
    """The Taylor series where |x| < 1. Beyond that it is 1 − erfc |x|, whose second term needs fewer digits."""
    terms, degree = (11, 6) if x.dtype == np.float32 else (18, 14)
    size = abs(x).minimum(ERF_IS_ONE)
    square = size * size
    near = size * _polynomial(square, [2 / sqrt(pi) * (-1) ** k / (factorial(k) * (2 * k + 1)) for k in range(terms)])
    far = 1 - exp(-square) * _polynomial((13 * size - 33) / (5 * size + 15), _erfc_coefficients(degree))
    return (size < 1).choose(near, far).with_sign_of(x)

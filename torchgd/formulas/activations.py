"""Activations: the value that a hidden unit passes on, and its slope, as functions of the unit's score z.

Each acts on every element alone. Where one has a corner, its slope there is the one to the left, as in torch.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

from torchgd.formulas.operations import Number, erf, exp, maximum, sign, tanh, where

_CUBIC = 0.044715  # in the approximation of GELU (Hendrycks and Gimpel)


class Activation(NamedTuple):
    """An elementwise function, `value(z, *parameters)`, and its derivative, `slope(z, *parameters)`."""

    name: str
    value: Callable[..., Number]
    slope: Callable[..., Number]
    parameters: tuple[float, ...] = ()


def identity(z: Number) -> Number:
    """z"""
    return z


def identity_slope(z: Number) -> Number:
    """1, in the shape and type of z"""
    return 0 * z + 1


def relu(z: Number) -> Number:
    """max(0, z)"""
    return maximum(z, 0.0)


def relu_slope(z: Number) -> Number:
    """1 where z > 0, else 0"""
    return sign(relu(z))


def leaky(z: Number, negative_slope: Number) -> Number:
    """z where z > 0, else negative_slope·z"""
    return where(z > 0, z, negative_slope * z)


def leaky_slope(z: Number, negative_slope: Number) -> Number:
    """1 where z > 0, else negative_slope"""
    return negative_slope + (1 - negative_slope) * relu_slope(z)


def tanh_slope(z: Number) -> Number:
    """1 − tanh²z"""
    value = tanh(z)
    return 1 - value * value


def sigmoid(z: Number) -> Number:
    """σ(z) = 1/(1 + e⁻ᶻ)"""
    return 1 / (1 + exp(-z))


def sigmoid_slope(z: Number) -> Number:
    """σ(z)·(1 − σ(z))"""
    value = sigmoid(z)
    return value * (1 - value)


def silu(z: Number) -> Number:
    """z·σ(z)"""
    return z * sigmoid(z)


def silu_slope(z: Number) -> Number:
    """σ(z)·(1 + z·(1 − σ(z)))"""
    gate = sigmoid(z)
    return gate * (1 + z * (1 - gate))


def _normal_cdf(z: Number) -> Number:
    return 0.5 + 0.5 * erf(z * sqrt(0.5))


def gelu(z: Number) -> Number:
    """z·Φ(z), where Φ is the standard normal distribution"""
    return z * _normal_cdf(z)


def gelu_slope(z: Number) -> Number:
    """Φ(z) + z·φ(z), where φ is its density"""
    return _normal_cdf(z) + z * exp(-0.5 * z * z) * (1 / sqrt(2 * pi))


def _tanh_gate(z: Number) -> Number:
    """½(1 + tanh u) = σ(2u), where u = √(2/π)·(z + 0.044715z³)"""
    return sigmoid(sqrt(8 / pi) * z * (1 + _CUBIC * z * z))


def gelu_tanh(z: Number) -> Number:
    """z·σ(2u), which is near to GELU"""
    return z * _tanh_gate(z)


def gelu_tanh_slope(z: Number) -> Number:
    """σ(2u) + z·σ(2u)·(1 − σ(2u))·2u′"""
    gate = _tanh_gate(z)
    return gate + z * gate * (1 - gate) * sqrt(8 / pi) * (1 + 3 * _CUBIC * z * z)


IDENTITY = Activation("identity", identity, identity_slope)
RELU = Activation("relu", relu, relu_slope)
TANH = Activation("tanh", tanh, tanh_slope)
SIGMOID = Activation("sigmoid", sigmoid, sigmoid_slope)
SILU = Activation("silu", silu, silu_slope)
GELU = Activation("gelu", gelu, gelu_slope)
GELU_TANH = Activation("gelu_tanh", gelu_tanh, gelu_tanh_slope)


def leaky_relu(negative_slope: float = 0.01) -> Activation:
    """The ReLU that lets a share of a negative score through."""
    return Activation("leaky_relu", leaky, leaky_slope, (float(negative_slope),))

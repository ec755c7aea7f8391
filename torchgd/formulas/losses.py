"""Losses of one output, each a value and its slope with respect to the score z, for a target y."""

from collections.abc import Callable
from dataclasses import dataclass

from torchgd.formulas.operations import Number, where


def squared(z: Number, y: Number) -> Number:
    """½(z − y)²"""
    return 0.5 * (z - y) * (z - y)


def squared_slope(z: Number, y: Number) -> Number:
    """z − y"""
    return z - y


def hinge(z: Number, y: Number) -> Number:
    """max(0, 1 − yz)"""
    # Asking "is the margin met?" rather than "is it missed?" lets a NaN score show in the loss.
    return where(y * z >= 1, 0.0, 1 - y * z)


def hinge_slope(z: Number, y: Number) -> Number:
    """−y where yz < 1, else 0"""
    return where(y * z >= 1, 0.0, -y)


def squared_hinge(z: Number, y: Number) -> Number:
    """max(0, 1 − yz)²"""
    return hinge(z, y) * hinge(z, y)


def squared_hinge_slope(z: Number, y: Number) -> Number:
    """−2y·max(0, 1 − yz)"""
    return -2 * y * hinge(z, y)


@dataclass(frozen=True)
class Loss:
    """A loss and what its users need to know about it.

    Attributes:
        margin: for a loss of the margin yz, whose targets are ±1, the margin at which it changes form.
    """

    value: Callable[[Number, Number], Number]
    slope: Callable[[Number, Number], Number]
    margin: float | None = None


SQUARED = Loss(squared, squared_slope)
HINGE = Loss(hinge, hinge_slope, margin=1.0)
SQUARED_HINGE = Loss(squared_hinge, squared_hinge_slope, margin=1.0)

"""Losses: a value, and its slope and curvature with respect to the scores z, for targets y.

Scores, targets and results all have the shape (rows, outputs), and a row's loss is the sum over its outputs. Classes
are targets of +1 at the true class and −1 elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torchgd.formulas.operations import Number, exp, log, log1p, one_hot_max, positive_part, row_max, row_sum, where

Formula: TypeAlias = Callable[..., Number]


class CollapsedWeightsWarning(UserWarning):
    """Under the hinge, a class's weights do no better than zero, so that the model cannot tell it from the rest."""


def squared(z: Number, y: Number) -> Number:
    """½(z − y)²"""
    residual = z - y
    return 0.5 * residual * residual


def squared_slope(z: Number, y: Number) -> Number:
    """z − y"""
    return z - y


def squared_curvature(z: Number, y: Number) -> Number:
    """1, in the shape and type of z"""
    return 0 * z + 1


def squared_conjugate(u: Number, y: Number) -> Number:
    """½u² + uy"""
    return u * (0.5 * u + y)


def hinge(z: Number, y: Number) -> Number:
    """max(0, 1 − yz)"""
    return positive_part(1 - y * z)


def hinge_slope(z: Number, y: Number) -> Number:
    """−y where yz < 1, else 0"""
    return where(y * z >= 1, 0.0, -y)


def hinge_conjugate(u: Number, y: Number) -> Number:
    """uy"""
    return u * y


def squared_hinge(z: Number, y: Number) -> Number:
    """max(0, 1 − yz)²"""
    shortfall = hinge(z, y)
    return shortfall * shortfall


def squared_hinge_slope(z: Number, y: Number) -> Number:
    """−2y·max(0, 1 − yz)"""
    return hinge(z, y) * y * -2


def squared_hinge_curvature(z: Number, y: Number) -> Number:
    """2y² = 2 where yz < 1, else 0"""
    return (y * z < 1) * y * y * 2


def squared_hinge_conjugate(u: Number, y: Number) -> Number:
    """¼u² + uy"""
    return u * (0.25 * u + y)


def logistic(z: Number, y: Number) -> Number:
    """ln(1 + e^(−yz)), arranged so that the exponent is never positive"""
    error = -(y * z)
    excess = positive_part(error)
    return excess + log1p(exp(error - 2 * excess))


def logistic_slope(z: Number, y: Number) -> Number:
    """−y/(1 + e^(yz))"""
    return y / (-1 - exp(y * z))


def logistic_curvature(z: Number, y: Number) -> Number:
    """p(1 − p), where p = 1/(1 + e^(−z))"""
    odds = exp(-abs(z))
    total = 1 + odds
    return odds / total / total


def p_log_p(p: Number) -> Number:
    """p·ln p, which is 0 at p = 0"""
    return p * log(where(p > 0, p, 1.0))


def logistic_conjugate(u: Number, y: Number) -> Number:
    """p·ln p + (1 − p)·ln(1 − p), where p = −uy"""
    return p_log_p(-u * y) + p_log_p(1 + u * y)


def huber_value(z: Number, y: Number, delta: Number) -> Number:
    """½r² where |r| ≤ δ, else δ(|r| − δ/2), for r = z − y"""
    clipped = huber_slope(z, y, delta)
    return clipped * (z - y - 0.5 * clipped)


def huber_slope(z: Number, y: Number, delta: Number) -> Number:
    """z − y, clipped to ±δ"""
    residual = z - y
    return where(residual > delta, delta, where(residual < -delta, -delta, residual))


def huber_curvature(z: Number, y: Number, delta: Number) -> Number:
    """1 where |z − y| ≤ δ, else 0"""
    return (abs(z - y) <= delta) * squared_curvature(z, y)


def huber_conjugate(u: Number, y: Number, delta: Number) -> Number:
    """The squared loss's, as |u| ≤ δ"""
    return squared_conjugate(u, y)


def probabilities(z: Number) -> Number:
    """e^(zₖ)/Σ e^z. Subtracting the largest score changes nothing, and prevents overflow."""
    odds = exp(z - row_max(z))
    return odds * (1 / row_sum(odds))


def softmax(z: Number, y: Number) -> Number:
    """ln Σ e^z − z_c at the true class c, and 0 at the others"""
    shifted = z - row_max(z)
    return (log(row_sum(exp(shifted))) - shifted) * positive_part(y)


def softmax_slope(z: Number, y: Number) -> Number:
    """pₖ − [k = c]"""
    return probabilities(z) - positive_part(y)


def softmax_curvature(z: Number, y: Number) -> Number:
    """pₖ(1 − pₖ): the diagonal of the Hessian diag(p) − ppᵀ"""
    p = probabilities(z)
    return (1 - p) * p


def softmax_conjugate(u: Number, y: Number) -> Number:
    """pₖ·ln pₖ, where pₖ = uₖ + [k = c]"""
    return p_log_p(u + positive_part(y))


def multiclass_hinge(z: Number, y: Number) -> Number:
    """maxₖ (zₖ + [k ≠ c]) − z_c at the true class c, and 0 at the others (Crammer and Singer)"""
    return (row_max(z + positive_part(-y)) - z) * positive_part(y)


def multiclass_hinge_slope(z: Number, y: Number) -> Number:
    """[k is that maximum] − [k = c]"""
    return one_hot_max(z + positive_part(-y)) - positive_part(y)


@dataclass(frozen=True)
class WithParameters:
    """A formula of (z, y, *parameters) as one of (z, y). Unlike a closure, it can be compared and pickled."""

    formula: Formula
    parameters: tuple[float | None, ...]

    def __call__(self, z: Number, y: Number) -> Number:
        return self.formula(z, y, *self.parameters)


@dataclass(frozen=True)
class Loss:
    """A loss and what its users need to know about it.

    Attributes:
        value, slope: the loss of each output and its derivative, as formulas of (z, y).
        margin: for a loss of the margin yz, the margin at which it changes form.
        curvature: the second derivative, or None for a loss with kinks.
        conjugate: the largest uz − loss(z, y) over z, for u between 0 and a slope. Duality gaps need it.
        tied: whether the formulas reduce over a row's outputs, as softmax does.
        takes_classes: whether the targets must be ±1. A loss that has a margin, or is tied, takes classes.
        name: for messages. By default it is the name of `value`.
        parameters: those given to `with_parameters`.
    """

    value: Formula
    slope: Formula
    margin: float | None = None
    curvature: Formula | None = None
    conjugate: Formula | None = field(default=None, compare=False)  # it follows from the value
    tied: bool = False
    takes_classes: bool = False
    name: str = ""
    parameters: tuple[float | None, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "takes_classes", self.takes_classes or self.tied or self.margin is not None)
        object.__setattr__(self, "name", self.name or getattr(self.value, "__name__", "custom"))

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle from release 0.1.0 lacks the fields that follow from the others."""
        vars(self).update(state)
        self.__post_init__()

    def with_parameters(self, *parameters: float | None) -> "Loss":
        """This loss, with these values for the arguments that its formulas take after z and y."""

        def given(formula: Formula) -> Formula:
            return WithParameters(formula.formula if isinstance(formula, WithParameters) else formula, parameters)

        curvature, conjugate = (given(own) if own else None for own in (self.curvature, self.conjugate))
        value, slope = given(self.value), given(self.slope)
        return replace(self, value=value, slope=slope, curvature=curvature, conjugate=conjugate, parameters=parameters)


SQUARED = Loss(squared, squared_slope, curvature=squared_curvature, conjugate=squared_conjugate)
HINGE = Loss(hinge, hinge_slope, margin=1.0, conjugate=hinge_conjugate)
SQUARED_HINGE = Loss(
    squared_hinge, squared_hinge_slope, margin=1.0, curvature=squared_hinge_curvature, conjugate=squared_hinge_conjugate
)
LOGISTIC = Loss(
    logistic, logistic_slope, curvature=logistic_curvature, conjugate=logistic_conjugate, takes_classes=True
)
SOFTMAX = Loss(softmax, softmax_slope, curvature=softmax_curvature, conjugate=softmax_conjugate, tied=True)
MULTICLASS_HINGE = Loss(multiclass_hinge, multiclass_hinge_slope, tied=True)


def huber(delta: float | None) -> Loss:
    """The squared loss for residuals up to δ, continued by straight lines. With None, a solver chooses δ."""
    if delta is not None and not delta > 0:
        raise ValueError(f"Huber's delta must be positive, not {delta}.")
    loss = Loss(huber_value, huber_slope, curvature=huber_curvature, conjugate=huber_conjugate, name="huber")
    return loss.with_parameters(None if delta is None else float(delta))

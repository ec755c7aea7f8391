"""The losses that torch's options lead to: soft and smoothed labels, weights on classes, and the absolute error.

As in `losses`, each is a value and a slope of the scores z, and a row's loss is the sum over its outputs.
"""

from torchgd.formulas.losses import Loss, logistic, logistic_slope, probabilities
from torchgd.formulas.operations import Number, exp, log, log1p, positive_part, row_max, row_sum, sign


def cross_entropy(z: Number, t: Number) -> Number:
    """−tₖ·ln pₖ, where tₖ is the probability of class k in the label, times any weight of that class"""
    shifted = z - row_max(z)
    return (log(row_sum(exp(shifted))) - shifted) * t


def cross_entropy_slope(z: Number, t: Number) -> Number:
    """pₖ·Σt − tₖ"""
    return probabilities(z) * row_sum(t) - t


def smoothed_softmax(z: Number, y: Number, kept: Number, spread: Number) -> Number:
    """The cross-entropy for tₖ = kept·[k = c] + spread"""
    return cross_entropy(z, kept * positive_part(y) + spread)


def smoothed_softmax_slope(z: Number, y: Number, kept: Number, spread: Number) -> Number:
    """pₖ − tₖ, as those add up to 1"""
    return probabilities(z) - (kept * positive_part(y) + spread)


def soft_logistic(z: Number, t: Number) -> Number:
    """ln(1 + eᶻ) − tz for a probability t, arranged so that the exponent is never positive"""
    return positive_part(z) - t * z + log1p(exp(-abs(z)))


def soft_logistic_slope(z: Number, t: Number) -> Number:
    """1/(1 + e⁻ᶻ) − t"""
    return 1 / (1 + exp(-z)) - t


def weighted_logistic(z: Number, y: Number) -> Number:
    """|y|·ln(1 + e^(−sign(y)·z)): the sign of y is the class, and its size is the weight"""
    return abs(y) * logistic(z, sign(y))


def weighted_logistic_slope(z: Number, y: Number) -> Number:
    """−y/(1 + e^(sign(y)·z))"""
    return abs(y) * logistic_slope(z, sign(y))


def absolute(z: Number, y: Number) -> Number:
    """|z − y|"""
    return abs(z - y)


def absolute_slope(z: Number, y: Number) -> Number:
    """sign(z − y)"""
    return sign(z - y)


CROSS_ENTROPY = Loss(cross_entropy, cross_entropy_slope, tied=True)
SOFT_LOGISTIC = Loss(soft_logistic, soft_logistic_slope)
WEIGHTED_LOGISTIC = Loss(weighted_logistic, weighted_logistic_slope)
ABSOLUTE = Loss(absolute, absolute_slope)


def smoothed(smoothing: float, classes: int) -> Loss:
    """Softmax with label smoothing: that share of each label is spread evenly over all the classes."""
    loss = Loss(smoothed_softmax, smoothed_softmax_slope, tied=True)
    return loss.with_parameters(1.0 - smoothing, smoothing / classes)

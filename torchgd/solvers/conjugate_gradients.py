"""Conjugate gradients for A·solution = b, preconditioned by a diagonal (Hestenes and Stiefel, 1952).

The caller owns the loop and the product with A, so that Python and compiled code share these steps:

    norm = begin(search)
    while norm > target:
        product = A @ search.direction
        norm, gain = advance(search, product, norm)
"""

from typing import NamedTuple

from torchgd.matrix.arrays import Vector
from torchgd.runtime.jit.loops import entry


class Search(NamedTuple):
    """One system's vectors, which the steps change in place.

    Attributes:
        residual: b − A·solution.
        divisors: the preconditioner, such as A's diagonal. They are positive, and stay as they are.
    """

    solution: Vector
    residual: Vector
    direction: Vector
    divisors: Vector


@entry
def begin(search: Search) -> float:
    """Set the first direction. Returns the residual's squared norm, Σ residual²/divisor."""
    norm = 0.0
    for j in range(len(search.residual)):
        search.direction[j] = search.residual[j] / search.divisors[j]
        norm += search.residual[j] * search.direction[j]
    return norm


@entry
def advance(search: Search, product: Vector, norm: float) -> tuple[float, float]:
    """Step along the direction, given A times it, and set the next one.

    Returns:
        The new norm, and how much ½·xᵀAx − bᵀx fell. Both are 0 if only rounding is left.
    """
    solution, residual, direction, divisors = search
    curvature = 0.0
    for j in range(len(residual)):
        curvature += direction[j] * product[j]
    if not (curvature > 0 and norm > 0):
        return 0.0, 0.0
    length = norm / curvature
    new_norm = 0.0
    for j in range(len(residual)):
        solution[j] += length * direction[j]
        residual[j] -= length * product[j]
        new_norm += residual[j] * residual[j] / divisors[j]
    for j in range(len(residual)):
        direction[j] = residual[j] / divisors[j] + new_norm / norm * direction[j]
    return new_norm, 0.5 * length * norm

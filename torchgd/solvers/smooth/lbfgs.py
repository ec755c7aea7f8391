"""The iteration: L-BFGS (Nocedal, 1980) with a line search, on one flat vector.

It never calls the objective. It names a point and is told the value and gradient there, so that several problems can
share each pass over the rows, and a fit can be saved between any two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from torchgd.formulas.line_search import UNBOUNDED, Trial, is_too_long, is_too_short, next_length
from torchgd.matrix.arrays import Floats, Vector, rounding_of

# Applies a first guess at the inverse Hessian to each row of its argument.
Precondition: TypeAlias = Callable[[Floats], Floats]
Saved: TypeAlias = dict[str, Any]  # a nest of numbers and arrays, as a checkpoint holds

# Both as in Nocedal and Wright (2006), sections 7.2 and 3.1.
PAIRS = 6
FLATNESS = 0.9


@dataclass
class Memory:
    """A ring of the last few steps s, and of the gradient's changes y over them.

    Attributes:
        steps, changes: (pairs, size).
        products: sᵢ·yⱼ where pair i is no newer than pair j, and otherwise 0.
        count: of the pairs that were added.
        scale: the factor that the last `solve` put on the first guess.
    """

    steps: Floats
    changes: Floats
    products: Vector
    count: int = 0
    scale: float = 1.0

    @classmethod
    def like(cls, vector: Floats) -> Self:
        steps, changes = np.zeros((2, PAIRS, len(vector)), vector.dtype)
        return cls(steps, changes, np.zeros((PAIRS, PAIRS)))

    def add(self, step: Floats, change: Floats) -> None:
        if not step @ change > 0:  # the objective is straight along the step, or only rounding is left
            return
        slot = self.count % PAIRS
        self.count += 1
        self.steps[slot] = step
        self.changes[slot] = change
        self.products[slot] = 0
        self.products[: self.count, slot] = self.steps[: self.count] @ change

    def solve(self, gradient: Floats, precondition: Precondition) -> Floats:
        """The inverse Hessian times the gradient, in the matrix form of Byrd, Nocedal and Schnabel (1994)."""
        self.scale = 1.0
        if not self.count:
            return precondition(gradient[None])[0]
        used = min(self.count, PAIRS)
        newest = (self.count - 1) % PAIRS
        steps, changes, products = self.steps[:used], self.changes[:used], self.products[:used, :used]
        try:
            inverse = np.linalg.inv(products)
        except np.linalg.LinAlgError:  # they have underflowed
            return precondition(gradient[None])[0]
        first = inverse @ (steps @ gradient)
        result, along_change = precondition(np.array([gradient - first.astype(steps.dtype) @ changes, changes[newest]]))
        # Scale the first guess so that it is right along the newest step.
        if (guessed := float(changes[newest] @ along_change)) > 0:
            self.scale = float(products[newest, newest]) / guessed
            result *= self.scale
        second = inverse.T @ (products.diagonal() * first - changes @ result)
        result += second.astype(steps.dtype) @ steps
        return result


class Move(NamedTuple):
    """A step that was taken.

    Attributes:
        gain: by how much the objective fell.
        size: half the step's squared length in the Hessian's norm, which is what it gains if it ends at the optimum.
        slope_share: how much of the first slope was left at its end.
    """

    gain: float
    size: float
    slope_share: float


@dataclass
class Iteration:
    """One problem's way down.

    Attributes:
        point, value, gradient: the best so far.
        direction, length: the next step to try is length·direction.
        refused: the shortest step from the point, along the direction, that was too long.
    """

    point: Floats
    value: float
    gradient: Floats
    direction: Floats
    memory: Memory
    length: float = 1.0
    refused: Trial = UNBOUNDED

    @classmethod
    def at(cls, point: Floats, value: float, gradient: Floats) -> Self:
        """Call `turn` before the first step."""
        return cls(point, value, gradient, np.zeros_like(point), Memory.like(point))

    @property
    def noise(self) -> float:
        """The rounding in the value."""
        return rounding_of(self.point.dtype) * abs(self.value)

    def step(self) -> Floats:
        return self.length * self.direction

    def take(self, value: float, gradient: Floats) -> Move | None:
        """Move by `step`, given what is at its end. If it is too long, shorten it instead, and return None."""
        start = Trial(0.0, 0.0, float(self.gradient @ self.direction))
        trial = Trial(self.length, value - self.value, float(gradient @ self.direction))
        if is_too_long(start, trial, self.noise):
            self.refused = trial
            self.length = next_length(start, trial)
            return None
        step = self.step()
        self.memory.add(step, gradient - self.gradient)
        self.point = self.point + step
        self.value = value
        self.gradient = gradient
        # A step that was cut back to well before the rows that refused it would only meet them again, as their
        # curvature has not been seen. So the search goes on towards them, until the slope eases.
        if self.refused.length < np.inf and is_too_short(start, trial, FLATNESS):
            self.length = next_length(trial, self.refused) - trial.length
            self.refused = Trial(self.refused.length - trial.length, self.refused.rise - trial.rise, self.refused.slope)
        else:
            self.refused = UNBOUNDED
        gain = -trial.rise
        if gain <= self.noise:  # by the trapezoid rule
            gain = max(0.0, -0.5 * (start.slope + trial.slope) * trial.length)
        size = 0.5 * (trial.slope - start.slope) * trial.length
        return Move(gain, size, slope_share=trial.slope / start.slope if start.slope else 0.0)

    def turn(self, precondition: Precondition, limit: Callable[[Floats], Floats] | None = None) -> float:
        """After a move: head for where the optimum seems to be, unless a search is under way.

        Args:
            limit: may shorten parts of that step.

        Returns:
            Newton's decrement, which is twice what the whole step would gain on a quadratic.
        """
        direction = -self.memory.solve(self.gradient, precondition)
        if self.refused.length == np.inf:
            self.direction = direction
            self.length = 1.0
            if limit and self.gradient @ (limited := limit(direction)) < 0:
                self.direction = limited
        return abs(float(self.gradient @ direction))

    def saved(self) -> Saved:
        return vars(self) | {"memory": vars(self.memory), "refused": tuple(self.refused)}

    @classmethod
    def restored(cls, saved: Saved) -> Self:
        parts: Saved = {"memory": Memory(**saved["memory"]), "refused": Trial(*saved["refused"])}
        return cls(**saved | parts)

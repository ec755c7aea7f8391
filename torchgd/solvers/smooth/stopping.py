"""When a fit is near enough: in its objective, in its weights, and in its probabilities.

`distance` says how far each problem's objective is above the optimum. The yardstick for that gap is not enough, as an
error between nearly collinear columns, or in the probabilities of a few rows, hardly shows in it. So each of those is
turned into a gap too, and the aim is the smallest of the three.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from torchgd.solvers.smooth.distance import CAUTION
from torchgd.solvers.smooth.preconditioner import Preconditioner
from torchgd.solvers.smooth.state import Problem
from torchgd.solvers.yardstick import Yardstick

FURTHEST = 1e6  # how far below the yardstick to go for the weights, which a slight penalty hardly settles


class Agenda(NamedTuple):
    """For the next pass.

    Attributes:
        going: the problems that take a step.
        ending: those of them whose objective and weights will probably then be near enough.
        is_last: whether all their probabilities will probably be so too.
    """

    going: list[Problem]
    ending: list[Problem]
    is_last: bool


class StoppingRule(NamedTuple):
    """One fit's.

    Attributes:
        yardsticks: one for each problem.
        needs_weights, needs_probabilities: whether those must be near the optimum's.
    """

    yardsticks: list[Yardstick]
    needs_weights: bool
    needs_probabilities: bool

    def with_tol(self, tol: float) -> "StoppingRule":
        return self._replace(yardsticks=[yardstick._replace(tol=tol) for yardstick in self.yardsticks])

    def agenda(self, problems: list[Problem], preconditioner: Preconditioner) -> Agenda:
        going = []
        ending = []
        is_last = True
        for problem, yardstick in zip(problems, self.yardsticks, strict=True):
            distance = problem.distance
            first_aim, final_aim = self._aims(problem, yardstick, preconditioner)
            if distance.gap <= final_aim or distance.is_stalled:
                continue
            going.append(problem)
            if distance.foreseen <= first_aim:
                ending.append(problem)
            if distance.foreseen > final_aim:
                is_last = False
        return Agenda(going, ending, is_last)

    def is_met(self, problems: list[Problem], preconditioner: Preconditioner) -> bool:
        """Whether every problem has reached its aim, and none has only stalled."""
        pairs = zip(problems, self.yardsticks, strict=True)
        return all(own.distance.gap <= self._aims(own, yardstick, preconditioner)[1] for own, yardstick in pairs)

    def has_converged(self, problems: list[Problem]) -> bool:
        """Whether the gaps are within the tolerance, which is what a fit reports."""
        pairs = zip(problems, self.yardsticks, strict=True)
        return all(own.distance.gap <= yardstick.allowed_gap(own.iteration.value) for own, yardstick in pairs)

    def relative_gap(self, problems: list[Problem]) -> float:
        pairs = zip(problems, self.yardsticks, strict=True)
        return max(yardstick.relative(own.distance.gap, own.iteration.value) for own, yardstick in pairs)

    def _aims(self, problem: Problem, yardstick: Yardstick, preconditioner: Preconditioner) -> tuple[float, float]:
        """The gap that the objective and the weights need, and the gap that the probabilities need as well."""
        aim = max(float(yardstick.wanted_gap(problem.iteration.value)), 0.0)
        if self.needs_weights:
            aim = min(aim, max(_aim_for_weights(problem, yardstick.tol, preconditioner), aim / FURTHEST))
        if not self.needs_probabilities:
            return aim, aim
        return aim, min(aim, _aim_for_probabilities(problem, yardstick.tol))


def _aim_for_weights(problem: Problem, tol: float, preconditioner: Preconditioner) -> float:
    """The gap at which they are within √tol of their length.

    Where the preconditioner knows a flat direction, an error along it shows in the next step's length. Where it may
    not, `flat_gain` says how little such an error would promise.
    """
    iteration = problem.iteration
    outputs = problem.outputs.stop - problem.outputs.start
    weights = iteration.point.reshape(outputs, -1)[:, :-1]
    step = iteration.direction.reshape(outputs, -1)[:, :-1]
    # L-BFGS scales its steps to suit the directions that it has just met. That must not hide the others.
    scale = min(iteration.memory.scale, 1.0)
    aim = CAUTION * tol * scale * preconditioner.flat_gain(weights, problem.outputs)
    squared_weights = float(np.vecdot(weights, weights).sum())
    squared_step = float(np.vecdot(step, step).sum())
    if squared_step:
        aim = min(aim, tol * problem.distance.promised * scale**2 * squared_weights / squared_step)
    return aim


def _aim_for_probabilities(problem: Problem, tol: float) -> float:
    """The gap at which they are within √tol/2."""
    sensitivity = problem.distance.coming_sensitivity
    return CAUTION * tol / 4 / sensitivity if sensitivity else inf

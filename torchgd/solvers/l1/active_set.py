"""Minimise a quadratic with an elastic-net penalty, given its Gram matrix.

Sweeps of coordinate descent find which weights are not zero, and their signs. On that support the problem is a linear
system, which Newton's step solves exactly, dropping each weight that reaches zero on the way (Osborne, Presnell and
Turlach, 2000). The system's Cholesky factor is updated as weights come and go, and serves the next penalty too.

Sweeps alone are quicker if the columns are nearly independent. So the factor is brought up to date only when the
sweeps have cost as much as that will, which takes at most twice as long as the better of the two.
"""

from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import inner_product
from torchgd.runtime.jit.loops import entry, inner
from torchgd.solvers.l1.optimality import Iterates, PathGoal, Terms, axis_gain, axis_minimum, value_and_gap

MOST_SWEEPS = 1000  # in one call. The caller measures the gap, and calls again
# This share of the diagonal is added to it: more than the factor's rounding. Where the support's columns depend on each
# other, Newton's step is then a long one that leaves the fit as it is, until a weight reaches zero.
DAMPING = 1e-11


class Factor(NamedTuple):
    """RᵀR = G + ridge·I, for the first `size` of the `members`. The last two fields hold one number each."""

    R: Vector  # upper triangular
    members: Indices
    is_member: Indices
    size: Indices
    ridge: Vector


class ActiveSetState(NamedTuple):
    """Its arrays have room for more features than are in use."""

    gram: Vector
    lengths: Vector
    factor: Factor
    scratch: Vector


def _empty_state(room: int) -> ActiveSetState:
    factor = Factor(
        R=np.empty((room, room)),
        members=np.empty(room, np.int64),
        is_member=np.zeros(room, np.int64),
        size=np.zeros(1, np.int64),
        ridge=np.zeros(1),
    )
    return ActiveSetState(np.empty((room, room)), np.empty(room), factor, np.empty((4, room)))


@inner
def _add_multiple(target: Vector, factor: float, source: Vector) -> None:
    for j in range(len(target)):
        target[j] += factor * source[j]


@inner
def _solve_lower(R: Vector, x: Vector) -> None:
    """x = R⁻ᵀx"""
    for i in range(len(x)):
        x[i] /= R[i, i]
        _add_multiple(x[i + 1 :], -x[i], R[i, i + 1 : len(x)])


@inner
def _solve_upper(R: Vector, x: Vector) -> None:
    """x = R⁻¹x"""
    for i in range(len(x) - 1, -1, -1):
        x[i] = (x[i] - inner_product(R[i, i + 1 : len(x)], x[i + 1 :])) / R[i, i]


@inner
def _add_member(factor: Factor, gram: Vector, feature: int, scratch: Vector) -> None:
    """A column whose pivot is lost in rounding stays out, and is left to the sweeps."""
    size = factor.size[0]
    column = scratch[:size]
    for i in range(size):
        column[i] = gram[feature, factor.members[i]]
    _solve_lower(factor.R, column)
    damping = DAMPING * gram[feature, feature]
    pivot = gram[feature, feature] + factor.ridge[0] + damping - inner_product(column, column)
    if pivot > damping / 2:
        for i in range(size):
            factor.R[i, size] = column[i]
        factor.R[size, size] = np.sqrt(pivot)
        factor.members[size] = feature
        factor.is_member[feature] = 1
        factor.size[0] = size + 1


@inner
def _drop_member(factor: Factor, place: int, scratch: Vector) -> None:
    """Delete a column of R, and rotate its row into the rows below (Givens)."""
    R, size = factor.R, factor.size[0] - 1
    factor.is_member[factor.members[place]] = 0
    factor.size[0] = size
    for i in range(place + 1):
        row = R[i, place : size + 1]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for j in range(place, size):
        scratch[j] = R[place, j]
    for i in range(place, size):
        factor.members[i] = factor.members[i + 1]
        new, old, spare = R[i, i:size], R[i + 1, i + 1 : size + 1], scratch[i:size]
        length = np.sqrt(old[0] * old[0] + spare[0] * spare[0])
        cosine, sine = old[0] / length, spare[0] / length
        for j in range(len(new)):
            new[j] = cosine * old[j] + sine * spare[j]
            spare[j] = cosine * spare[j] - sine * old[j]


@inner
def _update_work(factor: Factor, w: Vector) -> float:
    """About the multiply-adds that would bring the factor to the support of w."""
    support = changes = 0
    for j in range(len(w)):
        if w[j] != 0:
            support += 1
        if (w[j] != 0) != (factor.is_member[j] != 0):
            changes += 1
    return changes * support * support / 6


@inner
def _newton_step(factor: Factor, gram: Vector, w: Vector, gradient: Vector, penalty: Terms, scratch: Vector) -> None:
    """Put in `scratch[0]` the best weights with the signs of w. One that reaches zero on the way stays there."""
    target, slopes, step, spare = scratch[0], scratch[1], scratch[2], scratch[3]
    for place in range(factor.size[0] - 1, -1, -1):
        if w[factor.members[place]] == 0:
            _drop_member(factor, place, spare)
    for j in range(len(w)):
        target[j] = w[j]
        slopes[j] = gradient[j] + penalty.l2 * w[j] + (penalty.l1 if w[j] > 0 else -penalty.l1)
        if w[j] != 0 and not factor.is_member[j]:
            _add_member(factor, gram, j, spare)

    left = 1.0  # the share of the first slopes that the steps so far have left
    while True:
        members = factor.members[: factor.size[0]]
        for i in range(len(members)):
            step[i] = -left * slopes[members[i]]
        _solve_lower(factor.R, step[: len(members)])
        _solve_upper(factor.R, step[: len(members)])
        length, blocking = 1.0, -1
        for i in range(len(members)):
            sign = 1.0 if w[members[i]] > 0 else -1.0
            if sign * (target[members[i]] + length * step[i]) < 0:
                length, blocking = max(-target[members[i]] / step[i], 0.0), i
        for i in range(len(members)):
            target[members[i]] += length * step[i]
        if blocking < 0:
            return
        target[members[blocking]] = 0.0
        _drop_member(factor, blocking, spare)
        left *= 1 - length


@inner
def _move(gram: Vector, w: Vector, gradient: Vector, feature: int, new: float) -> float:
    """Set one weight, and keep the gradient up to date. Returns the loss's change."""
    step = new - w[feature]
    change = step * (gradient[feature] + 0.5 * gram[feature, feature] * step)
    _add_multiple(gradient, step, gram[feature])
    w[feature] = new
    return change


@inner
def _minimise(
    state: ActiveSetState, w: Vector, gradient: Vector, loss: float, penalty: Terms, tolerance: float, share: float
) -> float:
    """Move w, and the loss's gradient with it. Returns the new loss."""
    gram, lengths, factor, scratch = state
    if factor.ridge[0] != penalty.l2:
        factor.ridge[0] = penalty.l2
        factor.size[0] = 0
        factor.is_member[:] = 0
    work = total_gain = 0.0
    for _ in range(MOST_SWEEPS):
        if work >= _update_work(factor, w):
            work = 0.0
            _newton_step(factor, gram, w, gradient, penalty, scratch)
            target = scratch[0]
            for j in range(len(w)):
                if target[j] != w[j]:
                    total_gain += axis_gain(w[j], target[j], gradient[j], gram[j, j], penalty)
                    loss += _move(gram, w, gradient, j, target[j])
        if value_and_gap(w, gradient, lengths, loss, penalty)[1] <= tolerance:
            break
        gain, moves = 0.0, 0
        for j in range(len(w)):
            new = axis_minimum(w[j], gradient[j], gram[j, j], penalty) if gram[j, j] > 0 else 0.0
            if new != w[j]:
                gain += axis_gain(w[j], new, gradient[j], gram[j, j], penalty)
                loss += _move(gram, w, gradient, j, new)
                moves += 1
        work += moves * len(w)
        total_gain += gain
        if moves == 0 or (share > 0 and gain <= share * total_gain):
            break
    return max(loss, 0.0)


@entry
def _follow(state: ActiveSetState, w: Vector, gradient: Vector, loss: float, goal: PathGoal, found: Iterates) -> None:
    for k in range(len(goal.strengths)):
        penalty = Terms(goal.strengths[k] * goal.penalty.l1, goal.strengths[k] * goal.penalty.l2, goal.penalty.positive)
        loss = _minimise(state, w, gradient, loss, penalty, goal.tolerances[k], goal.share)
        found.losses[k] = loss
        for j in range(len(w)):
            found.weights[k, j] = w[j]
            found.gradients[k, j] = gradient[j]


class ActiveSet:
    """The quadratic whose matrix is `gram`.

    Args:
        room: the most features that it may be extended to, if more than it has.
    """

    def __init__(self, gram: Vector, room: int = 0) -> None:
        self._state = _empty_state(max(room, len(gram)))
        self._size = 0
        self.extend(gram)

    @property
    def lengths(self) -> Vector:
        """Of the columns."""
        return self._state.lengths[: self._size]

    def extend(self, rows: Vector) -> None:
        """Add features, given their rows of the new matrix."""
        old, new = self._size, self._size + len(rows)
        self._state.gram[old:new, :new] = rows
        self._state.gram[:old, old:new] = rows[:, :old].T
        self._state.lengths[old:new] = np.sqrt(np.maximum(rows.diagonal(old), 0))
        self._size = new

    def minimise(self, w: Vector, gradient: Vector, loss: float, goal: PathGoal) -> Iterates:
        """From these weights, where the loss has this gradient and value."""
        count = len(goal.strengths)
        found = Iterates(np.empty((count, len(w))), np.empty((count, len(w))), np.empty(count))
        _follow(self._state, w.copy(), gradient.copy(), float(loss), goal, found)
        return found

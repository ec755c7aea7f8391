"""Dual coordinate ascent: improve one row's coefficients a at a time, keeping w = Σ a·x.

See Hsieh et al. (2008) for the SVM, and Shalev-Shwartz and Zhang (2013) for any loss. The passes that it needs grow
with C times a row's squared length, and not with the number of features or their correlation.

The constraint Σa = 0 is met by the method of multipliers, with the bias as the multiplier: ρ joins each row's
curvature, as a constant column would, and b += ρΣa before each pass.

Rows are taken as x − centre, which shortens them and so lengthens the steps. To keep sparse rows sparse, a round only
adds up the steps, as `moved`, and takes moved·centre from w at its end.
"""

from math import inf, log
from typing import NamedTuple

import numpy as np

from torchgd.formulas.losses import LOGISTIC, SOFTMAX
from torchgd.matrix.arrays import Indices, Vector, Weights
from torchgd.matrix.design import Design
from torchgd.runtime.jit.compiler import call
from torchgd.runtime.jit.loops import address, bits, entry, inner
from torchgd.runtime.jit.records import words
from torchgd.solvers.dual.kernels import SWEEP, Form, SweepRecord, sweep
from torchgd.solvers.dual.state import (
    DualState,
    Fields,
    bound_above,
    bound_below,
    kernel_address,
    set_scores,
    set_to_slopes,
)
from torchgd.solvers.yardstick import Yardstick

RHO = 0.05  # of the rows' mean squared length, so that it shortens the steps by about that share
ROW_COST = 20  # visiting a row takes as long as this many entries
ROUND_PASSES = 4  # the work after which a round ends. The bounds at its end cost about one more
ROUND_GAIN = 0.005  # the share of the gap at which it ends too, as rows that it dropped may be back at the margin
NEAR_MARGIN = 0.1  # rows within this of the margin, on top of the last clearance, are taken up again by a new round
REVISITED = 0.3  # the share of the rows' mean gap above which a row is visited again
ROW_GAP = 8e-4  # by Pinsker's inequality, 0.02 between two probabilities
CHEAP_ASCENT = 1 << 20  # entries visited, about a millisecond, during which a fit aims for the optimum itself
# About what Newton's method or L-BFGS needs: for a smooth loss on more rows than features, and on any other problem.
TALL_PASSES, OTHER_PASSES = 80, 200
CALL_WORK = 1 << 28  # entries visited, after which a compiled call returns, so that Ctrl-C is seen


class Sweeps(NamedTuple):
    """Ascent's own memory."""

    order: Indices  # the rows to visit
    gaps: Vector  # of the rows in the order, as the last pass found them. A loss with a margin has none
    moved: Vector
    centre: Vector
    numbers: Fields  # a `kernels.SWEEP`
    kernel: int  # the address of `kernels.sweep`
    record: Indices  # a `kernels.SweepRecord`


def pass_work(design: Design) -> float:
    return float(design.entries + ROW_COST * design.rows + design.features)


@inner
def _shuffle(rows: Indices, numbers: Fields) -> None:
    """Fisher and Yates's, with Knuth's 64-bit linear congruential generator."""
    seed = numbers.seed
    for k in range(len(rows) - 1, 0, -1):
        seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = np.int64((seed >> np.uint64(32)) * np.uint64(k + 1) >> np.uint64(32))
        rows[k], rows[other] = rows[other], rows[k]
    numbers.seed = seed


@inner
def _list_rows(state: DualState, sweeps: Sweeps, limit: float) -> None:
    """Leave out the rows without weight, and those at a bound that are too far from the margin to leave it soon."""
    numbers = sweeps.numbers
    numbers.clearance += NEAR_MARGIN
    count = 0
    for row in range(len(state.weights)):
        settled = False
        if state.has_margin:
            alpha = abs(state.coefficients[row])
            shortfall = 1 - state.targets[row] * state.scores[row]
            bound = limit * state.weights[row] if shortfall > 0 else 0.0
            settled = alpha == bound and abs(shortfall) > numbers.clearance
        if state.weights[row] > 0 and not settled:
            sweeps.order[count] = row
            count += 1
    numbers.count = count


@inner
def _sweep(state: DualState, sweeps: Sweeps) -> None:
    numbers, progress = sweeps.numbers, state.progress
    _shuffle(sweeps.order[: int(numbers.count)], numbers)
    progress.work += 1 + ROW_COST * numbers.count
    call(sweeps.kernel, (address(state.record), address(sweeps.record), bits(progress.C)))
    progress.work += numbers.entries


@inner
def _revisit(state: DualState, sweeps: Sweeps) -> None:
    """Pass again over the rows whose gaps are large, until none is, or that has cost as much as a whole pass."""
    numbers, order = sweeps.numbers, sweeps.order
    listed = numbers.count
    threshold = REVISITED * numbers.gap / listed
    visits = 0
    while True:
        count = 0
        for place in range(int(numbers.count)):
            if sweeps.gaps[place] > threshold:
                order[count], order[place] = order[place], order[count]
                count += 1
        visits += count
        if count == 0 or visits > listed:
            break
        numbers.count = count
        _sweep(state, sweeps)
    numbers.count = listed


@entry
def _ascend(state: DualState, sweeps: Sweeps, limit: float, target: float, row_target: float, budget: float) -> None:
    """Pass over the rows, and then take new bounds.

    The passes end once the rows' gaps are down to `target` in all and `row_target` each, or the work reaches `budget`.
    """
    numbers, progress, width = sweeps.numbers, state.progress, len(state.bias)
    _list_rows(state, sweeps, limit)
    sweeps.moved[:] = 0.0
    known_gap = progress.primal - progress.dual
    while True:
        for output in range(width):
            state.bias[output] += numbers.rho * state.imbalance[output]
        _sweep(state, sweeps)
        if state.has_margin:
            known_gap = known_gap if known_gap < inf else numbers.gap
            target = max(target, ROUND_GAIN * known_gap)
        if (numbers.gap <= target and numbers.largest_gap <= row_target) or progress.work >= budget:
            break
        if not state.has_margin:
            _revisit(state, sweeps)
    for feature in range(len(sweeps.centre)):
        for output in range(width):
            state.w[feature * width + output] -= sweeps.moved[output] * sweeps.centre[feature]
    set_scores(state)
    bound_above(state)
    bound_below(state)


@entry
def _judge_start(state: DualState) -> None:
    set_scores(state)
    bound_above(state)
    set_to_slopes(state)
    bound_below(state)


class Ascent:
    """Improves a state in rounds, each of some passes over the rows and then new bounds."""

    def __init__(self, form: Form, design: Design, state: DualState, seed: int) -> None:
        self._state = state
        self._design = design
        self._gives_probabilities = form.loss in (LOGISTIC, SOFTMAX)
        self._is_smooth = form.loss.curvature is not None
        self._pass_work = pass_work(design)
        self._gaps: list[tuple[float, float]] = []  # the work and the gap after each round
        numbers = np.zeros(1, SWEEP)
        numbers["rho"] = RHO * (design.spread.sum() or 1.0) if design.intercept else 0.0
        numbers["centre_norm"] = design.centre @ design.centre
        numbers["seed"] = seed
        order = np.empty(design.rows, np.int64)
        gaps = np.empty(0 if state.has_margin else design.rows)
        moved = np.zeros(form.width)
        record = np.array(words(SweepRecord(order, design.lengths, design.along_centre, gaps, moved, numbers)))
        self._sweeps = Sweeps(order, gaps, moved, design.centre, numbers[0], kernel_address(sweep, form), record)

    def start_from(self, start: Weights) -> None:
        """Take a model's bounds, and the coefficients that it implies, as far as those give its weights back."""
        state = self._state
        weights, bias = self._design.as_prepared(*start)
        lines = state.w.reshape(-1, len(state.bias))
        lines[:, : len(bias)] = weights.T
        state.bias[: len(bias)] = bias
        _judge_start(state)

        norm = state.combined @ state.combined
        share = np.clip(state.combined @ state.w / norm, 0, 1) if norm > 0 else 0.0
        coefficients = state.coefficients.reshape(-1, len(state.bias))
        classes = state.targets if len(bias) > 1 else state.coefficients > 0
        coefficients *= share * state.factors[classes.astype(int), None]
        state.bias[:] += self._design.centre @ lines  # the centre keeps its scores
        state.w[:] = share * state.combined
        state.bias[:] -= self._design.centre @ lines

    def take_round(self, yardstick: Yardstick, limit: float = inf) -> None:
        """The limit is an SVM's, on the α of a row of weight 1."""
        state, progress = self._state, self._state.progress
        primal, work = float(progress["primal"]), float(progress["work"])
        if not work:
            self._gaps.clear()
        target = 0.5 * yardstick.allowed_gap(primal) if primal < inf else 0.0
        budget = min(ROUND_PASSES * self._pass_work, CALL_WORK / len(state.bias))
        _ascend(state, self._sweeps, limit, target, self._row_target(yardstick), work + budget)
        progress["work"] += self._pass_work
        self._gaps.append((progress["work"], progress["primal"] - progress["dual"]))

    def _row_target(self, yardstick: Yardstick) -> float:
        return max(yardstick.tol, ROW_GAP) if self._gives_probabilities else inf

    def has_stragglers(self, yardstick: Yardstick) -> bool:
        """Whether the last pass found a row whose probabilities are still moving, which a small total gap can hide."""
        return bool(self._sweeps.numbers["largest_gap"] > self._row_target(yardstick))

    def is_slow(self, yardstick: Yardstick) -> bool:
        """Whether a method that uses the curvature would probably finish sooner."""
        is_tall = self._design.rows > self._design.features
        return self._passes_to_go(yardstick) > (TALL_PASSES if is_tall and self._is_smooth else OTHER_PASSES)

    def _passes_to_go(self, yardstick: Yardstick) -> float:
        """At the pace of the later half of the rounds; 0 while there are too few of them to tell."""
        if len(self._gaps) < 3:
            return 0.0
        work, gap = self._gaps[-1]
        earlier_work, earlier_gap = self._gaps[(len(self._gaps) - 1) // 2]
        # The primal value of the early rounds is erratic, and the dual one is the better guide to the optimum.
        wanted = yardstick.allowed_gap(float(self._state.progress["dual"]))
        if gap <= wanted:
            return 0.0
        if not (wanted > 0 and gap < earlier_gap < inf):
            return inf
        return (work - earlier_work) / self._pass_work * log(gap / wanted) / log(earlier_gap / gap)

"""The dual solvers' loops over the rows, with a loss's formulas traced into them.

A *line* holds one row's or one feature's numbers for all the outputs that the loss ties. It is a scalar for a loss
that ties none, and otherwise one vector, padded with outputs that have no probability.
"""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from torchgd.formulas.duality import ascent_step, over_outputs, row_gap
from torchgd.formulas.losses import Loss
from torchgd.matrix.row_kernels import Addresses, Row, cases, read
from torchgd.runtime.jit.records import Doubles, Integers, Reals, Word
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, when

SCORE, TOTAL_LOSS, COMBINE, SET_TO_SLOPES = range(4)
HARD_C = 1e150  # stands for an infinite C, whose products with zero would be NaN
ROWS_AHEAD = 3  # a row's entries are asked for this many visits early, and where they lie twice as many

# What a sweep reads and what it leaves, besides arrays.
SWEEP = np.dtype(
    [
        ("rho", float),  # the weight of the penalty on Σa
        ("centre_norm", float),
        ("clearance", float),  # a row at a bound is dropped from the order if it is this far from the margin
        ("count", float),  # of the rows in the order
        ("gap", float),  # the sum of the rows' shares, each as it was visited
        ("largest_gap", float),  # of one row, over its price
        ("entries", float),  # read, and then read again to be added
        ("seed", np.uint64),
    ],
)


class Form(NamedTuple):
    """What a kernel is compiled for."""

    loss: Loss
    width: int  # of a line
    precision: np.dtype  # of w
    dtype: np.dtype  # of X
    dense: bool


class StateRecord(NamedTuple):
    """Where X and the arrays of `state.DualState` lie."""

    matrix: Word
    rows: Word
    targets: Doubles
    weights: Doubles
    scores: Doubles
    coefficients: Doubles
    w: Reals
    bias: Doubles
    imbalance: Doubles
    combined: Doubles
    factors: Doubles


class SweepRecord(NamedTuple):
    """Where the arrays of `ascent.Sweeps` lie."""

    order: Integers
    lengths: Doubles
    along_centre: Doubles
    gaps: Doubles
    moved: Doubles
    numbers: Doubles  # a `SWEEP`


def _line(form: Form, array: Pointer, index: Value | int = 0) -> Value:
    return read(array + index * form.width, form.width)


def _targets(form: Form, state: StateRecord, row: Value) -> Value:
    if not form.loss.tied:
        return state.targets[row]
    outputs = row.like(0).counting(form.width).to(np.float64)
    return (outputs == state.targets[row]).choose(1.0, -1.0)


def _balancing_factor(form: Form, state: StateRecord, row: Value) -> Value:
    """That of the row's class. With one output, the sign of the coefficient tells the two apart."""
    group = state.targets[row] if form.loss.tied else state.coefficients[row] > 0
    return state.factors[group.to(np.int64)]


def measure(form: Form, address: Value, operation: Value, C_bits: Value) -> Value:
    """One pass over the rows, in their own order.

    SCORE sets the scores from w and the bias, and TOTAL_LOSS returns their Σ weight·loss. COMBINE adds the rows to
    `combined`, times their balanced coefficients, and returns the conjugates' part of the dual. SET_TO_SLOPES sets the
    coefficients to what they would be if the scores were the optimum's.
    """
    loss, state = form.loss, address.read(StateRecord, dtype=form.precision)
    assert loss.conjugate
    X = state.matrix.read(Addresses)
    C = C_bits.view(np.float64).at_most(HARD_C)
    total = Variable(address.zeros(np.float64))
    for case in cases(operation, (SCORE, TOTAL_LOSS, COMBINE, SET_TO_SLOPES)):
        for row in loop(0, state.rows):
            entries = Row(form.dtype, form.dense, X, row)
            if case == SCORE:
                state.scores[row * form.width] = entries.dot(state.w, form.width) + _line(form, state.bias)
                continue
            weight = state.weights[row]
            with when(weight > 0):
                y = _targets(form, state, row)
                if case == TOTAL_LOSS:
                    total.add(weight * over_outputs(loss, loss.value(_line(form, state.scores, row), y)))
                elif case == SET_TO_SLOPES:
                    state.coefficients[row * form.width] = -C * weight * loss.slope(_line(form, state.scores, row), y)
                else:
                    a = _line(form, state.coefficients, row) * _balancing_factor(form, state, row)
                    total.add(-C * weight * over_outputs(loss, loss.conjugate(a * (-1 / (C * weight)), y)))
                    with when(a != 0) if loss.margin else nullcontext():
                        entries.add_to(state.combined, a)
    return total.value


def _prefetch(form: Form, state: StateRecord, arrays: SweepRecord, X: Addresses, near: Value, far: Value) -> None:
    for array in (state.targets, state.weights, arrays.lengths, arrays.along_centre):
        (array + far).prefetch()
    (state.coefficients + far * form.width).prefetch(count=form.width)
    if not form.dense:
        (X.starts.pointer(np.int64) + far).prefetch()
        (X.stops.pointer(np.int64) + far).prefetch()
    Row(form.dtype, form.dense, X, near).prefetch()


def sweep(form: Form, state_address: Value, address: Value, C_bits: Value) -> None:
    """Take a step for each row in the order. `ascent` explains the bookkeeping for the centre and for the bias."""
    loss, state, arrays = form.loss, state_address.read(StateRecord, dtype=form.precision), address.read(SweepRecord)
    X = state.matrix.read(Addresses)
    C = C_bits.view(np.float64).at_most(HARD_C)
    fields = {name: arrays.numbers + place for place, name in enumerate(SWEEP.names or ())}
    rho, centre_norm, clearance = (fields[name][0] for name in ("rho", "centre_norm", "clearance"))
    count = fields["count"][0].to(np.int64)

    kept, visited = (Variable(count.like(0)) for _ in range(2))
    gap, largest_gap, steps, squared_moves = (Variable(rho.like(0)) for _ in range(4))
    for place in loop(0, count):
        near, far = (arrays.order[(place + ahead).at_most(count - 1)] for ahead in (ROWS_AHEAD, 2 * ROWS_AHEAD))
        _prefetch(form, state, arrays, X, near, far)
        row = arrays.order[place]
        entries = Row(form.dtype, form.dense, X, row)
        along_centre, length = arrays.along_centre[row], arrays.lengths[row]
        # Rounding must not make the centred length zero or less.
        curvature = (length - 2 * along_centre + centre_norm + rho).maximum(1e-12 * length + 1e-100)
        price = C * state.weights[row]
        z = entries.dot(state.w, form.width) + (_line(form, state.bias) - _line(form, arrays.moved) * along_centre)
        y = _targets(form, state, row)
        a = _line(form, state.coefficients, row)
        better = ascent_step(loss, a, z, y, price, curvature)
        change = better - a
        visited.add(entries.length)
        own_gap = row_gap(loss, a, z, y, price)
        if not loss.margin:
            arrays.gaps[place] = own_gap
            largest_gap.set(largest_gap.value.maximum(own_gap / price))
        with when(change != 0) if loss.margin else nullcontext():
            state.coefficients[row * form.width] = better
            state.bias.add(change * (centre_norm - along_centre + rho))
            arrays.moved.add(change)
            state.imbalance.add(change)
            gap.add(own_gap)
            entries.add_to(state.w, change)
            visited.add(entries.length)
            if loss.margin:
                steps.add(1)
                squared_moves.add((change * curvature) ** 2)
        if loss.margin:
            arrays.order[kept.value] = row
            kept.add(((change != 0) | (abs(loss.margin - y * z) <= clearance)).to(np.int64))

    fields["gap"][0] = gap.value
    fields["largest_gap"][0] = largest_gap.value
    fields["entries"][0] = visited.value
    if loss.margin:
        fields["count"][0] = kept.value
        # Twice the usual change in a score, so that few of the rows that are dropped will come back to the margin.
        fields["clearance"][0] = 2 * (squared_moves.value / steps.value.maximum(rho.like(1))).sqrt()

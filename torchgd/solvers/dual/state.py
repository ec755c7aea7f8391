"""A linear model in the making, its dual coefficients, and the bounds on the optimum that they give.

Values here are ½‖w‖² + C Σ weight·loss. Arrays that have a line for each row or feature (see `kernels`) are flat.
"""

from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from torchgd.formulas.duality import hard_objective, soft_objective
from torchgd.formulas.losses import Loss
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import assign, inner_product
from torchgd.matrix.design import Design
from torchgd.matrix.row_kernels import LANES
from torchgd.matrix.sparse_block import aligned_zeros
from torchgd.runtime.jit.compiler import call, traced_kernel
from torchgd.runtime.jit.loops import address, bits, inner
from torchgd.runtime.jit.records import words
from torchgd.runtime.jit.simd import Value
from torchgd.solvers.dual.kernels import COMBINE, SCORE, SET_TO_SLOPES, TOTAL_LOSS, Form, StateRecord, measure
from torchgd.solvers.yardstick import Yardstick

Fields: TypeAlias = Any  # a structured scalar: Python indexes it by name, and compiled code reads its attributes

NO_CHANCE = -1e30  # the bias of the outputs that pad a line

# Compiled code changes these in place.
PROGRESS = np.dtype(
    [
        ("C", float),
        ("primal", float),  # the lowest so far
        ("dual", float),  # the highest so far
        ("hull_distance", float),  # between the classes, in standard deviations: no hard margin can be wider
        ("work", float),  # entries visited
    ],
)


class DualState(NamedTuple):
    """Its arrays are changed in place, as the kernels hold their addresses."""

    targets: Vector  # each row's target, or under a loss that ties the outputs, its class
    weights: Vector  # a factor on each row's C
    scores: Vector
    coefficients: Vector
    best_coefficients: Vector  # those that gave the dual bound. Only a loss with a margin keeps them
    w: Vector  # with `best_w`, in the form's precision
    best_w: Vector
    combined: Vector  # Σ a·x, of the balanced coefficients
    bias: Vector
    best_bias: Vector
    imbalance: Vector  # Σa
    flows: Vector  # (classes, classes), for `_balance`
    factors: Vector  # on each class's coefficients, which balance them
    spread: Vector  # of each feature
    intercept: bool
    has_margin: bool
    progress: Fields  # a `PROGRESS`
    kernel: int  # the address of `kernels.measure`
    record: Indices  # a `kernels.StateRecord`


def form_of(loss: Loss, design: Design, outputs: int, precision: DTypeLike = np.float64) -> Form:
    width = LANES * -(-outputs // LANES) if loss.tied else 1
    return Form(loss, width, np.dtype(precision), np.dtype(f"f{design.matrix.itemsize}"), design.matrix.dense)


@cache
def kernel_address(function: Callable[..., Value | None], form: Form) -> int:
    """Each output's solver asks, and `traced_kernel` takes as long to find it as a small step does."""
    return traced_kernel(function, form).address


def new_state(form: Form, design: Design, targets: Vector, weights: Vector, bias: Vector) -> DualState:
    """With coefficients and weights of zero, and this bias for each output. `set_C` comes next."""
    classes = max(len(bias), 2)
    padded_bias = np.full(form.width, NO_CHANCE)
    padded_bias[: len(bias)] = bias
    arrays = {
        "targets": np.ascontiguousarray(targets, float),
        "weights": np.require(weights, float, ["C", "W"]),
        "scores": np.zeros(design.rows * form.width),
        "coefficients": np.zeros(design.rows * form.width),
        "w": aligned_zeros((design.features, form.width), form.precision).ravel(),
        "combined": aligned_zeros((design.features, form.width), np.dtype(float)).ravel(),
        "bias": padded_bias,
        "imbalance": np.zeros(form.width),
        "factors": np.ones(classes),
    }
    has_margin = form.loss.margin is not None
    return DualState(
        **arrays,
        best_coefficients=np.zeros(design.rows if has_margin else 0),
        best_w=np.zeros(design.features * form.width, form.precision),
        best_bias=padded_bias.copy(),
        flows=np.zeros((classes, classes)),
        spread=design.spread,
        intercept=bool(design.intercept),
        has_margin=has_margin,
        progress=np.zeros(1, PROGRESS)[0],
        kernel=kernel_address(measure, form),
        record=np.array(words(StateRecord(design.matrix.addresses, design.rows, **arrays))),
    )


def set_C(state: DualState, C: float) -> None:
    """Forget the bounds and the work. If C has grown, the coefficients are still feasible."""
    progress = state.progress
    progress["C"] = C
    progress["primal"] = np.inf
    progress["dual"] = 0.0
    progress["hull_distance"] = np.inf
    progress["work"] = 0.0


@inner
def _measure(state: DualState, operation: int) -> float:
    return call(state.kernel, (address(state.record), operation, bits(state.progress.C)))


@inner
def set_scores(state: DualState) -> None:
    _measure(state, SCORE)


@inner
def set_to_slopes(state: DualState) -> None:
    """Take the coefficients that the scores imply."""
    _measure(state, SET_TO_SLOPES)


@inner
def bound_above(state: DualState) -> None:
    """Keep w and b, or the multiple of them that has no loss, if by the scores that is the best model so far."""
    norm = 0.0
    for j in range(len(state.w)):
        norm += np.float64(state.w[j]) ** 2
    primal = soft_objective(norm, _measure(state, TOTAL_LOSS), state.progress.C)
    factor = 1.0
    if state.has_margin:
        lowest = np.inf
        for row in range(len(state.scores)):
            if state.weights[row] > 0:
                lowest = min(lowest, state.targets[row] * state.scores[row])
            if lowest <= 0:
                break
        if hard_objective(norm, lowest) < primal:
            primal = hard_objective(norm, lowest)
            factor = (1 + 1e-14) / lowest  # or rounding could leave a margin just under 1, which a huge C magnifies
    if primal <= state.progress.primal * (1 + 1e-15):  # at a tie, the later iterate is the closer
        state.progress.primal = primal
        assign(state.best_w, state.w, factor)
        assign(state.best_bias, state.bias, factor)


@inner
def _balance(state: DualState) -> None:
    """Find a factor of at most 1 for each class's coefficients, so that Σa = 0 for every output.

    A row's coefficient for its own class is what it takes from the others. Summed by class, those are the flows of a
    Markov chain, and the factors are its stationary distribution. Of two classes, the heavier is scaled down. The
    elimination is that of Grassmann, Taksar and Heyman, which subtracts nothing and so loses no digits.
    """
    flows, factors = state.flows, state.factors
    width, classes = len(state.bias), len(factors)
    flows[:] = 1e-150  # so that a class without any coefficients divides nothing by zero
    if width == 1:
        positive, negative = 0.0, 0.0
        for a in state.coefficients:
            positive += max(a, 0.0)
            negative += max(-a, 0.0)
        flows[1, 0] += positive
        flows[0, 1] += negative
    else:
        for row in range(len(state.targets)):
            own = int(state.targets[row])
            for other in range(classes):
                flows[own, other] -= state.coefficients[row * width + other]
    for last in range(classes - 1, 0, -1):
        outflow = 0.0
        for other in range(last):
            outflow += flows[last, other]
        for own in range(last):
            flows[own, last] /= outflow
            for other in range(last):
                flows[own, other] += flows[own, last] * flows[last, other]
    factors[0] = largest = 1.0
    for own in range(1, classes):
        factors[own] = 0.0
        for other in range(own):
            factors[own] += factors[other] * flows[other, own]
        largest = max(largest, factors[own])
    for own in range(classes):
        factors[own] /= largest


@inner
def bound_below(state: DualState) -> None:
    """Make the coefficients feasible, in a copy, and keep their dual value if it is the best so far."""
    progress, combined = state.progress, state.combined
    if state.intercept:
        _balance(state)
    combined[:] = 0.0
    total = _measure(state, COMBINE)
    if np.isinf(progress.C) and total > 0:  # then the total is Σα
        distance = 0.0
        for j in range(len(combined)):
            if state.spread[j] > 0:
                distance += combined[j] * combined[j] / state.spread[j]
        progress.hull_distance = min(progress.hull_distance, 2 * np.sqrt(distance) / total)
    dual = total - 0.5 * inner_product(combined, combined)
    if dual >= progress.dual:
        progress.dual = dual
        for row in range(len(state.best_coefficients)):
            a = state.coefficients[row]
            state.best_coefficients[row] = a * state.factors[1 if a > 0 else 0]


def for_weights(yardstick: Yardstick, state: DualState) -> Yardstick:
    """The yardstick, made stricter if that is needed to bring the weights within about √tol of their length.

    Between nearly collinear columns an error shows only in the penalty, which may be a small part of the objective.
    The gap is then about the error's squared length.
    """
    primal = float(state.progress["primal"])
    allowed = yardstick.allowed_gap(primal) if primal < inf else 0.0
    needed = yardstick.tol * float(state.best_w @ state.best_w)
    return yardstick._replace(tol=yardstick.tol * needed / allowed) if needed < allowed else yardstick


def is_near(primal: float, dual: float, yardstick: Yardstick) -> bool:
    """Whether the bounds meet the yardstick, which must be in their units."""
    return primal < inf and primal - dual <= yardstick.allowed_gap(primal)

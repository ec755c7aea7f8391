"""Traced loops that apply a hidden layer's activation, forwards and backwards."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.records import RowBlock
from torchgd.formulas.activations import Activation
from torchgd.formulas.operations import evaluate
from torchgd.runtime.jit.records import Doubles, Reals, Word
from torchgd.runtime.jit.simd import Value, Variable, loop, register_lanes


class Units(NamedTuple):
    """A part's share of a hidden layer's units, with a row of `scores` and of `values` for each row of a block."""

    count: Word
    scores: Reals  # then the activation's slopes, and then the loss's slopes with respect to the scores
    scores_pitch: Word
    values: Reals  # the next layer's inputs, and then the loss's slopes with respect to those
    values_pitch: Word
    scale: Doubles  # as in `Layer`
    bias: Reals
    bias_gradient: Reals


def _vectors(units: Units, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Each vector's first unit, and which of its lanes are units. The others' weights may be anything, even NaN."""
    for unit in loop(0, units.count, lanes):
        yield unit, unit.counting(lanes) < units.count


def activate(activation: Activation, dtype: np.dtype, units_at: Value, block_at: Value) -> None:
    """Add the bias to the scores, and find the activation's values and slopes."""
    units = units_at.read(Units, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    scale = units.scale[0]
    for unit, real in _vectors(units, lanes):
        bias = (units.bias + unit).load(lanes)
        for i in loop(0, block.size):
            scores = units.scores + i * units.scores_pitch + unit
            z = scores.load(lanes) * scale + bias
            value = evaluate(activation.value, z, *activation.parameters)
            units.values[i * units.values_pitch + unit] = real.choose(value, 0.0)
            scores.store(evaluate(activation.slope, z, *activation.parameters))


def differentiate(dtype: np.dtype, units_at: Value, block_at: Value) -> None:
    """The chain rule: the scores' slopes are the values' times the activation's. They add to the bias's gradient."""
    units = units_at.read(Units, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    for unit, real in _vectors(units, lanes):
        total = Variable(unit.zeros(dtype, lanes))
        for i in loop(0, block.size):
            scores = units.scores + i * units.scores_pitch + unit
            values = units.values + i * units.values_pitch + unit
            slopes = real.choose(values.load(lanes) * scores.load(lanes), 0.0)
            scores.store(slopes)
            total.add(slopes)
        (units.bias_gradient + unit).add(total.value, afresh=block.done == 0)

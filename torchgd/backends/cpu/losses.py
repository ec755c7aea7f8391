"""The traced loop that applies a loss to a block of scores."""

import operator
from collections.abc import Callable, Hashable, Iterable
from math import inf
from typing import Any

import numpy as np

from torchgd.backends.cpu.labels import batch_share, row_weights, targets
from torchgd.backends.cpu.records import Layer, RowBlock, row_range
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, register_lanes

_ARITHMETIC: tuple[Callable, ...] = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow


def _lifted(function: Callable[..., Value], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Outputs", *others: "Outputs | float") -> "Outputs":
        operands = [other if isinstance(other, Outputs) else self.row.constant(other) for other in (self, *others)]
        operands = operands[::-1] if reflected else operands
        key = (function, *(operand.key for operand in operands))
        return Outputs(self.row, key, lambda output: function(*(operand.at(output) for operand in operands)))

    return method


class Outputs:
    """A number for each of a row's outputs, which may fill many vectors. This is what a loss's formulas are given.

    Arithmetic only builds up an expression. A reduction emits a loop over the vectors that evaluates it.

    Args:
        key: equal for equal expressions, so that a value and its slope share their work.
        compute: emits the vector from a given output on.
    """

    def __init__(self, row: "OutputRow", key: Hashable, compute: Callable[[Value], Value]) -> None:
        self.row = row
        self.key = key
        self._compute = compute

    def at(self, output: Value) -> Value:
        if self.key not in self.row.emitted:
            self.row.emitted[self.key] = self._compute(output)
        return self.row.emitted[self.key]

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_lifted, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = (_lifted(each, reflected=True) for each in _ARITHMETIC)
    __lt__, __le__, __gt__, __ge__ = map(_lifted, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __and__, __or__ = map(_lifted, (operator.eq, operator.ne, operator.and_, operator.or_))
    __neg__ = _lifted(operator.neg)
    __abs__ = _lifted(abs)
    choose = _lifted(Value.choose)
    sqrt, exp, log, log1p = map(_lifted, (Value.sqrt, Value.exp, Value.log, Value.log1p))
    tanh, erf, sign = map(_lifted, (Value.tanh, Value.erf, Value.sign))
    maximum, minimum = map(_lifted, (Value.maximum, Value.minimum))
    __invert__ = _lifted(operator.invert)
    __bool__: Callable[..., bool] = Value.__bool__

    def row_max(self) -> "Outputs":
        return self.row.reduced(self, -inf, Value.at_least, Value.max)

    def row_sum(self) -> "Outputs":
        return self.row.reduced(self, 0.0, operator.add, Value.sum)

    def one_hot_max(self) -> "Outputs":
        row = self.row
        rank = -Outputs(row, "index", lambda output: output.counting(row.zeros.lanes).to(row.zeros.dtype))
        return (rank == (self == self.row_max()).choose(rank, -inf).row_max()).choose(1.0, 0.0)


class OutputRow:
    """The vectors of one row's outputs. If there is only one, it takes no loop, and results stay in registers."""

    def __init__(self, width: Value, zeros: Value, one_vector: bool, tied: bool) -> None:
        self.zeros = zeros
        self._width = width
        self._one_vector = one_vector
        self._tied = tied
        self.emitted: dict[Hashable, Value] = {}
        self._reductions: dict[Hashable, Value] = {}

    def constant(self, number: float) -> Outputs:
        return Outputs(self, number, lambda output: self.zeros.like(number))

    def vectors(self) -> Iterable[tuple[Value, Value]]:
        """Each vector's first output, and which of its lanes are outputs."""
        for output in [self._width.like(0)] if self._one_vector else loop(0, self._width, self.zeros.lanes):
            if not self._one_vector:
                self.emitted.clear()
            yield output, output.counting(self.zeros.lanes) < self._width

    def reduced(
        self, x: Outputs, start: float, combine: Callable[[Value, Value], Value], finish: Callable[[Value], Value]
    ) -> Outputs:
        if not self._tied:
            raise TypeError("The outputs of a loss that is not tied may be split between threads.")
        key = combine, x.key
        if key not in self._reductions:
            total = Variable(self.zeros.like(start))
            for output, real in self.vectors():
                total.set(combine(total.value, real.choose(x.at(output), start)))
            self._reductions[key] = self.zeros.like(finish(total.value))
        return Outputs(self, key, lambda output: self._reductions[key])


def compare(loss: Loss, dtype: np.dtype, lanes: int, one_vector: bool, layer_at: Value, block_at: Value) -> Value:
    """Add the bias to the part's share of a block's scores, replace them with their slopes, and return their loss."""
    layer = layer_at.read(Layer, dtype=dtype)
    block = block_at.read(RowBlock)
    share = batch_share(layer, block)
    scale = layer.scale[0]
    zeros = layer_at.zeros(dtype, lanes)
    total = Variable(zeros.to(np.float64))

    def compare_row(number: Value, scores: Pointer) -> None:
        row = OutputRow(layer.width, zeros, one_vector, loss.tied)
        weight = row_weights(layer, [number]).lane(0)
        z = Outputs(row, "z", lambda output: (scores + output).load(lanes) * scale + (layer.bias + output).load(lanes))
        y = Outputs(row, "y", lambda output: targets(layer, [number], output, lanes))
        value, slope = evaluate(loss.value, z, y), evaluate(loss.slope, z, y)
        for output, real in row.vectors():
            total.add(real.choose(value.at(output) * weight, 0.0).to(np.float64))
            scores[output] = real.choose(slope.at(output) * (share * weight), 0.0)

    for i in loop(*row_range(layer.loss_share, layer.loss_shares, block.size)):
        compare_row(block.rows[i], layer.scores_of(i))
    return total.value.sum() * share


def accumulate_bias(dtype: np.dtype, layer_at: Value, block_at: Value) -> None:
    """Add the slopes of all the block's rows to the gradient of the last layer's bias."""
    layer = layer_at.read(Layer, dtype=dtype)
    block = block_at.read(RowBlock)
    lanes = register_lanes(dtype)
    for output in loop(0, layer.width, lanes):
        total = Variable(output.zeros(dtype, lanes))
        for i in loop(0, block.size):
            total.add((layer.scores_of(i) + output).load(lanes))
        real = output.counting(lanes) < layer.width
        (layer.bias_gradient + output).add(real.choose(total.value, 0.0), afresh=block.done == 0)

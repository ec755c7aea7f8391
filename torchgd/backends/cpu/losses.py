"""The traced loop that applies a loss to a block of scores."""

import operator
from collections.abc import Callable, Hashable, Iterable
from math import inf
from typing import Any

import numpy as np

from torchgd.backends.cpu.labels import batch_share, row_weights, targets
from torchgd.backends.cpu.records import Labels, Part
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.jit.simd import Value, Variable, loop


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

    def __init__(self, row: "Row", key: Hashable, compute: Callable[[Value], Value]) -> None:
        self.row, self.key, self._compute = row, key, compute

    def at(self, output: Value) -> Value:
        if self.key not in self.row.emitted:
            self.row.emitted[self.key] = self._compute(output)
        return self.row.emitted[self.key]

    _ARITHMETIC: tuple[Callable[..., Value], ...] = (
        operator.add,
        operator.sub,
        operator.mul,
        operator.truediv,
        operator.pow,
    )
    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_lifted, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = (_lifted(each, reflected=True) for each in _ARITHMETIC)
    __lt__, __le__, __gt__, __ge__ = map(_lifted, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __and__, __or__ = map(_lifted, (operator.eq, operator.ne, operator.and_, operator.or_))
    __neg__, __abs__, choose = _lifted(operator.neg), _lifted(abs), _lifted(Value.choose)
    sqrt, exp, log, log1p = map(_lifted, (Value.sqrt, Value.exp, Value.log, Value.log1p))
    __bool__: Callable[..., bool] = Value.__bool__

    def row_max(self) -> "Outputs":
        return self.row.reduced(self, -inf, Value.maximum, Value.max)

    def row_sum(self) -> "Outputs":
        return self.row.reduced(self, 0.0, operator.add, Value.sum)

    def one_hot_max(self) -> "Outputs":
        row = self.row
        rank = -Outputs(row, "index", lambda output: output.counting(row.zeros.lanes).to(row.zeros.dtype))
        return (rank == (self == self.row_max()).choose(rank, -inf).row_max()).choose(1.0, 0.0)


class Row:
    """The vectors of one row's outputs. If there is only one, it takes no loop, and results stay in registers."""

    def __init__(self, width: Value, zeros: Value, one_vector: bool, tied: bool) -> None:
        self.zeros, self._width = zeros, width
        self._one_vector, self._tied = one_vector, tied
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


def compare(
    loss: Loss,
    dtype: np.dtype,
    lanes: int,
    one_vector: bool,
    part_at: Value,
    order_at: Value,
    count: Value,
    done: Value,
    batch_size: Value,
    scale_at: Value,
) -> Value:
    """Add the bias to the block's scores, replace them with their slopes, and return the block's share of the loss.

    `done` rows of the batch came before the block: the bias gradient starts afresh when that is 0. The true weights
    are the stored ones times the double at `scale_at`.
    """
    part = part_at.read(Part)
    labels, bias = part.labels.read(Labels), part.bias.pointer(dtype)
    share, scale = batch_share(labels, batch_size), scale_at.pointer(np.float64).constant(0)
    total = Variable(count.zeros(np.float64, lanes))

    def compare_row(i: Value) -> None:
        index, scores = order_at.pointer(np.int64)[i], part.scores.pointer(dtype) + i * part.pitch
        row, weight = (
            Row(part.width, i.zeros(dtype, lanes), one_vector, loss.tied),
            row_weights(labels, dtype, [index]).lane(0),
        )
        z = Outputs(row, "z", lambda output: (scores + output).load(lanes) * scale + (bias + output).load(lanes))
        y = Outputs(row, "y", lambda output: targets(part, dtype, [index], output, lanes))
        value, slope = evaluate(loss.value, z, y), evaluate(loss.slope, z, y)
        for output, real in row.vectors():
            total.add(real.choose(value.at(output) * weight, 0.0).to(np.float64))
            (scores + output).store(real.choose(slope.at(output) * (share * weight), 0.0))

    for i in loop(0, count):
        compare_row(i)
    for output in [0] if one_vector else loop(0, part.width, lanes):
        slope_sum, bias_gradient = Variable(count.zeros(dtype, lanes)), part.bias_gradient.pointer(dtype) + output
        for i in loop(0, count):
            slope_sum.add((part.scores.pointer(dtype) + i * part.pitch + output).load(lanes))
        bias_gradient.store(slope_sum.value + (done == 0).choose(0.0, bias_gradient.load(lanes)))
    return total.value.sum() * share

"""Turn formulas into Triton functions, by calling them on symbols that write down each operation.

The work on scalars alone, such as Adam's bias correction, goes into a function of its own that runs in float64: with
NumPy for all of an epoch's steps at once, or in the optimizer's kernel. The rest runs in the tensors' own precision.
"""

import hashlib
import linecache
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from torchgd.backends.cuda import primitives
from torchgd.formulas import operations
from torchgd.formulas.fingerprints import loss_fingerprints
from torchgd.formulas.losses import Loss
from torchgd.formulas.rules import Update, running_mean

Operand: TypeAlias = "Symbol | float"
_ON_NUMPY = vars(operations) | {"absolute": np.absolute, "where": np.where}
_ON_NUMPY |= dict.fromkeys(("constant", "cast"), lambda x, dtype: np.asarray(x, dtype))


def _operation(template: str) -> Callable[..., "Symbol"]:
    return lambda self, *others: self.trace.write(template, self, *others)


def _arithmetic(sign: str) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    return _operation(f"{{0}} {sign} {{1}}"), _operation(f"{{1}} {sign} {{0}}")


def _comparison(sign: str) -> Callable[..., "Symbol"]:
    return _operation(f"cast({{0}} {sign} {{1}}, dtype)")


class Symbol:
    """A variable of the code being written: a scalar, or a block of numbers."""

    __array_ufunc__ = None

    def __init__(self, trace: "_Trace", name: str, is_scalar: bool) -> None:
        self.trace = trace
        self.name = name
        self.is_scalar = is_scalar

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = __and__, __rand__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))  # type: ignore[assignment]
    __or__ = __ror__ = _operation("cast({0} + {1} != 0, dtype)")
    __neg__, __invert__, __abs__ = map(_operation, ("-{0}", "1 - {0}", "absolute({0})"))
    __rpow__ = _operation("power({1}, {0})")
    choose = _operation("where({0} != 0, {1}, {2})")
    sqrt, exp, log, log1p = (_operation(f"{name}({{0}})") for name in ("sqrt", "exp", "log", "log1p"))
    tanh, erf, sign = (_operation(f"{name}({{0}})") for name in ("tanh", "erf", "sign"))
    maximum, minimum = (_operation(f"{name}({{0}}, {{1}})") for name in ("maximum", "minimum"))
    row_max, row_sum, one_hot_max = (
        _operation(f"{name}({{0}}, used)") for name in ("row_max", "row_sum", "one_hot_max")
    )

    def __pow__(self, exponent: Operand) -> "Symbol":
        is_square = not isinstance(exponent, Symbol) and exponent == 2
        return self * self if is_square else self.trace.write("power({0}, {1})", self, exponent)

    def __bool__(self) -> bool:
        raise TypeError("its value is not known yet")


class _Trace:
    """The lines of both functions, and the scalars that the first hands to the second."""

    def __init__(self) -> None:
        self.scalar_lines: list[str] = []
        self.block_lines: list[str] = []
        self.handed: list[str] = []

    def text(self, operand: Operand, among_scalars: bool) -> str:
        """How a line of one function or the other refers to the operand."""
        if not isinstance(operand, Symbol):
            return f"constant(float('{float(operand)!r}'), dtype)"
        if among_scalars or not operand.is_scalar:
            return operand.name
        if operand.name not in self.handed:
            self.handed.append(operand.name)
        return f"cast(scalars[{self.handed.index(operand.name)}], dtype)"

    def write(self, template: str, *operands: Operand) -> Symbol:
        """Add a line to the function on scalars if it needs no block, and otherwise to the other."""
        is_scalar = all(operand.is_scalar for operand in operands if isinstance(operand, Symbol))
        lines = self.scalar_lines if is_scalar else self.block_lines
        name = f"{'scalar' if is_scalar else 'block'}_{len(lines)}"
        lines.append(f"{name} = {template.format(*(self.text(operand, is_scalar) for operand in operands))}")
        return Symbol(self, name, is_scalar)


def _defined(arguments: str, lines: Sequence[str], results: Sequence[str], names: Mapping[str, object]) -> Callable:
    """A Python function whose source Triton can look up. Triton tells functions apart by their names."""
    body = "".join(f"    {line}\n" for line in [*lines, f"return ({', '.join(results)},)"])
    name = f"formula_{hashlib.sha256((arguments + body).encode()).hexdigest()[:16]}"
    source = f"def {name}({arguments}):\n{body}"
    file = f"<torchgd {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict = {**names, "__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


class Traced(NamedTuple):
    """A formula in two parts.

    Attributes:
        scalars: in Triton, (the formula's scalars, dtype) → the scalars that `blocks` takes.
        on_host: the same in NumPy, on arrays.
        blocks: in Triton, (the formula's blocks, those scalars, the mask of a row's outputs, dtype) → its results.
        scalar_count: how many `blocks` takes.
    """

    scalars: triton.JITFunction
    on_host: Callable[..., tuple[NDArray[np.float64], ...]]
    blocks: triton.JITFunction
    scalar_count: int


def _traced(formula: Callable[[list[Symbol], list[Symbol]], Sequence[Operand]], blocks: int, scalars: int) -> Traced:
    trace = _Trace()
    results = formula(
        [Symbol(trace, f"blocks[{i}]", False) for i in range(blocks)],
        [Symbol(trace, f"scalars[{i}]", True) for i in range(scalars)],
    )
    shaped = [f"tl.broadcast({trace.text(result, False)}, blocks[0])[0]" for result in results]
    handed = trace.handed or [trace.text(0, True)]
    scalar_part = "scalars, dtype: tl.constexpr", trace.scalar_lines, handed
    block_part = "blocks, scalars, used, dtype: tl.constexpr", trace.block_lines, shaped
    in_triton = [triton.jit(_defined(*part, vars(primitives))) for part in (scalar_part, block_part)]
    return Traced(in_triton[0], _defined(*scalar_part, _ON_NUMPY), in_triton[1], len(handed))


@cache
def traced_update(update: Update | None, averaged: bool = False) -> Traced:
    """Blocks: the parameter, its state, any average, and the gradient; the results are new values for all but the last.

    Scalars: the step number, the number of iterates in the average, and the update's settings.
    """
    states = len(update.rule.state) if update else 0
    settings = 1 + len(update.rule.settings) if update else 0

    def step(blocks: list[Symbol], scalars: list[Symbol]) -> Sequence[Operand]:
        if update is None:
            return blocks[:-1]
        new = update.apply(blocks[0], blocks[-1], blocks[1 : 1 + states], scalars[0], scalars[2:])
        return new + running_mean(blocks[-2], new[0], scalars[1]) if averaged else new

    averages = 1 if averaged else 0
    return _traced(step, 2 + states + averages, 2 + settings)


@cache
def traced_factor(update: Update) -> triton.JITFunction:
    """(The scalars of `traced_update`, dtype) → (what the step multiplies the rule's product by,)"""
    count = 3 + len(update.rule.settings)
    return _traced(lambda _, scalars: [update.factor(scalars[0], scalars[2:])], 1, count).scalars


def traced_loss(loss: Loss) -> Traced:
    """Blocks: the scores and the targets. Results: the value and the slope."""
    return _traced_loss(loss, loss_fingerprints(loss))


@cache
def _traced_loss(loss: Loss, fingerprints: Hashable) -> Traced:
    return _traced(lambda blocks, _: [operations.evaluate(part, *blocks) for part in (loss.value, loss.slope)], 2, 0)

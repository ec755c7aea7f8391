"""Explicit SIMD code, written as Python.

A *traced* function runs once, at compile time, on the objects below, and each operation on them appends an LLVM
instruction. That is how an unchanged formula becomes vector code. Python's own loops and conditions in such a
function unroll and specialise; `loop` and `when` emit the ones that happen at run time.

A `Value` is a number or a vector, a `Pointer` an array, and a `Variable` a value that changes inside a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numpy.typing import DTypeLike

from torchgd.runtime.jit import elementary

VECTOR_BYTES = 32
LINE_BYTES = 64
CPU_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")  # type: ignore[attr-defined]
# Loops that keep tiles of sums in registers gain from AVX-512, which has twice as many of them and twice as wide.
HAS_AVX512 = "+avx512vl" in CPU_FEATURES
REGISTER_BYTES = 64 if HAS_AVX512 else VECTOR_BYTES
REGISTERS = 32 if HAS_AVX512 else 16
I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}  # by size

Operand: TypeAlias = "Value | float"
SameOperand = TypeVar("SameOperand", bound=Operand)


def lanes_of(dtype: DTypeLike) -> int:
    """How many elements fill a vector."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def register_lanes(dtype: DTypeLike) -> int:
    """How many elements fill this processor's widest vector."""
    return REGISTER_BYTES // np.dtype(dtype).itemsize


def _element(dtype: DTypeLike) -> ir.Type:
    dtype = np.dtype(dtype)
    return FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _suffix(kind: ir.Type) -> str:
    """The type as LLVM spells it in the name of an intrinsic, such as "v8f32"."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = _number(self).alike(_number(other))
        if reflected:
            a, b = b, a
        if a.is_float:
            # Fusing a product into a sum is the only liberty: the rest of fast-math would hide NaN.
            return a.wrap(getattr(a.builder, on_floats)(a.ir, b.ir, flags=("contract",)))
        return a.wrap(getattr(a.builder, on_integers)(a.ir, b.ir))

    return operator


def _bitwise(name: str) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = self.alike(other)
        compared = self.compared
        if isinstance(other, Value) and other.lanes > self.lanes:  # a vector's type comes before a scalar's
            compared = other.compared
        return Value(a.builder, getattr(a.builder, name)(a.ir, b.ir), compared)

    return operator


def _comparison(symbol: str) -> Callable[["Value", Any], Any]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = _number(self).alike(_number(other))
        if not a.is_float:
            compare = a.builder.icmp_signed
        elif symbol == "!=":
            compare = a.builder.fcmp_unordered  # true for NaN, as in Python
        else:
            compare = a.builder.fcmp_ordered
        return Value(a.builder, compare(symbol, a.ir, b.ir), a.element)

    return operator


def _number(x: SameOperand) -> SameOperand:
    """In arithmetic a condition counts as 0 or 1, in the type that was compared."""
    if isinstance(x, Value) and x.compared:
        return cast(SameOperand, x._converted(x.compared))
    return x


def _on_numbers(function: Callable[["Value"], "Value"]) -> Callable[["Value"], "Value"]:
    return lambda x: function(_number(x))


class Value:
    """A scalar or a vector. A scalar that meets a vector takes the vector's type, as in torch.

    Attributes:
        lanes: a vector's length, and 0 for a scalar.
        element: the LLVM type of one lane.
        compared: for the result of a comparison, the type of its operands.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, compared: ir.Type | None = None) -> None:
        self.builder = builder
        self.ir = value
        self.compared = compared
        self.lanes: int = getattr(value.type, "count", 0)
        self.element = value.type.element if self.lanes else value.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __floordiv__ = _arithmetic("", "sdiv")
    __and__, __or__, __lshift__, __rshift__ = map(_bitwise, ("and_", "or_", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return self.wrap(self.builder.fneg(_number(self).ir))

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.ir), self.compared)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a number: use where(condition, a, b).")

    @property
    def dtype(self) -> np.dtype:
        """Of a float."""
        return next(np.dtype(f"f{size}") for size, element in FLOATS.items() if element == self.element)

    def wrap(self, value: ir.Value) -> "Value":
        """An LLVM value as a `Value` of the same kernel."""
        return Value(self.builder, value)

    def intrinsic(self, name: str, returns: ir.Type, *args: ir.Value, **options: object) -> "Value":
        """Call one of LLVM's built-in functions."""
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.wrap(self.builder.call(function, args, **options))

    def _retyped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def _converted(self, element: ir.Type) -> "Value":
        if element == self.element:
            return self
        if isinstance(element, ir.IntType) and self.is_float:
            operation = "fptosi"
        elif isinstance(element, ir.IntType):
            operation = "zext" if element.width > self.element.width else "trunc"
        elif self.is_float:
            order = list(FLOATS.values())
            operation = "fpext" if order.index(element) > order.index(self.element) else "fptrunc"
        else:
            operation = "uitofp" if self.element.width == 1 else "sitofp"
        return self.wrap(getattr(self.builder, operation)(self.ir, self._retyped(element)))

    def to(self, dtype: DTypeLike) -> "Value":
        """The same number in another type. Integers widen as unsigned."""
        return self._converted(_element(dtype))

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits as another type."""
        return self.wrap(self.builder.bitcast(self.ir, self._retyped(_element(dtype))))

    def spread(self, lanes: int) -> "Value":
        """A vector with this scalar in every lane."""
        empty = ir.VectorType(self.element, lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, self.ir, I32(0))
        return self.wrap(self.builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None)))

    def lane(self, index: int) -> "Value":
        return self.wrap(self.builder.extract_element(self.ir, I32(index)))

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """A vector of these lanes, counted through this vector and then the other."""
        return self.wrap(self.builder.shuffle_vector(self.ir, other.ir, ir.VectorType(I32, len(lanes))(list(lanes))))

    def halves(self) -> list["Value"]:
        return [self.shuffled(self, range(at, at + self.lanes // 2)) for at in (0, self.lanes // 2)]

    def counting(self, lanes: int) -> "Value":
        """This integer and the ones after it, as a vector."""
        return self + self.wrap(ir.VectorType(I32, lanes)(list(range(lanes))))

    def like(self, other: Operand) -> "Value":
        """A scalar or a Python number, as a value of this one's type."""
        if not isinstance(other, Value):
            other = self.wrap(self.element(float(other) if self.is_float else other))
        other = other._converted(self.element)
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def alike(self, other: Operand) -> tuple["Value", "Value"]:
        """Both in one type: a vector's before a scalar's, a float's before an integer's, and otherwise this one's."""
        if isinstance(other, Value) and (other.lanes, other.is_float) > (self.lanes, self.is_float):
            return other.like(self), other
        return self, self.like(other)

    def _function(self, name: str, *others: "Value") -> "Value":
        x = _number(self).ir
        return self.intrinsic(f"{name}.{_suffix(x.type)}", x.type, x, *(other.ir for other in others))

    def sqrt(self) -> "Value":
        return self._function("sqrt")

    def __abs__(self) -> "Value":
        return self._function("fabs")

    exp, log, log1p = map(_on_numbers, (elementary.exp, elementary.log, elementary.log1p))
    tanh, erf = map(_on_numbers, (elementary.tanh, elementary.erf))

    def with_sign_of(self, other: "Value") -> "Value":
        return self._function("copysign", other)

    def sign(self) -> "Value":
        x = _number(self)
        return (abs(x) > 0).choose(x.like(1).with_sign_of(x), x)

    def __pow__(self, exponent: Operand) -> "Value":
        """LLVM turns a constant exponent of 2 or ½ into a product or a root. Others take a lane at a time."""
        base, exponent = _number(self).alike(_number(exponent))
        return base._function("pow", exponent)

    def __rpow__(self, base: float) -> "Value":
        return _number(self).like(base) ** self

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        """Select by this condition. A float counts as true where it is not zero."""
        if self.is_float:
            return (self != 0).choose(if_true, if_false)
        if isinstance(if_true, Value) and isinstance(if_false, Value) and if_true.compared and if_false.compared:
            return (self & if_true) | (~self & if_false)
        first, second = _number(if_true), _number(if_false)
        if not isinstance(first, Value):
            first = (second if isinstance(second, Value) else _number(self)).like(first)
        a, b = first.alike(second)
        if self.lanes and not a.lanes:
            if a.is_float and self.compared in FLOATS.values():  # scalars take the type of the vectors compared
                a, b = a._converted(self.compared), b._converted(self.compared)
            a, b = a.spread(self.lanes), b.spread(self.lanes)
        return self.wrap(self.builder.select(self.ir, a.ir, b.ir))

    def at_most(self, limit: Operand) -> "Value":
        return (self < limit).choose(self, limit)

    def at_least(self, limit: Operand) -> "Value":
        return (self < limit).choose(limit, self)

    def maximum(self, other: Operand) -> "Value":
        """The larger, or NaN if either is. `at_least` is quicker, and overlooks a limit that is NaN."""
        a, b = _number(self).alike(_number(other))
        return ((a < b) | (b != b)).choose(b, a)

    def minimum(self, other: Operand) -> "Value":
        """The smaller, or NaN if either is."""
        a, b = _number(self).alike(_number(other))
        return ((a > b) | (b != b)).choose(b, a)

    def max(self) -> "Value":
        """The largest lane, of a power of two of them."""
        largest = self
        while largest.lanes > 1:
            low, high = largest.halves()
            largest = low.at_least(high)
        return largest.lane(0)

    def true_lanes(self) -> "Value":
        """These conditions as an integer, with a bit for each lane."""
        return self.wrap(self.builder.bitcast(self.ir, ir.IntType(self.lanes))).to(np.int64)

    def count_true(self) -> "Value":
        return self.wrap(self.builder.ctpop(self.true_lanes().ir))

    def any(self) -> "Value":
        return self.intrinsic(f"vector.reduce.or.{_suffix(self.ir.type)}", self.element, self.ir)

    def sum(self) -> "Value":
        name = f"vector.reduce.fadd.{_suffix(self.ir.type)}"
        return self.intrinsic(name, self.element, self.element(-0.0), self.ir, fastmath=("reassoc",))

    def row_max(self) -> "Value":
        """For a formula whose outputs are this vector's lanes, of which there may be any number."""
        return self.intrinsic(f"vector.reduce.fmax.{_suffix(self.ir.type)}", self.element, self.ir, fastmath=("nnan",))

    row_sum = sum

    def zeros(self, dtype: DTypeLike, lanes: int = 0) -> "Value":
        """A zero, or a vector of them, in the same kernel."""
        return self.wrap((ir.VectorType(_element(dtype), lanes) if lanes else _element(dtype))(None))

    def pointer(self, dtype: DTypeLike) -> "Pointer":
        """This address as an array."""
        return Pointer(self.wrap(self.builder.inttoptr(self.ir, _element(dtype).as_pointer())), dtype)

    def read(self, record: Any, index: "Value | int" = 0, dtype: DTypeLike = np.float64) -> Any:
        """One of the array of records at this address: see `records`. The dtype is that of its `Reals`."""
        words = self.pointer(np.int64) + index * len(record._fields)
        fields: list[Value | Pointer] = []
        for i, kind in enumerate(record.__annotations__.values()):
            word = words.constant(i)
            if hasattr(kind, "__metadata__"):  # an array's field is `Annotated` with its dtype
                fields.append(word.pointer(kind.__metadata__[0] or dtype))
            else:
                fields.append(word)
        return record._make(fields)


class Pointer:
    """An array in memory. Nothing checks its bounds: the code that launches a kernel does that."""

    def __init__(self, start: Value, dtype: DTypeLike) -> None:
        self.start = start
        self.dtype = np.dtype(dtype)
        self.builder = start.builder

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset.to(np.int64).ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.start.wrap(self.builder.gep(self.start.ir, [index])), self.dtype)

    @property
    def address(self) -> Value:
        return self.start.wrap(self.builder.ptrtoint(self.start.ir, I64))

    def __getitem__(self, index: Value | int) -> Value:
        return self.start.wrap(self.builder.load((self + index).start.ir))

    def constant(self, index: int) -> Value:
        """An element that nothing writes while the kernel runs, so that reading it can move out of loops."""
        element = self[index]
        element.ir.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return element

    def __setitem__(self, index: Value | int, value: Value) -> None:
        (self + index).store(value)

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """A vector. Lanes outside the mask are zero, and their memory is not touched."""
        vector = ir.VectorType(_element(self.dtype), lanes)
        address = self.builder.bitcast(self.start.ir, vector.as_pointer())
        if mask is None:
            return self.start.wrap(self.builder.load(address, align=self.dtype.itemsize))
        name = f"masked.load.{_suffix(vector)}.p0"
        return self.start.intrinsic(name, vector, address, I32(self.dtype.itemsize), mask.ir, vector(None))

    def store(self, value: Value) -> None:
        value = value.to(self.dtype)
        address = self.builder.bitcast(self.start.ir, value.ir.type.as_pointer())
        self.builder.store(value.ir, address, align=self.dtype.itemsize)

    def add(self, value: Value, afresh: Value | None = None) -> None:
        """Add to what is here, or if the condition `afresh` holds, to zero."""
        before = self.load(value.lanes) if value.lanes else self[0]
        if afresh is not None:
            before = afresh.choose(0.0, before)
        self.store(value + before)

    def prefetch(self, level: int = 1, count: int = 1, write: bool = False) -> None:
        """Ask for so many elements' lines in the first or second level of cache. Any address is safe."""
        for offset in range(0, count, LINE_BYTES // self.dtype.itemsize):
            address = self.builder.bitcast((self + offset).start.ir, cgutils.voidptr_t)
            self.start.intrinsic("prefetch.p0", ir.VoidType(), address, I32(int(write)), I32(4 - level), I32(1))


class Variable:
    """A value that changes inside a run-time loop."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once(initial.builder, initial.ir.type)
        self.set(initial)

    @property
    def value(self) -> Value:
        return self._initial.wrap(self._initial.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._initial.builder.store(value.ir, self._slot)

    def add(self, amount: Value | int) -> None:
        self.set(self.value + amount)


def loop(start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    """`range` at run time."""
    with cgutils.for_range_slice(stop.builder, stop.like(start).ir, stop.ir, stop.like(step).ir) as (index, _):
        yield stop.wrap(index)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`while` at run time, as a context manager. The condition is traced twice: before the loop, and at its end."""
    holds = condition()
    builder = holds.builder
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(holds.ir, body, after)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(after)


def when(condition: Value) -> AbstractContextManager[object]:
    """`if` at run time, as a context manager."""
    return condition.builder.if_then(condition.ir)


def strides(start: Value | int, stop: Value, *steps: int) -> Iterator[tuple[Value, int]]:
    """Cover a range in steps of these powers of two in turn, and the rest one at a time. Yields position and step."""
    for step in (*steps, 1):
        left_over = (stop - start) & (step - 1)
        end = stop - left_over
        for index in loop(start, end, step):
            yield index, step
        start = end

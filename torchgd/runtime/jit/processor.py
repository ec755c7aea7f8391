"""Traced code that speaks to the processor itself: counters that threads share, and the floating-point mode."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from torchgd.runtime.jit.simd import I32, Pointer, Value, Variable

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
FLUSH_TO_ZERO = 1 << 15  # in the register MXCSR


class SharedCounter(Pointer):
    """An integer that several threads read and write."""

    def __init__(self, place: Pointer) -> None:
        super().__init__(place.start, place.dtype)

    def claim(self, expected: Value, new: Value) -> Value:
        """Replace the element if it is the expected one, and say whether it was. Of several threads, one succeeds."""
        outcome = self.builder.cmpxchg(self.start.ir, expected.ir, new.ir, "acq_rel", "acquire")
        return self.start.wrap(self.builder.extract_value(outcome, 1))

    def announce(self, count: Value) -> None:
        """Store a count. A thread that sees it also sees what this one wrote before."""
        self.builder.store_atomic(count.ir, self.start.ir, "release", self.dtype.itemsize)

    def peek(self) -> Value:
        """What other threads have counted to by now."""
        return self.start.wrap(self.builder.load_atomic(self.start.ir, "acquire", self.dtype.itemsize))

    def wait_for(self, least: Value, patience: Value | None = None) -> None:
        """Spin until other threads have counted this far, or at most so many times."""
        builder = self.builder
        spins = Variable(least.like(0))
        check, pause, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(check)
        builder.position_at_end(check)
        waiting = self.peek() < least
        if patience is not None:
            waiting = waiting & (spins.value < patience)
        builder.cbranch(waiting.ir, pause, done)
        builder.position_at_end(pause)
        spins.add(1)
        if IS_X86:  # leaves the core to its other hardware thread
            self.start.intrinsic("x86.sse2.pause", ir.VoidType())
        builder.branch(check)
        builder.position_at_end(done)


@contextmanager
def subnormals_flushed(anchor: Value) -> Iterator[None]:
    """Have x86 round results too small for a normal float to 0. It takes many times longer over such numbers.

    Training needs this because momentum decays into them wherever the gradient stays 0.

    Args:
        anchor: any value of the kernel that is being traced.
    """
    if not IS_X86:
        yield
        return
    slot = Pointer(anchor.wrap(cgutils.alloca_once(anchor.builder, I32)), np.int32)
    address = anchor.builder.bitcast(slot.start.ir, cgutils.voidptr_t)
    anchor.intrinsic("x86.sse.stmxcsr", ir.VoidType(), address)
    before = slot[0]
    slot[0] = before | FLUSH_TO_ZERO
    anchor.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), address)
    yield
    slot[0] = before
    anchor.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), address)

"""The traced loop over training steps, which makes each part's calls for every block of every batch.

It knows nothing of models, so it is compiled once. A *round* is the stretch from one meeting of the parts to the next.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.records import Call, Job, RowBlock, ThreadPart, row_range
from torchgd.runtime.jit.compiler import call_traced, on_stack
from torchgd.runtime.jit.processor import SharedCounter, subnormals_flushed
from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, repeat, when

_COUNTER_PITCH = 128  # integers, so that no counter's cache line is prefetched with another's
_BEGUN, _FINISHED, _POSITION = range(3)  # rounds that a part has begun and finished, and where it has stopped
COUNTERS_PER_PART = 3 * _COUNTER_PITCH
PATIENCE = 256  # spins, a few microseconds, after which a thread offers to do another's part


def _counter(job: Job, number: Value, which: int) -> Pointer:
    return job.counters + number * COUNTERS_PER_PART + which * _COUNTER_PITCH


def _parts_of_round(job: Job, thread: Value, round_: Value, patience: Variable) -> Iterator[Value]:
    """The numbers of the parts that fall to this thread. It ends when all the round's parts are finished.

    A thread does its own parts and then any that nobody has begun, so it never waits for a thread that has not
    started, or that has lost its core. Meeting through counters takes a fraction of the time that a pool would.
    """
    parts = job.part_count
    first, last = ((thread + i) * parts // job.threads for i in (0, 1))
    for turn in loop(first, first + parts):
        number = (turn < parts).choose(turn, turn - parts)
        begun, finished = (SharedCounter(_counter(job, number, which)) for which in (_BEGUN, _FINISHED))
        with when(turn >= last):
            finished.wait_for(round_ + 1, patience.value)
            patience.set(turn.like(PATIENCE))
        with when(finished.peek() <= round_), when(begun.claim(round_, round_ + 1)):
            yield number
            finished.announce(round_ + 1)
            patience.set((turn < last).choose(patience.value, 0))
    for number in loop(0, parts):
        SharedCounter(_counter(job, number, _FINISHED)).wait_for(round_ + 1)


def _block(job: Job, part: ThreadPart, step: Value, done: Value, meetings: Value) -> RowBlock:
    """The one that follows so many rows of the part's share of a batch."""
    batch_size = job.sizes[step]
    first, stop = row_range(part.shard, part.shards, batch_size)
    start = job.starts[step] + first + done
    left = stop - first - done
    return RowBlock(
        rows=job.order + start,
        size=left.at_most(job.block_size),
        step=step,
        batch_size=batch_size,
        done=done,
        left=left,
        visible=job.order_size - start,
        meetings=meetings,
    )


def _resume(job: Job, number: Value, round_: Value) -> None:
    """Make a part's calls from where it has stopped, up to its next meeting or to the end of the job."""
    part = job.parts.read(ThreadPart, number)
    position = _counter(job, number, _POSITION)
    progress = [Variable(position[i]) for i in range(3)]
    step, done, next_call = progress
    running = Variable(number.like(1) != 0)
    with repeat(lambda: running.value & (step.value < job.steps)):
        block = _block(job, part, step.value, done.value, round_)
        block_at = on_stack(block)
        ends_batch = block.size == block.left
        with when(block.size == 0):
            next_call.set(next_call.value.at_least(part.block_calls))
        loss = Variable(number.zeros(np.float64))
        stop = ends_batch.choose(part.call_count, part.block_calls)
        with repeat(lambda: running.value & (next_call.value < stop)):
            call = part.calls.read(Call, next_call.value)
            next_call.add(1)
            running.set(call.kernel != 0)
            with when(running.value):
                loss.add(call_traced(call.kernel, call.record, block_at))
        (job.losses + number * job.steps + block.step).add(loss.value)
        with when(running.value):
            next_call.set(number.like(0))
            step.set(ends_batch.choose(block.step + 1, block.step))
            done.set(ends_batch.choose(0, block.done + block.size))
    for i, variable in enumerate(progress):
        position[i] = variable.value


def train(job_at: Value, thread: Value) -> None:
    """One thread's share of a job."""
    job = job_at.read(Job)
    patience = Variable(thread.like(PATIENCE))
    with subnormals_flushed(job_at):
        for round_ in loop(0, job.meetings + 1):
            for number in _parts_of_round(job, thread, round_, patience):
                _resume(job, number, round_)

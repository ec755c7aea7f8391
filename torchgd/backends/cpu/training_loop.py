"""The traced loop over training steps: score a block of rows, compare, accumulate the gradient, and update."""

from typing import Any

import numpy as np

from torchgd.backends.cpu.records import Change, Job, Part, Schedule
from torchgd.jit.compiler import call_traced
from torchgd.jit.simd import Value, Variable, lanes_of, loop, when

COUNTER_PITCH = 16  # integers, which keeps each counter off the others' cache lines


def _part_at(job: Job, number: Value) -> Value:
    return job.parts + number * (8 * len(Part._fields))


def _first_row(part: Part, shard: Any, size: Value) -> Value:
    """Of a shard's share of a batch."""
    return (size * shard + part.shards - 1) // part.shards


def share_of_batch(job: Any, part: Part, step: Value) -> tuple[Value, Value, Value]:
    """Where in the order a part's share of a batch starts, its number of rows, and the whole batch's."""
    size = job.sizes.pointer(np.int64)[step]
    first = _first_row(part, part.shard, size)
    return job.starts.pointer(np.int64)[step] + first, _first_row(part, part.shard + 1, size) - first, size


def differentiate(job_at: Value, number: Value, step: Value) -> Value:
    """Leave the gradient of a part's share of a batch in its buffers, and return that share's loss."""
    job = job_at.read(Job)
    part_at, loss = _part_at(job, number), Variable(step.zeros(np.float64))
    start, own, size = share_of_batch(job, part_at.read(Part), step)
    for done in loop(0, own, job.block):
        rows, count = job.order + 8 * (start + done), (own - done).at_most(job.block)
        call_traced(job.score, part_at, rows, count, job.order_size - start - done, own - done, size - own)
        loss.add(call_traced(job.compare, part_at, rows, count, done, size, job.factors + job.factor_stride * step))
        with when(job.accumulate != 0):
            call_traced(job.accumulate, part_at, rows, count, done)
    return loss.value


def _differentiate(job_at: Value, number: Value, step: Value) -> None:
    job = job_at.read(Job)
    job.losses.pointer(np.float64)[number * job.steps + step] = call_traced(job.differentiate, job_at, number, step)


def _gather_shards(dtype: np.dtype, part_at: Value, size: Value) -> None:
    """Add the other shards' gradients to the first's. A batch of fewer rows than shards leaves some without any."""
    part, lanes = part_at.read(Part), lanes_of(dtype)
    gradients = (
        (part.weight_gradient, part.weight_size, part.weight_stride),
        (part.bias_gradient, part.pitch, part.bias_stride),
    )
    for shard in loop(1, part.shards):
        with when(_first_row(part, shard, size) < _first_row(part, shard + 1, size)):
            for address, length, stride in gradients:
                for at in loop(0, length, lanes):  # the gap after a buffer takes any overhang
                    total = address.pointer(dtype) + at
                    total.store(total.load(lanes) + (total + shard * stride).load(lanes))


def _change(job: Any, number: Value, step: Value) -> None:
    """Make a range of outputs' changes."""
    rows, size = job.order + 8 * job.starts.pointer(np.int64)[step], job.sizes.pointer(np.int64)[step]
    for i in loop(0, job.change_count):
        change, schedule = job.changes.read(Change, number * job.change_count + i), job.schedules.read(Schedule, i)
        whole: Any = change.size != 0
        call_traced(
            *(change.kernel, change.tensors, whole.choose(change.gradient, _part_at(job, number))),
            *(schedule.t + step, schedule.settings + step * schedule.stride),
            *(whole.choose(0, rows), whole.choose(change.size, size)),
        )


def train_part(job_at: Value, number: Value) -> None:
    """Take one range of outputs through all the job's steps."""
    job = job_at.read(Job)
    for step in loop(0, job.steps):
        _differentiate(job_at, number, step)
        _change(job, number, step)


def train_shards(dtype: np.dtype, job_at: Value, thread: Value) -> None:
    """Take the job's steps together with any other threads. The last to finish its shard makes the step's changes.

    A thread starts with its own parts and then takes those that nobody has begun, so it never waits for a thread that
    has not started. Meeting through counters takes a fraction of the time that the thread pool would.
    """
    job = job_at.read(Job)
    steps_taken, parts_done = (job.counters.pointer(np.int64) + i * COUNTER_PITCH for i in range(2))
    own = thread * job.part_count // job.threads
    for step in loop(0, job.steps):
        steps_taken.wait_for(step)
        for turn in loop(own, own + job.part_count):
            number = (turn < job.part_count).choose(turn, turn - job.part_count)
            begun = parts_done + (1 + number) * COUNTER_PITCH
            with when(steps_taken.peek() == step), when(begun.claim(step, step + 1)):
                _differentiate(job_at, number, step)
                with when(parts_done.count() == (step + 1) * job.part_count):
                    for first in loop(0, job.part_count // job.parts.read(Part).shards):
                        _gather_shards(dtype, _part_at(job, first), job.sizes.pointer(np.int64)[step])
                        _change(job, first, step)
                    steps_taken.count()

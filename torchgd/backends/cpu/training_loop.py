"""The traced loops over training steps: score a block of rows, compare, accumulate the gradient, and update.

There is one loop for each way to split the work between threads: by outputs, by rows, or by features.
"""

from collections.abc import Callable, Iterator

import numpy as np

from torchgd.backends.cpu.records import Job, Part, Schedule, UpdateCall
from torchgd.jit.compiler import call_traced
from torchgd.jit.processor import SharedCounter, subnormals_flushed
from torchgd.jit.simd import LINE_BYTES, Pointer, Value, Variable, loop, register_lanes, when

COUNTER_PITCH = 128  # integers, so that no counter's cache line is prefetched with another's
PATIENCE = 256  # spins, a few microseconds, after which a thread offers to do another's part


def _part_at(job: Job, number: Value) -> Value:
    return job.parts + number * (8 * len(Part._fields))


def _first_row(part: Part, shard: Value, size: Value) -> Value:
    """Of a shard's share of a batch."""
    return (size * shard + part.shards - 1) // part.shards


def share_of_batch(job: Job, part: Part, step: Value) -> tuple[Value, Value, Value]:
    """Where in the order a part's share of a batch starts, its number of rows, and the whole batch's."""
    size = job.sizes.pointer(np.int64)[step]
    first = _first_row(part, part.shard, size)
    return job.starts.pointer(np.int64)[step] + first, _first_row(part, part.shard + 1, size) - first, size


class _Block:
    """The rows of a part's share of a batch that follow the first `done`, as many as are worked on together."""

    def __init__(self, job: Job, number: Value, step: Value, done: Value, share: tuple[Value, Value, Value]) -> None:
        self._job, self._part_at, self._step, self._done = job, _part_at(job, number), step, done
        start, own, self._batch_size = share
        self._rows, self.count = job.order + 8 * (start + done), (own - done).at_most(job.block)
        self._upcoming = job.order_size - start - done, own - done, self._batch_size - own

    def score(self) -> None:
        call_traced(self._job.score, self._part_at, self._rows, self.count, *self._upcoming)

    def differentiate(self) -> Value:
        """From the scores, add to the gradient. Returns the block's share of the loss."""
        job, rows = self._job, (self._part_at, self._rows, self.count, self._done)
        loss = call_traced(job.compare, *rows, self._batch_size, job.scales + job.scale_stride * self._step)
        with when(job.accumulate != 0):
            call_traced(job.accumulate, *rows)
        return loss


def differentiate(job_at: Value, number: Value, step: Value) -> Value:
    """Leave the gradient of a part's share of a batch in its buffers, and return that share's loss."""
    job, loss = job_at.read(Job), Variable(step.zeros(np.float64))
    share = share_of_batch(job, job.parts.read(Part, number), step)
    for done in loop(0, share[1], job.block):
        block = _Block(job, number, step, done, share)
        block.score()
        loss.add(block.differentiate())
    return loss.value


def _differentiate(job_at: Value, number: Value, step: Value) -> None:
    job = job_at.read(Job)
    job.losses.pointer(np.float64)[number * job.steps + step] = call_traced(job.differentiate, job_at, number, step)


def _update(job: Job, number: Value, step: Value) -> None:
    """Update a part's weights and bias, and their averages."""
    rows, size = job.order + 8 * job.starts.pointer(np.int64)[step], job.sizes.pointer(np.int64)[step]
    for i in loop(0, job.update_count):
        call, schedule = job.updates.read(UpdateCall, number * job.update_count + i), job.schedules.read(Schedule, i)
        whole = call.size != 0
        call_traced(
            *(call.kernel, call.tensors, whole.choose(call.gradient, _part_at(job, number))),
            *(schedule.t + step, schedule.settings + step * schedule.stride),
            *(whole.choose(0, rows), whole.choose(call.size, size)),
        )


class _Rounds:
    """Has the threads do every part once in each round, and finish one round before they start the next.

    A thread does its own parts and then any that nobody has begun, so it never waits for a thread that has not
    started, or that has lost its core. Meeting through counters takes a fraction of the time that a pool would.
    """

    def __init__(self, job: Job, thread: Value) -> None:
        self._parts, self._counters = job.part_count, job.counters.pointer(np.int64)
        self._first, self._last = ((thread + i) * job.part_count // job.threads for i in (0, 1))
        self._patience = Variable(thread.like(PATIENCE))

    def _counts(self, number: Value) -> list[SharedCounter]:
        """Of the rounds in which a part has been begun, and finished."""
        return [SharedCounter(self._counters + (2 * number + i) * COUNTER_PITCH) for i in (0, 1)]

    def parts(self, round_: Value) -> Iterator[Value]:
        """The numbers of the parts that fall to this thread."""
        for turn in loop(self._first, self._first + self._parts):
            number = (turn < self._parts).choose(turn, turn - self._parts)
            begun, finished = self._counts(number)
            with when(turn >= self._last):
                finished.wait_for(round_ + 1, self._patience.value)
                self._patience.set(turn.like(PATIENCE))
            with when(finished.peek() <= round_), when(begun.claim(round_, round_ + 1)):
                yield number
                finished.announce(round_ + 1)
                self._patience.set((turn < self._last).choose(self._patience.value, 0))
        for number in loop(0, self._parts):
            self._counts(number)[1].wait_for(round_ + 1)


def train(steps: Callable[..., None], constants: tuple[object, ...], job_at: Value, thread: Value) -> None:
    """The entry to a training loop. Momentum decays into subnormal numbers wherever the gradient stays 0."""
    with subnormals_flushed(job_at):
        steps(*constants, job_at, thread)


def train_by_outputs(job_at: Value, number: Value) -> None:
    """Take one range of outputs through all the job's steps. No thread waits for another."""
    job = job_at.read(Job)
    for step in loop(0, job.steps):
        _differentiate(job_at, number, step)
        _update(job, number, step)


def _add_up_shards(dtype: np.dtype, part: Part, size: Value) -> None:
    """Add the other shards' gradients to the first's. A batch of fewer rows than shards leaves some without any."""
    lanes = register_lanes(dtype)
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


def train_by_rows(dtype: np.dtype, job_at: Value, thread: Value) -> None:
    """Each part takes a shard of every batch. In a second round the first shard's adds up the gradients and updates."""
    job = job_at.read(Job)
    rounds = _Rounds(job, thread)
    for round_ in loop(0, 2 * job.steps):
        for number in rounds.parts(round_):
            step, part = round_ >> 1, job.parts.read(Part, number)
            with when(round_ & 1 == 0):
                _differentiate(job_at, number, step)
            with when((round_ & 1 == 1) & (part.shard == 0)):
                _add_up_shards(dtype, part, job.sizes.pointer(np.int64)[step])
                _update(job, number, step)


def train_by_features(dtype: np.dtype, job_at: Value, thread: Value) -> None:
    """Each part has the weights of some features, for all the outputs, and a copy of the bias.

    The parts exchange only their partial scores. In each round a part adds up those of the last block of rows,
    finishes that block, and scores the next. Rounds use two buffers in turn, so that none is read as it is written.
    """
    job, lanes = job_at.read(Job), register_lanes(dtype)
    rounds = _Rounds(job, thread)
    step, done, last_step, last_done = (Variable(thread.like(0)) for _ in range(4))

    def block(number: Value, step: Value, done: Value) -> _Block:
        size = job.sizes.pointer(np.int64)[step]
        return _Block(job, number, step, done, (job.starts.pointer(np.int64)[step], size, size))

    def partial_scores(number: Value, round_: Value) -> Pointer:
        part = job.parts.read(Part, number)
        return part.partial_scores.pointer(dtype) + (round_ & 1) * job.block * part.pitch

    for round_ in loop(0, job.blocks + 1):
        for number in rounds.parts(round_):
            part = job.parts.read(Part, number)
            scores = part.scores.pointer(dtype)
            with when(round_ > 0):
                last = block(number, last_step.value, last_done.value)
                for other in loop(0, job.part_count):  # in one order, so that all get the same sums
                    for at in loop(0, last.count * part.pitch, lanes):
                        before = (other == 0).choose(0.0, (scores + at).load(lanes))
                        (scores + at).store(before + (partial_scores(other, round_ - 1) + at).load(lanes))
                loss = job.losses.pointer(np.float64) + number * job.steps + last_step.value
                loss[0] = last.differentiate() + (last_done.value == 0).choose(0.0, loss[0])
                with when(done.value == 0):
                    _update(job, number, last_step.value)
            with when(round_ < job.blocks):
                following = block(number, step.value, done.value)
                for at in loop(0, following.count * part.pitch, LINE_BYTES // dtype.itemsize):
                    (partial_scores(number, round_) + at).prefetch(write=True)  # the other threads hold copies
                following.score()
                for at in loop(0, following.count * part.pitch, lanes):
                    (partial_scores(number, round_) + at).store((scores + at).load(lanes))
        with when(round_ < job.blocks):
            last_step.set(step.value)
            last_done.set(done.value)
            more = done.value + job.block < job.sizes.pointer(np.int64)[step.value]
            done.set(more.choose(done.value + job.block, 0))
            step.set(more.choose(step.value, step.value + 1))

"""The traced loops over training steps: score a block of rows, compare, accumulate the gradient, and update.

There is one loop for each way to split the work between threads: by outputs, by rows, or by features.
"""

from collections.abc import Iterator

import numpy as np

from torchgd.backends.cpu.records import Block, Job, Part, UpdateCall
from torchgd.backends.cpu.updates import Updates
from torchgd.runtime.jit.compiler import call_traced, on_stack
from torchgd.runtime.jit.processor import SharedCounter, subnormals_flushed
from torchgd.runtime.jit.simd import LINE_BYTES, Pointer, Value, Variable, loop, register_lanes, when

COUNTER_PITCH = 128  # integers, so that no counter's cache line is prefetched with another's
PATIENCE = 256  # spins, a few microseconds, after which a thread offers to do another's part


class _Worker:
    """Traced code for the work of one part."""

    def __init__(self, dtype: np.dtype, job: Job, number: Value) -> None:
        self._job, self._address = job, job.parts + number * (8 * len(Part._fields))
        self.part: Part = self._address.read(Part, dtype=dtype)
        self.losses: Pointer = job.losses + number * job.steps

    def first_row(self, shard: Value, step: Value) -> Value:
        """Of a shard's share of a batch."""
        return (self._job.sizes[step] * shard + self.part.shards - 1) // self.part.shards

    def block(self, step: Value, done: Value) -> Block:
        """The one that follows so many rows of the part's share of a batch."""
        job, first = self._job, self.first_row(self.part.shard, step) + done
        start, left = job.starts[step] + first, self.first_row(self.part.shard + 1, step) - first
        size = left.at_most(job.block_size)
        return Block(job.order + start, size, step, job.sizes[step], done, left, job.order_size - start)

    def score(self, block: Block) -> None:
        with when(self._job.score != 0):
            call_traced(self._job.score, self._address, on_stack(block))

    def add_gradient(self, block: Block) -> None:
        """From the block's scores, add to the step's loss and to the gradient."""
        block_at = on_stack(block)
        loss = call_traced(self._job.compare, self._address, block_at)
        (self.losses + block.step).add(loss, afresh=block.done == 0)
        with when(self._job.accumulate != 0):
            call_traced(self._job.accumulate, self._address, block_at)

    def differentiate(self, step: Value) -> None:
        """Find the loss and the gradient of the part's share of a batch, which may have no rows."""
        self.losses[step] = step.zeros(np.float64)
        for done in loop(0, self.block(step, step.like(0)).left, self._job.block_size):
            block = self.block(step, done)
            self.score(block)
            self.add_gradient(block)

    def update(self, step: Value) -> None:
        """Update the part's weights and bias, and their averages."""
        for i in range(len(Updates._fields)):
            with when(self._job.update[i] != 0):
                call_traced(self._job.update[i], self.part.updates + i * 8 * len(UpdateCall._fields), step)


class _Rounds:
    """Has the threads do every part once in each round, and finish one round before they start the next.

    A thread does its own parts and then any that nobody has begun, so it never waits for a thread that has not
    started, or that has lost its core. Meeting through counters takes a fraction of the time that a pool would.
    """

    def __init__(self, job: Job, thread: Value) -> None:
        self._parts, self._counters = job.part_count, job.counters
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


def train_by_outputs(dtype: np.dtype, job_at: Value, number: Value) -> None:
    """Take one range of outputs through all the job's steps. No thread waits for another."""
    job = job_at.read(Job)
    worker = _Worker(dtype, job, number)
    with subnormals_flushed(job_at):
        for step in loop(0, job.steps):
            worker.differentiate(step)
            worker.update(step)


def _add_up_shards(worker: _Worker, step: Value) -> None:
    """Add the other shards' gradients to the first's. A batch of fewer rows than shards leaves some without any."""
    part, lanes = worker.part, register_lanes(worker.part.dtype)
    gradients = (
        (part.weight_gradient, part.weight_size, part.weight_shard_stride),
        (part.bias_gradient, part.pitch, part.bias_shard_stride),
    )
    for shard in loop(1, part.shards):
        with when(worker.first_row(shard, step) < worker.first_row(shard + 1, step)):
            for gradient, length, stride in gradients:
                for at in loop(0, length, lanes):  # the gap after a buffer takes any overhang
                    (gradient + at).add((gradient + at + shard * stride).load(lanes))


def train_by_rows(dtype: np.dtype, job_at: Value, thread: Value) -> None:
    """Each part takes a shard of every batch. In a second round the first shard's adds up the gradients and updates."""
    job = job_at.read(Job)
    rounds = _Rounds(job, thread)
    with subnormals_flushed(job_at):
        for round_ in loop(0, 2 * job.steps):
            for number in rounds.parts(round_):
                worker, step = _Worker(dtype, job, number), round_ >> 1
                with when(round_ & 1 == 0):
                    worker.differentiate(step)
                with when((round_ & 1 == 1) & (worker.part.shard == 0)):
                    _add_up_shards(worker, step)
                    worker.update(step)


def _partial_scores(job: Job, part: Part, round_: Value) -> Pointer:
    """Rounds use two buffers in turn, so that none is read as it is written."""
    return part.scores_of((1 + (round_ & 1)) * job.block_size)


def _publish_scores(job: Job, worker: _Worker, block: Block, round_: Value) -> None:
    """Score a block with the part's features, for all the parts to read in the next round."""
    part, lanes = worker.part, register_lanes(worker.part.dtype)
    published = _partial_scores(job, part, round_)
    for at in loop(0, block.size * part.pitch, LINE_BYTES // part.dtype.itemsize):
        (published + at).prefetch(write=True)  # the other threads hold copies
    worker.score(block)
    for at in loop(0, block.size * part.pitch, lanes):
        published[at] = (part.scores + at).load(lanes)


def _gather_scores(job: Job, part: Part, block: Block, round_: Value) -> None:
    """Add up the partial scores of a round. All the parts do so in one order, and so get the same sums."""
    lanes = register_lanes(part.dtype)
    for other in loop(0, job.part_count):
        published = _partial_scores(job, job.parts.read(Part, other, part.dtype), round_)
        for at in loop(0, block.size * part.pitch, lanes):
            (part.scores + at).add((published + at).load(lanes), afresh=other == 0)


def train_by_features(dtype: np.dtype, job_at: Value, thread: Value) -> None:
    """Each part has the weights of some features, for all the outputs, and a copy of the bias.

    The parts exchange only their partial scores. In each round a part finishes one block of rows and scores the next.
    """
    job = job_at.read(Job)
    rounds = _Rounds(job, thread)
    step, done, last_step, last_done = (Variable(thread.like(0)) for _ in range(4))
    with subnormals_flushed(job_at):
        for round_ in loop(0, job.blocks + 1):
            for number in rounds.parts(round_):
                worker = _Worker(dtype, job, number)
                with when(round_ > 0):
                    last = worker.block(last_step.value, last_done.value)
                    _gather_scores(job, worker.part, last, round_ - 1)
                    worker.add_gradient(last)
                    with when(done.value == 0):
                        worker.update(last.step)
                with when(round_ < job.blocks):
                    _publish_scores(job, worker, worker.block(step.value, done.value), round_)
            with when(round_ < job.blocks):
                last_step.set(step.value)
                last_done.set(done.value)
                more = done.value + job.block_size < job.sizes[step.value]
                done.set(more.choose(done.value + job.block_size, 0))
                step.set(more.choose(step.value, step.value + 1))

"""The traced loop over training steps: score a block of rows, compare, accumulate the gradient, and update."""

from typing import NamedTuple

import torch

from torchgd.backends.cpu.compiler import Stage, call_traced
from torchgd.backends.cpu.job import Change, Job, Part, Schedule
from torchgd.backends.cpu.lanes import Value, Variable, loop


class Inlined(NamedTuple):
    """The stages of a step on one dense row. It is so short that calls between kernels would double its time."""

    score: Stage
    compare: Stage
    changes: tuple[Stage, ...]


def _gradient(job: Job, part_at: Value, start: Value, size: Value, factor_at: Value) -> Value:
    """Leave the gradient of the part's share of a batch in its buffers, and return that share's loss."""
    part = part_at.read(Part)
    first, last = ((size * shard + part.shards - 1) // part.shards for shard in (part.shard, part.shard + 1))
    loss = Variable(size.zeros(torch.float64))
    for at in loop(first, last, job.block):
        rows, count, done = job.order + 8 * (start + at), (last - at).at_most(job.block), at - first
        call_traced(job.score, part_at, rows, count, job.order_size - start - at)
        loss.add(call_traced(job.compare, part_at, rows, count, done, size, factor_at))
        call_traced(job.accumulate, part_at, rows, count, done)
    return loss.value


def train_part(differentiate: bool, changes: int, inlined: Inlined | None, job_at: Value, number: Value) -> None:
    """Take one part through the job's steps: compute gradients, make that many changes, or both."""
    job = job_at.read(Job)
    part_at = job.parts + number * (8 * len(Part._fields))
    for step in loop(job.first, job.last):
        start = job.starts.pointer(torch.int64)[step]
        size = step.like(1) if inlined else job.sizes.pointer(torch.int64)[step]
        rows, losses = job.order + 8 * start, job.losses.pointer(torch.float64) + number * job.steps
        if inlined:
            inlined.score(part_at, rows, size, job.order_size - start)
            losses[step] = inlined.compare(part_at, rows, size, step.like(0), size, job.factors + 8 * step)
        elif differentiate:
            losses[step] = _gradient(job, part_at, start, size, job.factors + 8 * step)
        for i in range(changes):
            change, schedule = job.changes.read(Change, number * changes + i), job.schedules.read(Schedule, i)
            whole = change.size != 0
            arguments = (
                *(change.tensors, whole.choose(change.gradient, part_at)),
                *(schedule.t + step, schedule.settings + step * schedule.stride),
                *(whole.choose(0, rows), whole.choose(change.size, size)),
            )
            if inlined:
                inlined.changes[i](*arguments)
            else:
                call_traced(change.kernel, *arguments)

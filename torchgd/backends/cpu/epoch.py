"""Many training steps in one compiled call: copy the parameters in, describe their updates, and start the threads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.cpu.gradients import Updates
from torchgd.backends.cpu.job_memory import JobMemory
from torchgd.backends.cpu.plans import choose_plan
from torchgd.backends.cpu.programs import Programs
from torchgd.backends.cpu.records import Job
from torchgd.backends.cpu.training_loop import COUNTERS_PER_PART
from torchgd.backends.cpu.workspace import Workspace
from torchgd.backends.operands import Batches, EpochKernel, TrainedParameter, TrainingProblem, WorkspaceCache
from torchgd.formulas.fingerprints import loss_fingerprints
from torchgd.formulas.rules import RUNNING_MEAN, Update
from torchgd.runtime.jit.records import words
from torchgd.runtime.jit.threads import available_threads, run_parts, start_threads


def suits(problem: TrainingProblem, batch_size: int) -> bool:
    """Whether these loops can be expected to keep up with torch's matrix products, which they do at every shape."""
    return True


class Epoch(EpochKernel):
    """Trains on one problem, a run of steps at a time.

    Args:
        batch_size: the most rows that a step takes.
        passes: about how many times each row will be used.
        workspaces: keep the tensors between runs, until their `write_back`.
    """

    def __init__(self, problem: TrainingProblem, batch_size: int, passes: float, workspaces: WorkspaceCache) -> None:
        self._plan, self._rows = choose_plan(problem, batch_size, passes)
        self._cache = workspaces
        self._prepared_for: object = None

    def lazy_decay(self, update: Update | None, averaged: bool) -> bool:
        return bool(update and update.decay and self._plan.layouts[0].update_touched(update, averaged))

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Lay out the memory for the parameters' updates, and compile or load their kernels."""
        spaces = list(map(self._workspace, range(len(updates)), updates, averaged))
        key = *updates, *averaged, *spaces, loss_fingerprints(self._plan.problem.loss)
        if key == self._prepared_for:
            return
        means = [Update(RUNNING_MEAN) if own else None for own in averaged]
        by_layer = list(map(Updates, updates[::2], means[::2], updates[1::2], means[1::2]))
        self._memory = JobMemory(self._plan, self._rows, spaces)
        self._programs = Programs(self._plan, self._memory, by_layer)
        self._loop = self._programs.loop
        if len(self._programs.parts) > 1:
            start_threads()
        self._prepared_for = key

    def _workspace(self, parameter: int, update: Update | None, averaged: bool) -> Workspace:
        """The cached one, if that is laid out alike."""
        geometry = self._plan.geometries[parameter]
        name = f"parameter {parameter}"
        copies = 1  # the parameter itself
        if update:
            copies += len(update.rule.state)
        if averaged:
            copies += 1
        kept = self._cache.by_name.get(name)
        if kept is None or (kept.geometry, kept.copies) != (geometry, copies):
            if kept:
                kept.write_back()
            self._cache.by_name[name] = Workspace(geometry, copies)
        return self._cache.by_name[name]

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Copy the parameters in, describe their updates, and run the job."""
        updates = [own.update for own in parameters]
        averaged = [own.average is not None for own in parameters]
        self.prepare(updates, averaged)
        for number, (space, trained) in enumerate(zip(self._memory.spaces, parameters, strict=True)):
            space.load(trained.tensors)
            layer = number // 2
            first = 2 * (number % 2)  # the weight's two calls come first, and then the bias's
            for piece, records in enumerate(self._memory.update_calls[layer]):
                records[first : first + 2] = [words(call) for call in space.calls(piece, trained)]
        if not self.lazy_decay(updates[0], averaged[0]):
            self._memory.spaces[0].apply_scale()
        return self._run_job(batches)

    def _run_job(self, batches: Batches) -> Tensor:
        plan = self._plan
        programs = self._programs
        parts = len(programs.parts)
        steps = len(batches.sizes)
        assert batches.order is not None
        order, starts, sizes = (np.ascontiguousarray(own, np.int64) for own in (batches.order.numpy(), *batches[1:]))
        blocks = ((sizes + plan.block_size - 1) // plan.block_size).sum() if programs.block_meetings else 0
        job = Job(
            parts=programs.parts,
            part_count=parts,
            threads=parts if plan.is_one_row else min(parts, available_threads()),
            meetings=blocks * programs.block_meetings + steps * programs.batch_meetings,
            block_size=plan.block_size,
            steps=steps,
            order=order,
            order_size=len(order),
            starts=starts,
            sizes=sizes,
            losses=np.zeros((parts, steps)),
            counters=np.zeros((parts, COUNTERS_PER_PART), np.int64),
        )
        run_parts(self._loop, bytes(words(job)), job.threads)
        if parts == 1 or plan.repeats_loss:
            return torch.from_numpy(job.losses[0])
        with np.errstate(all="ignore"):  # the caller reports divergence
            return torch.from_numpy(job.losses.sum(0))

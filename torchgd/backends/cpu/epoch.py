"""Many training steps of a linear model in one compiled call: the memory, the records and the launch."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.cpu.layouts import choose_layout
from torchgd.backends.cpu.records import Job, Part, UpdateCall
from torchgd.backends.cpu.training_loop import COUNTER_PITCH
from torchgd.backends.cpu.updates import Updates
from torchgd.backends.cpu.workspace import Geometry, Workspace, buffers
from torchgd.backends.operands import Batches, EpochKernel, TrainedParameter, TrainingProblem, WorkspaceCache
from torchgd.formulas.rules import RUNNING_MEAN, Update
from torchgd.runtime.jit.records import words
from torchgd.runtime.jit.threads import available_threads, run_parts, start_threads


def suits(problem: TrainingProblem, batch_size: int) -> bool:
    """Whether these loops can be expected to beat torch's matrix products."""
    return not problem.hidden and problem.clip_norm is None


class Epoch(EpochKernel):
    """Trains on one problem, a run of steps at a time.

    Args:
        batch_size: the most rows that a step takes.
        passes: about how many times each row will be used.
        workspaces: keep the tensors between runs, until their `write_back`.
    """

    def __init__(self, problem: TrainingProblem, batch_size: int, passes: float, workspaces: WorkspaceCache) -> None:
        layout, self._rows = choose_layout(problem, batch_size, passes)
        self._problem, self._layout, self._cache = problem, layout, workspaces
        parts = layout.split.shards * len(layout.blocks)
        self._scores = buffers(parts, 1, layout.scores_size, layout.dtype)
        self._scratch = buffers(parts, 1, layout.scratch_bytes, np.dtype(np.uint8))
        self._calls = np.zeros((len(layout.blocks), len(Updates._fields), len(UpdateCall._fields)), np.int64)
        self._prepared_for: object = None

    def lazy_decay(self, update: Update | None, averaged: bool) -> bool:
        return bool(update and update.decay and self._layout.updates_touched(update, averaged))

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Lay out the memory for the weight's and the bias's updates, and compile or load their kernels."""
        self._spaces = list(map(self._workspace, ("weight", "bias"), self._layout.geometries, updates, averaged))
        if (*updates, *averaged, *self._spaces) == self._prepared_for:
            return
        means = [Update(RUNNING_MEAN) if own else None for own in averaged]
        self._kernels = self._layout.kernels(Updates(updates[0], means[0], updates[1], means[1]))
        self._parts = np.array([words(part) for part in self._all_parts()])
        if len(self._parts) > 1:
            start_threads()
        self._prepared_for = *updates, *averaged, *self._spaces

    def _workspace(self, name: str, geometry: Geometry, update: Update | None, averaged: bool) -> Workspace:
        """The cached one, if that is laid out alike."""
        copies, kept = 1 + (len(update.rule.state) if update else 0) + averaged, self._cache.by_name.get(name)
        if kept is None or (kept.geometry, kept.copies) != (geometry, copies):
            if kept:
                kept.write_back()
            self._cache.by_name[name] = Workspace(geometry, copies)
        return self._cache.by_name[name]

    def _all_parts(self) -> Iterator[Part]:
        problem, layout, (weight, bias) = self._problem, self._layout, self._spaces
        y, has_classes = problem.y, not problem.y.is_floating_point()
        for number, (shard, i) in enumerate(product(range(layout.split.shards), range(len(layout.blocks)))):
            outputs, features = layout.blocks[i]
            yield Part(
                *self._rows[i],
                features=len(features),
                row_stride=problem.X.shape[1],
                y=y.data_ptr() + (0 if has_classes else outputs.start * y.itemsize),
                y_stride=y.itemsize * (1 if has_classes else problem.outputs),
                has_classes=has_classes,
                row_weights=0 if problem.weights is None else problem.weights.data_ptr(),
                mean=problem.mean,
                first_output=outputs.start,
                width=len(outputs),
                shard=shard,
                shards=layout.split.shards,
                weight=weight.addresses[i, 0],
                weight_gradient=weight.addresses[i, weight.copies + shard],
                weight_size=layout.size,
                output_stride=layout.strides[0],
                scale=weight.scales[i],
                bias=bias.addresses[i, 0],
                bias_gradient=bias.addresses[i, bias.copies + shard],
                weight_shard_stride=weight.stride,
                bias_shard_stride=bias.stride,
                updates=self._calls[i],
                scores=self._scores[number],
                pitch=layout.pitch,
                scratch=self._scratch[number],
            )

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Copy the parameters in, describe their updates, and run the job."""
        updates, averaged = [own.update for own in parameters], [own.average is not None for own in parameters]
        self.prepare(updates, averaged)
        (weight, bias), (weight_space, bias_space) = parameters, self._spaces
        weight_space.load(weight.tensors)
        bias_space.load(bias.tensors)
        if not self.lazy_decay(updates[0], averaged[0]):
            weight_space.apply_scale()
        for block, row in enumerate(self._calls):
            row[:] = [words(call) for call in weight_space.calls(block, weight) + bias_space.calls(block, bias)]
        return self._run_job(batches)

    def _run_job(self, batches: Batches) -> Tensor:
        kernels, (_, shards, slices) = self._kernels, self._layout.split
        parts, steps = len(self._parts), len(batches.sizes)
        order, starts, sizes = (np.ascontiguousarray(own, np.int64) for own in (batches.order.numpy(), *batches[1:]))
        job = Job(
            parts=self._parts,
            part_count=parts,
            threads=parts if shards == slices == 1 else min(parts, available_threads()),
            score=kernels.score,
            compare=kernels.compare,
            accumulate=kernels.accumulate,
            update=np.array(kernels.update, np.int64),
            block_size=self._layout.block_size,
            blocks=(-(-sizes // self._layout.block_size)).sum() if slices > 1 else 0,
            steps=steps,
            order=order,
            order_size=len(order),
            starts=starts,
            sizes=sizes,
            losses=np.empty((parts, steps)),
            counters=np.zeros((2 * parts, COUNTER_PITCH), np.int64),
        )
        run_parts(kernels.train, bytes(words(job)), job.threads)
        with np.errstate(all="ignore"):  # the caller reports divergence
            return torch.from_numpy(job.losses[0] if slices > 1 or parts == 1 else job.losses.sum(0))

"""Many training steps of a linear model in one compiled call: the memory, the tables and the launch."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.compiler import Kernel, Stage, traced_kernel
from torchgd.backends.cpu.formats import Format, choose_format, round_up
from torchgd.backends.cpu.job import Change, Job, Labels, Part, Schedule
from torchgd.backends.cpu.lanes import lanes_of
from torchgd.backends.cpu.shrinking import shrinking_runs, without_decay
from torchgd.backends.cpu.slopes import compare
from torchgd.backends.cpu.steps import Inlined, differentiate, finish_step, train_part
from torchgd.backends.cpu.threads import run_parts, start_threads
from torchgd.backends.cpu.updates import update_range
from torchgd.backends.operands import Batches, Course, Problem
from torchgd.formulas.rules import RUNNING_MEAN, Update

_GAP = 32  # elements between buffers, which keeps them aligned and threads off each other's cache lines


def suits(problem: Problem, batch_size: int) -> bool:
    """Whether these loops can be expected to beat torch's matrix products, which they do at every shape."""
    return True


def _table(records: object) -> NDArray[np.int64]:
    return np.array(records, np.int64)


def _buffers(rows: int, count: int, size: int, dtype: torch.dtype) -> tuple[Tensor, NDArray[np.int64]]:
    """A matrix of zeroed buffers, and their addresses."""
    memory = torch.zeros(rows, count, round_up(size, _GAP) + _GAP, dtype=dtype, device="cpu")
    return memory, memory.data_ptr() + np.arange(rows * count).reshape(rows, count) * memory[0, 0].nbytes


class _Workspace:
    """For each range of outputs: copies of a parameter, its state and its average, then each shard's gradient."""

    def __init__(self, layout: Format, size: int, dtype: torch.dtype, copies: int, is_weight: bool) -> None:
        self.size, self.copies = size, copies
        self._widths = [last - first for first, last in pairwise(layout.bounds)]
        self._memory, self.addresses = _buffers(len(self._widths), copies + layout.shards, size, dtype)
        self._views = [
            layout.weight_view(self._memory[part, i], width) if is_weight else self._memory[part, i, :width]
            for i in range(copies)
            for part, width in enumerate(self._widths)
        ]
        self.stride = self._memory.stride(1)

    def pairs(self, course: Course) -> Iterator[tuple[Tensor, Tensor]]:
        """Each copy beside the rows that it stands for."""
        pieces = (piece for tensor in course.tensors for piece in tensor.detach().split_with_sizes(self._widths))
        return zip(self._views, pieces, strict=True)

    def changes(self, kernel: int, size: int, slot: int, gradient_slot: int) -> list[Change]:
        """For each range of outputs, a call on the buffers from `slot` on."""
        return [Change(kernel, row[slot:].ctypes.data, row[gradient_slot], size) for row in self.addresses]


class Epoch:
    """Trains on one problem, a run of steps at a time."""

    def __init__(self, problem: Problem, batch_size: int, passes: float) -> None:
        self._problem, self._dtype = problem, problem.X.dtype
        self._layout = layout = choose_format(problem, batch_size, passes)
        self._ranges = len(layout.bounds) - 1
        self._pitch = round_up(layout.width, lanes_of(self._dtype))
        self._scores = _buffers(layout.shards, self._ranges, layout.block * self._pitch, self._dtype)
        self._scratch = _buffers(layout.shards, self._ranges, layout.scratch_bytes // 4, torch.int32)
        y = (0, problem.y.data_ptr()) if problem.y.is_floating_point() else (problem.y.data_ptr(), 0)
        weights = 0 if problem.weights is None else problem.weights.data_ptr()
        self._rows, self._labels = _table(layout.rows), _table(Labels(problem.outputs, *y, weights, problem.mean))
        self._prepared_for: object = None

    def in_factor(self, update: Update | None, averaged: bool) -> Update | None:
        """What runs in place of the weight's update if its decay goes into a factor. Each `run` then rounds once."""
        return without_decay(update, averaged) if self._layout.few_touched else None

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Lay out the memory for the weight's and the bias's updates, and compile or load their kernels."""
        self._prepare([self.in_factor(updates[0], averaged[0]) or updates[0], updates[1]], averaged)

    def _prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        if (updates, averaged) == self._prepared_for:
            return
        layout, dtype = self._layout, self._dtype
        score, accumulate, from_rows = layout.stages(updates[0])
        comparing = Stage(compare, (self._problem.loss, dtype))

        def address(stage: Stage) -> int:
            return 0 if layout.single else stage.compiled().address

        self._workspaces, stages, changes = [], [], []
        for is_weight, update, has_average in zip((True, False), updates, averaged, strict=True):
            copies = 1 + (len(update.rule.state) if update else 0) + has_average
            space = _Workspace(layout, layout.weight_size if is_weight else self._pitch, dtype, copies, is_weight)
            self._workspaces.append(space)
            if update:
                special = from_rows if is_weight else None
                stages.append(special or Stage(update_range, (update, dtype)))
                changes.append(space.changes(address(stages[-1]), 0 if special else space.size, 0, copies))
            if has_average:
                stages.append(Stage(update_range, (Update(RUNNING_MEAN), dtype)))
                changes.append(space.changes(address(stages[-1]), space.size, copies - 1, 0))

        self._changes, self._parts = _table(list(zip(*changes, strict=True))), _table(list(self._all_parts()))
        gradient_kernels = map(address, (score, comparing, accumulate))
        self._job = (self._parts.ctypes.data, *gradient_kernels, layout.block, self._changes.ctypes.data)
        if layout.shards == 1:
            inlined = Inlined(score, comparing, tuple(stages)) if layout.single else None
            self._kernels: list[Kernel] = [traced_kernel(train_part, len(stages), inlined)]
        else:
            self._kernels = [traced_kernel(differentiate), traced_kernel(finish_step, len(stages), dtype)]
        if len(self._parts) > 1:
            start_threads()
        self._prepared_for = updates, averaged

    def _all_parts(self) -> Iterator[Part]:
        layout = self._layout
        for shard, i in product(range(layout.shards), range(self._ranges)):
            first, last = layout.bounds[i : i + 2]
            tensors = [space.addresses[i, slot] for space in self._workspaces for slot in (0, space.copies + shard)]
            yield Part._make(
                [
                    *(self._rows.ctypes.data, self._labels.ctypes.data),
                    *(first, last - first, self._pitch, shard, layout.shards),
                    *(*tensors, self._scores[1][shard, i], self._scratch[1][shard, i]),
                    *(layout.weight_size, *(space.stride for space in self._workspaces)),
                ]
            )

    def run(self, courses: Sequence[Course], batches: Batches) -> Tensor:
        """Train the weight and the bias on the batches, and return each batch's loss."""
        if not self.in_factor(courses[0].update, courses[0].average is not None):
            return self._run(courses, batches, np.ones(len(batches.sizes)))
        losses = []
        for own, piece, factors in shrinking_runs(courses, batches):
            losses.append(self._run(own, piece, factors))
            courses[0].parameter.mul_(factors[-1])
        return torch.cat(losses)

    def _run(self, courses: Sequence[Course], batches: Batches, factors: NDArray[np.float64]) -> Tensor:
        self._prepare([course.update for course in courses], [course.average is not None for course in courses])
        schedules = []
        for course in courses:
            settings = course.settings
            if course.update:
                schedules.append(Schedule(course.t, settings.ctypes.data, settings.strides[0] * (len(settings) > 1)))
            if course.average is not None:
                schedules.append(Schedule(course.averaged + 1, settings.ctypes.data, 0))
        steps, parts = len(batches.sizes), len(self._parts)
        tables = (
            _table(schedules),
            batches.order.numpy(),
            batches.starts,
            batches.sizes,
            factors,
            np.empty((parts, steps)),
        )
        job = Job._make([*self._job, *(table.ctypes.data for table in tables), len(batches.order), steps])

        pairs = [pair for space, course in zip(self._workspaces, courses, strict=True) for pair in space.pairs(course)]
        copies, originals = zip(*pairs, strict=True)
        torch._foreach_copy_(copies, originals)
        meeting = () if self._layout.shards == 1 else (steps, self._kernels[1])
        run_parts(self._kernels[0], array("q", job).tobytes(), parts, *meeting)
        torch._foreach_copy_(originals, copies)
        return torch.from_numpy(tables[-1]).sum(0)

"""Many training steps of a linear model in one compiled call."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.compiler import array_at, call, plain_kernel, traced_kernel
from torchgd.backends.cpu.formats import LOOK_AHEAD, choose_format, round_up
from torchgd.backends.cpu.job import Change, Job, Labels, Part, Schedule
from torchgd.backends.cpu.lanes import lanes_of
from torchgd.backends.cpu.slopes import compare
from torchgd.backends.cpu.threads import run_parts, start_threads
from torchgd.backends.cpu.updates import update_range
from torchgd.backends.operands import Course, Problem
from torchgd.formulas.rules import RUNNING_MEAN, Update

_PART_BYTES = 8 * len(Part._fields)
_GAP = 32  # elements between buffers, which keeps them aligned and threads off each other's cache lines


def _train_part(address: int, part: int) -> None:
    job = array_at(address, Job)[0]
    bounds, losses = array_at(job.bounds, np.int64), array_at(job.losses, np.float64)
    part_at = job.parts + part * _PART_BYTES
    for step in range(job.steps):
        batch, size = job.order + 8 * bounds[step], bounds[step + 1] - bounds[step]
        loss = 0.0
        for done in range(0, size, job.block):
            rows, count = batch + 8 * done, min(job.block, size - done)
            call(job.score, (part_at, rows, count))
            loss += call(job.compare, (part_at, rows, count, done, size))
            call(job.accumulate, (part_at, rows, count, done))
        losses[part * job.steps + step] = loss
        for i in range(job.change_count):
            change = array_at(job.changes, Change)[part * job.change_count + i]
            schedule = array_at(job.schedules, Schedule)[i]
            t, settings = schedule.t + step, schedule.settings + step * schedule.stride
            if change.size:
                call(change.kernel, (change.tensors, change.gradient, t, settings, 0, change.size))
            else:
                call(change.kernel, (change.tensors, part_at, t, settings, batch, size))


def _table(records: object) -> NDArray[np.int64]:
    return np.array(records, np.int64)


def _buffers(parts: int, count: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(parts, count, round_up(size, _GAP) + _GAP, dtype=dtype)


class _Workspace:
    """The parts' copies of one parameter, its state, its average and its gradient, in that order."""

    def __init__(self, epoch: "Epoch", course: Course) -> None:
        layout, X = epoch.format, epoch.problem.X
        is_weight = course.parameter.dim() == 2
        self.size = layout.weight_size if is_weight else epoch.pitch
        count = len(self.tensors(course))
        self._memory = _buffers(len(epoch.ranges), count + 1, self.size, X.dtype)
        self.addresses = _table([[buffer.data_ptr() for buffer in part] for part in self._memory])
        self._widths = [width for _, width in epoch.ranges]
        self._views = [
            layout.weight_view(self._memory[part, i], width) if is_weight else self._memory[part, i, :width]
            for i in range(count)
            for part, width in enumerate(self._widths)
        ]

    @staticmethod
    def tensors(course: Course) -> list[Tensor]:
        return [course.parameter, *course.state, *([] if course.average is None else [course.average])]

    def pairs(self, course: Course) -> Iterator[tuple[Tensor, Tensor]]:
        """Each copy beside the rows that it stands for."""
        pieces = (piece for tensor in self.tensors(course) for piece in tensor.detach().split(self._widths))
        return zip(self._views, pieces, strict=True)

    def changes(self, kernel: int, size: int, slot: int, gradient_slot: int) -> list[Change]:
        """For each part, a call on the buffers from `slot` on."""
        return [Change(kernel, row[slot:].ctypes.data, row[gradient_slot], size) for row in self.addresses]


class Epoch:
    """Trains on one problem, a run of steps at a time."""

    def __init__(self, problem: Problem, batch_size: int, passes: float) -> None:
        self.problem, self.format = problem, choose_format(problem, batch_size, passes)
        bounds, dtype = self.format.bounds, problem.X.dtype
        self.ranges = [(first, last - first) for first, last in pairwise(bounds)]
        self.pitch = round_up(self.format.width, lanes_of(dtype))
        self._scores = _buffers(len(self.ranges), 1, self.format.block * self.pitch, dtype)
        self._scratch = _buffers(len(self.ranges), 1, self.format.scratch_bytes // 4, torch.int32)
        y = (0, problem.y.data_ptr()) if problem.y.is_floating_point() else (problem.y.data_ptr(), 0)
        weights = 0 if problem.weights is None else problem.weights.data_ptr()
        self._rows, self._labels = _table(self.format.rows), _table(Labels(problem.outputs, *y, weights, problem.mean))
        self._prepared_for: object = None

    def compile(self, updates: Sequence[Update | None], averaged: bool) -> None:
        """Compile or load what `run` will need, which can take seconds the first time."""
        self.format.kernels(updates[0])
        traced_kernel(compare, self.problem.loss, self.problem.X.dtype)
        for update in filter(None, (*updates, averaged and Update(RUNNING_MEAN))):
            traced_kernel(update_range, update, self.problem.X.dtype)
        plain_kernel(_train_part)
        if len(self.ranges) > 1:
            start_threads()

    def _prepare(self, courses: Sequence[Course]) -> None:
        """Lay out the memory and find the kernels for these updates."""
        dtype = self.problem.X.dtype
        self._workspaces = weight, bias = [_Workspace(self, course) for course in courses]
        score, accumulate, update_touched = self.format.kernels(courses[0].update)
        changes = []
        for course, workspace in zip(courses, self._workspaces, strict=True):
            if workspace is weight and update_touched:
                changes.append(workspace.changes(update_touched.address, 0, 0, -1))
            elif course.update:
                kernel = traced_kernel(update_range, course.update, dtype)
                changes.append(workspace.changes(kernel.address, workspace.size, 0, -1))
            if course.average is not None:
                kernel = traced_kernel(update_range, Update(RUNNING_MEAN), dtype)
                changes.append(workspace.changes(kernel.address, workspace.size, -2, 0))
        self._changes = _table(list(zip(*changes, strict=True)))
        data = self._rows.ctypes.data, self._labels.ctypes.data
        self._parts = _table(
            [
                Part(*data, first, width, self.pitch, w[0], w[-1], b[0], b[-1], scores.data_ptr(), scratch.data_ptr())
                for (first, width), w, b, scores, scratch in zip(
                    self.ranges, weight.addresses, bias.addresses, self._scores, self._scratch, strict=True
                )
            ]
        )
        kernels = score.address, traced_kernel(compare, self.problem.loss, dtype).address, accumulate.address
        self._job = (*kernels, self.format.block, self._parts.ctypes.data, self._changes.ctypes.data, len(changes))

    def run(self, courses: Sequence[Course], order: Tensor, bounds: NDArray[np.int64]) -> Tensor:
        """Step i trains the weight and the bias on the rows order[bounds[i]:bounds[i + 1]]. Returns the losses."""
        kinds = [(course.update, course.average is None) for course in courses]
        if kinds != self._prepared_for:
            self._prepare(courses)
            self._prepared_for = kinds
        schedules = []
        for course in courses:
            settings = course.settings
            if course.update:
                schedules.append(Schedule(course.t, settings.ctypes.data, settings.strides[0] * (len(settings) > 1)))
            if course.average is not None:
                schedules.append(Schedule(course.averaged + 1, settings.ctypes.data, 0))
        # The loops look ahead for rows to prefetch, also at the end.
        rows = np.concatenate([order.numpy(), np.zeros(LOOK_AHEAD, np.int64)])
        losses, schedule_table = np.empty((len(self.ranges), len(bounds) - 1)), _table(schedules)
        addresses = (table.ctypes.data for table in (schedule_table, rows, bounds))
        job = Job._make([*self._job, *addresses, len(bounds) - 1, losses.ctypes.data])

        pairs = [pair for space, course in zip(self._workspaces, courses, strict=True) for pair in space.pairs(course)]
        copies, originals = zip(*pairs, strict=True)
        torch._foreach_copy_(copies, originals)
        run_parts(plain_kernel(_train_part), array("q", job).tobytes(), len(self.ranges))
        torch._foreach_copy_(originals, copies)
        return torch.from_numpy(losses.sum(0))

"""Many training steps of a linear model in one compiled call: the memory, the tables and the launch."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu import lazy_decay, training_loop
from torchgd.backends.cpu.layouts import choose_layout
from torchgd.backends.cpu.one_row import train_row_by_row
from torchgd.backends.cpu.records import Job, Labels, Part, Schedule, UpdateCall
from torchgd.backends.cpu.updates import update_range
from torchgd.backends.cpu.workspace import Geometry, Shape, Workspace, buffers
from torchgd.backends.operands import Batches, LinearProblem, TrainedParameter, WorkspaceCache
from torchgd.formulas.rules import RUNNING_MEAN, Update
from torchgd.jit.compiler import Stage, traced_kernel
from torchgd.jit.threads import available_threads, run_parts, start_threads

_UNSCALED = np.ones(1)


def suits(problem: LinearProblem, batch_size: int) -> bool:
    """Whether these loops can be expected to beat torch's matrix products, which they do at every shape."""
    return True


def _table(records: object) -> NDArray[np.int64]:
    return np.array(records, np.int64)


def _stride(rows: NDArray[np.float64]) -> int:
    """Bytes from one step's row to the next's. A single row serves every step."""
    return rows.strides[0] * (len(rows) > 1)


class Epoch:
    """Trains on one problem, a run of steps at a time.

    Args:
        batch_size: the most rows that a step takes.
        passes: about how many times each row will be used.
        workspaces: keep the tensors between runs, until their `write_back`.
    """

    def __init__(self, problem: LinearProblem, batch_size: int, passes: float, workspaces: WorkspaceCache) -> None:
        layout, rows = choose_layout(problem, batch_size, passes)
        self._loss, self._layout, self._cache = problem.loss, layout, workspaces
        _, self._shards, self._slices = layout.split
        # The scores of a block of rows, and with slices two blocks of partial scores.
        scores = layout.block * layout.pitch * (3 if self._slices > 1 else 1)
        self._scores = buffers(self._shards * len(layout.blocks), 1, scores, layout.dtype)
        self._scratch = buffers(self._shards * len(layout.blocks), 1, layout.scratch_bytes, np.dtype(np.uint8))
        y = (0, problem.y.data_ptr()) if problem.y.is_floating_point() else (problem.y.data_ptr(), 0)
        weights = 0 if problem.weights is None else problem.weights.data_ptr()
        self._rows, self._labels = _table(rows), _table(Labels(problem.outputs, *y, weights, problem.mean))
        self._prepared_for: object = None

    def lazy_decay(self, update: Update | None, averaged: bool) -> Update | None:
        """The update that runs in place of the weight's, if its decay can be lazy."""
        return lazy_decay.without_decay(update, averaged) if self._layout.few_touched else None

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Lay out the memory for the weight's and the bias's updates, and compile or load their kernels."""
        self._prepare((self.lazy_decay(updates[0], averaged[0]) or updates[0], updates[1]), tuple(averaged))

    def _workspace(self, name: str, update: Update | None, averaged: bool) -> Workspace:
        """The cached one, if that is laid out alike."""
        layout, copies = self._layout, 1 + (len(update.rule.state) if update else 0) + averaged
        shape, blocks = layout.shape, layout.blocks
        if name == "bias":
            shape, blocks = (
                Shape(layout.pitch if layout.width > 1 else 1, (1, 1)),
                tuple(block._replace(features=(0, 1)) for block in blocks),
            )
        geometry, kept = Geometry(shape, layout.dtype, blocks, copies, self._shards), self._cache.by_name.get(name)
        if kept is None or kept.geometry != geometry:
            if kept:
                kept.write_back()
            self._cache.by_name[name] = Workspace(geometry)
        return self._cache.by_name[name]

    def _address(self, stage: Stage | None) -> int:
        return 0 if self._layout.one_row or stage is None else stage.compiled().address

    def _calls(
        self, space: Workspace, update: Update | None, averaged: bool, from_rows: Stage | None
    ) -> Iterator[list[UpdateCall]]:
        """Those that update a parameter, and then its average."""
        size, copies, dtype = space.geometry.shape.size, space.geometry.copies, self._layout.dtype
        if update:
            kernel = self._address(from_rows or Stage(update_range, (update, dtype)))
            yield space.calls(kernel, 0 if from_rows else size, 0, copies)
        if averaged:
            yield space.calls(self._address(Stage(update_range, (Update(RUNNING_MEAN), dtype))), size, copies - 1, 0)

    def _all_parts(self) -> Iterator[Part]:
        layout, spaces = self._layout, self._spaces
        for number, (shard, (i, block)) in enumerate(product(range(self._shards), enumerate(layout.blocks))):
            (first, last), scores = block.outputs, self._scores[1][number, 0]
            tensors = [space.addresses[i, slot] for space in spaces for slot in (0, space.geometry.copies + shard)]
            yield Part._make(
                [
                    *(self._rows[i].ctypes.data, self._labels.ctypes.data),
                    *(first, last - first, layout.pitch, shard, self._shards, *tensors),
                    *(
                        scores,
                        scores + layout.block * layout.pitch * layout.dtype.itemsize,
                        self._scratch[1][number, 0],
                    ),
                    *(layout.shape.strides[0], layout.shape.size, *(space.stride for space in spaces)),
                ]
            )

    def _training_loop(self, updates: tuple[Update | None, ...], averaged: tuple[bool, ...]) -> Stage:
        if self._layout.one_row:
            return Stage(train_row_by_row, (self._loss, self._layout.dtype, updates, averaged))
        if self._slices > 1:
            return Stage(training_loop.train_by_features, (self._layout.dtype,))
        if self._shards > 1:
            return Stage(training_loop.train_by_rows, (self._layout.dtype,))
        return Stage(training_loop.train_by_outputs, ())

    def _prepare(self, updates: tuple[Update | None, ...], averaged: tuple[bool, ...]) -> None:
        weight, bias = self._spaces = list(map(self._workspace, ("weight", "bias"), updates, averaged))
        if (updates, averaged, self._spaces) == self._prepared_for:
            return
        *gradient_stages, from_rows = self._layout.stages(updates[0])
        calls = [
            *self._calls(weight, updates[0], averaged[0], from_rows),
            *self._calls(bias, updates[1], averaged[1], None),
        ]
        self._updates, self._parts = _table(list(zip(*calls, strict=True))), _table(list(self._all_parts()))
        kernels = map(self._address, gradient_stages)
        self._job = (
            self._parts.ctypes.data,
            len(self._parts),
            *kernels,
            self._layout.block,
            self._updates.ctypes.data,
            len(calls),
        )
        self._kernel = traced_kernel(training_loop.train, *self._training_loop(updates, averaged))
        if len(self._parts) > 1:
            start_threads()
        self._prepared_for = updates, averaged, self._spaces

    def _load(self, parameters: Sequence[TrainedParameter]) -> Workspace:
        """Have the parameters' tensors in the workspaces, and return the weight's."""
        updates, averaged = zip(*((each.update, each.average is not None) for each in parameters), strict=True)
        self._prepare(updates, averaged)
        for space, parameter in zip(self._spaces, parameters, strict=True):
            space.load(parameter.tensors)
        return self._spaces[0]

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Train the weight and the bias on the batches, and return each batch's loss."""
        weight, bias = parameters
        if undecayed := self.lazy_decay(weight.update, weight.average is not None):
            space = self._load((weight._replace(update=undecayed), bias))
            return torch.cat([self._run(*piece) for piece in lazy_decay.pieces(parameters, batches, space)])
        self._load(parameters).apply_scale()
        return self._run(parameters, batches, _UNSCALED)

    def _run(self, parameters: Sequence[TrainedParameter], batches: Batches, scales: NDArray[np.float64]) -> Tensor:
        self._load(parameters)
        schedules = []
        for each in parameters:
            if each.update:
                schedules.append(Schedule(each.t, each.settings.ctypes.data, _stride(each.settings)))
            if each.average is not None:
                schedules.append(Schedule(each.averaged + 1, each.settings.ctypes.data, 0))
        steps, parts = len(batches.sizes), len(self._parts)
        losses, counters = np.empty((parts, steps)), np.zeros((2 * parts, training_loop.COUNTER_PITCH), np.int64)
        indices = [np.ascontiguousarray(values, np.int64) for values in (batches.order.numpy(), *batches[1:])]
        tables = _table(schedules), *indices, scales, losses, counters
        threads = parts if self._shards == self._slices == 1 else min(parts, available_threads())
        blocks = int((-(-batches.sizes // self._layout.block)).sum()) if self._slices > 1 else 0
        sizes = _stride(scales), threads, len(batches.order), steps, blocks
        job = Job._make([*self._job, *(table.ctypes.data for table in tables), *sizes])
        run_parts(self._kernel, array("q", job).tobytes(), threads)
        with np.errstate(all="ignore"):  # the caller reports divergence
            return torch.from_numpy(losses[0] if self._slices > 1 or parts == 1 else losses.sum(0))

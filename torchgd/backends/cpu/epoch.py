"""Many training steps of a linear model in one compiled call: the memory, the tables and the launch."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.layouts import choose_layout
from torchgd.backends.cpu.lazy_decay import shrinking_runs, without_decay
from torchgd.backends.cpu.one_row import train_singly
from torchgd.backends.cpu.records import Job, Labels, Part, Schedule
from torchgd.backends.cpu.training_loop import COUNTER_PITCH, train_part, train_shards
from torchgd.backends.cpu.updates import update_range
from torchgd.backends.cpu.workspace import Geometry, Shape, Workspace, buffers, round_up
from torchgd.backends.operands import Batches, LinearProblem, TrainedParameter, WorkspaceCache
from torchgd.backends.precision import numpy_dtype
from torchgd.formulas.rules import RUNNING_MEAN, Update
from torchgd.jit.compiler import Stage, traced_kernel
from torchgd.jit.simd import lanes_of
from torchgd.jit.threads import available_threads, run_parts, start_threads

_NO_FACTORS = np.ones(1)


def suits(problem: LinearProblem, batch_size: int) -> bool:
    """Whether these loops can be expected to beat torch's matrix products, which they do at every shape."""
    return not problem.loss.tied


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
        workspaces: keeps the tensors between runs. Without one, each run copies them in and out.
    """

    def __init__(
        self, problem: LinearProblem, batch_size: int, passes: float, workspaces: WorkspaceCache | None = None
    ) -> None:
        self._problem, self._dtype = problem, numpy_dtype(problem.X.dtype)
        self._cache, self._settles = workspaces or WorkspaceCache(), workspaces is None
        self._layout = layout = choose_layout(problem, batch_size, passes)
        self._ranges = len(layout.bounds) - 1
        self._pitch = round_up(layout.width, lanes_of(self._dtype))
        self._scores = buffers(layout.shards, self._ranges, layout.block * self._pitch, self._dtype)
        self._scratch = buffers(layout.shards, self._ranges, layout.scratch_bytes, np.dtype(np.uint8))
        y = (0, problem.y.data_ptr()) if problem.y.is_floating_point() else (problem.y.data_ptr(), 0)
        weights = 0 if problem.weights is None else problem.weights.data_ptr()
        self._rows, self._labels = _table(layout.rows), _table(Labels(problem.outputs, *y, weights, problem.mean))
        self._prepared_for: object = None

    def lazy_decay(self, update: Update | None, averaged: bool) -> Update | None:
        """What runs in place of the weight's update if its decay goes into a factor. Settling then rounds once."""
        return without_decay(update, averaged) if self._layout.few_touched else None

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Lay out the memory for the weight's and the bias's updates, and compile or load their kernels."""
        self._prepare((self.lazy_decay(updates[0], averaged[0]) or updates[0], updates[1]), tuple(averaged))

    def _workspace(self, name: str, shape: Shape, update: Update | None, averaged: bool) -> Workspace:
        """The workspaces's own, if that is laid out alike."""
        copies = 1 + (len(update.rule.state) if update else 0) + averaged
        geometry = Geometry(shape, self._dtype, self._layout.bounds, copies, self._layout.shards)
        kept = self._cache.by_name.get(name)
        if kept is None or kept.geometry != geometry:
            if kept:
                kept.give_back()
            self._cache.by_name[name] = Workspace(geometry)
        return self._cache.by_name[name]

    def _prepare(self, updates: tuple[Update | None, ...], averaged: tuple[bool, ...]) -> None:
        layout, dtype, loss = self._layout, self._dtype, self._problem.loss
        shapes = layout.shape, Shape(1, self._pitch, (1, 1))
        self._spaces = list(map(self._workspace, ("weight", "bias"), shapes, updates, averaged))
        if (updates, averaged, self._spaces) == self._prepared_for:
            return
        *gradient_stages, from_rows = layout.stages(updates[0])

        def address(stage: Stage | None) -> int:
            return 0 if layout.single or stage is None else stage.compiled().address

        changes = []
        for space, update, has_average, special in zip(self._spaces, updates, averaged, (from_rows, None), strict=True):
            size, copies = space.geometry.shape.size, space.geometry.copies
            if update:
                kernel = address(special or Stage(update_range, (update, dtype)))
                changes.append(space.changes(kernel, 0 if special else size, 0, copies))
            if has_average:
                kernel = address(Stage(update_range, (Update(RUNNING_MEAN), dtype)))
                changes.append(space.changes(kernel, size, copies - 1, 0))

        self._changes, self._parts = _table(list(zip(*changes, strict=True))), _table(list(self._all_parts()))
        gradient_kernels = map(address, gradient_stages)
        self._job = (self._parts.ctypes.data, *gradient_kernels, layout.block, self._changes.ctypes.data, len(changes))
        if layout.single:
            self._kernel = traced_kernel(train_singly, loss, dtype, updates, averaged)
        else:
            self._kernel = traced_kernel(train_part) if layout.shards == 1 else traced_kernel(train_shards, dtype)
        if len(self._parts) > 1:
            start_threads()
        self._prepared_for = updates, averaged, self._spaces

    def _all_parts(self) -> Iterator[Part]:
        layout, spaces = self._layout, self._spaces
        for shard, i in product(range(layout.shards), range(self._ranges)):
            first, last = layout.bounds[i : i + 2]
            tensors = [space.addresses[i, slot] for space in spaces for slot in (0, space.geometry.copies + shard)]
            yield Part._make(
                [
                    *(self._rows.ctypes.data, self._labels.ctypes.data),
                    *(first, last - first, self._pitch, shard, layout.shards),
                    *(*tensors, self._scores[1][shard, i], self._scratch[1][shard, i]),
                    *(layout.shape.size, *(space.stride for space in spaces)),
                ]
            )

    def _borrow(self, parameters: Sequence[TrainedParameter]) -> Workspace:
        """Have the parameters' tensors in the workspaces, and return the weight's."""
        updates, averaged = zip(*((trained.update, trained.average is not None) for trained in parameters), strict=True)
        self._prepare(updates, averaged)
        for space, trained in zip(self._spaces, parameters, strict=True):
            space.borrow(trained.tensors)
        return self._spaces[0]

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Train the weight and the bias on the batches, and return each batch's loss."""
        weight, bias = parameters
        undecayed = self.lazy_decay(weight.update, weight.average is not None)
        space = self._borrow((weight._replace(update=undecayed or weight.update), bias))
        if undecayed:
            losses = torch.cat([self._run(*piece) for piece in shrinking_runs(parameters, batches, space)])
        else:
            space.multiply_out()
            losses = self._run(parameters, batches, _NO_FACTORS)
        if self._settles:
            self._cache.write_back()
        return losses

    def _run(self, parameters: Sequence[TrainedParameter], batches: Batches, factors: NDArray[np.float64]) -> Tensor:
        self._borrow(parameters)
        records = []
        for trained in parameters:
            if trained.update:
                records.append(Schedule(trained.t, trained.settings.ctypes.data, _stride(trained.settings)))
            if trained.average is not None:
                records.append(Schedule(trained.averaged + 1, trained.settings.ctypes.data, 0))
        steps, parts = len(batches.sizes), len(self._parts)
        losses = np.empty((parts, steps))
        indices = (np.ascontiguousarray(values, np.int64) for values in (batches.order.numpy(), *batches[1:]))
        tables = _table(records), *indices, factors, losses, np.zeros((2 + parts, COUNTER_PITCH), np.int64)
        calls = parts if self._layout.shards == 1 else min(parts, available_threads())
        addresses = (table.ctypes.data for table in tables)
        job = Job._make([*self._job, *addresses, _stride(factors), parts, calls, len(batches.order), steps])
        run_parts(self._kernel, array("q", job).tobytes(), calls)
        with np.errstate(all="ignore"):  # the caller reports divergence
            return torch.from_numpy(losses.sum(0) if parts > 1 else losses[0])

"""The fused engine's loop, which hands whole runs of steps to compiled code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import ceil
from time import perf_counter
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchgd.backends.memory import is_plain, overlapping
from torchgd.backends.operands import Batches, EpochKernel, TrainedParameter, TrainingProblem, WorkspaceCache
from torchgd.backends.selection import compiled_back_end
from torchgd.formulas.rules import Update
from torchgd.optim.base import Group, RuleOptimizer, has_step_hooks
from torchgd.training.closed_form import ClosedForm
from torchgd.training.criterion import overridden
from torchgd.training.interrupts import InterruptGuard
from torchgd.training.snapshots import Average, held_parameters
from torchgd.training.sources.ahead import ROWS_AHEAD
from torchgd.training.task import FitTask

CALL_SECONDS = 0.2  # Ctrl-C waits for the call in progress
FIRST_CALL_WORK = 1 << 26  # multiply-adds: within that time on any machine, before this one's pace is known
MOST_ROWS_PER_CALL = 1 << 16  # so that their order and their losses stay in cache


def against_fusing(task: FitTask) -> str | None:
    """Why compiled code cannot stand in for the optimizer's own step, if there is a reason."""
    optimizer = task.optimizer
    if not isinstance(optimizer, RuleOptimizer):
        return f"{type(optimizer).__module__}.{type(optimizer).__name__} is not one of torchgd's optimizers"
    if has_step_hooks(optimizer):
        return "the optimizer has hooks"
    if optimizer.defaults["differentiable"]:
        return "the optimizer is differentiable"
    listed = held_parameters(optimizer)
    if len(set(listed)) < len(listed):
        return "the optimizer lists a parameter twice"
    own = list(task.model.parameters())
    if not all(map(is_plain, own)) or overlapping(dict(enumerate([p] for p in own))):
        return "the parameters are not plain tensors with memory of their own"
    if not all(is_plain(tensor) or tensor.is_sparse_csr for tensor in task.rows.pair):
        return "the data is a tensor subclass"
    return overridden(optimizer, RuleOptimizer, ("step", "zero_grad"))


def compiled_epoch(task: FitTask, form: ClosedForm, workspaces: WorkspaceCache) -> EpochKernel | str:
    """A back end's kernel for the task, or why there is none."""
    rows = form.rows
    optimizer = cast(RuleOptimizer, task.optimizer)
    y, weights = (None if tensor is None else tensor.resolve_neg().contiguous() for tensor in (rows.y, rows.weights))
    problem = TrainingProblem(
        loss=form.loss,
        X=rows.X,
        y=cast(Tensor, y),
        weights=weights,
        outputs=form.outputs,
        mean=task.criterion.mean,
        memo=rows.memo,
        state_tensors=max(len(optimizer.rule(group).state) for group in optimizer.param_groups),
        hidden=form.hidden,
        clip_norm=task.clip_norm,
    )
    wanted = task.engine == "fused" or all(group.get("fused") is not False for group in optimizer.param_groups)
    if not wanted:
        return "the optimizer was made with fused=False"
    back_end = compiled_back_end("epoch", rows.X.device, wanted)
    device = rows.X.device.type
    if back_end is None:
        return f"no compiler is at hand for the device {device!r}"
    if not back_end.suits(problem, task.batch_size):
        return f"the compiled loop for the device {device!r} does not take this model, batch size or clipping"
    return back_end.Epoch(problem, task.batch_size, task.passes, workspaces)


class FusedLoop:
    """Trains a chain of layers with one of our optimizers, in calls of the kernel that are short enough for Ctrl-C.

    Args:
        previous: the loop on the last chunk of rows, whose pace is known.
    """

    def __init__(self, task: FitTask, form: ClosedForm, epoch: EpochKernel, previous: FusedLoop | None) -> None:
        self._task = task
        self._epoch = epoch
        self._optimizer = cast(RuleOptimizer, task.optimizer)
        self._parameters = form.parameters
        row_entries = task.rows.entries / len(task.rows) + 8  # a row costs as much as 8 more entries would
        self._batch_entries: float = task.batch_size * row_entries
        if previous:
            steps = previous._steps_per_call * min(1, previous._batch_entries / self._batch_entries)
        else:
            first, *later = self._parameters[::2]
            first_work = self._batch_entries * len(first) + first.numel()
            steps = FIRST_CALL_WORK / (first_work + task.batch_size * sum(weight.numel() for weight in later))
        self._steps_per_call: int = max(1, int(steps))

    @property
    def epochs_per_call(self) -> int:
        """How many epochs are worth one call, without averaging."""
        rows = self._task.rows
        updates, _ = self._updates(self._groups())
        if self._epoch.lazy_decay(updates[0], averaged=False):
            return 1  # the weights are rounded after each call, and where that falls must not depend on the clock
        most_rows = MOST_ROWS_PER_CALL if rows.X.is_cpu else ROWS_AHEAD
        return max(1, min(self._steps_per_call // ceil(len(rows) / self._task.batch_size), most_rows // len(rows)))

    @cached_property
    def _in_order(self) -> Tensor:
        return torch.arange(len(self._task.rows), device=self._task.rows.X.device)

    def _groups(self) -> list[Group | None]:
        """The group that trains each parameter; None for one that is left alone."""
        owners = {p: group for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad}
        return [owners.get(p) for p in self._parameters]

    def _updates(self, groups: Sequence[Group | None]) -> tuple[list[Update | None], list[list[float]]]:
        """Each parameter's update, and its settings as they are now."""
        pairs = [(None, []) if group is None else self._optimizer.update(group) for group in groups]
        return [update for update, _ in pairs], [list(map(float, settings)) for _, settings in pairs]

    def _plan(
        self, most: int, scheduler: LRScheduler | None, average: Average | None
    ) -> tuple[list[TrainedParameter], int]:
        """Describe at most so many steps, move the scheduler and the counters past them, and count them."""
        optimizer = self._optimizer
        groups = self._groups()
        updates, settings = self._updates(groups)
        fresh = [
            group is not None and optimizer.prepare_state(p, group)
            for p, group in zip(self._parameters, groups, strict=True)
        ]
        states = [optimizer.state.get(p, {}) for p in self._parameters]
        vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it steps before the optimizer

        table = [settings]  # for each step, or once for them all
        count = most
        if scheduler:
            for count in range(1, most + 1):
                scheduler.step()
                next_updates, settings = self._updates(groups)
                if count == most or next_updates != updates:
                    break
                table.append(settings)

        parameters = []
        for i, (p, update, own) in enumerate(zip(self._parameters, updates, states, strict=True)):
            t = 1 if fresh[i] else 2  # a rule that keeps no count only needs to know whether this is its first step
            own_settings = np.array([row[i] for row in table])
            if update and optimizer.keeps_count(update.rule):
                t, own_settings = optimizer.advance(p, update, own_settings, count)
            state = [own[name] for name in update.rule.state] if update else []
            mean = average.means.get(p) if average else None
            averaged = average.count if average else 0
            parameters.append(TrainedParameter(p, update, state, t, own_settings, mean, averaged))
        if average:
            average.count += count
        return parameters, count

    def train(
        self, steps: Batches, scheduler: LRScheduler | None, average: Average | None, uninterrupted: InterruptGuard
    ) -> Tensor:
        """Take the steps, and return the loss of each."""
        steps = steps._replace(order=self._in_order) if steps.order is None else steps
        updates, _ = self._updates(self._groups())
        averaged = [average is not None and p in average.means for p in self._parameters]
        self._epoch.prepare(updates, averaged)  # compiling can take seconds, so it happens while Ctrl-C is not held
        losses = []
        done = 0
        while done < len(steps.sizes):
            with uninterrupted, torch.no_grad():
                start = perf_counter()
                most = min(self._steps_per_call, len(steps.sizes) - done)
                parameters, count = self._plan(most, scheduler, average)
                losses.append(self._epoch.run(parameters, steps.part(done, done + count)))
                seconds = perf_counter() - start
            done += count
            pace = max(1, int(count * CALL_SECONDS / seconds))
            # A short run's time is mostly overhead, and says only that the pace is no slower.
            self._steps_per_call = pace if seconds > CALL_SECONDS else max(pace, self._steps_per_call)
        return torch.cat(losses) if len(losses) > 1 else losses[0]

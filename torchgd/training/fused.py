"""The engine that hands whole runs of steps to compiled code."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil
from time import perf_counter
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.operands import Batches, EpochKernel, LinearProblem, TrainedParameter
from torchgd.formulas.rules import Update
from torchgd.optim.base import Group, RuleOptimizer
from torchgd.optim.plan import COUNTER
from torchgd.training.engine import Engine
from torchgd.training.sources.orders import ROWS_AHEAD
from torchgd.training.task import Task

CALL_SECONDS = 0.2  # Ctrl-C waits for the call in progress
FIRST_CALL_WORK = 1 << 26  # multiply-adds: within that time on any machine, before this one's pace is known
MOST_ROWS_PER_CALL = 1 << 16  # so that their order and their losses stay in cache


def problem_of(task: Task) -> LinearProblem:
    assert task.closed_form and isinstance(task.optimizer, RuleOptimizer)
    model, rows = task.closed_form
    y, weights = (None if tensor is None else tensor.resolve_neg().contiguous() for tensor in (rows.y, rows.weights))
    state = max(len(task.optimizer.rule(group).state) for group in task.optimizer.param_groups)
    mean = task.reduction == "mean"
    return LinearProblem(model.objective, rows.X, cast(Tensor, y), weights, model.out_features, mean, rows.memo, state)


class FusedEngine(Engine):
    """A linear model with one of our optimizers.

    Args:
        epoch: a back end's loop for the task's problem.
    """

    name = "fused"

    def __init__(self, task: Task, epoch: EpochKernel) -> None:
        super().__init__(task)
        assert task.closed_form
        self._epoch, self._optimizer = epoch, cast(RuleOptimizer, task.optimizer)
        weight, bias = self._parameters = tuple(task.closed_form.model.parameters())
        self._batch_entries = task.batch_size * (task.rows.entries / len(task.rows) + 8)
        self._steps_per_call = max(1, int(FIRST_CALL_WORK / (self._batch_entries * len(bias) + weight.numel())))

    def following(self, other: Engine) -> Self:
        if isinstance(other, FusedEngine):
            self._steps_per_call = max(
                1, int(other._steps_per_call * min(1, other._batch_entries / self._batch_entries))
            )
        return super().following(other)

    @property
    def epochs_per_call(self) -> int:
        rows = len(self.task.rows)
        steps = ceil(rows / self.task.batch_size)
        most_rows = MOST_ROWS_PER_CALL if self.task.rows.X.is_cpu else ROWS_AHEAD
        return 1 if self._fixed_steps_per_call() else max(1, min(self._steps_per_call // steps, most_rows // rows))

    @cached_property
    def _in_order(self) -> Tensor:
        return torch.arange(len(self.task.rows), device=self.task.rows.X.device)

    def _preparation(self) -> tuple[list[Update | None], list[bool]]:
        averaged = [self.average is not None and p in self.average.means for p in self._parameters]
        return self._updates(self._groups())[0], averaged

    def _fixed_steps_per_call(self) -> int | None:
        """Lazy decay is rounded at the end of each call, and where that falls must not depend on the clock."""
        updates, averaged = self._preparation()
        if not self._epoch.lazy_decay(updates[0], averaged[0]):
            return None
        return ceil(FIRST_CALL_WORK / (self._batch_entries * ceil(len(self._parameters[1]) / 16)))

    def _groups(self) -> list[Group | None]:
        """The group that trains the weight and the one that trains the bias; None for one that is left alone."""
        owners = {p: group for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad}
        return [owners.get(p) for p in self._parameters]

    def _updates(self, groups: Sequence[Group | None]) -> tuple[list[Update | None], list[list[float]]]:
        pairs = [(None, []) if group is None else self._optimizer.update(group) for group in groups]
        return [update for update, _ in pairs], [list(map(float, settings)) for _, settings in pairs]

    def _plan(self, most: int) -> tuple[list[TrainedParameter], int]:
        """Describe at most so many steps, move the scheduler and the counters past them, and count them."""
        optimizer, groups = self._optimizer, self._groups()
        updates, settings = self._updates(groups)
        fresh = [
            group is not None and optimizer.prepare_state(p, group)
            for p, group in zip(self._parameters, groups, strict=True)
        ]
        states = [optimizer.state.get(p, {}) for p in self._parameters]
        vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it steps before the optimizer

        table, count = [settings], most
        if self.scheduler:
            for count in range(1, most + 1):
                self.scheduler.step()
                next_updates, settings = self._updates(groups)
                if count == most or next_updates != updates:
                    break
                table.append(settings)

        parameters = []
        for i, (p, update, own) in enumerate(zip(self._parameters, updates, states, strict=True)):
            t = 1 if fresh[i] else 2
            if update and (optimizer.counts_steps or update.rule.counts_steps):
                t = int(own[COUNTER]) + 1
                own[COUNTER] += count
            state = [own[name] for name in update.rule.state] if update else []
            average = (self.average.means.get(p), self.average.count) if self.average else (None, 0)
            parameters.append(TrainedParameter(p, update, state, t, np.array([row[i] for row in table]), *average))
        if self.average:
            self.average.count += count
        return parameters, count

    def _steps(self, steps: Batches) -> Tensor:
        steps = steps._replace(order=self._in_order) if steps.order is None else steps
        # Compiling can take seconds, so it happens while Ctrl-C is not held.
        self._epoch.prepare(*self._preparation())
        fixed = self._fixed_steps_per_call()
        losses, done = [], 0
        while done < len(steps.sizes):
            with self.uninterrupted, torch.no_grad():
                start = perf_counter()
                parameters, count = self._plan(min(fixed or self._steps_per_call, len(steps.sizes) - done))
                losses.append(self._epoch.run(parameters, steps.part(done, done + count)))
                seconds = perf_counter() - start
            done += count
            pace = max(1, int(count * CALL_SECONDS / seconds))
            # A short run's time is mostly overhead, and says only that the pace is no slower.
            self._steps_per_call = pace if seconds > CALL_SECONDS else max(pace, self._steps_per_call)
        return torch.cat(losses) if len(losses) > 1 else losses[0]

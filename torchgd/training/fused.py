"""The engine that hands whole runs of steps to compiled code."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchgd.backends.operands import Batches, LinearProblem, TrainedParameter
from torchgd.formulas.rules import Update
from torchgd.optim.plan import COUNTER
from torchgd.training.engine import Engine
from torchgd.training.rows import Steps
from torchgd.training.task import Task

CALL_SECONDS = 0.2  # Ctrl-C waits for the call in progress
FIRST_CALL_WORK = 1 << 26  # multiply-adds: within that time on any machine, before this one's pace is known
MOST_ROWS_PER_CALL = 1 << 16  # so that their order and their losses stay in cache


def problem_of(task: Task) -> LinearProblem:
    model: Any = task.model
    optimizer: Any = task.optimizer
    X, weights = task.rows.X, task.rows.weights
    y = task.labels.resolve_neg().contiguous()
    weights = None if weights is None else weights.resolve_neg().contiguous()
    state = max(len(optimizer.rule(group).state) for group in optimizer.param_groups)
    return LinearProblem(
        model.objective, X, y, weights, model.out_features, task.reduction == "mean", task.rows.memo, state
    )


class FusedEngine(Engine):
    """One of our linear models with one of our optimizers.

    Args:
        epoch: a back end's loop for the task's problem.
    """

    name = "fused"

    def __init__(self, task: Task, epoch: Any) -> None:
        super().__init__(task)
        self._epoch, self._optimizer = epoch, task.optimizer
        weight, bias = self._parameters = tuple(task.model.parameters())
        self._batch_entries = task.batch_size * (task.rows.entries / len(task.rows) + 8)
        self._pace = max(1, int(FIRST_CALL_WORK / (self._batch_entries * len(bias) + weight.numel())))

    def following(self, other: Engine) -> Self:
        if isinstance(other, FusedEngine):
            self._pace = max(1, int(other._pace * min(1, other._batch_entries / self._batch_entries)))
        return super().following(other)

    @property
    def epochs_per_call(self) -> int:
        rows = len(self.task.rows)
        steps = ceil(rows / self.task.batch_size)
        return 1 if self._fixed_pace() else max(1, min(self._pace // steps, MOST_ROWS_PER_CALL // rows))

    @cached_property
    def _in_order(self) -> Tensor:
        return torch.arange(len(self.task.rows), device=self.task.rows.X.device)

    def _preparation(self) -> tuple[list[Update | None], list[bool]]:
        averaged = [self.average is not None and p in self.average.means for p in self._parameters]
        return self._updates(self._groups())[0], averaged

    def _fixed_pace(self) -> int | None:
        """Decay in a factor is rounded at the end of each call, and where that falls must not depend on the clock."""
        updates, averaged = self._preparation()
        if not self._epoch.lazy_decay(updates[0], averaged[0]):
            return None
        return ceil(FIRST_CALL_WORK / (self._batch_entries * ceil(len(self._parameters[1]) / 16)))

    def _groups(self) -> list[Any]:
        """The group that trains the weight and the one that trains the bias; None for one that is left alone."""
        owners = {p: group for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad}
        return [owners.get(p) for p in self._parameters]

    def _updates(self, groups: Sequence[Any]) -> tuple[list[Update | None], list[list[float]]]:
        optimizer: Any = self._optimizer
        pairs: list[Any] = [(None, []) if group is None else optimizer.update(group) for group in groups]
        return [update for update, _ in pairs], [list(map(float, settings)) for _, settings in pairs]

    def _plan(self, most: int) -> tuple[list[TrainedParameter], int]:
        """The parameters of the next steps, and their number. It advances everything but the tensors past them."""
        optimizer: Any = self._optimizer
        groups = self._groups()
        updates, settings = self._updates(groups)
        fresh = [
            bool(group) and optimizer.prepare_state(p, group) for p, group in zip(self._parameters, groups, strict=True)
        ]
        states = [optimizer.state.get(p, {}) for p in self._parameters]
        optimizer._opt_called = True  # or a scheduler would warn that it steps before the optimizer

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

    def _steps(self, steps: Steps) -> Tensor:
        order, starts, sizes = self._in_order if steps.order is None else steps.order, steps.starts, steps.sizes
        # Compiling can take seconds, so it happens while Ctrl-C is not held.
        self._epoch.prepare(*self._preparation())
        fixed = self._fixed_pace()
        losses, done = [], 0
        while done < len(sizes):
            with self.uninterrupted, torch.no_grad():
                start = perf_counter()
                parameters, count = self._plan(min(fixed or self._pace, len(sizes) - done))
                run = slice(done, done + count)
                losses.append(self._epoch.run(parameters, Batches(order, starts[run], sizes[run])))
                seconds = perf_counter() - start
            done += count
            pace = max(1, int(count * CALL_SECONDS / seconds))
            # A short run's time is mostly overhead, and says only that the pace is no slower.
            self._pace = pace if seconds > CALL_SECONDS else max(pace, self._pace)
        return torch.cat(losses) if len(losses) > 1 else losses[0]

"""The engine that hands whole runs of steps to compiled code."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.operands import Batches, Course, Problem
from torchgd.formulas.rules import Update
from torchgd.optim.plan import COUNTER
from torchgd.training.engine import Engine
from torchgd.training.task import Task

CALL_SECONDS = 0.2  # Ctrl-C waits for the call in progress
FIRST_CALL_WORK = 1 << 26  # multiply-adds: within that time on any machine, before this one's pace is known
MOST_ROWS_PER_CALL = 1 << 22  # bounds the memory that their order takes


def problem_of(task: Task) -> Problem:
    model: Any = task.model
    X, weights = task.rows.X, task.rows.weights
    y = task.labels.resolve_neg().contiguous()
    weights = None if weights is None else weights.resolve_neg().contiguous()
    return Problem(model.objective, X, y, weights, model.out_features, task.reduction == "mean")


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
        X = task.rows.X
        per_row = X.values().numel() / len(X) if X.is_sparse_csr else X.shape[1]
        self._pace = max(1, int(FIRST_CALL_WORK / (task.batch_size * (per_row + 8) * len(bias) + weight.numel())))

    @property
    def epochs_per_call(self) -> int:
        return max(1, min(self._pace // len(self.sizes), MOST_ROWS_PER_CALL // len(self.task.rows)))

    def _groups(self) -> list[Any]:
        """The group that trains the weight and the one that trains the bias; None for one that is left alone."""
        owners = {p: group for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad}
        return [owners.get(p) for p in self._parameters]

    def _updates(self, groups: Sequence[Any]) -> tuple[list[Update | None], list[list[float]]]:
        optimizer: Any = self._optimizer
        pairs: list[Any] = [(None, []) if group is None else optimizer.update(group) for group in groups]
        return [update for update, _ in pairs], [list(map(float, settings)) for _, settings in pairs]

    def _plan(self, most: int) -> tuple[list[Course], int]:
        """The courses of the next steps, and their number. It advances everything but the tensors past them."""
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

        courses = []
        for i, (p, update, own) in enumerate(zip(self._parameters, updates, states, strict=True)):
            t = 1 if fresh[i] else 2
            if update and optimizer.counts_steps:
                t = int(own[COUNTER]) + 1
                own[COUNTER] += count
            state = [own[name] for name in update.rule.state] if update else []
            average = (self.average.means.get(p), self.average.count) if self.average else (None, 0)
            courses.append(Course(p, update, state, t, np.array([row[i] for row in table]), *average))
        if self.average:
            self.average.count += count
        return courses, count

    def _steps(self, order: Tensor | None, starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Tensor:
        if order is None:
            order = torch.arange(len(self.task.rows), device=self.task.rows.X.device)
        # Compiling can take seconds, so it happens while Ctrl-C is not held.
        averaged = [self.average is not None and p in self.average.means for p in self._parameters]
        self._epoch.prepare(self._updates(self._groups())[0], averaged)
        losses, done = [], 0
        while done < len(sizes):
            with self.hold, torch.no_grad():
                start = perf_counter()
                courses, count = self._plan(min(self._pace, len(sizes) - done))
                run = slice(done, done + count)
                losses.append(self._epoch.run(courses, Batches(order, starts[run], sizes[run])))
                seconds = perf_counter() - start
            done += count
            pace = max(1, int(count * CALL_SECONDS / seconds))
            # A short run's time is mostly overhead, and says only that the pace is no slower.
            self._pace = pace if seconds > CALL_SECONDS else max(pace, self._pace)
        return torch.cat(losses)

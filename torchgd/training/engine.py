"""Take steps on rows, in the quickest way that gives the steps which autograd would.

| Engine | Gradient | Update |
|---|---|---|
| autograd | `backward()` | the optimizer's `step()` |
| eager | a linear model's closed form, by matrix products | the optimizer's `step()` |
| fused | both in compiled code, many steps to a call: see `fused` | |
"""

import inspect
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchgd.backends.operands import Batches, WorkspaceCache
from torchgd.nn.inputs import targets_of
from torchgd.nn.linear import total
from torchgd.training.closed_form import ClosedForm, against_model, closed_form
from torchgd.training.fused import FusedLoop, against_fusing, compiled_epoch
from torchgd.training.interrupts import InterruptGuard
from torchgd.training.rows import TensorRows
from torchgd.training.snapshots import Average
from torchgd.training.task import Task

ENGINES = ("auto", "fused", "eager", "autograd")


class Engine:
    """Takes a task's steps, on its own rows until `turn_to` gives it others.

    Attributes:
        scheduler: stepped after each batch.
        average: given the weights after each batch.
    """

    def __init__(self, task: Task, scheduler: LRScheduler | None = None) -> None:
        self.task, self.scheduler = task, scheduler
        self.average: Average | None = None
        self.uninterrupted, self._workspaces = InterruptGuard(), WorkspaceCache()
        self._fused: FusedLoop | None = None
        self._choose(task)

    @property
    def name(self) -> str:
        return "fused" if self._fused else "eager" if self._form else "autograd"

    @property
    def epochs_per_call(self) -> int:
        """How many epochs are worth one call to `train`, when nothing must happen between them."""
        return self._fused.epochs_per_call if self._fused else 1

    def _choose(self, task: Task) -> None:
        form = permitted_form(task)
        epoch = form and task.engine != "eager" and compiled_epoch(task, form, self._workspaces)
        self._fused = FusedLoop(task, form, epoch, self._fused) if form and epoch else None
        self._current, self._form = task, form

    def turn_to(self, rows: TensorRows, batch_size: int) -> None:
        """Take the next steps on these rows."""
        if rows is not self._current.rows:
            self._choose(self._current._replace(rows=rows, batch_size=batch_size))

    def keep_faithful(self) -> None:
        """Go on with autograd if a callback has added a hook or the like."""
        task = self._current
        if self._form and (against_model(task.criterion) or (self._fused and against_fusing(task))):
            self._choose(task._replace(engine="autograd"))

    def train(self, steps: Batches, write_back: bool = True) -> NDArray[np.float64]:
        """Take the steps, and return the loss of each. Without `write_back` the weights stay stale for now."""
        if steps.order is not None:
            steps = steps._replace(order=steps.order.to(self.task.rows.X.device))
        losses = self._steps(steps).cpu().double().numpy()
        if write_back:
            self.write_back()
        return losses

    def write_back(self) -> None:
        """Have the back end write back the tensors that it keeps in a layout of its own."""
        with self.uninterrupted, torch.no_grad():
            self._workspaces.write_back()

    def _steps(self, steps: Batches) -> Tensor:
        if self._fused:
            return self._fused.train(steps, self.scheduler, self.average, self.uninterrupted)
        self.write_back()  # the last chunk may have been fused
        rows = self._form.rows if self._form else self._current.rows
        # The losses stay on the device until the end, so that no step waits for it.
        return torch.stack([self._step(batch) for batch in rows.batches(steps)])

    @cached_property
    def _needs_closure(self) -> bool:
        """Where a closure is optional the gradient comes first, as hooks that clip it expect."""
        closure = inspect.signature(type(self.task.optimizer).step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def _step(self, batch: TensorRows) -> Tensor:
        optimizer = self.task.optimizer
        losses = [] if self._needs_closure else [self._differentiate(batch)]

        def closure() -> Any:
            needs_gradient = getattr(optimizer, "needs_gradient", True)
            with torch.set_grad_enabled(needs_gradient):
                losses.append(self._differentiate(batch) if needs_gradient else self.task.criterion(batch))
            return losses[-1]

        with self.uninterrupted:
            optimizer.step(*[closure] * self._needs_closure)
            if self.scheduler:
                self.scheduler.step()
            if self.average:
                self.average.add()
        return losses[0].reshape(())

    def _differentiate(self, batch: TensorRows) -> Tensor:
        """Set the parameters' gradients, and return the loss."""
        if self._form:
            return _differentiate_linear(self._form, batch, self.task.criterion.mean)
        self.task.optimizer.zero_grad()
        with torch.enable_grad():
            loss = self.task.criterion(batch)
            loss.backward()
        return loss.detach()


@torch.no_grad()
def _differentiate_linear(form: ClosedForm, batch: TensorRows, mean: bool) -> Tensor:
    weight, bias = form.parameters
    scores, targets = torch.addmm(bias, batch.X, weight.T), targets_of(batch.y, weight)
    share: Tensor | float = 1 / len(batch) if mean else 1.0
    if batch.weights is not None:
        share = batch.weights[:, None] * share
    slopes = form.loss.slope(scores, targets) * share
    for p, gradient in ((weight, (slopes.T @ batch.X).contiguous()), (bias, slopes.sum(0))):
        p.grad = gradient if p.requires_grad else None
    return total(form.loss.value(scores, targets) * share)


def permitted_form(task: Task) -> ClosedForm | None:
    """The closed form, unless autograd is asked for, or is needed to be faithful."""
    if task.engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {task.engine!r}.")
    if task.engine == "autograd":
        return None
    form = closed_form(task.criterion, task.rows)
    if isinstance(form, ClosedForm) and task.engine != "eager":
        form = against_fusing(task) or form
    if isinstance(form, ClosedForm):
        return form
    if task.engine != "auto":
        raise ValueError(f"The {task.engine} engine cannot run this fit: {form}. Use engine='auto'.")
    return None

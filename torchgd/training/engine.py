"""Take steps on rows, in the quickest way that gives the steps which autograd would.

| Engine | Gradient | Update |
|---|---|---|
| autograd | `backward()` | the optimizer's `step()` |
| eager | a chain's closed form, by matrix products: see `eager` | the optimizer's `step()` |
| fused | both in compiled code, many steps to a call: see `fused` | |
"""

import inspect
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchgd.backends.operands import Batches, WorkspaceCache
from torchgd.training import eager
from torchgd.training.closed_form import ClosedForm, Recognised, closed_form, recognise
from torchgd.training.fused import FusedLoop, against_fusing, compiled_epoch
from torchgd.training.interrupts import InterruptGuard
from torchgd.training.rows import TensorRows
from torchgd.training.snapshots import Average, trained_parameters
from torchgd.training.task import FitTask

ENGINES = ("auto", "fused", "eager", "autograd")


class Engine:
    """Takes a task's steps, on its own rows until `use_rows` gives it others.

    Attributes:
        scheduler: stepped after each batch.
        average: given the weights after each batch.
        reason: why the steps are not fused; None if they are.
    """

    def __init__(self, task: FitTask, scheduler: LRScheduler | None = None) -> None:
        if task.engine not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {task.engine!r}.")
        self.task = task
        self.scheduler = scheduler
        self.average: Average | None = None
        self.reason: str | None = None
        self.uninterrupted = InterruptGuard()
        self._workspaces = WorkspaceCache()
        self._current = task  # with the latest rows
        self._recognised = _recognised(task)
        self._form: ClosedForm | None = None
        self._fused: FusedLoop | None = None
        self._may_use_autograd = task.engine in ("auto", "autograd")
        self._choose()

    @property
    def name(self) -> str:
        if self._fused:
            return "fused"
        return "eager" if self._form else "autograd"

    @property
    def epochs_per_call(self) -> int:
        """How many epochs are worth one call to `train`, when nothing must happen between them."""
        return self._fused.epochs_per_call if self._fused else 1

    def _choose(self) -> None:
        """Settle how the steps on the current rows are taken."""
        task = self._current
        previous = self._fused
        form = _permitted_form(task, self._recognised)
        if isinstance(form, str):
            if not self._may_use_autograd:
                raise ValueError(f"The {task.engine} engine cannot run this fit: {form}. Use engine='auto'.")
            self._form = None
            self._fused = None
            self.reason = form
            return
        self._form = form
        self._fused = None
        if task.engine == "eager":
            self.reason = "engine='eager' was asked for"
        elif task.engine == "auto" and task.single_steps and not task.rows.X.is_sparse_csr:
            self.reason = "the steps come one at a time, and setting up a compiled loop takes longer than a step"
        elif isinstance(epoch := compiled_epoch(task, form, self._workspaces), str):
            self.reason = epoch
        else:
            self._fused = FusedLoop(task, form, epoch, previous)
            self.reason = None

    def use_rows(self, rows: TensorRows, batch_size: int) -> None:
        """Take the next steps on these rows."""
        before = self._current.rows
        if rows is before:
            return
        self._current = self._current._replace(rows=rows, batch_size=batch_size)
        if rows.X.shape[1:] != before.X.shape[1:]:
            self._recognised = _recognised(self._current)
        self._choose()

    def recheck(self) -> None:
        """Choose again if a callback has added a hook, or changed a layer or an option of the loss."""
        if isinstance(self._recognised, str):
            return
        recognised = _recognised(self._current)
        if recognised != self._recognised or (self._fused and against_fusing(self._current)):
            self._recognised = recognised
            self._may_use_autograd = True
            self._choose()

    def train(self, steps: Batches, write_back: bool = True) -> NDArray[np.float64]:
        """Take the steps, and return the loss of each. Without `write_back` the weights stay stale for now."""
        if steps.order is not None:
            steps = steps._replace(order=steps.order.to(self.task.rows.X.device))
        runs = self._form.runs(steps) if self._form else [steps]
        losses = np.concatenate([self._steps(run).cpu().double().numpy() for run in runs])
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
        """Returns the batch's loss before the step."""
        optimizer = self.task.optimizer
        losses = [] if self._needs_closure else [self._differentiate(batch)]

        def closure() -> Tensor:
            needs_gradient = getattr(optimizer, "needs_gradient", True)
            with torch.set_grad_enabled(needs_gradient):
                losses.append(self._differentiate(batch) if needs_gradient else self.task.criterion(batch))
            return losses[-1]

        with self.uninterrupted:
            if self._needs_closure:
                optimizer.step(closure)  # type: ignore[arg-type]
            else:
                optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            if self.average:
                self.average.add()
        return losses[0].reshape(())

    def _differentiate(self, batch: TensorRows) -> Tensor:
        """Set the parameters' gradients, and return the loss."""
        task = self.task
        if self._form:
            loss = eager.differentiate(self._form, batch, task.criterion.mean)
        else:
            task.optimizer.zero_grad()
            with torch.enable_grad():
                loss = task.criterion(batch)
                loss.backward()
        if task.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(trained_parameters(task.optimizer), task.clip_norm)
        return loss.detach()


def _recognised(task: FitTask) -> Recognised | str:
    return "engine='autograd' was asked for" if task.engine == "autograd" else recognise(task.criterion, task.rows)


def _permitted_form(task: FitTask, recognised: Recognised | str) -> ClosedForm | str:
    """The closed form, or why autograd must run. Only the eager engine takes any optimizer, and only if asked to."""
    if isinstance(recognised, str):
        return recognised
    if task.engine != "eager" and (reason := against_fusing(task)):
        return reason
    return closed_form(recognised, task.criterion, task.rows)


def may_fuse(task: FitTask) -> bool:
    """Whether the fused engine would take the task, on a device that has compiled loops for it."""
    return task.engine != "eager" and isinstance(_permitted_form(task, _recognised(task)), ClosedForm)

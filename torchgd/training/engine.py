"""The engines that take one step at a time, and what every engine shares."""

import inspect
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchgd.backends.operands import Batches
from torchgd.nn.inputs import targets_of
from torchgd.nn.linear import total
from torchgd.training.interrupts import InterruptGuard
from torchgd.training.rows import TensorRows
from torchgd.training.snapshots import Average
from torchgd.training.task import Task


class Engine:
    """Takes steps on a task's rows.

    Attributes:
        scheduler: stepped after each batch.
        average: given the weights after each batch.
    """

    name: str

    def __init__(self, task: Task) -> None:
        self.task, self.uninterrupted = task, InterruptGuard()
        self.scheduler: LRScheduler | None = None
        self.average: Average | None = None

    def following(self, other: "Engine") -> Self:
        """This engine, set to go on with the other's fit."""
        self.uninterrupted, self.scheduler, self.average = other.uninterrupted, other.scheduler, other.average
        return self

    @property
    def epochs_per_call(self) -> int:
        """How many epochs are worth one call to `train`, when nothing must happen between them."""
        return 1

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
            self.task.workspaces.write_back()

    def _steps(self, steps: Batches) -> Tensor:
        raise NotImplementedError


class AutogradEngine(Engine):
    """Any module with any loss and any optimizer."""

    name = "autograd"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._rows = task.rows
        self._loss = task.criterion
        closure = inspect.signature(type(task.optimizer).step).parameters.get("closure")
        # Where a closure is optional the gradient comes first, as hooks that clip it expect.
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._needs_gradient = getattr(task.optimizer, "needs_gradient", True)

    def _differentiate(self, batch: TensorRows) -> Tensor:
        """Set the parameters' gradients, and return the loss."""
        self.task.optimizer.zero_grad()
        with torch.enable_grad():
            loss = self._loss(batch)
            loss.backward()
        return loss.detach()

    def _step(self, batch: TensorRows) -> Tensor:
        losses = [] if self._needs_closure else [self._differentiate(batch)]

        def closure() -> Any:
            with torch.set_grad_enabled(self._needs_gradient):
                losses.append(self._differentiate(batch) if self._needs_gradient else self._loss(batch))
            return losses[-1]

        with self.uninterrupted:
            self.task.optimizer.step(*[closure] * self._needs_closure)
            if self.scheduler:
                self.scheduler.step()
            if self.average:
                self.average.add()
        return losses[0].reshape(())

    def _steps(self, steps: Batches) -> Tensor:
        self.write_back()  # another chunk may have had another engine
        # The losses stay on the device until the end, so that no step waits for it.
        return torch.stack([self._step(batch) for batch in self._rows.batches(steps)])


class EagerEngine(AutogradEngine):
    """A linear model's closed-form gradient, by matrix products."""

    name = "eager"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.closed_form
        self._model, self._rows = task.closed_form

    @torch.no_grad()
    def _differentiate(self, batch: TensorRows) -> Tensor:
        model = self._model
        scores, targets = model.forward(batch.X), targets_of(batch.y, model.weight)
        share: Tensor | float = 1 / len(batch) if self.task.reduction == "mean" else 1.0
        if batch.weights is not None:
            share = batch.weights[:, None] * share
        for p, gradient in zip(model.parameters(), model.gradient_at(batch.X, scores, targets, share), strict=True):
            p.grad = gradient if p.requires_grad else None
        return total(model.objective.value(scores, targets) * share)

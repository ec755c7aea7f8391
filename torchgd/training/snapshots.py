"""Copies of a fit's tensors, to go back to or to average."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.backends.precision import working_dtype
from torchgd.formulas.rules import running_mean

T = TypeVar("T")


def held_parameters(optimizer: Optimizer) -> list[Tensor]:
    """In the order that its `state_dict` numbers them."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in held_parameters(optimizer) if p.requires_grad]


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@torch.no_grad()
def assign(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _copied(value: T) -> T:
    return cast(T, value.detach().clone()) if isinstance(value, Tensor) else deepcopy(value)


class Snapshot:
    """A model's parameters and buffers, and the optimizer's state if one is given, as they are now."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        self._model = model
        self._optimizer = optimizer
        self._state = {} if optimizer is None else optimizer.state
        self.values = [_copied(tensor) for tensor in tensors_of(self._model)]
        self._saved = {p: {name: _copied(value) for name, value in own.items()} for p, own in self._state.items()}

    def restore(self) -> None:
        assign(tensors_of(self._model), self.values)
        self._state.clear()
        self._state.update({p: {name: _copied(value) for name, value in own.items()} for p, own in self._saved.items()})

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The same for a while."""
        present = Snapshot(self._model, self._optimizer)
        try:
            self.restore()
            yield
        finally:
            present.restore()


class Average:
    """The running mean of the parameters over the steps."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.means = {p: torch.zeros_like(p, dtype=working_dtype(p.dtype)) for p in parameters}
        self.count = 0

    @torch.no_grad()
    def add(self) -> None:
        self.count += 1
        for p, mean in self.means.items():
            mean.copy_(*running_mean(mean, p, self.count))

    def install(self) -> None:
        """Put the means in the parameters' place."""
        assign(list(self.means), list(self.means.values()))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The same for a while."""
        iterates = [_copied(p) for p in self.means]
        try:
            self.install()
            yield
        finally:
            assign(list(self.means), iterates)

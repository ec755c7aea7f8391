"""Put a model in training or evaluation mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.training.snapshots import trained_parameters


@contextmanager
def _modes_restored(model: nn.Module) -> Iterator[None]:
    before = {part: part.training for part in model.modules()}
    try:
        yield
    finally:
        for part, mode in before.items():
            part.training = mode


@contextmanager
def training_mode(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """A model that is in training mode already is left as it is, with any layers that the user took out of it.

    Otherwise a part with parameters, none of them trained, keeps its mode: a frozen backbone's batch normalisation
    must not go on learning its statistics.
    """
    with _modes_restored(model):
        if not model.training:
            trained = set(trained_parameters(optimizer))
            frozen = [part for part in model.modules() if _is_frozen(part, trained)]
            kept = {layer: layer.training for part in frozen for layer in part.modules()}
            model.train()
            for layer, mode in kept.items():
                layer.training = mode
        yield


def _is_frozen(part: nn.Module, trained: set[Tensor]) -> bool:
    parameters = list(part.parameters())
    return bool(parameters) and trained.isdisjoint(parameters)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """So that measuring the model draws no dropout masks, and moves no running statistics."""
    with _modes_restored(model):
        model.eval()
        yield

"""Put a model in training or evaluation mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.training.snapshots import trained_parameters

Modes: TypeAlias = dict[nn.Module, bool]  # whether each part is in training mode, outer parts first


def _modes_of(model: nn.Module) -> Modes:
    return {part: part.training for part in model.modules()}


def _set_modes(modes: Modes) -> None:
    """Through `train`, since a layer may do more there, as an adapter does that merges its weights for evaluation."""
    for part, mode in modes.items():
        if part.training != mode:
            part.train(mode)
    for part, mode in modes.items():  # an overridden `train` may have left it out
        part.training = mode


@contextmanager
def _modes_restored(model: nn.Module) -> Iterator[None]:
    before = _modes_of(model)
    try:
        yield
    finally:
        _set_modes(before)


class TrainingModes:
    """The modes that a model's parts train in."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modes = _modes_of(model)

    def resume(self) -> None:
        """Undo a callback's `model.eval()`, which was for its own measurements. Changes to single parts are kept."""
        if self._model.training:
            self._modes = _modes_of(self._model)
        else:
            _set_modes(self._modes)


@contextmanager
def training_mode(model: nn.Module, optimizer: Optimizer) -> Iterator[TrainingModes]:
    """A model that is in training mode already is left as it is, with any layers that the user took out of it.

    Otherwise a part with parameters, none of them trained, keeps its mode: a frozen backbone's batch normalisation
    must not go on learning its statistics. A part without parameters shows no sign of being frozen, so it trains, as
    the `BatchNorm1d(affine=False)` before a linear probe must.
    """
    with _modes_restored(model):
        if not model.training:
            trained = set(trained_parameters(optimizer))
            frozen = [part for part in model.modules() if _is_frozen(part, trained)]
            kept = {layer: layer.training for part in frozen for layer in part.modules()}
            model.train()
            _set_modes(kept)
        yield TrainingModes(model)


def _is_frozen(part: nn.Module, trained: set[Tensor]) -> bool:
    parameters = list(part.parameters())
    return bool(parameters) and trained.isdisjoint(parameters)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """So that measuring the model draws no dropout masks, and moves no running statistics."""
    with _modes_restored(model):
        model.eval()
        yield

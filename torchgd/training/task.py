"""A checked description of what to train."""

from contextlib import closing
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchgd.nn.inputs import Data
from torchgd.runtime.ranks import ALONE
from torchgd.training.criterion import Criterion
from torchgd.training.rows import TensorRows, all_finite
from torchgd.training.snapshots import trained_parameters
from torchgd.training.sources import ReadOptions, open_source


class FitTask(NamedTuple):
    """What is trained, and on what.

    Attributes:
        rows: all of them, or a stream's sample.
        batch_size: at most the number of those rows.
        passes: about how often they will be passed over, which tells a back end whether packing them pays.
        engine: the one that was asked for.
        clip_norm: the limit on the norm of each step's whole gradient, as in `torch.nn.utils.clip_grad_norm_`.
        single_steps: the engine gets one step at a time, since each chunk is a batch or ranks average after each.
    """

    criterion: Criterion
    optimizer: Optimizer
    rows: TensorRows
    batch_size: int
    passes: float = 1
    engine: str = "auto"
    clip_norm: float | None = None
    single_steps: bool = False

    @property
    def model(self) -> nn.Module:
        return self.criterion.model


def check_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance of torch.optim.Optimizer, not {optimizer!r}.")
    trained = trained_parameters(optimizer)
    if set(trained).isdisjoint(model.parameters()):
        raise ValueError("The optimizer holds none of the model's trainable parameters. Was it made for another model?")
    if not all(all_finite(p.detach()) for p in trained):
        raise ValueError("The model's weights hold NaN or infinity.")


def sample_task(
    criterion: Criterion, optimizer: Optimizer, X: Data, y: Data, batch_size: int | None, sample_weight: Data = None
) -> FitTask:
    """The task for work that needs no more of a stream than its sample."""
    check_optimizer(criterion.model, optimizer)
    with closing(open_source(ReadOptions(criterion.model, batch_size), X, y, sample_weight)) as source:
        source.scale_weights(criterion.mean, ALONE)
        return FitTask(criterion, optimizer, source.sample, source.batch_size)

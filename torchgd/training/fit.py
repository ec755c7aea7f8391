"""`fit`: train a model with the optimizer that it is given, step for step."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from operator import index
from time import perf_counter
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

from torchgd.history import Callback, History, Run, StoppingRule, as_callbacks
from torchgd.nn.inputs import Data
from torchgd.training.checkpoint import Checkpoint
from torchgd.training.criterion import LossFunction, in_mode
from torchgd.training.divergence import DivergenceError, warn_of_collapse
from torchgd.training.engine_choice import choose_engine
from torchgd.training.epochs import EpochLoop, current_lr
from torchgd.training.forks import safe_after_fork
from torchgd.training.passes import Passes
from torchgd.training.ranks import ALONE, Ranks, joined
from torchgd.training.rates import search_rate
from torchgd.training.settings import by_name, differences, loss_setting, model_settings, rule_settings
from torchgd.training.snapshots import Snapshot, held_parameters, trained_parameters
from torchgd.training.sources.datasets import default_batch_size, validation_rows
from torchgd.training.task import Task, opened_task


@safe_after_fork()
def fit(
    model: nn.Module,
    optimizer: Optimizer,
    X: Data,
    y: Data = None,
    epochs: int = 10,
    batch_size: int | Literal["auto"] | None = "auto",
    *,
    loss: LossFunction | None = None,
    shuffle: bool = True,
    seed: int | None = 0,
    reduction: str = "mean",
    sample_weight: Data = None,
    average: bool | int = False,
    validation: tuple[Data, Data] | Dataset | DataLoader | None = None,
    scheduler: LRScheduler | None = None,
    scheduler_interval: str | None = None,
    stop: StoppingRule | Callable[[Run], bool] | Iterable[StoppingRule | Callable[[Run], bool]] | None = None,
    callbacks: Iterable[Callback | Callable[[Run], object]] = (),
    engine: str = "auto",
    prefetch: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    distributed: bool = False,
    sync_every: int | None = None,
) -> History:
    """Train the model in place.

    Args:
        model: one of `torchgd.nn`, any module with a method `loss(X, y)`, or any module at all with `loss`.
        optimizer: any `torch.optim.Optimizer` over the model's parameters.
        X, y: tensors or arrays; X may be sparse. They are moved to the model's device and dtype, and never rescaled.
            A large `numpy.memmap` is streamed. Without y, X is a `TensorDataset`, `Prepared`, `Shards`, or an iterable
            of (X, y) chunks such as a DataLoader, or a function that returns one; chunks train in their own order.
        epochs: the limit on passes over the rows.
        batch_size: rows per step: None for all of them, 1 for stochastic descent. The last, short batch counts.
            "auto" is 64, or a DataLoader's own batches.
        loss: a function of the model's output and y, such as `F.cross_entropy`, or a module such as `nn.MSELoss()`.
        shuffle: draw a new order of the rows for each epoch.
        seed: of those orders; None takes one from torch's global generator.
        reduction: a batch's loss is the "mean" or the "sum" over its rows.
        sample_weight: a factor on each row's loss. For "mean" they are scaled to average 1 over all the rows.
        average: end with the mean of the weights over all steps (True), or over those from this epoch on.
        validation: (X, y), a `TensorDataset` or a DataLoader to evaluate after each epoch. It is read once, and kept.
        scheduler: one of `torch.optim.lr_scheduler`, for this optimizer.
        scheduler_interval: "epoch" or "step"; the latter is the default for OneCycleLR and CyclicLR.
        stop: a stopping rule, a function of the `Run` that returns whether to stop, or a list of those.
        callbacks: `Callback` objects, or functions of the `Run` to call after each epoch.
        engine: "fused", "eager", "autograd", or "auto" for the quickest that takes the same steps.
        prefetch: read the next chunk in another thread while this one trains; by default wherever that is safe.
        checkpoint: a file to keep the whole state of the fit in, after each epoch.
        resume: go on from that file if it exists. Otherwise an existing file is an error.
        distributed: share the fit with the other ranks of the process group. Each passes only its own rows.
        sync_every: the steps between averages of the ranks' weights; by default chosen from the model and the data.

    Raises:
        DivergenceError: the loss grew without bound. The model keeps its last finite weights.

    Example:
        >>> from torchgd.nn import LinearSVM
        >>> from torchgd.optim import SGD
        >>> X, y = [[1.0], [2.0], [6.0], [8.0]], [0, 0, 1, 1]
        >>> model = LinearSVM(1)
        >>> history = fit(model, SGD(model.parameters(), lr=0.1), X, y, epochs=100)
        >>> model.accuracy(X, y), history.stop_reason
        (1.0, 'epochs')
    """
    started = perf_counter()
    if index(epochs) < 0 or index(average) < 0 or average > max(epochs, 1):
        raise ValueError(
            f"epochs must not be negative, nor average outside 0 to epochs, but they are {epochs} and {average}."
        )
    if resume and checkpoint is None:
        raise ValueError("resume=True needs a checkpoint to resume from.")
    if sync_every is not None and index(sync_every) < 1:
        raise ValueError(f"sync_every must be at least 1, not {sync_every}.")
    ranks, watchers = joined() if distributed else ALONE, as_callbacks(callbacks, stop)
    per_step = _steps_per_batch(scheduler, scheduler_interval, optimizer)
    reading = {"prefetch": prefetch, "single_pass": epochs <= 1 and checkpoint is None}
    batch_size = default_batch_size(X) if batch_size == "auto" else batch_size
    task, source = opened_task(
        model, optimizer, X, y, batch_size, reduction, sample_weight, epochs, ranks, loss, **reading
    )
    with closing(source):
        with ranks.together():
            chosen = choose_engine(task, engine)
            held_out = None if validation is None else validation_rows(model, validation)
        chosen.scheduler = scheduler if per_step else None
        history = History(chosen.name)
        run = Run(model, optimizer, task.rows.X, task.rows.y, held_out, epochs, task.batch_size, reduction, history)
        run.rows, run.rank, run.seed = source.size, ranks.rank, seed

        options: dict[str, object] = {
            "batch_size": batch_size,
            "reduction": reduction,
            "average": int(average),
            "sync_every": sync_every,
        }
        options["loss"], run.loss = loss_setting(task.criterion.function), loss
        if distributed:
            given: dict[str, Any] = {
                "epochs": epochs,
                "validation": validation is not None,
                "checkpoint": checkpoint is not None,
            }
            trained = set(trained_parameters(optimizer))
            given["optimizer"] = (
                type(optimizer).__name__,
                [name for name, p in model.named_parameters() if p in trained],
            )
            _require_agreement(ranks, options | given | model_settings(model) | rule_settings(watchers))
        generator = _generator(seed) if shuffle and task.batch_size != source.size else None
        passes = Passes(source, chosen, engine, generator, ranks, sync_every)
        file = None
        if checkpoint is not None:
            options |= {"shuffle": shuffle, "seed": seed, "scheduler_interval": "step" if per_step else "epoch"}
            file = Checkpoint(checkpoint, resume, passes, run, scheduler, watchers, options)
        descent = EpochLoop(passes, run, None if per_step else scheduler, int(average), watchers, file, started)
        for p in held_parameters(optimizer):
            p.grad = None
        first_lr = current_lr(optimizer)
        with in_mode(model, training=True):
            descent.run()
    if history.stop_reason == "diverged":
        raise _divergence_error(task, engine, descent.initial, history, first_lr)
    warn_of_collapse(task, history, source.size)
    return history


def _generator(seed: int | None) -> torch.Generator:
    return torch.Generator().manual_seed(int(torch.randint(1 << 62, (), device="cpu")) if seed is None else index(seed))


def _require_agreement(ranks: Ranks, settings: dict[str, Any]) -> None:
    """Ranks that differed in these would wait for each other for ever, or average what does not belong together."""
    first, *others = ranks.gather(by_name(settings))
    for rank, own in enumerate(others, 1):
        if differing := differences(first, own):
            raise ValueError(f"Rank 0 (here) and rank {rank} (there) were given different fits: {differing}")


def _steps_per_batch(scheduler: LRScheduler | None, interval: str | None, optimizer: Optimizer) -> bool:
    if interval not in (None, "epoch", "step"):
        raise ValueError(f"scheduler_interval must be 'epoch' or 'step', not {interval!r}.")
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError("The scheduler must be one that was made for this optimizer.")
    if interval == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau watches each epoch's loss, and cannot step per batch.")
    return interval == "step" if interval else isinstance(scheduler, OneCycleLR | CyclicLR)


def _divergence_error(task: Task, engine: str, initial: Snapshot, history: History, first_lr: float) -> DivergenceError:
    lr = max(first_lr, *history.lr, current_lr(task.optimizer))
    with initial.restored():
        rate = search_rate(task, engine, below=lr)
    advice = f"Try lr={rate:g} from the starting weights" if rate else "No rate that was tried lowers the loss"
    return DivergenceError(
        f"The loss diverged at lr={lr:g}; the model keeps its last finite weights, from after {history.epochs} "
        f"epoch(s). {advice}, or scale the features.",
        history,
        rate,
    )

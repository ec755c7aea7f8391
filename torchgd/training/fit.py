"""`fit`: train a model with the optimizer that it is given, step for step."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from math import ceil
from operator import index
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.history import Callback, Clock, History, Run, StoppingRule, as_callbacks
from torchgd.nn.inputs import Data
from torchgd.runtime.ranks import ALONE, joined
from torchgd.training.averaging import fixed_interval
from torchgd.training.checkpoint import Checkpoint
from torchgd.training.criterion import Criterion, LossFunction
from torchgd.training.divergence import DivergenceError, has_collapsed, is_plain_hinge
from torchgd.training.engine import Engine
from torchgd.training.evaluation import ModuleMeasures
from torchgd.training.forks import safe_after_fork
from torchgd.training.modes import TrainingModes, training_mode
from torchgd.training.rates import search_rate
from torchgd.training.settings import fit_settings, require_agreement
from torchgd.training.snapshots import Average, held_parameters, trained_parameters
from torchgd.training.sources import Iterated, ReadOptions, open_source
from torchgd.training.sources.datasets import default_batch_size, validation_rows
from torchgd.training.stopping import Patient
from torchgd.training.task import FitTask, check_optimizer
from torchgd.training.trainer import Trainer, current_lr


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
    clip_norm: float | None = None,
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
            A large `numpy.memmap` is streamed. Without y, X is a `Dataset`, `Prepared`, `Shards`, or an iterable of
            (X, y) chunks such as a DataLoader, or a function that returns one; chunks train in their own order.
        epochs: the limit on passes over the rows.
        batch_size: rows per step: None for all of them, 1 for stochastic descent. The last, short batch counts.
            "auto" is 64, or a DataLoader's own batches.
        loss: a function of the model's output and y, such as `F.cross_entropy`, or a module such as `nn.MSELoss()`.
        shuffle: draw a new order of the rows for each epoch.
        seed: of those orders; None takes one from torch's global generator.
        reduction: a batch's loss is the "mean" or the "sum" over its rows.
        sample_weight: a factor on each row's loss. For "mean" they are scaled to average 1 over all the rows.
        clip_norm: before each step, scale the whole gradient down to at most this norm, as `clip_grad_norm_` does.
        average: end with the mean of the weights over all steps (True), or over those from this epoch on.
        validation: (X, y), a `Dataset` or a DataLoader to evaluate after each epoch. It is read once, and kept.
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
    clock = Clock()
    _check_options(optimizer, epochs, average, clip_norm, sync_every)
    if resume and checkpoint is None:
        raise ValueError("resume=True needs a checkpoint to resume from.")
    ranks = joined() if distributed else ALONE
    watching = as_callbacks(callbacks, stop)
    per_step = _steps_per_batch(scheduler, scheduler_interval, optimizer)
    if batch_size == "auto":
        batch_size = default_batch_size(X)
    with ranks.together():
        criterion = Criterion(model, loss, reduction)
        check_optimizer(model, optimizer)
        reading = ReadOptions(model, batch_size, prefetch, single_pass=epochs <= 1 and checkpoint is None)
        source = open_source(reading, X, y, sample_weight)

    with closing(source):
        source.scale_weights(criterion.mean, ranks)
        passes = source.passes(epochs)
        exchanges_each_step = ranks.size > 1 and fixed_interval(model, sync_every) == 1
        single_steps = exchanges_each_step or (isinstance(source, Iterated) and batch_size is None)
        task = FitTask(criterion, optimizer, source.sample, source.batch_size, passes, engine, clip_norm, single_steps)
        with ranks.together():
            chosen = Engine(task, scheduler if per_step else None)
            held_out = None if validation is None else validation_rows(model, validation)
        history = History(chosen.name, engine_reason=chosen.reason)
        run = Run(
            history=history,
            subject=ModuleMeasures(criterion, task.rows.pair, held_out, task.batch_size),
            callbacks=watching,
            clock=clock,
            epochs=epochs,
            batch_size=task.batch_size,
            rows=source.size,
            optimizer=optimizer,
            reduction=reduction,
            seed=seed,
            rank=ranks.rank,
            ranks=ranks,
        )

        # What all the ranks of a fit must have in common, and a resumed fit with its checkpoint.
        settings: dict[str, object] = {
            "batch_size": batch_size,
            "reduction": reduction,
            "clip_norm": clip_norm,
            "average": int(average),
            "sync_every": sync_every,
        }
        if distributed or checkpoint is not None:
            settings |= fit_settings(run, criterion.function)
        if distributed:
            require_agreement(run, optimizer, settings | {"checkpoint": checkpoint is not None})
        generator = _generator(seed) if shuffle and task.batch_size != source.size else None
        trainer = Trainer(run, source, chosen, generator, sync_every)
        file = None
        if checkpoint is not None:
            settings |= {"shuffle": shuffle, "seed": seed, "scheduler_interval": "step" if per_step else "epoch"}
            file = Checkpoint(checkpoint, resume, trainer, scheduler, settings)

        for p in held_parameters(optimizer):
            p.grad = None
        first_lr = current_lr(optimizer)
        callback_states = file.callback_states if file else ()
        with training_mode(model, optimizer) as modes, run.watched(callback_states), chosen.uninterrupted.installed():
            history.stop_reason = _run_epochs(trainer, modes, None if per_step else scheduler, int(average), file)
    if history.stop_reason == "diverged":
        raise _divergence_error(trainer, first_lr)
    if is_plain_hinge(model) and history.loss and has_collapsed(task, history.loss[-1], source.size or len(task.rows)):
        warnings.warn(
            "The weights collapsed: under the hinge loss, with each class against the rest, they do hardly better "
            "than zero, and get most rows wrong. Use LinearSVM(loss='multiclass_hinge'), a higher rate, more epochs "
            "or less weight decay.",
            CollapsedWeightsWarning,
            stacklevel=3,  # past the decorator
        )
    return history


def _check_options(
    optimizer: Optimizer, epochs: int, average: int, clip_norm: float | None, sync_every: int | None
) -> None:
    if index(epochs) < 0 or index(average) < 0 or average > max(epochs, 1):
        raise ValueError(
            f"epochs must not be negative, nor average outside 0 to epochs, but they are {epochs} and {average}."
        )
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm must be above 0, or None, not {clip_norm}.")
    if clip_norm is not None and not getattr(optimizer, "needs_gradient", True):
        raise ValueError(f"{type(optimizer).__name__} takes no gradient, so clip_norm has nothing to clip.")
    if sync_every is not None and index(sync_every) < 1:
        raise ValueError(f"sync_every must be at least 1, not {sync_every}.")


def _run_epochs(
    trainer: Trainer, modes: TrainingModes, scheduler: LRScheduler | None, average_from: int, file: Checkpoint | None
) -> str:
    """Train from the epochs that the history holds on. Returns the reason for ending.

    Args:
        scheduler: stepped after each epoch.
        average_from: the first epoch (from 1) whose iterates are averaged; 0 for none.
    """
    run = trainer.run
    history = run.history
    engine = trainer.engine
    work_between_epochs = run.callbacks or run.validation or scheduler or engine.scheduler or average_from or file
    may_change_the_fit = any(not isinstance(callback, Patient) for callback in run.callbacks)
    reason = file.begin() if file else None
    while not reason and history.epochs < run.epochs:
        if run.callbacks:
            modes.resume()
        if may_change_the_fit:
            engine.recheck()
        if history.epochs + 1 == average_from:
            engine.average = Average(trained_parameters(engine.task.optimizer))
        is_sound = trainer.train(1 if work_between_epochs else run.epochs - history.epochs)
        history.engine = engine.name
        history.engine_reason = engine.reason
        if not is_sound:
            return "diverged"
        with run.clock.paused():
            with trainer.averaged():
                reason = run.report()
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(_plateau_metric(scheduler, history))
            elif scheduler:
                scheduler.step()
            if file:
                file.save(reason)
    if engine.average:
        engine.average.install()
    if trainer.initial and trainer.divergence.ends_far_worse(history, trainer.initial):
        return "diverged"
    return reason or "epochs"


def _plateau_metric(scheduler: ReduceLROnPlateau, history: History) -> float:
    if scheduler.mode == "min":
        return (history.validation_loss or history.loss)[-1]
    if not history.validation_accuracy:
        raise ValueError("ReduceLROnPlateau(mode='max') watches accuracy, and needs validation data with classes.")
    return history.validation_accuracy[-1]


def _generator(seed: int | None) -> torch.Generator:
    if seed is None:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    return torch.Generator().manual_seed(index(seed))


def _steps_per_batch(scheduler: LRScheduler | None, interval: str | None, optimizer: Optimizer) -> bool:
    if interval not in (None, "epoch", "step"):
        raise ValueError(f"scheduler_interval must be 'epoch' or 'step', not {interval!r}.")
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError("The scheduler must be one that was made for this optimizer.")
    if interval == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau watches each epoch's loss, and cannot step per batch.")
    return interval == "step" if interval else isinstance(scheduler, OneCycleLR | CyclicLR)


def _divergence_error(trainer: Trainer, first_lr: float) -> DivergenceError:
    run = trainer.run
    history = run.history
    task = trainer.engine.task
    lr = max(first_lr, *history.lr, current_lr(task.optimizer))
    assert trainer.initial
    steps = run.epochs * ceil(run.rows / run.batch_size) if run.rows else None  # a stream's length is not known
    rate = None
    with trainer.initial.restored(), suppress(ValueError):
        rate, _ = search_rate(task, below=lr, steps=steps)
    advice = f"Try lr={rate:g} from the starting weights" if rate else "No rate that was tried lowers the loss"
    return DivergenceError(
        f"The loss diverged at lr={lr:g}; the model keeps its last finite weights, from after {history.epochs} "
        f"epoch(s). {advice}, or scale the features.",
        history,
        rate,
    )

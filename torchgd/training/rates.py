"""Find a learning rate by short trials."""

import warnings
from copy import deepcopy
from math import ceil, floor, inf, isfinite, log10
from operator import index
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.nn.inputs import Data, squared_lengths
from torchgd.training.criterion import Criterion, LossFunction
from torchgd.training.divergence import has_collapsed, is_plain_hinge
from torchgd.training.engine import Engine, may_fuse
from torchgd.training.forks import safe_after_fork
from torchgd.training.modes import training_mode
from torchgd.training.rows import TensorRows, all_finite, cut
from torchgd.training.snapshots import Snapshot
from torchgd.training.task import FitTask, sample_task

TRIAL_ROWS = 16384
FEWEST_STEPS = 32  # a trial passes over those rows once, within these two limits
MOST_STEPS = 256
FUSED_UPDATES = 1 << 26  # compiled steps are cheap: there may be more, up to this many updates of a weight
STRETCHES = (4, 16)  # trials that were too short to tell the rates apart are made this many times as long,
LONGEST_EPOCHS = 10  # but hardly longer than a default `fit`
PER_DECADE = 4  # the rates tried are 10^(k/4)
DECADES = range(-30, 13)


@safe_after_fork()
def suggest_lr(
    model: nn.Module,
    optimizer: Optimizer,
    X: Data,
    y: Data = None,
    batch_size: int | None = 64,
    *,
    loss: LossFunction | None = None,
    reduction: str = "mean",
    sample_weight: Data = None,
    seed: int = 0,
    steps: int | None = None,
) -> float:
    """The rate at which a short trial on a sample of the rows ends with the lowest training loss.

    The trials run on copies, from the present weights. The result is for the first parameter group; the other groups
    keep their ratio to it. A long fit does best when the rate starts there and falls to zero. If no rate changes the
    loss, the result is the optimizer's own.

    With many classes, a short trial may end before any rate has learned more than to reject them all. The trials are
    then made longer.

    Args:
        model, optimizer, X, y, batch_size, loss, reduction, sample_weight: as they will be for `fit`. Of chunks or
            shards the trials see only the first.
        seed: of the sample.
        steps: how many the fit will take in all. No trial is then longer. Give it for a short fit, which has no time to
            recover from first steps that overshoot.

    Example:
        >>> from torchgd.nn import Adaline
        >>> from torchgd.optim import SGD
        >>> model = Adaline(1)
        >>> suggest_lr(model, SGD(model.parameters()), [[100.0], [300.0]], [1.0, 3.0]) < 2 / 50000
        True
    """
    if steps is not None and index(steps) < 1:
        raise ValueError(f"steps must be at least 1, or None, not {steps}.")
    task = sample_task(Criterion(model, loss, reduction), optimizer, X, y, batch_size, sample_weight)
    rate, trials = search_rate(task, seed, steps=steps)
    if is_plain_hinge(model) and rate in trials.collapsed:
        warnings.warn(
            "No rate was found that keeps the weights from collapsing: under the hinge loss, with each class against "
            "the rest, even the best trial gets most rows wrong. Use LinearSVM(loss='multiclass_hinge').",
            CollapsedWeightsWarning,
            stacklevel=3,  # past the decorator
        )
    return rate


def _sample(rows: TensorRows, size: int, generator: torch.Generator) -> TensorRows:
    """Random rows, and last the longest: a step overshoots there first, and the trial must not recover unseen."""
    chosen = torch.randperm(len(rows), generator=generator, device="cpu")[:size].to(rows.X.device)
    if size < len(rows) and rows.X.is_floating_point():
        lengths = squared_lengths(rows.X if rows.X.dim() == 2 else rows.X.reshape(len(rows), -1))
        chosen[-1] = (lengths if rows.weights is None else lengths * rows.weights).argmax()
    return rows[chosen]


def _copies(model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
    """`deepcopy` alone refuses a layer's computed tensors (a pruned weight), and drops an optimizer's attributes."""
    held = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    model_copy, optimizer_copy = deepcopy((model, optimizer), memo)
    # A scheduler's wrapper around `step` would call the original.
    for name in vars(optimizer).keys() - vars(optimizer_copy).keys() - {"step"}:
        vars(optimizer_copy)[name] = deepcopy(vars(optimizer)[name], memo)
    return model_copy, optimizer_copy


class Trials:
    """Short fits of a copy of the model, on a sample of the rows.

    Args:
        stretch: a factor on the number of their steps, and on the most rows that they take.
        fit_steps: the length of the fit that they stand for, if it is known. They are never longer.

    Attributes:
        steps: in each trial.
        collapsed: the rates whose trials ended with a model that rejects every class.
    """

    def __init__(self, task: FitTask, seed: int, stretch: int, fit_steps: int | None) -> None:
        compiled = task.rows.X.is_cpu and may_fuse(task)
        weights = sum(p.numel() for p in task.model.parameters())
        most_steps = max(MOST_STEPS, FUSED_UPDATES // weights) if compiled else MOST_STEPS
        self.steps = stretch * min(max(TRIAL_ROWS // task.batch_size, FEWEST_STEPS), most_steps)
        if fit_steps:
            self.steps = min(self.steps, fit_steps)
        # A smaller batch stands in for a huge one. Under "sum" that would change the gradient's scale.
        batch_size = min(task.batch_size, TRIAL_ROWS) if task.criterion.mean else task.batch_size
        batches = max(1, min(self.steps, stretch * TRIAL_ROWS // batch_size))
        rows = _sample(task.rows, batches * batch_size, torch.Generator().manual_seed(seed))
        epochs = ceil(self.steps / ceil(len(rows) / batch_size))

        model, optimizer = _copies(task.model, task.optimizer)
        criterion = Criterion(model, task.criterion.function, task.criterion.reduction)
        passes = 10 * epochs  # a search takes about ten trials
        self._engine = Engine(FitTask(criterion, optimizer, rows, batch_size, passes, task.engine, task.clip_norm))
        self._batches = cut(len(rows), batch_size, epochs)
        if fit_steps:
            self._batches = self._batches.part(0, fit_steps)
        self._start = Snapshot(model, optimizer)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self._losses: dict[float, float] = {}
        self.collapsed: set[float] = set()

    def loss_at(self, rate: float) -> float:
        """The loss that a trial ends with: infinite if it blew up, and for a rate of 0 the start's."""
        if rate not in self._losses:
            loss = self._losses[rate] = self._run(rate)
            if isfinite(loss) and has_collapsed(self._engine.task, loss, len(self._engine.task.rows)):
                self.collapsed.add(rate)
        return self._losses[rate]

    def _run(self, rate: float) -> float:
        task = self._engine.task
        criterion = task.criterion
        optimizer = task.optimizer
        rows = task.rows
        self._start.restore()
        for group, ratio in zip(optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = rate * ratio
        device = rows.X.device
        # Every trial sees the same dropout, and the caller's random state is left as it was.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            with training_mode(criterion.model, optimizer):
                running = self._engine.train(self._batches)
            finite = all(all_finite(p.detach()) for p in criterion.model.parameters())
            last = criterion.loss_on(rows, task.batch_size) if finite else inf
        # The last weights alone could be a lucky point of a wide orbit, so the last quarter's batches count as much.
        scale = 1 if criterion.mean else len(rows) / task.batch_size
        quarter = ceil(self.steps / 4)
        loss = (last + scale * sum(running[-quarter:].tolist()) / quarter) / 2
        sign = -1 if optimizer.param_groups[0].get("maximize") else 1
        return sign * loss if isfinite(loss) else inf


def search_rate(task: FitTask, seed: int = 0, below: float = inf, steps: int | None = None) -> tuple[float, Trials]:
    """The best rate under half of `below` for a fit of so many steps, and the trials that chose it."""
    if "lr" not in task.optimizer.param_groups[0]:
        raise ValueError(f"{type(task.optimizer).__name__} has no learning rate.")
    own = float(task.optimizer.param_groups[0]["lr"])
    trials = Trials(task, seed, stretch=1, fit_steps=steps)
    rate = _best_rate(trials, own, below)
    if rate in trials.collapsed and trials.steps != steps:
        longest = ceil(LONGEST_EPOCHS * len(task.rows) / (trials.steps * task.batch_size))
        for stretch in sorted({min(stretch, longest) for stretch in STRETCHES} - {1}):
            longer = Trials(task, seed, stretch, fit_steps=steps)
            better = _best_rate(longer, own, below)
            # Where no rate gets further than to reject every class, longer trials only favour ever lower ones.
            if better >= rate and better not in longer.collapsed:
                return better, longer
    return rate, trials


def _best_rate(trials: Trials, own: float, below: float) -> float:
    """Search the rates 10^(k/4), for whole numbers k up to `top`. `own` is the optimizer's present rate."""
    untrained = trials.loss_at(0.0)
    top = min(DECADES[-1] * PER_DECADE, floor(PER_DECADE * log10(below / 2)) if 0 < below < inf else inf)

    def rate_at(k: int) -> float:
        return float(f"{10 ** (k / PER_DECADE):.2g}")

    def loss_at(k: int) -> float:
        return trials.loss_at(rate_at(k)) if DECADES[0] * PER_DECADE <= k <= top else inf

    # Come down by decades to a rate that does no harm, then walk downhill in ever smaller strides.
    harmless = (k for k in range(int(min(0, top)), DECADES[0] * PER_DECADE, -PER_DECADE) if loss_at(k) <= untrained)
    best = next(harmless, None) if isfinite(untrained) else None
    if best is None:
        raise ValueError("No learning rate keeps the loss finite. Are the features or targets too large for the dtype?")
    while loss_at(best) == untrained and loss_at(best + PER_DECADE) <= untrained:
        best += PER_DECADE  # too small to move the weights at all
    if loss_at(best) == untrained and best + PER_DECADE > top and 0 < own < below / 2:
        return own  # the gradient is zero, as past a hinge's margin, so the trials say nothing
    for stride in (PER_DECADE, 2, 1):
        while loss_at(better := min(best - stride, best + stride, key=loss_at)) < loss_at(best):
            best = better
    # The whole set's curvature is not quite the sample's, so keep a factor of about two from the edge.
    while loss_at(best + 1) > untrained and best + 1 <= top and loss_at(best - 1) <= untrained:
        best -= 1
    return rate_at(best)

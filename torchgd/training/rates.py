"""Find a learning rate by short trials."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from math import ceil, floor, inf, isfinite, log10
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.nn.inputs import Data, squared_lengths
from torchgd.training.closed_form import ClosedForm, closed_form
from torchgd.training.criterion import Criterion, LossFunction, in_mode
from torchgd.training.engine import Engine
from torchgd.training.forks import safe_after_fork
from torchgd.training.fused import against_fusing
from torchgd.training.rows import TensorRows, all_finite, cut
from torchgd.training.snapshots import Snapshot
from torchgd.training.task import Task, sample_task

TRIAL_ROWS = 16384
FEWEST_STEPS, MOST_STEPS = 32, 256  # a trial passes over those rows once, within these limits
FUSED_UPDATES = 1 << 26  # compiled steps are cheap: there may be more, up to this many updates of a weight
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
) -> float:
    """The rate at which a short trial on a sample of the rows ends with the lowest training loss.

    The trials run on copies, from the present weights. The result is for the first parameter group; the other groups
    keep their ratio to it. A long fit does best when the rate starts there and falls to zero. If no rate changes the
    loss, the result is the optimizer's own.

    Args:
        model, optimizer, X, y, batch_size, loss, reduction, sample_weight: as they will be for `fit`. Of chunks or
            shards the trials see only the first.
        seed: of the sample.

    Example:
        >>> from torchgd.nn import Adaline
        >>> from torchgd.optim import SGD
        >>> model = Adaline(1)
        >>> suggest_lr(model, SGD(model.parameters()), [[100.0], [300.0]], [1.0, 3.0]) < 2 / 50000
        True
    """
    task = sample_task(Criterion(model, loss, reduction), optimizer, X, y, batch_size, sample_weight)
    rate = search_rate(task, seed)
    if rate is None:
        raise ValueError("No learning rate keeps the loss finite. Are the features or targets too large for the dtype?")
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


def trial_steps(task: Task) -> int:
    compiled = (
        task.engine in ("auto", "fused")
        and task.rows.X.is_cpu
        and isinstance(closed_form(task.criterion, task.rows), ClosedForm)
        and not against_fusing(task)
    )
    most = max(MOST_STEPS, compiled * FUSED_UPDATES // sum(p.numel() for p in task.model.parameters()))
    return min(max(TRIAL_ROWS // task.batch_size, FEWEST_STEPS), most)


def rate_trials(task: Task, seed: int) -> Callable[[float], float]:
    """A function from a rate to the loss that a trial ends with: infinite if it blew up, and for 0 the start's."""
    model, optimizer = _copies(task.model, task.optimizer)
    steps = trial_steps(task)
    generator = torch.Generator().manual_seed(seed)
    # A smaller batch stands in for a huge one. Under "sum" that would change the gradient's scale.
    batch_size = min(task.batch_size, TRIAL_ROWS) if task.criterion.mean else task.batch_size
    rows = _sample(
        task.rows, max(batch_size, min(steps * batch_size, TRIAL_ROWS) // batch_size * batch_size), generator
    )
    epochs = ceil(steps / ceil(len(rows) / batch_size))
    criterion = Criterion(model, task.criterion.function, task.criterion.reduction)
    engine = Engine(Task(criterion, optimizer, rows, batch_size, 10 * epochs, task.engine))
    start = Snapshot(model, optimizer)
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
    sign = -1 if optimizer.param_groups[0].get("maximize") else 1

    def final_loss(rate: float) -> float:
        start.restore()
        for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
            group["lr"] = rate * ratio
        device = rows.X.device
        # Every trial sees the same dropout, and the caller's random state is left as it was.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            with in_mode(model, training=True):
                running = engine.train(cut(len(rows), batch_size, epochs))
            finite = all(all_finite(p.detach()) for p in model.parameters())
            last = criterion.loss_on(rows, batch_size) if finite else inf
        # The last weights alone could be a lucky point of a wide orbit, so the last quarter's batches count as much.
        scale = 1 if task.criterion.mean else len(rows) / batch_size
        loss = sign * (last + scale * sum(running[-steps // 4 :].tolist()) / (steps // 4))
        return loss if isfinite(loss) else inf

    return final_loss


def search_rate(task: Task, seed: int = 0, below: float = inf) -> float | None:
    """The best rate under half of `below`, or None if every trial blew up."""
    if "lr" not in task.optimizer.param_groups[0]:
        return None
    final_loss = rate_trials(task, seed)
    untrained = final_loss(0.0)
    top = min(DECADES[-1] * PER_DECADE, floor(PER_DECADE * log10(below / 2)) if 0 < below < inf else inf)

    def rate_at(k: int) -> float:
        return float(f"{10 ** (k / PER_DECADE):.2g}")

    @cache
    def loss_at(k: int) -> float:
        return final_loss(rate_at(k)) if DECADES[0] * PER_DECADE <= k <= top else inf

    # Come down by decades to a rate that does no harm, then walk downhill in ever smaller strides.
    harmless = (k for k in range(int(min(0, top)), DECADES[0] * PER_DECADE, -PER_DECADE) if loss_at(k) <= untrained)
    best = next(harmless, None) if isfinite(untrained) else None
    if best is None:
        return None
    while loss_at(best) == untrained and loss_at(best + PER_DECADE) <= untrained:
        best += PER_DECADE  # too small to move the weights at all
    own = float(task.optimizer.param_groups[0]["lr"])
    if loss_at(best) == untrained and best + PER_DECADE > top and 0 < own < below / 2:
        return own  # the gradient is zero, as past a hinge's margin, so the trials say nothing
    for stride in (PER_DECADE, 2, 1):
        while loss_at(better := min(best - stride, best + stride, key=loss_at)) < loss_at(best):
            best = better
    # The whole set's curvature is not quite the sample's, so keep a factor of about two from the edge.
    while loss_at(best + 1) > untrained and best + 1 <= top and loss_at(best - 1) <= untrained:
        best -= 1
    return rate_at(best)

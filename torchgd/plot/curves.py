"""The loss against the epoch, and against the learning rate."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import nn
from torch.optim import Optimizer

from torchgd.history import History
from torchgd.nn.inputs import Data
from torchgd.plot.style import BLUE, GREEN, GREY, VERMILION, batches, counted, finish, line_styles, literal, new_figure
from torchgd.training.criterion import Criterion
from torchgd.training.divergence import DivergenceError
from torchgd.training.fit import fit
from torchgd.training.rates import PER_DECADE, search_rate
from torchgd.training.task import sample_task

HEADROOM = 30  # times the starting loss: a curve that diverges leaves the picture there, and does not flatten the rest


def _scale_losses(panel: Axes, losses: np.ndarray, start: float) -> None:
    """Logarithmic, unless a loss is negative or all are zero."""
    losses = losses[np.isfinite(losses)]
    if start > 0 and losses.min() >= 0:
        panel.set_yscale("log")
        lowest = max(losses[losses > 0].min(), start * 1e-16)
        panel.set_ylim(lowest / 1.5, min(1.5 * losses.max(), HEADROOM * start))


def loss_curves(histories: History | Mapping[str, History]) -> Figure:
    """The training loss against the epoch, for one fit or for several by name.

    A fit that diverged has its history in `DivergenceError.history`.
    """
    if isinstance(histories, History):
        histories = {"training loss": histories}
    if not (losses := [history.loss for history in histories.values() if history.loss]):
        raise ValueError("There is no history with a finished epoch to draw.")
    figure, (panel,) = new_figure(None)
    for (name, history), style in zip(histories.items(), line_styles(), strict=False):
        label = f"{literal(name)} (diverged)" if history.stop_reason == "diverged" else literal(name)
        marker = "o" if history.epochs == 1 else ""
        panel.plot(range(1, history.epochs + 1), history.loss, **style, marker=marker, label=label)
    _scale_losses(panel, np.concatenate(losses), max(loss[0] for loss in losses))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    panel.set(xlabel="epoch", ylabel="loss", title="The loss as the epochs pass")
    steps = {history.steps // history.epochs for history in histories.values() if history.steps and history.epochs}
    each = f" of {counted(min(steps), 'step')}" if len(steps) == 1 else ""
    return finish(figure, counted(max(map(len, losses)), "epoch") + each)


def rate_curve(
    model: nn.Module,
    optimizer: Optimizer,
    X: Data,
    y: Data,
    batch_size: int | None = 64,
    *,
    reduction: str = "mean",
    sample_weight: Data = None,
    seed: int = 0,
    epochs: int | None = None,
) -> Figure:
    """The loss that `suggest_lr`'s trials end with at each rate, and its choice. Arguments as for `suggest_lr`.

    Args:
        epochs: also draw the last loss of a fit this long at each rate.
    """
    options: dict[str, Any] = {"reduction": reduction, "sample_weight": sample_weight, "seed": seed}
    task = sample_task(Criterion(model, None, reduction), optimizer, X, y, batch_size, sample_weight)
    chosen, trials = search_rate(task, seed)

    def last_loss(rate: float) -> float:
        model_copy, optimizer_copy = deepcopy((model, optimizer))
        first_rate = optimizer.param_groups[0]["lr"]
        for group in optimizer_copy.param_groups:
            group["lr"] = rate * float(group["lr"] / first_rate) if first_rate else rate
        try:
            return fit(model_copy, optimizer_copy, X, y, epochs or 0, batch_size, **options).loss[-1]
        except DivergenceError:
            return np.nan

    # From five decades below the choice to two above it. The rate 0 gives the untrained loss.
    rates = np.r_[0, chosen * 10 ** (np.arange(-5 * PER_DECADE, 2 * PER_DECADE + 1) / PER_DECADE)]
    losses = np.array([trials.loss_at(float(rate)) for rate in rates])

    diverged = losses > losses[0] + (HEADROOM - 1) * abs(losses[0])
    losses[diverged] = np.nan

    figure, (panel,) = new_figure(None)
    panel.plot(rates[1:], losses[1:], "o-", color=BLUE, markersize=4, label="trials")
    if epochs:
        ends = [last_loss(float(rate)) for rate in rates[1:]]
        panel.plot(rates[1:], ends, "s--", color=GREEN, markersize=3, label=f"fits of {counted(epochs, 'epoch')}")
    panel.axhline(losses[0], color=GREY, linestyle=":", label="untrained")
    panel.axvline(chosen, color="black", linestyle="--", label=f"suggested: {chosen:g}")
    if diverged.any():
        along_top = {"transform": panel.get_xaxis_transform(), "color": VERMILION}
        panel.plot(rates[diverged], [0.96] * diverged.sum(), "x", **along_top, label="diverged")
    _scale_losses(panel, np.r_[losses, 2 * losses[0]], losses[0])
    panel.set(xscale="log", xlabel="learning rate", ylabel="loss at the end", title="Finding a rate")
    length = f"Each trial takes {counted(trials.steps, 'step')}"
    return finish(figure, f"{type(optimizer).__name__}, {batches(batch_size, len(task.rows))}. {length}")

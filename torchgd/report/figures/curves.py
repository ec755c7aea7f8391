"""The loss against the epoch, and against the learning rate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import nn
from torch.optim import Optimizer

from torchgd.history import History
from torchgd.report.figures.style import BLUE, GREY, VERMILION, add_legend, line_styles, literal, new_figure
from torchgd.training.rates import PER_DECADE, rate_trials, suggest_lr
from torchgd.training.task import checked_task

HEADROOM = 30  # times the starting loss: a curve that diverges leaves the picture there, and does not flatten the rest


def _scale_losses(panel: Any, losses: Any, start: float) -> None:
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
    histories = {"training loss": histories} if isinstance(histories, History) else histories
    if not (losses := [history.loss for history in histories.values() if history.loss]):
        raise ValueError("There is no history with a finished epoch to draw.")
    figure, (panel,) = new_figure(None)
    for (name, history), style in zip(histories.items(), line_styles(), strict=False):
        label = literal(name) + " (diverged)" * (history.stop_reason == "diverged")
        marker = "o" if history.epochs == 1 else ""
        panel.plot(range(1, history.epochs + 1), history.loss, **style, marker=marker, label=label)
    _scale_losses(panel, np.concatenate(losses), max(loss[0] for loss in losses))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    panel.set(xlabel="epoch", ylabel="loss", title="The loss as the epochs pass")
    add_legend(figure)
    return figure


def rate_curve(
    model: nn.Module,
    optimizer: Optimizer,
    X: Any,
    y: Any,
    batch_size: int | None = 64,
    *,
    reduction: str = "mean",
    sample_weight: Any = None,
    seed: int = 0,
) -> Figure:
    """The loss that `suggest_lr`'s trials end with at each rate, and its choice. Arguments as for `suggest_lr`."""
    chosen = suggest_lr(model, optimizer, X, y, batch_size, reduction=reduction, sample_weight=sample_weight, seed=seed)
    trial = rate_trials(
        checked_task(model, optimizer, X, y, batch_size, reduction, sample_weight, passes=1), "auto", seed
    )
    rates = np.r_[0, chosen * 10 ** (np.arange(-5 * PER_DECADE, 2 * PER_DECADE + 1) / PER_DECADE)]
    losses = np.array([trial(float(rate)) for rate in rates]) / 2  # a trial adds two measures of its last loss

    lost = losses > losses[0] + (HEADROOM - 1) * abs(losses[0])
    losses[lost] = np.nan

    figure, (panel,) = new_figure(None)
    panel.plot(rates[1:], losses[1:], "o-", color=BLUE, markersize=4, label="trials")
    panel.axhline(losses[0], color=GREY, linestyle=":", label="untrained")
    panel.axvline(chosen, color="black", linestyle="--", label=f"suggested: {chosen:g}")
    if lost.any():
        along_top = {"transform": panel.get_xaxis_transform(), "color": VERMILION}
        panel.plot(rates[lost], [0.96] * lost.sum(), "x", **along_top, label="diverged")
    _scale_losses(panel, np.r_[losses, 2 * losses[0]], losses[0])
    panel.set(xscale="log", xlabel="learning rate", ylabel="loss after a short trial", title="Finding a rate")
    add_legend(figure)
    return figure

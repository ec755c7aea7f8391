"""The loss over a model's weights, and the paths of descents on it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import NDArray
from scipy.optimize import minimize

from torchgd.nn import LinearModel
from torchgd.report.figures.style import (
    BLUE,
    GREY,
    VERMILION,
    finish,
    line_styles,
    literal,
    new_figure,
    weight_name,
)
from torchgd.report.figures.trace import Trace, counted
from torchgd.training.surface import LossSurface, point_of

RESOLUTION = 121
SHADES = ListedColormap(colormaps["Greys"](np.linspace(0.03, 0.6, 64)))  # leaves colour to the paths
FARTHEST_MINIMUM = 10  # in widths of what else is drawn. The logistic loss may have its minimum at infinity
STAR: dict[str, Any] = {"marker": "*", "markersize": 14, "color": "gold", "mec": "black", "ls": "", "label": "minimum"}
DECADES = 6  # that a logarithmic scale spans at most, since a loss can be zero


def _span(values: NDArray[np.float64], least: float) -> NDArray[np.float64]:
    margin = 0.3 * (max(np.ptp(values), least) or 3.0)
    return np.linspace(values.min() - margin, values.max() + margin, RESOLUTION)


def _minimum(loss: Callable[[NDArray[np.float64]], float], seen: NDArray[np.float64]) -> NDArray[np.float64]:
    """Where the loss is least, as one row; or no row, if that is far from the places `seen`."""
    start, width = min(seen[[0, -1]], key=loss), np.ptp(seen, axis=0).max() or 3.0
    simplex = start + width / 10 * np.eye(1 + len(start), len(start), -1)
    options = {"initial_simplex": simplex, "xatol": width * 1e-6, "fatol": np.inf}
    found = minimize(loss, start, method="Nelder-Mead", options=options)  # it needs no slope, so kinks are no trouble
    return found.x[None][: int(found.success and np.abs(found.x - start).max() < FARTHEST_MINIMUM * width)]


def _held_at(centre: NDArray[np.float64], varied: list[int]) -> str:
    held = [axis for axis in range(len(centre)) if axis not in varied]
    values = (f"{weight_name(axis, len(centre))} = {round(centre[axis], 12):z.3g}" for axis in held)
    return " and ".join(values) if len(held) <= 2 else "the model's other weights"


def descents(traces: Mapping[str, Trace]) -> list[str]:
    """The traces' settings, with what they all share said once."""
    rows = [[trace.optimizer, trace.batches, counted(len(trace.points) - 1, trace.unit)] for trace in traces.values()]
    shared = [cells[0] for cells in zip(*rows, strict=True) if len(set(cells)) == 1]
    own = [", ".join(cell for cell in row if cell not in shared) for row in rows]
    named = [
        cell if cell.startswith(str(name)) else f"{literal(name)}: {cell}"
        for name, cell in zip(traces, own, strict=True)
        if cell
    ]
    return ["; ".join(named), ", ".join(shared)]


class Landscape:
    """The loss on a plane through the model's weights, wide enough for all the paths.

    Attributes:
        grid, heights: the two coordinates of points on the plane, and the loss at each.
        paths: by name, those coordinates for each epoch or step.
        minimum: those of the plane's lowest point as one row, or no row.
    """

    def __init__(
        self,
        model: LinearModel,
        X: Any,
        y: Any,
        traces: Mapping[str, Trace] | None,
        axes: tuple[int, int] | None,
        reduction: str | None,
    ) -> None:
        traces = traces or {}
        reduction = reduction or next((trace.reduction for trace in traces.values() if len(trace.points)), "mean")
        self._surface, self._centre = LossSurface(model, X, y, reduction), point_of(model).numpy()
        size = len(self._centre)
        self._axes = list(axes or ((0, 1) if size == 2 else (1, 2)))
        if len(self._axes) != 2 or len(set(self._axes) & set(range(size))) != 2:
            raise ValueError(f"axes must be two different numbers from 0 (the bias) to {size - 1}, not {axes}.")
        paths = [trace.path(size)[:, self._axes] for trace in traces.values()]
        labels = [literal(name) + " (diverged)" * trace.diverged for name, trace in traces.items()]
        self.paths = dict(zip(labels, paths, strict=True))
        total = "summed" if reduction == "sum" else "averaged"
        self._settings = [
            *descents(traces),
            f"The {model.objective.name.replace('_', ' ')} loss, {total} over the rows",
        ]
        seen = np.vstack([self._centre[self._axes], *paths])
        self.minimum = _minimum(lambda place: float(self.at(place[None])[0]), seen)
        seen = np.vstack([seen, self.minimum])
        self.grid = np.meshgrid(*(_span(values, np.ptp(seen, axis=0).max()) for values in seen.T))
        self.heights = self.at(np.stack(self.grid, -1).reshape(-1, 2)).reshape(self.grid[0].shape)
        if not np.isfinite(self.heights).all():
            raise ValueError("The loss overflows near these weights. Leave out the path that diverged.")
        self._top = max(self.heights.max(), np.finfo(float).tiny * 10**DECADES)
        self._floor = min(max(self.heights.min(), self._top / 10**DECADES), self._top / 2)

    def at(self, places: NDArray[np.float64]) -> NDArray[np.float64]:
        points = np.tile(self._centre, (len(places), 1))
        points[:, self._axes] = places
        return self._surface(points).numpy()

    def logarithm(self, losses: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log10(losses.clip(self._floor))

    def label(self, panel: Any, title: str) -> None:
        across, up = (weight_name(axis, len(self._centre)) for axis in self._axes)
        panel.set(xlabel=across, ylabel=up, title=title)

    def finish(self, figure: Figure) -> Figure:
        *paths, loss = self._settings
        if len(self._centre) > 2:
            loss += f", in the slice at {_held_at(self._centre, self._axes)}"
            loss += ", with the paths projected on it" * bool(self.paths)
        return finish(figure, loss, *paths)

    def contours(self, panel: Any, log: bool) -> list[Any]:
        """Draw the contours and the paths. Returns the paths' lines."""
        levels = (np.geomspace if log else np.linspace)(self._floor, self._top, 15)
        heights = self.heights.clip(levels[0], levels[-1])
        filled = panel.contourf(*self.grid, heights, levels, cmap=SHADES, norm=LogNorm() if log else None)
        panel.contour(filled, colors=GREY, linewidths=0.3)
        ticks = LogLocator(subs=(1, 3)) if log else MaxNLocator(6)
        panel.figure.colorbar(filled, ax=panel, label="loss", ticks=ticks, format="%g").minorticks_off()
        self.label(panel, "Logarithmic levels" if log else "Linear levels")
        return _draw_paths(panel, self.paths, self.minimum)


def _draw_paths(panel: Any, paths: Mapping[str, NDArray[np.float64]], minimum: NDArray[np.float64]) -> list[Any]:
    lines: list[Any] = []
    for (name, path), style in zip(paths.items(), line_styles(), strict=False):
        # Paths share their first steps, so each later one is thinner and lies over the last.
        size = max(1.0, 2.6 / (1 + len(lines)) ** 0.7)
        style |= {"linewidth": size, "marker": "o", "markevery": [-1], "markersize": 2 + 2.5 * size}
        lines += panel.plot(*path.T, **style, label=name, zorder=3)
    for path in paths.values():
        panel.plot(*path[:1].T, "ks", markersize=5, label="start", zorder=4)
    if len(minimum):
        panel.plot(*minimum.T, **STAR, zorder=5)
    return lines


def loss_surface(
    model: LinearModel,
    X: Any,
    y: Any,
    traces: Mapping[str, Trace] | None = None,
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
) -> Figure:
    """The loss over two weights in 3-D, on a linear and on a logarithmic scale.

    Args:
        model: a linear model with one output. The weights that are not drawn stay at its values.
        traces: descents to draw, by name.
        axes: the two entries of (b, w₁, w₂, …) to vary. By default b and w for one feature, otherwise w₁ and w₂.
        reduction: by default the first trace's, or "mean".
    """
    land, (figure, panels) = Landscape(model, X, y, traces, axes, reduction), new_figure("3d", "3d")
    scales: list[Any] = [("Linear scale", "loss", np.asarray), ("Logarithmic scale", "log₁₀ loss", land.logarithm)]
    for panel, (title, height, scale) in zip(panels, scales, strict=True):
        style = {"cmap": SHADES, "edgecolor": GREY, "linewidth": 0.15, "alpha": 0.8}
        panel.plot_surface(*land.grid, scale(land.heights), rcount=60, ccount=30, **style)
        lifted = [np.c_[path, scale(land.at(path))] for path in (*land.paths.values(), land.minimum)]
        _draw_paths(panel, dict(zip(land.paths, lifted, strict=False)), lifted[-1])
        land.label(panel, title)
        panel.set_zlabel(height, labelpad=10, rotation=90)
        panel.zaxis.set_rotate_label(False)
        panel.view_init(elev=32, azim=-20)
    return land.finish(figure)


def loss_contours(
    model: LinearModel,
    X: Any,
    y: Any,
    traces: Mapping[str, Trace] | None = None,
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
) -> Figure:
    """The loss over two weights as contours, at linear and at logarithmic levels. Arguments as for `loss_surface`."""
    land, (figure, panels) = Landscape(model, X, y, traces, axes, reduction), new_figure(None, None)
    for panel, log in zip(panels, (False, True), strict=True):
        land.contours(panel, log)
    return land.finish(figure)


def weight_slice(model: LinearModel, X: Any, y: Any, trace: Trace, *, axis: int = 1) -> Figure:
    """The loss, the step of plain descent and the derivative along one weight, with the trace's epochs marked.

    The other weights stay at the model's values, so the marks lie on the curves when only this one was trained.

    Args:
        axis: the entry of (b, w₁, w₂, …) to vary.
    """
    centre = point_of(model)
    if axis not in range(len(centre)):
        raise ValueError(f"axis must be from 0 (the bias) to {len(centre) - 1}, not {axis}.")
    path, surface = trace.path(len(centre)), LossSurface(model, X, y, trace.reduction)
    visited, lr = path[:, axis], trace.lr

    def along(values: NDArray[np.float64]) -> torch.Tensor:
        points = centre.repeat(len(values), 1)
        points[:, axis] = torch.from_numpy(values)
        return points

    minimum = _minimum(lambda place: float(surface(along(place))), visited[:, None])[:, 0]
    # The side of the minimum that the descent never saw belongs in the picture too.
    values = _span(np.r_[visited, minimum, visited[-1] + (visited[-1] - visited[0]) / 2], 0)
    with torch.enable_grad():
        points = torch.cat([along(values), torch.from_numpy(path)]).requires_grad_()
        losses = surface(points)
        slopes = torch.autograd.grad(losses.sum(), points)[0][:, axis].numpy()
    heights, count = losses.detach().numpy(), len(values)

    figure, panels = new_figure(None, None, None)
    figure.set_figwidth(11)
    contents = [
        ("Loss", "loss J", heights[:count], heights[count:]),
        (f"Step at lr = {lr:.3g}", "step −lr · dJ/dw", -lr * slopes[:count], np.diff(visited)),
        ("Derivative", "derivative dJ/dw", slopes[:count], slopes[count:]),
    ]
    for panel, (title, name, curve, marks) in zip(panels, contents, strict=True):
        panel.plot(values, curve, color=BLUE)
        panel.plot(
            visited[: len(marks)], marks, "o:", color=VERMILION, markersize=4, label=f"each {trace.unit} of the descent"
        )
        panel.plot(visited[: len(marks)][:1], marks[:1], "ks", markersize=6, label="start")
        panel.set(title=title, xlabel=weight_name(axis, len(centre)), ylabel=name if axis else name.replace("dw", "db"))
    for panel in panels[1:]:
        panel.axhline(0, color=GREY, linewidth=0.6)
    for place in minimum:
        for panel, height in zip(panels, (float(surface(along(minimum))), 0, 0), strict=True):
            panel.plot(place, height, **STAR, zorder=1.9)
    return finish(figure, descents({"": trace})[1], f"Along one weight, at {_held_at(centre.numpy(), [axis])}")

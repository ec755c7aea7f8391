"""The loss over a model's weights, and the paths of descents on it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.animation import FuncAnimation
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from scipy.optimize import minimize

from torchgd.nn import LinearModel
from torchgd.plot import style
from torchgd.plot.style import GREY, Array, finish, literal, new_figure, weight_name
from torchgd.plot.trace import Trace
from torchgd.training.surface import LossSurface, point_of

RESOLUTION = 121
SHADES = ListedColormap(colormaps["Greys"](np.linspace(0.03, 0.6, 64)))  # leaves colour to the paths
FARTHEST_MINIMUM = 10  # in widths of what else is drawn. The logistic loss may have its minimum at infinity
STAR: dict[str, Any] = {"marker": "*", "markersize": 14, "color": "gold", "mec": "black", "ls": "", "label": "minimum"}
DECADES = 6  # that a logarithmic scale spans at most, since a loss can be zero


def _span(values: Array, least: float) -> Array:
    margin = 0.3 * (max(np.ptp(values), least) or 3.0)
    return np.linspace(values.min() - margin, values.max() + margin, RESOLUTION)


def _path_settings(traces: Mapping[str, Trace]) -> list[str]:
    """A line with each trace's own settings, and a line with those that all share."""
    rows = [trace.settings for trace in traces.values()]
    shared = [cells[0] for cells in zip(*rows, strict=True) if len(set(cells)) == 1]
    named = []
    for name, row in zip(traces, rows, strict=True):
        if own := ", ".join(cell for cell in row if cell not in shared):
            named.append(own if own.startswith(str(name)) else f"{literal(name)}: {own}")
    return ["; ".join(named), ", ".join(shared)]


class Slice:
    """The loss as some entries of (b, w₁, w₂, …) vary, and the others stay at the model's values.

    A *place* holds the entries that vary.
    """

    def __init__(self, model: LinearModel, X: Any, y: Any, reduction: str, axes: Sequence[int]) -> None:
        self.surface, self.centre, self.axes = LossSurface(model, X, y, reduction), point_of(model).numpy(), list(axes)

    def points(self, places: Array) -> Array:
        points = np.tile(self.centre, (len(places), 1))
        points[:, self.axes] = places
        return points

    def losses(self, places: Array) -> Array:
        return self.surface(self.points(places)).numpy()

    def lowest(self, seen: Array) -> Array:
        """The place where the loss is least, as one row; or no row, if that is far from the places `seen`."""

        def loss(place: Array) -> float:
            return self.losses(place[None])[0]

        start, width = min(seen[[0, -1]], key=loss), np.ptp(seen, axis=0).max() or 3.0
        simplex = start + width / 10 * np.eye(1 + len(start), len(start), -1)
        options = {"initial_simplex": simplex, "xatol": width * 1e-6, "fatol": np.inf}
        found = minimize(loss, start, method="Nelder-Mead", options=options)  # it needs no slope, so kinks do no harm
        return found.x[None][: int(found.success and np.abs(found.x - start).max() < FARTHEST_MINIMUM * width)]

    def held(self) -> str:
        """The entries that do not vary, in words."""
        held = [axis for axis in range(len(self.centre)) if axis not in self.axes]
        values = (f"{weight_name(axis, len(self.centre))} = {round(self.centre[axis], 12):z.3g}" for axis in held)
        return " and ".join(values) if len(held) <= 2 else "the model's other weights"


class Landscape(Slice):
    """A slice along two weights, wide enough for all the paths.

    Attributes:
        grid, heights: the two coordinates of places on the slice, and the loss at each.
        paths: by name, the place after each epoch or step.
        minimum: the lowest place as one row, or no row.
        settings: the lines to state above a picture of it.
    """

    def __init__(
        self,
        model: LinearModel,
        X: Any,
        y: Any,
        traces: Mapping[str, Trace],
        axes: tuple[int, int] | None,
        reduction: str | None,
    ) -> None:
        size = len(point_of(model))
        reduction = reduction or next((trace.reduction for trace in traces.values() if len(trace.points)), "mean")
        super().__init__(model, X, y, reduction, axes or ((0, 1) if size == 2 else (1, 2)))
        if len(self.axes) != 2 or len(set(self.axes) & set(range(size))) != 2:
            raise ValueError(f"axes must be two different numbers from 0 (the bias) to {size - 1}, not {axes}.")
        self.paths: dict[str, Array] = {}
        for name, trace in traces.items():
            self.paths[literal(name) + " (diverged)" * trace.diverged] = trace.path(size)[:, self.axes]
        seen = np.vstack([self.centre[self.axes], *self.paths.values()])
        self.minimum = self.lowest(seen)
        seen = np.vstack([seen, self.minimum])
        self.grid = np.meshgrid(*(_span(values, np.ptp(seen, axis=0).max()) for values in seen.T))
        self.heights = self.losses(np.stack(self.grid, -1).reshape(-1, 2)).reshape(self.grid[0].shape)
        if not np.isfinite(self.heights).all():
            raise ValueError("The loss overflows near these weights. Leave out the path that diverged.")
        self._top = max(self.heights.max(), np.finfo(float).tiny * 10**DECADES)
        self._floor = min(max(self.heights.min(), self._top / 10**DECADES), self._top / 2)

        total = "summed" if reduction == "sum" else "averaged"
        loss = f"The {model.objective.name.replace('_', ' ')} loss, {total} over the rows"
        if size > 2:
            loss += f", in the slice at {self.held()}" + ", with the paths projected on it" * bool(traces)
        self.settings = [loss, *_path_settings(traces)]

    def logarithm(self, losses: Array) -> Array:
        return np.log10(losses.clip(self._floor))

    def label(self, panel: Any, title: str) -> None:
        across, up = (weight_name(axis, len(self.centre)) for axis in self.axes)
        panel.set(xlabel=across, ylabel=up, title=title)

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


def _draw_paths(panel: Any, paths: Mapping[str, Array], minimum: Array) -> list[Any]:
    lines: list[Any] = []
    for (name, path), line in zip(paths.items(), style.line_styles(), strict=False):
        # Paths share their first steps, so each later one is thinner and lies over the last.
        size = max(1.0, 2.6 / (1 + len(lines)) ** 0.7)
        line |= {"linewidth": size, "marker": "o", "markevery": [-1], "markersize": 2 + 2.5 * size}
        lines += panel.plot(*path.T, **line, label=name, zorder=3)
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
    land, (figure, panels) = Landscape(model, X, y, traces or {}, axes, reduction), new_figure("3d", "3d")
    scales: list[Any] = [("Linear scale", "loss", np.asarray), ("Logarithmic scale", "log₁₀ loss", land.logarithm)]
    for panel, (title, height, scale) in zip(panels, scales, strict=True):
        mesh = {"rcount": 60, "ccount": 30, "edgecolor": GREY, "linewidth": 0.15}
        panel.plot_surface(*land.grid, scale(land.heights), cmap=SHADES, alpha=0.8, **mesh)
        lifted = [np.c_[path, scale(land.losses(path))] for path in (*land.paths.values(), land.minimum)]
        _draw_paths(panel, dict(zip(land.paths, lifted, strict=False)), lifted[-1])
        land.label(panel, title)
        panel.set_zlabel(height, labelpad=10, rotation=90)
        panel.zaxis.set_rotate_label(False)
        panel.view_init(elev=32, azim=-20)
    return finish(figure, *land.settings)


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
    land, (figure, panels) = Landscape(model, X, y, traces or {}, axes, reduction), new_figure(None, None)
    for panel, log in zip(panels, (False, True), strict=True):
        land.contours(panel, log)
    return finish(figure, *land.settings)


def path_animation(
    model: LinearModel,
    X: Any,
    y: Any,
    traces: Mapping[str, Trace],
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
    frames: int = style.FRAMES,
) -> FuncAnimation:
    """The paths growing over the loss's contours. Arguments as for `loss_surface`."""
    if not traces:
        raise ValueError("There are no traces to animate.")
    land, (figure, (panel,)) = Landscape(model, X, y, traces, axes, reduction), new_figure(None)
    lines = land.contours(panel, log=True)

    def draw(epoch: int) -> None:
        for line, path in zip(lines, land.paths.values(), strict=True):
            line.set_data(*path[: epoch + 1].T)

    units = " or ".join(sorted({trace.unit for trace in traces.values()}))
    return style.animate(finish(figure, *land.settings), draw, max(map(len, land.paths.values())) - 1, units, frames)


def weight_slice(model: LinearModel, X: Any, y: Any, trace: Trace, *, axis: int = 1) -> Figure:
    """The loss, the step of plain descent and the derivative along one weight, with the trace's epochs marked.

    The other weights stay at the model's values, so the marks lie on the curves when only this one was trained.

    Args:
        axis: the entry of (b, w₁, w₂, …) to vary.
    """
    size = len(point_of(model))
    if axis not in range(size):
        raise ValueError(f"axis must be from 0 (the bias) to {size - 1}, not {axis}.")
    path, line = trace.path(size), Slice(model, X, y, trace.reduction, [axis])
    visited = path[:, axis]
    minimum = line.lowest(visited[:, None])
    # The side of the minimum that the descent never saw belongs in the picture too.
    values = _span(np.r_[visited, minimum[:, 0], visited[-1] + (visited[-1] - visited[0]) / 2], 0)

    @torch.enable_grad()
    def losses_and_slopes(points: Array) -> tuple[Array, Array]:
        losses = line.surface(leaf := torch.tensor(points, requires_grad=True))
        return losses.detach().numpy(), torch.autograd.grad(losses.sum(), leaf)[0][:, axis].numpy()

    losses, slopes = losses_and_slopes(line.points(values[:, None]))
    path_losses, path_slopes = losses_and_slopes(path)
    derivative = "dJ/dw" if axis else "dJ/db"
    contents = [
        ("Loss", "loss J", losses, path_losses),
        (f"Step at lr = {trace.lr:.3g}", f"step −lr · {derivative}", -trace.lr * slopes, np.diff(visited)),
        ("Derivative", f"derivative {derivative}", slopes, path_slopes),
    ]
    figure, panels = new_figure(None, None, None)
    figure.set_figwidth(11)
    for panel, (title, name, curve, marks) in zip(panels, contents, strict=True):
        marked = visited[: len(marks)]  # the last point takes no step
        panel.plot(values, curve, color=style.BLUE)
        panel.plot(marked, marks, "o:", color=style.VERMILION, markersize=4, label=f"each {trace.unit} of the descent")
        panel.plot(marked[:1], marks[:1], "ks", markersize=6, label="start")
        panel.set(title=title, xlabel=weight_name(axis, size), ylabel=name)
        if panel is not panels[0]:
            panel.axhline(0, color=GREY, linewidth=0.6)
        if len(minimum):
            panel.plot(minimum[0], line.losses(minimum) if panel is panels[0] else 0, **STAR, zorder=1.9)
    return finish(figure, ", ".join(trace.settings), f"Along one weight, at {line.held()}")

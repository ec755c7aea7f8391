"""The loss over a model's weights, and the paths of descents on it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.ticker import LogLocator, MaxNLocator
from mpl_toolkits.mplot3d import Axes3D
from scipy.optimize import minimize

from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data
from torchgd.plot import style
from torchgd.plot.style import GREY, Array, finish, literal, new_figure, weight_name
from torchgd.plot.trace import Trace
from torchgd.training.surface import LossSurface, point_of

RESOLUTION = 121
SHADES = ListedColormap(colormaps["Greys"](np.linspace(0.0, 0.45, 64)))  # leaves colour to the paths
FARTHEST_MINIMUM = 10  # in widths of what else is drawn. The logistic loss may have its minimum at infinity
STAR: dict[str, Any] = {"marker": "*", "markersize": 12, "color": "gold", "mec": "black", "ls": "", "label": "minimum"}
DEFAULT_WIDTH = 3.0  # of a picture, in weights, where the paths have no extent
PATHS_IN_A_PANEL = 2  # descents share much of their way, so more than this would hide one another
DECADES = 6  # that a logarithmic scale spans at most, since a loss can be zero


def _span(values: Array, least: float) -> Array:
    """Even steps over the values, with a margin in proportion to their range, or to `least` if that is more."""
    margin = 0.15 * (max(np.ptp(values), least) or DEFAULT_WIDTH)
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


def _add_colour_bar(filled: ContourSet, panels: Sequence[Axes], log: bool) -> None:
    ticks = LogLocator(subs=(1, 3)) if log else MaxNLocator(6)
    bar = panels[0].figure.colorbar(filled, ax=panels, label="loss", ticks=ticks, format="%g", aspect=30)
    bar.minorticks_off()


class LossSlice:
    """The loss as some entries of (b, w₁, w₂, …) vary, and the others stay at the model's values.

    A *place* holds the entries that vary.
    """

    def __init__(self, model: LinearModel, X: Data, y: Data, reduction: str, axes: Sequence[int]) -> None:
        self.surface = LossSurface(model, X, y, reduction)
        self.centre = point_of(model).numpy()
        self.axes = list(axes)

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

        start = min(seen[[0, -1]], key=loss)
        width = np.ptp(seen, axis=0).max() or DEFAULT_WIDTH
        simplex = start + width / 10 * np.eye(1 + len(start), len(start), -1)
        options = {"initial_simplex": simplex, "xatol": width * 1e-6, "fatol": np.inf}
        found = minimize(loss, start, method="Nelder-Mead", options=options)  # it needs no slope, so kinks do no harm
        if found.success and np.abs(found.x - start).max() < FARTHEST_MINIMUM * width:
            return found.x[None]
        return np.empty((0, len(start)))

    def held(self) -> str:
        """The entries that do not vary, in words."""
        held = [axis for axis in range(len(self.centre)) if axis not in self.axes]
        values = (f"{weight_name(axis, len(self.centre))} = {round(self.centre[axis], 12):z.3g}" for axis in held)
        return " and ".join(values) if len(held) <= 2 else "the model's other weights"


class Landscape(LossSlice):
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
        X: Data,
        y: Data,
        traces: Mapping[str, Trace],
        axes: tuple[int, int] | None,
        reduction: str | None,
    ) -> None:
        size = len(point_of(model))
        reduction = reduction or next((trace.reduction for trace in traces.values() if len(trace.points)), "mean")
        default_axes = (0, 1) if size == 2 else (1, 2)
        super().__init__(model, X, y, reduction, axes or default_axes)
        if len(self.axes) != 2 or len(set(self.axes) & set(range(size))) != 2:
            raise ValueError(f"axes must be two different numbers from 0 (the bias) to {size - 1}, not {axes}.")
        self.paths: dict[str, Array] = {}
        for name, trace in traces.items():
            path = trace.path(size)
            label = f"{literal(name)} (diverged)" if trace.diverged else literal(name)
            self.paths[label] = path[:, self.axes]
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
            loss += f", in the slice at {self.held()}"
            if traces:
                loss += ", with the paths projected on it"
        self.settings = [loss, *_path_settings(traces)]

    @property
    def is_crowded(self) -> bool:
        """Whether each path needs a panel of its own."""
        return len(self.paths) > PATHS_IN_A_PANEL

    def _label(self, panel: Axes, title: str) -> None:
        across, up = (weight_name(axis, len(self.centre)) for axis in self.axes)
        panel.set(xlabel=across, ylabel=up, title=title)

    def _azimuth(self) -> float:
        """Degrees. The paths come towards the viewer along the first weight, so that none lies in front of its end."""
        travel = sum(path[-1, 0] - path[0, 0] for path in self.paths.values())
        return 165 if travel < 0 else -15

    def draw_surface(self, panel: Axes3D, log: bool, names: Sequence[str], title: str) -> None:
        """Draw the loss in 3-D, and on it the paths of these names."""

        def scaled(losses: Array) -> Array:
            return np.log10(losses.clip(self._floor)) if log else losses

        def lifted(places: Array) -> Array:
            return np.c_[places, scaled(self.losses(places))]

        mesh = {"rcount": 60, "ccount": 15, "edgecolor": "#BBBBBB", "linewidth": 0.15}
        panel.plot_surface(*self.grid, scaled(self.heights), cmap=SHADES, alpha=0.8, **mesh)
        self._draw_paths(panel, {name: lifted(self.paths[name]) for name in names}, lifted(self.minimum))
        self._label(panel, title)
        panel.set_zlabel("log₁₀ loss" if log else "loss", rotation=90)
        panel.zaxis.set_rotate_label(False)
        panel.view_init(elev=50, azim=self._azimuth())
        panel.xaxis.labelpad += 4  # clear of the ticks' labels
        panel.grid(visible=False)
        panel.locator_params(nbins=3)

    def _fill_levels(self, panel: Axes, log: bool) -> ContourSet:
        spacing = np.geomspace if log else np.linspace
        levels = spacing(self._floor, self._top, 15)
        heights = self.heights.clip(levels[0], levels[-1])
        panel.locator_params(nbins=5)
        return panel.contourf(*self.grid, heights, levels, cmap=SHADES, norm=LogNorm() if log else None)

    def draw_contours(self, panel: Axes, log: bool, title: str) -> dict[str, Line2D]:
        """Draw the contours and all the paths. Returns the paths' lines."""
        filled = self._fill_levels(panel, log)
        panel.contour(filled, colors=GREY, linewidths=0.3)
        _add_colour_bar(filled, [panel], log)
        self._label(panel, title)
        return self._draw_paths(panel, self.paths, self.minimum)

    def separate_contours(self) -> tuple[Figure, dict[str, Line2D]]:
        """A figure with a panel for each path, at logarithmic levels, and the paths' lines."""
        figure, panels = new_figure(*[None] * len(self.paths), columns=2)
        figure.set_figheight(0.85 * figure.get_figheight())
        lines: dict[str, Line2D] = {}
        for panel, (name, path) in zip(panels, self.paths.items(), strict=True):
            filled = self._fill_levels(panel, log=True)
            self._label(panel, name)
            lines |= self._draw_paths(panel, {name: path}, self.minimum)
        _add_colour_bar(filled, panels, log=True)
        return figure, lines

    def _draw_paths(self, panel: Axes, paths: Mapping[str, Array], minimum: Array) -> dict[str, Line2D]:
        """Each path has one colour in all the panels, and a dot at its end. A second one is dashed.

        The shorter lies on top, since a path that swings to and fro would cover it.
        """
        colours = {name: line["color"] for name, line in zip(self.paths, style.line_styles(), strict=False)}
        lengths = {name: np.linalg.norm(np.diff(self.paths[name], axis=0), axis=1).sum() for name in paths}
        lines = {}
        for (name, path), dashes, width in zip(paths.items(), ("-", "--"), (2.0, 1.4), strict=False):
            look: dict[str, Any] = {"color": colours[name], "linestyle": dashes, "linewidth": width}
            end: dict[str, Any] = {"marker": "o", "markevery": [-1], "markersize": 5}
            outline = withStroke(linewidth=width + 1.2, foreground="white")
            layer = 3.5 if lengths[name] == min(lengths.values()) else 3
            (lines[name],) = panel.plot(*path.T, **look, **end, path_effects=[outline], label=name, zorder=layer)
        for path in paths.values():
            panel.plot(*path[:1].T, "ks", markersize=5, label="start", zorder=4)
        if len(minimum):
            panel.plot(*minimum.T, **STAR, zorder=5)
        return lines


def loss_surface(
    model: LinearModel,
    X: Data,
    y: Data,
    traces: Mapping[str, Trace] | None = None,
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
) -> Figure:
    """The loss over two weights in 3-D, on a linear and on a logarithmic scale.

    Args:
        model: a linear model with one output. The weights that are not drawn stay at its values.
        traces: descents to draw, by name. If there are more than two, each gets panels of its own.
        axes: the two entries of (b, w₁, w₂, …) to vary. By default b and w for one feature, otherwise w₁ and w₂.
        reduction: by default the first trace's, or "mean".
    """
    landscape = Landscape(model, X, y, traces or {}, axes, reduction)
    names = list(landscape.paths)
    if landscape.is_crowded:
        figure, panels = new_figure(*["3d"] * (2 * len(names)), columns=len(names))
        figure.set_size_inches(3.2 * len(names), 6.8)
        for name, upper, lower in zip(names, panels[: len(names)], panels[len(names) :], strict=True):
            landscape.draw_surface(upper, False, [name], title=name)
            landscape.draw_surface(lower, True, [name], title="")
        for panel in panels:
            panel.set_box_aspect(None, zoom=0.8)  # these panels are narrow, and their labels are not
    else:
        figure, (left, right) = new_figure("3d", "3d")
        landscape.draw_surface(left, False, names, title="Linear scale")
        landscape.draw_surface(right, True, names, title="Logarithmic scale")
    return finish(figure, *landscape.settings)


def loss_contours(
    model: LinearModel,
    X: Data,
    y: Data,
    traces: Mapping[str, Trace] | None = None,
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
) -> Figure:
    """The loss over two weights as contours, at linear and at logarithmic levels. Arguments as for `loss_surface`.

    More than two paths get a panel each, at logarithmic levels.
    """
    landscape = Landscape(model, X, y, traces or {}, axes, reduction)
    if landscape.is_crowded:
        figure, _ = landscape.separate_contours()
    else:
        figure, (left, right) = new_figure(None, None)
        landscape.draw_contours(left, log=False, title="Linear levels")
        landscape.draw_contours(right, log=True, title="Logarithmic levels")
    return finish(figure, *landscape.settings)


def path_animation(
    model: LinearModel,
    X: Data,
    y: Data,
    traces: Mapping[str, Trace],
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
    frames: int = style.FRAMES,
) -> FuncAnimation:
    """The paths growing over the loss's contours. Arguments as for `loss_surface`."""
    if not traces:
        raise ValueError("There are no traces to animate.")
    landscape = Landscape(model, X, y, traces, axes, reduction)
    if landscape.is_crowded:
        figure, lines = landscape.separate_contours()
    else:
        figure, (panel,) = new_figure(None)
        lines = landscape.draw_contours(panel, log=True, title="")

    def draw(epoch: int) -> None:
        for name, path in landscape.paths.items():
            lines[name].set_data(*path[: epoch + 1].T)

    units = " or ".join(sorted({trace.unit for trace in traces.values()}))
    last_epoch = max(map(len, landscape.paths.values())) - 1
    return style.animate(finish(figure, *landscape.settings), draw, last_epoch, units, frames)


def weight_slice(model: LinearModel, X: Data, y: Data, trace: Trace, *, axis: int = 1) -> Figure:
    """The loss, the step of plain descent and the derivative along one weight, with the trace's epochs marked.

    The other weights stay at the model's values, so the marks lie on the curves when only this one was trained.

    Args:
        axis: the entry of (b, w₁, w₂, …) to vary.
    """
    size = len(point_of(model))
    if axis not in range(size):
        raise ValueError(f"axis must be from 0 (the bias) to {size - 1}, not {axis}.")
    path = trace.path(size)
    line = LossSlice(model, X, y, trace.reduction, [axis])
    visited = path[:, axis]
    minimum = line.lowest(visited[:, None])
    # The side of the minimum that the descent never saw belongs in the picture too.
    values = _span(np.r_[visited, minimum[:, 0], visited[-1] + (visited[-1] - visited[0]) / 2], 0)

    @torch.enable_grad()
    def losses_and_slopes(points: Array) -> tuple[Array, Array]:
        leaf = torch.tensor(points, requires_grad=True)
        losses = line.surface(leaf)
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

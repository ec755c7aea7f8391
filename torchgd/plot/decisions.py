"""What a model makes of the rows: its line or plane, the errors, the boundary, and an SVM's margin."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import Axes3D
from mpl_toolkits.mplot3d.art3d import Line3DCollection

from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data
from torchgd.plot import style
from torchgd.plot.scene import BOUNDARY, Drawable, Scene, linear_scorer
from torchgd.plot.style import GREEN, GREY, UNNAMED, Names, counted, finish, literal, new_figure, weight_name
from torchgd.plot.trace import Trace

FLAT_RESOLUTION = 9  # points along each axis are enough for a plane
KERNEL_SETTINGS = {"rbf": ["gamma_"], "sigmoid": ["gamma_", "coef0"], "poly": ["gamma_", "coef0", "degree"]}


def _draw_plane(space: Axes3D, scene: Scene) -> None:
    """The activation over two features, with the rows and their errors."""
    *places, scores = scene.grid(41 if scene.is_logistic else FLAT_RESOLUTION)
    heights = scene.activation(scores)
    look = {"color": GREY, "alpha": 0.15, "edgecolor": GREY, "linewidth": 0.3, "shade": False}
    space.plot_surface(*places, heights, **look, label=scene.activation_label)
    if scene.classifies:
        space.contour(*places, heights, [0], colors="black")
    ends = np.stack([np.c_[scene.X, end] for end in scene.errors()], 1)
    space.add_collection(Line3DCollection(ends, colors=GREEN, linewidths=scene.marker_area / 30, label="errors"))
    scene.draw_rows(space, scene.targets)
    space.view_init(elev=14, azim=-62)
    for axis in (space.xaxis, space.yaxis, space.zaxis):  # in 3-D, long labels run into each other
        axis.set_label_text(textwrap.fill(axis.get_label_text(), 20), size=9)
        axis.labelpad += 6 * axis.get_label_text().count("\n")
    space.set_title("The activation surface" if scene.is_logistic else "The activation plane")


def activation(model: Drawable, X: Data, y: Data, *, names: Names = UNNAMED) -> Figure:
    """The activation line with each row's error; for two features the plane in 3-D and the boundary in 2-D.

    A logistic model's activation is its probability, and an SVM has errors only inside its margin.

    Args:
        model: a linear module with one output, or a fitted linear estimator of two classes or one number.
    """
    scene = Scene(model, X, y, names)
    if scene.features == 1:
        figure, (panel,) = new_figure(None)
        panel.set_title("The activation curve" if scene.is_logistic else "The activation line")
    else:
        figure, (space, panel) = new_figure("3d", None)
        _draw_plane(space, scene)
        panel.set_title("From above")
    scene.draw_frame(panel)
    scene.draw_model(panel)
    # The score at the origin is the bias, and a unit along each axis adds that axis's weight.
    bias, *at_ones = scene.scores(np.eye(1 + scene.features, scene.features, -1))
    weights = enumerate([bias, *(score - bias for score in at_ones)])
    values = ", ".join(f"{weight_name(axis, 1 + scene.features)} = {value:z.3g}" for axis, value in weights)
    return finish(figure, f"{type(model).__name__}: {values}")


def line_animation(
    model: LinearModel, X: Data, y: Data, trace: Trace, *, names: Names = UNNAMED, frames: int = style.FRAMES
) -> FuncAnimation:
    """The activation line settling among the rows; for two features, the boundary."""
    scene = Scene(model, X, y, names)
    figure, (panel,) = new_figure(None)
    points = trace.path(1 + scene.features)
    scene.draw_frame(panel)
    if scene.features == 1:
        spread = np.ptp(scene.targets) or 1.0
        panel.set_ylim(scene.targets.min() - spread, scene.targets.max() + spread / 2)
    drawn = scene.draw_model(panel, FLAT_RESOLUTION)  # now, for the legend

    def draw(epoch: int) -> None:
        for artist in drawn:
            artist.remove()
        scene.scores = linear_scorer(points[epoch])
        drawn[:] = scene.draw_model(panel, FLAT_RESOLUTION)

    return style.animate(finish(figure, ", ".join(trace.settings)), draw, len(points) - 1, trace.unit, frames)


def _draw_margin(panel: Axes, model: Drawable, scene: Scene) -> int:
    """Returns the number of support vectors."""
    if not scene.classifies:
        raise ValueError("A margin lies between two classes, and y holds other numbers than −1 and +1.")
    support = getattr(model, "support_", None)
    if support is None:
        support = np.flatnonzero(scene.targets * scene.scores(scene.X) <= 1)
    elif (support >= len(scene.X)).any():
        raise ValueError("X and y must be the rows that the model was fitted on, since support_ refers to them.")
    edges: dict[str, Any] = {"color": GREY, "linestyle": "--", "label": "margin z = ±1"}
    if scene.features == 1:
        places = np.c_[scene.X, scene.targets]
        scene.draw_rows(panel, scene.targets)
        panel.plot(*scene.grid(), color=GREEN, label="score z")
        panel.axhline(0, color="black", linewidth=1, label=BOUNDARY)
        for level in (-1, 1):
            panel.axhline(level, linewidth=1, **edges)
        panel.set_ylim(-3, 3)
    else:
        places = scene.X
        scene.draw_frame(panel)
        scene.draw_model(panel)
        panel.contour(*scene.grid(), [-1, 1], colors=GREY, linestyles="--", linewidths=1)
        panel.plot([], [], **edges)
    across, up = places[support].T
    ring_area = 4 * scene.marker_area
    panel.scatter(across, up, ring_area, facecolors="none", edgecolors="black", linewidths=0.8, label="support vectors")
    return len(support)


def _svm_settings(model: Drawable) -> str:
    """Those that shape its boundary. A module has none: its optimizer's weight decay does that."""
    kernel = getattr(model, "kernel", "linear")
    attributes = ["C_" if hasattr(model, "C_") else "C", *KERNEL_SETTINGS.get(kernel, [])]
    values = {name.rstrip("_"): getattr(model, name, None) for name in attributes}
    settings = [f"{name} = {value:.3g}" for name, value in values.items() if value is not None]
    return ", ".join([f"{kernel} kernel" if hasattr(model, "kernel") else type(model).__name__, *settings])


def margin(model: Drawable, X: Data, y: Data, *, names: Names = UNNAMED) -> Figure:
    """An SVM's boundary, margin and support vectors.

    Args:
        model: a fitted SVM estimator, or a `LinearSVM` module, whose support vectors are the rows with yz ≤ 1.
        X, y: the rows that it was fitted on.
    """
    return boundaries({"The margin": model}, X, y, names=names)


def boundaries(models: Mapping[str, Drawable], X: Data, y: Data, *, names: Names = UNNAMED) -> Figure:
    """A panel like `margin`'s for each of several SVMs, by name: one for each kernel, or for each C."""
    if not models:
        raise ValueError("There are no models to draw.")
    figure, panels = new_figure(*[None] * len(models), columns=min(len(models), 2))
    for panel, (name, model) in zip(panels, models.items(), strict=True):
        count = _draw_margin(panel, model, Scene(model, X, y, names))
        panel.set_title(f"{literal(name)}: {counted(count, 'support vector')}", pad=18)
        panel.annotate(_svm_settings(model), (0.5, 1), (0, 5), "axes fraction", "offset points", ha="center", size=9)
    return finish(figure)

"""A descent in motion."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from torchgd.nn import LinearModel
from torchgd.report.figures.decisions import draw_line, draw_line_frame, draw_region_frame, draw_regions
from torchgd.report.figures.files import FRAMES_PER_SECOND, ShownAnimation
from torchgd.report.figures.landscape import Landscape, descents
from torchgd.report.figures.scene import Scene, linear_scorer
from torchgd.report.figures.style import UNNAMED, Names, finish, new_figure
from torchgd.report.figures.trace import Trace

FRAMES = 24
DPI = 180  # about 1,100 × 860 pixels, to fill a projector's picture


def _animate(
    figure: Figure, panel: Any, draw: Callable[[int], None], epochs: int, unit: str, frames: int
) -> FuncAnimation:
    """A descent slows down, so the frames show every early epoch and ever fewer of the late ones."""
    if frames < 2:
        raise ValueError(f"An animation needs at least 2 frames, not {frames}.")
    count = min(frames, epochs + 1)
    shown = np.maximum(np.geomspace(1, epochs + 1, count).round().astype(int) - 1, np.arange(count))

    def show(epoch: int) -> list[Any]:
        draw(epoch)
        panel.set_title(f"After {unit} {epoch:,}" if epoch else "At the start", y=1)
        return []

    # Laying out once is quicker, and keeps the panel from trembling.
    figure.set_dpi(DPI)
    show(epochs)
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    return ShownAnimation(figure, show, shown.tolist(), interval=1000 // FRAMES_PER_SECOND)


def path_animation(
    model: LinearModel,
    X: Any,
    y: Any,
    traces: Mapping[str, Trace],
    *,
    axes: tuple[int, int] | None = None,
    reduction: str | None = None,
    frames: int = FRAMES,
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
    return _animate(land.finish(figure), panel, draw, max(map(len, land.paths.values())) - 1, units, frames)


def line_animation(
    model: LinearModel, X: Any, y: Any, trace: Trace, *, names: Names = UNNAMED, frames: int = FRAMES
) -> FuncAnimation:
    """The activation line settling among the rows; for two features, the boundary."""
    scene, (figure, (panel,)) = Scene(model, X, y, names), new_figure(None)
    points = trace.path(1 + scene.features)
    drawn: list[Any] = []
    if scene.features == 1:
        draw_line_frame(panel, scene)
        spread = np.ptp(scene.targets) or 1.0
        panel.set_ylim(scene.targets.min() - spread, scene.targets.max() + spread / 2)
    else:
        draw_region_frame(panel, scene)

    def draw(epoch: int) -> None:
        while drawn:
            drawn.pop().remove()
        scores = linear_scorer(points[epoch])
        drawn.extend(draw_line(panel, scene, scores) if scene.features == 1 else draw_regions(panel, scene, scores, 9))

    drawn += draw_line(panel, scene, scene.scores) if scene.features == 1 else []  # for the legend
    finish(figure, descents({"": trace})[1])
    return _animate(figure, panel, draw, len(points) - 1, trace.unit, frames)

"""What all figures have in common. None goes through pyplot, so none needs a display or is kept alive by it."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from math import ceil
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from numpy.typing import NDArray

from torchgd.plot.files import FRAMES_PER_SECOND, ShownAnimation, ShownFigure
from torchgd.plot.fonts import choose_fonts
from torchgd.report.terminal import printable

Array: TypeAlias = NDArray[np.float64]
# Okabe and Ito's colours, which stay apart under every common kind of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"
GREY = "#666666"
PANEL_INCHES = 4.6, 3.9
LONGEST_NAME = 40
FRAMES = 20
ANIMATION_PIXELS = 1080  # across, to fill a projector's picture


class Names(NamedTuple):
    """What to call the data in a figure. `classes` names −1 and then +1."""

    features: Sequence[str] = ()
    target: str = "y"
    classes: Sequence[str] = ()

    def feature(self, number: int, count: int) -> str:
        return literal(self.features[number]) if self.features else "x" + _subscript(number + 1, count)

    def class_label(self, sign: int) -> str:
        label = "class +1" if sign > 0 else "class −1"
        if not self.classes:
            return label
        negative, positive = self.classes
        return f"{label}: {literal(positive if sign > 0 else negative)}"


UNNAMED = Names()


def _subscript(number: int, count: int) -> str:
    return str(number).translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")) if count > 1 else ""


def weight_name(axis: int, dimensions: int) -> str:
    """Of one entry of (b, w₁, w₂, …)."""
    if axis == 0:
        return "bias b"
    return "weight w" + _subscript(axis, dimensions - 1)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def batches(batch_size: int | None, rows: int | None) -> str:
    """How a fit used its rows, in words."""
    if batch_size is None or (rows is not None and batch_size >= rows):
        return "all rows in each step"
    return f"{counted(batch_size, 'row')} in each step"


def literal(text: object) -> str:
    """Someone's text as a short label that matplotlib will not read as mathematics."""
    line = printable(" ".join(str(text).split()))
    if len(line) > LONGEST_NAME:
        line = line[: LONGEST_NAME - 1] + "…"
    return line.replace("$", r"\$")


def line_styles() -> Iterator[dict[str, Any]]:
    """Lines differ in their dashes too, so that colour is never the only sign."""
    for color, dashes in zip(cycle([BLUE, VERMILION, GREEN, PURPLE, ORANGE]), cycle(["-", "--", "-.", ":"])):
        yield {"color": color, "linestyle": dashes, "linewidth": 1.7}


def new_figure(*projections: str | None, columns: int | None = None) -> tuple[Figure, list[Any]]:
    """A figure with a panel for each projection: an `Axes` for None, and an `Axes3D` for "3d"."""
    columns = columns or len(projections)
    rows = ceil(len(projections) / columns)
    width = PANEL_INCHES[0] * max(columns, 1.3)
    figure = ShownFigure((width, PANEL_INCHES[1] * rows + 0.9), dpi=100, layout="constrained")
    panels: list[Any] = []
    for number, projection in enumerate(projections, 1):
        panel: Any = figure.add_subplot(rows, columns, number, projection=projection)
        panels.append(panel)
        if projection:
            panel.computed_zorder = False  # or a surface hides the lines on it
            panel.set_box_aspect(None, zoom=0.88)  # leaves room for the labels, which the layout overlooks
            panel.locator_params(nbins=5)
    return figure, panels


def finish(figure: Figure, *settings: str) -> Figure:
    """State the settings above the panels, a line for each, and put one legend below them, where it covers nothing."""
    lines = [textwrap.fill(line, int(14 * figure.get_figwidth())) for line in settings if line]
    if lines:
        figure.suptitle("\n".join(lines), size=9, color="#333333")
    entries: dict[str, Artist] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        for label, handle in zip(labels, handles, strict=True):
            entries.pop(label, None)  # what several panels share comes after what each has of its own
            entries[label] = handle
    if entries:
        longest = max(map(len, entries))
        columns = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * longest)))
        figure.legend(
            [*entries.values()], [*entries], loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
    choose_fonts(figure)
    return figure


def animate(figure: Figure, draw: Callable[[int], None], epochs: int, unit: str, frames: int) -> FuncAnimation:
    """A descent slows down, so the frames show every early epoch and ever fewer of the late ones."""
    if frames < 2:
        raise ValueError(f"An animation needs at least 2 frames, not {frames}.")
    count = min(frames, epochs + 1)
    spaced = np.geomspace(1, epochs + 1, count).round().astype(int) - 1
    shown = np.maximum(spaced, np.arange(count))  # so that no epoch is shown twice
    first = figure.axes[0]
    # The count of epochs is the panel's title, or goes in a corner if the panels have titles already.
    counter = figure.text(0.01, 0.99, "", size="large", va="top") if first.get_title() else first.set_title("", y=1)

    def show(epoch: int) -> list[Artist]:
        draw(epoch)
        counter.set_text(f"After {unit} {epoch:,}" if epoch else "At the start")
        return []

    # Laying out once is quicker, and keeps the panel from trembling.
    figure.set_dpi(round(ANIMATION_PIXELS / figure.get_figwidth()))
    show(epochs)
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    return ShownAnimation(figure, show, shown.tolist(), interval=1000 // FRAMES_PER_SECOND)

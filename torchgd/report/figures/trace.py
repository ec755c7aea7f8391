"""Recording where a descent goes."""

import numpy as np
from numpy.typing import NDArray

from torchgd.history import Callback, History, Run
from torchgd.training.surface import point_of


class Trace(Callback):
    """A callback that keeps a linear model's weights at the start and after each epoch of the latest fit.

    Attributes:
        history, reduction: that fit's.

    Example:
        >>> from torchgd import fit, nn, optim
        >>> model, trace = nn.Adaline(1), Trace()
        >>> _ = fit(model, optim.SGD(model.parameters(), lr=0.25), [[2.0]], [1.0], epochs=1, callbacks=[trace])
        >>> trace.points.tolist()
        [[0.0, 0.0], [0.25, 0.5]]
    """

    history: History
    reduction: str

    def __init__(self) -> None:
        self._points: list[list[float]] = []

    def on_start(self, run: Run) -> None:
        self._points, self.history, self.reduction = [point_of(run.model).tolist()], run.history, run.reduction

    def on_epoch(self, run: Run) -> None:
        self._points.append(point_of(run.model).tolist())

    @property
    def points(self) -> NDArray[np.float64]:
        """A row (b, w₁, w₂, …) for the start and for each epoch."""
        if not self._points:
            raise ValueError("This Trace is empty. Pass it to fit first, as callbacks=[trace].")
        return np.array(self._points)

    def points_for(self, dimensions: int) -> NDArray[np.float64]:
        """`points`, which must be those of a model with this many weights and bias together."""
        if (points := self.points).shape[1] != dimensions:
            raise ValueError(f"The Trace is of a model with {points.shape[1] - 1} feature(s), not {dimensions - 1}.")
        return points

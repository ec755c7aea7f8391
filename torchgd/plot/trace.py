"""Recording where a descent goes."""

import numpy as np
from numpy.typing import NDArray
from torch.utils.hooks import RemovableHandle

from torchgd.history import Callback, Run
from torchgd.plot.style import batches, counted
from torchgd.training.surface import point_of

DIVERGING_REACH = 2  # a path that diverges is drawn until it is this many times as far away as after two steps


class Trace(Callback):
    """A callback that keeps a linear model's weights at the start and after each epoch of the latest fit.

    Args:
        steps: keep them after each step, which shows the noise of stochastic descent. The fit then takes its steps one
            at a time, on the autograd engine.

    Attributes:
        history, reduction, lr: that fit's.

    Example:
        >>> from torchgd import fit, nn, optim
        >>> model, trace = nn.Adaline(1), Trace()
        >>> _ = fit(model, optim.SGD(model.parameters(), lr=0.25), [[2.0]], [1.0], epochs=1, callbacks=[trace])
        >>> trace.points.tolist()
        [[0.0, 0.0], [0.25, 0.5]]
    """

    def __init__(self, steps: bool = False) -> None:
        self.unit = "step" if steps else "epoch"
        self._points: list[list[float]] = []
        self._hook: RemovableHandle | None = None

    def on_start(self, run: Run) -> None:
        self._points = []
        self.history = run.history
        self.reduction = run.reduction
        group = run.optimizer.param_groups[0] if run.optimizer else {}
        settings = "".join(f", {name} = {float(group[name]):g}" for name in ("lr", "momentum") if group.get(name))
        self._optimizer = type(run.optimizer).__name__ + settings if run.optimizer else run.history.engine
        self.lr = float(group.get("lr", 0))
        self._batches = batches(run.batch_size, run.rows)
        self._keep(run)
        if self.unit == "step" and run.optimizer:
            self._hook = run.optimizer.register_step_post_hook(lambda *_: self._keep(run))

    def _keep(self, run: Run) -> None:
        self._points.append(point_of(run.model).tolist())

    def on_epoch(self, run: Run) -> None:
        if not self._hook:
            self._keep(run)

    def on_end(self, run: Run) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    @property
    def points(self) -> NDArray[np.float64]:
        """A row (b, w₁, w₂, …) for the start, and for each epoch or step."""
        if not self._points:
            raise ValueError("This Trace is empty. Pass it to fit first, as callbacks=[trace].")
        return np.array(self._points)

    @property
    def settings(self) -> list[str]:
        """The optimizer, the batches and the length, in words."""
        return [self._optimizer, self._batches, counted(len(self.points) - 1, self.unit)]

    @property
    def diverged(self) -> bool:
        return self.history.stop_reason == "diverged"

    def path(self, dimensions: int) -> NDArray[np.float64]:
        """The `points` to draw, which must be those of a model with this many weights and bias together."""
        points = self.points
        if points.shape[1] != dimensions:
            raise ValueError(f"The Trace is of a model with {points.shape[1] - 1} feature(s), not {dimensions - 1}.")
        if not self.diverged or len(points) < 2:
            return points
        distances = np.abs(points - points[0]).max(1)
        has_stayed_near = np.logical_and.accumulate(distances <= DIVERGING_REACH * distances[1:3].max())
        return points[has_stayed_near | (distances == 0)]

"""Rows with one or two features, and a model's line, errors and boundary among them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from torchgd.formulas.losses import HINGE, LOGISTIC, SQUARED, Loss
from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data, as_tensor
from torchgd.plot.style import BLUE, GREEN, GREY, VERMILION, Array, Names, literal
from torchgd.training.rows import checked_rows
from torchgd.training.surface import point_of

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

Drawable: TypeAlias = "LinearModel | BaseEstimator"  # a module, or a fitted estimator
Scorer: TypeAlias = Callable[[Array], Array]
RESOLUTION = 150
BOUNDARY = "boundary z = 0"
CLASS_STYLES: dict[int, dict[str, Any]] = {-1: {"color": BLUE, "marker": "o"}, 1: {"color": VERMILION, "marker": "^"}}


def linear_scorer(point: Array) -> Scorer:
    """z = w·x + b, for the point (b, w₁, w₂, …)."""
    return lambda X: X @ point[1:] + point[0]


def _array(data: Data, name: str) -> Array:
    tensor = as_tensor(data, name).detach()
    if name == "X" and (tensor.dim() != 2 or tensor.shape[1] not in (1, 2)):
        raise ValueError(f"Only rows of one or two features can be drawn, and X has shape {tuple(tensor.shape)}.")
    return tensor.to_dense().cpu().double().numpy()


def _loss_of(model: Drawable) -> Loss:
    """A module's loss, or for an estimator one of the same kind: they differ in what counts as an error."""
    if isinstance(model, LinearModel):
        return model.objective
    if hasattr(model, "support_") or "hinge" in str(getattr(model, "loss", "")):
        return HINGE
    return LOGISTIC if hasattr(model, "predict_proba") else SQUARED


class Scene:
    """A fitted model with one output, a module or an estimator, and the rows to show it on.

    Attributes:
        X, targets: the rows; classes are ±1.
        classifies: whether the targets are classes.
        scores: the model's z for any rows. An animation replaces it for each frame.
        is_logistic: whether the model turns z into a probability.
    """

    scores: Scorer

    def __init__(self, model: Drawable, X: Data, y: Data, names: Names) -> None:
        self.X = _array(X, "X")
        self.features = self.X.shape[1]
        self._loss = _loss_of(model)
        self.is_logistic = self._loss == LOGISTIC
        if isinstance(model, LinearModel):
            self.scores = linear_scorer(point_of(model).numpy())
            self.targets = _array(model.labels(checked_rows(model, X, y).y, len(self.X)), "y").ravel()
        else:
            names = self._read_estimator(model, np.ravel(y.cpu() if isinstance(y, torch.Tensor) else y), names)
        if len(names.features) not in (0, self.features) or len(names.classes) not in (0, 2):
            raise ValueError(f"names must have {self.features} feature(s) and 2 classes, or none.")
        self.names = names
        self.classifies = bool((np.abs(self.targets) == 1).all())
        margins = 0.1 * np.where(np.ptp(self.X, axis=0) > 0, np.ptp(self.X, axis=0), 10)
        self.limits = np.stack([self.X.min(0) - margins, self.X.max(0) + margins], 1)
        self.marker_area = float(np.clip(2000 / len(self.X), 10, 45))

    def _read_estimator(self, model: "BaseEstimator", y: np.ndarray, names: Names) -> Names:
        if not hasattr(model, "n_features_in_"):
            raise TypeError(f"This needs a linear module or a fitted estimator, not this {type(model).__name__}.")
        if len(y) != len(self.X):
            raise ValueError(f"X has {len(self.X)} rows, but y has {len(y)} values, and must have one for each.")
        classes = getattr(model, "classes_", None)
        score = model.predict if classes is None else model.decision_function
        self.scores = lambda X: np.ravel(score(X))
        if classes is None:
            self.targets = _array(y, "y")
            return names
        if len(classes) != 2 or not np.isin(y, classes).all():
            raise ValueError(f"This needs a model of two classes, and y of those. The model has {len(classes)}.")
        self.targets = np.where(y == classes[1], 1.0, -1.0)
        if names.classes or list(classes) == [-1, 1]:
            return names
        return names._replace(classes=list(classes))

    @property
    def activation_label(self) -> str:
        return "activation 2·P(+1) − 1" if self.is_logistic else "activation z = w·x + b"

    def activation(self, scores: Array) -> Array:
        """What the model compares with the targets. A probability is stretched to run from −1 to +1, as they do."""
        return np.tanh(scores / 2) if self.is_logistic else scores

    def errors(self) -> tuple[Array, Array]:
        """For each row, what the loss asks for, and what the model gives. Beyond a margin it asks for no more."""
        given = self.activation(self.scores(self.X))
        if self.is_logistic or not (self._loss.takes_classes or self._loss.margin is not None):
            return self.targets, given
        margin = 1.0 if self._loss.margin is None else self._loss.margin
        return np.where(self.targets * given < margin, self.targets * margin, given), given

    def grid(self, count: int = RESOLUTION) -> tuple[Array, ...]:
        """Points that cover the rows: a coordinate for each feature, and then z."""
        places = np.meshgrid(*(np.linspace(low, high, count) for low, high in self.limits))
        return *places, self.scores(np.stack(places, -1).reshape(-1, self.features)).reshape(places[0].shape)

    def draw_rows(self, panel: Axes, *heights: Array) -> None:
        """Mark each row at its features, and then its height if one is given, and label the axes."""
        places = np.column_stack([self.X, *heights])
        common: dict[str, Any] = {"s": self.marker_area, "zorder": 3, "linewidths": 0}
        if places.shape[1] > 2:
            common["alpha"] = 1  # or distant rows fade
        if self.classifies:
            for sign, style in CLASS_STYLES.items():
                panel.scatter(*places[self.targets == sign].T, label=self.names.class_label(sign), **(style | common))
        else:
            panel.scatter(*places.T, color=BLUE, label="rows", **common)
        labels = [self.names.feature(number, self.features) for number in range(self.features)]
        if heights:
            labels.append(f"{literal(self.names.target)} and {'activation' if self.is_logistic else 'score z'}")
        panel.set(**dict(zip(("xlabel", "ylabel", "zlabel"), labels, strict=False)))
        panel.set(**dict(zip(("xlim", "ylim"), self.limits, strict=False)))

    def draw_frame(self, panel: Axes) -> None:
        """What stays put while the model moves: the rows, and over one feature the threshold and the classes."""
        if self.features == 2:
            self.draw_rows(panel)
            panel.plot([], [], color="black", label=BOUNDARY if self.classifies else "levels of z")
            return
        self.draw_rows(panel, self.targets)
        if self.classifies:
            panel.axhline(0, color=GREY, linewidth=1, linestyle="--", label="threshold z = 0")
            for level in (-1, 1):
                panel.axhline(level, color=GREY, linewidth=1, linestyle=":", label="class levels ±1")

    def draw_model(self, panel: Axes, resolution: int = RESOLUTION) -> list[Artist]:
        """Over one feature, the line and the errors. Over two, each class's side, or the levels of a number.

        Returns what it drew.
        """
        if self.features == 1:
            errors = panel.vlines(self.X[:, 0], *self.errors(), GREEN, linewidth=self.marker_area / 30, label="errors")
            places, scores = self.grid()
            return [errors, *panel.plot(places, self.activation(scores), color="black", label=self.activation_label)]
        grid = self.grid(resolution)
        if not self.classifies:
            lines = panel.contour(*grid, colors="black", linewidths=0.8)
            panel.clabel(lines, fontsize=8)
            return [lines]
        reach = np.abs(grid[-1]).max() + 1
        # The quantizer gives a score of exactly zero to class +1.
        sides = panel.contourf(*grid, [-reach, -1e-300, reach], colors=[BLUE, VERMILION], alpha=0.12)
        return [sides, panel.contour(*grid, [0], colors="black")]

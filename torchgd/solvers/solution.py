"""What every linear solver is told, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Indices, Vector, Weights
from torchgd.matrix.rows import Rows
from torchgd.progress import Watcher

GRADIENT_METHODS = ("sgd", "sgdm", "adagrad")
PERFECT_FIT = 1e-11  # of a constant model's objective: near an optimum of zero, the gap is measured against this


@dataclass(frozen=True)
class Settings:
    """How to solve.

    Attributes:
        method: "auto", or a solver's name.
        tol: the relative distance from the optimum to reach; None for the loss's default.
        max_iter: the most iterations.
        passes: a fixed budget of passes over the rows, in place of `max_iter`.
        certify: whether an SVM must come with dual coefficients, and a gap that they prove.
        expects_more_fits: whether the time to load compiled code will be shared with other fits, and so does not count.
        scores_only: whether the weights matter only through the scores, as for a model that is scored but not kept.
    """

    method: str = "auto"
    tol: float | None = None
    max_iter: int = 1000
    passes: int | None = None
    seed: int = 0
    device: str = "cpu"
    certify: bool = False
    expects_more_fits: bool = False
    scores_only: bool = False


@dataclass
class Solution:
    """A solver's result.

    Attributes:
        weights, bias: (outputs, features) and (outputs,).
        gap: the share of the objective that lies above the optimum: a duality gap, or a cautious estimate.
        converged: whether that is within the tolerance.
        history: the objective after each iteration.
        support: for each output of a certified SVM, the rows with α > 0, and their αy.
        collapsed: the outputs of an SVM for which no weights do better than zero.
    """

    weights: Vector
    bias: Vector
    gap: float
    converged: bool
    method: str
    history: list[float]
    support: list[tuple[Indices, Vector]] = field(default_factory=list)
    collapsed: list[int] = field(default_factory=list)

    @property
    def found(self) -> Weights:
        return self.weights, self.bias

    @property
    def bound(self) -> float:
        """The lowest that the optimum can be."""
        return self.history[-1] * (1 - self.gap)

    @property
    def passes(self) -> int:
        return len(self.history)


class Checkpoint(Protocol):
    """Keeps a solver's state between passes."""

    state: Any  # what was last saved, or None
    start: Weights | None  # what the fit took over from an earlier version's checkpoint
    path: Path  # a gradient solver keeps the checkpoint of `fit` beside it

    def save(self, state: Any) -> None:
        """Keep a nest of numbers and arrays."""


def default_tol(objective: Objective, method: str = "auto") -> float:
    """Its root is about the weights' relative error: 3% for a classifier, and 1% for predicted numbers."""
    if objective.loss.margin and method in GRADIENT_METHODS:
        return 1e-2  # their steps creep along a hinge's kink, long after the classes have settled
    return 1e-3 if objective.loss.takes_classes else 1e-4


class Task(NamedTuple):
    """What each solver is given."""

    objective: Objective
    rows: Rows
    settings: Settings
    start: Weights | None
    watcher: Watcher
    checkpoint: Checkpoint | None

    @property
    def tol(self) -> float:
        return default_tol(self.objective, self.settings.method) if self.settings.tol is None else self.settings.tol

    @property
    def limit(self) -> int:
        """The most iterations."""
        return self.settings.passes or self.settings.max_iter

    def limited_to(self, iterations: int) -> "Task":
        """For one of two methods that share a fit."""
        return self._replace(settings=replace(self.settings, max_iter=iterations, passes=None))


def remaining_gain(history: Sequence[Any]) -> Any:
    """A cautious estimate of how much further the objective will fall, from how it has been falling.

    Conjugate gradients and L-BFGS converge linearly. If the last quarter of the iterations gained ρ times what the
    quarter before did, what is left is ρ/(1 − ρ) times that gain. Taking √ρ in place of the first ρ allows for slowing.
    """
    window = max(3, len(history) // 4)
    if len(history) <= window:
        return np.inf
    gain = history[-1 - window] - history[-1]
    if len(history) <= 2 * window:
        return gain
    earlier = history[-1 - 2 * window] - history[-1 - window]
    ratio = np.divide(gain, earlier, out=np.ones_like(gain), where=earlier > 0).clip(0.04, 0.8)
    return gain * np.sqrt(ratio) / (1 - ratio)

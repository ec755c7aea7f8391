"""How far a problem's objective is above its optimum.

The penalty alone proves a bound, the duality gap, but that can be a million times too cautious. So there is also an
estimate, from what the next step promises and from how the gains have been falling, and the smaller of the two counts.
"""

from dataclasses import dataclass, field
from math import inf

from torchgd.solvers.smooth.lbfgs import Move

CAUTION = 10  # a factor on the estimate, which is no proof. It leaves the weights off by about a third of √tol
SLOWEST = 0.9  # the most that is assumed of the ratio between one span's gain and the last span's
PATIENCE = 12  # passes without progress, after which only rounding is left
LEAST_SHRINKING = 0.25  # the next change in a probability is taken to be at least this share of the last
# A change Δp in a row's probability costs at least 2·Δp² of log loss (Pinsker's inequality).
MOST_SENSITIVITY = 0.5


def still_to_gain(gains: list[float]) -> float:
    """The sum of the gains after these, if they go on falling as they did from one quarter to the last."""
    span = max(1, len(gains) // 4)
    recent = sum(gains[-span:])
    earlier = sum(gains[-2 * span : -span])
    ratio = recent / earlier if recent < SLOWEST * earlier else SLOWEST
    return recent * ratio / (1 - ratio)


@dataclass
class Distance:
    """What one problem's steps have shown of it.

    Attributes:
        gains: of each step.
        promised: by the next step.
        estimate, earlier: the latest estimate and the one before, whether or not they could be trusted.
        gap: the distance that counts.
        sensitivity: the square of the largest change in a row's probability, for each unit of a step's size.
        idle: the number of passes since the objective fell, or the estimate fell to half its `lowest`.
    """

    gains: list[float] = field(default_factory=list)
    promised: float = inf
    estimate: float = inf
    earlier: float = inf
    gap: float = inf
    sensitivity: float = MOST_SENSITIVITY
    lowest: float = inf
    idle: int = 0

    @property
    def is_stalled(self) -> bool:
        return self.idle >= PATIENCE

    @property
    def foreseen(self) -> float:
        """The estimate after one more step like the last."""
        return self.estimate * self.estimate / self.earlier if self.estimate < self.earlier else self.estimate

    @property
    def coming_sensitivity(self) -> float:
        """When the other rows settle at once, what is left may all be in the rows whose probabilities moved most."""
        if not (self.gains and self.promised):
            return self.sensitivity
        concentrated = self.sensitivity * self.gains[-1] / self.promised * LEAST_SHRINKING**2
        return max(self.sensitivity, min(concentrated, MOST_SENSITIVITY))

    def add_move(self, move: Move, noise: float, probability_change: float | None) -> None:
        self.gains.append(move.gain)
        if move.gain > self.gap:  # which shows that the gap was wrong
            self.gap = inf
        if move.gain > noise:
            self.idle = 0
        if probability_change is not None and move.size > 0:
            self.sensitivity = probability_change**2 / move.size

    def update(self, promised: float, bound: float, trusted: bool) -> None:
        """At a new point.

        Args:
            promised: the gain that the next step would bring, if the objective were as the iteration takes it to be.
            bound: what is proved.
            trusted: whether the objective has behaved like that, so that the estimate counts. Otherwise the last gap
                stands, as the objective has only fallen since.
        """
        self.promised = promised
        self.earlier = self.estimate
        self.estimate = CAUTION * (promised + still_to_gain([*self.gains, promised]))
        if self.estimate < self.lowest / 2:
            self.lowest = self.estimate
            self.idle = 0
        self.gap = min(self.estimate if trusted else self.gap, bound)

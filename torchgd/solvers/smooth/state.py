"""All that changes from one pass of the smooth solver to the next, and its form in a checkpoint."""

from dataclasses import dataclass, field
from typing import Self

from torchgd.matrix.arrays import Floats, Vector
from torchgd.solvers.smooth.distance import Distance
from torchgd.solvers.smooth.lbfgs import Iteration, Saved
from torchgd.solvers.smooth.trust_region import TrustRegion

# The share by which the whole curvature may have changed, for the estimate of the distance to count. That estimate is
# inversely proportional to the curvature, so this uses up little of `distance.CAUTION`.
STEADY = 0.2


@dataclass
class Problem:
    """Some outputs that are minimised together.

    Attributes:
        total, measured_total: the sum of their rows' curvatures at the iteration's point, and as last measured.
    """

    outputs: slice
    iteration: Iteration
    distance: Distance
    total: float
    measured_total: float

    def has_curvature_near(self, total: float) -> bool:
        return abs(self.total - total) <= STEADY * self.total

    @property
    def has_drifted(self) -> bool:
        return not self.has_curvature_near(self.measured_total)

    def saved(self) -> Saved:
        outputs = self.outputs.start, self.outputs.stop
        return vars(self) | {"outputs": outputs, "iteration": self.iteration.saved(), "distance": vars(self.distance)}

    @classmethod
    def restored(cls, saved: Saved) -> Self:
        return cls(
            outputs=slice(*saved["outputs"]),
            iteration=Iteration.restored(saved["iteration"]),
            distance=Distance(**saved["distance"]),
            total=saved["total"],
            measured_total=saved["measured_total"],
        )


@dataclass
class Measurement:
    """Where the curvature was measured, after how many passes, and by what totals the rows were drawn."""

    model: Floats
    passes: int
    totals: Vector | None


@dataclass
class SmoothState:
    """The preconditioner is no part of it: a resumed fit repeats the last measurement.

    Attributes:
        history: the objective after each pass.
        totals: each output's sum of curvatures, at the last point that was accepted.
    """

    history: list[float] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    totals: Vector | None = None
    measurement: Measurement | None = None
    region: TrustRegion = field(default_factory=TrustRegion)

    def saved(self) -> Saved:
        problems = [problem.saved() for problem in self.problems]
        return vars(self) | {"problems": problems, "measurement": vars(self.measurement), "region": vars(self.region)}

    @classmethod
    def restored(cls, saved: Saved) -> Self:
        return cls(
            history=saved["history"],
            problems=[Problem.restored(problem) for problem in saved["problems"]],
            totals=saved["totals"],
            measurement=Measurement(**saved["measurement"]),
            region=TrustRegion(**saved["region"]),
        )

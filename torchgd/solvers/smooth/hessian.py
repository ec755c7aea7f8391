"""Keep the preconditioner up to date: when to measure the curvature again, and by what plan."""

from functools import cache, partial

from torchgd.formulas.losses import SQUARED
from torchgd.formulas.objective import Objective
from torchgd.matrix.rows import Rows, Sums
from torchgd.solvers.smooth.measurement import measure
from torchgd.solvers.smooth.passes import Measure
from torchgd.solvers.smooth.plan import plan_for
from torchgd.solvers.smooth.preconditioner import Preconditioner
from torchgd.solvers.smooth.state import Measurement
from torchgd.solvers.smooth.stopping import Agenda


def gives_probabilities(objective: Objective) -> bool:
    return objective.loss.takes_classes and objective.loss.margin is None


class Hessian:
    """What is known of it.

    Attributes:
        plan, preconditioner: of the last measurement. `invert` sets them.
    """

    def __init__(self, objective: Objective, rows: Rows) -> None:
        self._objective = objective
        self._rows = rows
        self._plan_after = cache(partial(plan_for, objective, rows))

    def measuring(self, measurement: Measurement) -> Measure:
        """What a pass must do with each block, to take this measurement."""
        return partial(measure, plan=self._plan_after(measurement.passes), rows=self._rows, totals=measurement.totals)

    def invert(self, measurement: Measurement, measured: Sums) -> None:
        self._measured_after = measurement.passes
        self.plan = self._plan_after(measurement.passes)
        self.preconditioner = Preconditioner(self._objective, self._rows, self.plan, measured)

    def is_due(self, passes: int, agenda: Agenda) -> bool:
        """When the curvature has drifted or misled a step, once the passes have cost as much; or if the fit is slow."""
        plan = self.plan
        if plan.exact and not gives_probabilities(self._objective):
            return self._objective.loss is not SQUARED  # one row that crosses a margin can change everything
        since = passes - self._measured_after
        if any(problem.has_drifted for problem in agenda.ending):
            return True
        if any(problem.has_drifted or problem.iteration.length != 1 for problem in agenda.going):
            return plan.exact or since >= plan.cost + passes / 4
        if agenda.is_last:
            return False
        return plan.exact or since >= max(4 * plan.cost, passes / 2)

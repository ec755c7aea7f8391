"""Whether the passes may run in float32, at about twice the speed. A fit that stalls there goes on in float64."""

import numpy as np

from torchgd.solvers.smooth.plan import HessianPlan, is_cheap
from torchgd.solvers.solution import Task

# Rounding a column to float32 changes its sum of squares by 1e-7 of itself. That must not be far above the penalty.
WIDEST_RANGE = 1e8
FINEST_TOL = 1e-5  # float32 resolves no smaller gap


def first_precision(task: Task, plan: HessianPlan) -> np.dtype:
    """Numbers to be predicted may need every digit, as do a problem that is solved exactly and Woodbury's identity."""
    objective, rows, outline = task.objective, task.rows, task.rows.outline
    if not objective.loss.takes_classes or task.tol < FINEST_TOL or is_cheap(rows) or plan.by_rows:
        return np.dtype(float)
    largest = outline.rows * (outline.variance + outline.mean**2).max(initial=0)
    harmless = outline.single_precision or largest <= WIDEST_RANGE * objective.penalty.l2
    return np.dtype(np.float32 if harmless else float)

"""How much of the Hessian is worth measuring. Work is counted in the multiply-adds of a large matrix product.

The longer a fit has taken, the more a measurement may cost. So an easy problem pays for little, and a hard one comes
to Newton's method itself at about the time when that would have paid off.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from torchgd.formulas.losses import SQUARED
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Indices
from torchgd.matrix.outline import Outline
from torchgd.matrix.rows import Rows

# Times, as measured on one core. An error in them costs some speed, and changes no result beyond the tolerance.
FREE_WORK = 1e7  # about the Python round a pass
CALL_WORK = 3e6  # Python's calls, for one output
GATHER_WORK = 200  # copying and scaling an entry of a sample

FIRST_WORTH = 2  # the passes that a measurement may cost at first
NEWTON_STEPS = 8  # about what Newton's method takes
SPARSE_COLUMNS = 256  # the commonest. A column that few rows have is nearly independent of the others
# With r rows for each column, a sample's Hessian is off by about 1/√r (Marchenko and Pastur, 1967).
FEWEST_ROWS_PER_COLUMN, MOST_ROWS_PER_COLUMN = 4, 128
MOST_ENTRIES = 1 << 23  # in the samples, or in the matrices of products
WOODBURY_RANGE = 1e12  # X's sum of squares over the penalty. Woodbury's identity loses as many digits as this has
MOST_WORTH = 300  # passes, for a measurement that is chosen by foresight


class HessianPlan(NamedTuple):
    """What to measure.

    Attributes:
        columns: those whose products with each other are taken.
        hessians: one for each output, or one that they share.
        sampled: the number of rows for each; infinite for all of them.
        cost: of measuring, in passes.
        exact: whether it gives the Hessian itself.
        by_rows: whether it keeps all the rows, to invert the Hessian through the products between those.
        stride: it looks only at one row in this many.
    """

    columns: Indices
    hessians: int
    sampled: float
    cost: float
    exact: bool = False
    by_rows: bool = False
    stride: int = 1


def pass_work(outline: Outline, outputs: int) -> float:
    """Thin products wait on memory, sparse ones more so, and each score and each weight takes its time."""
    products = outputs + 6 if outline.dense else 16 * max(outputs, 4)
    return outline.rows * (2 * outline.entries * products + 400 * outputs) + 800 * len(outline.mean) * outputs


def is_cheap(rows: Rows) -> bool:
    """Whether a pass takes less time than the Python round it. The aim is then the optimum itself."""
    return pass_work(rows.outline, rows.outputs) <= FREE_WORK / 3


def plan_for(objective: Objective, rows: Rows, passes: int = 0) -> HessianPlan:
    """For a fit that has taken this many passes."""
    hessians = 1 if objective.loss is SQUARED else rows.outputs
    one_pass = pass_work(rows.outline, rows.outputs)
    budget = max(FREE_WORK + FIRST_WORTH * one_pass, (FREE_WORK + one_pass) * passes / NEWTON_STEPS)
    work = _whole_work(rows, hessians)
    if work <= budget and hessians * rows.features**2 <= MOST_ENTRIES:
        return HessianPlan(
            np.arange(rows.features), hessians, inf, in_passes(work, rows), exact=not objective.loss.tied
        )
    plan = _plan_by_rows(objective, rows, budget) or _plan_sample(rows, hessians, budget)
    if rows.outline.dense and rows.device == "cpu" and passes < NEWTON_STEPS / 2:
        # Some of the rows give the columns' sizes nearly as well as all. Rare values get their turn if the fit goes on.
        enough = max(plan.sampled * hessians, FEWEST_ROWS_PER_COLUMN * rows.features)
        return plan._replace(stride=max(1, int(rows.outline.rows / (2 * enough))))
    return plan


def in_passes(work: float, rows: Rows) -> float:
    return work / (pass_work(rows.outline, rows.outputs) + FREE_WORK)


def _whole_work(rows: Rows, hessians: int) -> float:
    features = rows.features
    each = rows.outline.rows * features * (features / 2 + GATHER_WORK / 2) + features**3 / 2 + CALL_WORK
    return hessians * each


def _plan_by_rows(objective: Objective, rows: Rows, budget: float) -> HessianPlan | None:
    """Each output's own Hessian on fewer rows than features, if that is the quicker way.

    Where the loss has a margin, nearly all such rows end there, and the curvature jumps from the penalty's to a row's
    squared length. L-BFGS then takes about as many passes as Newton's method takes steps, for each unit in the root of
    that ratio. Under the other losses it is often quick, so this plan waits for the budget.
    """
    outline, loss, l2 = rows.outline, objective.loss, objective.penalty.l2
    count = outline.rows
    copied = count * outline.entries * (rows.ranks.size - 1)  # the rows stay where they lie, but ranks exchange them
    fits = rows.outputs * count**2 <= 2 * MOST_ENTRIES and copied <= 16 * MOST_ENTRIES
    if loss is SQUARED or not (l2 and count <= rows.features and fits):
        return None
    work = count**2 * rows.features / 2 + rows.outputs * (count**3 / 6 + 32 * count * rows.features + CALL_WORK)
    cost = work / pass_work(outline, rows.outputs)
    ratio = (outline.variance + outline.mean**2).sum() / l2
    pays = 1 + cost <= min(ratio**0.5, MOST_WORTH) if loss.margin else work <= budget
    if not pays or ratio * count > WOODBURY_RANGE:
        return None
    return HessianPlan(np.arange(rows.features), rows.outputs, inf, cost, exact=not loss.tied, by_rows=True)


def _plan_sample(rows: Rows, hessians: int, budget: float) -> HessianPlan:
    """The largest sample that the budget allows."""
    outline = rows.outline

    def work(width: int, sampled: float) -> float:
        side = min(width, sampled)
        return hessians * (sampled * width * (side / 2 + GATHER_WORK) + side**3 / 2 + CALL_WORK)

    width = min(rows.features, max(SPARSE_COLUMNS, int(2 * outline.entries)))
    fewest_columns = max(1, int(np.count_nonzero(outline.filled > 0.5)))
    sampled = min(outline.rows, MOST_ROWS_PER_COLUMN * width, MOST_ENTRIES / (hessians * width))
    while sampled > 8 and work(width, sampled) > budget:
        sampled *= 0.75
        width = max(min(width, int(sampled / FEWEST_ROWS_PER_COLUMN)), fewest_columns)
    if sampled < 2 * width:  # such a sample is inverted through its rows
        sampled = min(sampled, width)
    columns = np.sort(np.argpartition(-outline.filled, width - 1)[:width])
    cost = in_passes(work(width, sampled), rows)
    if not outline.dense:  # Σhx and Σhx² are two products, as a pass is. Of dense rows, a few give them
        cost += in_passes(pass_work(outline, hessians), rows)
    return HessianPlan(columns, hessians, sampled, cost)

"""The penalties that cross-validation tries, where the user has only said how many."""

import numpy as np
from numpy.typing import ArrayLike

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Vector, require_finite, stored_values
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.yardstick import best_constant

STRONGEST, WEAKEST = 1e4, 1e-4  # scikit-learn's, for an L2 penalty
L1_RANGE = 1e-3  # scikit-learn's: the weakest L1 penalty, as a share of the strongest
L2_SHRINKAGE = 1e-2  # the share by which the weakest L2 penalty may hold back the weight of a usual column


def checked_values(values: ArrayLike, name: str, zero: bool = False) -> Vector:
    """The user's values as a vector, in their order."""
    checked = np.asarray(values, float).ravel()
    if not (len(checked) and np.isfinite(checked).all() and (checked.min() > 0 or (zero and checked.min() == 0))):
        raise ValueError(f"{name} must hold finite values {'from' if zero else 'above'} zero, but is {values!r}.")
    return checked


@one_blas_thread()
def entry_penalties(objective: Objective, rows: MemoryRows) -> Vector:
    """For each feature, the L1 penalty below which the best constant model would give it a weight."""
    block = rows.whole()
    targets = block.targets()
    bias = np.broadcast_to(best_constant(objective, rows).bias, targets.shape)
    slopes = block.weighted(objective.loss.slope(bias, targets))
    if objective.intercept:  # what is left of their sum would count many times over in a column far from zero
        slopes -= block.weighted(np.ones((len(slopes), 1))) * (slopes.sum(0) / total_weight(rows))
    with np.errstate(over="ignore", invalid="ignore"):
        gradient = block.column_sums(slopes)
    require_finite(gradient, stored_values(rows.X))
    return np.maximum(-gradient if objective.penalty.positive else np.abs(gradient), 0).max(1)


def total_weight(rows: MemoryRows) -> float:
    return float(len(rows.y) if rows.weights is None else rows.weights.sum())


def strengths_for(objective: Objective, rows: MemoryRows, count: int) -> Vector:
    """Falling, and evenly spread on a log scale. The objective's own strength plays no part.

    With an L1 penalty they start from the least that gives no weights. They reach lower where the usual range would
    still hold back the weight of a column of the median size.
    """
    l1_ratio, takes_classes = objective.penalty.l1_ratio, objective.loss.takes_classes
    if count == 1 or (takes_classes and not l1_ratio):
        return np.geomspace(STRONGEST, WEAKEST, count) if takes_classes else np.array([WEAKEST])
    outline = rows.outline
    squares = total_weight(rows) * (outline.variance + (0 if objective.intercept else outline.mean**2))
    varied = squares > 0
    usual = float(np.median(squares[varied])) if varied.any() else 1.0
    strongest, weakest = STRONGEST, WEAKEST
    if l1_ratio:
        entries = entry_penalties(objective, rows) / l1_ratio
        strongest = float(entries.max()) or 1.0
        if_usual = float((entries[varied] * np.sqrt(usual / squares[varied])).max(initial=0))
        weakest = L1_RANGE * min(strongest, if_usual or strongest)
        if takes_classes and len(rows.y) > rows.features:  # as in glmnet: classes far apart need large weights
            weakest /= 10
    if l1_ratio < 1:
        weakest = min(weakest, L2_SHRINKAGE * usual / (1 - l1_ratio))
    return np.geomspace(strongest, weakest, count)

"""When dual ascent is the first method to try for a smooth loss. It hands over by itself where it proves slow."""

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import stored_values
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.smooth.newton import is_small

FEW_WEIGHTS = 256  # for which Newton's method, with the whole Hessian, is exact in a few cheap steps
MOST_CLASSES = 128  # a row's scores for all of them are one vector, which takes longer to compile the wider it is
MOST_COEFFICIENTS = 1 << 25  # rows times outputs, of which two arrays are kept
STIFF = 100  # where there are more rows than features, ascent needs about as many passes as the stiffness
# On dense rows, L-BFGS's passes are matrix products. Ascent was measured to be level with it at each of these limits.
MOST_DENSE_WORK = 4.5e7
FEATURES_PER_STIFFNESS = 16


def stiffness(objective: Objective, rows: MemoryRows) -> float:
    """C times a row's weight and squared length: how far each unit of its slope moves its own score."""
    weight = 1.0 if rows.weights is None else rows.weights.mean()
    values = stored_values(rows.X).ravel("K")
    return float(weight * np.vdot(values, values)) / len(rows.y) / objective.penalty.l2


def suits_dual(objective: Objective, rows: MemoryRows) -> bool:
    """Probabilities from rows with too many features for a Hessian: sparse or wide ones, or a few of embeddings."""
    loss = objective.loss
    if not (loss.conjugate and loss.takes_classes and objective.penalty.l2 and (loss.tied or rows.outputs == 1)):
        return False
    if rows.outputs > MOST_CLASSES or len(rows.y) * rows.outputs > MOST_COEFFICIENTS:
        return False
    if not np.bincount(rows.y, rows.weights, max(2, rows.outputs)).all():
        return False  # the bias of a class without rows has no optimum, and the dual proves nothing
    is_wide = len(rows.y) <= rows.features
    if isinstance(rows.X, np.ndarray) and not is_wide:
        # A visit to a row costs as much as 100 more features, and reading a feature as much as 6 more outputs.
        work = len(rows.y) * (rows.features + 100) * (rows.outputs + 6)
        if work > MOST_DENSE_WORK or is_small(objective, rows):
            return False
        return stiffness(objective, rows) <= rows.features / FEATURES_PER_STIFFNESS
    return rows.features * rows.outputs > FEW_WEIGHTS and (is_wide or stiffness(objective, rows) <= STIFF)

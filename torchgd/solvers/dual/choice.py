"""When dual ascent is the first method to try for a smooth loss. It hands over by itself where it proves slow."""

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import stored_values
from torchgd.matrix.rows import MemoryRows

FEW_WEIGHTS = 256  # for which Newton's method, with the whole Hessian, is exact in a few cheap steps
MOST_CLASSES = 128  # a row's scores for all of them are one vector, which takes longer to compile the wider it is
MOST_COEFFICIENTS = 1 << 25  # rows times outputs, of which two arrays are kept
STIFF = 100  # where there are more rows than features, ascent needs about as many passes as the stiffness


def stiffness(objective: Objective, rows: MemoryRows) -> float:
    """C times a row's weight and squared length: how far each unit of its slope moves its own score."""
    weight = 1.0 if rows.weights is None else rows.weights.mean()
    values = stored_values(rows.X).ravel("K")
    return float(weight * np.vdot(values, values)) / len(rows.y) / objective.penalty.l2


def suits_dual(objective: Objective, rows: MemoryRows) -> bool:
    """Probabilities from sparse or wide rows, where a Hessian is out of reach and L-BFGS's vectors are long."""
    loss = objective.loss
    if not (loss.conjugate and loss.takes_classes and objective.penalty.l2 and (loss.tied or rows.outputs == 1)):
        return False
    if rows.features * rows.outputs <= FEW_WEIGHTS:
        return False
    if rows.outputs > MOST_CLASSES or len(rows.y) * rows.outputs > MOST_COEFFICIENTS:
        return False
    if not np.bincount(rows.y, rows.weights, max(2, rows.outputs)).all():
        return False  # the bias of a class without rows has no optimum, and the dual proves nothing
    if len(rows.y) <= rows.features:
        return True
    return not isinstance(rows.X, np.ndarray) and stiffness(objective, rows) <= STIFF

"""Pick a least-squares solver by the problem's shape, and run it."""

from typing import Any

import numpy as np
import scipy.sparse

from torchgd.matrix.compiled import Vector
from torchgd.matrix.design import Design
from torchgd.matrix.row_kernels import LANES
from torchgd.parallel import one_blas_thread
from torchgd.solvers.iterating import Watcher, Weights, run_solvers, weights_of
from torchgd.solvers.least_squares.direct import solve_directly
from torchgd.solvers.least_squares.iterative import Columns, ConjugateGradients, CoordinateDescent

METHODS = ("normal", "newton", "cg", "coordinate")
LARGEST_MATRIX = 16384  # rows of the square matrix that a direct solver factorises: 2 GiB
SMALL_WORK = 1 << 27
ITERATIONS_WORTH = 3000  # conjugate gradients take as long for each entry as this many of a matrix product's terms


def choose_method(X: Any, outputs: int, alpha: float, method: str) -> str:
    """One of `METHODS`, but not "newton": its one step is whichever of "normal" and "cg" suits."""
    side = min(X.shape)
    if method == "normal" and side > LARGEST_MATRIX:
        raise ValueError(f"The normal equations of a {X.shape} matrix would not fit in memory. Use solver='auto'.")
    if method not in ("auto", "newton"):
        return method
    entries = X.nnz if scipy.sparse.issparse(X) else X.size
    # Without a penalty, iterating takes much longer.
    affordable = max(SMALL_WORK, ITERATIONS_WORTH * entries * outputs) * (1 if alpha else 10)
    return "normal" if side <= LARGEST_MATRIX and side * X.shape[0] * X.shape[1] <= affordable else "cg"


def least_squares(
    X: Any,
    Y: Vector,
    weights: Vector | None,
    alpha: float,
    intercept: bool,
    method: str,
    tol: float,
    max_iter: int,
    watcher: Watcher,
) -> tuple[Weights, bool]:
    """The weights for targets Y (rows, outputs) by a method from `choose_method`, and whether it converged."""
    if method == "normal":
        coefficients, intercepts, objective = solve_directly(X, Y, weights, alpha, intercept)
        watcher.record([objective], lambda: (coefficients, intercepts))
        return (coefficients, intercepts), True

    design = Design(X, intercept)
    kind, outputs = ConjugateGradients if method == "cg" else CoordinateDescent, Y.shape[1]
    size = LANES if method == "cg" and outputs > 2 else 1
    groups = [Y[:, start : start + size] for start in range(0, outputs, size)]
    shared = Columns(design, np.ones(len(Y)) if weights is None else weights, float(alpha), tol, max_iter, len(groups))
    with one_blas_thread():
        solvers = run_solvers(lambda group: kind(shared, groups[group]), len(groups), design, watcher)
    return weights_of(solvers, design), all(solver.converged for solver in solvers)

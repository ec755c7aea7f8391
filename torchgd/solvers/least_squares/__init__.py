"""Least squares in memory: minimise ½ Σ cᵢ(zᵢ − yᵢ)² + alpha/2·‖w‖², with a bias that is not penalised."""

from contextlib import nullcontext

import numpy as np

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Vector, stored_values
from torchgd.matrix.gram import BLOCK_ELEMENTS, Augmented
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.least_squares.direct import solve_directly
from torchgd.solvers.solution import Solution, Task

METHODS = ("normal", "newton", "cg", "coordinate")
LARGEST_MATRIX = 16384  # rows of the square matrix that a direct solver factorises: 2 GiB
THREADED_SIDE = 1500  # a smaller matrix is factorised in less time than threads spin
SMALL_WORK = 1 << 27  # multiply-adds that take less time than loading compiled code
ITERATIONS_WORTH = 3000  # conjugate gradients take as long for each entry as this many of a matrix product's terms
SMALLEST = 1e-150


def choose_method(objective: Objective, rows: MemoryRows, method: str) -> str:
    """One of `METHODS`, but not "newton": its one step is whichever of "normal" and "cg" suits."""
    X, side = rows.X, min(rows.X.shape)
    if method == "normal" and side > LARGEST_MATRIX:
        raise ValueError(f"The normal equations of a {X.shape} matrix would not fit in memory. Use solver='auto'.")
    if method not in ("auto", "newton"):
        return method
    # Without a penalty, iterating takes much longer.
    affordable = max(SMALL_WORK, ITERATIONS_WORTH * X.size * rows.outputs) * (1 if objective.penalty.l2 else 10)
    return "normal" if side <= LARGEST_MATRIX and side * X.shape[0] * X.shape[1] <= affordable else "cg"


def _require_squares(X: Features) -> None:
    """Without a penalty, tiny features would need huge weights, and their squares vanish."""
    values = stored_values(X)
    tiny = float(np.abs(values[:1]).max(initial=0)) < SMALLEST  # the first row spares most data a whole pass
    if tiny and 0 < float(max(values.max(initial=0), -values.min(initial=0))) < SMALLEST:
        raise ValueError(f"Input X is too small to square: all of it is below {SMALLEST:g}. Scale the features.")


def targets_of(rows: MemoryRows) -> Vector:
    """(rows, outputs); for classes, ±1."""
    if rows.y.dtype.kind == "f":
        return rows.y.reshape(len(rows.y), -1).astype(float, copy=False)
    return rows.whole().targets()


def solve(task: Task) -> Solution:
    (_, penalty, intercept), rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    if not penalty.l2:
        _require_squares(rows.X)
    method, targets = choose_method(task.objective, rows, task.settings.method), targets_of(rows)
    if method != "normal":
        from torchgd.solvers.least_squares.iterative import solve_iteratively

        return solve_iteratively(task, targets, method)
    # BLAS's own threads spin long after a factorisation, and would hold up those that add up the next matrix.
    is_mostly_sums = rows.X.size > BLOCK_ELEMENTS and min(rows.X.shape) < THREADED_SIDE
    with one_blas_thread() if is_mostly_sums else nullcontext():
        fit = solve_directly(Augmented.of(rows.X, targets, rows.weights, intercept), penalty.l2, intercept, task.tol)
    task.watcher.record([fit.value], lambda: (fit.weights, fit.bias))
    return Solution(fit.weights, fit.bias, fit.gap / (fit.value or 1.0), True, method, [fit.value])

"""Least squares in memory: minimise ½ Σ cᵢ(zᵢ − yᵢ)² + alpha/2·‖w‖², with a bias that is not penalised."""

from contextlib import nullcontext

import numpy as np
import scipy.sparse

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Vector, as_dense, evenly_spaced, stored_values
from torchgd.matrix.gram import BLOCK_ELEMENTS, Augmented
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.least_squares.direct import solve_directly
from torchgd.solvers.solution import Solution, Task

METHODS = ("normal", "newton", "cg", "coordinate")
LARGEST_MATRIX = 16384  # rows of the square matrix that a direct solver factorises: 2 GiB
THREADED_SIDE = 1500  # a smaller matrix is factorised in less time than threads spin
SMALL_WORK = 1 << 27  # multiply-adds that take less time than loading compiled code
# An iteration takes as long for each entry as this many of a matrix product's terms.
DENSE_ENTRY_WORK, SPARSE_ENTRY_WORK = 10, 60
ITERATIONS_WORTH = 3000  # the same for all the iterations of a usual fit
FEWEST_ITERATIONS = 16  # on independent columns, with those that the preparation costs
SAMPLED_ROWS, EVEN_SPECTRUM = 64, 8  # by chance, independent columns give a ratio of up to 5 (Marchenko and Pastur)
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


@one_blas_thread()
def _has_even_spectrum(X: Features) -> bool:
    """Whether a few rows vary about as much in all their directions but the largest. Pixels, for one, do not."""
    sample = X[evenly_spaced(X.shape[0], SAMPLED_ROWS)].astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        products = as_dense(sample @ sample.T)
    if not np.isfinite(products).all():
        return False
    sizes = np.linalg.eigvalsh(products)
    return bool(sizes[-len(sizes) // 8] < EVEN_SPECTRUM * sizes[1])


def _trial_iterations(objective: Objective, rows: MemoryRows) -> int:
    """How many conjugate gradients may take before the direct solver does the work: half of what that costs, or none.

    On nearly independent columns they are several times quicker. Only a penalty lets them prove that they are done.
    """
    X, side = rows.X, min(rows.X.shape)
    products = side * X.shape[0] * X.shape[1]
    if not objective.penalty.l2 or products <= 4 * SMALL_WORK or rows.outputs > 1:
        return 0
    iteration = X.size * (SPARSE_ENTRY_WORK if scipy.sparse.issparse(X) else DENSE_ENTRY_WORK)
    iterations = int((products + side**3) / iteration / 2)
    return iterations if iterations >= FEWEST_ITERATIONS and _has_even_spectrum(X) else 0


def first_method(objective: Objective, rows: MemoryRows, method: str) -> str:
    """The method that a fit starts with."""
    chosen = choose_method(objective, rows, method)
    return "cg" if method == "auto" and chosen == "normal" and _trial_iterations(objective, rows) else chosen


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
    if task.settings.method == "auto" and (iterations := _trial_iterations(task.objective, rows)):
        from torchgd.solvers.least_squares.iterative import try_iterating

        if solution := try_iterating(task, targets, iterations):
            return solution
    # BLAS's own threads spin long after a factorisation, and would hold up those that add up the next matrix.
    is_mostly_sums = rows.X.size > BLOCK_ELEMENTS and min(rows.X.shape) < THREADED_SIDE
    with one_blas_thread() if is_mostly_sums else nullcontext():
        fit = solve_directly(Augmented.of(rows.X, targets, rows.weights, intercept), penalty.l2, intercept, task.tol)
    task.watcher.record([fit.value], lambda: (fit.weights, fit.bias))
    return Solution(fit.weights, fit.bias, fit.gap / (fit.value or 1.0), True, method, [fit.value])

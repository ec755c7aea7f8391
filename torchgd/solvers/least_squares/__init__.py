"""Least squares in memory: minimise ½ Σ cᵢ(zᵢ − yᵢ)² + alpha/2·‖w‖², with a bias that is not penalised."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import scipy.sparse

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Vector, as_dense, evenly_spaced, stored_values
from torchgd.matrix.gram import BLOCK_ELEMENTS, Augmented, sparse_gram_work
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.least_squares.direct import has_float32_products, solve_directly
from torchgd.solvers.solution import Settings, Solution, Task

METHODS = ("normal", "newton", "cg", "coordinate")
LARGEST_MATRIX = 16384  # rows of the square matrix that a direct solver factorises: 2 GiB
THREADED_SIDE = 1500  # a smaller matrix is factorised in less time than threads spin
SMALL_WORK = 1 << 27  # multiply-adds that take less time than loading compiled code
# An iteration takes as long as so many of a matrix product's terms, for each dense byte or each sparse entry.
DENSE_BYTE_WORK = 1.5
SPARSE_ENTRY_WORK = 60
ITERATIONS_WORTH = 3000  # the same for all the iterations of a usual fit
FEWEST_ITERATIONS = 16  # on independent columns, with those that the preparation costs
# In a sample with four times as many columns as rows, chance alone leaves the eigenvalues within a factor of 9
# (Marchenko and Pastur, 1967), and those that are compared within about 5.
SAMPLED_ROWS = 64
COLUMNS_PER_ROW = 4
EVEN_SPECTRUM = 8
STRONG_DIRECTIONS = 8  # which are not compared, as each costs conjugate gradients only a step or two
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


def _has_even_spectrum(X: Features, alpha: float) -> bool:
    """Whether a few rows vary about as much in all their directions but the largest, with the penalty's help.

    Pixels, for one, do not.
    """
    count = min(SAMPLED_ROWS, X.shape[1] // COLUMNS_PER_ROW)
    columns = X.shape[1] if scipy.sparse.issparse(X) else 2 * COLUMNS_PER_ROW * count
    sample = X[evenly_spaced(X.shape[0], count), :columns].astype(float, copy=False)
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        products = as_dense(sample @ sample.T)
        if not np.isfinite(products).all():
            return False
        sizes = np.linalg.eigvalsh(products) * (max(X.shape) / sample.shape[1]) + alpha  # on the scale of all of X
    return bool(sizes[-STRONG_DIRECTIONS] < EVEN_SPECTRUM * sizes[1])


def _trial_iterations(objective: Objective, rows: MemoryRows, settings: Settings) -> int:
    """How many iterations cost as much as the direct solver, if conjugate gradients are likely to need fewer; or 0.

    Only a penalty lets them prove that they are done.
    """
    X = rows.X
    side = min(X.shape)
    products: float = side * X.shape[0] * X.shape[1]
    if side == X.shape[1]:
        products = min(products, sparse_gram_work(X, settings.expects_more_fits))
    least_work = SMALL_WORK / 4 if settings.expects_more_fits else 4 * SMALL_WORK
    if settings.method != "auto" or not objective.penalty.l2 or rows.outputs > 1 or products <= least_work:
        return 0
    if has_float32_products(X):
        products /= 2
    iteration = SPARSE_ENTRY_WORK * X.nnz if scipy.sparse.issparse(X) else DENSE_BYTE_WORK * X.nbytes
    iterations = int((products + side**3) / iteration)
    is_likely = iterations >= FEWEST_ITERATIONS and side >= SAMPLED_ROWS and _has_even_spectrum(X, objective.penalty.l2)
    return iterations if is_likely else 0


def choose_solver(objective: Objective, rows: MemoryRows, settings: Settings) -> tuple[str, Callable[[Task], Solution]]:
    """The method that a fit starts with, and the function that runs it."""
    method = choose_method(objective, rows, settings.method)
    trial = _trial_iterations(objective, rows, settings) if method == "normal" else 0
    return "cg" if trial else method, partial(_solve, method=method, trial=trial)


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


def _solve(task: Task, method: str, trial: int) -> Solution:
    (_, penalty, intercept), rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    if not penalty.l2:
        _require_squares(rows.X)
    targets = targets_of(rows)
    if method != "normal":
        from torchgd.solvers.least_squares.iterative import solve_iteratively

        return solve_iteratively(task, targets, method)
    if trial:
        from torchgd.solvers.least_squares.trial import try_conjugate_gradients

        if solution := try_conjugate_gradients(task, targets[:, 0], trial):
            return solution
    # BLAS's own threads spin long after a factorisation, and would hold up those that add up the next matrix.
    is_mostly_sums = rows.X.size > BLOCK_ELEMENTS and min(rows.X.shape) < THREADED_SIDE
    augmented = Augmented.of(rows.X, targets, rows.weights, intercept)
    augmented.may_compile = task.settings.expects_more_fits
    with one_blas_thread() if is_mostly_sums else nullcontext():
        fit = solve_directly(augmented, penalty.l2, intercept, task.tol)
    task.watcher.record([fit.value], lambda: (fit.weights, fit.bias))
    return Solution(fit.weights, fit.bias, fit.gap / (fit.value or 1.0), True, method, [fit.value])

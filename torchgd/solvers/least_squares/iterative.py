"""Least squares without forming a matrix: conjugate gradients and coordinate descent.

Both eliminate the bias by working with centred rows, and neither ever subtracts the mean from the data.
"""

import threading
from collections.abc import Iterator
from functools import cached_property, partial, reduce
from operator import iadd

import numpy as np
import scipy.linalg

from torchgd.formulas.objective import EXACT
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import Matrix, add_lines, add_rows, as_matrix, dot_lines
from torchgd.matrix.design import Design
from torchgd.matrix.row_kernels import LANES
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.jit.loops import entry
from torchgd.runtime.parallel import one_blas_thread, over_blocks
from torchgd.solvers.l1.coordinates import Quadratic, sweep
from torchgd.solvers.l1.optimality import Terms
from torchgd.solvers.outputs import run_solvers, weights_of
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task, remaining_gain
from torchgd.solvers.svm.quadratic import add_normal_product, describe, new_system

BLOCK_ENTRIES = 1 << 16
# Dividing by the diagonal slows conjugate gradients on text, and changes which of several solutions they reach.
# So a column is rescaled only by as much as its size lies outside this range, relative to the usual one.
EVEN_RANGE = 1e-4, 1e2

_products = partial(np.einsum, "ij,ij->i")


@entry
def _add_normal_lines(
    X: Matrix, rows: Indices, weights: Vector, p: Vector, along: Vector, line: Vector, result: Vector
) -> None:
    """`add_normal_product` for several outputs, whose reads of memory then serve them all."""
    for row in rows:
        dot_lines(X, row, p, line)
        for k in range(LANES):
            line[k] = weights[row] * (line[k] - along[k])
        add_lines(X, row, line, result)


class Columns:
    """What all outputs share: the rows' weights, and each column's weighted mean and sum of squares about it.

    Args:
        solvers: how many there will be. A lone one has all the threads.
    """

    def __init__(self, design: Design, weights: Vector, alpha: float, tol: float, max_iter: int, solvers: int) -> None:
        self.design, self.weights, self.alpha, self.tol, self.max_iter = design, weights, alpha, tol, max_iter
        self._rows, self._alone, system = np.flatnonzero(weights), solvers == 1, new_system(design.features)
        describe(design.matrix, self._rows, weights, design.intercept, system)
        self.mean, self.diagonal = system.mean, system.diagonal

    @cached_property
    def transposed(self) -> Matrix:
        return as_matrix(self.design.by_column.T)

    @cached_property
    def divisors(self) -> Vector:
        sizes = self.diagonal + self.alpha
        ratios = sizes / (np.median(sizes[sizes > 0]) if sizes.any() else 1.0)
        return np.where(sizes > 0, sizes / ratios.clip(*EVEN_RANGE), 1.0)

    def times(self, directions: Vector) -> Vector:
        """The matrix of the normal equations times each of at most `LANES` directions."""
        X, outputs = self.design.matrix, len(directions)
        lines = directions[0] if outputs == 1 else np.resize(directions, (LANES, X.features)).T.copy()

        def share(slices: Iterator[slice]) -> Vector:
            result, along = np.zeros_like(lines), self.mean @ lines
            for rows in (self._rows[taken] for taken in slices):
                if outputs > 1:
                    _add_normal_lines(X, rows, self.weights, lines, along, np.empty(LANES), result)
                else:
                    add_normal_product(X, rows, self.weights, lines, float(along), result)
            return result

        size = max(1, BLOCK_ENTRIES * len(self._rows) // max(1, self.design.entries))
        sums = reduce(iadd, over_blocks(share, len(self._rows), size, 256 if self._alone else 1))
        # The centred rows' products add up to zero, so the rows on the left need no centring.
        return self.alpha * directions + sums.reshape(X.features, -1).T[:outputs]


class _Outputs:
    """Iterates on targets (rows, outputs) until the objective is within `tol` of the optimum.

    The weights need more than that, so it also goes on until the gradient has shrunk by the factor `tol`.
    """

    def __init__(self, shared: Columns, Y: Vector) -> None:
        self._shared, self.finished, self.gap = shared, False, 1.0
        self._shrunk = self._at_rest = False
        self._y_means = shared.weights @ Y / shared.weights.sum() * shared.design.intercept
        errors = np.ascontiguousarray((self._y_means - Y).T)
        # Targets of length 1 keep every square within range, whatever their size and the features'.
        self._lengths = np.array([scipy.linalg.norm(own) for own in np.sqrt(shared.weights) * errors])
        self._errors = shared.weights * (errors / np.where(self._lengths, self._lengths, 1)[:, None])
        self._w, self._gains = np.zeros((len(errors), shared.design.features)), np.zeros(len(errors))
        self.trace: list[float] = []
        self._left: list[Vector] = []  # each output's share of its first objective, after each iteration

    def _iterate(self) -> None:
        """Add twice the objective's fall to `_gains`, and say whether the gradient has shrunk, or is just rounding."""
        raise NotImplementedError

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        while not self.finished and len(self.trace) < iterations and not cancelled.is_set():
            self._iterate()
            self._left.append(left := (1 - self._gains).clip(0))
            self.trace.append(0.5 * float(left @ self._lengths**2))
            distance = np.minimum(remaining_gain(self._left), left)
            self.gap = 0.0 if self._at_rest else float((distance / np.maximum(left, PERFECT_FIT)).max())
            self.finished = (self._shrunk and self.gap <= self._shared.tol) or len(self.trace) >= self._shared.max_iter

    def weights(self) -> tuple[Vector, Vector]:
        w = self._w * self._lengths[:, None]
        return w, self._y_means - w @ self._shared.mean

    def release(self) -> None:
        self._errors = np.empty(0)


class ConjugateGradients(_Outputs):
    def __init__(self, shared: Columns, Y: Vector) -> None:
        super().__init__(shared, Y)
        self._residual = np.zeros_like(self._w)
        for errors, residual in zip(self._errors, self._residual, strict=True):
            add_rows(shared.design.matrix, -errors, residual)
        self._direction = self._residual / shared.divisors
        self._norms = _products(self._residual, self._direction)
        self._first = self._norms

    def _iterate(self) -> None:
        product = self._shared.times(self._direction)
        curvatures, before = _products(self._direction, product), self._norms
        going = (before > 1e-30 * self._first) & (curvatures > 0)  # without curvature, only rounding is left
        steps = going * before / np.where(going, curvatures, 1)
        self._w += steps[:, None] * self._direction
        self._residual -= steps[:, None] * product
        divided = self._residual / self._shared.divisors
        self._norms, self._gains = going * _products(self._residual, divided), self._gains + steps * before
        self._direction = divided + (self._norms / np.where(going, before, 1))[:, None] * self._direction
        self._shrunk = bool((self._norms <= self._shared.tol**2 * self._first).all())
        self._at_rest = bool((self._norms <= 1e-30 * self._first).all())

    def release(self) -> None:
        self._errors = self._residual = self._direction = np.empty(0)


class CoordinateDescent(_Outputs):
    """For one output."""

    def _iterate(self) -> None:
        shared, (w,), (errors,) = self._shared, self._w, self._errors
        model = Quadratic(shared.transposed, shared.weights, shared.mean, shared.diagonal, np.zeros(len(w)))
        gain = 2 * sweep(model, Terms(0.0, shared.alpha, False), w, errors, True)
        self._gains += gain
        self._shrunk = bool(gain <= shared.tol**2 * self._gains[0])
        self._at_rest = gain <= 0


def solve_iteratively(task: Task, Y: Vector, method: str) -> Solution:
    (_, penalty, intercept), rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    design, kind = rows.design(intercept), ConjugateGradients if method == "cg" else CoordinateDescent
    size = LANES if method == "cg" and rows.outputs > 2 else 1
    groups = [Y[:, start : start + size] for start in range(0, rows.outputs, size)]
    weights = np.ones(len(Y)) if rows.weights is None else rows.weights
    shared = Columns(design, weights, float(penalty.l2), task.tol, task.limit, len(groups))
    with one_blas_thread():
        solvers, history = run_solvers(lambda group: kind(shared, groups[group]), len(groups), design, task.watcher)
    gap = max(solver.gap for solver in solvers)
    return Solution(*weights_of(solvers, design), gap, gap <= max(task.tol, EXACT), method, history)

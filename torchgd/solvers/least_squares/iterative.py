"""Least squares without forming a matrix: conjugate gradients and coordinate descent.

Both eliminate the bias by working with centred rows, and neither ever subtracts the mean from the data.
"""

import threading
from collections.abc import Iterator
from functools import cached_property, reduce
from operator import iadd

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from torchgd.formulas.objective import allowed_gap
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.compiled import Matrix, add_lines, as_matrix, dot_lines
from torchgd.matrix.design import Design
from torchgd.matrix.gram import BLOCK_ELEMENTS
from torchgd.matrix.products import normal_product, transpose_times
from torchgd.matrix.row_kernels import LANES
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.jit.loops import entry
from torchgd.runtime.parallel import one_blas_thread, over_blocks
from torchgd.solvers.conjugate_gradients import Search, advance, begin
from torchgd.solvers.l1.coordinates import Quadratic, moments_under, sweep
from torchgd.solvers.l1.optimality import Terms
from torchgd.solvers.outputs import run_solvers, weights_of
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task, remaining_gain

AT_REST = 1e-30  # a share of the gradient's first square, below which it is rounding
# Dividing by the diagonal makes conjugate gradients stray into directions that have no effect, from which only the
# penalty brings them back. So a column is rescaled only up to this multiple of alpha,
LARGEST_DIVISOR = 1e4
EVEN_RANGE = 1e-4, 1e2  # and by as much as its size lies outside this range, relative to the usual one


@entry
def _add_normal_lines(
    X: Matrix, rows: Indices, weights: Vector, p: Vector, along: Vector, line: Vector, result: Vector
) -> None:
    """result += Σ cᵢ(xᵢ·p − along)xᵢ for several outputs, which share each read of a row."""
    for row in rows:
        dot_lines(X, row, p, line)
        for k in range(LANES):
            line[k] = weights[row] * (line[k] - along[k])
        add_lines(X, row, line, result)


class NormalEquations:
    """What all outputs share: the rows' weights, and each column's weighted mean and sum of squares about it."""

    def __init__(self, design: Design, weights: Vector | None, alpha: float) -> None:
        self.design = design
        self.alpha = alpha
        if weights is None:
            self.weights = np.ones(design.rows)
            self.mean = design.centre
            self.diagonal = design.rows * design.spread
        else:
            self.weights = weights
            self.mean, self.diagonal = moments_under(design.matrix, weights, design.intercept)
        self._rows = np.flatnonzero(self.weights)

    @cached_property
    def by_column(self) -> Matrix:
        return as_matrix(self.design.by_column.T)

    @cached_property
    def preconditioner(self) -> tuple[Vector, float]:
        """Each column's divisor, and the range of that part of them which counts on the penalty."""
        sizes = self.diagonal + self.alpha
        if self.design.matrix.dense and self.design.rows < self.design.features:  # most directions have no effect
            return self._evened(sizes, sizes), 1.0
        if self.alpha > 0 and sizes.max() <= LARGEST_DIVISOR * self.alpha:
            return sizes, float(sizes.max() / sizes.min())
        capped = np.minimum(sizes / self.alpha, LARGEST_DIVISOR) if self.alpha > 0 else np.ones(len(sizes))
        return self._evened(sizes, sizes / capped), float(capped.max() / capped.min())

    @staticmethod
    def _evened(sizes: Vector, rest: Vector) -> Vector:
        """The sizes, less that part of the `rest` of them which lies within the even range."""
        ratios = rest / (np.median(rest[rest > 0]) if rest.any() else 1.0)
        return np.where(sizes > 0, sizes / ratios.clip(*EVEN_RANGE), 1.0)

    def times(self, directions: Vector) -> Vector:
        """The equations' matrix times each of at most `LANES` directions."""
        # The centred rows' products add up to zero, so the rows on the left need no centring.
        products = self.alpha * directions
        if len(directions) == 1:
            products += normal_product(self.design.matrix, directions[0], -self.mean @ directions[0], self.weights)
        else:
            products += self._times_lines(np.resize(directions, (LANES, len(self.mean))).T.copy()).T[: len(directions)]
        return products

    def _times_lines(self, lines: Vector) -> Vector:
        along = self.mean @ lines

        def share(slices: Iterator[slice]) -> Vector:
            result = np.zeros_like(lines)
            for rows in (self._rows[taken] for taken in slices):
                _add_normal_lines(self.design.matrix, rows, self.weights, lines, along, np.empty(LANES), result)
            return result

        size = max(1, BLOCK_ELEMENTS * len(self._rows) // max(1, self.design.entries))
        return reduce(iadd, over_blocks(share, len(self._rows), size))


class _Outputs:
    """Iterates on targets (rows, outputs) until both the objective and the weights are near the optimum's.

    Each target is scaled to a length of 1, which keeps every square within range. Values and gaps are then shares of
    the constant model's objective.

    Attributes:
        gap: the largest share of an output's objective that may lie above its optimum.
    """

    def __init__(self, equations: NormalEquations, Y: Vector, tol: float, max_iter: int) -> None:
        self._equations = equations
        self._tol = tol
        self._max_iter = max_iter
        weights = equations.weights
        self._means = weights @ Y / weights.sum() if equations.design.intercept else np.zeros(Y.shape[1])
        errors = np.ascontiguousarray((self._means - Y).T)
        self._lengths = np.array([scipy.linalg.norm(own) for own in np.sqrt(weights) * errors])
        self._errors = weights * (errors / np.where(self._lengths, self._lengths, 1)[:, None])
        self._w = np.zeros((len(errors), equations.design.features))
        self._gains = np.zeros(len(errors))
        self._values: list[Vector] = []  # each output's, after each iteration
        self.trace: list[float] = []
        self.gap = 1.0
        self.converged = self.finished = False

    def _iterate(self) -> tuple[Vector, NDArray[np.bool_]]:
        """Add to `_gains`. Returns each output's proved gap, and whether its gradient has shrunk by `tol`."""
        raise NotImplementedError

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        while not self.finished and len(self.trace) < iterations and not cancelled.is_set():
            gaps, has_shrunk = self._iterate()
            values = np.maximum(1 - self._gains, 0)
            self._values.append(values)
            self.trace.append(0.5 * float(values @ self._lengths**2))
            # The penalty's curvature turns such a gap into a proof that the weights are within √tol of the optimum's.
            enough = self._tol * self._equations.alpha * np.vecdot(self._w, self._w)
            is_near = gaps <= enough
            gaps = np.minimum(gaps, values)
            if has_shrunk.any() or len(self.trace) >= self._max_iter:
                gaps = np.minimum(gaps, remaining_gain(self._values))
            self.gap = float((gaps / np.maximum(values, PERFECT_FIT)).max())
            self.converged = bool((gaps <= allowed_gap(values, self._tol, 1.0, PERFECT_FIT)).all())
            self.finished = (self.converged and (is_near | has_shrunk).all()) or len(self.trace) >= self._max_iter

    def weights(self) -> tuple[Vector, Vector]:
        w = self._w * self._lengths[:, None]
        return w, self._means - w @ self._equations.mean

    def release(self) -> None:
        self._errors = np.empty(0)


class ConjugateGradients(_Outputs):
    def __init__(self, equations: NormalEquations, Y: Vector, tol: float, max_iter: int) -> None:
        super().__init__(equations, Y, tol, max_iter)
        divisors, divisors_range = equations.preconditioner
        self._residuals = np.array([transpose_times(equations.design.matrix, -errors) for errors in self._errors])
        self._directions = np.empty_like(self._w)
        self._searches = [
            Search(*own, divisors) for own in zip(self._w, self._residuals, self._directions, strict=True)
        ]
        self._norms = np.array([begin(search) for search in self._searches])
        self._shrunk_norms = self._norms * tol**2 / divisors_range
        self._resting_norms = self._norms * AT_REST

    def _iterate(self) -> tuple[Vector, NDArray[np.bool_]]:
        products, alpha = self._equations.times(self._directions), self._equations.alpha
        gaps = np.zeros(len(products))
        for output, search in enumerate(self._searches):
            if self._norms[output] > self._resting_norms[output]:
                self._norms[output], gain = advance(search, products[output], self._norms[output])
                self._gains[output] += 2 * gain
            if self._norms[output] > self._resting_norms[output]:
                gaps[output] = search.residual @ search.residual / alpha if alpha else np.inf
        return gaps, self._norms <= self._shrunk_norms

    def release(self) -> None:
        self._errors = self._residuals = self._directions = np.empty(0)
        self._searches = []


class CoordinateDescent(_Outputs):
    """For one output."""

    def _iterate(self) -> tuple[Vector, NDArray[np.bool_]]:
        equations, (w,), (errors,) = self._equations, self._w, self._errors
        model = Quadratic(equations.by_column, equations.weights, equations.mean, equations.diagonal, np.zeros(len(w)))
        gain = 2 * sweep(model, Terms(0.0, equations.alpha, False), w, errors, True)
        self._gains += gain
        return np.array([np.inf if gain > 0 else 0.0]), gain <= self._tol**2 * self._gains


def solve_iteratively(task: Task, Y: Vector, method: str) -> Solution:
    (_, penalty, intercept), rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    design, kind = rows.design(intercept), ConjugateGradients if method == "cg" else CoordinateDescent
    size = LANES if method == "cg" and rows.outputs > 2 else 1
    groups = [Y[:, start : start + size] for start in range(0, rows.outputs, size)]
    equations = NormalEquations(design, rows.weights, float(penalty.l2))

    def make(group: int) -> _Outputs:
        return kind(equations, groups[group], task.tol, task.limit)

    with one_blas_thread():
        solvers, history = run_solvers(make, len(groups), design, task.watcher)
    gap, converged = max(solver.gap for solver in solvers), all(solver.converged for solver in solvers)
    return Solution(*weights_of(solvers, design), gap, converged, method, history)

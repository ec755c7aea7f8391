"""Solve a problem with few, long rows in the space that the rows span.

Under an L2 penalty the best weights are a sum of the rows. So with XXᵀ = ZZᵀ, the rows of Z give the same scores, dual
coefficients and objective, with no more features than there are rows (Hastie and Tibshirani, 2004).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from torchgd.formulas.objective import EXACT, Objective
from torchgd.matrix.arrays import Floats, Vector, Weights
from torchgd.matrix.gram import BLOCK_ELEMENTS, summed_gram, thin_product
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.progress import Watcher
from torchgd.runtime.parallel import one_blas_thread
from torchgd.solvers.solution import Solution, Task

MOST_ROWS = 500  # XXᵀ then costs about 40 passes, as a usual fit does
FEATURES_PER_ROW = 4  # the least, at which the passes over Z cost little beside those
LARGEST_STIFFNESS = 1e9  # X's sum of squares over the penalty. XXᵀ's rounding is then a millionth of the penalty


class RowSpace:
    """An orthonormal basis of the rows, from the pivoted Cholesky factor of their `products`.

    Attributes:
        rows: in that basis. Zeros make them square, so that the methods for wide rows still take them.
    """

    def __init__(self, rows: MemoryRows, products: Vector) -> None:
        self._X = rows.X
        factor, order, rank, _ = lapack.dpstrf(products, tol=EXACT * products.diagonal().max(), lower=True)
        factor = np.tril(factor[:, :rank])
        self._independent = order[:rank] - 1
        self._triangle = factor[:rank]
        Z = np.zeros(products.shape)
        Z[order - 1, :rank] = factor
        self.rows = MemoryRows(Z, rows.y, rows.outputs, rows.weights)

    def as_given(self, found: Weights) -> Weights:
        """The weights for the original features."""
        weights, bias = found
        factors = np.zeros((len(weights), len(self._X)))
        used = weights[:, : len(self._independent)]
        factors[:, self._independent] = solve_triangular(self._triangle, used.T, trans="T", lower=True).T
        features = self._X.shape[1]
        size = BLOCK_ELEMENTS // len(self._X)
        blocks = (self._X[:, start : start + size].astype(float, copy=False) for start in range(0, features, size))
        return np.hstack([thin_product(factors, block) for block in blocks]), bias

    @one_blas_thread()
    def solve(self, task: Task, solver: Callable[[Task], Solution]) -> Solution:
        """Run a solver that was chosen for `rows`. Its checkpoints would be in this basis, so it keeps none."""
        solution = solver(task._replace(rows=self.rows, watcher=_Relay(task.watcher, self), checkpoint=None))
        return replace(solution, weights=self.as_given(solution.found)[0])


class _Relay(Watcher):
    """Shows another watcher the weights for the original features."""

    def __init__(self, watcher: Watcher, space: RowSpace) -> None:
        super().__init__()
        self._watcher = watcher
        self._space = space
        self.active = watcher.active
        self.history = watcher.history

    def record(self, objectives: Sequence[float], weights: Callable[[], Weights]) -> bool:
        return self._watcher.record(objectives, lambda: self._space.as_given(weights()))


def row_space_of(objective: Objective, rows: Rows) -> RowSpace | None:
    """None where it would change the answer, or save no time."""
    if not (isinstance(rows, MemoryRows) and isinstance(rows.X, np.ndarray) and objective.penalty.is_smooth):
        return None
    X = rows.X
    count, features = X.shape
    if not objective.penalty.l2 or count > min(MOST_ROWS, features / FEATURES_PER_ROW):
        return None

    def blocks(slices: Iterator[slice]) -> Iterator[Floats]:
        return (X[:, taken].astype(float, copy=False).T for taken in slices)

    with one_blas_thread():
        products = summed_gram(blocks, features, BLOCK_ELEMENTS // count, count)
        heaviest = 1.0 if rows.weights is None else float(rows.weights.max())
        stiffness = heaviest * float(products.trace()) / objective.penalty.l2
        return RowSpace(rows, products) if 0 < stiffness <= LARGEST_STIFFNESS else None

"""Try conjugate gradients on a ridge regression that the direct solver could take.

On nearly independent columns a few products with the rows prove the weights, where the Gram matrix would cost dozens.
The trial ends once it has cost as much as that matrix, so the two together take at most twice as long as the better.

Any slopes θ with Σ cᵢθᵢ = 0 prove a duality gap of ½ Σ cᵢ(eᵢ − θᵢ)² + ‖alpha·w − Σ cᵢθᵢxᵢ‖²/(2·alpha), where e is the
rows' errors. On tall rows θ = e does best. On wide ones it is alpha·a, for the factors a with w = Σ cᵢaᵢxᵢ, which the
steps keep at no further product. The steps only estimate these gaps. The proof is made afresh, in float64.
"""

import numpy as np

from torchgd.formulas.objective import allowed_gap
from torchgd.matrix.arrays import Features, Vector, evenly_spaced, rounding_of, stored_values
from torchgd.matrix.compiled import as_matrix
from torchgd.matrix.gram import SAMPLED_ROWS
from torchgd.matrix.products import times, transpose_times
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.conjugate_gradients import Search, advance, begin
from torchgd.solvers.solution import Solution, Task

ROUNDINGS = 10  # that a gradient collects on its way through the steps


class _Products:
    """With vectors of float64. BLAS's threads are the quickest for these, but keep to X's own precision."""

    def __init__(self, X: Features, needs_float64: bool) -> None:
        self._X = X
        self._matrix = as_matrix(X) if needs_float64 and X.dtype != np.float64 else None
        self.rounding = rounding_of(float if needs_float64 else X.dtype)

    def in_float64(self) -> "_Products":
        """These if they will do, since a `Matrix` may hold a copy of X."""
        return self if self._matrix else _Products(self._X, needs_float64=True)

    def scores(self, w: Vector) -> Vector:
        if self._matrix:
            return times(self._matrix, w)
        return np.asarray(self._X @ w.astype(self._X.dtype, copy=False), float)

    def row_sum(self, factors: Vector) -> Vector:
        if self._matrix:
            return transpose_times(self._matrix, factors)
        return np.asarray(factors.astype(self._X.dtype, copy=False) @ self._X, float)


class _Trial:
    """For one output. The bias is eliminated by centring the scores, so X's mean is never needed."""

    def __init__(self, task: Task, y: Vector) -> None:
        assert isinstance(task.rows, MemoryRows)
        self._task = task
        self._X = task.rows.X
        self._y = y
        self._alpha = float(task.objective.penalty.l2)
        self._weights = np.ones(len(y)) if task.rows.weights is None else task.rows.weights
        self._shares = self._weights / self._weights.sum() if task.objective.intercept else np.zeros(len(y))
        self._constant = self._half_square(self._centred(y))

    def _centred(self, values: Vector) -> Vector:
        return values - self._shares @ values

    def _half_square(self, values: Vector) -> float:
        return float(self._weights * values @ values) / 2

    def _is_near(self, w: Vector, value: float, gap: float) -> bool:
        """The penalty's curvature turns the first bound into a proof that the weights are within √tol."""
        tol = self._task.tol
        return bool(gap <= tol * self._alpha * (w @ w) / 2 and gap <= allowed_gap(value, tol, self._constant, 0.0))

    def _needs_float64(self) -> bool:
        """The proof needs a gradient below √tol·alpha·‖w‖. Its rounding grows with the columns' sums of squares."""
        tol, rounding = self._task.tol, rounding_of(np.float32)
        sample = self._X[evenly_spaced(len(self._y), SAMPLED_ROWS)]
        mean_square = np.square(stored_values(sample), dtype=float).sum() / np.prod(sample.shape)
        noise = ROUNDINGS * rounding * self._weights.sum() * mean_square
        return bool(tol < rounding or noise > tol**0.5 * self._alpha)

    def run(self, most: int) -> Solution | None:
        alpha = self._alpha
        products = _Products(self._X, self._needs_float64())
        factors = np.zeros(len(self._y))  # a
        row_residual = self._centred(self._y)  # e − alpha·a
        row_direction = row_residual.copy()  # the search's direction, as factors of the rows
        residual = products.row_sum(self._weights * row_residual)
        w = np.zeros(len(residual))
        search = Search(w, residual, direction=np.empty(len(w)), divisors=np.ones(len(w)))
        norm = begin(search)
        noise = products.rounding**2 * norm
        history = [self._constant]
        while len(history) <= most and norm > noise:
            scores = self._centred(products.scores(search.direction))
            last_norm = norm
            norm, gain = advance(search, products.row_sum(self._weights * scores) + alpha * search.direction, norm)
            length = 2 * gain / last_norm
            factors += length * row_direction
            row_residual -= length * (scores + alpha * row_direction)
            row_direction = row_residual + norm / last_norm * row_direction
            history.append(history[-1] - gain)
            tall_gap = norm / (2 * alpha)
            wide_gap = self._half_square(row_residual)
            if self._is_near(w, history[-1], min(tall_gap, wide_gap)):
                slopes = alpha * factors if wide_gap < tall_gap else None
                return self._proved(products.in_float64(), w, slopes, history[1:])
        return None

    def _proved(self, products: _Products, w: Vector, slopes: Vector | None, history: list[float]) -> Solution | None:
        """By these slopes, or if there are none, by the errors."""
        errors = self._y - products.scores(w)
        bias = self._shares @ errors
        errors -= bias
        slopes = self._centred(errors if slopes is None else slopes)
        gradient = self._alpha * w - products.row_sum(self._weights * slopes)
        gap = self._half_square(errors - slopes) + float(gradient @ gradient) / (2 * self._alpha)
        value = self._half_square(errors) + self._alpha * float(w @ w) / 2
        if not self._is_near(w, value, gap):
            return None
        return Solution(w[None], np.array([bias]), gap / value, True, "cg", [*history[:-1], value])


@np.errstate(over="ignore", invalid="ignore")  # the direct solver refuses such rows, by name
def try_conjugate_gradients(task: Task, y: Vector, most: int) -> Solution | None:
    """None if so many iterations prove too little."""
    solution = _Trial(task, y).run(min(most, task.limit))
    if solution:
        task.watcher.record(solution.history, lambda: solution.found)
    return solution

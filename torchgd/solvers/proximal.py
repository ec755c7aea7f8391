"""Minimise a smooth loss with an L1 or elastic-net penalty, by proximal Newton steps on a working set of features.

Each iteration takes the features that have a weight and those that most want one, minimises a quadratic model of the
loss over them by coordinate descent, and searches the line to that point (Yuan, Ho and Lin, 2012). The step's end has
exact zeros. The fit stops on a duality gap.
"""

from threading import Event

import numpy as np
import scipy.sparse

from torchgd.formulas.line_search import ARMIJO
from torchgd.formulas.objective import EXACT, Objective
from torchgd.formulas.penalties import Penalty, soft_threshold
from torchgd.matrix.arrays import Indices, Vector, Weights, rounding_of
from torchgd.matrix.compiled import add_rows, as_matrix, matrix_of, score_rows
from torchgd.matrix.gram import Augmented, about_mean
from torchgd.matrix.rows import MemoryRows
from torchgd.runtime.parallel import kept, one_blas_thread, side_by_side
from torchgd.solvers.coordinates import ROUGH, Quadratic, minimise, minimise_by_gram
from torchgd.solvers.curvature import FREE_WORK, bounded_curvature
from torchgd.solvers.smooth import CHEAP_PASSES, PATIENCE
from torchgd.solvers.solution import Solution, Task

FIRST_FEATURES = 400  # in a working set, which may then double at each iteration
GRAM_SWEEPS = 500  # a Gram matrix is worth this many visits to each entry: a matrix product is that much quicker
NO_GAIN = 1e-10  # a share of the objective
SMALL_SCORES = 1 << 16  # entries times outputs, up to which the aim is the optimum itself


def _least_shift(weights: Vector, penalty: Penalty) -> Vector:
    """For each feature, the number to subtract from all its weights that makes their penalty least.

    It is a median of the weights and of evenly spaced points about their mean (Li and Osher, 2009).
    """
    centres, spacing = (weights.mean(0), penalty.l1 / penalty.l2) if penalty.l2 else (0 * weights[0], 1e300)
    return np.median(np.vstack([weights, centres + spacing * np.linspace(-1, 1, len(weights) + 1)[:, None]]), axis=0)


class ProximalSolver:
    """One fit. Its weights are (outputs, features), for the columns of the rows' `Design`.

    Attributes:
        value, bound: the objective at the present weights, and the bound below the optimum that they give.
    """

    def __init__(self, objective: Objective, rows: MemoryRows, start: Weights | None) -> None:
        self._objective, self._design, self._block = objective, rows.design(objective.intercept), rows.whole()
        self._targets = self._block.targets()
        constant = np.average(self._targets, 0, rows.weights) * (
            objective.intercept and not objective.loss.takes_classes
        )
        zero = np.zeros((rows.outputs, self._design.features)), constant
        found: Weights = zero if start is None else self._design.as_prepared(*start)
        self._weights, self._bias = found
        self._trail = [found, found]  # the last two iterates
        self._scores, self.bound = self._scores_of(self._weights, self._bias), 0.0
        self.value = self._value(self._scores, self._weights)

    def weights(self) -> Weights:
        return self._design.as_given(self._weights, self._bias)

    def _scores_of(self, weights: Vector, bias: Vector) -> Vector:
        scores = np.repeat(bias[:, None], self._design.rows, axis=1)
        for own, w, b in zip(scores, weights, bias, strict=True):
            if w.any():
                score_rows(self._design.matrix, w, b, own, 0)
        return scores.T

    def _value(self, scores: Vector, weights: Vector) -> float:
        loss, penalty, _ = self._objective
        losses = self._block.weighted(loss.value(scores, self._targets))
        return float(losses.sum() + penalty.value(weights[weights != 0]).sum())

    def measure(self) -> None:
        """The gradient at the present weights, and the bound below the optimum that its slopes give as a dual point."""
        (loss, penalty, intercept), design, block, targets = self._objective, self._design, self._block, self._targets
        assert loss.conjugate
        slopes = loss.slope(self._scores, targets)
        self._curvature = np.ascontiguousarray(block.weighted(bounded_curvature(loss, self._scores, targets, slopes)).T)
        factors, self._gradient = np.ascontiguousarray(block.weighted(slopes).T), np.zeros_like(self._weights)
        self._bias_gradient = factors.sum(1) * intercept
        side_by_side(
            lambda k, _: add_rows(design.matrix, factors[k], self._gradient[k]), range(len(factors)), design.entries
        )

        # A free bias needs slopes that add up to zero. What is left of their sum is charged to the bound, at Newton's
        # estimate of the best bias. That is good only near the optimum, so no earlier bound is kept.
        totals = self._curvature.sum(1)
        left = np.divide(self._bias_gradient, totals, out=np.zeros(len(totals)), where=totals > 0)
        gradient = self._gradient - np.outer(self._bias_gradient, design.centre)
        unbalanced = (self._bias + self._weights @ design.centre - 2 * left) @ self._bias_gradient
        # On a column of large numbers, rounding alone can keep the gradient above a weak penalty.
        sizes = np.linalg.norm(factors, axis=1) + np.linalg.norm(self._curvature * self._scores.T, axis=1)
        lengths = np.sqrt(design.rows * (design.variance + design.mean**2))
        urges = (np.abs(gradient) - np.outer(rounding_of(float) * sizes, lengths)).clip(0)
        # Scaled down, the slopes ask no weight to move. With an L2 part, they may instead pay for asking.
        candidates = [(min(1.0, penalty.l1 / urges.max(initial=1e-300)), 0.0)]
        if penalty.l2:
            candidates.append((1.0, np.square(soft_threshold(urges, penalty.l1)).sum() / (2 * penalty.l2)))
        self.bound = 0.0
        for factor, price in candidates:
            dual = factor * unbalanced - block.weighted(loss.conjugate(factor * slopes, targets)).sum() - price
            self.bound = max(self.bound, dual)

    def _working_set(self, output: int) -> Indices:
        used, urge = self._weights[output] != 0, np.abs(self._gradient[output])
        wanting, room = np.flatnonzero((urge > self._objective.penalty.l1) & ~used), max(FIRST_FEATURES, used.sum())
        used[wanting if len(wanting) <= room else wanting[np.argpartition(-urge[wanting], room)[:room]]] = True
        return np.flatnonzero(used)

    @kept
    def _by_column(self) -> tuple[scipy.sparse.csr_array, Vector]:
        """Of sparse rows: the transpose, and the squares of its values."""
        columns = scipy.sparse.csr_array(self._design.X.T)
        return columns, np.square(columns.data, dtype=float)

    def _gram(self, chosen: Indices, h: Vector) -> tuple[Vector, Vector]:
        """Σ hᵢ(xᵢ − μ)(xᵢ − μ)ᵀ over these columns, and μ."""
        X, centre = self._design.X, self._design.centre[chosen]
        dtype = X.dtype if len(h) * len(chosen) ** 2 > 100 * FREE_WORK else np.dtype(float)
        rows = Augmented(X, np.empty((len(h), 0)), h, centre, np.empty(0), columns=chosen)
        gram, mean = about_mean(rows.gram(dtype), self._objective.intercept)
        return gram, centre + mean

    def _minimise_model(self, output: int, accuracy: float) -> tuple[Vector, float]:
        """One output's new weights and bias."""
        (_, penalty, intercept), X, chosen = self._objective, self._design.X, self._working_set(output)
        h, sparse, weights = self._curvature[output], scipy.sparse.issparse(X), self._weights[output].copy()
        total, bias_gradient, w = h.sum() or 1.0, self._bias_gradient[output], weights[chosen]
        entries = np.diff(self._by_column[0].indptr)[chosen].sum() if sparse else len(h) * len(chosen)
        if not len(chosen):
            mean = w
        elif len(chosen) ** 2 * (len(h) + 4 * len(chosen)) <= GRAM_SWEEPS * entries * (not sparse) + FREE_WORK:
            gram, mean = self._gram(chosen, h)
            minimise_by_gram(gram, self._gradient[output, chosen] - mean * bias_gradient, penalty, w, accuracy)
        else:
            if sparse:
                whole, squared = self._by_column
                places = len(h), whole.indices, whole.indptr[chosen], whole.indptr[chosen + 1]
                columns, squares = matrix_of(whole.data, *places), matrix_of(squared, *places)
            else:
                taken = np.ascontiguousarray(X.T[chosen])
                columns, squares = as_matrix(taken), as_matrix(np.square(taken, dtype=float))
            mean, diagonal = np.empty((2, len(chosen)))
            score_rows(columns, h * (intercept / total), 0.0, mean, 0)
            score_rows(squares, h, 0.0, diagonal, 0)
            diagonal = np.maximum(diagonal - total * mean**2, 1e-12 * diagonal)
            gradient = self._gradient[output, chosen] - mean * bias_gradient
            minimise(Quadratic(columns, h, mean, diagonal, gradient), penalty, w, accuracy)
        bias = self._bias[output] - bias_gradient / total - mean @ (w - weights[chosen])
        weights[chosen] = w
        return weights, bias

    def step(self) -> None:
        """Outputs that the loss ties are modelled apart, and the line search makes up for that."""
        loss, penalty, _ = self._objective
        ends, end_bias = np.empty_like(self._weights), np.empty_like(self._bias)
        accuracy = min(ROUGH, 1 - self.bound / self.value)  # far from the optimum, a rough step does as well

        def of_output(output: int, cancelled: Event) -> None:
            ends[output], end_bias[output] = self._minimise_model(output, accuracy)

        side_by_side(of_output, range(len(ends)), len(ends) * self._design.entries)
        moved, bias_step = ends != self._weights, end_bias - self._bias
        changes = self._scores_of(ends, end_bias) - self._scores
        before, after = self._weights[moved], ends[moved]
        promised = self._gradient[moved] @ (after - before) + self._bias_gradient @ bias_step
        promised = min(0.0, promised + (penalty.value(after) - penalty.value(before)).sum())  # unless rounding misled
        for length in 0.5 ** np.arange(60):
            ends[moved] = after if length == 1 else before + length * (after - before)
            value = self._value(scores := self._scores + length * changes, ends)
            if value <= self.value * (1 + 1e-15) + ARMIJO * length * promised:
                self._weights, self._bias = ends, self._bias + length * bias_step
                self._scores, self.value = scores, value
                break
        if loss.tied:  # the loss ignores what all the classes share, so no model of it would remove that
            used = np.flatnonzero(self._weights.any(0))
            self._weights[:, used] -= _least_shift(self._weights[:, used], penalty)
            self._scores = self._scores_of(self._weights, self._bias)
            self.value = self._value(self._scores, self._weights)
            self._extrapolate()

    def _extrapolate(self) -> None:
        """Steps that are modelled apart zigzag, so go on along the last two together (parallel tangents)."""
        weights, bias = self._weights, self._bias
        (earlier, earlier_bias), self._trail = self._trail[0], [self._trail[1], (weights, bias)]
        for length in 2.0 ** np.arange(-1, 10):
            further, further_bias = weights + length * (weights - earlier), bias + length * (bias - earlier_bias)
            further[further * weights <= 0] = 0
            value = self._value(scores := self._scores_of(further, further_bias), further)
            if not value < self.value:
                break
            self._weights, self._bias, self._scores, self.value = further, further_bias, scores, value
        self._trail[1] = self._weights, self._bias


@one_blas_thread()
@np.errstate(over="ignore", invalid="ignore")  # a step may go too far, and is then cut back
def solve_proximal(task: Task) -> Solution:
    objective, rows = task.objective, task.rows
    assert isinstance(rows, MemoryRows)
    if not objective.loss.conjugate:
        raise ValueError(f"an L1 penalty needs the conjugate of the {objective.loss.name} loss, for the duality gap")
    solver, small = ProximalSolver(objective, rows, task.start), rows.X.size * rows.outputs <= SMALL_SCORES
    history: list[float] = []
    solver.measure()
    best, idle = np.inf, 0
    while True:
        before = solver.value
        if solver.value > solver.bound:
            solver.step()
            solver.measure()
        history.append(solver.value * objective.scale)
        gap = max(0.0, 1 - solver.bound / solver.value) if solver.value > 0 else 0.0
        best, idle = min(best, gap), 0 if gap < best or solver.value < before * (1 - NO_GAIN) else idle + 1
        target = min(task.tol, EXACT) if small and len(history) < CHEAP_PASSES and not idle else task.tol
        stopped = task.watcher.record(history[-1:], solver.weights)
        if stopped or gap <= target or idle > PATIENCE or len(history) >= task.limit:
            return Solution(*solver.weights(), gap, gap <= max(task.tol, EXACT), "proximal", history)

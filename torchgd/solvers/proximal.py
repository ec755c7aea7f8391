"""Minimise a smooth loss with an L1 or elastic-net penalty, by proximal Newton steps on a working set of features.

Each iteration takes the features that have a weight and those that most want one, minimises a quadratic model of the
loss over them by coordinate descent, and searches the line to that point (Yuan, Ho and Lin, 2012; Bertrand and others,
2022). The step's end has exact zeros. The fit stops on a duality gap.
"""

from functools import cached_property
from threading import Event

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty, soft_threshold
from torchgd.matrix.arrays import Indices, Vector, Weights, as_dense, require_finite, stored_values
from torchgd.matrix.compiled import as_matrix
from torchgd.matrix.rows import MemoryRows
from torchgd.parallel import side_by_side
from torchgd.solvers.coordinates import Quadratic, sweep
from torchgd.solvers.curvature import FREE_WORK, bounded_curvature, pass_work
from torchgd.solvers.smooth import ARMIJO, CHEAP_PASSES, PATIENCE, centred
from torchgd.solvers.solution import EXACT, Solution, Task

FIRST_FEATURES = 256  # in a working set, which may then double at each iteration
GRAM_SWEEPS = 400  # a Gram matrix is worth this many visits to each entry: a matrix product is that much quicker
ROUNDS, SWEEPS = 20, 25  # at most, for one quadratic model


def _step_on_support(gram: Vector, gradient: Vector, penalty: Penalty, start: Vector, w: Vector) -> None:
    """Solve the model exactly for the weights that are not zero, as far as their signs hold."""
    support = np.flatnonzero(w)
    if not len(support):
        return
    own = w[support]
    slopes = (gradient + gram @ (w - start))[support] + penalty.l1 * np.sign(own) + penalty.l2 * own
    hessian = gram[np.ix_(support, support)]
    hessian[np.diag_indices(len(own))] += penalty.l2 + 1e-12 * hessian.diagonal()
    _, step, failed = lapack.dposv(hessian, -slopes)
    if not failed:
        reach = np.divide(-own, step, out=np.full(len(own), np.inf), where=own * step < 0)
        w[support] = np.where(reach <= min(1, reach.min()), 0, own + min(1, reach.min()) * step)


def _least_shift(weights: Vector, penalty: Penalty) -> Vector:
    """For each feature, the number to subtract from all its weights that makes their penalty least.

    It is a median of the weights and of evenly spaced points about their mean (Li and Osher, 2009).
    """
    outputs = weights.shape[1]
    centres, spacing = (weights.mean(1), penalty.l1 / penalty.l2) if penalty.l2 else (np.zeros(len(weights)), 1e300)
    return np.median(np.hstack([weights, centres[:, None] + spacing * np.linspace(-1, 1, outputs + 1)]), axis=1)


class ProximalSolver:
    """One fit. Its weights are (features, outputs), for columns that are moved near zero."""

    def __init__(self, objective: Objective, rows: MemoryRows, start: Weights | None) -> None:
        self._objective, self._rows = objective, (moved := centred(objective, rows, np.dtype(float), "cpu"))
        self._block = block = moved.whole()
        self._weights = np.zeros((rows.features, rows.outputs)) if start is None else start[0].T.copy()
        bias = rows.outline.target_mean if start is None else start[1] + moved.offset @ self._weights
        self._bias, self._targets = bias * objective.intercept, block.targets()
        self._scores = np.zeros_like(self._targets) + self._bias
        if start is not None:
            self._scores = np.asarray(block.X @ self._weights + self._bias, order="F")
        self.value, self.bound = self._value(self._scores, self._weights), 0.0

    def weights(self) -> Weights:
        return self._weights.T.copy(), self._bias - self._rows.offset @ self._weights

    @cached_property
    def _by_column(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(self._block.X.T, dtype=float)

    def _value(self, scores: Vector, weights: Vector) -> float:
        loss, penalty, _ = self._objective
        return float(self._block.weighted(loss.value(scores, self._targets)).sum() + penalty.value(weights).sum())

    def measure(self) -> None:
        """The gradient at the present weights, and the bound below the optimum that its slopes give as a dual point."""
        (loss, penalty, intercept), block, scores, targets = self._objective, self._block, self._scores, self._targets
        assert loss.conjugate
        slopes = loss.slope(scores, targets)
        self._curvature = block.weighted(bounded_curvature(loss, scores, targets, slopes))
        self._bias_gradient = block.weighted(slopes).sum(0) * intercept
        self._gradient = self._rows.column_sums(block.weighted(slopes))
        require_finite(self._gradient, stored_values(block.X))
        # A free bias needs slopes that add up to zero. What is left of their sum is charged to the bound.
        totals = self._curvature.sum(0)
        left = np.divide(self._bias_gradient, totals, out=np.zeros(len(totals)), where=totals > 0)
        along_mean = self._rows.outline.mean - self._rows.offset
        gradient = self._gradient - np.outer(along_mean, self._bias_gradient)
        unbalanced = (self._bias + along_mean @ self._weights - 2 * left) @ self._bias_gradient
        for factor in {min(1.0, penalty.l1 / max(np.abs(gradient).max(), 1e-300)), *([1.0] if penalty.l2 else [])}:
            excess = np.square(soft_threshold(gradient, penalty.l1)).sum() / (2 * penalty.l2) if penalty.l2 else 0
            dual = factor * unbalanced - block.weighted(loss.conjugate(factor * slopes, targets)).sum()
            self.bound = max(min(self.bound, self.value), dual - excess * (factor == 1))

    def _working_set(self, output: int) -> Indices:
        w, urge = self._weights[:, output], np.abs(self._gradient[:, output]) - self._objective.penalty.l1
        wanting, room = np.flatnonzero((urge > 0) & (w == 0)), max(FIRST_FEATURES, np.count_nonzero(w))
        if len(wanting) > room:
            wanting = wanting[np.argpartition(-urge[wanting], room)[:room]]
        return np.union1d(np.flatnonzero(w), wanting)

    def _minimise_model(self, output: int, enough: float) -> tuple[Indices, Vector, float, Vector]:
        """One output's working set, its new weights, and the changes in its bias and its scores."""
        (_, penalty, intercept), X = self._objective, self._block.X
        chosen, h = self._working_set(output), np.ascontiguousarray(self._curvature[:, output])
        start, total = self._weights[chosen, output], h.sum() or 1.0
        sparse = scipy.sparse.issparse(X)
        columns = self._by_column[chosen] if sparse else X.take(chosen, axis=1).astype(float, copy=False).T
        mean = columns @ h / total * intercept
        gradient = self._gradient[chosen, output] - mean * self._bias_gradient[output]
        w, gram = start.copy(), None
        if len(chosen) and len(chosen) ** 2 * (len(h) + 4 * len(chosen)) <= GRAM_SWEEPS * columns.size + FREE_WORK:
            # Any matrix with the same Gram matrix gives the same model, and a square one is the quickest to sweep.
            scaled = (as_dense(columns) - mean[:, None]) * np.sqrt(h)
            gram = scaled @ scaled.T
            factor, order, rank, _ = lapack.dpstrf(gram, tol=0, lower=True)
            root = np.tril(factor)[np.argsort(order), : max(rank, 1)]
            model = Quadratic(as_matrix(root), np.ones(root.shape[1]), 0 * mean, gram.diagonal().copy(), gradient)
        else:
            squares = (columns * columns) @ h
            diagonal = np.maximum(squares - total * mean**2, 1e-12 * squares)
            model = Quadratic(as_matrix(columns), h, mean, diagonal, gradient)
        changes = np.zeros(len(model.curvatures))
        for _ in range(ROUNDS if len(chosen) else 0):
            gain = sweep(model, penalty.l1, penalty.l2, w, changes, SWEEPS, enough / SWEEPS)
            if gram is not None:
                _step_on_support(gram, gradient, penalty, start, w)
                changes = (w - start) @ root
            if gain <= enough:
                break
        bias_step = -self._bias_gradient[output] / total - mean @ (w - start)
        return chosen, w, bias_step, (w - start) @ columns + bias_step

    def step(self) -> None:
        """Outputs that the loss ties are modelled apart, and the line search makes up for that."""
        loss, penalty, _ = self._objective
        ends, bias_steps, changes = self._weights.copy(), np.zeros_like(self._bias), np.empty_like(self._scores)
        gap = self.value - self.bound
        enough = 1e-2 * gap * min(0.1, gap / self.value) / len(bias_steps)

        def of_output(output: int, cancelled: Event) -> None:
            chosen, new, bias_steps[output], changes[:, output] = self._minimise_model(output, enough)
            ends[chosen, output] = new

        side_by_side(of_output, range(len(bias_steps)), len(bias_steps) * self._block.X.size)
        promised = np.vdot(self._gradient, ends - self._weights) + self._bias_gradient @ bias_steps
        promised += (penalty.value(ends) - penalty.value(self._weights)).sum()
        for length in 0.5 ** np.arange(60):
            weights = ends if length == 1 else self._weights + length * (ends - self._weights)
            value = self._value(scores := self._scores + length * changes, weights)
            if value <= self.value * (1 + 1e-15) + ARMIJO * length * promised:
                self._weights, self._scores, self.value = weights, scores, value
                self._bias = self._bias + length * bias_steps
                break
        if loss.tied:  # the loss ignores what all the classes share, so no model of it would remove that
            used = np.flatnonzero(self._weights.any(1))
            self._weights[used] -= _least_shift(self._weights[used], penalty)[:, None]
            self._scores = np.asarray(self._block.X @ self._weights + self._bias, order="F")
            self.value = self._value(self._scores, self._weights)


@np.errstate(over="ignore", invalid="ignore")
def solve_proximal(task: Task) -> Solution:
    objective, rows, watcher = task.objective, task.rows, task.watcher
    assert isinstance(rows, MemoryRows)
    if not objective.loss.conjugate:
        raise ValueError(f"an L1 penalty needs the conjugate of the {objective.loss.name} loss, for the duality gap")
    solver, small = ProximalSolver(objective, rows, task.start), pass_work(rows.outline, rows.outputs) <= FREE_WORK
    history: list[float] = []
    solver.measure()
    best, idle = np.inf, 0
    while True:
        if solver.value > solver.bound:
            solver.step()
            solver.measure()
        history.append(solver.value * objective.scale)
        gap = max(0.0, 1 - solver.bound / solver.value) if solver.value > 0 else 0.0
        best, idle = (gap, 0) if gap < best else (best, idle + 1)
        target = min(task.tol, EXACT) if small and len(history) < CHEAP_PASSES and not idle else task.tol
        if (
            watcher.record(history[-1:], solver.weights)
            or gap <= target
            or idle > PATIENCE
            or len(history) >= task.limit
        ):
            return Solution(*solver.weights(), gap, gap <= max(task.tol, EXACT), "proximal", history)

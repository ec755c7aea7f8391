"""A working set: the features that have a weight and those that most want one, and a quadratic problem on them.

The problem is solved from the columns until that has cost as much as their Gram matrix will, and then from the matrix.
Costs are counted in the entries that a sweep would visit in the same time.
"""

from threading import Event

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Features, Floats, Indices, Vector
from torchgd.matrix.compiled import Matrix, add_rows, as_matrix, score_rows
from torchgd.matrix.design import Design
from torchgd.matrix.gram import FLOAT32_WORK, Augmented, about_mean, transposed
from torchgd.runtime.parallel import kept, side_by_side
from torchgd.solvers.l1.active_set import MOST_SWEEPS, ActiveSet
from torchgd.solvers.l1.coordinates import Descent, Quadratic, centred_sums, moments_under
from torchgd.solvers.l1.optimality import Terms

FIRST_FEATURES = 100  # in a working set, which may then double at each iteration
LARGEST_GRAM = 4096  # features. With its factor it takes 256 MiB, for each thread
FEWEST_SWEEPS = 12  # what coordinate descent costs at best, with the copy of the columns
SWEEP_OVERHEAD = 20_000  # Python's part in each sweep
PRODUCT_BYTES = 64  # a matrix product multiplies so many bytes while a sweep visits one entry
FLOAT32_DAMPING = 1e-5  # this share of the diagonal outweighs the rounding of float32 products


def choose_features(w: Vector, gradient: Vector, penalty: Terms, least: float) -> tuple[Indices, bool]:
    """The support, and as many more of those whose gradient exceeds `least`, largest first.

    Also says whether they include every feature whose gradient exceeds the L1 penalty.
    """
    chosen = w != 0
    magnitudes = -gradient if penalty.positive else np.abs(gradient)
    candidates = np.flatnonzero((magnitudes > least) & ~chosen)
    room = max(FIRST_FEATURES, np.count_nonzero(chosen))
    has_all = True
    if len(candidates) > room:
        order = np.argpartition(-magnitudes[candidates], room)
        has_all = bool(magnitudes[candidates[order[room]]] <= penalty.l1)
        candidates = candidates[order[:room]]
    chosen[candidates] = True
    return np.flatnonzero(chosen), has_all


def _dense_scores(X: Floats, w: Vector) -> Vector:
    if X.dtype == np.float64:
        return w @ X.T
    matrix, scores = as_matrix(X), np.empty((len(w), len(X)))
    for own, result in zip(w, scores, strict=True):
        score_rows(matrix, own, 0.0, result, 0)
    return scores


def _row_sums(X: Matrix, factors: Vector) -> Vector:
    sums = np.zeros((len(factors), X.features))

    def add(k: int, cancelled: Event) -> None:
        add_rows(X, factors[k], sums[k])

    side_by_side(add, range(len(factors)), len(factors) * len(X.values) / X.itemsize)
    return sums


class Columns:
    """The columns of a `Design`, from which working sets are drawn.

    Products are in float64, with a row of the argument and of the result for each of several vectors.
    """

    def __init__(self, design: Design) -> None:
        self.centre = design.centre
        self.intercept = design.intercept
        self.lengths = np.sqrt(design.rows * (design.variance + design.mean**2))
        self._by_row = design.matrix
        self._is_sparse = scipy.sparse.issparse(design.X)
        self._X = design.by_column if self._is_sparse else design.X
        if self._is_sparse:
            self._by_column = as_matrix(self._X.T)

    def take(self, chosen: Indices) -> Features:
        """As an array, or a CSC matrix."""
        if len(chosen) == self._X.shape[1]:
            return self._X
        return self._X[:, chosen] if self._is_sparse else self._X.take(chosen, axis=1)

    def products(self, factors: Vector) -> Vector:
        """factors·X"""
        if self._by_row.dense and self._X.dtype == np.float64:
            return factors @ self._X
        return _row_sums(self._by_row, factors)

    def scores(self, w: Vector) -> Vector:
        """w·Xᵀ"""
        if not w.any():
            return np.zeros((len(w), self._X.shape[0]))
        return _row_sums(self._by_column, w) if self._is_sparse else _dense_scores(self._X, w)


class WorkingSet:
    """The quadratic ½ Σ hᵢ((xᵢ − μ)·d)² in a step d of some features' weights, where μ is the rows' mean under h.

    Args:
        sweeps: how many coordinate descent is likely to need, as the last working set found.

    Attributes:
        mean: μ; zero without a bias.
    """

    mean: Vector

    def __init__(self, columns: Columns, chosen: Indices, curvatures: Vector, sweeps: float) -> None:
        self._X = columns.take(chosen)
        self._is_sparse = scipy.sparse.issparse(self._X)
        self._centre = columns.centre[chosen]
        self._intercept = columns.intercept
        self._curvatures = curvatures
        self._active_set: ActiveSet | None = None
        self._sweeps_left = self._gram_cost()
        self.sweeps = sweeps
        if self._sweeps_left <= max(sweeps, FEWEST_SWEEPS):
            self._use_gram()
        else:
            self._use_columns()

    def _gram_cost(self) -> float:
        """Of the matrix and its factor, in sweeps."""
        (rows, features), entries = self._X.shape, self._X.size
        if features > LARGEST_GRAM:
            return np.inf
        if self._is_sparse:
            products = 2 * entries**2 / rows + 2 * features**2
        else:
            products = entries * features / 2 * self._X.itemsize / PRODUCT_BYTES
        return (products + min(rows, features) ** 3 / 16) / (entries + SWEEP_OVERHEAD)

    def _use_gram(self) -> None:
        X, h = self._X, self._curvatures
        if self._is_sparse:
            weighted = scipy.sparse.csc_array((X.data * h[X.indices], X.indices, X.indptr), X.shape)
            gram = (weighted.T @ X).toarray()
            self.mean, _ = centred_sums(X.T @ h, gram.diagonal(), h, self._intercept)
            gram -= np.outer(h.sum() * self.mean, self.mean)
        else:
            dtype = X.dtype if X.size * X.shape[1] > FLOAT32_WORK else np.dtype(float)
            rows = Augmented(X, np.empty((len(h), 0)), None if (h == 1).all() else h, self._centre, np.empty(0))
            gram, mean = about_mean(rows.gram(dtype), self._intercept)
            self.mean = self._centre + mean
            if dtype == np.float32:
                gram[np.diag_indices(len(gram))] *= 1 + FLOAT32_DAMPING
        self._active_set = ActiveSet(gram)

    @kept
    def _by_column(self) -> Matrix:
        return as_matrix(self._X.T if self._is_sparse else transposed(self._X))

    def _use_columns(self) -> None:
        X, h = self._X, self._curvatures
        if self._is_sparse:
            sums, squares = np.empty((2, X.shape[1]))
            score_rows(self._by_column, h, 0.0, sums, 0)
            score_rows(as_matrix(X.T.power(2, dtype=float)), h, 0.0, squares, 0)
            self.mean, self._diagonal = centred_sums(sums, squares, h, self._intercept)
        else:
            self.mean, self._diagonal = moments_under(as_matrix(X), h, self._intercept)

    def scores(self, w: Vector) -> Vector:
        """As `Columns.scores`."""
        return _row_sums(self._by_column, w) if self._is_sparse else _dense_scores(self._X, w)

    def minimise(
        self, w: Vector, gradient: Vector, loss: float, penalty: Terms, tolerance: float, share: float = 0.0
    ) -> float:
        """As `ActiveSet.minimise`."""
        if self._active_set is None:
            model = Quadratic(self._by_column, self._curvatures, self.mean, self._diagonal, gradient)
            descent = Descent(model, w, loss, penalty)
            is_done = descent.run(tolerance, share, min(self._sweeps_left, MOST_SWEEPS))
            gradient[:], loss = descent.gradient_and_loss()
            self._sweeps_left -= descent.sweeps
            self.sweeps = descent.sweeps
            if is_done or self._sweeps_left > 0:
                return loss
            self.sweeps = 4 * self._gram_cost()  # they were far from enough, and the next set will be harder
            self._use_gram()
        assert self._active_set
        return self._active_set.minimise(w, gradient, loss, penalty, tolerance, share)

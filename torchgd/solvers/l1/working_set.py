"""A working set: the features that have a weight and those that most want one, and a quadratic problem on them.

The problem is solved from the columns until that has cost as much as their Gram matrix will, and then from the matrix.
Costs are counted in the entries that a sweep would visit in the same time.
"""

from threading import Event

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Features, Floats, Indices, Vector
from torchgd.matrix.compiled import Matrix, add_rows, as_matrix, score_rows, sparse_outer_products
from torchgd.matrix.design import Design
from torchgd.matrix.gram import Augmented, about_mean, origin_of, thin_product, transposed
from torchgd.matrix.products import times, transpose_times
from torchgd.runtime.parallel import kept, side_by_side
from torchgd.solvers.l1.active_set import MOST_SWEEPS, ActiveSet
from torchgd.solvers.l1.coordinates import Descent, Quadratic, centred_sums, moments_under
from torchgd.solvers.l1.optimality import Iterates, PathGoal, Terms

FIRST_FEATURES = 100  # in a working set, which may then double at each iteration
ROWS_PER_FEATURE = 16  # with so many, a working set takes all the features that want a weight
LARGEST_GRAM = 4096  # features. With its factor it takes 256 MiB, for each thread
FEWEST_SWEEPS = 30  # what coordinate descent costs on independent columns, with their copy
SWEEP_OVERHEAD = 20_000  # Python's part in each sweep
SPARSE_COPY = 8  # what it costs to turn an entry of sparse columns into one of rows
PRODUCT_BYTES = 64  # a matrix product multiplies so many bytes while a sweep visits one entry
FLOAT32_WORK = 1 << 26  # multiply-adds above which float32 data has float32 products. The next step makes up for them
FLOAT32_DAMPING = 1e-5  # this share of the diagonal outweighs the rounding of float32 products


def choose_features(w: Vector, gradient: Vector, penalty: Terms, least: float, rows: int) -> tuple[Indices, bool]:
    """The support, and some more of the features whose gradient exceeds `least`, largest first.

    Also says whether they include every feature whose gradient exceeds the L1 penalty. Those may double the support,
    or more where the rows are so many that the weights are likely to be needed and easy to find.
    """
    chosen = w != 0
    support = int(np.count_nonzero(chosen))
    magnitudes = -gradient if penalty.positive else np.abs(gradient)
    magnitudes[chosen] = 0
    violators = int(np.count_nonzero(magnitudes > penalty.l1))
    most = max(support, rows // ROWS_PER_FEATURE) if support else 0
    room = max(FIRST_FEATURES, support // 2, min(violators, most))
    candidates = np.flatnonzero(magnitudes > least)
    if len(candidates) > room:
        candidates = candidates[np.argpartition(-magnitudes[candidates], room)[:room]]
    chosen[candidates] = True
    if len(w) <= rows and 4 * (support + len(candidates)) > 3 * len(w):  # the rest cost less than a copy without them
        return np.arange(len(w)), True
    return np.flatnonzero(chosen), violators <= room


def _dense_scores(X: Floats, w: Vector) -> Vector:
    if X.dtype == np.float64:
        return thin_product(w, X.T)
    matrix = as_matrix(X)
    return np.array([times(matrix, own) for own in w])


def _row_sums(X: Matrix, factors: Vector) -> Vector:
    """factors·X, for a row of factors that are mostly zeros."""
    sums = np.zeros((len(factors), X.features))

    def add(k: int, cancelled: Event) -> None:
        add_rows(X, factors[k], sums[k])

    side_by_side(add, range(len(factors)), len(factors) * len(X.values) / X.itemsize)
    return sums


def _sparse_gram(X: Features, h: Vector, intercept: bool) -> tuple[Vector, Vector]:
    """Σ hᵢ(xᵢ − μ)(xᵢ − μ)ᵀ and μ, from a CSC matrix."""
    sums = X.T @ h
    mean = sums / h.sum() if intercept and h.any() else np.zeros(len(sums))
    return sparse_outer_products(X.tocsr(), h) - np.outer(sums, mean), mean


class Columns:
    """The columns of a `Design`, from which working sets are drawn.

    Products are in float64, with a row of the argument and of the result for each of several vectors.
    """

    def __init__(self, design: Design) -> None:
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
        if self._by_row.dense and self._X.dtype == np.float64 and len(factors) > 1:
            return thin_product(factors, self._X)
        return np.array([transpose_times(self._by_row, own) for own in factors])

    def scores(self, w: Vector) -> Vector:
        """w·Xᵀ"""
        if not w.any():
            return np.zeros((len(w), self._X.shape[0]))
        return _row_sums(self._by_column, w) if self._is_sparse else _dense_scores(self._X, w)


class WorkingSet:
    """The quadratic ½ Σ hᵢ((xᵢ − μ)·d)² in a step d of some features' weights, where μ is the rows' mean under h.

    Args:
        sweeps: how many coordinate descent is likely to need, as the last working set found.
        room: the most features that `extend` may bring it to.

    Attributes:
        mean: μ; zero without a bias.
    """

    mean: Vector

    def __init__(self, columns: Columns, features: Indices, curvatures: Vector, sweeps: float, room: int = 0) -> None:
        self.features = features
        self.sweeps = sweeps
        self._columns = columns
        self._curvatures = curvatures
        self._room = min(room, LARGEST_GRAM, len(columns.lengths))
        self._X = columns.take(features)
        self._is_sparse = scipy.sparse.issparse(self._X)
        self._intercept = columns.intercept
        self._active_set: ActiveSet | None = None
        self._sweeps_left = self._gram_cost()
        if self._sweeps_left <= max(sweeps, FEWEST_SWEEPS):
            self._use_gram()
        else:
            self._use_columns()

    def extend(self, features: Indices) -> bool:
        """Add those of the features that it lacks, if it has a Gram matrix with room, and they are few."""
        is_member = np.zeros(len(self._columns.lengths), bool)
        is_member[self.features] = True
        new = features[~is_member[features]]
        if not len(new):
            return True
        total, h = len(self.features) + len(new), self._curvatures
        if self._is_sparse or not self._active_set or total > self._room or len(new) > total / 4:
            return False
        added = self._dense_columns[len(self.features) : total]
        added[:] = self._columns.take(new).T
        mean = added @ h / h.sum() if self._intercept else np.zeros(len(new))
        self._X = self._dense_columns[:total].T
        self._active_set.extend(((added - mean[:, None]) * h) @ self._X)
        self.features = np.concatenate([self.features, new])
        self.mean = np.concatenate([self.mean, mean])
        return True

    @kept
    def _dense_columns(self) -> Vector:
        """As rows, with room for more."""
        columns = np.empty((self._room, len(self._X)))
        columns[: self._X.shape[1]] = self._X.T
        return columns

    def _gram_cost(self) -> float:
        """Of the matrix and its factor, in sweeps."""
        (rows, features), entries = self._X.shape, self._X.size
        if features > LARGEST_GRAM:
            return np.inf
        if self._is_sparse:
            products = entries**2 / rows + SPARSE_COPY * (entries + features**2)
        else:
            products = entries * features / 2 * self._X.itemsize / PRODUCT_BYTES
        return (products + min(rows, features) ** 3 / 16) / (entries + SWEEP_OVERHEAD)

    def _use_gram(self) -> None:
        X, h = self._X, self._curvatures
        if self._is_sparse:
            gram, self.mean = _sparse_gram(X, h, self._intercept)
            self._active_set = ActiveSet(gram)
            return
        origin = origin_of(X, None) if self._intercept else np.zeros(X.shape[1], X.dtype)
        dtype = X.dtype if X.size * X.shape[1] > FLOAT32_WORK else np.dtype(float)
        rows = Augmented(X, np.empty((len(h), 0)), None if (h == 1).all() else h, origin, np.empty(0))
        gram, mean = about_mean(rows.gram(dtype), self._intercept)
        self.mean = origin + mean
        if dtype == np.float32:
            gram[np.diag_indices(len(gram))] *= 1 + FLOAT32_DAMPING
        self._active_set = ActiveSet(gram, self._room)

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

    def minimise(self, w: Vector, gradient: Vector, loss: float, goal: PathGoal) -> Iterates:
        """As `ActiveSet.minimise`."""
        parts: list[Iterates] = []
        while self._active_set is None and len(parts) < len(goal.strengths):
            strength, tolerance = goal.strengths[len(parts)], goal.tolerances[len(parts)]
            penalty = goal.penalty.times(strength)
            model = Quadratic(self._by_column, self._curvatures, self.mean, self._diagonal, gradient)
            descent = Descent(model, w := w.copy(), loss, penalty)
            is_done = descent.run(tolerance, goal.share, min(self._sweeps_left, MOST_SWEEPS))
            gradient, loss = descent.gradient_and_loss()
            self._sweeps_left -= descent.sweeps
            self.sweeps = descent.sweeps
            if is_done or self._sweeps_left > 0:
                parts.append(Iterates(w[None], gradient[None], np.array([loss])))
            else:
                self.sweeps = 4 * self._gram_cost()  # they were far from enough, and the next set will be harder
                self._use_gram()
        if self._active_set:
            rest = goal._replace(strengths=goal.strengths[len(parts) :], tolerances=goal.tolerances[len(parts) :])
            parts.append(self._active_set.minimise(w, gradient, loss, rest))
        return parts[0] if len(parts) == 1 else Iterates(*map(np.concatenate, zip(*parts, strict=True)))

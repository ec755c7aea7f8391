"""Coordinates in which gradient descent does well: each column centred and of about unit size."""

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from torchgd.matrix.arrays import Features, Floats, Vector, require_finite, stored_values

LARGEST_ENTRY = 8.0  # after scaling: dividing a rare feature by its deviation alone would make a few rows very long
BLOCK_ELEMENTS = 1 << 18


class Scaling:
    """x → (x − centre)/scale. `observe` keeps running totals of rows, and `adapt` sets the two from those.

    Until then it changes nothing.
    """

    def __init__(self, features: int, centred: bool) -> None:
        self.centre: Floats = np.zeros(features)
        self.scale: Floats = np.ones(features)
        self.rows = 0
        self._adapted_rows = 0
        self._centred = np.full(features, centred)
        self._mean: Vector = np.zeros(features)
        self._squares: Vector = np.zeros(features)  # summed, about that mean
        self._lowest = np.full(features, np.inf)
        self._highest = np.full(features, -np.inf)

    def observe(self, X: Features) -> None:
        """No array is changed in place, as those of an estimator that was loaded through a memory map are read-only."""
        require_finite(np.square(stored_values(X).sum(dtype=float)), stored_values(X))
        if scipy.sparse.issparse(X):
            self._observe_sparse(X)
            return
        for block in np.array_split(X, min(len(X), 1 + X.size // BLOCK_ELEMENTS)):
            mean = block.mean(0, dtype=float)
            self._add(len(block), mean, np.square(block - mean).sum(0), block.min(0), block.max(0))

    def _observe_sparse(self, X: Features) -> None:
        rows, features = X.shape
        counts = np.bincount(X.indices, minlength=features)
        mean = np.bincount(X.indices, X.data, features) / rows
        squares = np.bincount(X.indices, (X.data - mean[X.indices]) ** 2, features) + (rows - counts) * mean**2
        self._centred = self._centred & (counts == rows)  # moving any other column would fill in its zeros
        self._add(rows, mean, squares, np.ravel(X.min(0).toarray()), np.ravel(X.max(0).toarray()))

    def _add(self, rows: int, mean: Vector, squares: Vector, lowest: Floats, highest: Floats) -> None:
        """Merge some more rows' mean, and their squares about it, with the totals (Chan, Golub and LeVeque, 1979)."""
        share = rows / (self.rows + rows)
        self._squares = self._squares + (squares + (mean - self._mean) ** 2 * self.rows * share)
        self._mean = self._mean + (mean - self._mean) * share
        self._lowest = np.minimum(self._lowest, lowest)
        self._highest = np.maximum(self._highest, highest)
        self.rows += rows

    def variances(self) -> Vector:
        return self._squares / self.rows

    def mean_squares(self) -> Vector:
        """Of each column about the centre, before it is scaled."""
        return self.variances() + (self._mean - self.centre) ** 2

    def _reach(self) -> Vector:
        """How far from the centre each column has been."""
        return np.maximum(self._highest - self.centre, self.centre - self._lowest)

    def adapt(self, decay: float = 0.0, dtype: DTypeLike = float) -> None:
        """`decay` is a penalty's curvature. It is counted with the column's own, to keep the scaled decay at most 1."""
        if not self.rows:
            return
        self._adapted_rows = self.rows
        self.centre = np.where(self._centred, self._mean, 0).astype(dtype)
        reach = self._reach()
        scale = np.sqrt(np.maximum(self.mean_squares(), (reach / LARGEST_ENTRY) ** 2) + decay)
        varies = reach > 1e-12 * np.abs(self.centre)
        usual = np.median(scale[varies]) if varies.any() else max(1.0, decay**0.5)
        self.scale = np.where(varies, scale, np.maximum(usual, np.abs(self.centre))).astype(dtype)

    @property
    def is_outgrown(self) -> bool:
        """Whether the rows have doubled since it was adapted, or some no longer fit."""
        has_doubled = self.rows >= max(1, 2 * self._adapted_rows)
        has_large_entries = (self._reach() > 2 * LARGEST_ENTRY * self.scale).any()
        moves_sparse_column = self.centre[~self._centred].any()
        return bool(has_doubled or has_large_entries or moves_sparse_column)

    def __call__(self, X: Features) -> Features:
        if scipy.sparse.issparse(X):
            values = (X.data - self.centre[X.indices]) / self.scale[X.indices]
            return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
        scaled = X - self.centre
        scaled /= self.scale
        return scaled

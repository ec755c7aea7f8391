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
        self.rows, self._adapted_rows, self._centred = 0, 0, np.full(features, centred)
        self._mean, self._squares = np.zeros((2, features))
        self._lowest, self._highest = np.full(features, np.inf), np.full(features, -np.inf)

    def observe(self, X: Features) -> None:
        sparse = scipy.sparse.issparse(X)
        require_finite(np.square(stored_values(X).sum(dtype=float)), stored_values(X))
        blocks: list[Features] = [X] if sparse else np.array_split(X, min(len(X), 1 + X.size // BLOCK_ELEMENTS))
        for block in blocks:
            rows, features = block.shape
            if sparse:
                counts = np.bincount(block.indices, minlength=features)
                mean = np.bincount(block.indices, block.data, features) / rows
                squares = np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, features)
                squares = squares + (rows - counts) * mean**2
                lowest, highest = (np.ravel(extreme(0).toarray()) for extreme in (block.min, block.max))
                self._centred &= counts == rows  # moving any other column would fill in its zeros
            else:
                mean, lowest, highest = block.mean(0, dtype=float), block.min(0), block.max(0)
                squares = np.square(block - mean).sum(0)
            share = rows / (self.rows + rows)
            self._squares += squares + (mean - self._mean) ** 2 * self.rows * share
            self._mean, self.rows = self._mean + (mean - self._mean) * share, self.rows + rows
            self._lowest, self._highest = np.minimum(self._lowest, lowest), np.maximum(self._highest, highest)

    def mean_squares(self) -> Vector:
        """Of each column about the centre, before it is scaled."""
        return self._squares / self.rows + (self._mean - self.centre) ** 2

    def _reach(self) -> Vector:
        """How far from the centre each column has been."""
        return np.maximum(self._highest - self.centre, self.centre - self._lowest)

    def adapt(self, decay: float = 0.0, dtype: DTypeLike = float) -> None:
        """`decay` is a penalty's curvature. It is counted with the column's own, to keep the scaled decay at most 1."""
        if not self.rows:
            return
        self._adapted_rows, self.centre = self.rows, (self._mean * self._centred).astype(dtype)
        reach = self._reach()
        scale = np.sqrt(np.maximum(self.mean_squares(), (reach / LARGEST_ENTRY) ** 2) + decay)
        varies = reach > 1e-12 * np.abs(self.centre)
        usual = np.median(scale[varies]) if varies.any() else max(1.0, decay**0.5)
        self.scale = np.where(varies, scale, np.maximum(usual, np.abs(self.centre))).astype(dtype)

    @property
    def is_outgrown(self) -> bool:
        """Whether the rows have doubled since it was adapted, or some no longer fit."""
        too_far = self._reach() > 2 * LARGEST_ENTRY * self.scale
        return bool(self.rows >= max(1, 2 * self._adapted_rows) or too_far.any() or self.centre[~self._centred].any())

    def __call__(self, X: Features) -> Features:
        if scipy.sparse.issparse(X):
            values = (X.data - self.centre[X.indices]) / self.scale[X.indices]
            return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
        scaled = X - self.centre
        scaled /= self.scale
        return scaled

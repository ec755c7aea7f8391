"""Coordinates in which gradient descent does well: each column centred and of about unit size."""

from typing import Any

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Features, Vector, require_finite, stored_values

LARGEST_ENTRY = 8.0  # after scaling: dividing a rare feature by its deviation alone would make a few rows very long
BLOCK_ELEMENTS = 1 << 18


class ColumnFacts:
    """Running totals over the rows seen so far."""

    def __init__(self, features: int, centred: bool) -> None:
        self.rows, self.centred = 0, np.full(features, centred)
        self.mean, self._squares = np.zeros((2, features))
        self._lowest, self._highest = np.full(features, np.inf), np.full(features, -np.inf)

    def add(self, X: Features) -> None:
        sparse = scipy.sparse.issparse(X)
        require_finite(np.square(stored_values(X).sum(dtype=float)), stored_values(X))
        blocks: Any = [X] if sparse else np.array_split(X, min(len(X), 1 + X.size // BLOCK_ELEMENTS))
        for block in blocks:
            rows, features = block.shape
            if sparse:
                counts = np.bincount(block.indices, minlength=features)
                mean = np.bincount(block.indices, block.data, features) / rows
                squares = np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, features)
                squares = squares + (rows - counts) * mean**2
                lowest, highest = (np.ravel(extreme(0).toarray()) for extreme in (block.min, block.max))
                self.centred &= counts == rows  # moving any other column would fill in its zeros
            else:
                mean, lowest, highest = block.mean(0, dtype=float), block.min(0), block.max(0)
                squares = np.square(block - mean).sum(0)
            share = rows / (self.rows + rows)
            self._squares += squares + (mean - self.mean) ** 2 * self.rows * share
            self.mean, self.rows = self.mean + (mean - self.mean) * share, self.rows + rows
            self._lowest, self._highest = np.minimum(self._lowest, lowest), np.maximum(self._highest, highest)

    def mean_squares(self, centre: Vector) -> Vector:
        return self._squares / self.rows + (self.mean - centre) ** 2

    def reach(self, centre: Vector) -> Vector:
        """How far from the centre each column has been."""
        return np.maximum(self._highest - centre, centre - self._lowest)


class Scaling:
    """x → (x − centre)/scale.

    Args:
        decay: a penalty's curvature, which is counted with the column's own to keep the scaled decay at most 1.
    """

    def __init__(self, facts: ColumnFacts, decay: float, dtype: Any) -> None:
        self._rows, self.centre = facts.rows, (facts.mean * facts.centred).astype(dtype)
        reach = facts.reach(self.centre)
        scale = np.sqrt(np.maximum(facts.mean_squares(self.centre), (reach / LARGEST_ENTRY) ** 2) + decay)
        varies = reach > 1e-12 * np.abs(self.centre)
        usual = np.median(scale[varies]) if varies.any() else max(1.0, decay**0.5)
        self.scale = np.where(varies, scale, np.maximum(usual, np.abs(self.centre))).astype(dtype)

    def is_outgrown(self, facts: ColumnFacts) -> bool:
        """Whether the rows have doubled since, or some no longer fit."""
        too_far = facts.reach(self.centre) > 2 * LARGEST_ENTRY * self.scale
        return facts.rows >= 2 * self._rows or bool(too_far.any() or self.centre[~facts.centred].any())

    def __call__(self, X: Features) -> Features:
        if scipy.sparse.issparse(X):
            values = (X.data - self.centre[X.indices]) / self.scale[X.indices]
            return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
        scaled = X - self.centre
        scaled /= self.scale
        return scaled

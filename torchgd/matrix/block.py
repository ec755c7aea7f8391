"""A block of rows that one thread takes at a time, and the products with it that every pass is made of."""

from typing import Literal

import numpy as np
import scipy.sparse

from torchgd.formulas.operations import Number
from torchgd.matrix.arrays import Features, Floats, Targets, Vector, signs_of, sparse_view
from torchgd.runtime.parallel import kept

BLOCK_ENTRIES, BLOCK_SCORES = 1 << 20, 1 << 18  # so that a block and its scores stay in cache
FEW_OUTPUTS = 32  # up to here each output's scores lie together, as NumPy is slow to sum along a short axis


class Block:
    """Rows in NumPy or SciPy. `DeviceBlock` does the same on a torch device.

    Scores and whatever is computed from them stay where the block is, until `fetch` brings them back.

    Attributes:
        weights: each row's factor in the loss, or None for 1.
        dtype: of the products.
    """

    def __init__(self, X: Features, y: Targets, weights: Vector | None, outputs: int, dtype: np.dtype) -> None:
        self.X, self.y, self.weights, self.outputs, self.dtype = X, y, weights, outputs, dtype
        self._order: Literal["C", "F"] = "F" if outputs <= FEW_OUTPUTS else "C"

    def __len__(self) -> int:
        return len(self.y)

    def send(self, array: Floats) -> Number:
        return array

    def fetch(self, array: Number) -> Floats:
        return array

    def targets(self) -> Number:
        """(rows, outputs); for classes, ±1."""
        return self._kept_targets if self.outputs <= FEW_OUTPUTS else self._make_targets()

    @kept
    def _kept_targets(self) -> Number:
        return self._make_targets()

    def _make_targets(self) -> Number:
        if self.y.dtype.kind == "f":
            return np.asarray(self.y.reshape(len(self), -1), self.dtype, order=self._order)
        if self.outputs == 1:
            return signs_of(self.y, 0, 1).astype(self.dtype)[:, None]
        signs = np.full((len(self), self.outputs), -1, self.dtype, order=self._order)
        signs[np.arange(len(self)), self.y] = 1
        return signs

    def weighted(self, values: Number) -> Number:
        """Each row of `values` times that row's weight."""
        return values if self.weights is None else values * self.send(self.weights.astype(self.dtype))[:, None]

    def scores(self, weights: Floats, bias: Floats) -> Number:
        """X·weights + bias, for weights (features, outputs)."""
        X = self._X
        if self._by_vectors(X, weights.shape[1]):
            products = (X @ np.ascontiguousarray(weights.T)[:, :, None])[:, :, 0].T
        else:
            products = X @ weights
        return np.add(products, bias, order=self._order, dtype=self.dtype)

    def constant_scores(self, bias: Floats) -> Number:
        """The scores for weights of zero, which need no product."""
        return self.send(np.full((len(self), self.outputs), bias, self.dtype, order=self._order))

    def column_sums(self, factors: Number, squared: bool = False) -> Floats:
        """Xᵀ·factors, for factors (rows, outputs); or the same with the squares of X's entries."""
        X = self._X
        if not scipy.sparse.issparse(X):
            if squared:
                X = np.square(X)
            if self._by_vectors(X, factors.shape[1]):
                return (factors.T[:, None] @ X)[:, 0].T
            return (factors.T @ X).T
        values = np.square(X.data) if squared else X.data
        return sparse_view(scipy.sparse.csc_array, X.shape[::-1], values, X.indices, X.indptr) @ factors

    def column_moments(self, factors: Number) -> tuple[Floats, Floats]:
        """`column_sums`, plain and squared."""
        return self.column_sums(factors), self.column_sums(factors, squared=True)

    @staticmethod
    def _by_vectors(X: Features, outputs: int) -> bool:
        """A matrix product first copies X, which takes longer than a few products with vectors while X is in cache."""
        return isinstance(X, np.ndarray) and 1 < outputs <= 4 and X.size <= 2 * BLOCK_ENTRIES

    def total(self, values: Number) -> Vector:
        """The sum over the rows."""
        return values.sum(0).astype(float)

    def largest(self, values: Number) -> Floats:
        """The maximum over the rows."""
        return values.max(0)

    @property
    def _X(self) -> Features:
        """A wider copy is made for each product. A narrower one is kept, if there are several outputs to repay it."""
        if self.X.dtype.itemsize <= self.dtype.itemsize:
            return self.X.astype(self.dtype, copy=False)
        return self._narrowed if self.outputs > 1 else self.X

    @kept
    def _narrowed(self) -> Features:
        return self.X.astype(self.dtype)

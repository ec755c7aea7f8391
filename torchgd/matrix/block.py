"""A block of rows that one thread takes at a time, and the products with it that every pass is made of."""

from typing import Literal

import numpy as np
import scipy.sparse

from torchgd.formulas.operations import Number
from torchgd.matrix.arrays import Features, Floats, Targets, Vector, sparse_view
from torchgd.runtime.parallel import kept

# In float32 a block's entries take 4 MiB, about a core's share of the last cache, and so do its scores together with
# the three arrays that a pass makes of them.
BLOCK_ENTRIES = 1 << 20
BLOCK_SCORES = BLOCK_ENTRIES // 4
# Up to here each output's scores lie together. NumPy starts a loop for each row of an array, which takes about as long
# as adding this many numbers.
FEW_OUTPUTS = 32


class Block:
    """Rows in NumPy or SciPy. `DeviceBlock` does the same on a torch device.

    Scores and whatever is computed from them stay where the block is, until `fetch` brings them back.

    Attributes:
        weights: each row's factor in the loss, or None for 1.
        dtype: of the products.
    """

    def __init__(self, X: Features, y: Targets, weights: Vector | None, outputs: int, dtype: np.dtype) -> None:
        self.X = X
        self.y = y
        self.weights = weights
        self.outputs = outputs
        self.dtype = dtype
        self._order: Literal["C", "F"] = "F" if outputs <= FEW_OUTPUTS else "C"

    def __len__(self) -> int:
        return len(self.y)

    def send(self, array: Floats) -> Number:
        """To where the block is."""
        return array

    def fetch(self, array: Number) -> Floats:
        """Back to NumPy."""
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
            return ((self.y == 1).astype(self.dtype) * 2 - 1)[:, None]
        signs = np.full((len(self), self.outputs), -1, self.dtype, order=self._order)
        signs[np.arange(len(self)), self.y] = 1
        return signs

    def weighted(self, values: Number) -> Number:
        """Each row of `values` times that row's weight."""
        if self.weights is None:
            return values
        return values * self.send(self.weights.astype(self.dtype))[:, None]

    def scores(self, weights: Floats, bias: Floats) -> Number:
        """X·weights + bias, for weights (features, outputs)."""
        X = self._X
        if self._by_vectors(X, weights.shape[1]):
            vectors = np.ascontiguousarray(weights.T)[:, :, None]  # a stack, for which NumPy takes a product each
            products = (X @ vectors)[:, :, 0].T
        else:
            products = X @ weights
        return np.add(products, bias, order=self._order, dtype=self.dtype)

    def constant_scores(self, bias: Floats) -> Number:
        """The scores for weights of zero, which need no product."""
        return self.send(np.full((len(self), self.outputs), bias, self.dtype, order=self._order))

    def column_sums(self, factors: Number, squared: bool = False) -> Floats:
        """Xᵀ·factors, for factors (rows, outputs); or the same with the squares of X's entries."""
        X = self._X
        if scipy.sparse.issparse(X):
            values = np.square(X.data) if squared else X.data
            transposed = sparse_view(scipy.sparse.csc_array, X.shape[::-1], values, X.indices, X.indptr)
            return transposed @ factors
        if squared:
            X = np.square(X)
        if self._by_vectors(X, factors.shape[1]):
            vectors = factors.T[:, None]
            return (vectors @ X)[:, 0].T
        return (factors.T @ X).T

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
        """X for a product. A float64 copy is made each time; a float32 one is kept, if several outputs repay it."""
        if self.X.dtype.itemsize <= self.dtype.itemsize:
            return self.X.astype(self.dtype, copy=False)
        return self._in_float32 if self.outputs > 1 else self.X

    @kept
    def _in_float32(self) -> Features:
        return self.X.astype(self.dtype)

"""The design matrix: the features, prepared once for the compiled solvers, which visit single rows."""

from functools import cached_property

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import (
    Features,
    Indices,
    Vector,
    Weights,
    is_rounding,
    moved,
    offset_for,
    require_finite,
    stored_values,
)
from torchgd.matrix.compiled import as_matrix, score_rows
from torchgd.matrix.products import sums_and_squares


class Design:
    """X without its empty columns, and with those far from zero moved there.

    A bias that is not penalised makes up for any such move, and sums over the moved columns keep their digits.

    Args:
        X: a float32 or float64 array, or a CSR matrix in canonical form. It is not changed.
        intercept: whether the models have a bias. Without one, nothing moves.

    Attributes:
        X, matrix: the prepared features, for SciPy and for compiled loops.
        mean, variance: of each column that is left.
        lengths: each row's squared length.
        entries: the number that a pass visits.
    """

    def __init__(self, X: Features, intercept: bool) -> None:
        self.intercept = intercept
        self.rows, self._all_features = X.shape
        self._kept: Indices | slice = slice(None)
        if scipy.sparse.issparse(X):
            self._measure(self._without_empty_columns(X))
        else:
            self._measure(np.ascontiguousarray(X))

        self._offset = offset_for(self.mean, self.variance, X.dtype, intercept)
        if self._offset.any():
            self._measure(moved(self.X, self._offset))
            self._clear_constant_columns()

    def _without_empty_columns(self, X: Features) -> Features:
        """Only if they are most of the columns, as the others must be numbered afresh."""
        is_used = np.bincount(X.indices, minlength=X.shape[1]) > 0
        if not 0 < np.count_nonzero(is_used) < X.shape[1] / 2:
            return X
        self._kept = np.flatnonzero(is_used)
        new_numbers = np.cumsum(is_used, dtype=np.int32) - 1
        return scipy.sparse.csr_array((X.data, new_numbers[X.indices], X.indptr), (self.rows, len(self._kept)))

    def _clear_constant_columns(self) -> None:
        """Of a moved column whose values differed by rounding alone, only that noise is left."""
        X = self.X
        is_noise = (self._offset != 0) & (self.variance > 0) & is_rounding(self.variance, self._offset, X.dtype)
        if not is_noise.any():
            return
        if scipy.sparse.issparse(X):
            X.data[is_noise[X.indices]] = 0
        else:
            X[:, is_noise] = 0
        self._measure(X)

    def _measure(self, X: Features) -> None:
        """Take X for the prepared features, and set every attribute that follows from it."""
        self.X = X
        self.matrix = as_matrix(X, packed=True)
        self.features = X.shape[1]
        sums, squares, self.lengths = sums_and_squares(self.matrix, np.ones(self.rows))
        require_finite(squares, stored_values(X))
        self.mean = sums / self.rows
        self.variance = np.maximum(squares / self.rows - self.mean**2, 0)
        self.entries = X.size if self.matrix.dense else int(self.matrix.stops.sum() - self.matrix.starts.sum())

    @property
    def centre(self) -> Vector:
        """The point that the bias lets a solver take for the origin."""
        return self.mean if self.intercept else np.zeros(self.features)

    @cached_property
    def spread(self) -> Vector:
        """Each column's mean square about the centre."""
        return self.variance + (self.mean - self.centre) ** 2

    @cached_property
    def along_centre(self) -> Vector:
        """Each row's product with the centre."""
        products = np.empty(self.rows)
        score_rows(self.matrix, self.centre, 0.0, products, 0)
        return products

    @cached_property
    def by_column(self) -> Features:
        """A copy of X in which each column's entries lie together: a CSC matrix, or an array in Fortran's order."""
        return self.X.tocsc() if scipy.sparse.issparse(self.X) else np.asfortranarray(self.X)

    def as_given(self, weights: Vector, biases: Vector) -> Weights:
        """A row of weights and a bias for each output, for the features as they were given."""
        coefficients = np.zeros((self._all_features, len(weights))).T  # the order in which prediction reads them
        coefficients[:, self._kept] = weights
        return coefficients, biases - weights @ self._offset

    def as_prepared(self, coefficients: Vector, intercepts: Vector) -> Weights:
        """The reverse of `as_given`."""
        weights = np.array(coefficients[:, self._kept], order="C")
        return weights, intercepts + weights @ self._offset

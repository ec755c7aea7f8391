"""The features, prepared once for the compiled solvers, which visit single rows."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import (
    Features,
    Vector,
    Weights,
    is_rounding,
    moved,
    offset_for,
    require_finite,
    stored_values,
)
from torchgd.matrix.compiled import as_matrix, column_sums, score_rows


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
    """

    def __init__(self, X: Features, intercept: bool) -> None:
        self.intercept, (self.rows, self._all_features) = intercept, X.shape
        self._kept: Any = slice(None)
        sparse = scipy.sparse.issparse(X)
        if sparse:
            counts = np.bincount(X.indices, minlength=X.shape[1])
            if 0 < 2 * np.count_nonzero(counts) < X.shape[1]:
                self._kept = np.flatnonzero(counts)
                columns = (np.cumsum(counts > 0, dtype=np.int32) - 1)[X.indices]
                X = scipy.sparse.csr_array((X.data, columns, X.indptr), (self.rows, len(self._kept)))
        self._measure(X if sparse else np.ascontiguousarray(X))

        self._offset = offset_for(self.mean, self.variance, X.dtype, intercept)
        far = self._offset != 0
        if far.any():
            self._measure(moved(self.X, self._offset))
        constant = far & (self.variance > 0) & is_rounding(self.variance, self._offset, X.dtype)
        if constant.any():
            stored_values(self.X)[constant[self.X.indices] if sparse else np.s_[:, constant]] = 0
            self._measure(self.X)

    def _measure(self, X: Features) -> None:
        self.X, self.matrix, self.features = X, as_matrix(X, packed=True), X.shape[1]
        sums, squares, self.lengths = np.zeros(self.features), np.zeros(self.features), np.empty(self.rows)
        column_sums(self.matrix, sums, squares, self.lengths)
        require_finite(squares, stored_values(X))
        self.mean = sums / self.rows
        self.variance = np.maximum(squares / self.rows - self.mean**2, 0)
        self.entries = X.size if self.matrix.dense else int(self.matrix.stops.sum() - self.matrix.starts.sum())

    @property
    def centre(self) -> Vector:
        """The point that the bias lets a solver take for the origin."""
        return self.mean * self.intercept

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

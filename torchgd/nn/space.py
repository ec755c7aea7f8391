"""Kernel values between sets of rows, as matrix products in tiles that stay in cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgd.formulas.kernels import Kernel
from torchgd.nn.inputs import csr_matrix, take_rows

TILE = 1024
DENSE_ELEMENTS = 1 << 24  # of sparse rows that are written out in full at a time
FLOAT32_ARGUMENT = 64  # the largest γ‖x‖² whose rounding in float32 leaves a kernel's value five digits


def squared_lengths(X: Tensor) -> Tensor:
    if not X.is_sparse_csr:
        return torch.linalg.vecdot(X, X)
    squares = csr_matrix(X.crow_indices(), X.col_indices(), X.values().square(), X.shape)
    return squares @ squares.values().new_ones(X.shape[1])


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def dense_chunks(X: Tensor) -> Iterator[Tensor]:
    return (take_rows(X, rows).to_dense() for rows in _slices(len(X), max(1, (1 << 20) // X.shape[1])))


def scale_gamma(X: Tensor, weights: Tensor | None = None) -> float:
    """1/(features · the variance of all X's elements), which is scikit-learn's "scale"."""
    shares = torch.ones(len(X), dtype=torch.float64, device=X.device) if weights is None else weights
    shares, origin = shares / (shares.sum() * X.shape[1]), 0.0
    if X.is_sparse_csr and X.values().numel() < X.numel():
        X = X.double()
        sums, squares = X @ shares.new_ones(X.shape[1]), squared_lengths(X)
    else:
        origin = float(next(dense_chunks(X))[0].double().mean())  # keeps the squares from cancelling
        parts = [((moved := chunk.double() - origin).sum(1), squared_lengths(moved)) for chunk in dense_chunks(X)]
        sums, squares = map(torch.cat, zip(*parts, strict=True))
    variance = float(shares @ squares - (shares @ sums) ** 2)
    return 1 / (X.shape[1] * variance) if variance > 0 else 1.0


@dataclass(frozen=True)
class Points:
    """Rows that a `Space` has prepared, and their squared lengths."""

    rows: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __getitem__(self, rows: Any) -> "Points":
        rows = rows if isinstance(rows, slice) else torch.as_tensor(rows, device=self.lengths.device)
        return Points(take_rows(self.rows, rows), self.lengths[rows])


class Space:
    """A kernel, set up for products with some reference rows.

    Distances do not change when all rows move together, so for the RBF kernel the reference rows' mean becomes the
    origin, before any cast to float32.

    Args:
        dtype: of the kernel's values. float32 gives way to float64 where it would lose too many digits.

    Attributes:
        reference: those rows, prepared.
    """

    def __init__(self, kernel: Kernel, reference: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.kernel, self.dtype, self.device = kernel, dtype, device
        entries = reference.values().numel() if reference.is_sparse_csr else reference.numel()
        self._sparse = reference.numel() > max(20 * entries, DENSE_ELEMENTS // 16)
        self._origin: Tensor | None = None
        if kernel.name == "rbf" and not self._sparse:
            mean = sum(chunk.sum(0, dtype=torch.float64) for chunk in dense_chunks(reference)) / len(reference)
            self._origin = torch.as_tensor(mean).to(reference.dtype)
        self.reference = self.points(reference)
        if dtype == torch.float32 and not kernel.gamma * float(self.reference.lengths.max()) <= FLOAT32_ARGUMENT:
            self.dtype = torch.float64
            self.reference = self.points(reference)

    def points(self, X: Tensor) -> Points:
        if self._sparse:
            rows = (X if X.is_sparse_csr else X.to_sparse_csr()).to(self.device, self.dtype)
        else:
            rows, done = torch.empty(X.shape, dtype=self.dtype, device=self.device), 0
            for chunk in dense_chunks(X):
                chunk = chunk.to(torch.promote_types(chunk.dtype, self.dtype))
                rows[done : done + len(chunk)] = (
                    chunk if self._origin is None else chunk - self._origin.to(chunk.device)
                )
                done += len(chunk)
        return Points(rows, squared_lengths(rows))

    def diagonal(self, points: Points) -> Tensor:
        """K(x, x) for each row."""
        return self.kernel(points.lengths.clone(), points.lengths, points.lengths)

    def _tiles(self, left: Points, right: Points) -> Iterator[tuple[slice, slice, Tensor]]:
        # A sparse product is quickest with one side dense.
        height = max(1, min(TILE // 4, DENSE_ELEMENTS // left.rows.shape[1])) if self._sparse else TILE
        width = TILE * TILE // max(1, min(height, len(left)))
        pieces = [(columns, right[columns]) for columns in _slices(len(right), width)]
        for rows in _slices(len(left), height):
            own = left[rows]
            across = own.rows.to_dense().T.contiguous() if self._sparse else own.rows
            for columns, other in pieces:
                product = (other.rows @ across).T if self._sparse else across @ other.rows.T
                yield rows, columns, self.kernel(product, own.lengths[:, None], other.lengths)

    def matrix(self, left: Points, right: Points, out: Tensor | None = None) -> Tensor:
        """K(x, x′) for each x on the left and x′ on the right."""
        out = left.lengths.new_empty(len(left), len(right)) if out is None else out
        for rows, columns, tile in self._tiles(left, right):
            out[rows, columns] = tile
        return out

    def expand(self, left: Points, right: Points, coefficients: Tensor) -> Tensor:
        """That matrix times coefficients of shape (right, outputs), in float64, without ever holding it."""
        sums = torch.zeros(len(left), coefficients.shape[1], dtype=torch.float64, device=self.device)
        coefficients = coefficients.to(self.device, self.dtype)
        for rows, columns, tile in self._tiles(left, right):
            sums[rows] += tile @ coefficients[columns]
        return sums

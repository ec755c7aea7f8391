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
SKETCH_ROWS, SKETCH_FEATURES = 16384, 256  # below either, finding a sketch costs more than it saves
SKETCH_LOSS = 0.06  # the share of the rows' squared length that a sketch may leave out
FLOAT32_ARGUMENT = 128  # the largest a·‖x‖² whose rounding in float32 leaves a kernel's value five digits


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
    """Rows that a `Space` has prepared, and their squared lengths. Dense rows end in 1 and that length."""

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
    origin, before any cast to float32. Sparse rows move only in the columns that have no zeros to fill in.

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
        self._kept: Any = slice(None)
        if not self._sparse:
            facts = [
                (chunk.sum(0, dtype=torch.float64), chunk.amin(0), chunk.amax(0)) for chunk in dense_chunks(reference)
            ]
            sums, lowest, highest = map(torch.stack, zip(*facts, strict=True))
            if kernel.name == "rbf":
                self._origin = (sums.sum(0) / len(reference)).to(reference.dtype).clamp(lowest.amin(0), highest.amax(0))
            # A column that is zero in every reference row adds nothing to any product.
            used = (torch.cat([lowest, highest]) != (0 if self._origin is None else self._origin)).any(0)
            self._kept = self._kept if used.all() else used.nonzero()[:, 0]
        elif kernel.name == "rbf":
            reference = reference.to_sparse_csr()
            columns = reference.col_indices()
            if (full := columns.bincount(minlength=reference.shape[1]) == len(reference)).any():
                self._origin = columns.bincount(reference.values().double(), len(full)) * full / len(reference)
        self.reference = self.points(reference)
        if dtype == torch.float32 and not kernel.terms[0] * float(self.reference.lengths.max()) <= FLOAT32_ARGUMENT:
            self.dtype = torch.float64
            self.reference = self.points(reference)

    def points(self, X: Tensor) -> Points:
        if self._sparse:
            if self._origin is not None:
                origins = take_rows(self._origin[None].cpu().to_sparse_csr(), torch.zeros(len(X), dtype=torch.int64))
                X = X.to_sparse_coo().double() - origins.to(X.device).to_sparse_coo()
            rows = X.to_sparse_csr().to(self.device, self.dtype)
            return Points(rows, squared_lengths(rows))
        width = X.shape[1] if isinstance(self._kept, slice) else len(self._kept)
        rows, done = torch.empty(len(X), width + 2, dtype=self.dtype, device=self.device), 0
        for chunk in dense_chunks(X):
            chunk = chunk.to(torch.promote_types(chunk.dtype, self.dtype))
            chunk = chunk if self._origin is None else chunk - self._origin.to(chunk.device)
            own, done = rows[done : done + len(chunk)], done + len(chunk)
            own[:, :-2] = chunk if isinstance(self._kept, slice) else chunk.index_select(1, self._kept.to(chunk.device))
            own[:, -2], own[:, -1] = 1, squared_lengths(chunk)
        return Points(rows, rows[:, -1])

    def sketch(self) -> Points | None:
        """The reference rows along their main directions alone, if a quarter of them holds nearly all their size.

        Their lengths stay exact, so the kernel's values between them are close, and much cheaper.
        """
        rows, lengths = self.reference.rows, self.reference.lengths
        if self._sparse or rows.shape[1] < SKETCH_FEATURES or len(rows) < SKETCH_ROWS:
            return None
        sample = rows[:: len(rows) // (SKETCH_ROWS // 4), :-2]
        sizes, directions = torch.linalg.eigh(sample.T @ sample)
        left_out = int((sizes.cumsum(0) <= SKETCH_LOSS * sizes.sum()).sum())
        if len(sizes) - left_out > len(sizes) // 4:
            return None
        return Points(torch.cat([rows[:, :-2] @ directions[:, left_out:], rows[:, -2:]], 1), lengths)

    def diagonal(self, points: Points) -> Tensor:
        """K(x, x) for each row."""
        a, b, c = self.kernel.terms
        return self.kernel.apply((a + 2 * b) * points.lengths + c)

    def _tiles(self, left: Points, right: Points, out: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
        """The pieces of the kernel matrix: in `out`, or else each in the memory of the one before."""
        a, b, c = self.kernel.terms
        height = max(1, min(TILE // 4, DENSE_ELEMENTS // left.rows.shape[1])) if self._sparse else TILE
        width = TILE * TILE // max(1, min(height, len(left)))
        pieces = [(columns, right[columns]) for columns in _slices(len(right), width)]
        memory = left.lengths.new_empty(0 if out is not None else min(height, len(left)) * min(width, len(right)))
        for rows in _slices(len(left), height):
            own = left[rows]
            if self._sparse:  # a sparse product is quickest with one side dense
                across = own.rows.to_dense().T.contiguous().mul_(a)
            else:  # against [x′, 1, ‖x′‖²], one product gives the whole of u
                across = own.rows * a
                across[:, -2], across[:, -1] = b * own.lengths + c, b
            for columns, other in pieces:
                tile = memory[: len(own) * len(other)].view(len(own), len(other)) if out is None else out[rows, columns]
                if self._sparse:
                    torch.add((other.rows @ across).T, b * other.lengths + c, out=tile).add_(b * own.lengths[:, None])
                else:
                    torch.mm(across, other.rows.T, out=tile)
                yield rows, columns, self.kernel.apply(tile)

    def matrix(self, left: Points, right: Points, out: Tensor | None = None) -> Tensor:
        """K(x, x′) for each x on the left and each reference row x′ on the right."""
        out = left.lengths.new_empty(len(left), len(right)) if out is None else out
        for _ in self._tiles(left, right, out):
            pass
        return out

    def expand(self, left: Points, right: Points, coefficients: Tensor) -> Tensor:
        """That matrix times coefficients of shape (right, outputs), in float64, without ever holding it."""
        sums = torch.zeros(len(left), coefficients.shape[1], dtype=torch.float64, device=self.device)
        coefficients = coefficients.to(self.device, self.dtype).T.contiguous().T  # the quicker order for few outputs
        for rows, columns, tile in self._tiles(left, right, None):
            sums[rows] += tile @ coefficients[columns]
        return sums

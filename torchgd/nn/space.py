"""Kernel values between sets of rows, as matrix products in tiles that stay in cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgd.formulas.kernels import Kernel
from torchgd.nn.inputs import csr_matrix, take_rows

TILE = 1024
CHUNK_ELEMENTS = 1 << 18
PACKED_ELEMENTS = 1 << 18  # fewer are not worth compiling a loop for
CPU_DENSITY, CARD_DENSITY = 0.25, 0.05  # below which rows are packed to their non-zeros, and multiplied on the CPU
SKETCH_ROWS, SKETCH_FEATURES = 16384, 256  # below either, finding a sketch costs more than it saves
MOST_SKETCHED = 4096  # features, whose main directions take their cube to find
SKETCH_LOSS = 0.06  # the share of the rows' squared length that a sketch may leave out
FLOAT32_ARGUMENT = 128  # the largest a·‖x‖² whose rounding in float32 leaves a kernel's value five digits


def _chunk_rows(X: Tensor) -> int:
    return max(1, CHUNK_ELEMENTS // X.shape[1])


def squared_lengths(X: Tensor) -> Tensor:
    if not X.is_sparse_csr:
        if len(X) <= _chunk_rows(X):
            return torch.linalg.vecdot(X, X)
        return torch.cat([squared_lengths(rows) for rows in X.split(_chunk_rows(X))])
    squares = csr_matrix(X.crow_indices(), X.col_indices(), X.values().square(), X.shape)
    return squares @ squares.values().new_ones(X.shape[1])


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _dense_chunks(X: Tensor) -> Iterator[Tensor]:
    return (take_rows(X, rows).to_dense() for rows in _slices(len(X), _chunk_rows(X)))


def _first_row(X: Tensor) -> Tensor:
    return X[0].to_dense().double()


def scale_gamma(X: Tensor, weights: Tensor | None = None) -> float:
    """1/(features · the variance of all X's elements), which is scikit-learn's "scale"."""
    shares = torch.ones(len(X), dtype=torch.float64, device=X.device) if weights is None else weights
    shares = shares / (shares.sum() * X.shape[1])
    if X.is_sparse_csr and X.values().numel() < X.numel():
        X = X.double()
        sums, squares = X @ shares.new_ones(X.shape[1]), squared_lengths(X)
    else:
        origin = float(_first_row(X).mean())  # keeps the squares from cancelling
        parts = [((moved := chunk.double() - origin).sum(1), squared_lengths(moved)) for chunk in _dense_chunks(X)]
        sums, squares = map(torch.cat, zip(*parts, strict=True))
    variance = float(shares @ squares - (shares @ sums) ** 2)
    return 1 / (X.shape[1] * variance) if variance > 0 else 1.0


@dataclass(frozen=True)
class Points:
    """Rows that a `Space` has prepared, and their squared lengths. Dense rows end in 1 and that length."""

    rows: Any  # a tensor, or `products.Packed`
    lengths: Tensor

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __getitem__(self, rows: Any) -> "Points":
        rows = rows if isinstance(rows, slice) else torch.as_tensor(rows, device=self.lengths.device)
        taken = take_rows(self.rows, rows) if isinstance(self.rows, Tensor) else self.rows.take(rows)
        return Points(taken, self.lengths[rows])


def _sample(X: Tensor, rows: int) -> Tensor:
    return take_rows(X, torch.arange(0, len(X), max(1, len(X) // rows), device=X.device)).to_dense()


def _packing(X: Tensor, movable: bool) -> tuple[Tensor | None, float]:
    """An origin among the rows that leaves most of their entries zero, and the share that it does not."""
    if X.is_sparse_csr:
        columns, origin = X.col_indices(), None
        if movable and (full := columns.bincount(minlength=X.shape[1]) == len(X)).any():
            origin = columns.bincount(X.values().double(), len(full)) * full / len(X)
        return origin, len(columns) / X.numel()
    sample = _sample(X, 64)
    usual = sample.median(0).values  # which is the commonest value, where that fills half the column
    usual = usual.where((sample == usual).sum(0) > (sample == 0).sum(0), 0) * movable
    return usual if usual.any() else None, float((sample != usual).double().mean())


class Space:
    """A kernel, set up for products with some reference rows.

    Distances do not change when all rows move together, so for the RBF kernel the origin moves among the reference
    rows before any cast to float32: to their mean, or to a point that leaves most entries zero, if there is one.

    Args:
        dtype: of the kernel's values. float32 gives way to float64 where it would lose too many digits.

    Attributes:
        reference: those rows, prepared.
        cost: of one value, in a matrix product's multiply-adds.
    """

    def __init__(self, kernel: Kernel, reference: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.kernel, self.dtype, self.device = kernel, dtype, device
        movable, large = kernel.name == "rbf", reference.numel() >= PACKED_ELEMENTS
        self._origin, density = _packing(reference, movable) if large else (None, 1.0)
        self._packed = density < (CPU_DENSITY if device.type == "cpu" else CARD_DENSITY)
        self.cost = max(1.0, reference.shape[1] * (2.5 * density if self._packed else 1))
        if self._packed:
            self.device = torch.device("cpu")
        elif movable:
            first = _first_row(reference)  # taken off first, so that a constant column becomes exactly 0
            mean = sum((chunk - first).sum(0) for chunk in _dense_chunks(reference)) / len(reference)
            self._origin = (first + mean).to(reference.dtype)
        self.reference = self.points(reference)
        if dtype == torch.float32 and not kernel.terms[0] * float(self.reference.lengths.max()) <= FLOAT32_ARGUMENT:
            self.dtype = torch.float64
            self.reference = self.points(reference)

    def _moved(self, X: Tensor) -> Tensor:
        if self._origin is None:
            return X.to(self.dtype)
        if not X.is_sparse_csr:
            return (X.to(torch.promote_types(X.dtype, self.dtype)) - self._origin.to(X.device)).to(self.dtype)
        origins = take_rows(self._origin[None].cpu().to_sparse_csr(), torch.zeros(len(X), dtype=torch.int64))
        return (X.to_sparse_coo().double() - origins.to(X.device).to_sparse_coo()).to_sparse_csr().to(self.dtype)

    def _dense(self, chunks: Iterable[tuple[Tensor, Tensor]], count: int, width: int) -> Points:
        """From some rows at a time, and their squared lengths."""
        rows, done = torch.empty(count, width + 2, dtype=self.dtype, device=self.device), 0
        for chunk, lengths in chunks:
            own, done = rows[done : done + len(chunk)], done + len(chunk)
            own[:, :-2], own[:, -2], own[:, -1] = chunk, 1, lengths
        return Points(rows, rows[:, -1])

    def points(self, X: Tensor) -> Points:
        if self._packed:
            from torchgd.nn import products

            X = self._moved(X).cpu()
            return Points(products.pack(X), squared_lengths(X))
        chunks = map(self._moved, _dense_chunks(X))
        return self._dense(((chunk, squared_lengths(chunk)) for chunk in chunks), *X.shape)

    def sketch(self, reference: Tensor) -> Points | None:
        """The reference rows along their main directions alone, if a quarter of them holds nearly all their size.

        Their lengths stay exact, so the kernel's values between them are close, and much cheaper.
        """
        if len(reference) < SKETCH_ROWS or self.cost < SKETCH_FEATURES or reference.shape[1] > MOST_SKETCHED:
            return None
        sample = self._moved(_sample(reference, SKETCH_ROWS // 4))
        centre = sample.mean(0) * (self.kernel.name == "rbf")
        sizes, directions = torch.linalg.eigh((sample - centre).T @ (sample - centre))
        directions = directions[:, sizes.cumsum(0) > SKETCH_LOSS * sizes.sum()]
        if directions.shape[1] > min(len(sizes) / 4, self.cost / 2):
            return None
        chunks = (self._moved(chunk) - centre for chunk in _dense_chunks(reference))
        projected = ((chunk @ directions, squared_lengths(chunk)) for chunk in chunks)
        return self._dense(projected, len(reference), directions.shape[1])

    def diagonal(self, points: Points) -> Tensor:
        """K(x, x) for each row."""
        a, b, c = self.kernel.terms
        return self.kernel.apply((a + 2 * b) * points.lengths + c)

    def _tiles(self, left: Points, right: Points, out: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
        """The pieces of the kernel matrix: in `out`, or else each in the memory of the one before."""
        a, b, c = self.kernel.terms
        width = TILE * TILE // max(1, min(TILE, len(left)))
        pieces = [(columns, right[columns]) for columns in _slices(len(right), width)]
        memory = left.lengths.new_empty(0 if out is not None else min(TILE, len(left)) * min(width, len(right)))
        for rows in _slices(len(left), TILE):
            own, dense = left[rows], isinstance(left.rows, Tensor)
            terms = b * own.lengths + c
            if dense:  # against [x′, 1, ‖x′‖²], one product gives the whole of u
                across = own.rows * a
                across[:, -2], across[:, -1] = terms, b
            for columns, other in pieces:
                tile = memory[: len(own) * len(other)].view(len(own), len(other)) if out is None else out[rows, columns]
                if dense:
                    torch.mm(across, other.rows.T, out=tile)
                else:
                    own.rows.multiply(other.rows, a, (terms, b * other.lengths), tile)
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

"""Gram matrices: the sums of products between columns, or between rows, and the same about the rows' mean."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import iadd

import numpy as np
from numpy.typing import DTypeLike

from torchgd.matrix.arrays import Features, Floats, Indices, Vector, as_dense
from torchgd.runtime.parallel import over_blocks

BLOCK_ELEMENTS = 1 << 17
NARROW, FEW_OUTPUTS = 256, 16  # columns
THREADS_BYTES = 1 << 30


@dataclass
class Augmented:
    """The matrix A of rows √c·(1, x − origin, y − target_origin). It is made in blocks, so X is never copied whole.

    Any origin near the mean keeps the sums in AᵀA from cancelling, and the column of ones then gives the exact mean.

    Attributes:
        Y: (rows, outputs), where there may be no outputs.
        weights: each row's c, or None for 1.
        columns: those of X to take, or None for all.
    """

    X: Features
    Y: Vector
    weights: Vector | None
    origin: Floats
    target_origin: Floats
    columns: Indices | None = field(default=None, kw_only=True)

    @property
    def width(self) -> int:
        return 1 + len(self.origin) + self.Y.shape[1]

    @property
    def block_rows(self) -> int:
        return min(len(self.Y), max(BLOCK_ELEMENTS // self.width, 2 * self.width))

    def blocks(self, slices: Iterable[slice], dtype: DTypeLike) -> Iterator[Floats]:
        """Each block overwrites the one before."""
        memory, features = np.empty((self.block_rows, self.width), dtype), len(self.origin)
        for taken in slices:
            X = self.X[taken] if self.columns is None else self.X[taken][:, self.columns]
            block = memory[: len(self.Y) - taken.start]
            block[:, 0] = 1
            np.subtract(as_dense(X), self.origin, out=block[:, 1 : 1 + features], dtype=dtype)
            np.subtract(self.Y[taken], self.target_origin, out=block[:, 1 + features :], casting="same_kind")
            if self.weights is not None:
                block *= np.sqrt(self.weights[taken, None]).astype(dtype)
            yield block

    def gram(self, dtype: DTypeLike) -> Vector:
        """AᵀA. Each block's products are in this precision, and their sum in float64."""
        plain = isinstance(self.X, np.ndarray) and self.weights is None and self.columns is None
        if plain and self.X.flags.c_contiguous and self.width <= NARROW and self.Y.shape[1] <= FEW_OUTPUTS:
            return reduce(iadd, over_blocks(partial(self._narrow_products, dtype=dtype), len(self.Y), self.block_rows))
        return summed_gram(partial(self.blocks, dtype=dtype), len(self.Y), self.block_rows, self.width)

    @np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
    def _narrow_products(self, slices: Iterable[slice], dtype: DTypeLike) -> Vector:
        """NumPy starts a loop for each row, so narrow ones are moved as one long vector, apart from their ends."""
        X, features = self.X, self.X.shape[1]
        origins = np.tile(self.origin.astype(dtype), (self.block_rows, 1))
        moved, ends = np.empty_like(origins), np.ones((self.width - features, self.block_rows), dtype)
        own, mixed, rest = np.zeros((features, features)), np.zeros((len(ends), features)), np.zeros((len(ends),) * 2)
        for taken in slices:
            count = len(X[taken])
            rows, others = np.subtract(X[taken], origins[:count], out=moved[:count]), ends[:, :count]
            np.subtract(self.Y[taken].T, self.target_origin[:, None], out=others[1:], casting="same_kind")
            own += rows.T @ rows
            mixed += others @ rows
            rest += np.vecdot(others[:, None], others)
        order = [features, *range(features), *range(features + 1, self.width)]
        return np.vstack([np.hstack([own, mixed.T]), np.hstack([mixed, rest])])[order][:, order]


def summed_gram(blocks: Callable[[Iterator[slice]], Iterable[Floats]], length: int, size: int, width: int) -> Vector:
    """Σ blockᵀ·block in float64, over the blocks of this width that are made from the slices of a range."""

    @np.errstate(over="ignore", invalid="ignore")  # the caller looks for both in the result
    def share(slices: Iterator[slice]) -> Vector:
        sums = np.zeros((width, width))
        for block in blocks(slices):
            # Rare features are zero throughout most blocks, and the product's cost is the square of the rest.
            idle = width > NARROW and block[:8].any(0).mean() < 0.85
            if idle and len(live := np.flatnonzero(used := (block != 0).any(0))) < 0.9 * width:
                narrow, places = block.take(np.append(live, used.argmin()), 1), np.full(width, len(live))
                places[live] = np.arange(len(live))  # and the other columns share one that is zero
                sums += (narrow.T @ narrow).take(places, 1)[places]
            else:
                sums += block.T @ block
        return sums

    most_threads = max(1, THREADS_BYTES // (32 * width * width))  # each holds a matrix of sums and a block
    return reduce(iadd, over_blocks(share, length, size, most_threads))


def about_mean(gram: Vector, intercept: bool = True) -> tuple[Vector, Vector]:
    """From Σ c·aaᵀ for rows a = (1, v): Σ c·(v − μ)(v − μ)ᵀ and μ, the mean of v. Without an intercept, μ is 0."""
    mean = gram[0, 1:] / (gram[0, 0] or 1.0) * intercept
    return gram[1:, 1:] - np.outer(gram[0, 1:], mean), mean


def centred_row_products(products: Floats, shares: Vector) -> Vector:
    """From XXᵀ, the same for the rows less their mean, in which each row has this share."""
    with_mean = products @ shares
    return products - with_mean[:, None] + (shares @ with_mean - with_mean)

"""From a table to a matrix: every column's features, side by side."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from torchgd.runtime.parallel import over_blocks
from torchgd.tables.features.encoders import Category, Feature, Indexed, Matrix, Number, Slots, encode_numbers, width_of
from torchgd.tables.read.table import Table

SPARSE_BELOW = 0.2  # share of entries that are not zero
BLOCK_CELLS = 2**18  # filled at a time, to stay in cache


def feature_name(features: Sequence[Feature], index: int) -> str:
    """What the matrix's column `index` stands for."""
    for feature in features:
        if index < feature.width:
            break
        index -= feature.width
    return feature.name(index)


def encode(features: Sequence[Feature], table: Table, dtype: DTypeLike) -> Matrix:
    """A row for each of a sniffed table's: an array, or a CSR matrix where most entries are zero."""
    if not len(table):
        return np.zeros((0, width_of(features)), dtype)
    numbers = encode_numbers([feature for feature in features if isinstance(feature, Number)], table, dtype)
    slots, matrices, start = [], [], 0
    for feature in features:
        block = next(numbers) if isinstance(feature, Number) else feature.encode(table)
        if isinstance(block, Slots):
            slots.append(Slots(block.indices + start, block.values.astype(dtype, copy=False)))
        else:
            matrices.append((block, start))
        start += feature.width
    shape = (len(table), start)

    if not matrices and len(slots) >= SPARSE_BELOW * start:
        return _dense(slots, shape, dtype)
    parts = [
        sparse.csr_matrix((part.data, part.indices + at if at else part.indices, part.indptr), shape, dtype)
        for part, at in matrices
    ]
    if slots:
        parts.append(_sparse(slots, shape))
    matrix = sum(parts[1:], parts[0])
    filled = isinstance(features[0], Indexed) and matrix.nnz >= SPARSE_BELOW * len(table) * start
    return matrix.toarray() if filled else matrix


def encode_record(
    features: Sequence[Feature], cells: Mapping[str, object], dtype: DTypeLike
) -> tuple[Matrix, list[tuple[str, str]]] | None:
    """The quick way for one record: its row, and notes on its columns. None if it takes a table, as a text does."""
    row = np.zeros(width_of(features), dtype)
    notes: list[tuple[str, str]] = []
    start = 0
    for feature in features:
        if not isinstance(feature, (Number, Category)) or feature.column not in cells:
            return None
        entry = feature.encode_cell(cells[feature.column], notes)
        if entry is None:
            return None
        row[start + entry[0]] = entry[1]
        start += feature.width
    return row[None], notes


def _dense(slots: Sequence[Slots], shape: tuple[int, int], dtype: DTypeLike) -> NDArray[np.floating]:
    matrix = np.zeros(shape, dtype)

    def fill(blocks: Iterator[slice]) -> None:
        for rows in blocks:
            block = matrix[rows]
            offsets = np.arange(0, block.size, shape[1])
            for indices, values in slots:
                if isinstance(indices, int):
                    block[:, indices] = values[rows]
                else:
                    block.reshape(-1)[offsets + indices[rows]] = values[rows]

    over_blocks(fill, shape[0], max(1024, BLOCK_CELLS // shape[1]))
    return matrix


def _sparse(slots: Sequence[Slots], shape: tuple[int, int]) -> sparse.csr_matrix:
    indices = np.stack([np.broadcast_to(np.int32(slot.indices), shape[0]) for slot in slots], axis=1)
    values = np.stack([slot.values for slot in slots], axis=1)
    matrix = sparse.csr_matrix((values.ravel(), indices.ravel(), np.arange(shape[0] + 1) * len(slots)), shape)
    matrix.eliminate_zeros()
    return matrix

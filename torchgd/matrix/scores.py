"""A linear model's scores, in float64 so that a large offset cancels cleanly, with no float64 copy of the rows."""

import sys
from collections.abc import Callable, Iterator
from math import ceil

import numpy as np
import scipy.sparse

from torchgd.matrix.arrays import Features, Indices, Vector, require_finite, stored_values
from torchgd.runtime.parallel import over_blocks

BLOCK_ENTRIES = 1 << 17
COMPILED_ENTRIES = 1 << 19  # fewer are not worth calling compiled code for
LOADING_ENTRIES = 1 << 28  # and fewer than this are not worth loading Numba for
FEW_OUTPUTS = 24  # up to here a matrix product gains less than widening the rows for it costs


def _over_rows(X: Features, entries: int, score: Callable[[slice], float]) -> None:
    """`score` returns the sum of a block's scores, which shows any NaN or infinity in its rows."""

    @np.errstate(invalid="ignore", over="ignore")
    def share(slices: Iterator[slice]) -> float:
        return sum(map(score, slices))

    sums = over_blocks(share, X.shape[0], max(256, entries * X.shape[0] // X.size))
    require_finite(sums, stored_values(X))


def _is_compiled(X: Features, outputs: int) -> bool:
    suits = outputs == 1 if scipy.sparse.issparse(X) else X.flags.c_contiguous and outputs <= FEW_OUTPUTS
    least = COMPILED_ENTRIES if "numba" in sys.modules else LOADING_ENTRIES
    return bool(suits and X.size >= least and X.shape[0] > FEW_OUTPUTS)


def _by_lines(X: Features, coefficients: Vector, intercepts: Vector, scores: Vector, best: Indices) -> None:
    """Fill in `scores` or `best`, whichever is not empty. A *line* holds one feature's weights for all outputs."""
    from torchgd.matrix.compiled import as_matrix, score_lines
    from torchgd.matrix.row_kernels import LANES, WIDE

    outputs = len(coefficients)
    matrix = as_matrix(X)
    biases = np.array(intercepts, float)
    width = LANES if outputs <= LANES else ceil(outputs / WIDE) * WIDE
    lines = np.zeros((X.shape[1], width))
    lines[:, :outputs] = coefficients.T

    def score(taken: slice) -> float:
        return score_lines(matrix, taken.start, lines, biases, np.empty(width), scores[taken], best[taken])

    _over_rows(X, COMPILED_ENTRIES, score)


def linear_scores(X: Features, coefficients: Vector, intercepts: Vector) -> Vector:
    """X·wᵀ + b, as (rows, outputs)."""
    outputs = len(coefficients)
    compiled = _is_compiled(X, outputs)
    if scipy.sparse.issparse(X) and not compiled:
        require_finite(X.data.sum(dtype=float), X.data)
        return X @ coefficients.T + intercepts
    scores = np.empty((X.shape[0], outputs))

    def by_product(taken: slice) -> float:
        block = np.matmul(X[taken].astype(float, copy=False), coefficients.T, out=scores[taken])
        block += intercepts
        return block.sum()

    if not compiled:
        _over_rows(X, BLOCK_ENTRIES, by_product)
    elif outputs > 1:
        _by_lines(X, coefficients, intercepts, scores, np.empty(0, np.int64))
    else:
        from torchgd.matrix.compiled import as_matrix, score_rows

        matrix = as_matrix(X)
        w = np.array(coefficients[0], float)
        bias = float(intercepts[0])
        _over_rows(X, COMPILED_ENTRIES, lambda taken: score_rows(matrix, w, bias, scores[taken, 0], taken.start))
    return scores


def best_outputs(X: Features, coefficients: Vector, intercepts: Vector) -> Indices:
    """For each row, which of several outputs scores highest."""
    if not _is_compiled(X, len(coefficients)):
        return linear_scores(X, coefficients, intercepts).argmax(1)
    best = np.empty(len(X), np.int64)
    _by_lines(X, coefficients, intercepts, np.empty((0, 1)), best)
    return best

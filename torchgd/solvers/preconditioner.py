"""Invert the approximate Hessian that `curvature` measures: a diagonal, and for each output a block of columns."""

from collections.abc import Callable
from threading import Event
from typing import TypeAlias

import numpy as np
from scipy.linalg import blas, lapack

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Floats, Indices, Vector, as_dense, is_rounding, rounding_of
from torchgd.matrix.gram import centred_row_products, summed_gram
from torchgd.matrix.rows import Rows, Sums
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.curvature import Drawn, Plan

Inverse: TypeAlias = Callable[[Floats], Floats]  # of a symmetric matrix, applied to each row of its argument

SINGLE_PRECISION_WORK = 1e8  # multiply-adds. Smaller blocks are in float64, whatever the rows are
COLUMNS = 1024  # of all the rows, that are copied at a time
FLEETING = 1000  # times the curvature that a column's usual values give: more is owed to a few huge ones
NEGLIGIBLE = 8  # columns that together curve the objective less than this many times the penalty are left out


def _cholesky(matrix: Floats) -> Floats:
    """The lower factor of a matrix with about 1 on its diagonal, which is raised as far as rounding requires.

    Directions without any effect, as between one-hot columns and the bias, would otherwise make it singular.
    """
    diagonal, ridge = matrix.diagonal().copy(), 10 * rounding_of(matrix.dtype)
    while ridge < 100 * len(matrix):
        np.fill_diagonal(matrix, diagonal * (1 + ridge))
        factor, failed = lapack.get_lapack_funcs("potrf", [matrix])(matrix.T, lower=True)
        if not failed:
            return factor
        ridge *= 100
    return np.eye(len(matrix), dtype=matrix.dtype)


def _by_columns(products: Floats, diagonal: Floats) -> Inverse:
    """Of the products between columns, with this diagonal in place of theirs."""
    scale = (diagonal**-0.5).astype(products.dtype)
    products *= scale
    products *= scale[:, None]
    np.fill_diagonal(products, 1)
    factor = _cholesky(products)
    solve = blas.get_blas_funcs("trsv", [factor])

    def inverse(vectors: Floats) -> Floats:
        halves = (solve(factor, vector, lower=True) for vector in vectors * scale)
        return np.array([solve(factor, half, lower=True, trans=1) for half in halves]) * scale

    return inverse


def _by_rows(rows: Floats, diagonal: Floats) -> Inverse:
    """Of diagonal + rowsᵀ·rows for fewer rows than columns, by Woodbury's identity."""
    scale = (diagonal**-0.5).astype(rows.dtype)
    rows *= scale
    inner = rows @ rows.T
    inner[np.diag_indices(len(rows))] += 1
    factor = _cholesky(inner)
    half = lapack.get_lapack_funcs("trtri", [factor])(factor, lower=True, overwrite_c=True)[0]
    return lambda vectors: ((scaled := vectors * scale) - scaled @ rows.T @ half.T @ half @ rows) * scale


class _AllRows:
    """Of the Hessian itself, by Woodbury's identity. The outputs share the rows, and the products between them."""

    def __init__(self, blocks: list[tuple[Features, Floats]]) -> None:
        self._parts, curvatures = zip(*blocks, strict=True)
        self._curvatures, self._starts = np.hstack(curvatures), np.cumsum([X.shape[0] for X in self._parts])[:-1]
        rows, features = self._curvatures.shape[1], self._parts[0].shape[1]

        def columns(taken: slice) -> Floats:
            return np.vstack([as_dense(X[:, taken]) for X in self._parts], dtype=float).T

        self._products = summed_gram(lambda slices: map(columns, slices), features, COLUMNS, rows)

    def inverse(self, output: int, l2: float, intercept: bool) -> Inverse:
        """The Hessian is l2·I + AᵀA, where A's rows are √h·(x − μ)."""
        h = self._curvatures[output]
        roots, shares = np.sqrt(h), intercept * h / (h.sum() or 1.0)
        factor = _cholesky(centred_row_products(self._products, shares) * np.outer(roots, roots) + l2 * np.eye(len(h)))

        def inverse(vectors: Floats) -> Floats:
            scores = np.hstack([vectors @ X.T for X in self._parts])
            factors = roots * lapack.dpotrs(factor, (roots * (scores - scores @ shares[:, None])).T, lower=True)[0].T
            by_part = np.split(factors - np.outer(factors.sum(1), shares), self._starts, axis=1)
            return (vectors - sum(own @ X for own, X in zip(by_part, self._parts, strict=True))) / l2

        return inverse


def _from_sample(
    drawn: Drawn, columns: Indices, centre: Floats, spreads: Floats, l2: float, dtype: np.dtype
) -> Inverse:
    rows, curvatures, factors = drawn
    rows = (rows if len(columns) == rows.shape[1] else rows.take(columns, axis=1)).astype(dtype, copy=False)
    if len(rows) > 2 * len(columns):
        # About its own mean, a sample keeps the exact relations between columns.
        rows -= (factors.astype(dtype) @ rows / factors.sum()).astype(dtype) if centre.any() else 0
        rows *= np.sqrt(factors, dtype=dtype)[:, None]
        products = rows.T @ rows
        # It can miss the few rows that give a column most of its size.
        return _by_columns(products, np.maximum(products.diagonal(), spreads / 2) + l2)
    # So few rows say little about the others, whose curvature goes mostly to the diagonal.
    factors = curvatures + (factors - curvatures) * (len(rows) / (len(rows) + len(columns)))
    rows -= centre.astype(dtype)
    rows *= np.sqrt(factors, dtype=dtype)[:, None]
    explained = np.einsum("ij,ij->j", rows, rows)
    rest = l2 + spreads * max(1 - explained.sum() / spreads.sum(), 1e-2)
    if len(rows) > 0.8 * len(columns) or not len(rows):
        return _by_columns(rows.T @ rows, explained + rest)
    return _by_rows(rows, rest)


class Preconditioner:
    """Applies the inverse of the approximate Hessian.

    Args:
        sums: each output's Σh and the sums from `curvature.measure`, added up over all the rows.
    """

    def __init__(self, objective: Objective, rows: Rows, plan: Plan, sums: Sums) -> None:
        l2, intercept, dtype, (totals, measured, *moments) = objective.penalty.l2, objective.intercept, rows.dtype, sums
        # A bias without curvature takes a step of the gradient's size, for the line search to cut.
        totals = np.where(totals > 0, totals, 1)[: plan.hessians]
        if moments:
            measured = _AllRows(measured) if plan.by_rows else measured.by_output()
            centres = moments[0] * (intercept / totals).astype(moments[0].dtype)
            spreads = np.maximum(moments[1] - centres * moments[0], rounding_of(dtype) * moments[1])
        else:
            moved = measured[:, -1, :-1] / totals[:, None]
            centres = (moved + (rows.outline.mean - rows.offset)) * (measured[:, -1, -1:] > 0)
            measured = measured[:, :-1, :-1] - totals[:, None, None] * moved[:, :, None] * moved[:, None]
            if not intercept:
                measured += totals[:, None, None] * centres[:, :, None] * centres[:, None]
            centres, spreads = centres.T * intercept, measured.diagonal(0, 1, 2).T.clip(0)
        # The rows that have curvature may lie close together, so a column is constant only if the others do too.
        far = np.flatnonzero(rows.offset * is_rounding(rows.outline.variance, rows.offset, np.float32))
        stored = np.float32 if rows.outline.single_precision else float
        spreads[far] *= ~is_rounding(spreads[far] / totals, rows.offset[far, None], stored)
        self._inverse = 1 / (spreads + l2) if l2 else np.divide(1, spreads, out=0 * spreads, where=spreads > 0)
        # Curvature that comes from a few huge values is lost as soon as those rows are fitted.
        lasting = rows.outline.usual_spread[plan.columns, None] * totals
        fleeting = (lasting > 0) & (FLEETING * lasting < spreads[plan.columns])
        self._fleeting = np.divide(1, lasting + l2, out=np.zeros_like(lasting), where=fleeting)
        self._centres, self._bias_inverse = centres.astype(dtype, copy=False), (intercept / totals).astype(dtype)
        self._columns = plan.columns
        self._blocks: dict[int, tuple[Indices, Inverse]] = {}
        work = plan.hessians * len(plan.columns) ** 2 * min(plan.sampled, rows.outline.rows)

        def invert(output: int, cancelled: Event) -> None:
            if plan.by_rows:
                self._blocks[output] = plan.columns, measured.inverse(output, l2, intercept)
                return
            own = spreads[plan.columns, output]
            order = np.argsort(own)
            kept = np.sort(order[own[order].cumsum() > NEGLIGIBLE * l2]) if moments else np.flatnonzero(own)
            if len(kept) < 2:
                return
            if moments:
                precision = dtype if work > SINGLE_PRECISION_WORK else np.dtype(float)
                centre = centres[plan.columns[kept], output]
                self._blocks[output] = kept, _from_sample(measured[output], kept, centre, own[kept], l2, precision)
            else:
                self._blocks[output] = kept, _by_columns(measured[output][np.ix_(kept, kept)], own[kept] + l2)

        side_by_side(invert, range(plan.hessians), work / 64)

    def hidden_gain(self, gradient: Floats) -> Vector:
        """For each output, what a step could gain if such rows gave way, which Newton's decrement cannot foresee."""
        own = gradient[self._columns] - self._centres[self._columns] * gradient[-1]
        return (np.square(own, dtype=float) * self._fleeting).sum(0) / 2

    def __call__(self, gradients: Floats) -> Floats:
        """For several gradients, each (features + 1, outputs) with the bias last."""
        steps = np.empty_like(gradients)
        reduced = np.multiply(self._centres, gradients[:, -1:], out=steps[:, :-1])
        np.subtract(gradients[:, :-1], reduced, out=reduced)
        before = np.ascontiguousarray(reduced[:, self._columns].transpose(2, 0, 1))  # (outputs, gradients, columns)
        reduced *= self._inverse
        after = np.ascontiguousarray(reduced[:, self._columns].transpose(2, 0, 1))
        hessians = self._centres.shape[1]
        sources, targets = (
            array.reshape(hessians, len(array) // hessians * len(steps), -1) for array in (before, after)
        )
        for output, (kept, inverse) in self._blocks.items():
            targets[output][:, kept] = inverse(sources[output].take(kept, axis=1))
        reduced[:, self._columns] = after.transpose(1, 2, 0)
        along = np.einsum("njk,jk->nk", reduced, np.broadcast_to(self._centres, reduced.shape[1:]))
        steps[:, -1] = gradients[:, -1] * self._bias_inverse - along
        return steps

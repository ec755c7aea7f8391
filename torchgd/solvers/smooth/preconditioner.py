"""Invert the approximate Hessian that `measurement` gives: for each output a diagonal, and a block of columns."""

from collections.abc import Sequence
from threading import Event

import numpy as np
from scipy.linalg import lapack

from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Features, Floats, Indices, Vector, as_dense, is_rounding, rounding_of
from torchgd.matrix.gram import BLOCK_ELEMENTS, centred_row_products, summed_gram
from torchgd.matrix.rows import Rows, Sums
from torchgd.runtime.parallel import side_by_side
from torchgd.solvers.smooth.measurement import Drawn
from torchgd.solvers.smooth.plan import FREE_WORK, HessianPlan

COPIED_COLUMNS = 1024  # of all the rows, at a time
PANEL_ROWS = 64  # LAPACK's own block size for Cholesky's method
FLEETING = 1000  # times the curvature that a column's usual values give: more is owed to a few huge ones
LEAST_REST = 0.01  # the share of each column's curvature that a few rows are never taken to explain


def _least_ridge(dtype: np.dtype) -> float:
    """The share of a matrix's diagonal that rounding may take from its eigenvalues."""
    return 10 * rounding_of(dtype)


def cholesky(matrix: Floats) -> Floats:
    """The lower factor of a symmetric matrix, whose diagonal is raised in place as far as rounding requires.

    Directions without any effect, as between one-hot columns and the bias, would otherwise make it singular.
    """
    diagonal = np.einsum("ii->i", matrix)
    given = np.where(diagonal > 0, diagonal, 1)
    factorise = lapack.spotrf if matrix.dtype == np.float32 else lapack.dpotrf
    ridge = _least_ridge(matrix.dtype)
    while ridge < 100 * len(matrix):
        diagonal[:] = given * (1 + ridge)
        factor, failed = factorise(matrix.T, lower=True)
        if not failed:
            return factor
        ridge *= 100
    return np.diag(np.sqrt(given))


def _inverse_factor(matrix: Floats) -> Floats:
    """F, such that FᵀF is the matrix's inverse."""
    invert = lapack.strtri if matrix.dtype == np.float32 else lapack.dtrtri
    return invert(cholesky(matrix), lower=True, overwrite_c=True)[0]


def _solve_with_factor(matrix: Floats, right: Floats) -> Floats:
    """L⁻¹·right, where LLᵀ is the matrix, which must be far from singular.

    It is Cholesky's method by panels of rows. Nearly all its work is then in NumPy's products, during which other
    threads run, as they do not during SciPy's calls to LAPACK.
    """
    upper = np.hstack([matrix, right])  # row by row it becomes Lᵀ, beside the result
    for start in range(0, len(matrix), PANEL_ROWS):
        own = slice(start, min(start + PANEL_ROWS, len(matrix)))
        panel = upper[own, start:] - upper[:start, own].T @ upper[:start, start:]
        np.matmul(_inverse_factor(panel[:, : len(panel)].copy()), panel, out=upper[own, start:])
    return upper[:, len(matrix) :]


def _sample_products(rows: Floats, taken: Indices, factors: Floats, centred: bool) -> Floats:
    """Σ factor·xxᵀ over the rows that are taken, in the factors' precision. They are copied a block at a time."""
    width = rows.shape[1]
    size = max(width, BLOCK_ELEMENTS // width)
    mean = np.zeros(width, factors.dtype)
    if centred:  # about its own mean, a sample keeps the exact relations between columns
        for start in range(0, len(taken), size):
            mean += factors[start : start + size] @ rows[taken[start : start + size]]
        mean /= factors.sum()

    def scaled(own: slice) -> Floats:
        block = rows[taken[own]].astype(factors.dtype, copy=False)
        block -= mean
        block *= np.sqrt(factors[own])[:, None]
        return block

    return summed_gram(lambda slices: map(scaled, slices), len(taken), size, width).astype(factors.dtype)


class _AllRows:
    """The inverse of the Hessian itself, by Woodbury's identity. The Hessian is l2·I + AᵀA, for A's rows √h·(x − μ)."""

    def __init__(self, blocks: list[tuple[Features, Floats]], objective: Objective) -> None:
        self._parts = [X for X, _ in blocks]
        self._starts = np.cumsum([X.shape[0] for X in self._parts])[:-1]
        self._l2 = objective.penalty.l2
        curvatures = np.hstack([own for _, own in blocks])
        rows, features = curvatures.shape[1], self._parts[0].shape[1]

        def columns(taken: slice) -> Floats:
            return np.vstack([as_dense(X[:, taken]) for X in self._parts], dtype=float).T

        products = summed_gram(lambda slices: map(columns, slices), features, COPIED_COLUMNS, rows)
        self._roots = np.sqrt(curvatures)
        self._shares = [objective.intercept * h / (h.sum() or 1.0) for h in curvatures]
        self._factors = [
            cholesky(centred_row_products(products, shares) * np.outer(roots, roots) + self._l2 * np.eye(rows))
            for roots, shares in zip(self._roots, self._shares, strict=True)
        ]

    def solve(self, output: int, vectors: Floats) -> Floats:
        roots, shares = self._roots[output], self._shares[output]
        scores = np.hstack([vectors @ X.T for X in self._parts])
        scores -= scores @ shares[:, None]
        factors = roots * lapack.dpotrs(self._factors[output], (roots * scores).T, lower=True)[0].T
        factors -= np.outer(factors.sum(1), shares)
        by_part = np.split(factors, self._starts, axis=1)
        return (vectors - sum(own @ X for own, X in zip(by_part, self._parts, strict=True))) / self._l2


class Preconditioner:
    """Applies the inverse of the approximate Hessian.

    With the bias eliminated, an output's inverse is a diagonal D, and on the plan's columns a factor F besides. From
    many rows it is FᵀF there. From a few rows it is D − FᵀF, by Woodbury's identity.

    Args:
        measured: the sums from `measurement.measure`, over all the rows.
    """

    def __init__(self, objective: Objective, rows: Rows, plan: HessianPlan, measured: Sums) -> None:
        self._objective = objective
        self._columns = plan.columns if len(plan.columns) < rows.features else slice(rows.features)
        self._all_rows: _AllRows | None = None
        self._from_few_rows = plan.sampled < 2 * len(plan.columns)
        l2 = objective.penalty.l2
        totals, *measured = measured
        # A bias without curvature takes a step of the gradient's size, for the line search to cut.
        totals = np.where(totals > 0, totals, 1)[:, None]
        if len(measured) == 1:
            centres, products = self._about_centres(measured[0], totals, rows.outline.mean - rows.offset)
            spreads = products.diagonal(0, 1, 2).clip(0)
        else:
            parts, sums, squares = measured[0], measured[1].T, measured[2].T
            centres = sums * (objective.intercept / totals).astype(sums.dtype)
            spreads = np.maximum(squares - centres * sums, rounding_of(rows.dtype) * squares)
        _clear_constant_columns(spreads, totals, rows)

        self._centres = np.ascontiguousarray(centres, rows.dtype)
        self._bias_inverse = (objective.intercept / totals).astype(rows.dtype)
        self._diagonal = np.divide(1, spreads + l2, out=np.zeros_like(self._centres), where=spreads + l2 > 0)
        varies = spreads > 0
        self._penalty_shares = l2 * (self._diagonal * varies).sum(1, dtype=float) / np.maximum(varies.sum(1), 1)
        # Whether each output's approximation keeps every exact relation between the columns.
        self._thorough = np.full(plan.hessians, len(plan.columns) == rows.features and not self._from_few_rows)
        spreads = spreads[:, self._columns]
        # Curvature that comes from a few huge values is lost as soon as those rows are fitted.
        lasting = totals * rows.outline.usual_spread[self._columns]
        fleeting = (lasting > 0) & (FLEETING * lasting < spreads)
        self._fleeting = np.divide(1, lasting + l2, out=np.zeros_like(lasting), where=fleeting)

        if len(measured) == 1:
            self._factors = np.array([self._by_columns(k, products[k], own) for k, own in enumerate(spreads)])
        elif plan.by_rows:
            self._all_rows = _AllRows(parts, objective)
        else:
            self._invert_samples(parts, totals[:, 0] / plan.sampled, spreads, plan)

    def _about_centres(self, products: Vector, totals: Vector, origin: Vector) -> tuple[Vector, Vector]:
        """From Σ h·aaᵀ for a = (x − origin, 1): the centres, and the products of the columns about them."""
        means = products[:, -1, :-1] / totals
        centres = (means + origin) * (products[:, -1, -1:] > 0)
        products = products[:, :-1, :-1] - totals[:, None] * means[:, :, None] * means[:, None]
        if self._objective.intercept:
            return centres, products
        return np.zeros_like(centres), products + totals[:, None] * centres[:, :, None] * centres[:, None]

    def _by_columns(self, output: int, products: Floats, diagonal: Floats) -> Floats:
        """F for these products, with this diagonal in place of theirs. Columns that it gives 0 are left to D."""
        varies = diagonal > 0
        self._diagonal[output, self._columns] *= ~varies
        scales = np.zeros(len(diagonal), products.dtype)
        scales[varies] = (diagonal[varies] + self._objective.penalty.l2) ** -0.5
        products *= scales
        products *= scales[:, None]
        np.fill_diagonal(products, 1)
        return _inverse_factor(products) * scales

    def _invert_samples(self, parts: Sequence[Drawn], thresholds: Vector, spreads: Floats, plan: HessianPlan) -> None:
        drawn = Drawn(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]
        # The rows were drawn by the last pass's totals, and are too many if those have grown.
        kept = np.flatnonzero(drawn.priorities > thresholds[drawn.outputs])
        kept = kept[np.argsort(drawn.outputs[kept], kind="stable")]
        counts = np.bincount(drawn.outputs[kept], minlength=plan.hessians)
        by_output = np.split(kept, counts.cumsum()[:-1])
        width = len(plan.columns)
        work = plan.hessians * width * plan.sampled * min(width, plan.sampled)
        # Along the flattest directions, the penalty is all the curvature. Rounding must not hide it.
        resolves_penalty = _least_ridge(drawn.rows.dtype) * spreads.max() <= self._objective.penalty.l2
        dtype = drawn.rows.dtype if work > FREE_WORK and (resolves_penalty or self._from_few_rows) else np.dtype(float)
        side = counts.max() if self._from_few_rows else width
        self._factors = np.zeros((plan.hessians, side, width), dtype)

        def invert(output: int, cancelled: Event) -> None:
            taken = by_output[output]
            if not len(taken) or not spreads[output].any():
                return
            factors = np.maximum(drawn.factors[taken], thresholds[output], dtype=dtype)
            if self._from_few_rows:
                rows: Floats = drawn.rows[taken].astype(dtype, copy=False)
                factor = self._of_few_rows(output, rows, drawn.curvatures[taken], factors, spreads[output])
            else:
                products = _sample_products(drawn.rows, taken, factors, self._objective.intercept)
                factor = self._of_many_rows(output, products, spreads[output])
            self._factors[output, : len(factor)] = factor

        side_by_side(invert, range(plan.hessians), work / 64)

    def _of_many_rows(self, output: int, products: Floats, spreads: Floats) -> Floats:
        # A sample can miss the few rows that give a column most of its size.
        self._thorough[output] &= (products.diagonal() >= spreads / 2).all()
        return self._by_columns(output, products, np.maximum(products.diagonal(), spreads / 2) * (spreads > 0))

    def _of_few_rows(self, output: int, rows: Floats, curvatures: Floats, factors: Floats, spreads: Floats) -> Floats:
        """So few rows say little about the others, whose curvature goes mostly to the diagonal."""
        trust = (len(rows) / (len(rows) + len(spreads))) ** 0.5
        rows -= self._centres[output, self._columns]
        rows *= np.sqrt(curvatures + trust * (factors - curvatures))[:, None]
        unexplained = max(1 - np.vdot(rows, rows) / spreads.sum(), LEAST_REST)
        rest = self._objective.penalty.l2 + unexplained * spreads
        inverse = np.divide(1, rest, out=np.zeros(len(rest), rows.dtype), where=rest > 0)
        self._diagonal[output, self._columns] = inverse
        roots = np.sqrt(inverse)
        rows *= roots * (spreads > 0)
        inner = rows @ rows.T
        np.einsum("ii->i", inner)[:] += 1
        rows *= roots
        return _solve_with_factor(inner, rows)

    def _own(self, outputs: slice) -> slice:
        """The outputs' Hessians, which may be one for all."""
        return outputs if len(self._centres) > 1 else slice(1)

    def hidden_gain(self, gradient: Floats, outputs: slice) -> float:
        """What a step could gain if rows with huge values gave way, which Newton's method cannot foresee."""
        own = self._own(outputs)
        if not self._fleeting[own].any():
            return 0.0
        reduced = gradient[:, self._columns] - self._centres[own, self._columns] * gradient[:, -1:]
        return float(np.vdot(np.square(reduced, dtype=float), self._fleeting[own])) / 2

    def flat_gain(self, weights: Floats, outputs: slice) -> float:
        """The gain that would seem to be left, if all the weights lay along a direction that only the penalty curves.

        A diagonal takes it to be as curved as the columns are. Infinite if every such direction has been measured.
        """
        own, l2 = self._own(outputs), self._objective.penalty.l2
        if not l2 or self._thorough[own].all():
            return np.inf
        penalties = 0.5 * l2 * np.vecdot(weights, weights)
        return float(penalties @ self._penalty_shares[own])

    def _through_factors(self, vectors: Floats, own: slice) -> Floats:
        """Each output's vectors go in turn, while its matrix is in cache."""
        vectors = vectors.transpose(1, 0, 2)[:, :, None]
        factors = self._factors[own, None]
        products = (vectors @ factors.mT @ factors)[:, :, 0].transpose(1, 0, 2)
        return -products if self._from_few_rows else products

    def solve(self, gradients: Floats, outputs: slice) -> Floats:
        """For several gradients of these outputs, as (gradients, outputs, features + 1)."""
        own = self._own(outputs)
        centres = self._centres[own]
        by_bias = gradients[..., -1:]
        reduced = gradients[..., :-1] - centres * by_bias
        steps = np.empty_like(gradients)
        weights = steps[..., :-1]
        if self._all_rows:
            for place, output in enumerate(range(len(self._centres))[own]):
                weights[:, place] = self._all_rows.solve(output, reduced[:, place])
        else:
            np.multiply(reduced, self._diagonal[own], out=weights)
            weights[..., self._columns] += self._through_factors(reduced[..., self._columns], own)
        steps[..., -1:] = by_bias * self._bias_inverse[own] - np.vecdot(weights, centres)[..., None]
        return steps


def _clear_constant_columns(spreads: Floats, totals: Vector, rows: Rows) -> None:
    """In place. The rows that have curvature may lie close together, so a column is constant only if all rows do."""
    far = np.flatnonzero(rows.offset)
    if len(far):
        far = far[is_rounding(rows.outline.variance[far], rows.offset[far], np.float32)]
        stored = np.float32 if rows.outline.single_precision else float
        spreads[:, far] *= ~is_rounding(spreads[:, far] / totals, rows.offset[far], stored)

"""An approximation of the objective's Hessian that is quick to invert, for preconditioning.

With the bias eliminated, an output's Hessian is Σ hᵢ(xᵢ − μ)(xᵢ − μ)ᵀ + l2·I, where hᵢ is the loss's curvature at row
i and μ is the rows' mean under h. The approximation has its exact diagonal, and a dense block on the commonest columns,
which is where correlated features are. The block comes from a sample of the rows, drawn in proportion to h.

A narrow problem has all its columns in the block and all its rows in the sample. That is Newton's method.
"""

from threading import Event
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from torchgd.formulas.losses import SQUARED, Loss
from torchgd.formulas.objective import Objective
from torchgd.formulas.operations import Number, where
from torchgd.matrix.arrays import Floats, Indices, Vector, as_dense, rounding_of
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Outline, Rows, Sums
from torchgd.parallel import side_by_side

WIDEST = 1024  # columns in a block
ROWS_PER_COLUMN = 6  # in the sample
WAITING_ENTRIES = 1 << 21
# Work is counted in the multiply-adds of a large matrix product.
FREE_WORK = 3e7  # about a millisecond
CALL_WORK = 3e6  # of Python's calls, for one output and one block of rows
SINGLE_PRECISION_WORK = 1e8  # a smaller block is measured in float64, whatever the rows are
PASSES_WORTH = 6  # the blocks may take as long as this many passes


class Plan(NamedTuple):
    """What to measure.

    Attributes:
        columns: those in the block.
        share: of the rows in its sample.
        blocks: one for each output, or one for all.
        cost: of measuring, in passes.
    """

    columns: Indices
    share: float
    blocks: int
    cost: float

    def is_exact(self, objective: Objective, rows: Rows) -> bool:
        """Whether it gives the Hessian itself."""
        own = self.blocks == rows.outputs or objective.loss is SQUARED
        return len(self.columns) == rows.features and self.share == 1 and own and not objective.loss.tied


def pass_work(outline: Outline, outputs: int) -> float:
    """Thin products wait on memory, sparse ones more so, and the formulas take their time for each score."""
    products = max(outputs, 16) if outline.dense else 16 * max(outputs, 4)
    return outline.rows * (2 * outline.entries * products + 400 * outputs)


def plan_for(objective: Objective, rows: Rows) -> Plan:
    outline, one_pass = rows.outline, pass_work(rows.outline, rows.outputs)
    budget = FREE_WORK + PASSES_WORTH * one_pass
    # A column that few rows have is nearly independent of the others.
    common = int(np.count_nonzero(outline.filled >= min(0.005, 1 / rows.features)))

    def work(blocks: int, width: int, sampled: float) -> float:
        return blocks * (min(sampled, outline.rows) * width * (width / 2 + 100) + width**3 + CALL_WORK * outline.blocks)

    def plan(blocks: int, width: int, sampled: float) -> Plan:
        columns = np.sort(np.argsort(-outline.filled, kind="stable")[:width])
        return Plan(columns, min(1, sampled / outline.rows), blocks, 1 + work(blocks, width, sampled) / one_pass)

    own = 1 if objective.loss is SQUARED else rows.outputs
    if rows.features <= WIDEST and work(own, rows.features, outline.rows) <= FREE_WORK + one_pass:
        return plan(own, rows.features, outline.rows)
    width = min(WIDEST, common if outline.dense or rows.features <= WIDEST else min(common, 256))
    for blocks in (own, 1):
        if work(blocks, width, ROWS_PER_COLUMN * width) <= budget:
            return plan(blocks, width, max(ROWS_PER_COLUMN * width, one_pass / (blocks * (width + 1) * (width + 200))))
    while width and work(1, width, ROWS_PER_COLUMN * width) > 4 * budget:
        width = width * 3 // 4
    return plan(1, width, ROWS_PER_COLUMN * width)


def bounded_curvature(loss: Loss, z: Number, y: Number) -> Number:
    """Where a regression's loss is straight, as Huber's is far out, Newton's step would have no end.

    Such rows get a tenth of the curvature of the parabola that has their value and slope.
    """
    assert loss.curvature
    curvature = loss.curvature(z, y)
    if loss.takes_classes or loss is SQUARED:
        return curvature
    return where(curvature > 0, curvature, 0.05 * loss.slope(z, y) ** 2 / loss.value(z, y))


def _sample(curvature: Vector, count: float) -> tuple[Indices, Vector]:
    """About so many rows, each as likely as its curvature, and factors that make their sum stand for all."""
    if count >= len(curvature) or not curvature.any():
        rows = np.flatnonzero(curvature)
        return rows, curvature[rows]
    chances = np.minimum(1, curvature * (count / curvature.sum()))
    rows = np.flatnonzero(np.diff(np.floor(0.5 + chances.cumsum()), prepend=0))
    return rows, curvature[rows] / chances[rows]


class Gram:
    """Σ aaᵀ over rows a that come a few at a time. They wait until there are enough for a quick product."""

    def __init__(self, rows: Floats) -> None:
        self._waiting, self._sum = [rows], np.zeros(())

    def __iadd__(self, other: "Gram") -> Self:
        self._waiting += other._waiting
        self._sum = self._sum + other._sum if other._sum.ndim else self._sum
        if sum(rows.size for rows in self._waiting) >= WAITING_ENTRIES:
            self.matrix()
        return self

    def matrix(self) -> Floats:
        if self._waiting:
            rows = np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            self._waiting, self._sum = [], self._sum + rows.T @ rows if self._sum.ndim else rows.T @ rows
        return self._sum


def measure(block: Block, curvature: Number, plan: Plan, centre: Vector) -> Sums:
    """One block of rows' part of the sums that `Preconditioner` takes.

    Args:
        curvature: each row's, for each output, or as one column for them all.
        centre: a point near the rows, from which they are measured so that their products keep their digits.
    """
    on_host, width, grams = block.fetch(curvature), len(plan.columns), []
    dtype = block.dtype if plan.blocks * width**3 > SINGLE_PRECISION_WORK else float
    for own in on_host.T if plan.blocks > 1 else [on_host.mean(1)]:
        rows, factors = _sample(own.astype(float), plan.share * len(block))
        taken = block.X if len(rows) == len(block) else block.X[rows]
        A = np.ones((len(rows), width + 1), dtype)
        A[:, :width] = as_dense(taken if width == taken.shape[1] else taken[:, plan.columns])
        A[:, :width] -= centre[plan.columns].astype(dtype)
        A *= np.sqrt(factors, dtype=dtype)[:, None]
        grams.append(Gram(A))
    return [block.total(curvature), block.column_sums(curvature), block.column_squares(curvature), *grams]


class Preconditioner:
    """Applies the inverse of the approximate Hessian.

    Args:
        sums: from `measure`, added up over all the rows.
    """

    def __init__(self, objective: Objective, rows: Rows, plan: Plan, sums: Sums) -> None:
        totals, firsts, squares, *grams = sums
        self.sums = [totals, firsts, squares, *(np.empty(0) for _ in grams)]  # the checkpoint's
        l2, dtype = objective.penalty.l2, firsts.dtype
        # A bias without curvature is between kinks. It takes a step of the gradient's size, for the line search to cut.
        totals = np.where(totals > 0, totals, 1)
        self.centres = firsts / totals.astype(dtype) * objective.intercept
        self._bias_inverse = (objective.intercept / totals).astype(dtype)
        spreads = np.maximum(squares - self.centres * firsts, rounding_of(dtype) * squares)
        # A column whose values differ by rounding alone is constant, and the bias stands for it.
        rounding = rounding_of(np.float32 if rows.outline.single_precision else float) * rows.offset
        varies = spreads > np.square(rounding)[:, None] * totals if rounding.any() else spreads > 0
        self._inverse = np.divide(1, spreads + l2, out=np.zeros_like(spreads), where=varies | (l2 > 0))
        self._columns = plan.columns
        self._sizes = totals / totals.mean() if plan.blocks == 1 else np.ones(len(totals))
        self._factors: list[tuple[Floats, Floats]] = [(np.empty(0), np.empty(0))] * len(grams)

        def factorise(index: int, cancelled: Event) -> None:
            gram = grams[index].matrix() if isinstance(grams[index], Gram) else grams[index]
            own = slice(index, index + 1) if plan.blocks > 1 else slice(None)
            usable = self._inverse[plan.columns, own].any(1)
            self.sums[3 + index] = gram
            self._factors[index] = _factor(gram, spreads[plan.columns, own].mean(1), usable, objective)

        if len(plan.columns):
            side_by_side(factorise, range(plan.blocks), plan.blocks * len(plan.columns) ** 3 / 64)

    def __call__(self, gradients: Floats) -> Floats:
        """For several gradients, each (features + 1, outputs) with the bias last."""
        steps = np.empty_like(gradients)
        reduced = np.multiply(self.centres, gradients[:, -1:], out=steps[:, :-1])
        np.subtract(gradients[:, :-1], reduced, out=reduced)
        in_block = reduced[:, self._columns]
        reduced *= self._inverse
        for index, (factor, scale) in enumerate(self._factors if len(self._columns) else ()):
            own = slice(index, index + 1) if len(self._factors) > 1 else slice(None)
            right = in_block[:, :, own].transpose(0, 2, 1)
            solve = lapack.get_lapack_funcs("potrs", [factor])
            solved = solve(factor, (right * scale).reshape(-1, len(scale)).T, lower=True)[0].T * scale
            right[:] = solved.reshape(right.shape)
        reduced[:, self._columns] = in_block / self._sizes
        steps[:, -1] = gradients[:, -1] * self._bias_inverse - np.einsum("njk,jk->nk", reduced, self.centres)
        return steps


def _factor(gram: Floats, spreads: Floats, usable: Any, objective: Objective) -> tuple[Floats, Floats]:
    """The Cholesky factor of a block scaled to a unit diagonal, and the factors that scale it."""
    sums, total = gram[-1, :-1], gram[-1, -1]
    hessian = gram[:-1, :-1] - np.outer(sums, sums * (objective.intercept / total if total else 0))
    # A sample can miss the few rows that give a column most of its size.
    diagonal = np.maximum(hessian.diagonal(), spreads / 2) + objective.penalty.l2
    scale = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=usable).astype(gram.dtype)
    hessian *= scale
    hessian *= scale[:, None]
    ridge = 10 * rounding_of(gram.dtype)  # for directions without any effect, as between one-hot columns and the bias
    while ridge < len(gram) * 100:
        np.fill_diagonal(hessian, 1 + ridge)
        factor, failed = lapack.get_lapack_funcs("potrf", [hessian])(hessian.T, lower=True, clean=False)
        if not failed:
            return factor, scale
        ridge *= 100
    return np.eye(len(scale), dtype=gram.dtype), scale

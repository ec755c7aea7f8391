"""Measure the objective's curvature in a pass over the rows, as much of it as is worth the time.

With the bias eliminated, an output's Hessian is Σ hᵢ(xᵢ − μ)(xᵢ − μ)ᵀ + l2·I, where hᵢ is the loss's curvature at row
i and μ is the rows' mean under h. A pass gives μ and the diagonal exactly. For the products between columns it keeps a
sample of the rows, drawn in proportion to h, on the commonest columns, which is where correlated features are.

A narrow problem takes all its columns and all its rows, and so gets the Hessian itself. A short one may get
it too, by keeping its rows.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from torchgd.formulas.losses import SQUARED, Loss
from torchgd.formulas.objective import Objective
from torchgd.formulas.operations import Number, where
from torchgd.matrix.arrays import Floats, Indices, Vector, as_dense
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Outline, Rows, Sums

SPARSE_COLUMNS = 256  # the commonest. A column that few rows have is nearly independent of the others
ROWS_PER_COLUMN = 4  # in a sample, for its products to stand for those of all the rows
SAMPLE_ENTRIES, ROW_PRODUCTS = 1 << 23, 1 << 24  # limits on memory
WOODBURY_RANGE = 1e12  # X's sum of squares over the penalty. Woodbury's identity loses as many digits as this has
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread over [0, 1) more evenly than random numbers, and need no seed
# Work is counted in the multiply-adds of a large matrix product.
FREE_WORK = 3e7  # about a millisecond
CALL_WORK = 3e6  # of Python's calls, for one output
GATHER_WORK = 400  # of copying and scaling an entry of a sample
MOST_COST = 300  # passes, for one Newton step
PASSES_WORTH = 3  # the samples may take as long as this many passes


class Plan(NamedTuple):
    """What to measure.

    Attributes:
        columns: those whose products are taken.
        hessians: one for each output, or one that they share.
        sampled: the number of rows for each; infinite for all of them.
        cost: of measuring, in passes.
        exact: whether it gives the Hessian itself.
        thorough: whether it takes every column, and enough rows to show any flat direction between them.
        by_rows: whether it keeps all the rows, to invert the Hessian through the products between those.
    """

    columns: Indices
    hessians: int
    sampled: float
    cost: float
    exact: bool
    thorough: bool
    by_rows: bool = False


def pass_work(outline: Outline, outputs: int) -> float:
    """Thin products wait on memory, sparse ones more so, and each score and each weight takes its time."""
    products = max(outputs, 16) if outline.dense else 16 * max(outputs, 4)
    return outline.rows * (2 * outline.entries * products + 400 * outputs) + 800 * len(outline.mean) * outputs


def _plan_by_rows(objective: Objective, rows: Rows) -> Plan | None:
    """Newton's method for a loss with a margin, on fewer rows than features, if that is the quicker way.

    Nearly all such rows end at their margin, where the curvature jumps from the penalty's to a row's squared length.
    L-BFGS then takes some ten passes for each unit in the root of that ratio, and Newton's method about ten steps.
    """
    outline, l2, count = rows.outline, objective.penalty.l2, rows.outline.rows
    copied = count * outline.entries * (rows.ranks.size - 1)  # the rows stay where they lie, but ranks exchange them
    fits = rows.outputs * count**2 <= ROW_PRODUCTS and copied <= 8 * ROW_PRODUCTS
    if not (objective.loss.margin and l2 and count <= rows.features and fits):
        return None
    work = count**2 * rows.features / 2 + rows.outputs * (count**3 / 6 + 32 * count * rows.features + CALL_WORK)
    cost, ratio = 1 + work / pass_work(outline, rows.outputs), (outline.variance + outline.mean**2).sum() / l2
    worthwhile = cost <= min(ratio**0.5, MOST_COST) and ratio * count <= WOODBURY_RANGE
    return Plan(np.arange(rows.features), rows.outputs, np.inf, cost, True, True, by_rows=True) if worthwhile else None


def plan_for(objective: Objective, rows: Rows, worth: float = PASSES_WORTH) -> Plan:
    """The most that can be measured in the time of `worth` passes."""
    outline, one_pass = rows.outline, pass_work(rows.outline, rows.outputs)
    hessians = 1 if objective.loss is SQUARED else rows.outputs

    def work(width: int, sampled: float) -> float:
        side = min(width, sampled)
        return hessians * (sampled * width * (side / 2 + GATHER_WORK) + side**3 / 2 + CALL_WORK)

    whole = hessians * (outline.rows * rows.features * (rows.features / 2 + 100) + CALL_WORK)
    whole += rows.features**3 / 2 * hessians + min(hessians, rows.features) * CALL_WORK * outline.blocks
    if whole <= 3 * FREE_WORK + worth * one_pass and (
        worth > PASSES_WORTH or rows.features <= outline.rows + SPARSE_COLUMNS
    ):
        return Plan(np.arange(rows.features), hessians, np.inf, 1 + whole / one_pass, not objective.loss.tied, True)
    if by_rows := _plan_by_rows(objective, rows):
        return by_rows
    width = min(rows.features, max(SPARSE_COLUMNS, int(2 * outline.entries)))
    sampled = min(outline.rows, max(ROWS_PER_COLUMN * width, 1024), SAMPLE_ENTRIES / (hessians * max(width, 1)))
    while sampled > 8 and work(width, sampled) > FREE_WORK + worth * one_pass:
        sampled *= 0.75
        if not outline.dense:  # fewer columns, but enough rows for them
            width = max(min(width, int(sampled / ROWS_PER_COLUMN)), int(np.sum(outline.filled > 0.5)), 1)
    thorough = width == rows.features and sampled >= ROWS_PER_COLUMN * width
    columns = np.sort(np.argpartition(-outline.filled, width - 1)[:width])
    return Plan(columns, hessians, sampled, 1 + work(width, sampled) / one_pass, False, thorough)


def bounded_curvature(loss: Loss, z: Number, y: Number, slopes: Number) -> Number:
    """The loss's curvature, raised where it is so small beside the slope that Newton's step would be far too long."""
    if loss.tied:  # softmax's |slope| is at least its p(1 − p), and much more only on rows that are far wrong
        return abs(slopes)
    assert loss.curvature
    curvature = loss.curvature(z, y)
    if loss.takes_classes or loss is SQUARED:
        return curvature
    # Where a loss is straight, as Huber's is far out: a tenth of that of the parabola with this value and slope.
    return where(curvature > 0, curvature, 0.05 * slopes * slopes / loss.value(z, y))


class Drawn(NamedTuple):
    """One output's rows from one block, or from all.

    Attributes:
        curvatures, factors: each row's own h, and the h of all the rows that it stands for.
    """

    rows: Floats
    curvatures: Floats
    factors: Floats


@dataclass
class Sample:
    """Rows for each output, in order of the outputs within each part. Those of two blocks add up to that of both."""

    parts: list[tuple[Indices, Drawn]]  # with where each output's rows begin

    def __iadd__(self, other: "Sample") -> Self:
        self.parts += other.parts
        return self

    def by_output(self) -> list[Drawn]:
        counts = np.array([np.diff(starts) for starts, _ in self.parts])
        ends = counts.T.cumsum().reshape(counts.T.shape).T  # of each part's rows of each output, once they are merged
        merged = Drawn(*(np.empty((counts.sum(), *own.shape[1:]), own.dtype) for own in self.parts[0][1]))
        for (starts, drawn), own_counts, own_ends in zip(self.parts, counts, ends, strict=True):
            places = np.arange(starts[-1]) + np.repeat(own_ends - starts[1:], own_counts)
            for whole, part in zip(merged, drawn, strict=True):
                whole[places] = part
        return [Drawn(*own) for own in zip(*(np.split(whole, ends[-1, :-1]) for whole in merged), strict=True)]


def _gathered(block: Block, rows: Indices, plan: Plan) -> Floats:
    X, narrower = block.X, len(plan.columns) < block.X.shape[1]
    if len(rows) > len(block) // 4:  # as with many outputs
        return as_dense((X[:, plan.columns] if narrower else X).astype(block.dtype, copy=False)).take(rows, axis=0)
    return as_dense((X[rows][:, plan.columns] if narrower else X[rows]).astype(block.dtype, copy=False))


def _draw(block: Block, curvatures: Floats, plan: Plan, totals: Vector) -> Sample:
    threshold = (totals / plan.sampled).astype(curvatures.dtype)[:, None]
    chances = ((1 + np.arange(len(block))) * GOLDEN % 1).astype(curvatures.dtype)
    outputs, rows = np.divmod(np.flatnonzero(curvatures > threshold * chances), len(block))
    own = curvatures[outputs, rows]
    drawn = Drawn(_gathered(block, rows, plan), own, np.maximum(own, threshold[outputs, 0]))
    return Sample([(np.searchsorted(outputs, np.arange(plan.hessians + 1)), drawn)])


def _products(block: Block, curvatures: Floats, centre: Vector) -> Vector:
    """Σ h·aaᵀ for each output, where a = (x − centre, 1)."""
    rows = np.ones((len(block), len(centre) + 1))
    np.subtract(as_dense(block.X), centre, out=rows[:, :-1])
    if len(curvatures) > rows.shape[1]:  # one product serves many outputs
        pairs = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)
        return (curvatures @ pairs).reshape(len(curvatures), rows.shape[1], -1)
    products = np.empty((len(curvatures), len(centre) + 1, len(centre) + 1))
    for product, own in zip(products, curvatures, strict=True):
        curved = np.flatnonzero(own)
        scaled = (rows if len(curved) == len(rows) else rows[curved]) * np.sqrt(own[curved], dtype=float)[:, None]
        np.matmul(scaled.T, scaled, out=product)
    return products


def measure(block: Block, curvature: Number, plan: Plan, rows: Rows, totals: Vector | None) -> Sums:
    """One block's part of what `Preconditioner` takes besides Σh: the exact products, or rows, Σhx and Σhx².

    Args:
        curvature: each row's, for each output.
        totals: about what Σh is over all the rows, if that is known.
    """
    curvature = curvature[:, : plan.hessians]
    on_host = block.fetch(curvature).T
    if plan.sampled == np.inf and not plan.by_rows:
        return [_products(block, on_host, rows.outline.mean - rows.offset)]
    totals = block.total(curvature) * (rows.outline.rows / len(block)) if totals is None else totals[: plan.hessians]
    return [
        [(block.X, on_host)] if plan.by_rows else _draw(block, on_host, plan, totals),
        block.column_sums(curvature),
        block.column_sums(curvature, squared=True),
    ]

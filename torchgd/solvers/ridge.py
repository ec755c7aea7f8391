"""Choose a ridge penalty from the training rows, without holding any out.

Ridge regression is the posterior mean when the noise and the weights are normal, with alpha the ratio of their
variances. The alpha under which the targets are likeliest (the marginal likelihood, or evidence; MacKay, 1992) is far
steadier than cross-validation's where rows are few, and it does not depend on their number. So wide data can use a
sample of its rows.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from torchgd.matrix.arrays import Features, Vector, as_dense, evenly_spaced, moved, require_finite, stored_values
from torchgd.matrix.block import Block
from torchgd.matrix.gram import centred_row_products
from torchgd.matrix.rows import Rows, Sums

LARGEST = 1500  # side of the matrix that is factorised
MOST_WORK = 1e10  # multiply-adds in it
STEP, LOWEST, HIGHEST = 10**0.5, -18, 14  # the values tried are powers of the step
ROWS_PER_FEATURE = 4  # with as many, copied rows are unlikely to make a perfect fit possible
NEAR = 0.05  # of the usual squared distance between rows: a nearer one with the same target is a copy
PRIOR_LIMIT = 12  # where rows are too few to decide, a prior keeps alpha near 1. This much evidence overrules it


def _origin(rows: Rows) -> Vector:
    """A point from which sums keep their digits, and which leaves sparse columns sparse."""
    return np.where(rows.outline.filled > 0.5, rows.outline.mean, 0.0)


def _by_columns(rows: Rows) -> tuple[Vector, Vector, Vector, float]:
    """XᵀX, XᵀY, each target's sum of squares, all about their means; and the number of rows."""
    outline = rows.outline
    origin = _origin(rows)

    def of_block(block: Block) -> Sums:
        X = moved(block.X.astype(float, copy=False), origin)
        Y = block.targets() - outline.target_mean
        ends = np.column_stack([Y, np.ones(len(block))])
        return [as_dense(X.T @ X), X.T @ ends, ends.sum(0), np.square(Y).sum(0)]

    gram, mixed, sums, squares = rows.sum(of_block)
    count = sums[-1]
    means = mixed[: rows.features, -1] / count
    gram -= count * np.outer(means, means)
    return gram, mixed[:, :-1] - np.outer(means, sums[:-1]), squares - sums[:-1] ** 2 / count, count


def _sample(rows: Rows) -> tuple[Features, Vector]:
    """At most `LARGEST` rows and their targets, from all the shards. Every rank gets the same."""
    share = min(1.0, LARGEST / rows.outline.rows)

    def of_block(block: Block) -> Sums:
        taken = evenly_spaced(len(block), math.ceil(share * len(block)))
        return [[block.X[taken].astype(float)], [block.targets()[taken]]]

    Xs, Ys = rows.sum(of_block)
    X = np.vstack(Xs) if rows.outline.dense else scipy.sparse.vstack(Xs, "csr")
    Y = np.vstack(Ys)
    taken = evenly_spaced(len(Y), LARGEST)
    return moved(X[taken], _origin(rows)), Y[taken]


def _by_rows(rows: Rows) -> tuple[Vector, Vector]:
    """XXᵀ and Y for a sample, about its means.

    Copied rows are left out: each agrees exactly with its original, and would pass for proof that there is no noise.
    But rows that differ in few places, as in one category, repeat by chance, which is real evidence.
    """
    X, Y = _sample(rows)
    products = as_dense(X @ X.T)
    places_apart = np.count_nonzero(stored_values(X[1:] - X[:-1])) / len(Y)  # between one row and the next
    if places_apart > 2 * np.log2(len(Y)):  # the bits that it takes for no two rows to be equal by chance
        distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        targets = np.unique(Y, axis=0, return_inverse=True)[1].ravel()  # a number for each row's
        copies = (distances < NEAR * np.median(distances)) & (targets[:, None] == targets)
        kept = ~np.tril(copies, -1).any(1)
        products, Y = products[np.ix_(kept, kept)], Y[kept]
    return centred_row_products(products, np.full(len(Y), 1 / len(Y))), Y - Y.mean(0)


def _negative_log_evidence(rows: Rows) -> Callable[[float], float]:
    """−2·log of the evidence, but for a constant, as a function of alpha."""
    outline = rows.outline
    tall = rows.features <= LARGEST and outline.rows >= min(ROWS_PER_FEATURE * rows.features, 2 * LARGEST)
    if tall and (rows.features <= LARGEST // 10 or outline.rows * outline.entries**2 <= MOST_WORK):
        matrix, right, squares, count = _by_columns(rows)
    else:
        matrix, right = _by_rows(rows)
        squares = None
        count = len(matrix)
    require_finite(matrix.trace(), stored_values(rows.read(0)[0]))

    def at(alpha: float) -> float:
        factor, failed = lapack.dpotrf((matrix / alpha + np.eye(len(matrix))).T, lower=True, overwrite_a=True)
        if failed:
            return np.inf
        explained = np.square(lapack.dtrtrs(factor, right, lower=True)[0]).sum()
        left = explained if squares is None else max(squares.sum() - explained / alpha, 1e-15 * squares.sum())
        fit = (count - 1) * np.log(left + np.finfo(float).tiny) + 2 * np.log(factor.diagonal()).sum()
        return float(fit + min(PRIOR_LIMIT, 2 * np.log(alpha + 1 / alpha)))

    return at


def choose_ridge(rows: Rows) -> float:
    """The nearest local optimum to alpha = 1, which suits features of about unit size."""
    negative_log_evidence = _negative_log_evidence(rows)

    @cache
    def cost(power: int) -> float:
        return negative_log_evidence(STEP**power)

    power = 0
    for direction in (1, -1):
        while LOWEST <= power + direction <= HIGHEST and cost(power + direction) < cost(power):
            power += direction
    # Too little penalty costs more than too much, so one that is within a standard error of the best is preferred.
    if cost(power + 1) < cost(power) + 1:
        power += 1
    if cost(LOWEST) < cost(power):  # the targets have no noise
        power = LOWEST
    return float(f"{STEP**power:.2g}")

"""Coordinate descent on a quadratic with an elastic-net penalty, as in glmnet (Friedman, Hastie and Tibshirani, 2010).

minimise  g·d + ½ Σ hᵢ((xᵢ − μ)·d)² + penalty(w + d)  over the step d

μ is the rows' mean under h, which eliminates the bias. It is never subtracted from the data, so sparse columns stay so.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from torchgd.formulas.penalties import Penalty, proximal_step
from torchgd.matrix.arrays import Vector
from torchgd.matrix.compiled import Matrix, add_weighted_row, as_matrix, dot
from torchgd.runtime.jit.loops import entry

ROUNDS, SWEEPS = 40, 5  # at most so many rounds of so many sweeps
ROUGH = 0.1  # an accuracy at which the weights that are zero need no second look


class Quadratic(NamedTuple):
    columns: Matrix  # its rows are X's columns
    curvatures: Vector  # h
    mean: Vector  # μ
    diagonal: Vector  # each column's Σ hᵢ(xᵢ − μ)²
    gradient: Vector  # g


@entry
def sweep(model: Quadratic, l1: float, l2: float, w: Vector, changes: Vector, every: bool) -> float:
    """Jump to the minimum along each axis in turn. Returns how far the objective fell.

    Args:
        changes: hᵢ·xᵢ·d for the step so far, which is kept up to date.
        every: whether the weights that are zero get a turn too. Most of them stay zero.
    """
    total, weight, gain = changes.sum(), model.curvatures.sum(), 0.0
    for j in range(len(w)):
        if model.diagonal[j] + l2 > 0 and (every or w[j] != 0):
            slope = model.gradient[j] + dot(model.columns, j, changes) - model.mean[j] * total
            new = proximal_step(w[j], slope, model.diagonal[j], l1, l2)
            step = new - w[j]
            if step != 0:
                gain -= step * (slope + 0.5 * model.diagonal[j] * step + 0.5 * l2 * (new + w[j]))
                gain -= l1 * (abs(new) - abs(w[j]))
                add_weighted_row(model.columns, j, step, model.curvatures, changes)
                w[j], total = new, total + step * model.mean[j] * weight
    return gain


def minimise(model: Quadratic, penalty: Penalty, w: Vector, accuracy: float) -> None:
    """Sweep until a round gains only this share of what all have gained.

    After each round, the combination of its iterates whose steps cancel most is tried (Anderson acceleration; Bertrand
    and Massias, 2021).
    """
    h, start, changes, whole = model.curvatures, w.copy(), np.zeros(len(model.curvatures)), 0.0

    def value(w: Vector, changes: Vector) -> float:
        moves = np.divide(changes, h, out=np.zeros(len(h)), where=h > 0)
        return (
            model.gradient @ (w - start)
            + moves @ (changes - h * (model.mean @ (w - start))) / 2
            + penalty.value(w).sum()
        )

    for _ in range(ROUNDS):
        iterates, gains = [np.concatenate([w, changes])], []
        for number in range(SWEEPS):
            gains.append(sweep(model, penalty.l1, penalty.l2, w, changes, number == 0))
            iterates.append(np.concatenate([w, changes]))
            if gains[-1] <= accuracy * (whole + sum(gains)) / SWEEPS:
                break
        whole += sum(gains)
        if len(gains) == 1 or (len(gains) < SWEEPS and accuracy >= ROUGH):
            return
        steps = np.diff(np.array(iterates)[:, : len(w)], axis=0) * np.sqrt(model.diagonal)
        shares = np.linalg.lstsq(steps @ steps.T, np.ones(len(steps)), rcond=1e-12)[0]
        leap = np.split(shares / shares.sum() @ iterates[1:], [len(w)])
        if value(*leap) < value(w, changes):
            w[:], changes[:] = leap
    sweep(model, penalty.l1, penalty.l2, w, changes, True)  # a leap leaves no exact zeros


def minimise_by_gram(gram: Vector, gradient: Vector, penalty: Penalty, w: Vector, accuracy: float) -> None:
    """The same, given the quadratic's matrix. Between rounds, the weights that are not zero are solved for exactly."""
    # Any columns with this Gram matrix give the same quadratic, and its Cholesky factor's are the shortest.
    factor, order, rank, _ = lapack.dpstrf(gram, tol=0, lower=True)
    root, start, whole = np.tril(factor)[np.argsort(order), : max(rank, 1)], w.copy(), 0.0
    model = Quadratic(as_matrix(root), np.ones(root.shape[1]), np.zeros(len(w)), gram.diagonal().copy(), gradient)
    for _ in range(ROUNDS):
        changes = (w - start) @ root
        gain = sum(sweep(model, penalty.l1, penalty.l2, w, changes, True) for _ in range(2 * SWEEPS))
        whole, support = whole + gain, np.flatnonzero(w)
        if gain <= 1e-3 * accuracy * whole or not len(support):
            return
        own, hessian = w[support], gram[np.ix_(support, support)]
        slopes = (gradient + gram @ (w - start))[support] + penalty.l1 * np.sign(own) + penalty.l2 * own
        hessian[np.diag_indices(len(own))] += penalty.l2 + 1e-12 * hessian.diagonal()
        _, step, failed = lapack.dposv(hessian, -slopes)
        if not failed:  # go as far as the signs hold
            reach = np.divide(-own, step, out=np.full(len(own), np.inf), where=own * step < 0)
            w[support] = np.where(reach <= min(1, reach.min()), 0, own + min(1, reach.min()) * step)

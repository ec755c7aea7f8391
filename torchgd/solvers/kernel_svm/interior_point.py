"""Solve a small SVM dual by an interior-point method. Unlike SMO's, its steps do not grow in number with C.

This is Mehrotra's predictor-corrector method. Each bound on a coefficient has a slack, its distance from that bound,
and a multiplier. Newton's steps drive their products to zero together, while both stay positive.
"""

import threading
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from torchgd.matrix.arrays import Indices, Vector
from torchgd.solvers.kernel_svm.smo import Subproblem

MOST_STEPS = 50
PRECISION = 1e-9  # of a slack times its multiplier, both in margins
MOST_GROWTH = 1e6  # stands in for a huge or infinite C: in one solve, no α grows past this many times the largest
DAMPING = 2e-14  # a hundred roundings. Where K has a low rank, rounding would otherwise steer the steps
TO_BOUNDARY = 0.99  # the share of the way to zero that one step may take a slack or a multiplier
DIRECTIONS = np.array([[1.0], [-1.0]])  # how the lower and the upper slack change as β rises


class _Point(NamedTuple):
    """An iterate, or a change in one. The arrays are (2, rows): for the lower bounds, and then for the upper."""

    slacks: Vector
    multipliers: Vector
    bias: float

    @property
    def mean_product(self) -> float:
        return (self.slacks * self.multipliers).mean()

    def moved(self, step: "_Point", length: float) -> "_Point":
        return _Point(
            slacks=self.slacks + length * step.slacks,
            multipliers=self.multipliers + length * step.multipliers,
            bias=self.bias + length * step.bias,
        )

    def longest(self, step: "_Point") -> float:
        """The share of the step, at most 1, that keeps the slacks and the multipliers positive."""
        slack_fall = float((-step.slacks / self.slacks).max())
        multiplier_fall = float((-step.multipliers / self.multipliers).max())
        return 1 / max(1.0, slack_fall / TO_BOUNDARY, multiplier_fall / TO_BOUNDARY)


def _predictor_corrector_step(point: _Point, cholesky: Vector, residuals: Vector, imbalance: float) -> _Point:
    """Two of Newton's steps with one factored matrix. The first shows what the second should aim for.

    Args:
        residuals: each row's target minus its score at the point.
        imbalance: by how much Σβ at the point exceeds what it must be.
    """
    per_bias = lapack.dpotrs(cholesky, np.ones(len(cholesky)), lower=True)[0]

    def newton_step(products: Vector) -> _Point:
        """Towards these products of slack and multiplier."""
        beta_step = lapack.dpotrs(cholesky, residuals + (DIRECTIONS * products / point.slacks).sum(0), lower=True)[0]
        bias_step = (beta_step.sum() + imbalance) / per_bias.sum()
        slack_step = DIRECTIONS * (beta_step - bias_step * per_bias)
        multiplier_step = (products - point.multipliers * slack_step) / point.slacks - point.multipliers
        return _Point(slack_step, multiplier_step, bias_step)

    predictor = newton_step(np.zeros_like(point.slacks))
    reached = point.moved(predictor, point.longest(predictor)).mean_product
    return newton_step(reached**3 / point.mean_product**2 - predictor.slacks * predictor.multipliers)


@np.errstate(all="ignore")  # a step that is not finite ends the search
def solve_exactly(problem: Subproblem, rows: Indices, cancelled: threading.Event) -> bool:
    """Move these rows' β to their optimum, and update all residuals. Returns False if rounding prevents that."""
    K = problem.K[np.ix_(rows, rows)].astype(float, copy=False)
    diagonal = np.diag_indices(len(rows))
    K[diagonal] *= 1 + np.finfo(problem.K.dtype).eps * len(rows) ** 0.5  # rounding must not make K indefinite
    scale = K[diagonal].mean()  # turns a change in β into one in margins
    first_beta = problem.beta[rows]
    largest = MOST_GROWTH * np.abs(first_beta).max()
    lower = problem.lower[rows].clip(min=-largest)
    upper = problem.upper[rows].clip(max=largest)

    half_widths = np.array([upper - lower] * 2) / 2  # the start is the middle of the bounds
    point = _Point(slacks=half_widths, multipliers=half_widths.mean() / half_widths, bias=0.0)
    infeasibility = 1.0  # the share that is left of the start's errors in the linear conditions
    system = np.empty(K.shape, order="F")
    for _ in range(MOST_STEPS):
        above_lower, below_upper = point.slacks
        beta = np.where(above_lower < below_upper, lower + above_lower, upper - below_upper)  # the exacter of the two
        mean_product = point.mean_product
        precision = PRECISION * max(1.0, 1e-4 * np.abs(beta).mean() * scale)  # huge coefficients have fewer decimals
        if infeasibility < 1e-6 and mean_product * scale < precision:
            at_lower, at_upper = point.slacks * scale < point.multipliers
            return _adopt(problem, rows, np.where(at_lower, lower, np.where(at_upper, upper, beta)))

        system[:] = K.T
        system[diagonal] += (point.multipliers / point.slacks).sum(0) + DAMPING * len(K) * scale
        cholesky, failed = lapack.dpotrf(system, lower=True, clean=False, overwrite_a=True)
        if failed or cancelled.is_set() or not np.isfinite(mean_product):
            return False
        change = beta - first_beta
        residuals = problem.residuals[rows] - K @ change - point.bias
        step = _predictor_corrector_step(point, cholesky, residuals, imbalance=change.sum())
        length = point.longest(step)
        point = point.moved(step, length)
        infeasibility *= 1 - length
    return False


def _adopt(problem: Subproblem, rows: Indices, beta: Vector) -> bool:
    """Take these coefficients if they are feasible and raise the dual."""
    # Setting coefficients to their bounds changed Σβ slightly. The one furthest from its bounds makes up for that.
    lower, upper = problem.lower[rows], problem.upper[rows]
    furthest = np.minimum(beta - lower, upper - beta).argmax()
    beta[furthest] -= (beta - problem.beta[rows]).sum()
    change = beta - problem.beta[rows]
    score_changes = change @ problem.K[rows]
    gain = change @ (problem.residuals - score_changes / 2)[rows]
    if not (lower[furthest] <= beta[furthest] <= upper[furthest] and gain > 0):
        return False
    problem.beta[rows] = beta
    problem.residuals[:] -= score_changes
    return True

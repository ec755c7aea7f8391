"""Solve a small SVM dual by an interior-point method. Unlike SMO's, its steps do not grow in number with C.

This is Mehrotra's predictor-corrector method. Each bound on a coefficient has a slack, its distance from that bound,
and a multiplier. Newton's steps drive their products to zero together, while both stay positive.
"""

import threading

import numpy as np
from scipy.linalg import lapack

from torchgd.matrix.arrays import Indices, Vector
from torchgd.solvers.kernel_svm.smo import Subproblem

MOST_STEPS = 50
PRECISION = 1e-9  # of a slack times its multiplier, both in margins
MOST_GROWTH = 1e6  # stands in for a huge or infinite C: in one solve, no α grows past this many times the largest
DAMPING = 2e-14  # a hundred roundings. Where K has a low rank, rounding would otherwise steer the steps
DIRECTIONS = np.array([[1.0], [-1.0]])  # how the lower and the upper slack change as β rises


def _longest_step(values: Vector, changes: Vector) -> float:
    """The share of the changes, at most 1, that keeps the values positive."""
    return 1 / max(1.0, float((-changes / values).max()) / 0.99)


@np.errstate(all="ignore")  # a step that is not finite ends the search
def solve_exactly(problem: Subproblem, rows: Indices, cancelled: threading.Event) -> bool:
    """Move these rows' β to their optimum, and update all residuals. Returns False if rounding prevents that."""
    K, beta = problem.K[np.ix_(rows, rows)].astype(float, copy=False), problem.beta[rows]
    diagonal = np.diag_indices(len(rows))
    K[diagonal] *= 1 + np.finfo(problem.K.dtype).eps * len(rows) ** 0.5  # rounding must not make K indefinite
    scale, largest = K[diagonal].mean(), MOST_GROWTH * np.abs(beta).max()
    lower, upper = problem.lower[rows].clip(min=-largest), problem.upper[rows].clip(max=largest)

    slacks = np.array([upper - lower] * 2) / 2  # the start is the middle of the bounds
    multipliers, bias, infeasibility = slacks.mean() / slacks, 0.0, 1.0
    system = np.empty(K.shape, order="F")
    for _ in range(MOST_STEPS):
        current = np.where(slacks[0] < slacks[1], lower + slacks[0], upper - slacks[1])
        mean_product, moved = (slacks * multipliers).mean(), current - beta
        if infeasibility < 1e-6 and mean_product * scale < PRECISION * max(1.0, 1e-4 * np.abs(current).mean() * scale):
            at_lower, at_upper = slacks * scale < multipliers
            return _adopt(problem, rows, np.where(at_lower, lower, np.where(at_upper, upper, current)))
        system[:] = K.T
        system[diagonal] += (multipliers / slacks).sum(0) + DAMPING * len(K) * scale
        factor, failed = lapack.dpotrf(system, lower=True, clean=False, overwrite_a=True)
        if failed or cancelled.is_set() or not np.isfinite(mean_product):
            return False
        residuals = problem.residuals[rows] - K @ moved - bias
        per_bias = lapack.dpotrs(factor, np.ones(len(K)), lower=True)[0]

        products = np.zeros_like(slacks)  # what the step aims for. The predictor aims for zero
        for predicting in (True, False):
            step = lapack.dpotrs(factor, residuals + (DIRECTIONS * products / slacks).sum(0), lower=True)[0]
            bias_step = (step.sum() + moved.sum()) / per_bias.sum()  # keeps Σβ as it was
            slack_step = DIRECTIONS * (step - bias_step * per_bias)
            multiplier_step = (products - multipliers * slack_step) / slacks - multipliers
            t = min(_longest_step(slacks, slack_step), _longest_step(multipliers, multiplier_step))
            if predicting:
                reached = ((slacks + t * slack_step) * (multipliers + t * multiplier_step)).mean()
                products = reached**3 / mean_product**2 - slack_step * multiplier_step
        slacks, multipliers = slacks + t * slack_step, multipliers + t * multiplier_step
        bias, infeasibility = bias + t * bias_step, infeasibility * (1 - t)
    return False


def _adopt(problem: Subproblem, rows: Indices, beta: Vector) -> bool:
    """Take these coefficients if they are feasible and raise the dual."""
    # Setting coefficients to their bounds changed Σβ by a hair. The one with the most room makes up for that.
    lower, upper = problem.lower[rows], problem.upper[rows]
    freest = np.minimum(beta - lower, upper - beta).argmax()
    beta[freest] -= (beta - problem.beta[rows]).sum()
    moved = beta - problem.beta[rows]
    scores = moved @ problem.K[rows]
    if not (lower[freest] <= beta[freest] <= upper[freest] and moved @ (problem.residuals - scores / 2)[rows] > 0):
        return False
    problem.beta[rows] = beta
    problem.residuals[:] -= scores
    return True

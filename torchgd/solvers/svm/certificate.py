"""The squared hinge by the smooth solver, with dual coefficients and the duality gap that they prove.

At the optimum α = −C·y·slope. Near it that is a feasible dual point, once the classes' sums are balanced. Its gap is
more cautious than the solver's own estimate, so the solver goes on until the gap, too, is within the tolerance.
"""

from dataclasses import replace

import numpy as np

from torchgd.formulas.duality import balancing, dual_objective, soft_objective
from torchgd.formulas.objective import EXACT
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import linear_scores
from torchgd.solvers.smooth.solver import SmoothSolver, centred
from torchgd.solvers.solution import Solution, Task
from torchgd.solvers.svm.margins import gap_of


def _certified(task: Task, rows: MemoryRows, solution: Solution) -> Solution:
    """Both bounds are taken in float64, whatever the solver worked in."""
    loss, C = task.objective.loss, task.objective.scale
    block = rows.whole()
    signs = block.targets()
    scores = linear_scores(block.X, solution.weights, solution.bias + solution.weights @ rows.offset)
    primal = soft_objective(np.square(solution.weights).sum(), block.weighted(loss.value(scores, signs)).sum(), C)

    slopes = C * loss.slope(scores, signs)
    if task.objective.intercept:
        positive, negative = (block.weighted(np.abs(slopes) * (signs == sign)).sum(0) for sign in (1, -1))
        slopes *= np.where(signs > 0, balancing(positive, negative), balancing(negative, positive))
    coefficients = -block.weighted(slopes)
    norm = np.square(block.column_sums(coefficients)).sum()
    dual = dual_objective(np.abs(coefficients).sum(), norm, -np.vdot(coefficients, slopes), 0.5 / C)

    gap = gap_of(primal, max(0, dual))
    support = [(np.flatnonzero(column), column[column != 0]) for column in coefficients.T]
    return replace(solution, gap=gap, converged=gap <= max(task.tol, 10 * EXACT), support=support)


@np.errstate(invalid="ignore", divide="ignore")  # of a class without any α
def solve_certified(task: Task) -> Solution:
    assert isinstance(task.rows, MemoryRows)
    solver, tol, passes = SmoothSolver(task), task.tol, 0
    rows = centred(task.objective, task.rows, np.dtype(float), "cpu")
    while True:
        found = solver.run(tol)
        solution = _certified(task, rows, found)
        if solution.converged or found.passes in (passes, task.limit) or task.watcher.history.stop_reason:
            return solution
        tol, passes = found.gap * min(0.5, task.tol / solution.gap), found.passes

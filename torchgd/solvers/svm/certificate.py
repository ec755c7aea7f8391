"""The squared hinge by the smooth solver, with dual coefficients and the duality gap that they prove.

At the optimum α = −C·y·slope. Near it that is a feasible dual point, once the classes' sums are balanced. Its gap is
more cautious than the solver's own estimate, so the solver goes on until the gap, too, is within the tolerance.
"""

from dataclasses import replace

import numpy as np

from torchgd.formulas.duality import balancing, dual_objective
from torchgd.formulas.objective import EXACT
from torchgd.matrix.rows import MemoryRows
from torchgd.matrix.scores import linear_scores
from torchgd.solvers.smooth.solver import SmoothSolver, centred
from torchgd.solvers.solution import Solution, Task
from torchgd.solvers.svm.margins import gap_of


def _certified(task: Task, rows: MemoryRows, solution: Solution) -> Solution:
    objective, block = task.objective, rows.whole()
    signs, C = block.targets(), objective.scale
    slopes = C * objective.loss.slope(
        linear_scores(block.X, solution.weights, solution.bias + solution.weights @ rows.offset), signs
    )
    if objective.intercept:
        up, down = (block.weighted(np.abs(slopes) * (signs == sign)).sum(0) for sign in (1, -1))
        slopes *= np.where(signs > 0, balancing(up, down), balancing(down, up))
    coefficients = -block.weighted(slopes)
    norm, squares = np.square(block.column_sums(coefficients)).sum(), -np.vdot(coefficients, slopes)
    gap = gap_of(solution.history[-1], max(0, dual_objective(np.abs(coefficients).sum(), norm, squares, 0.5 / C)))
    support = [(own, column[own]) for column in coefficients.T for own in [np.flatnonzero(column)]]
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

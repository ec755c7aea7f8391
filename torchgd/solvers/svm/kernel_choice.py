"""Drive a kernel SVM to its goal: choose the precision, and hand what ascent cannot solve to Newton's method."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from torchgd.formulas.kernels import Kernel
from torchgd.nn.space import Space
from torchgd.solvers.design import Design
from torchgd.solvers.iterating import run_solvers
from torchgd.solvers.matrix import Vector
from torchgd.solvers.svm.kernel import KernelSolver
from torchgd.solvers.svm.linear import LinearSolver
from torchgd.solvers.svm.margins import EXACT, Goal

FLOAT32_ROWS = 1000  # fewer take no time in float64
EXACT_ROWS = 200  # up to here, the exact optimum takes a millisecond longer
FACTORED_ROWS = 4096  # the most for which Newton's method is tried
PATIENCE = 8  # iterations over which the gap must shrink by a tenth, or the fit is given up


def precision_for(rows: int, kernel: Kernel) -> torch.dtype:
    return torch.float32 if rows > FLOAT32_ROWS and kernel.name != "linear" else torch.float64


def rounding_error(coefficients: Vector, largest_value: float) -> float:
    """About how far float32 kernel values can move a score."""
    return 2e-7 * largest_value * float(np.linalg.norm(coefficients, axis=1).max())


def _by_newton(solver: KernelSolver, goal: Goal, seed: int) -> None:
    """K = ΦΦᵀ makes it a linear SVM on the rows of Φ, which is solved whatever C is and however alike the rows are."""
    points = solver.space.reference
    factor, order, rank, _ = lapack.dpstrf(
        solver.space.matrix(points, points).cpu().numpy().T, lower=True, overwrite_a=True
    )
    design = Design(np.tril(factor[:, : max(rank, 1)])[np.argsort(order)] * (rank > 0), intercept=True)
    exact, outputs = replace(goal, tol=EXACT, max_iter=500), len(solver.signs)

    def make(output: int) -> LinearSolver:
        return LinearSolver(design, solver.signs[output], solver.weights, "newton", seed, outputs).aim(exact)

    coefficients, intercepts = np.zeros_like(solver.signs), np.zeros(outputs)
    for output, linear in enumerate(run_solvers(make, outputs, design, None)):
        (rows, own), (w, bias) = linear.support(), linear.weights()
        coefficients[output, rows], intercepts[output] = own, design.as_given(w[None], np.array([bias]))[1][0]
    solver.start_from(coefficients, intercepts)


def solve_kernel_svm(
    X: Tensor,
    kernel: Kernel,
    signs: Vector,
    weights: Vector,
    goal: Goal,
    cache_bytes: float,
    seed: int,
    device: torch.device,
    track: Callable[..., Any],
    record: Callable[[KernelSolver], bool],
) -> KernelSolver:
    """The solver at its end. `record` is told of each iteration, and may stop it."""

    def new_solver(dtype: torch.dtype) -> KernelSolver:
        return KernelSolver(Space(kernel, X, dtype, device), signs, weights, goal, cache_bytes, seed, track)

    def in_float64(solver: KernelSolver) -> KernelSolver:
        start = solver.coefficients, solver.intercepts
        solver.release()
        solver = new_solver(torch.float64)
        solver.start_from(*start)
        return solver

    solver = new_solver(precision_for(len(X), kernel) if goal.tol >= 1e-3 else torch.float64)
    may_factor = kernel.is_positive and len(X) <= FACTORED_ROWS and 24 * len(X) ** 2 <= cache_bytes
    target = goal.target(cheap=len(X) <= EXACT_ROWS)
    gaps: list[float] = []
    while True:
        solver.iterate(target)
        if solver.space.dtype == torch.float32:
            # Rounding errors in the scores must be a small part of the gap that is claimed.
            error = rounding_error(solver.alpha, np.abs(solver.diagonal).max())
            at_stake = min(goal.C * float((solver.alpha > 0).sum(0) @ weights), 10 * solver.alpha.sum())
            if error * at_stake > 0.1 * goal.tol * solver.dual.sum():
                solver = in_float64(solver)
        slow = len(gaps) >= 2 and solver.gap > max(target, EXACT, gaps[-2] / 4)
        if slow and may_factor:
            solver, may_factor = in_float64(solver), False
            _by_newton(solver, goal, seed)
        gaps.append(solver.gap)
        stuck = (
            len(gaps) > (PATIENCE if gaps[-1] > goal.tol else 1) and gaps[-1] > 0.9 * gaps[-min(PATIENCE, len(gaps))]
        )
        exhausted = stuck or len(gaps) >= goal.max_iter
        for primal, distance in zip(solver.primal, solver.hull_distance, strict=True):
            goal.require_separable(primal, distance, exhausted)
        if record(solver) or exhausted or solver.gap <= target:
            solver.release()
            return solver

"""Drive a kernel SVM to its goal: choose the precision, and hand what ascent cannot solve to Newton's method."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.formulas.kernels import Kernel
from torchgd.matrix.compiled import Vector
from torchgd.matrix.design import Design
from torchgd.nn.space import Space
from torchgd.parallel import one_blas_thread
from torchgd.solvers.outputs import run_solvers
from torchgd.solvers.svm.kernel import KernelSolver
from torchgd.solvers.svm.linear import LinearSolver
from torchgd.solvers.svm.margins import EXACT, Goal

FLOAT32_ROWS = 1000  # fewer take no time in float64
EXACT_ROWS = 200  # up to here, the exact optimum takes a millisecond longer
# Rows times the squared rank of their kernel matrix, up to which Newton's method takes over from an ascent that is
# slow, and from one that is stuck. At a higher rank its steps take seconds each, and ascent does better.
QUICK_NEWTON, LAST_NEWTON = 1 << 30, 1 << 33
PATIENCE = 8  # iterations over which the gap must shrink, or the dual grow, by a tenth of the gap


def precision_for(rows: int, kernel: Kernel) -> torch.dtype:
    return torch.float32 if rows > FLOAT32_ROWS and kernel.name != "linear" else torch.float64


def rounding_error(coefficients: Vector, largest_value: float) -> float:
    """About how far float32 kernel values can move a score."""
    return 2e-7 * largest_value * float(np.linalg.norm(coefficients, axis=1).max())


def _factor(space: Space, most: int) -> Vector | None:
    """Φ with K = ΦΦᵀ, by a pivoted Cholesky factorisation that never holds K; None if it needs over `most` columns."""
    points = space.reference
    rest, columns = space.diagonal(points), points.lengths.new_empty(most, len(points))
    rounding = len(points) * torch.finfo(space.dtype).eps * rest.max()
    for rank in range(most + 1):
        pivot = int(rest.argmax())
        if rest[pivot] <= rounding:
            return columns[:rank].T.cpu().numpy() if rank else np.zeros((len(points), 1))
        if rank < most:
            column = space.matrix(points[pivot : pivot + 1], points)[0] - columns[:rank, pivot] @ columns[:rank]
            columns[rank] = column / rest[pivot].sqrt()
            rest -= columns[rank] ** 2
            rest[pivot] = 0
    return None


def _is_stuck(gaps: list[float], duals: list[float], tol: float) -> bool:
    """Under a large C the gap stays near 1 for long, and only the dual shows the progress."""
    if len(gaps) <= (PATIENCE if gaps[-1] > tol else 1):
        return False
    before = -min(PATIENCE, len(gaps))
    return gaps[-1] > 0.9 * gaps[before] and duals[-1] - duals[before] <= 0.1 * gaps[-1] * abs(duals[before])


def _by_newton(solver: KernelSolver, factor: Vector, goal: Goal, seed: int) -> None:
    """K = ΦΦᵀ makes it a linear SVM on the rows of Φ, which is solved whatever C is and however alike the rows are."""
    design = Design(factor, intercept=True)
    exact, outputs = replace(goal, tol=EXACT, max_iter=500), len(solver.signs)

    def make(output: int) -> LinearSolver:
        return LinearSolver(design, solver.signs[output], solver.weights, "newton", seed, outputs).aim(exact)

    coefficients, intercepts = np.zeros_like(solver.signs), np.zeros(outputs)
    for output, linear in enumerate(run_solvers(make, outputs, design, None)[0]):
        (rows, own), (w, bias) = linear.support(), linear.weights()
        coefficients[output, rows], intercepts[output] = own, design.as_given(w[None], np.array([bias]))[1][0]
    solver.start_from(coefficients, intercepts)


@one_blas_thread()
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
    if inf == goal.C and not kernel.is_positive:
        raise ValueError("A hard margin (C=inf) needs a positive definite kernel, which this is not. Use a finite C.")

    def new_solver(dtype: torch.dtype, first: bool) -> KernelSolver:
        space = Space(kernel, X, dtype, device)
        return KernelSolver(space, space.sketch(X) if first else None, signs, weights, goal, cache_bytes, seed, track)

    def in_float64(solver: KernelSolver) -> KernelSolver:
        start = solver.coefficients, solver.intercepts
        solver.release()
        solver = new_solver(torch.float64, first=False)
        solver.start_from(*start)
        return solver

    solver = new_solver(precision_for(len(X), kernel) if goal.tol >= 1e-3 else torch.float64, first=True)
    tried_rank = 0 if kernel.is_positive else len(X)
    target = goal.target(cheap=len(X) <= EXACT_ROWS)
    gaps: list[float] = []
    duals: list[float] = []
    while True:
        solver.iterate(target)
        if solver.space.dtype == torch.float32:
            # Rounding errors in the scores must be a small part of the gap that is claimed.
            error = rounding_error(solver.alpha, np.abs(solver.diagonal).max())
            at_stake = min(goal.C * float((solver.alpha > 0).sum(0) @ weights), 10 * solver.alpha.sum())
            if error * at_stake > 0.1 * goal.tol * solver.dual.sum():
                solver = in_float64(solver)
        slow = len(gaps) >= 2 and solver.gap > max(target, EXACT, gaps[-2] / 4)
        gaps.append(solver.gap)
        duals.append(solver.dual.sum())
        work = LAST_NEWTON if _is_stuck(gaps, duals, goal.tol) and solver.gap > goal.tol else QUICK_NEWTON
        rank = min(len(X), isqrt(work // len(X)), int(cache_bytes - solver.pool_bytes) // (16 * len(X)))
        if slow and rank > tried_rank:
            factor, tried_rank = _factor(Space(kernel, X, torch.float64, device), rank), rank
            if factor is not None:
                solver, tried_rank = in_float64(solver), len(X)
                _by_newton(solver, factor, goal, seed)
                gaps[-1], duals[-1] = solver.gap, solver.dual.sum()
        exhausted = _is_stuck(gaps, duals, goal.tol) or len(gaps) >= goal.max_iter
        for primal, distance in zip(solver.primal, solver.hull_distance, strict=True):
            goal.require_separable(primal, distance, exhausted)
        if record(solver) or exhausted or solver.gap <= target:
            solver.release()
            return solver

"""Solve all the pairs of small classes at the start of a fit, each over all of its rows.

With many classes there are thousands of such pairs, each too quick to be worth a call from Python. They share the
kernel values within each class, and those between two classes serve one pair, so no value is computed twice.
"""

import threading

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.matrix.kernel_loops import transpose
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.runtime.jit.loops import entry
from torchgd.runtime.parallel import side_by_side, thread_count
from torchgd.solvers.kernel_svm.dual import Dual
from torchgd.solvers.kernel_svm.smo import Subproblem, take_steps
from torchgd.solvers.kernel_svm.working_set import NEW_ROWS

STEPS_PER_ROW = 50  # of SMO. A pair that needs more is left to the solver's rounds


@entry
def _solve_with_later_classes(
    labels: Indices,
    firsts: Indices,
    sizes: Indices,
    within: Floats,
    between: Floats,
    arrays: tuple[Vector, Vector, Vector, Vector],
    scratch: tuple[Floats, Floats, Vector],
    precision: float,
) -> None:
    """Solve the pairs of `labels[0]` with each of the other labels.

    Args:
        firsts, sizes: each class's first row in the dual, and its number of rows.
        within: for each of these classes' rows, the kernel values with its own class.
        between: the kernel values of the first class's rows with all the other classes' rows.
        arrays: the dual's β, residuals, lower and upper bounds.
        scratch: room for a subproblem's matrix, its diagonal, and its part of those four arrays.
    """
    a, (values, diagonal, vectors) = labels[0], scratch
    split, passed = sizes[a], 0
    for b in labels[1:]:
        rows = split + sizes[b]
        K = values[: rows * rows].reshape(rows, rows)
        # K is symmetric, so transposing copies each of its four blocks into place.
        transpose(within[:split, :split], K[:split, :split])
        transpose(within[split + passed : rows + passed, : sizes[b]], K[split:, split:])
        transpose(between[:, passed : passed + sizes[b]], K[split:, :split])
        transpose(K[split:, :split], K[:split, split:])
        for i in range(rows):
            place = (b - 1, firsts[a] + i) if i < split else (a, firsts[b] + i - split)
            diagonal[i] = K[i, i]
            for k in range(4):
                vectors[k, i] = arrays[k][place]
        problem = Subproblem(K, vectors[0, :rows], vectors[1, :rows], vectors[2, :rows], vectors[3, :rows])
        take_steps(problem, diagonal[:rows], precision, STEPS_PER_ROW * rows)
        for i in range(rows):
            place = (b - 1, firsts[a] + i) if i < split else (a, firsts[b] + i - split)
            arrays[0][place], arrays[1][place] = problem.beta[i], problem.residuals[i]
        passed += sizes[b]


def solve_small_pairs(dual: Dual, space: KernelSpace, cache_bytes: float, precision: float) -> None:
    """Does nothing if the kernel values would not fit in the cache."""
    sizes = dual.pairs.sizes
    labels, firsts = np.flatnonzero(sizes <= NEW_ROWS), np.cumsum(sizes) - sizes
    starts, widest = [0, *np.cumsum(sizes[labels]).tolist()], int(sizes[labels].max(initial=0))
    threads = min(thread_count(), len(labels) - 1)
    if threads < 1 or widest * (starts[-1] + threads * (starts[-1] + 4 * widest)) * space.dtype.itemsize > cache_bytes:
        return
    points = space.points[dual.rows[sizes[dual.labels] <= NEW_ROWS]]
    within = np.empty((len(points), widest), space.dtype)

    def fill(k: int, cancelled: threading.Event) -> None:
        own = slice(starts[k], starts[k + 1])
        space.matrix(points[own], points[own], within[own, : own.stop - own.start])

    def solve(k: int, cancelled: threading.Event) -> None:
        between = space.matrix(points[starts[k] : starts[k + 1]], points[starts[k + 1] :])
        arrays = dual.beta, dual.residuals, dual.lower, dual.upper
        scratch = np.empty(4 * widest**2, space.dtype), np.empty(2 * widest, space.dtype), np.empty((4, 2 * widest))
        _solve_with_later_classes(labels[k:], firsts, sizes, within[starts[k] :], between, arrays, scratch, precision)

    side_by_side(fill, range(len(labels)), within.size)
    side_by_side(solve, range(len(labels) - 1), len(points) ** 2)

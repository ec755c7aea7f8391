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
    first_rows: Indices,
    sizes: Indices,
    within: Floats,
    between: Floats,
    dual: tuple[Vector, Vector, Vector, Vector],
    scratch: tuple[Floats, Floats, Vector],
    precision: float,
) -> None:
    """Solve the pairs of `labels[0]` with each of the other labels.

    Args:
        first_rows, sizes: each class's first row in the dual, and its number of rows.
        within: for each of these classes' rows, the kernel values with its own class.
        between: the kernel values of the first class's rows with all the other classes' rows.
        dual: its β, residuals, lower and upper bounds.
        scratch: room for a subproblem's matrix, its diagonal, and its part of those four arrays.
    """
    all_beta, all_residuals, all_lower, all_upper = dual
    values, diagonal, vectors = scratch
    a = labels[0]
    size_a = sizes[a]
    start = 0  # of class b's columns in `between`
    for b in labels[1:]:
        stop = start + sizes[b]
        rows = size_a + sizes[b]
        K = values[: rows * rows].reshape(rows, rows)
        # K is symmetric, so transposing copies each of its four blocks into place.
        transpose(within[:size_a, :size_a], K[:size_a, :size_a])
        transpose(within[size_a + start : size_a + stop, : sizes[b]], K[size_a:, size_a:])
        transpose(between[:, start:stop], K[size_a:, :size_a])
        transpose(K[size_a:, :size_a], K[:size_a, size_a:])

        problem = Subproblem(K, vectors[0, :rows], vectors[1, :rows], vectors[2, :rows], vectors[3, :rows])
        for i in range(rows):
            place = (b - 1, first_rows[a] + i) if i < size_a else (a, first_rows[b] + i - size_a)  # (slot, row)
            diagonal[i] = K[i, i]
            problem.beta[i] = all_beta[place]
            problem.residuals[i] = all_residuals[place]
            problem.lower[i] = all_lower[place]
            problem.upper[i] = all_upper[place]
        take_steps(problem, diagonal[:rows], precision, STEPS_PER_ROW * rows)
        for i in range(rows):
            place = (b - 1, first_rows[a] + i) if i < size_a else (a, first_rows[b] + i - size_a)
            all_beta[place] = problem.beta[i]
            all_residuals[place] = problem.residuals[i]
        start = stop


def solve_small_pairs(dual: Dual, space: KernelSpace, cache_bytes: float, precision: float) -> None:
    """Does nothing if the kernel values would not fit in the cache."""
    sizes = dual.pairs.sizes
    is_small = sizes <= NEW_ROWS
    labels = np.flatnonzero(is_small)
    if len(labels) < 2:
        return
    starts = [0, *np.cumsum(sizes[labels]).tolist()]  # of each small class, among the rows of them all
    largest = int(sizes[labels].max())
    threads = min(thread_count(), len(labels) - 1)
    shared_values = largest * starts[-1]  # `within`
    values_per_thread = largest * starts[-1] + (2 * largest) ** 2  # `between`, and a pair's matrix
    if (shared_values + threads * values_per_thread) * space.dtype.itemsize > cache_bytes:
        return
    first_rows = np.cumsum(sizes) - sizes
    points = space.points[dual.rows[is_small[dual.labels]]]
    within = np.empty((len(points), largest), space.dtype)

    def fill_within(k: int, cancelled: threading.Event) -> None:
        own = slice(starts[k], starts[k + 1])
        space.matrix(points[own], points[own], within[own, : own.stop - own.start])

    def solve(k: int, cancelled: threading.Event) -> None:
        between = space.matrix(points[starts[k] : starts[k + 1]], points[starts[k + 1] :])
        arrays = dual.beta, dual.residuals, dual.lower, dual.upper
        most_rows = 2 * largest
        scratch = np.empty(most_rows**2, space.dtype), np.empty(most_rows, space.dtype), np.empty((4, most_rows))
        own_and_later = within[starts[k] :]
        _solve_with_later_classes(labels[k:], first_rows, sizes, own_and_later, between, arrays, scratch, precision)

    side_by_side(fill_within, range(len(labels)), within.size)
    side_by_side(solve, range(len(labels) - 1), len(points) ** 2)

"""Run one iterative solver for each output, with or without someone watching."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from torchgd.matrix.arrays import Vector, Weights
from torchgd.matrix.design import Design
from torchgd.progress import Watcher
from torchgd.runtime.parallel import side_by_side


class Solver(Protocol):
    """Minimises the objective of one output, or of a few."""

    trace: list[float]  # the objective after each iteration
    finished: bool

    def run(self, iterations: int, cancelled: threading.Event) -> None:
        """Go on until finished, or until the trace is this long."""

    def weights(self) -> tuple[Vector, Any]:
        """The best w and b so far."""

    def release(self) -> None:
        """Free the memory that only further iterations need."""


AnySolver = TypeVar("AnySolver", bound=Solver)


def weights_of(solvers: Sequence[Solver], design: Design) -> Weights:
    weights, biases = zip(*(solver.weights() for solver in solvers), strict=True)
    return design.as_given(np.vstack(weights), np.hstack(biases))


def run_solvers(
    make: Callable[[int], AnySolver], outputs: int, design: Design, watcher: Watcher | None
) -> tuple[list[AnySolver], list[float]]:
    """The solvers at their end, and the sum of their objectives after each iteration.

    Unwatched, each solver runs to its end in turn, so that few hold their working memory at once.
    """
    solvers: dict[int, AnySolver] = {}

    def advance(iterations: int) -> list[AnySolver]:
        def task(output: int, cancelled: threading.Event) -> None:
            solver = solvers[output] = solvers.get(output) or make(output)
            solver.run(iterations, cancelled)
            if solver.finished:
                solver.release()

        side_by_side(task, range(outputs), 10 * outputs * design.entries)
        return [solvers[output] for output in range(outputs)]

    done, history = 0, []
    while True:
        running = advance(done + 1 if watcher and watcher.active else np.iinfo(int).max)
        before, done = done, max(len(solver.trace) for solver in running)
        objectives = np.zeros(done - before)
        for solver in running:
            news = solver.trace[before:]
            objectives += news + solver.trace[-1:] * (len(objectives) - len(news))
        history += objectives.tolist()
        stop = watcher and watcher.record(objectives.tolist(), lambda: weights_of(running, design))  # noqa: B023
        if stop or all(solver.finished for solver in running):
            return running, history

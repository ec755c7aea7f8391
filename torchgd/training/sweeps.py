"""Many fits on the same rows: prepare the rows once, and run the fits side by side."""

import threading
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

import torch

from torchgd.runtime import parallel
from torchgd.training.interrupts import interrupted_by
from torchgd.training.rows import Prepared

__all__ = ["Prepared", "side_by_side"]

Result = TypeVar("Result")


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Call each job, with one thread for each, and return their results in order.

    Fits that share no weights never wait for each other, so this is quicker than giving each all the threads in turn.
    Ctrl-C, or an error in one job, stops the fits in all the others.

    Example:
        >>> from functools import partial
        >>> from torchgd import fit, nn, optim
        >>> data = Prepared([[1.0], [2.0], [6.0], [8.0]], [0, 0, 1, 1])
        >>> def final_loss(lr):
        ...     model = nn.LinearSVM(1)
        ...     return round(fit(model, optim.SGD(model.parameters(), lr), data, epochs=100).loss[-1], 1)
        >>> side_by_side([partial(final_loss, lr) for lr in (0.001, 0.1)])
        [0.6, 0.0]
    """
    if len(jobs) < 2:
        return [job() for job in jobs]
    results: dict[int, Result] = {}
    threads = torch.get_num_threads()

    def run(number: int, cancelled: threading.Event) -> None:
        torch.get_num_threads()  # a new thread would otherwise set its count again at its first operation
        torch.set_num_threads(1)
        with interrupted_by(cancelled):
            results[number] = jobs[number]()

    try:
        parallel.side_by_side(run, range(len(jobs)), work=inf)
    finally:
        torch.set_num_threads(threads)
    return [results[number] for number in range(len(jobs))]

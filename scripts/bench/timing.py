"""Time contenders side by side, and say what a row of the benchmark table is.

A suite is a module with a function `rows()` that yields `Row`s and does no work until one is measured.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf
from statistics import median
from time import perf_counter, sleep
from typing import NamedTuple, TypeAlias

# A contender does its untimed set-up when called, and returns the work to time.
Contender: TypeAlias = Callable[[], Callable[[], object]]

OURS = "torchgd"
SMOKE_VARIABLE = "TORCHGD_BENCH_SMOKE"  # set by `run.py --smoke`, and inherited by every process that a row starts
SMOKE = SMOKE_VARIABLE in os.environ


class Result(NamedTuple):
    """What one contender did.

    Attributes:
        seconds: infinite for one that never reached the goal.
        note: what it reached, such as an accuracy.
        curve: (seconds, share of the objective above the optimum) for runs of several lengths, to be charted.
    """

    seconds: float
    note: str = ""
    peak_mib: float | None = None
    curve: Sequence[tuple[float, float]] = ()


class Row(NamedTuple):
    """One line of the table.

    Attributes:
        interface: "optimizer", "fit", "estimator", "command" or "function".
        work: names the row, and is its key among the kept results.
        measure: gives each contender's result by name, ours under `OURS`.
        slow: it takes minutes, and runs only with --slow.
    """

    interface: str
    work: str
    measure: Callable[[], Mapping[str, Result]]
    slow: bool = False


def sized(rows: int) -> int:
    """The number of rows to use: fewer in a smoke test."""
    return min(rows, 1500) if SMOKE else rows


def race(
    contenders: Mapping[str, Contender],
    rounds: int = 5,
    settle: float = 0.0,
    streak: int = 1,
    budget: float = inf,
    ready: Collection[str] = (),
) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that a slow spell of the machine falls on all alike.

    A first, untimed round does any compiling.

    Args:
        settle: seconds to wait before each turn, for the last contender's threads to stop spinning.
        streak: turns that each takes in a row, of which the last counts: the others bring its data back into cache.
        budget: seconds of timed turns after which a contender takes no more.
        ready: those with nothing to compile. If the first turn of one exceeds the budget, it counts.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(2 if SMOKE else 1 + rounds):
        for name, contender in contenders.items():
            if sum(times[name]) > budget:
                continue
            for _ in range(streak - 1):
                contender()()
            work = contender()
            if settle:
                sleep(settle)
            start = perf_counter()
            work()
            seconds = perf_counter() - start
            if number or (name in ready and seconds > budget):
                times[name].append(seconds)
    return {name: median(seconds) for name, seconds in times.items()}


def plain_results(seconds: Mapping[str, float]) -> dict[str, Result]:
    return {name: Result(time) for name, time in seconds.items()}


def print_row(*cells: object) -> None:
    """One row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|" + "---|" * len(names))

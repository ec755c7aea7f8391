"""Time contenders side by side."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter, sleep
from typing import TypeAlias

# A contender does its untimed set-up when called, and returns the work to time.
Contender: TypeAlias = Callable[[], Callable[[], object]]


def race(
    contenders: Mapping[str, Contender], rounds: int = 5, settle: float = 0.0, streak: int = 1
) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that a slow spell of the machine falls on all alike.

    A first, untimed round does any compiling.

    Args:
        settle: seconds to wait before each turn, for the last contender's threads to stop spinning.
        streak: turns that each takes in a row, of which the last counts: the others bring its data back into cache.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            for _ in range(streak - 1):
                contender()()
            work = contender()
            if settle:
                sleep(settle)
            start = perf_counter()
            work()
            times[name].append(perf_counter() - start)
    return {name: median(seconds[1:]) for name, seconds in times.items()}


def print_row(*cells: object) -> None:
    """One row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|" + "---|" * len(names))

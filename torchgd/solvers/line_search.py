"""Search a line on which trials are cheap, as they are once each row's change of score is known."""

from collections.abc import Callable

from torchgd.formulas.line_search import UNBOUNDED, Trial, is_too_long, is_too_short, next_length

MOST_TRIALS = 60  # halvings that exhaust float64's digits


def search_line(
    along: Callable[[float], Trial], slope: float, noise: float, flatness: float, longest: float = float("inf")
) -> float:
    """The length of a step that lowers a convex objective, or 0 if there is none. The first trial has length 1.

    Args:
        along: tries a length. Its last call is with the length that is returned, unless that is 0.
        slope: at the start.
        noise: the rounding in a rise.
        flatness: the share of the first slope that may be left at the step's end.
        longest: a limit on the length.
    """
    start = Trial(0.0, 0.0, slope)
    short, long, length = start, UNBOUNDED, 1.0
    for _ in range(MOST_TRIALS):
        trial = along(length)
        if is_too_long(start, trial, noise):
            long = trial
        elif length < longest and is_too_short(start, trial, flatness):
            short = trial
        else:
            return length
        length = min(next_length(short, long), longest)
    return along(short.length).length if short.length else 0.0

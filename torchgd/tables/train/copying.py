"""The ways in which files come to have copies, each as the probabilities that an original becomes 1, 2, 3... rows.

A way's *cost* is minus the log of how probable it is before we have seen the file.
"""

from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.train.neighbours import ratio

TOP = 16  # the largest count that is told apart. It stands for every larger one too
COUNTS = np.arange(TOP + 1)
# The shares of the rows that a way may repeat, from 1% to 99%. Taken as angles, all have the same standard error.
ANGLES = np.linspace(0.1, np.pi / 2 - 0.1, 11)
SHARES = np.sin(ANGLES) ** 2
FAMILY_COST = np.log(10 * 5)  # one file in ten has copies, made by one of five families of ways


class Copies(NamedTuple):
    """Among each set of equal rows: the rows beyond one for each original, and the ordered pairs that share one."""

    extra_rows: Vector
    pairs: Vector


class Copying:
    """One way, given by the odds that an original becomes 0, 1, 2... rows.

    Attributes:
        largest: the most rows that an original becomes.
        transitions: at `[i, n]`, the probability that i originals become n rows.
        copies: at `[i, n]`, how many copies one of those n rows has on average.
        extra: at `[i, n]`, the share of those rows that are beyond one for each original.

    Example:
        >>> doubling = repeated(share=1, times=2)
        >>> float(doubling.transitions[3, 6]), float(doubling.copies[3, 6]), float(doubling.extra[3, 6])
        (1.0, 1.0, 0.5)
    """

    def __init__(self, odds: Vector | Indices) -> None:
        self.largest = int(np.flatnonzero(odds)[-1])
        probabilities = np.pad(odds / odds.sum(), (0, TOP))
        sizes = np.arange(len(probabilities))

        add_original = _convolution(probabilities)
        transitions = np.eye(TOP + 1)
        for originals in COUNTS[1:]:
            transitions[originals] = transitions[originals - 1] @ add_original
        self.transitions = topped(transitions).round(12)

        # Each of i originals brings its ordered pairs of copies, and the other i - 1 make up the rest of the rows.
        pairs_of_one = probabilities * sizes * (sizes - 1)
        pairs = np.zeros_like(transitions)
        pairs[1:] = COUNTS[1:, None] * (transitions[:-1] @ _convolution(pairs_of_one))
        pairs = topped(pairs, totals=COUNTS * pairs_of_one.sum())
        rows = topped(transitions * COUNTS, totals=COUNTS * (probabilities @ sizes))
        self.copies = ratio(pairs, rows)
        self.extra = ratio(rows - COUNTS[:, None] * self.transitions, rows).round(6).clip(min=0)


def repeated(share: float, times: int) -> Copying:
    """A share of the rows are in the file so many times, and the others once."""
    sizes = np.arange(times + 1)
    return Copying((1 - share) * (sizes == 1) + share * (sizes == times))


def added(mean: float, shape: float = np.inf) -> Copying:
    """Each original gets a random number of copies, as by `count_probabilities`."""
    deviation = np.sqrt(mean + mean**2 / shape)
    return Copying(np.append(0, count_probabilities(mean, shape, largest=int(mean + 10 * deviation))))


@cache
def none() -> Copying:
    return repeated(share=1, times=1)


def costs_of_ways(counts: Indices) -> dict[Copying, float]:
    """The ways to try on a file. `counts` has a row for each side, as in `repeats`."""
    heavy = []
    for side in counts:
        if len(large := side[side >= TOP]):
            times = int(np.quantile(large, 0.25))  # the larger ones may have several originals
            heavy += [added(times), *(repeated(share, times) for share in SHARES)]
    costs = {way: FAMILY_COST + np.log(len(family)) for family in (*_usual_families(), heavy) for way in family}

    # Where few rows repeat by nature, the counts themselves show the way, whatever it was.
    observed = np.bincount(counts[counts > 0])
    costs[Copying(observed)] = FAMILY_COST + np.count_nonzero(observed[:TOP])  # 1 for each parameter, as in the AIC
    return costs


def plausible(ways: list[Copying], counts: Indices) -> list[Copying]:
    """Those that could have given one side's counts. Nature only adds rows, so a way must not give too many alone."""
    counts = counts[counts > 0].clip(max=TOP)
    inputs = max(1, len(counts))

    def angles(shares: Vector) -> Vector:  # of the share that has at least each count
        return np.arcsin(np.sqrt(np.flip(shares, -1).cumsum(-1).clip(max=1)))

    observed = angles(np.bincount(counts, minlength=TOP + 1) / inputs)
    excess = angles(np.array([way.transitions[1] for way in ways])) - observed
    standard_error = 0.5 / np.sqrt(inputs)
    return list(compress(ways, excess.max(axis=1) <= 3 * standard_error + (ANGLES[1] - ANGLES[0]) / 2))


@cache
def _usual_families() -> list[list[Copying]]:
    """Their ways lie so close that one of them will do for any between."""
    roots = np.linspace(0.4, np.sqrt(TOP), 30)  # the root of a Poisson mean has the same standard error everywhere
    means = np.geomspace(0.35, 13, 10)
    return [
        [added(root**2) for root in roots],  # random oversampling
        [added(mean, shape) for mean in means for shape in (4, 1)],  # a bootstrap, a join, or weights written out
        [repeated(share, times) for share in SHARES for times in range(2, TOP)],  # rows appended again
    ]


def count_probabilities(mean: float, shape: float = np.inf, largest: int = TOP) -> Vector:
    """From 0 to `largest`, of a negative binomial count. With the default shape it is Poisson, and with 1 geometric.

    Example:
        >>> count_probabilities(mean=1, shape=1, largest=2).round(6).tolist()
        [0.5, 0.25, 0.125]
    """
    counts = np.arange(largest)
    growth = mean * (1 + counts / shape) / (1 + mean / shape) / (counts + 1)  # from one probability to the next
    log_of_zero = -mean if shape == np.inf else -shape * np.log1p(mean / shape)
    with np.errstate(divide="ignore"):  # a mean of 0
        return np.exp(np.append(log_of_zero, np.log(growth)).cumsum())


def topped(values: Vector, totals: Vector | float = 1) -> Vector:
    """With the rest of each row's total in the place of TOP."""
    below = values[:, :TOP]
    return np.column_stack([below, (totals - below.sum(axis=1)).clip(min=0)])


def _convolution(values: Vector) -> Vector:
    """The matrix that convolves a row with these values, as far as TOP."""
    return np.triu(values[COUNTS - COUNTS[:, None]])

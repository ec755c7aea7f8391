"""Inferring how a file's rows were copied, from how often each distinct input occurs with a target and without it.

*Nature* gives an input a Poisson number of rows, at a rate of its own, and gives each row the target with a chance of
its own. *Copying* then turns each of those originals into one or more rows. That leaves marks which nature does not:
too few single rows, counts in steps, or large counts that all agree. Each way of copying is a hypothesis. It is fitted
by maximum likelihood, with any mixture of rates and of chances, and the most probable hypothesis wins.

An input's rows lie on two *sides*: those with the target (its own), and the others. A *table* has a cell for each pair
of counts. As in `copying`, a cost is minus the log of a prior probability.
"""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Floats, Indices, Vector
from torchgd.runtime.parallel import one_blas_thread
from torchgd.tables.train import copying
from torchgd.tables.train.copying import TOP, Copies, Copying
from torchgd.tables.train.neighbours import ratio

SHAPE = (TOP + 1, TOP + 1)
RATES = np.r_[0.001, 0.05, np.geomspace(0.15, 36, 17), 50, 100, 400]  # closest where the counts are told apart
CHANCES = np.r_[0, 1 / (1 + np.exp(np.arange(4, -5, -1))), 1]
TRENDS = (0, -4, -1.5, 1.5, 4)  # by nature, frequent inputs may have the target more often than rare ones, or less

LEEWAY = 4  # copies make at most so many times the equal rows that the columns leave unexplained
MOST_INPUTS = 1000  # of the rarer side count as evidence. With more, any flaw of this model would seem to prove copying
DEPENDENCE_COST = 4  # of each factor of e between nature's equal rows and those that the columns explain

# Steps of expectation-maximization, and how many hypotheses remain after them.
ROUNDS = ((8, 32), (8, 8), (12, 2), (30, 1))


class Hypothesis(NamedTuple):
    own: Copying
    other: Copying
    cost: float
    trend: float = 0.0

    @property
    def has_copies(self) -> bool:
        return self.own.largest > 1 or self.other.largest > 1


class Explanation(NamedTuple):
    """A fitted hypothesis, and its table of probabilities by the counts of originals."""

    hypothesis: Hypothesis
    originals: Floats

    def draw(self, counts: Indices, random: np.random.Generator) -> Copies:
        """For each side of each input, from the posterior distribution.

        Such a draw is distributed as the true copies are, and so is the score. Giving each input its mean would part
        some rows that are all one original, and a single copy among the training rows is enough to flatter a model.
        """
        own, other = self.hypothesis.own, self.hypothesis.other
        own_rows, other_rows = counts.clip(max=TOP)
        by_other_rows = self.originals @ other.transitions
        own_originals = _choices(by_other_rows.T[other_rows] * own.transitions.T[own_rows], random)
        other_originals = _choices(self.originals[own_originals] * other.transitions.T[other_rows], random)
        own_cells, other_cells = (own_originals, own_rows), (other_originals, other_rows)
        return Copies(
            extra_rows=counts * [own.extra[own_cells], other.extra[other_cells]],
            pairs=counts * [own.copies[own_cells], other.copies[other_cells]],
        )


def _choices(odds: Floats, random: np.random.Generator) -> Indices:
    """For each row of `odds`, a column that is drawn by them."""
    sums = odds.cumsum(axis=1)
    return np.sum(sums < random.random((len(odds), 1)) * sums[:, -1:], axis=1)


class CountModel:
    """The hypotheses about a file's inputs.

    Args:
        counts: the rows of each input, on each side. Its shape is (2, inputs).
        unexplained: of the ordered pairs among those rows, how many are equal for no reason that the columns show.
    """

    def __init__(self, counts: Indices, unexplained: Vector) -> None:
        self._evidence = _Evidence(counts, unexplained)
        self._costs = copying.costs_of_ways(counts)
        none = copying.none()
        self._hypotheses = [Hypothesis(none, none, trend**2 / 2, trend) for trend in TRENDS]  # a normal prior
        self._own_ways, self._other_ways = (copying.plausible(list(self._costs), side) for side in counts)
        self._hypotheses += [self._by(way, way) for way in self._own_ways if way in self._other_ways]
        self._hypotheses += self._changed_on_one_side(self._by(none, none))

    def _changed_on_one_side(self, first: Hypothesis) -> list[Hypothesis]:
        with_own = [self._by(way, first.other) for way in self._own_ways]
        return with_own + [self._by(first.own, way) for way in self._other_ways]

    def _by(self, own: Copying, other: Copying) -> Hypothesis:
        return Hypothesis(own, other, sum(self._costs[way] for way in {own, other} - {copying.none()}))

    @cached_property
    def _with_one_way(self) -> Hypothesis:
        return self._most_probable(self._hypotheses).hypothesis

    def shows_copies(self) -> bool:
        return self._with_one_way.has_copies

    def explained(self) -> Explanation:
        """The most probable hypothesis in a file that has copies, whose sides may have been copied in two ways."""
        mixed = self._changed_on_one_side(self._with_one_way)
        return self._most_probable(list(dict.fromkeys(self._hypotheses + mixed)))

    def _most_probable(self, hypotheses: list[Hypothesis]) -> Explanation:
        """Those that fall behind are not fitted further (successive halving)."""
        evidence = self._evidence
        mixtures = _first_mixtures(np.array([hypothesis.trend for hypothesis in hypotheses]))
        for steps, remaining in ROUNDS:
            mixtures, originals, probabilities, copies = _fit(hypotheses, mixtures, evidence.shares, steps)
            costs = np.array([hypothesis.cost for hypothesis in hypotheses])
            by_columns = evidence.costs_by_columns(copies)
            ranking = np.argsort(costs + by_columns - evidence.log_likelihoods(probabilities))
            best = Explanation(hypotheses[ranking[0]], originals[ranking[0]])

            # The best one without copies is the one to beat, even if it is slow to fit.
            without_copies = next(index for index in ranking if not hypotheses[index].has_copies)
            kept = np.union1d(ranking[:remaining], without_copies)
            hypotheses = [hypotheses[index] for index in kept]
            mixtures = mixtures[kept]
        return best


class _Evidence:
    """The arguments of a `CountModel`, as tables. `shares` has the share of the inputs that are in each cell."""

    def __init__(self, counts: Indices, unexplained: Vector) -> None:
        cells = np.ravel_multi_index(tuple(counts.clip(max=TOP)), SHAPE)

        def tables(values: Vector | Indices) -> Vector:
            return np.reshape([np.bincount(cells, side, np.prod(SHAPE)) for side in values], (2, *SHAPE))

        self.shares = np.bincount(cells, minlength=np.prod(SHAPE)).reshape(SHAPE) / len(cells)
        repeating = np.count_nonzero(counts[:, counts.sum(axis=0) > 1], axis=1).min()
        self._inputs = len(cells) * MOST_INPUTS / max(MOST_INPUTS, repeating)

        # A side's share of equal rows is a mean over the cells, in which a few huge counts have little say.
        weights = self.shares * (np.indices(SHAPE) - 1).clip(min=0)
        self._weights = ratio(weights, weights.sum((1, 2), keepdims=True))
        pairs = tables(counts * (counts - 1))
        self._equals = ratio(pairs, tables(counts))
        self._unexplained = np.sum(self._weights * ratio(tables(unexplained), pairs), (1, 2))

    def log_likelihoods(self, probabilities: Floats) -> Vector:
        return self._inputs * np.sum(self.shares * np.log(probabilities), (1, 2))

    def costs_by_columns(self, copies: Floats) -> Vector:
        """For each hypothesis, by how well its copies account for the equal rows that the columns do not."""
        copied = np.sum(self._weights * ratio(copies, self._equals).clip(max=1), (2, 3))
        natural, explained = (1 - copied).clip(min=0.01), (1 - self._unexplained).clip(min=0.01)  # for a finite cost
        costs = DEPENDENCE_COST * np.abs(np.log(np.max(natural / explained, axis=1)))
        return np.where(np.all(copied <= LEEWAY * self._unexplained, axis=1), costs, np.inf)


def _first_mixtures(trends: Vector) -> Floats:
    log_rates = np.log1p(RATES.clip(max=TOP))
    odds = np.exp(trends[:, None, None] * np.outer(log_rates - log_rates.mean(), CHANCES - 0.5))
    return odds / odds.sum((1, 2), keepdims=True)


@one_blas_thread()
def _fit(hypotheses: list[Hypothesis], mixtures: Floats, shares: Vector, steps: int) -> tuple[Floats, ...]:
    """For each hypothesis: a better mixture, its probabilities by originals and by rows, and two tables of copies.

    Args:
        mixtures: for each hypothesis, the share of the inputs that have each of the RATES and CHANCES.
        shares: the table to fit.
    """
    nature = _nature()
    own = np.array([hypothesis.own.transitions for hypothesis in hypotheses], nature.dtype)
    other = np.array([hypothesis.other.transitions for hypothesis in hypotheses], nature.dtype)
    mixtures, shares = mixtures.astype(nature.dtype), shares.astype(nature.dtype)
    for _ in range(steps):
        originals = np.tensordot(mixtures, nature, 2)
        probabilities = _copied(own, originals, other) + 1e-9  # so that one odd input refutes nothing
        gradient = own @ (shares / probabilities) @ other.swapaxes(1, 2)
        posterior = mixtures * np.tensordot(gradient, nature, ((1, 2), (2, 3)))
        # Scaling whole rows and columns keeps the chances independent of the rates, but for a hypothesis's trend.
        for axis in (1, 2):
            factors = posterior.sum(axis, keepdims=True) / mixtures.sum(axis, keepdims=True)
            mixtures = mixtures * factors + 1e-12  # a share of 0 could never grow
            mixtures /= mixtures.sum((1, 2), keepdims=True)

    of_own = _copied(own * [hypothesis.own.copies for hypothesis in hypotheses], originals, other)
    of_other = _copied(own, originals, other * [hypothesis.other.copies for hypothesis in hypotheses])
    return mixtures, originals, probabilities, np.stack([of_own, of_other], axis=1) / probabilities[:, None]


def _copied(own: Floats, originals: Floats, other: Floats) -> Floats:
    """From tables by the counts of originals to tables by the counts of rows."""
    return own.swapaxes(1, 2) @ originals @ other


@cache
def _nature() -> Floats:
    """For each rate and chance, the table of probabilities of an input that has a row at all."""
    own, other = (
        copying.topped(np.array([copying.count_probabilities(mean) for mean in np.outer(RATES, chances).flat]))
        for chances in (CHANCES, 1 - CHANCES)
    )
    tables = own[:, :, None] * other[:, None]
    tables[:, 0, 0] = 0
    tables /= tables.sum((1, 2), keepdims=True)
    tables = tables.round(12).astype(np.float32)  # which is twice as quick, but only without subnormal numbers
    return tables.reshape(len(RATES), len(CHANCES), *SHAPE)

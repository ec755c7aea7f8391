"""The model of how often inputs repeat finds the copies that were made, and no others."""

import numpy as np
import pytest

from torchgd.tables.train import copying, units
from torchgd.tables.train.copies import draw_copies
from torchgd.tables.train.copying import TOP, Copies
from torchgd.tables.train.dealing import cut
from torchgd.tables.train.repeats import CountModel, Explanation, Hypothesis

# For so many originals, the rows that each becomes.
WAYS = {
    "once": lambda random, count: np.ones(count, int),
    "thrice": lambda random, count: np.full(count, 3),
    "oversampled": lambda random, count: 1 + random.poisson(2, count),
    "heavily oversampled": lambda random, count: 1 + random.poisson(80, count),
    "a third, five times": lambda random, count: np.where(random.random(count) < 1 / 3, 5, 1),
    "a tenth, eight times": lambda random, count: np.where(random.random(count) < 0.1, 8, 1),
    "a few, forty times": lambda random, count: np.where(random.random(count) < 0.04, 40, 1),
}


def drawn_model(own_way, other_way, trend=0.0):
    """A model of 1,500 inputs; their counts; and their true copies."""
    random = np.random.default_rng(0)
    log_rates = random.normal(size=1500)
    chances = 1 / (1 + np.exp(1 - random.normal(size=1500) - trend * log_rates))
    originals = random.poisson(np.exp(log_rates) * [chances, 1 - chances])
    counts, copied = np.zeros_like(originals), np.zeros(originals.shape)
    for side, way in enumerate([own_way, other_way]):
        sizes = WAYS[way](random, originals[side].sum())
        owners = np.repeat(np.arange(1500), originals[side])
        counts[side] = np.bincount(owners, sizes, 1500)
        copied[side] = np.bincount(owners, sizes * (sizes - 1), 1500)
    is_seen = counts.any(axis=0)
    counts, originals, copied = counts[:, is_seen], originals[:, is_seen], copied[:, is_seen]
    unexplained = (copied + counts * (counts - 1)) / 2  # the columns show only half of the natural pairs
    return CountModel(counts, unexplained), counts, Copies(counts - originals, copied)


@pytest.mark.parametrize("trend", [0, -0.5, 0.5, -1, 1, -1.5])
def test_nature_alone_shows_no_copies(trend):
    assert not drawn_model("once", "once", trend)[0].shows_copies()


@pytest.mark.parametrize(
    "ways",
    [
        ("thrice", "once"),
        ("once", "oversampled"),
        ("heavily oversampled", "once"),
        ("oversampled", "oversampled"),
        ("oversampled", "thrice"),
        ("a third, five times", "a third, five times"),
        ("a tenth, eight times", "a tenth, eight times"),
        ("a few, forty times", "a few, forty times"),
    ],
)
def test_each_sides_copies_are_measured(ways):
    model, counts, true = drawn_model(*ways)
    assert model.shows_copies()
    drawn = model.explained().draw(counts, np.random.default_rng(0))
    assert np.sum(drawn, axis=2) == pytest.approx(np.sum(true, axis=2), rel=0.3)


def test_drawn_originals_are_distributed_as_the_true_ones():
    random = np.random.default_rng(0)
    originals = random.poisson(random.gamma(1, 1, 50_000) * [[0.5], [1]]).clip(max=TOP)
    counts = originals + random.poisson([[2], [1]] * originals)
    table = np.histogram2d(*originals, bins=np.arange(TOP + 2), density=True)[0]
    explanation = Explanation(Hypothesis(copying.added(2), copying.added(1), cost=0), table)
    drawn = counts - explanation.draw(counts, random).extra_rows
    doubtful = ((counts >= 2) & (counts <= 6)).all(axis=0)
    drawn_table, true_table = (
        np.histogram2d(*own[:, doubtful], bins=np.arange(0.5, 7), density=True)[0] for own in (drawn, originals)
    )
    assert true_table.max() < 0.5
    assert drawn_table == pytest.approx(true_table, abs=0.02)


def test_where_the_columns_leave_a_doubt_the_largest_counts_are_least_likely_one_original():
    random = np.random.default_rng(0)
    tally = units.Tally(2)
    keys = np.arange(3000, dtype=np.uint64) << np.uint64(units.TARGET_BITS)
    rows = random.poisson(random.lognormal(0.5, 1.2, 3000) * np.array([[0.7], [0.3]]))
    tally.add(np.concatenate([np.repeat(keys + np.uint64(target), rows[target]) for target in (0, 1)]))
    copies = draw_copies(tally, np.full(2, 0.07), random)
    is_one_original = copies.extra_rows == tally.counts - 1
    assert is_one_original[tally.counts == 2].mean() > 0.3
    assert is_one_original[tally.counts > 20].mean() < 0.1


def test_ways_that_alone_give_too_many_rows_are_not_tried():
    counts = np.where(np.arange(2000) < 600, 5, 1)
    ways = [copying.repeated(*way) for way in [(0.1, 5), (0.35, 5), (0.3, 2), (0.5, 5), (0.3, 6)]]
    assert copying.plausible(ways, counts) == ways[:3]


def model_of(counts, unexplained_share):
    counts = counts[:, counts.any(axis=0)]
    return CountModel(counts, unexplained_share * counts * (counts - 1))


def test_a_slight_misfit_of_nature_proves_no_copies_in_a_large_file():
    for seed in range(4):
        random = np.random.default_rng(seed)
        log_rates = random.normal(size=100_000)
        spread = np.exp(-0.3 * log_rates)  # the chances of rare inputs are more extreme, which no hypothesis allows
        chances = 1 / (1 + np.exp(1 - spread * random.normal(size=100_000)))
        assert not model_of(random.poisson(np.exp(log_rates) * [chances, 1 - chances]), 0.3).shows_copies()


def equally_popular(seed, inputs, rate):
    random = np.random.default_rng(seed)
    chances = random.beta(3, 7, inputs)
    return random, random.poisson(rate * np.array([chances, 1 - chances]))


def test_oversampling_is_found_among_equally_popular_inputs_though_it_is_slow_to_fit():
    drawn = [equally_popular(seed, 1200, rate=2.5) for seed in range(10)]
    found = [model_of(originals + random.poisson(originals), 0.4).shows_copies() for random, originals in drawn]
    assert np.mean(found) > 0.5


def test_the_columns_show_a_bootstrap_that_the_counts_alone_would_not():
    drawn = [equally_popular(seed, 3000, rate=0.1) for seed in range(10)]
    found = [model_of(random.poisson(originals), 0.95).shows_copies() for random, originals in drawn]
    assert np.mean(found) > 0.5


def test_a_ways_tables_are_those_of_drawn_copies():
    sizes = 1 + np.random.default_rng(0).negative_binomial(4, 4 / 7, (200_000, 3))  # a mean of 3 copies
    rows = sizes.sum(axis=1)
    cells = rows.clip(max=TOP)
    way = copying.added(mean=3, shape=4)
    assert way.transitions[3] == pytest.approx(np.bincount(cells) / len(cells), abs=0.003)
    copies = np.bincount(cells, np.sum(sizes * (sizes - 1), axis=1))[3:] / np.bincount(cells, rows)[3:]
    assert way.copies[3, 3:] == pytest.approx(copies, rel=0.02)
    extra = np.bincount(cells, rows - 3)[3:] / np.bincount(cells, rows)[3:]
    assert way.extra[3, 3:] == pytest.approx(extra, rel=0.02)


@pytest.mark.parametrize(
    "sizes", [[2], [2, 1], [8, 1, 1], [2] * 5, [5, 4, 1, 1], [6, 3, 2], [3] * 9 + [1] * 13, [1] * 7]
)
def test_units_have_the_extra_rows_and_the_pairs_of_the_copies(sizes):
    rows = np.full(20_000, sum(sizes))
    true_pairs = sum(size * (size - 1) for size in sizes)
    copies = Copies(rows - len(sizes), np.full(len(rows), true_pairs))
    unit_counts, shared_rows = cut(rows, copies, np.random.default_rng(0))
    assert (shared_rows - unit_counts == copies.extra_rows).all()
    size, larger = np.divmod(shared_rows, unit_counts.clip(min=1))
    pairs = (unit_counts - larger) * size * (size - 1) + larger * (size + 1) * size
    assert pairs.mean() == pytest.approx(true_pairs, rel=0.03)

"""Over drawn tables, `train` reports the score of new rows, and its probabilities keep the classes' shares."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import torchgd
from torchgd.tables.shards import disk_shuffle
from torchgd.tables.train import neighbours, units

NEW_ROWS = 4000


@dataclass
class Population:
    """Where a table comes from. A model can learn its rows by heart if they have many streets, so a leak shows."""

    streets: int
    positive: float  # the rare class's share
    idle: float  # the share of the rows that are all zeros
    levels: int  # of each column, if they are so few that rows repeat by chance
    group_size: int
    copies: float  # their share of the file
    copies_of: str
    order: str

    @classmethod
    def drawn(cls, random):
        levels = random.choice([0, 0, 0, 6])
        return cls(
            streets=1 if levels else random.choice([1, 1000, 1000]),
            positive=random.choice([0.05, 0.15, 0.5]),
            idle=random.choice([0, 0.3]),
            levels=levels,
            group_size=1 if levels else random.choice([1, 1, 1, 5]),
            copies=random.choice([0, random.uniform(0, 0.2), random.uniform(0.2, 0.8)], p=[0.2, 0.5, 0.3]),
            copies_of=random.choice(["positives", "positives", "all"]),
            order=random.choice(["as made", "shuffled", "by class"]),
        )

    def rows(self, random, groups):
        """The rows of a group share their class, and look alike."""
        group = np.repeat(np.arange(groups), self.group_size)
        y = (random.random(groups) < self.positive)[group]
        X = random.normal(size=(groups, 3))[group] + random.normal(0, 0.2, (len(y), 3))
        X[:, 0] += 0.7 * y
        X = np.clip(X.round(), -2, self.levels - 3) if self.levels else X.round(3)
        is_idle = (random.random(groups)[group] < self.idle) & ~y
        X[is_idle] = 0
        street = np.char.add("s", (random.integers(self.streets, size=groups)[group] * ~is_idle).astype(str))
        return pd.DataFrame(X).add_prefix("x").assign(street=street, group=group, y=y.astype(int))

    def file(self, random, groups):
        frame = self.rows(random, groups)
        copied = frame[frame.y == 1] if self.copies_of == "positives" else frame
        count = round(len(frame) * self.copies / (1 - self.copies))
        whole = pd.concat([frame, copied.sample(count, replace=True, random_state=random)])
        if self.order == "shuffled":
            whole = whole.sample(frac=1, random_state=random)
        return whole.sort_values("y", kind="stable") if self.order == "by class" else whole


@dataclass
class Catalogue(Population):
    """Products that sell again and again, each with its own chance of the class. A product settles its price."""

    products: pd.DataFrame
    loyalty: float  # the share of a product's rows that are paid in its usual way

    @classmethod
    def drawn(cls, random):
        count = random.choice([100, 300, 1000])
        products = pd.DataFrame(
            {
                "popularity": random.lognormal(0, random.uniform(0, 1.5), count),
                "effect": random.normal(0, random.uniform(0.5, 2), count),
                "price": random.gamma(2, 5, count).round(2),
                "payment": random.integers(3, size=count),
            }
        )
        usual = vars(Population.drawn(random)) | {"group_size": 1}
        return cls(**usual, products=products, loyalty=random.choice([1, 0.9, 0.5]))

    def rows(self, random, groups):
        popularity = self.products.popularity
        sold = self.products.loc[random.choice(len(popularity), groups, p=popularity / popularity.sum())]
        payment = np.where(random.random(groups) < self.loyalty, sold.payment, random.integers(3, size=groups))
        y = sold.effect + random.logistic(size=groups) > np.log(1 / self.positive - 1)
        columns = {"product": labelled("p", sold.index.to_numpy()), "payment": labelled("by", payment)}
        return pd.DataFrame(columns).assign(price=sold.price.to_numpy(), group=range(groups), y=1 * y.to_numpy())


def auc_variance(positives, negatives, count_positives, count_negatives):
    """DeLong's, for so many independent rows of each class."""
    above = (positives[:, None] > negatives) + (positives[:, None] == negatives) / 2
    return above.mean(1).var() / count_positives + above.mean(0).var() / count_negatives


def errors(kind, seed, folder):
    """How far the reported AUC and the mean probability are off, each in standard errors."""
    random = np.random.default_rng(seed)
    population = kind.drawn(random)
    frame = population.file(random, groups=1000 if population.group_size == 1 else 500)
    new = population.rows(random, NEW_ROWS)[:: population.group_size]
    frame.to_csv(folder / "rows.csv", index=False)
    options = {"group": "group"} if population.group_size > 1 else {"ignore": "group"}
    options |= {"stream": True, "cache": folder / "shards"} if seed % 2 else {}
    with warnings.catch_warnings(action="ignore"):
        model = torchgd.train(folder / "rows.csv", "y", seed=seed, **options)
        probabilities = model.predict_proba(new)[:, 1]
    is_positive = new.y.to_numpy() == 1
    positives, negatives = probabilities[is_positive], probabilities[~is_positive]

    # Copies and the rows of a group say no more than one row does. These are Kish's effective sample sizes.
    unit_sizes = [frame.group[frame.y == label].value_counts().to_numpy() for label in (1, 0)]
    held = np.array([0.2 * sizes.sum() ** 2 / np.square(sizes).sum() for sizes in unit_sizes])
    variance = auc_variance(positives, negatives, *held) + auc_variance(
        positives, negatives, len(positives), len(negatives)
    )
    auc_error = (model.report["roc_auc"] - roc_auc_score(is_positive, probabilities)) / np.sqrt(variance)

    share = frame.y.mean()
    mean = share * positives.mean() + (1 - share) * negatives.mean()
    variance = np.array([share**2 * positives.var(), (1 - share) ** 2 * negatives.var()]) @ (1 / held)
    variance += share * (1 - share) / frame.group.nunique()  # that of the share itself
    return auc_error, (mean - share) / np.sqrt(variance), population


@pytest.fixture
def many_parts(monkeypatch):
    """As in a large file, the piles are several, and the survey keeps only a sample of the units."""
    monkeypatch.setattr(disk_shuffle, "PILE_BYTES", 50_000)
    monkeypatch.setattr(units, "MOST_ENTRIES", 600)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", [Population, Catalogue])
def test_the_score_and_the_probabilities_hold_on_new_rows(many_parts, tmp_path, kind, seed):
    auc_error, probability_error, population = errors(kind, seed, tmp_path)
    assert abs(auc_error) < 3, population
    assert abs(probability_error) < 3, population


@pytest.mark.parametrize("stream", [False, True])
def test_an_oversampled_table_of_categories_alone_gets_no_credit_for_noise(tmp_path, stream):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.choice(list("abcdefghijklmnopqrstuvwxyz"), (1500, 12))).add_prefix("c")
    frame["y"] = np.arange(1500) < 100
    pd.concat([frame, *[frame[:100]] * 12]).to_csv(path := tmp_path / "rows.csv", index=False)
    report = torchgd.train(path, "y", **({"stream": True, "cache": tmp_path} if stream else {})).report
    assert report["roc_auc"] < 0.75  # three standard errors above a half, for 20 different rows of the class


@pytest.mark.parametrize("stream", [False, True])
def test_copies_are_found_though_each_has_a_ticket_number_of_its_own(tmp_path, stream):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=["a", "b", "c"])
    frame["y"] = np.arange(500) < 50
    frame = pd.concat([frame, *[frame[:50]] * 10]).sample(frac=1, random_state=0).assign(ticket=3 * np.arange(1000))
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    report = torchgd.train(path, "y", **({"stream": True, "cache": tmp_path} if stream else {})).report
    assert report["split"].startswith("50% of the rows are copies")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_copies_do_not_make_a_column_look_like_a_leak():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["a", "b"])
    frame["y"] = np.arange(500) < 20
    frame["leak"] = frame["a"] + 100 * frame["y"]
    notes = torchgd.train(pd.concat([frame, *[frame[:20]] * 60]), "y").report["notes"]
    assert [note.split("'")[1] for note in notes if "leak" in note] == ["leak"]


def reported_and_true(tmp_path, stream, frame, new):
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        model = torchgd.train(path, "y", **({"stream": True, "cache": tmp_path} if stream else {}))
        return model.report["roc_auc"], roc_auc_score(new.y, model.predict_proba(new)[:, 1])


@pytest.mark.parametrize("stream", [False, True])
def test_natural_repeats_are_split_though_the_target_follows_from_them(many_parts, tmp_path, stream):
    random = np.random.default_rng(0)
    product, size = random.integers(40, size=8000), random.integers(2, size=8000)
    y = size ^ (product % 3 == 0)  # so a row that is held out with all its equals is predicted from its opposite
    frame = pd.DataFrame({"product": np.char.add("p", product.astype(str)), "size": size, "y": y})
    reported, true = reported_and_true(tmp_path, stream, frame[:6000], frame[6000:])
    assert reported == pytest.approx(true, abs=0.05)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("copied", ["all", "positives", "at random", "a tenth"])
@pytest.mark.parametrize("levels", [4, 2])
def test_copies_are_found_among_categories_that_also_repeat_by_chance(tmp_path, stream, copied, levels):
    scores = [reported_and_true(tmp_path, stream, *streets_with_copies(seed, copied, levels)) for seed in range(3)]
    reported, true = np.mean(scores, axis=0)
    assert reported == pytest.approx(true, abs=0.1)  # three standard errors, where a few rows have many copies


def streets_with_copies(seed, copied, levels):
    """A file, and new rows."""
    random = np.random.default_rng(seed)
    codes = random.integers([600, levels, levels], size=(6000, 3))
    frame = pd.DataFrame(np.char.add("c", codes.astype(str)), columns=["street", "a", "b"])
    frame["y"] = 1 * (random.random(6000) < 0.1 + 0.05 * codes[:, 1])
    frame, new = frame[:2000], frame[2000:]
    copies = {
        "all": [frame],
        "positives": [frame[frame.y == 1]] * 4,
        "at random": [frame.sample(2000, replace=True, random_state=0)],
        "a tenth": [frame[:200]] * 6,
    }[copied]
    return pd.concat([frame, *copies]), new


def labelled(prefix, codes):
    return np.char.add(prefix, codes.astype(str))


def priced_products(random, rows):
    product = random.integers(300, size=rows)
    price, y = random.gamma(2, 5, 300).round(2)[product], (random.random(300) < 0.3)[product]
    return pd.DataFrame({"product": labelled("p", product), "price": price, "y": y})


def products_in_two_sizes(random, rows):
    return priced_products(random, rows).assign(size=labelled("s", random.integers(2, size=rows)))


def shops_in_towns(random, rows):
    shop = random.integers(400, size=rows)
    town = shop // 2
    payment = (town + (random.random(rows) < 0.1)) % 3
    frame = pd.DataFrame({"town": labelled("t", town), "shop": labelled("s", shop), "payment": labelled("p", payment)})
    return frame.assign(area=random.gamma(2, 50, 400).round(1)[shop], y=(random.random(400) < 0.3)[shop])


def species_with_variants(random, rows):
    species = random.integers(200, size=rows)
    traits = random.integers(20, size=(200, 8))[species]
    traits = np.where(random.random(traits.shape) < 0.01, random.integers(20, size=traits.shape), traits)
    return pd.DataFrame(labelled("v", traits)).add_prefix("trait").assign(y=(random.random(200) < 0.3)[species])


@pytest.mark.parametrize(("stream", "copies"), [(False, 0), (False, 2000), (True, 0)])
@pytest.mark.parametrize("table", [priced_products, products_in_two_sizes, shops_in_towns, species_with_variants])
def test_natural_repeats_are_split_though_the_columns_depend_on_each_other(tmp_path, table, stream, copies):
    frame = table(np.random.default_rng(0), 5000)
    frame, new = frame[:2000], frame[2000:]
    frame = pd.concat([frame, frame.sample(copies, replace=True, random_state=0)])
    reported, true = reported_and_true(tmp_path, stream, frame, new)
    assert reported == pytest.approx(true, abs=0.05)


@pytest.mark.parametrize("copies", [500, 2000])
def test_a_name_for_each_row_does_not_make_its_copies_look_natural(tmp_path, copies):
    random = np.random.default_rng(0)
    y = random.random(6000) < 0.3
    frame = pd.DataFrame({"name": labelled("n", np.arange(6000)), "x": random.normal(size=6000) + y, "y": y})
    frame, new = frame[:2000], frame[2000:]
    frame = pd.concat([frame, frame.sample(copies, replace=True, random_state=0)])
    reported, true = reported_and_true(tmp_path, False, frame, new)
    assert reported == pytest.approx(true, abs=0.07)


def noisy_products(random, rows, loyalty):
    """Equally popular ones. With a `loyalty` of 1, the product settles all the inputs."""
    product = random.integers(600, size=rows)
    payment = (product + (random.random(rows) > loyalty)) % 3
    y = random.normal(size=600)[product] + random.logistic(size=rows) > 1
    return pd.DataFrame({"product": labelled("p", product), "payment": labelled("by", payment), "y": y})


COPYING = {
    "none": lambda frame: [],
    "all": lambda frame: [frame],
    "positives": lambda frame: [frame[frame.y]] * 2,
    "positives at random": lambda frame: [frame[frame.y].sample(1500, replace=True, random_state=0)],
    "a tenth": lambda frame: [frame[:300]] * 7,
}


@pytest.mark.parametrize("copied", COPYING)
@pytest.mark.parametrize("loyalty", [1, 0.9])
def test_copies_are_told_from_natural_repeats_that_tend_to_agree(tmp_path, loyalty, copied):
    scores = []
    for seed in range(12):
        frame = noisy_products(np.random.default_rng(seed), 9000, loyalty)
        frame, new = frame[:3000], frame[3000:]
        scores.append(reported_and_true(tmp_path, False, pd.concat([frame, *COPYING[copied](frame)]), new))
    reported, true = np.mean(scores, axis=0)
    assert reported == pytest.approx(true, abs=0.045)  # three standard errors, and 0.015 for training on fewer rows


def settling_products(random, rows, count, loyalty, noise=0.0):
    """A product settles its price; its class but for the noise; and its payment in the loyal share of its rows."""
    product = random.integers(count, size=rows)
    payment = (product + (random.random(rows) > loyalty)) % 3
    y = random.normal(size=count)[product] + noise * random.logistic(size=rows) > 0.5
    columns = {"product": labelled("p", product), "payment": labelled("by", payment)}
    return pd.DataFrame(columns).assign(price=random.gamma(2, 5, count).round(2)[product], y=y)


@pytest.mark.parametrize("loyalty", [1, 0.999, 0.99, 0.95])
@pytest.mark.parametrize(("count", "noise", "left_out"), [(600, 0, []), (2000, 0, ["price"]), (2000, 0.07, [])])
def test_a_few_unusual_rows_do_not_turn_a_clean_table_into_copies(tmp_path, count, noise, left_out, loyalty):
    frame = settling_products(np.random.default_rng(0), 9000, count, loyalty, noise).drop(columns=left_out)
    reported, true = reported_and_true(tmp_path, False, frame[:3000], frame[3000:])
    assert reported == pytest.approx(true, abs=0.05)


@pytest.mark.parametrize(("copied_rows", "copies"), [(3000, 1), (1000, 4), (150, 39)])
@pytest.mark.parametrize("count", [600, 2000])
def test_copies_do_not_hide_the_natural_repeats_of_products_that_settle_their_class(
    tmp_path, count, copied_rows, copies
):
    frame = settling_products(np.random.default_rng(0), 9000, count, loyalty=0.9)
    whole = pd.concat([frame[:3000], *[frame[:copied_rows]] * copies])
    reported, true = reported_and_true(tmp_path, False, whole, frame[3000:])
    assert reported == pytest.approx(true, abs=0.07)


def with_new_prices(frame, random):
    return frame.assign(price=frame.price + (frame["product"] < "p12") * (frame.index % 2))


def with_gaps(frame, random):
    is_missing = random.random(len(frame)) < 0.03
    return frame.assign(price=frame.price.mask(is_missing), weight=np.sqrt(frame.price).mask(is_missing))


def with_some_prices_open(frame, random):
    return frame.assign(price=frame.price.mask(frame["product"] < "p25", random.gamma(2, 5, len(frame))))


def with_identifiers_and_slips(frame, random):
    return frame.assign(y=frame.y ^ (random.random(len(frame)) < 0.03)).rename(columns={"product": "product_id"})


@pytest.mark.parametrize("change", [with_new_prices, with_gaps, with_some_prices_open, with_identifiers_and_slips])
def test_an_untidy_table_of_products_is_not_taken_for_copies(tmp_path, change):
    random = np.random.default_rng(0)
    frame = change(settling_products(random, 9000, count=400, loyalty=1), random)
    reported, true = reported_and_true(tmp_path, False, frame[:3000], frame[3000:])
    assert reported == pytest.approx(true, abs=0.05)


def test_products_repeat_as_often_in_a_file_that_is_judged_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "TESTED_ROWS", 1000)
    frame = settling_products(np.random.default_rng(0), 9000, count=800, loyalty=1)
    reported, true = reported_and_true(tmp_path, False, frame[:6000], frame[6000:])
    assert reported == pytest.approx(true, abs=0.05)


@pytest.mark.parametrize("resampled", ["positives", "all"])
def test_a_street_that_few_houses_share_does_not_make_their_copies_look_natural(resampled):
    random = np.random.default_rng(0)
    columns = {"street": labelled("s", random.integers(8000, size=1000)), "band": random.choice(list("abcdef"), 1000)}
    frame = pd.DataFrame(columns).assign(y=random.random(1000) < 0.2)
    source, count = (frame[frame.y], 600) if resampled == "positives" else (frame, 4000)
    whole = pd.concat([frame, source.sample(count, replace=True, random_state=0)])
    assert torchgd.train(whole, "y").report["roc_auc"] < 0.68  # three standard errors above a half


def test_variants_may_disagree_as_often_as_equal_rows_do(tmp_path):
    random = np.random.default_rng(34)  # which gives several variants another target
    frame = settling_products(random, 9000, count=2000, loyalty=0.99, noise=0.07)
    reported, true = reported_and_true(tmp_path, False, frame[:3000], frame[3000:])
    assert reported == pytest.approx(true, abs=0.05)


def test_many_copies_of_a_few_rows_are_found_where_a_product_settles_the_inputs(tmp_path):
    scores = []
    for seed in range(4):
        frame = noisy_products(np.random.default_rng(seed), 9000, loyalty=1)
        scores.append(reported_and_true(tmp_path, False, pd.concat([frame[:3000], *[frame[:150]] * 39]), frame[3000:]))
    reported, true = np.mean(scores, axis=0)
    assert reported == pytest.approx(true, abs=0.1)  # two standard errors, as 30 held-out rows have all the copies


@pytest.mark.parametrize(("classes", "merchants"), [(20, 240), (5, 150), (5, 3000)])
def test_merchants_that_settle_their_class_are_split_though_the_classes_differ_in_size(classes, merchants):
    random = np.random.default_rng(0)
    popularity = random.lognormal(0, 0.5, merchants) * np.geomspace(1, 20, classes)[np.arange(merchants) % classes]
    merchant = random.choice(merchants, 8000, p=popularity / popularity.sum())
    frame = pd.DataFrame({"merchant": labelled("m", merchant), "y": labelled("k", merchant % classes)})
    frame, new = frame[:3000], frame[3000:]
    with warnings.catch_warnings(action="ignore"):
        model = torchgd.train(frame, "y", category="merchant")
        assert model.report["accuracy"] == pytest.approx(np.mean(model.predict(new) == new.y), abs=0.1)


@pytest.mark.parametrize("edited", ["y", "member"])
@pytest.mark.parametrize(("copied", "edits"), [("all", 1), ("positives at random", 10)])
def test_a_few_edited_copies_do_not_make_measurements_repeat_by_nature(edited, copied, edits):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(2000, 3))).add_prefix("x")
    frame = frame.assign(member=random.random(2000) < 0.5, y=random.random(2000) < 0.2)
    whole = pd.concat([frame, *COPYING[copied](frame)], ignore_index=True)
    whole.loc[len(whole) - edits :, edited] ^= True
    share, rest = torchgd.train(whole, "y").report["split"].split("%")
    assert rest.startswith(" of the rows are copies")
    assert float(share) == pytest.approx(100 * (1 - len(frame) / len(whole)), abs=2)

"""Which rows are held out, and what the model and its report make of an awkward split."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import torchgd
from torchgd.tables.read.frames import table_of
from torchgd.tables.train import units
from torchgd.tables.train.examples import Examples
from torchgd.tables.train.options import Splitting
from torchgd.tables.train.splits import Splitter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def held_out(frame, parts=1, **split):
    """A mask of the rows, which the splitter sees in so many parts."""
    examples = Examples.of(table_of(frame), "y")
    splitter = Splitter(Splitting(**split), examples, len(frame))
    pieces = [replace(examples, rows=rows) for rows in np.array_split(examples.rows, parts)]
    for piece in pieces:
        splitter.survey(piece)
    return np.isin(np.arange(len(frame)), np.concatenate([splitter(piece)[1] for piece in pieces]))


def noise(rows, positives, seed=0):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 2)), columns=["a", "b"])
    return frame.assign(y=1 * (np.arange(rows) < positives))


def on_both_sides(values, held):
    return set(values[held]) & set(values[~held])


def test_without_copies_a_seed_holds_out_the_rows_that_earlier_releases_did():
    assert np.flatnonzero(held_out(noise(30, 10))).tolist() == [2, 4, 10, 11, 21, 26]


@pytest.mark.parametrize("parts", [1, 7])
@pytest.mark.parametrize(("positives", "copies"), [(100, 3), (100, 200), (10, 2000)])
def test_copies_stay_together_at_any_share_and_each_class_gets_its_own(monkeypatch, parts, positives, copies):
    monkeypatch.setattr(units, "MOST_ENTRIES", 500)
    frame = noise(2000, positives)
    frame = pd.concat([frame, frame[:positives].sample(copies, replace=True, random_state=0)])
    held = held_out(frame, parts)
    assert not on_both_sides(frame.a, held)
    assert held[frame.y == 1].mean() == pytest.approx(0.2, abs=0.02)
    assert held[frame.y == 0].mean() == pytest.approx(0.2, abs=0.03 if parts > 1 else 1e-3)


def test_a_small_doubled_file_and_a_regression_have_copies_too():
    for frame in (noise(30, 15), noise(30, 15).assign(y=np.linspace(0, 1, 30))):
        held = held_out(pd.concat([frame, frame]))
        assert (held.sum(), held[:30].tolist()) == (12, held[30:].tolist())


@pytest.mark.parametrize("seed", range(4))
def test_a_very_common_row_is_split_while_copies_beside_it_are_not(seed):
    frame = noise(3000, 150, seed)
    frame.loc[2100:, ["a", "b"]] = 0
    frame = pd.concat([frame, frame[:150]])
    held = held_out(frame, seed=seed)
    assert (held.sum(), on_both_sides(frame.a, held)) == (630, {0})


def test_rows_that_are_equal_by_chance_are_split():
    frame = noise(3000, 1500).round(1)
    held = held_out(frame)
    assert len(on_both_sides(frame.a + 1000 * frame.b + 1e6 * frame.y, held)) > 100


def test_a_regression_on_ratings_keeps_the_many_copies_of_a_rare_rating_together():
    frame = noise(1000, 0).assign(y=np.repeat([3.5, 5.5, 6.5], [10, 490, 500]))
    frame = pd.concat([frame, *[frame[:10]] * 49])
    assert not on_both_sides(frame.a, held_out(frame))


def shops(rows, count):
    random = np.random.default_rng(0)
    shop = random.integers(count, size=rows)
    y = random.normal(size=count)[shop] + random.logistic(size=rows) > 0
    return pd.DataFrame({"shop": np.char.add("s", shop.astype(str)), "y": y})


@pytest.mark.parametrize(("rows", "count"), [(3000, 600), (30_000, 200)])
def test_the_report_says_whether_equal_rows_were_taken_for_copies(rows, count):
    frame = shops(rows, count)
    assert "of the rows repeat another, as by chance" in torchgd.train(frame, "y").report["split"]
    assert torchgd.train(pd.concat([frame] * 2), "y").report["split"].startswith("50% of the rows are copies")


@pytest.mark.parametrize("seed", range(4))
def test_a_class_of_six_rows_has_one_held_out_in_a_file_with_copies(seed):
    frame = noise(500, 6, seed)
    assert held_out(pd.concat([frame, frame[6:]]), seed=seed)[:6].sum() == 1


@pytest.mark.parametrize("seed", range(4))
def test_three_groups_of_alternating_class_train_on_both(seed):
    frame = noise(30, 0).assign(shop=np.repeat(list("pqr"), 10), y=np.repeat([0, 1, 0], 10))
    held = held_out(frame, group="shop", seed=seed)
    assert (held.sum(), set(frame.y[~held])) == (10, {0, 1})


@pytest.mark.parametrize("parts", [1, 7])
def test_groups_with_many_classes_give_the_share(monkeypatch, parts):
    monkeypatch.setattr(units, "MOST_ENTRIES", 2000)
    random = np.random.default_rng(0)
    frame = noise(6000, 0).assign(shop=random.integers(1000, size=6000), y=random.choice(list("abcdefgh"), 6000))
    frame.loc[:2000, "shop"] = -1  # too large to hold out
    held = held_out(frame, parts, group="shop")
    assert not on_both_sides(frame.shop, held)
    assert held.mean() == pytest.approx(0.2, abs=0.04)


def patients(seed):
    """Thirty, with ten rows each. The first five are ill."""
    patient = np.repeat(np.arange(30), 10)
    y = 1 * (patient < 5)
    return pd.DataFrame({"patient": patient, "x": np.random.default_rng(seed).normal(size=300) + 1.5 * y, "y": y})


@pytest.mark.parametrize("by", ["group", "time"])
def test_the_probabilities_keep_the_classes_shares_whichever_rows_were_held_out(by):
    for seed in range(12):
        model = torchgd.train(patients(seed), "y", seed=seed, **{by: "patient"})
        assert model.predict_proba(patients(seed))[:, 1].mean() == pytest.approx(1 / 6, abs=0.025)
        assert ("roc_auc" in model.report) == (by == "group")
        assert any("No held-out row has the class '1'" in note for note in model.report["notes"]) == (by == "time")


def test_the_probabilities_keep_the_shares_when_the_latest_rows_have_others():
    random = np.random.default_rng(0)
    day = np.arange(3000)
    y = 1 * (random.random(3000) < np.where(day < 2400, 0.05, 0.6))
    frame = pd.DataFrame({"day": np.datetime64("2020-01-01") + day, "x": random.normal(size=3000) + y, "y": y})
    model, logistic = (torchgd.train(frame, "y", time="day", model=kind) for kind in ("svm", "logistic"))
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(y.mean(), abs=0.015)
    assert log_loss(y, model.predict_proba(frame)) < 1.05 * log_loss(y, logistic.predict_proba(frame))
    assert model.report["split"] == "The rows with 'day' from 2026-07-28 on are held out"


def test_an_identifier_that_repeats_is_named_until_it_groups_the_rows():
    frame = patients(0).rename(columns={"patient": "patient_id"})
    assert any("add --group patient_id" in note for note in torchgd.train(frame, "y").report["notes"])
    assert not torchgd.train(frame, "y", group="patient_id").report["notes"]

"""A streamed model has the columns and categories of the one that is trained in memory."""

import numpy as np
import pandas as pd
import pytest

import torchgd
from torchgd.data import read_table
from torchgd.tables.read import files
from torchgd.tables.read.reading import open_file
from torchgd.tables.shards import disk_shuffle
from torchgd.tables.sniff import samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = 4000


@pytest.fixture(autouse=True)
def as_if_the_file_were_large(monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 50_000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(disk_shuffle, "PILE_BYTES", 100_000)
    monkeypatch.setattr(samples, "COLUMN_BYTES", 8000)


def drawn(seed):
    """Columns that a part of the rows would misjudge."""
    random = np.random.default_rng(seed)

    def seldom(values, usual):
        cells = np.full(ROWS, usual, object)
        cells[random.choice(ROWS, len(values), replace=False)] = values
        return cells

    day = np.sort(random.integers(1000, size=ROWS))
    return pd.DataFrame(
        {
            "ticket": random.permutation(ROWS) + 1,
            "date": np.datetime64("2020-01-01") + day,
            "product": np.array(list("abcde"))[random.integers(np.where(day > 850, 5, 3))],
            "seldom number": seldom(np.arange(1, 11), ""),
            "seldom word": seldom(["p", "q", "q"], "NA"),
            "one decimal": seldom(["2,5"], "7"),
            "near the limit of words": np.where(random.random(ROWS) < 0.05, random.choice(list("vwxyz"), ROWS), day),
            "near the limit of repeats": [f"u{code}" for code in random.integers(5 * ROWS, size=ROWS)],
            "pairs": [f"c{row // 2}" for row in range(ROWS)],
            "y": random.normal(size=ROWS).round(2),
        }
    )


@pytest.mark.parametrize(("seed", "name"), [(0, "rows.csv"), (1, "rows.csv"), (2, "rows.parquet")])
def test_streamed_features_are_those_in_memory(tmp_path, seed, name):
    frame, path = drawn(seed), tmp_path / name
    if name.endswith("csv"):
        frame.to_csv(path, index=False)
    else:
        frame.assign(**{"seldom number": pd.to_numeric(frame["seldom number"])}).to_parquet(path)
    memory = torchgd.train(path, "y", seed=seed, alpha=1)
    streamed = torchgd.train(path, "y", seed=seed, alpha=1, stream=True, epochs=1, cache=tmp_path)
    assert streamed.report["columns"] == memory.report["columns"]
    for ours, theirs in zip(streamed.describe()["features"], memory.describe()["features"], strict=True):
        assert ours == {key: pytest.approx(own) if isinstance(own, float) else own for key, own in theirs.items()}
    kinds = {column["name"]: column["kind"] for column in memory.report["columns"]}
    expected = {"ticket": "ignore", "seldom number": "number", "seldom word": "category", "pairs": "category"}
    assert kinds.items() >= expected.items()


@pytest.mark.parametrize("stream", [False, True])
def test_a_unit_that_one_cell_has_is_read_as_in_a_small_file(tmp_path, monkeypatch, stream):
    rare = {"plain": "2k", "price": "$1.5M", "share": "12%", "grams": "2kg", "y": "3k"}
    frame = pd.DataFrame(np.random.default_rng(0).integers(900, size=(ROWS, len(rare))).astype(str), columns=[*rare])
    frame["price"] = "$" + frame["price"]
    frame.iloc[1234] = list(rare.values())
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    assert 1236 not in samples.draw_samples([read_table(path)], ["y"])["y"].table.places
    sampled = torchgd.train(path, "y", alpha=1, **({"stream": True, "epochs": 1, "cache": tmp_path} if stream else {}))
    monkeypatch.setattr(samples, "COLUMN_BYTES", 2**20)
    whole = torchgd.train(path, "y", alpha=1)
    assert [feature.flags_missing for feature in sampled.features] == [False, False, False, True]
    assert (sampled.report["columns"], sampled.report["train_rows"]) == (whole.report["columns"], ROWS)
    assert [own.mean for own in sampled.features] == pytest.approx([own.mean for own in whole.features])


def test_products_that_only_the_latest_rows_have_are_learned(tmp_path):
    frame = drawn(0)[["date", "product"]]
    frame["y"] = frame["product"].map(dict(zip("abcde", [90, 100, 110, 300, 20], strict=True)))
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    model = torchgd.train(path, "y", time="date", stream=True, cache=tmp_path)
    assert model.predict({"date": ["2022-09-01"] * 2, "product": ["d", "e"]}) == pytest.approx([300, 20], abs=2)


def test_a_sample_is_fair_and_does_not_depend_on_the_batches(tmp_path):
    drawn(3).to_csv(path := tmp_path / "rows.csv", index=False)
    names, parts = ["ticket", "seldom word"], list(open_file(path))
    whole, backwards = samples.draw_samples([read_table(path)], names), samples.draw_samples(parts[::-1], names)
    assert len(parts) > 2
    for name in names:
        assert whole[name].table.places.tolist() == backwards[name].table.places.tolist()
    places = whole["ticket"].table.places
    assert (len(places) / ROWS, places.mean()) == pytest.approx((whole["ticket"].share, ROWS / 2), rel=0.15)
    assert (len(whole["seldom word"].table), whole["seldom word"].share) == (3, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_leading_zero_that_one_cell_has_is_read_as_in_a_small_file(tmp_path, monkeypatch, stream):
    codes = np.random.default_rng(0).integers(10_000, 10_030, (ROWS, 3)).astype(str)
    frame = pd.DataFrame(codes, columns=["postcode", "amount", "y"])
    frame.iloc[1234, :2] = ["01234", "07"]
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    assert 1236 not in samples.draw_samples([read_table(path)], ["postcode"])["postcode"].table.places
    sampled = torchgd.train(path, "y", alpha=1, **({"stream": True, "epochs": 1, "cache": tmp_path} if stream else {}))
    monkeypatch.setattr(samples, "COLUMN_BYTES", 2**20)
    assert sampled.report["columns"] == torchgd.train(path, "y", alpha=1).report["columns"]
    assert [column["kind"] for column in sampled.report["columns"]] == ["category", "number"]

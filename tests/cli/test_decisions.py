"""From a trained file to a decision: probabilities, scores that fit the job, honest splits and `inspect`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import dump_svmlight_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchgd
from torchgd.data import Reading, read_table
from torchgd.tables.notes import Notes
from torchgd.tables.train import sources
from torchgd.tables.train.examples import Examples, Recipe
from torchgd.tables.train.options import Splitting
from torchgd.tables.train.splits import Splitter

STREAMED = pytest.mark.parametrize("where", ["", "--stream --cache shards"], ids=["memory", "streamed"])


def table(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def customers(name, rows, offset=0.0, seed=0):
    """Returns each row's true chance of "yes"."""
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, rows)).round(3)
    chance = 1 / (1 + np.exp(offset - 1.5 * a + b))
    pd.DataFrame({"a": a, "b": b, "y": np.where(random.random(rows) < chance, "yes", "no")}).to_csv(name, index=False)
    return chance


@pytest.mark.parametrize(
    ("options", "offset"),
    [
        ("", 0),
        ("--test new.csv", 0),
        ("--stream --cache shards", 1),
        ("--stream --cache shards --test new.csv", 1),
        ("--model logistic --holdout 0", 1),
        ("--model logistic --balanced", 3),
        ("--model naive-bayes", 0),
        ("--model adaline", 4),
        ("--balanced", 3),
    ],
)
def test_probabilities_are_near_the_true_ones(cli, options, offset):
    customers("rows.csv", 6000, offset)
    chance = customers("new.csv", 1000, offset, seed=1)
    assert cli(f"train rows.csv --target y --out m {options}").status == 0
    written = table(cli("predict m new.csv --probabilities"))
    assert list(written) == ["prediction", "probability_no", "probability_yes"]
    np.testing.assert_allclose(written.probability_no + written.probability_yes, 1, atol=1e-6)
    assert np.abs(written.probability_yes - chance).mean() < 0.03
    if not offset:
        assert (written.prediction == "yes").equals(written.probability_yes > 0.5)
    record, y = cli("evaluate m new.csv --json").json(), pd.read_csv("new.csv").y == "yes"
    assert record["log_loss"] == pytest.approx(metrics.log_loss(y, written.probability_yes), rel=1e-5)
    assert record["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, written.probability_yes), rel=1e-4)


def test_the_test_file_has_no_say_in_the_calibration(cli):
    customers("rows.csv", 300)
    for seed in (1, 2):
        customers("new.csv", 100, 2 * seed, seed)
        cli(f"train rows.csv --target y --test new.csv --out m{seed}")
    assert torchgd.load("m1").calibration.scale == torchgd.load("m2").calibration.scale


def test_the_reported_log_loss_is_not_that_of_the_rows_own_calibration(cli):
    customers("rows.csv", 60)
    reported = cli("train rows.csv --target y --time a --holdout 0.5 --out m --json").json()["log_loss"]
    frame = pd.read_csv("rows.csv").sort_values("a")
    first = torchgd.train(frame[:30], "y", holdout=0)
    first.calibration = torchgd.load("m").calibration
    assert reported > metrics.log_loss(frame.y[30:], first.predict_proba(frame[30:])) + 1e-3


def test_a_model_without_calibration_says_so(cli):
    customers("rows.csv", 50)
    cli("train rows.csv --target y --holdout 0 --out m")
    old = Path(__file__).with_name("version-1")
    for words in (["m", "rows.csv"], [old / "libsvm.safetensors", old / "rows.svm"]):
        result = cli("predict --probabilities", *words)
        assert (result.status, result.out, "has no calibration" in result.err) == (1, "", True)
        assert list(table(cli("predict --top 5", *words))) == ["prediction", "top_1", "top_2"]
    assert "log_loss" not in cli("evaluate m rows.csv --json").json()
    assert "predicts a number" in cli("predict --top 1", old / "table.safetensors", old / "rows.csv").err


@pytest.mark.parametrize("model", ["svm", "logistic", "kernel-svm"])
def test_the_top_classes_come_in_order(cli, model):
    random = np.random.default_rng(0)
    y = random.integers(12, size=400)
    frame = pd.DataFrame(random.normal(size=(12, 3))[y] + random.normal(0, 0.5, (400, 3)), columns=list("abc"))
    frame.assign(y=[f"k{own}" for own in y]).to_csv("rows.csv", index=False)
    assert "top-3" in cli(f"train rows.csv --target y --model {model} --out m").out
    written = table(cli("predict m rows.csv --top 3 --probabilities --keep y"))
    assert written.top_1.equals(written.prediction)
    chances = [[row[f"probability_{row[f'top_{k}']}"] for k in (1, 2, 3)] for row in written.to_dict("records")]
    np.testing.assert_array_equal(chances, -np.sort(-written.filter(like="probability").to_numpy())[:, :3])
    found = written.filter(like="top").eq(written.y, axis=0).any(axis=1).mean()
    assert cli("evaluate m rows.csv --json").json()["top_3_accuracy"] == found > 0.9


def test_a_rare_class_is_not_judged_by_accuracy(cli):
    customers("rows.csv", 3000, offset=5)
    result = cli("train rows.csv --target y --cv")
    assert "by average precision" in result.err
    assert result.out.index("average") < result.out.index("ROC AUC") < result.out.index("accuracy")
    assert "Finding the rare class yes" in result.out
    log = EventAccumulator(str(next(Path("runs").iterdir()))).Reload()
    assert log.Tensors("precision_recall/held_out")
    assert log.Scalars("roc_auc/held_out")[0].value > 0.8


@STREAMED
def test_a_group_stays_on_one_side(cli, where):
    """The visits of a customer look alike, and say nothing about any other customer."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(100, 80)).round(2)).add_prefix("x")
    frame = frame.assign(customer=[f"c{own}" for own in range(100)], y=random.choice(["no", "yes"], 100))
    visits = frame.sample(frac=8, replace=True, random_state=0)
    visits.assign(x0=visits.x0 + random.normal(0, 0.1, 800)).to_csv("rows.csv", index=False)  # alike, but no copies
    assert cli(f"train rows.csv --target y --json {where}").json()["accuracy"] > 0.95
    record = cli(f"train rows.csv --target y --group Customer --json {where}").json()
    assert (record["accuracy"] < 0.75, record["test_rows"]) == (True, pytest.approx(160, abs=10))
    assert record["columns"][-1] == {"name": "customer", "kind": "ignore", "reason": "it groups the rows"}


@STREAMED
def test_the_latest_rows_are_held_out(cli, where):
    """The rule turns round for the last fifth of the days, when a new class also appears."""
    day, x = np.arange(500) // 5, np.tile([-2, -1, 1, 2, 3], 100)
    y = np.where((x == 3) & (day >= 80), "new", np.where((x > 0) == (day < 80), "up", "down"))
    frame = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": x, "y": y})
    frame.sample(frac=1, random_state=0).to_csv("rows.csv", index=False)
    record = cli(f"train rows.csv --target y --time day --ignore day --out m --json {where}").json()
    assert (record["test_rows"], record["accuracy"]) == (100, 0)
    assert "Only held-out rows have the class 'new'" in record["notes"][0]
    assert torchgd.load("m").estimator.coef_.shape[0] == 3


@pytest.mark.parametrize("by", ["group", "time"])
def test_folds_keep_to_groups_and_to_the_past(cli, by):
    random = np.random.default_rng(0)
    key, x = random.integers(30, size=300), random.normal(size=300)
    pd.DataFrame({"key": key, "x": x, "y": x + random.normal(size=300)}).to_csv("rows.csv", index=False)
    examples = Examples.of(read_table("rows.csv", Reading()), "y")
    splitter = Splitter(Splitting(**{by: "key"}), examples, 300)
    splitter.survey(examples)
    rows, held = splitter(examples)
    folds = splitter.folds(examples, rows)
    assert len(folds) == 5
    for trained, scored in [(rows, held), *((rows[a], rows[b]) for a, b in folds)]:
        assert key[trained].max() < key[scored].min() if by == "time" else not set(key[trained]) & set(key[scored])
    assert "Cross-validation chose alpha" in cli(f"train rows.csv --target y --cv --{by} key").err


@STREAMED
@pytest.mark.parametrize("leak", ["refund", "status", "closed", None])
def test_a_column_that_gives_the_answer_away_is_named(cli, leak, where):
    customers("rows.csv", 400)
    frame = (
        pd.read_csv("rows.csv")
        .sort_values("y")
        .assign(plan="basic", shop=lambda own: [f"s{i % 150}" for i in own.index])
    )
    yes = frame.y == "yes"
    leaks = {
        "refund": yes * (1 + frame.a.abs()),
        "status": yes.map({True: "gone", False: "here"}),
        "closed": frame.b[yes],
    }
    frame.assign(**{leak: leaks[leak]} if leak else {}).to_csv("rows.csv", index=False)
    notes = cli(f"train rows.csv --target y --json {where}").json()["notes"]
    assert [note.split("'")[1] for note in notes if "alone predicts" in note] == [leak] * bool(leak)


@STREAMED
def test_copied_rows_are_kept_together_but_not_rows_that_are_equal_by_chance(cli, where):
    def is_named(frame, options=""):
        frame.to_csv("rows.csv", index=False)
        return "held out with their originals" in cli(f"train rows.csv --target y {options} {where}").err

    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(400, 2)), columns=["a", "b"]).assign(y=random.integers(2, size=400))
    oversampled = pd.concat([frame, frame[frame.y == 1]])
    assert is_named(oversampled)
    assert not is_named(oversampled, "--group a")
    assert not is_named(frame.round())


@STREAMED
@pytest.mark.parametrize("file", ["rows.csv", "rows.parquet", "rows.svm"])
def test_copies_of_noise_do_not_score_above_chance(cli, where, file):
    random = np.random.default_rng(0)
    X, y = np.tile(random.normal(size=(200, 150)).round(3), (4, 1)), np.tile(random.integers(2, size=200), 4)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    frame.to_csv("rows.csv")  # with its index, which differs between the copies
    frame.to_parquet("rows.parquet")
    dump_svmlight_file(X, y, "rows.svm")
    record = cli(f"train {file} {'' if file == 'rows.svm' else '--target y'} --json {where}").json()
    assert record["test_rows"] == 160 and record["accuracy"] < 0.7


@STREAMED
def test_extreme_targets_are_named_and_huber_resists_them(cli, where):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1000, 2)), columns=["a", "b"])
    frame["y"] = 20 + 2 * frame.a - 2 * frame.b + random.normal(0, 0.5, 1000)
    frame.to_csv("clean.csv", index=False)
    frame.loc[::200, "y"] *= 100
    frame.to_csv("rows.csv", index=False)
    assert cli(f"train clean.csv --target y --json {where}").json()["notes"] == []
    plain, robust = (
        cli(f"train rows.csv --target y --test clean.csv --json {where} {own}").json() for own in ("", "--loss huber")
    )
    assert "extreme targets dominate" in plain["notes"][0]
    assert robust["mae"] < 0.45 < 4 < plain["mae"]


@STREAMED
def test_huber_does_not_take_the_tail_of_a_skewed_target_for_noise(cli, where):
    random = np.random.default_rng(0)
    net = random.lognormal(7, 1.5, 1000)
    pd.DataFrame({"net": net, "total": 1.2 * net + random.normal(0, 0.1, 1000)}).to_csv("rows.csv", index=False)
    assert cli(f"train rows.csv --target total --loss huber --json {where}").json()["mae"] < 0.1


@pytest.mark.parametrize("model", ["svm", "logistic"])
def test_cross_validation_bears_a_class_that_most_folds_lack(cli, model):
    customers("rows.csv", 100)
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "0,0,maybe\n")
    assert len(cli(f"train rows.csv --target y --model {model} --cv --json").json()["notes"]) == 1


@STREAMED
def test_three_rows_on_a_line_give_that_line(cli, where):
    Path("rows.csv").write_text("x,y\n10,20\n20,40\n40,80\n")
    cli(f"train rows.csv --target y --out m {where}")
    assert torchgd.load("m").predict({"x": 100}) == pytest.approx([200])


@STREAMED
def test_small_fees_beside_large_amounts_are_found(cli, where):
    random = np.random.default_rng(0)
    shop, net = random.integers(300, size=6000), random.lognormal(7, 1.5, 6000).round(2)
    total = 1.2 * net + random.uniform(0, 20, 300)[shop] + random.normal(0, 0.1, 6000)
    pd.DataFrame({"net": net, "shop": shop, "total": total.round(2)}).to_csv("rows.csv", index=False)
    record = cli(f"train rows.csv --target total --category shop --json {where}").json()
    assert (record["rmse"] < 0.11, record["converged"]) == (True, True)
    assert not any("extreme" in note for note in record["notes"])


def test_a_regressions_penalty_comes_from_its_rows(cli):
    random = np.random.default_rng(0)
    for name, rows in (("rows.csv", 46), ("new.csv", 1000)):
        X = random.normal(size=(rows, 45))
        pd.DataFrame(X).add_prefix("x").assign(y=X.sum(1) + random.normal(0, 2, rows)).to_csv(name, index=False)
    assert cli("train rows.csv --target y --out m --json").json()["alpha"] > 0.1
    assert cli("evaluate m new.csv --json").json()["r2"] > 0.55


@pytest.mark.parametrize(
    "options", ["y --ignore kind", "kind --ignore y -C 0.03", "kind --ignore y --model logistic -C 0.1"]
)
def test_l1_leaves_out_the_noise(cli, options):
    X = np.random.default_rng(0).normal(size=(200, 21))
    frame = pd.DataFrame(X[:, :20]).add_prefix("x").assign(y=3 * X[:, 0] + X[:, 20], kind=X[:, 0] > 0)
    frame.to_csv("rows.csv", index=False)
    assert cli(f"train rows.csv --l1-ratio 1 --out m --target {options}").status == 0
    weights = [row["weight"] for row in cli("inspect m --json").json()["weights"]]
    assert (weights[0] > 0.5, weights.count(0) >= 10) == (True, True)


@STREAMED
def test_inspect_gives_weights_in_the_files_units_and_categories_against_the_average(cli, where):
    size, town = np.tile([40, 55, 90, 130], 25), np.repeat(["north", "south", "island"], [60, 36, 4])
    premium = pd.Series(town).map({"north": 0, "south": -50, "island": 300})
    frame = pd.DataFrame({"size": [f"{own} kg" for own in size], "town": town, "price": 2.5 * size + premium})
    frame.to_csv("rows.csv", index=False)
    trained = cli(f"train rows.csv --target price --alpha 1e-6 --out m --json {where}").json()
    record = cli("inspect m --json").json()
    expected = {"size": 2.5, "town = north": 6, "town = south": -44, "town = island": 306}
    assert {row["feature"]: row["weight"] for row in record["weights"]} == pytest.approx(expected, abs=1e-3)
    assert record["average_row"][0]["score"] == pytest.approx(frame.price.mean())
    assert (record["settings"]["alpha"], record["settings"]["rows"], record["target"]) == (1e-6, 100, "price")
    assert {row["feature"]: row["effect"] for row in trained["influential"]}["town = north"] == pytest.approx(
        6, abs=1e-3
    )
    assert "per kg" in cli("inspect m").out


def test_inspect_takes_every_stored_model(cli):
    for file in Path(__file__).parents[1].glob("tables/model/version-*/table-*"):
        result = cli("inspect", file)
        assert (result.status, "Columns" in result.out) == (0, True), result.err


@pytest.mark.parametrize("spellings", [("Shop {}", "SHOP  {}", "shop {}."), ("{}", "{}.0", "00{}")])
def test_a_group_stays_whole_however_it_is_spelled(cli, spellings):
    groups = np.arange(300) // 6
    names = [spellings[row % 3].format(group) for row, group in enumerate(groups)]
    pd.DataFrame({"shop": names, "x": groups % 7, "y": groups % 2}).to_csv("rows.csv", index=False)
    examples = Examples.of(read_table("rows.csv", Reading()), "y", kinds={"shop": "ignore"})
    splitter = Splitter(Splitting(group="shop"), examples, 300)
    splitter.survey(examples)
    rows, held = splitter(examples)
    assert (len(held), set(groups[rows]) & set(groups[held])) == (60, set())


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_libsvm_file_is_split_in_place_and_a_callers_table_is_left_alone(cli, monkeypatch, holdout):
    monkeypatch.setattr(sources, "BLOCK_ROWS", 7)
    lines = (
        f"{row % 3 if row % 11 else ''} " + " ".join(f"{1 + row + 100 * place}:{row + 0.5}" for place in range(row % 4))
        for row in range(1, 90)
    )
    Path("rows.svm").write_text("\n".join(lines))
    recipe, given = Recipe(None, Reading(), Splitting(holdout), {}, "auto", regression=True), read_table("rows.svm")
    moved, copied = (sources.MemorySource(data, recipe, Notes(show=False)) for data in (Path("rows.svm"), given))
    sides = [[rows.read(0) for rows in source.split()] for source in (moved, copied)]
    for (X, y), (expected_X, expected_y) in zip(*sides, strict=True):
        np.testing.assert_equal((X.toarray(), y), (expected_X.toarray(), expected_y))
    np.testing.assert_allclose(moved.means(), copied.means())
    assert np.shares_memory(sides[0][0][0].data, moved.everything().read(0)[0].data)
    assert not (given.matrix != read_table("rows.svm").matrix).nnz


def test_a_leak_with_many_categories_is_named_and_an_l1_fit_prints_json(cli):
    random = np.random.default_rng(0)
    ticket = random.integers(60, size=600)
    frame = pd.DataFrame({"ticket": [f"t{own}" for own in ticket], "x": random.normal(size=600)})
    frame.assign(y=random.integers(2, size=60)[ticket]).to_csv("rows.csv", index=False)
    record = cli("train rows.csv --target y --l1-ratio 1 --json").json()
    assert record["converged"] is True
    assert [note.split("'")[1] for note in record["notes"] if "alone predicts" in note] == ["ticket"]

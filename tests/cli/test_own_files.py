"""`train`, `predict`, `evaluate` and `compare`, on small files made here."""

import csv
import errno
import io
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchgd
from torchgd.runtime import storage
from torchgd.solvers.solution import Settings
from torchgd.tables.train import comparison, fitting

TOWNS = {"north": 0, "south": 30, "west": -20}


def write(name, rows):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def output(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


def predictions(result):
    return [row["prediction"] for row in output(result)]


@pytest.fixture
def houses(cli):
    """price = 2·size + the town's premium + 1; those above 150 are dear, and none is near that."""
    rows = [[size, town, 2 * size + premium + 1] for size in range(10, 140, 3) for town, premium in TOWNS.items()]
    rows = [
        [index, *row, "dear" if row[2] > 150 else "cheap"] for index, row in enumerate(rows) if abs(row[2] - 150) > 15
    ]
    write("houses.csv", [["id", "size", "town", "price", "kind"], *rows])
    return rows


def test_regression_is_exact_on_an_exact_rule(cli, houses):
    result = cli("train houses.csv --target Price --ignore kind --out m --json")
    record = result.json()
    assert "The task is regression" in result.err
    assert (record["r2"], record["baseline"]["r2"] <= 0) == (pytest.approx(1), True)
    assert [column["kind"] for column in record["columns"]] == ["ignore", "number", "category", "ignore"]
    assert record["influential"][0]["feature"] == "size"
    write("new.csv", [["TOWN", "other", "Size"], ["South", "x", 1000], ["west", "y", 5]])
    assert list(map(float, predictions(cli("predict m new.csv")))) == pytest.approx([2031, -9])
    assert cli("evaluate m houses.csv --json").json()["rmse"] < 1e-6


@pytest.mark.parametrize(
    "model",
    [
        "svm",
        "svm --cv --solver adagrad",
        "svm --cv",
        "svm --balanced",
        "svm -C inf",
        "logistic",
        "adaline",
        "kernel-svm",
        "kernel-svm --cv",
        "naive-bayes",
    ],
)
def test_each_classifier_trains_saves_and_predicts(cli, houses, model):
    record = cli(f"train houses.csv --target kind --ignore price --out m --json --model {model}").json()
    assert record["accuracy"] > 0.9 > record["baseline"]["accuracy"]
    assert (record["train_rows"], record["test_rows"]) == (len(houses), pytest.approx(len(houses) / 5, abs=1))
    rows = output(cli("predict m houses.csv --scores --keep id"))
    assert [row["id"] for row in rows] == [str(house[0]) for house in houses]
    assert all(
        max(("cheap", "dear"), key=lambda name: float(row[f"score_{name}"])) == row["prediction"] for row in rows
    )
    right = np.mean([row["prediction"] == house[4] for row, house in zip(rows, houses, strict=True)])
    assert cli("evaluate m houses.csv --json").json()["accuracy"] == right > 0.9
    # The saved model has learned from the held-out rows too.
    assert torchgd.load("m").features[0].mean == pytest.approx(np.mean([house[1] for house in houses]))


def test_predict_gives_a_line_for_every_row_however_poor(cli, houses):
    cli("train houses.csv --target kind --ignore price --out m")
    Path("new.csv").write_text("size,town\n130,east\nbroken\n\n10,\nbig,south\n")
    result = cli("predict m new.csv")
    assert predictions(result)[:3] == ["dear", "", "cheap"]
    assert len(predictions(result)) == 4
    for words in ("line 2, column 'town'", "line 3: malformed", "line 6, column 'size': 'big'"):
        assert words in result.err
    assert torchgd.load("m").predict({"town": ["north", None], "size": [130, 10]}).tolist() == ["dear", "cheap"]


def test_without_a_header_columns_go_by_position_with_or_without_the_target(cli, houses):
    write("bare.csv", [[kind, size, town] for _, size, town, _, kind in houses])
    assert cli("train bare.csv --target 1 --out m").status == 0
    for rows in ([[130, "north"], [10, "west"]], [["", 130, "north"], ["", 10, "west"]]):
        assert predictions(cli("predict m", write("new.csv", rows))) == ["dear", "cheap"]
    assert "same columns in the same order" in cli("predict m houses.csv").err


LANGUAGES = {
    "chinese": ("", ["喜欢", "精彩"], ["讨厌", "无聊"], ["我", "这部电影", "今天", "觉得", "非常", "朋友"]),
    "thai": ("", ["ชอบ", "สนุก"], ["เกลียด", "น่าเบื่อ"], ["ฉัน", "หนัง", "เรื่องนี้", "วันนี้", "มาก", "เพื่อน"]),
    # The two classes differ in their vowel signs alone.
    "hindi": (" ", ["दिल", "मिल"], ["दाल", "माल"], ["यह", "फ़िल्म", "आज", "बहुत", "है", "दोस्त"]),
}


@pytest.mark.parametrize("language", LANGUAGES)
def test_text_in_any_script(cli, language):
    space, good, bad, filler = LANGUAGES[language]
    draw = random.Random(0)
    rows = [
        [space.join(draw.sample([*draw.sample(filler, 4), word], 5)), words[0]]
        for words in (good, bad)
        for word in words * 25
    ]
    record = cli("train --target label --json", write("texts.csv", [["text", "label"], *rows])).json()
    assert (record["columns"][0]["kind"], record["accuracy"]) == ("text", 1)
    assert predictions(cli("predict texts.safetensors", write("new.csv", [["text"], [bad[1]]]))) == [bad[0]]


def test_folders_of_texts_and_plain_lines_with_commas(cli):
    for label, word in {"pets": "dog", "food": "soup"}.items():
        Path("texts", label).mkdir(parents=True)
        for index in range(5):
            Path("texts", label, f"note {index}.txt").write_text(f"the {word}\nis here")
    Path("texts/.DS_Store").write_bytes(b"\xff")
    assert cli("train texts --out m --json").json()["accuracy"] == 1
    assert output(cli("predict m texts"))[0] == {"file": "food/note 0.txt", "prediction": "food"}
    Path("lines.txt").write_text("soup, I said\nwell, the dog\n")
    assert predictions(cli("predict m lines.txt --no-header")) == ["food", "pets"]


def test_libsvm_files_keep_the_training_files_base_and_width(cli):
    Path("train").write_text("+1 1:1 3:0.1\n-1 2:1\n" * 5)
    assert cli("train train --out m").status == 0
    for text in ("1 1:1\n", "1 1:1 9:5\n"):
        Path("test").write_text(text + "-1.0 2:1\n")
        result = cli("evaluate m test --json")
        assert (result.json()["accuracy"], "are not used" in result.err) == (1, "9" in text)
    Path("test").write_text("1 1:1\n1 0:1\n")
    assert "line 2: has index 0" in cli("predict m test").err
    Path("zero").write_text("+1 0:1\n-1 1:1 99999999:1\n" * 5)
    assert cli("train zero --out m --json").json()["features"] == 3
    Path("test").write_text("1:1 99999999:1\n")
    assert predictions(cli("predict m test")) == ["-1"]


def test_labels_stay_text_everywhere(cli, monkeypatch):
    labels = ["=1+1", "-1", "[red]<b>*猫*</b>\x1b[2J"]
    rows = [[f"@{index}", f"k{index}", label] for index, label in enumerate(labels)] * 5
    result = cli("train --target y --ignore =note --out m", write("odd.csv", [["=note", "key", "y"], *rows]))
    assert r"[red]<b>*猫*</b>\x1b[2J" in result.out
    assert "\x1b" not in result.out + result.err
    written = output(cli("predict m odd.csv --keep =note"))
    assert [(row["'=note"], row["prediction"]) for row in written[:3]] == [
        ("'@0", "'=1+1"),
        ("'@1", "-1"),
        ("'@2", labels[2]),
    ]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b" not in cli("predict m odd.csv").out

    log = EventAccumulator(str(next(Path("runs").iterdir()))).Reload()
    assert log.Scalars("accuracy/held_out")[0].value == 1
    assert log.Scalars("loss/train")
    for tag in ("summary", "classes"):
        text = log.Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0].decode()
        assert "<b>*猫*</b>" in text
        assert all(line.startswith("    ") for line in text.splitlines() if line.strip())


def test_test_labels_are_matched_or_refused_and_never_silently_wrong(cli, houses):
    def tested_on(label):
        write("test.csv", [["size", "town", "kind"], *([size, town, label(kind)] for _, size, town, _, kind in houses)])
        return cli("train houses.csv --target kind --ignore price --test test.csv --json")

    result = tested_on(lambda kind: kind.upper() + ".")
    assert result.json()["accuracy"] == 1
    assert "'CHEAP.' is read as 'cheap'" in result.err
    assert "line 2, column 'kind': 'c' is none of the model's classes" in tested_on(lambda kind: kind[0]).err


def test_compare_scores_three_models_and_leaves_out_a_slow_one(cli, houses, monkeypatch):
    records = cli("compare houses.csv --target kind --json").json()
    assert [record["model"] for record in records] == ["naive-bayes", "svm", "kernel-svm"]
    assert all(record["accuracy"] > 0.9 and record["train_seconds"] > 0 for record in records)
    monkeypatch.setattr(comparison, "KERNEL_ROWS", 10)
    result = cli("compare houses.csv --target kind")
    assert "kernel-svm is left out" in result.err
    assert "always " in result.out


def test_the_same_command_gives_the_same_file_under_a_new_name(cli, houses):
    first, second = (cli("train houses.csv --target kind --json").json() for _ in range(2))
    assert (first["out"], second["out"]) == ("houses.safetensors", "houses-2.safetensors")
    np.testing.assert_equal(*(storage.read(record["out"], "model") for record in (first, second)))


def test_a_fit_that_stops_short_says_so(cli, houses, monkeypatch):
    assert cli("train houses.csv --target kind --json").json()["converged"]
    monkeypatch.setattr(fitting, "settings_of", lambda *arguments: Settings(max_iter=1))
    result = cli("train houses.csv --target kind --json")
    assert "Warning: the fit stopped after 1 pass," in result.err
    assert "converged" not in result.err
    assert (result.json()["converged"], result.json()["notes"][0][:7]) == (False, "Warning")


@pytest.mark.parametrize("model", ["kernel-svm", "svm", "logistic", "naive-bayes"])
def test_a_classifier_stops_at_a_continuous_target(cli, model):
    prices = np.random.default_rng(0).geometric(0.01, 600) * 100
    result = cli(f"train --target price --model {model}", write("a.csv", [["x", "price"], *enumerate(prices)]))
    assert (result.status, "looks continuous" in result.err, "--model regression" in result.err) == (1, True, True)


def test_many_numeric_codes_are_still_classes(cli):
    rows = [[f"k{code}", 10_007 * code] for code in range(1, 40)] * 3
    assert cli("train --target y --model svm --json", write("a.csv", [["x", "y"], *rows])).json()["accuracy"] == 1


def test_a_trained_model_is_saved_whatever_else_fails(cli, houses, monkeypatch):
    Path("file").touch()
    result = cli("train houses.csv --target kind --out m --logdir file/runs --json")
    assert (result.json()["run_dir"], result.err.count("Cannot write TensorBoard's log")) == (None, 1)
    assert torchgd.load("m").target.column == "kind"

    def full_here(path, kind, content, write=storage.write):
        if path == Path("m"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, kind, content)

    monkeypatch.setattr(storage, "write", full_here)
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    result = cli("train houses.csv --target price --out m")
    assert result.status == 1
    assert torchgd.load(result.err.split("saved as ")[1].split(" instead")[0]).target.column == "price"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train houses.csv", "--target. houses.csv has 'id', 'size', 'town', 'price', 'kind'"),
        ("train houses.csv --target cost", "no column 'cost'. Its columns are 'id', 'size'"),
        ("train houses.csv --target kind --model regression", "line 2, column 'kind': 'cheap' is not a number"),
        ("train houses.csv --target price -C 2", "--C is for --model svm or --model logistic or --model kernel"),
        ("train houses.csv --target kind --loss huber", "'cheap' is not a number"),
        ("train houses.csv --target kind --l1-ratio 2", "--l1-ratio must be from 0 to 1"),
        ("train houses.csv --target kind --group id --time size", "give one or the other"),
        ("train houses.csv --target kind --time town", "--time needs a column of dates or numbers"),
        ("train houses.csv --target kind --group kind", "is the target"),
        ("train houses.csv --target kind --out houses.csv", "is not a torchgd model, so it is left alone"),
        ("train houses.csv --target kind --out absent/m", "absent is not a folder"),
        ("train absent.csv --target kind", "absent.csv does not exist"),
        ("predict houses.csv houses.csv", "houses.csv is damaged, or is not a torchgd file"),
        ("evaluate absent houses.csv", "No such file"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(cli, houses, words, message):
    before = Path("houses.csv").read_bytes()
    result = cli(words)
    assert (result.status > 0, result.out) == (True, "")
    assert message in result.err
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("houses.csv", before)]

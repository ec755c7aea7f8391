"""The command line with its defaults, on public data in $TORCHGD_DATA. scripts/bench/cli_accuracy.py has the rest."""

import csv
import io
import os
from pathlib import Path

import numpy as np
import pytest

import torchgd


@pytest.fixture
def data():
    """Ask for it before `cli`, which hides the variable."""
    folder = Path(os.environ.get("TORCHGD_DATA", "absent")).resolve()
    return folder if (folder / "tables").is_dir() else pytest.skip("TORCHGD_DATA does not name the public data")


@pytest.mark.parametrize(
    ("file", "test", "options", "measure", "least"),
    [
        ("tables/adult.data", "tables/adult.test", "--target target", "accuracy", 0.85),
        ("libsvm/a9a", "libsvm/a9a.t", "", "accuracy", 0.848),
        ("text/banking77-train.csv", "text/banking77-test.csv", "--target category", "accuracy", 0.895),
        ("text/20newsgroups-train.tsv.gz", "text/20newsgroups-test.tsv.gz", "--target label", "accuracy", 0.85),
        ("tables/california_housing.csv", None, "--target median_house_value", "r2", 0.62),
    ],
)
def test_scores(data, cli, file, test, options, measure, least):
    record = cli(f"train --json {options}", data / file, *(["--test", data / test] if test else [])).json()
    assert record[measure] >= least


def test_adults_probabilities(data, cli):
    record = cli(
        "train --json --target target", data / "tables/adult.data", "--test", data / "tables/adult.test"
    ).json()
    assert (record["roc_auc"] >= 0.904, record["log_loss"] <= 0.322) == (True, True)


def test_every_message_is_accounted_for(data, cli):
    file = data / "text/SMSSpamCollection"
    result = cli("train --target 1 --out m --json", file)
    record = result.json()
    assert (record["rows_read"], record["train_rows"]) == (5574, 5573)
    assert "line 89: malformed" in result.err
    assert [row["class"] for row in record["classes"]] == ["ham", "spam"]
    assert record["accuracy"] >= 0.98
    lines = cli("predict m", file).out.splitlines()
    assert (len(lines), lines[89]) == (1 + 5574, '""')


@pytest.mark.parametrize(
    ("name", "target"), [("penguins", "species"), ("iris", "species"), ("winequality-red", "quality")]
)
def test_the_saved_model_agrees_with_the_one_in_memory(data, cli, name, target):
    file = data / f"tables/{name}.csv"
    expected = torchgd.train(file, target).predict(file)
    assert cli(f"train --target {target} --out m", file).status == 0
    np.testing.assert_array_equal(torchgd.load("m").predict(file), expected)
    written = [row["prediction"] for row in csv.DictReader(io.StringIO(cli("predict m", file).out))]
    if name == "winequality-red":
        np.testing.assert_allclose(np.array(written, float), expected, rtol=1e-14)
    else:
        assert written == expected.tolist()

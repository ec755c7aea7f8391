"""The scores of `torchgd train` with its defaults on public data.

    python scripts/bench/cli_accuracy.py [DATA_FOLDER] [--stream]

Without a test file, the figure is the mean over five seeds of an 80/20 split.
"""

import io
import json
import os
import statistics
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from timing import print_header, print_row

from torchgd import cli

CASES = (  # file, test file, the target and any further options
    ("text/20newsgroups-train.tsv.gz", "text/20newsgroups-test.tsv.gz", "label"),
    ("text/banking77-train.csv", "text/banking77-test.csv", "category"),
    ("text/banking77-train.csv", "text/banking77-test.csv", "category --model logistic --cv"),
    ("text/SMSSpamCollection", None, "1"),
    ("tables/adult.data", "tables/adult.test", "target"),
    ("libsvm/a9a", "libsvm/a9a.t", "label"),
    ("tables/california_housing.csv", None, "median_house_value"),
    ("tables/penguins.csv", None, "species"),
    ("tables/iris.csv", None, "species"),
    ("tables/winequality-red.csv", None, "quality"),
)
STYLES = {"accuracy": "{:.2%}", "r2": "R² {:.3f}"}
FURTHER = {
    "top_3_accuracy": "top-3 {:.2%}",
    "roc_auc": "ROC AUC {:.4f}",
    "log_loss": "log loss {:.4f}",
    "mae": "MAE {:.5g}",
}


def train(*arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        streamed = ["--stream", "--cache", scratch] if "--stream" in sys.argv else []
        cli.main(["train", *map(str, arguments), "--out", f"{scratch}/model", "--logdir", scratch, "--json", *streamed])
    return json.loads(output.getvalue())


def means(records: list[dict[str, Any]], styles: dict[str, str]) -> str:
    found = {key: statistics.fmean(record[key] for record in records) for key in styles if key in records[0]}
    return ", ".join(styles[key].format(value) for key, value in found.items())


def main() -> None:
    data = Path(next((word for word in sys.argv[1:] if word != "--stream"), None) or os.environ["TORCHGD_DATA"])
    print_header("File", "Scored on", "Score", "Baseline", "Further scores")
    for file, test, target in CASES:
        if "--cv" in target and "--stream" in sys.argv:
            continue
        choices = [("--test", data / test)] if test else [("--seed", seed) for seed in range(5)]
        records = [train(data / file, "--target", *target.split(), *choice) for choice in choices]
        name = " ".join([Path(file).name, *target.split()[1:]])
        scores = means(records, STYLES), means([record["baseline"] for record in records], STYLES)
        print_row(name, Path(test).name if test else "held-out rows", *scores, means(records, FURTHER))


if __name__ == "__main__":
    main()

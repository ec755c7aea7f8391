import re
from pathlib import Path

import pytest
import torch

from torchgd.cli.mnist_options import ImageSource
from torchgd.experiments import comparison, optimizers
from torchgd.experiments import mnist as experiment

COMPARE = "compare-optimizers --epochs 3 --batch-size 64 --device cpu"


@pytest.fixture(autouse=True)
def short_budgets(monkeypatch, few_digits):
    monkeypatch.setattr(comparison, "GOAL_EPOCHS", 3)
    monkeypatch.setattr(comparison, "BUDGETS", (1, 3, 8))


def test_each_optimizer_matches_its_twin_on_both_engines(cli):
    records = cli(COMPARE, "--model", "adaline", "--dtype", "float64", "--json").json()
    assert [(record["optimizer"], record["library"], record["engine"]) for record in records] == [
        (optimizer, *contender)
        for optimizer in ("sgd", "sgdm", "adagrad")
        for contender in (("torch.optim", "autograd"), ("torchgd", "autograd"), ("torchgd", "fused"))
    ]
    for index, record in enumerate(records):
        reference = records[index - index % 3]
        assert record["max_weight_difference"] < 1e-9
        assert record["test_accuracy"] == reference["test_accuracy"] > 0.7
        assert record["speedup"] == pytest.approx(reference["train_seconds"] / record["train_seconds"])
    assert {Path(record["run_dir"]) for record in records} == set(Path("runs").iterdir())


def test_a_twin_that_differs_is_shown_to_differ(cli, monkeypatch):
    monkeypatch.setitem(optimizers.TWINS, "sgdm", lambda groups, lr, **_: torch.optim.SGD(groups, lr))
    records = cli(COMPARE, "--model", "adaline", "--optimizer", "sgdm", "--json").json()
    assert [record["max_weight_difference"] > 1e-3 for record in records] == [False, True, True]


def test_the_optimizers_and_the_engine_get_a_table_each(cli):
    status, out, _ = cli(COMPARE, "--model", "svm", "--optimizer", "adagrad")
    assert status == 0
    row = r"svm +adagrad +\d\.\de[-+]\d\d +[\d.]+% +[\d.]+% +[\d.]+s +[\d.]+s +[\d.]+x"
    assert re.search(f"The optimizers alone.*{row}.*fused engine.*{row}", out, re.DOTALL)


def test_each_optimizer_gets_the_epochs_that_it_needs_to_a_common_objective(cli):
    choice = "--model logistic --optimizer sgd --optimizer adamw --weight-decay 0.001 --seed 4 --seed 7 --json"
    records = [record for record in cli(f"{COMPARE} {choice}").json() if "to_objective" in record]
    assert all(record["max_weight_difference"] < 1e-3 for record in records)
    sgd, adamw = (record["to_objective"] for record in records)
    assert sgd["goal"] == adamw["goal"] and sgd["seeds"] == [4, 7]

    data = experiment.open_data(ImageSource().start_reading(), "cpu")
    for seed, epochs, lr, seconds in zip(*(sgd[key] for key in ("seeds", "epochs", "lr", "seconds")), strict=True):
        model, _ = experiment.MnistRecipe("logistic", None, "sgd", epochs, 64, lr, None, 0.001, seed).fit(data)
        assert model.loss(*data.train) + 0.0005 * model.weight.square().sum() <= sgd["goal"] + 1e-5
        assert epochs > 1 and seconds > 0

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from torchgd.cli import mnist_options as options
from torchgd.data import load_mnist
from torchgd.data.mnist import EDITIONS, FILES
from torchgd.estimators import KernelSVMClassifier
from torchgd.experiments import mnist as experiment
from torchgd.experiments import optimizers, sweep
from torchgd.nn import LinearSVM
from torchgd.report import ProgressBar

ONE_RUN = "mnist --model svm --optimizer sgd --epochs 2 --device cpu"
PAIRS = [(model, optimizer) for model in ("adaline", "svm") for optimizer in ("sgd", "sgdm", "adagrad")]


def test_with_no_arguments_it_trains_everything_on_the_sample(cli):
    status, out, err = cli("mnist")
    assert status == 0
    rows = re.findall(r"^ *(adaline|svm) +(\w+) .* ([\d.]+)% +[\d.]+ *$", out, re.MULTILINE)
    assert [row[:2] for row in rows] == PAIRS
    assert all(float(accuracy) > {"adaline": 83, "svm": 89}[model] for model, _, accuracy in rows)
    for said in ("sample in the package", "--download", "svm: the gradient check passed", "tensorboard --logdir runs"):
        assert said in err
    assert [folder.name.startswith("mnist-sample-") for folder in Path("runs").iterdir()] == [True] * 6


def test_default_settings_reach_the_stated_accuracy_on_full_mnist(full_mnist, cli):
    records = cli("mnist --json --data-dir", full_mnist).json()
    assert [(record["model"], record["optimizer"]) for record in records] == PAIRS
    assert {(record["dataset"], record["train_rows"]) for record in records} == {("mnist", 60_000)}
    accuracies = [record["test_accuracy"] for record in records]
    assert min(accuracies[:3]) >= 0.855
    assert min(accuracies[3:]) >= 0.915
    assert max(accuracies[3:]) >= 0.92


def test_the_kernel_svm_is_trained_and_logged(cli):
    (record,) = cli("mnist --model kernel-svm --json").json()
    assert record["test_accuracy"] > 0.96 and record["train_rows"] == 10_000
    assert record["duality_gap"] <= KernelSVMClassifier().tol
    events = EventAccumulator(record["run_dir"]).Reload()
    assert events.Scalars("accuracy/test")[-1].value == pytest.approx(record["test_accuracy"], abs=1e-3)
    assert "images/confusion_test" in events.Tags()["images"]


def test_the_json_is_that_of_the_documented_recipe(cli):
    (record,) = cli(ONE_RUN, "--json", "--lr", 0.05, "--weight-decay", 0.5, "--batch-size", 10_000).json()

    data = load_mnist()
    (X, y), (X_test, y_test) = data.train, data.test
    linear, signs = torch.nn.Linear(784, 10), 2 * torch.nn.functional.one_hot(y) - 1
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    for lr in (0.05, 0.025):
        linear.zero_grad()
        loss = (1 - signs * linear(X)).relu().sum(1).mean()
        loss.backward()
        torch.optim.SGD([{"params": [linear.weight], "weight_decay": 0.5}, {"params": [linear.bias]}], lr=lr).step()

    assert record["train_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert record["test_accuracy"] == pytest.approx((linear(X_test).argmax(1) == y_test).numpy().mean(), abs=1e-3)
    assert (record["model"], record["optimizer"], record["train_rows"]) == ("svm", "sgd", 10_000)
    assert record["train_seconds"] > 0

    events = EventAccumulator(record["run_dir"]).Reload()
    assert events.Scalars("accuracy/test")[-1].value == pytest.approx(record["test_accuracy"])
    assert events.Histograms("parameters/bias")[-1].histogram_value.sum == pytest.approx(linear.bias.sum().item(), 1e-4)
    assert events.Histograms("parameters/weight")[-1].histogram_value.sum == pytest.approx(
        linear.weight.sum().item(), 1e-4
    )
    assert sorted(events.Tags()["images"]) == ["images/confusion_test", "images/weights"]
    assert "accuracy/validation" not in events.Tags()["scalars"]


def test_three_steps_get_a_rate_that_lowers_the_loss(cli):
    (record,) = cli("mnist --model svm --optimizer sgd --batch-size 10000 --epochs 3 --json").json()
    assert record["train_loss"] < 3  # from 10


def test_a_seed_repeats_a_run_in_a_new_folder(cli, few_digits):
    first, again, other = (cli(ONE_RUN, "--json", "--seed", seed).json()[0] for seed in (1, 1, 2))
    assert first["train_loss"] == again["train_loss"] != other["train_loss"]
    assert first["run_dir"] != again["run_dir"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--data-dir [/bold]", 1, r"no mnist files in \[/bold\] \(not a folder\)"),
        ("--data-dir cut", 1, "train-images-idx3-ubyte is truncated"),
        ("--dataset fashion-mnist", 1, "no fashion-mnist files.*--download"),
        ("--device cuda", 1, "no CUDA device"),
        ("--lr 0.1 --lr -1", 2, "--lr.*above 0"),
        ("--momentum 1", 2, "--momentum.*below 1"),
        ("--optimizer sgd --momentum 0.5", 2, "--momentum applies only to --optimizer sgdm"),
        ("--model adaline --loss hinge", 2, "--loss applies only to --model svm"),
        ("--model svm -C 3", 2, "-C applies only to --model kernel-svm"),
        ("--lr nan", 2, "--lr.*finite"),
        ("--lr 0", 2, "--lr.*above 0"),
        ("--weight-decay -1", 2, "--weight-decay"),
        ("--epochs 0", 2, "--epochs"),
        ("--batch-size 0", 2, "--batch-size"),
        ("--optimizer lion", 2, "adagrad"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(cli, monkeypatch, arguments, status, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("cut").mkdir()
    for name in FILES:
        Path("cut", name).write_bytes(b"\0\0\x08\x03\0\0")
    result = cli(f"mnist --json {arguments}")
    assert (result.status, result.out) == (status, "")
    assert re.search(f"Error: .*{message}", result.err, re.IGNORECASE)


def test_ctrl_c_ends_quietly(cli, few_digits, monkeypatch):
    class Interrupted(ProgressBar):
        def on_epoch(self, run):
            if run.history.stop_reason is None and run.seed == 0:
                raise KeyboardInterrupt

    monkeypatch.setattr(experiment, "ProgressBar", Interrupted)
    assert cli(ONE_RUN, "--json")[:2] == (130, "")
    assert cli(ONE_RUN, "--json", "--seed", 0, "--seed", 1, "--epochs", 10**6)[:2] == (130, "")


def test_a_wrong_gradient_fails_both_commands_that_check_it(cli, few_digits, monkeypatch):
    assert cli("gradcheck --model svm").status == 0

    right = LinearSVM.gradient
    monkeypatch.setattr(LinearSVM, "gradient", lambda *args, **kwargs: tuple(2 * g for g in right(*args, **kwargs)))
    assert cli("gradcheck --model svm").status == 1
    result = cli(ONE_RUN)
    assert result.status == 1
    assert "the gradient check of svm failed" in result.err
    assert not Path("runs").exists()


def test_the_choices_offered_are_those_that_exist():
    assert list(options.ModuleName) == list(experiment.MODELS)
    assert list(options.OPTIMIZER_NAMES) == list(optimizers.OPTIMIZERS) == list(optimizers.TWINS)
    assert list(options.DatasetName) == list(EDITIONS)


def hyperparameters(record):
    content = EventAccumulator(record["run_dir"]).Reload().PluginTagToContent("hparams")
    values = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


def test_repeated_options_run_the_grid_and_each_run_is_what_it_would_be_alone(cli, few_digits):
    grid = f"{ONE_RUN} --lr 0.01 --lr 0.1 --seed 0 --seed 1"
    records = cli(grid, "--json").json()
    assert [(record["lr"], record["seed"]) for record in records] == [(0.01, 0), (0.01, 1), (0.1, 0), (0.1, 1)]
    for record in records:
        assert f"svm-sgd-lr={record['lr']}-seed={record['seed']}-" in record["run_dir"]
        logged = hyperparameters(record)
        assert (logged["lr"], logged["seed"], logged["loss"]) == (record["lr"], str(record["seed"]), "hinge")
    (alone,) = cli(ONE_RUN, "--lr", 0.1, "--seed", 1, "--json").json()
    assert alone["train_loss"] == pytest.approx(records[3]["train_loss"], rel=1e-4)

    accuracies = 100 * np.array([record["test_accuracy"] for record in records[2:]])
    table = cli(grid).out
    assert table.count("svm") == 2 and "over 2 seeds" in table
    assert f"{accuracies.mean():.2f}% ± {accuracies.std(ddof=1):.2f}" in table


def test_a_setting_multiplies_only_the_runs_that_it_applies_to():
    grid = options.GridOptions(["hinge", "multiclass-hinge"], ["sgd", "adam"], momentum=[0.5, 0.9], seed=[3, 3])
    recipes = grid.recipes(["adaline", "svm", "kernel-svm"], [1])
    assert [" ".join(name.split()) for name in sweep.run_names(recipes)] == [
        *("adaline sgd", "adaline adam momentum=0.5", "adaline adam momentum=0.9"),
        *("svm sgd loss=hinge", "svm sgd loss=multiclass-hinge"),
        *(f"svm adam loss={loss} momentum={momentum}" for loss in grid.loss for momentum in (0.5, 0.9)),
        "kernel-svm",
    ]


def test_a_run_that_diverges_gets_a_row_and_the_others_run(cli, few_digits):
    status, out, err = cli("mnist --model adaline --lr 0.1 --epochs 2 --device cpu")
    assert status == 1
    assert re.search(r"adaline +sgd +0.1 +diverged", out) and re.search(r"adaline +adagrad .*\d%", out)
    assert re.search(r"Error: adaline sgd: the loss diverged.*Try --lr 0\.0", err)
    _, out, err = cli("mnist --model adaline --optimizer sgd --lr 10 --json --out digits.safetensors")
    (record,) = json.loads(out)
    assert "Nothing was saved as digits.safetensors" in err
    assert record["test_accuracy"] is None and "diverged" in record


def test_softmax_and_the_multiclass_hinge_reach_the_stated_accuracy_on_full_mnist(full_mnist, cli):
    choice = "--model logistic --model svm --loss multiclass-hinge --optimizer adagrad"
    softmax, svm = cli(f"mnist {choice} --json --data-dir", full_mnist).json()
    assert softmax["test_accuracy"] >= 0.923 and svm["test_accuracy"] >= 0.926

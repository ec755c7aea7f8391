import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchgd.cli import options
from torchgd.data import load_mnist
from torchgd.data.mnist import EDITIONS, FILES
from torchgd.estimators import KernelSVMClassifier
from torchgd.experiments import mnist as experiment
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


def test_a_seed_repeats_a_run_in_a_new_folder(cli):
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
        ("--model adaline --optimizer sgd --lr 10", 1, "diverged"),
        (f"--lr 0.1 --logdir cut/{FILES[0]}/runs", 1, "Not a directory"),
        ("--lr nan", 2, "--lr.*finite"),
        ("--lr 0", 2, "--lr.*above 0"),
        ("--weight-decay -1", 2, "--weight-decay"),
        ("--epochs 0", 2, "--epochs"),
        ("--batch-size 0", 2, "--batch-size"),
        ("--optimizer adam", 2, "adagrad"),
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


def test_ctrl_c_ends_quietly(cli, monkeypatch):
    class Interrupted(ProgressBar):
        def on_epoch(self, run):
            if run.history.stop_reason is None:
                raise KeyboardInterrupt

    monkeypatch.setattr(experiment, "ProgressBar", Interrupted)
    assert cli(ONE_RUN, "--json")[:2] == (130, "")


def test_a_wrong_gradient_fails_both_commands_that_check_it(cli, monkeypatch):
    assert cli("gradcheck --model svm").status == 0

    right = LinearSVM.gradient
    monkeypatch.setattr(LinearSVM, "gradient", lambda *args, **kwargs: tuple(2 * g for g in right(*args, **kwargs)))
    assert cli("gradcheck --model svm").status == 1
    result = cli(ONE_RUN)
    assert result.status == 1
    assert "the gradient check of svm failed" in result.err
    assert not Path("runs").exists()


def test_the_choices_offered_are_those_that_exist():
    assert list(options.ModelName) == list(experiment.MODELS)
    assert list(options.OptimizerName) == list(experiment.OPTIMIZERS) == list(experiment.TWINS)
    assert list(options.DatasetName) == list(EDITIONS)

"""`--model mlp` in the MNIST commands."""

import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchgd
from torchgd.data import load_mnist
from torchgd.experiments import comparison
from torchgd.report.images import weights_image

SMALL = "--model mlp --optimizer adam --epochs 1 --lr 0.01 --json"


def test_the_defaults_reach_the_stated_accuracy_on_full_mnist(full_mnist, cli):
    (record,) = cli("mnist --model mlp --optimizer adam --json --data-dir", full_mnist).json()
    assert record["hidden"] == [256] and record["test_accuracy"] >= 0.978


def test_a_sweep_is_checked_logged_and_repeatable(cli, few_digits):
    result = cli(f"mnist {SMALL} --hidden 12 --hidden 16,12 --seed 0 --seed 1")
    records = result.json()
    assert [record["hidden"] for record in records] == [[12], [12], [16, 12], [16, 12]]
    assert len({record["train_loss"] for record in records}) == 4
    assert "mlp, hidden 16,12: the gradient check passed" in result.err
    (alone,) = cli(f"mnist {SMALL} --hidden 12 --seed 1").json()
    assert alone["train_loss"] == pytest.approx(records[1]["train_loss"], rel=1e-3)

    events = EventAccumulator(records[2]["run_dir"]).Reload()
    assert events.Scalars("accuracy/test")[-1].value == pytest.approx(records[2]["test_accuracy"])
    assert sorted(events.Tags()["images"]) == ["images/confusion_test", "images/weights"]
    drawn = Image.open(io.BytesIO(events.Images("images/weights")[-1].encoded_image_string))
    assert drawn.size == weights_image(np.zeros((16, 28, 28)), [""] * 16).size


def test_the_saved_model_is_the_trained_one_and_classifies_pictures(cli, few_digits, monkeypatch):
    (record,) = cli(f"mnist {SMALL} --hidden 16,12 --out digits.safetensors").json()
    model = torchgd.load("digits.safetensors")
    X, y = (tensor.numpy() for tensor in load_mnist().test)
    pictures = [Image.fromarray((255 * row).astype(np.uint8).reshape(28, 28)) for row in X]
    pictures[0].save("digit.png")
    result = cli("predict digits.safetensors digit.png --probabilities")
    assert f"digit.png,{y[0]}," in result.out and "probability_9" in result.out

    monkeypatch.setattr("torchgd.tables.model.pictures.prepare", lambda image, _: np.ravel(image) / 255)
    assert (model.predict(pictures).astype(int) == y).mean() == pytest.approx(record["test_accuracy"], abs=1e-3)

    model.hidden = model.hidden[1:]
    torchgd.save(model, "broken.safetensors")
    assert "layers do not fit" in cli("predict broken.safetensors digit.png").err


def test_it_takes_the_steps_of_torch_optim(cli, few_digits, monkeypatch):
    monkeypatch.setattr(comparison, "GOAL_EPOCHS", 1)
    monkeypatch.setattr(comparison, "BUDGETS", (1,))
    records = cli(f"compare-optimizers {SMALL} --hidden 12 --batch-size 32 --dtype float64 --device cpu").json()
    assert [record["engine"] for record in records] == ["autograd", "autograd", "fused"]
    assert all(record["max_weight_difference"] < 1e-9 for record in records)
    assert records[-1]["to_objective"]["epochs"][0] == 1


@pytest.mark.cuda
def test_a_card_reaches_what_the_cpu_does(cli):
    words = f"mnist {SMALL} --hidden 12 --batch-size 250 --out digits.safetensors --device"
    (on_card,), (on_cpu,) = cli(words, "cuda").json(), cli(words, "cpu").json()
    assert on_card["device"] == "cuda"
    assert on_card["test_accuracy"] == pytest.approx(on_cpu["test_accuracy"], abs=0.005)


@pytest.mark.parametrize("hidden", ["0", "12,", "-3", "1.5", "wide"])
def test_bad_widths_are_named(cli, hidden):
    result = cli("mnist --model mlp --hidden", hidden)
    assert result.status == 2 and "such as 256,128" in result.err


def test_widths_need_the_mlp(cli):
    assert "--hidden applies only to --model mlp" in cli("mnist --hidden 12").err

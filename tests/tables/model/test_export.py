"""An exported model predicts under onnxruntime as it does in torchgd."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchgd
from torchgd.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # notes on the unseen categories
HERE = Path(__file__).parent


def served(path, frame):
    """The outputs by name."""
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} <= {"", "ai.onnx.ml"}
    session, inputs = onnxruntime.InferenceSession(path), {}
    for column in session.get_inputs():
        cells = frame[column.name]
        if column.type == "tensor(string)":
            inputs[column.name] = cells.astype(object).fillna("").to_numpy(object)
        elif cells.dtype.kind == "M":
            inputs[column.name] = ((cells - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy(float)
        else:
            inputs[column.name] = cells.to_numpy(float)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def assert_served_alike(model, frame, tmp_path):
    torchgd.export(model, tmp_path / "model.onnx")
    outputs = served(tmp_path / "model.onnx", frame)
    if model.target.classes is None:
        assert list(outputs) == ["prediction"]
        assert_allclose(outputs["prediction"], model.predict(frame), rtol=1e-8, strict=True)
    else:
        assert_array_equal(outputs["prediction"], model.predict(frame), strict=True)
        assert_allclose(outputs["probabilities"], model.predict_proba(frame), atol=1e-5, rtol=0)


def with_gaps_and_strangers(frame, target):
    """In each column a tenth of the cells go missing, and in each of categories another tenth are new."""
    random, frame = np.random.default_rng(1), frame.drop(columns=target)
    for column in frame:
        if frame[column].dtype.kind not in "Mfi":
            frame[column] = frame[column].mask(random.random(len(frame)) < 0.1, "never seen")
        frame[column] = frame[column].mask(random.random(len(frame)) < 0.1)
    return frame


@pytest.fixture(scope="module")
def shops():
    random = np.random.default_rng(0)
    days = random.uniform(0, 900, 400)
    frame = pd.DataFrame(
        {
            "town": random.choice(["Zürich", "Basel", "St. Gallen", None], 400),
            "floor space (m²)": np.where(random.random(400) < 0.1, np.nan, random.gamma(4, 20, 400)),
            "value_7": 1e9 + random.normal(size=400),  # a name like the graph's own, and digits beyond float32
            "kind": random.choice(["kiosk", "store"], 400),
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta((days * 86400).round(), "s"),
        }
    )
    signal = frame["floor space (m²)"].fillna(150) / 40 + (frame.town == "Basel") + days / 300 + frame.value_7 - 1e9
    return frame, (signal + random.normal(size=400)).to_numpy()


@pytest.mark.parametrize("from_file", [False, True])
def test_a_category_is_known_as_python_writes_it(tmp_path, from_file):
    frame = pd.DataFrame({"member": [True, False] * 15, "plan": [1, 2, np.nan] * 10, "y": np.arange(30.0) % 6})
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    model = torchgd.train(path if from_file else frame, "y", category="plan")
    torchgd.export(model, tmp_path / "model.onnx")
    records = [{"member": True, "plan": 1}, {"member": False, "plan": 2.0}, {"member": True, "plan": np.nan}]
    written = pd.DataFrame([{name: str(cell) for name, cell in record.items()} for record in records])
    assert_allclose(served(tmp_path / "model.onnx", written)["prediction"], model.predict(records), rtol=1e-8)


TARGETS = {
    "number": lambda signal: 1000 * signal,
    "text": lambda signal: np.array(["low", "middle", "high"])[np.digitize(signal, [3, 5])],
    "integer": lambda signal: np.where(signal > 4, 7, -1),
    "boolean": lambda signal: signal > 5,
}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("number", {}),
        ("text", {}),
        ("text", {"model": "logistic"}),
        ("integer", {"model": "adaline"}),
        ("boolean", {"balanced": True}),
        ("boolean", {"model": "kernel-svm", "kernel": "linear"}),
    ],
)
def test_numbers_dates_categories_gaps_and_strangers(shops, target, options, tmp_path):
    frame = shops[0].assign(y=TARGETS[target](shops[1]))
    model = torchgd.train(frame, "y", **options)
    assert model.inputs == list(shops[0])
    assert_served_alike(model, with_gaps_and_strangers(frame, "y"), tmp_path)
    assert_served_alike(model, shops[0][:1], tmp_path)
    if target != "number":
        metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
        assert json.loads(metadata["classes"]) == model.classes_.tolist()
        assert "Zürich" in json.loads(metadata["categories"])["town"]


def test_a_class_that_no_training_row_had_keeps_its_place(shops, tmp_path):
    model = torchgd.train(shops[0].assign(y=TARGETS["text"](shops[1])), "y", model="logistic")
    model.target.classes.insert(1, "huge")
    model.fitted.attributes["classes_"] = np.array([0, 2, 3])
    for holder, name in ((model, "classes_"), (model.target, "labels")):
        vars(holder).pop(name, None)
    model.calibration = model.fitted.own_calibration()
    assert_served_alike(model, shops[0], tmp_path)


@pytest.mark.parametrize(
    ("file", "target"),
    [("adult.data", "target"), ("penguins.csv", "species"), ("california_housing.csv", "median_house_value")],
)
def test_public_tables(file, target, tmp_path):
    path = Path(os.environ.get("TORCHGD_DATA", "absent"), "tables", file)
    if not path.exists():
        pytest.skip("TORCHGD_DATA does not name the public data")
    frame = pd.read_csv(path, skipinitialspace=True, na_values="?")
    assert_served_alike(torchgd.train(path, target), with_gaps_and_strangers(frame, target), tmp_path)


def command(capsys, *words):
    with pytest.raises(SystemExit) as raised:
        main(["export", *map(str, words)])
    return raised.value.code, " ".join(capsys.readouterr().err.split())


def test_the_command_replaces_only_an_onnx_file(shops, tmp_path, capsys):
    model, out = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    torchgd.train(shops[0].assign(y=shops[1]), "y", out=model)
    assert [command(capsys, model, "--out", out)[0] for _ in range(2)] == [0, 0]
    assert served(out, shops[0])["prediction"].shape == (400,)
    shops[0].to_csv(tmp_path / "shops.csv")
    for other in (model, tmp_path / "shops.csv"):
        before = other.read_bytes()
        status, said = command(capsys, model, "--out", other)
        assert status == 1 and "left alone" in said and other.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("table-svm", "the text column"),
        ("table-indexed", "LIBSVM"),
        ("pictures", "pictures"),
        ("module-adaline", "Python"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(name, cause, tmp_path, capsys):
    status, said = command(capsys, HERE / f"version-2/{name}.safetensors", "--out", tmp_path / "model.onnx")
    assert status == 1 and cause in said and not list(tmp_path.iterdir())


def test_a_kernel_a_clashing_name_and_a_missing_package_are_named(shops, tmp_path, monkeypatch):
    frame = shops[0].assign(y=shops[1] > 4)
    with pytest.raises(ValueError, match="KernelSVMClassifier cannot be exported"):
        torchgd.export(torchgd.train(frame, "y", model="kernel-svm"), tmp_path / "model.onnx")
    model = torchgd.train(frame.rename(columns={"kind": "prediction"}), "y")
    with pytest.raises(ValueError, match="'prediction' has the name of an output"):
        torchgd.export(model, tmp_path / "model.onnx")
    monkeypatch.setattr("torchgd.tables.model.export.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install onnx"):
        torchgd.export(model, tmp_path / "model.onnx")

"""`torchgd.train`, and a table model's methods from Python."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import torchgd

pytestmark = pytest.mark.filterwarnings("error")
RECORD = {"age": 28, "plan": "basic"}


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    age, plan = random.integers(18, 80, 300), random.choice(["basic", "gold"], 300)
    churned = (age / 10 + 2 * (plan == "gold") + random.logistic(size=300) < 5).astype(int)
    return pd.DataFrame({"age": age, "plan": plan, "churned": churned})


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m"
    torchgd.train(frame, "churned", out=path)
    return torchgd.load(path)


def test_train_takes_a_frame_or_its_file_and_writes_nothing(frame, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("rows.csv", index=False)
    first, second = (torchgd.train(data, "churned", model="logistic", C=2, test=frame) for data in (frame, "rows.csv"))
    np.testing.assert_array_equal(first.predict_proba(frame), second.predict_proba(frame))
    assert first.report["accuracy"] == np.mean(first.predict(frame) == frame.churned)
    assert ([file.name for file in tmp_path.iterdir()], capsys.readouterr()) == (["rows.csv"], ("", ""))
    np.testing.assert_allclose(
        first.estimator.predict_proba(first.matrix(first.read("rows.csv"))), first.predict_proba(frame)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modle": "svm"}, TypeError, "'modle'"),
        ({"model": "forest"}, ValueError, "model= takes svm, logistic"),
        ({"model": "adaline", "C": 2}, ValueError, "C= is for model='svm'"),
        ({"stream": True}, ValueError, "need a file"),
        ({"ignore": "absent"}, ValueError, "no column 'absent'"),
    ],
)
def test_a_mistake_is_named_in_pythons_terms(frame, options, error, message):
    with pytest.raises(error, match=message):
        torchgd.train(frame, "churned", **options)


def test_every_form_of_the_same_rows_gives_the_same_answer(model, frame, tmp_path):
    rows = frame[:5]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = model.predict_proba(rows)
    for data in (rows.to_dict("records"), rows.to_dict("list"), pa.table(rows), tmp_path / "rows.csv"):
        np.testing.assert_allclose(model.predict_proba(data), expected, rtol=1e-12)
    for record, own in zip(rows.to_dict("records"), expected, strict=True):
        np.testing.assert_allclose(model.predict_proba(record), [own], rtol=1e-12)
    np.testing.assert_array_equal(model.decision_function(rows) > 0, model.predict(rows))


def test_a_record_alone_gets_the_answer_that_it_gets_among_others(frame):
    model = torchgd.train(frame.mask(np.eye(300, 3, dtype=bool) & [True, True, False]), "churned")
    for age, plan in product([None, np.nan, np.int64(30), "30", "?", 30.5], [None, np.nan, "?", " gold"]):
        record = {"age": age, "plan": plan}
        np.testing.assert_allclose(model.predict_proba(record), model.predict_proba([record, record])[:1], rtol=1e-6)


def test_labels_keep_their_type(model, frame):
    assert (model.classes_.tolist(), model.predict(RECORD).tolist()) == ([0, 1], [1])
    assert model.predict(frame).dtype.kind == "i"
    assert torchgd.train(frame.astype({"churned": bool}), "churned").predict(RECORD).tolist()[0] is True


def test_no_rows_give_no_predictions(model, frame):
    for data in (frame[:0], [], pd.DataFrame()):
        assert (model.predict(data).shape, model.predict_proba(data).shape) == ((0,), (0, 2))


def test_one_sentence_gets_one_prediction():
    texts = [f"{start} my {thing} today" for thing in ("card", "loan") for start in ("where is", "I lost", "stop") * 4]
    model = torchgd.train({"text": texts, "topic": ["card"] * 12 + ["loan"] * 12}, "topic", text="text")
    assert model.predict({"text": "where is my card"}).tolist() == ["card"]


@pytest.mark.parametrize(
    ("cell", "message"), [({"age": "abc"}, "'abc' is not a number"), ({"plan": "new"}, "know 'new'")]
)
def test_a_cell_that_is_not_used_is_warned_of_at_the_call(model, cell, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert len(model.predict(RECORD | cell)) == 1
    assert [warning.filename for warning in caught] == [__file__]


def test_threads_get_their_own_answers(model, frame):
    batches = [frame[start : start + 1 + start % 3].to_dict("records") for start in range(200)]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(model.predict_proba, batches)), list(map(model.predict_proba, batches)))


def test_a_small_table_needs_no_heavy_library(frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    commands = """
for words in ["train rows.csv --target age", "train rows.csv --target churned --out m", "predict m rows.csv --top 1"]:
    with contextlib.suppress(SystemExit):
        sys.argv[1:] = words.split()
        torchgd.cli.main()
"""
    heavy = "print(sorted({'torch', 'numba', 'sklearn', 'pandas'} & set(sys.modules)))"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "text": True}
    for work in (commands, f"torchgd.load('m').predict_proba({RECORD})"):
        script = f"import contextlib, sys, torchgd.cli\n{work}\n{heavy}"
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, **options)
        assert (result.stdout.splitlines()[-1:], "Error" in result.stderr) == (["[]"], False), result.stderr


def test_a_frames_dicts_are_read_as_the_frame_is(model, frame):
    np.testing.assert_array_equal(model.predict_proba(frame.to_dict()), model.predict_proba(frame))
    with pytest.warns(UserWarning, match="'tags' holds list"):
        tagged = model.predict_proba([RECORD | {"tags": ["a", "b"]}] * 2)
    assert tagged[:1] == pytest.approx(model.predict_proba(RECORD))


def test_one_record_takes_the_reading_options(model):
    given = model.decision_function(RECORD | {"age": "28,000"}, decimal="comma")
    assert given == pytest.approx(model.decision_function(RECORD))


def test_periods_and_times_of_day_mean_the_same_in_a_record():
    months, hours = pd.period_range("2024-01", periods=12, freq="M"), np.arange(12) % 2
    frame = pd.DataFrame({"month": months, "at": pd.to_datetime(hours, unit="h").time, "y": np.arange(12) + 5 * hours})
    model = torchgd.train(frame, "y", holdout=0, alpha=0)
    assert model.predict(frame.to_dict("records")) == pytest.approx(frame.y.to_numpy(), abs=1e-4)
    with pytest.warns(UserWarning, match="is read as"):
        assert model.predict({"month": months[3], "at": "01:00:00"}) == pytest.approx([8], abs=1e-4)


def test_columns_may_be_named_by_numbers_and_a_bad_spelling_is_refused():
    frame = pd.DataFrame([[2, 1, 9], [4, 2, 3], [10, 5, 4]])
    model = torchgd.train(frame, 0, ignore=frame.columns[2:], holdout=0, alpha=0)
    assert (model.inputs, model.predict({1: 4})) == (["1"], pytest.approx([8]))
    with pytest.raises(ValueError, match="spelling= takes auto, merge or exact"):
        torchgd.train(frame, 0, spelling="same")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate,y\n10%,20\n0.2,40\n40%,80\n0.5,100\n", "line 3, column 'rate': '0.2' has no %"),
        ("x,y\n1,null\n2,alt\n3,null\n4,alt\n", "'null' means missing; in training, spelling='exact' makes it a class"),
    ],
)
def test_shares_among_percentages_and_a_class_named_null_stop_with_the_cause(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        torchgd.train(tmp_path / "rows.csv", "y")


def test_a_first_record_of_unknowns_is_not_taken_for_units(tmp_path):
    model = torchgd.train({"a": [1, 2, 4], "b": [3, 1, 2], "y": [4, 3, 6]}, "y", holdout=0, alpha=0)
    (tmp_path / "rows.csv").write_text("a,b\nunknown,unknown\n1,2\n2,3\n3,1\nunknown,4\n")
    with pytest.warns(UserWarning, match="taken as missing"):
        assert len(model.predict(tmp_path / "rows.csv")) == 5


def test_a_parquet_folders_padded_names_stay_codes(tmp_path):
    frame = pd.DataFrame(
        {"zip": ["01234", "99999"] * 4, "year": [2023] * 4 + [2024] * 4, "y": [1, 4, 1, 4, 2, 5, 2, 5]}
    )
    frame.to_parquet(tmp_path / "rows", partition_cols=["zip", "year"])
    model = torchgd.train(tmp_path / "rows", "y", holdout=0, alpha=0)
    assert [column["kind"] for column in model.report["columns"]] == ["category", "number"]
    assert model.predict({"zip": "01234", "year": 2025}) == pytest.approx([3], abs=1e-4)


def test_train_checks_its_keywords_as_the_command_does(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{x},{x * x}\n" for x in range(9)))
    for name in ("float32", "every_record"):  # which only the package's own code sets
        with pytest.raises(TypeError, match=name):
            torchgd.train(path, "y", **{name: True})
    for name, value in [("seed", -1), ("seed", None), ("cv", 10)]:
        with pytest.raises(ValueError, match=f"{name}=? takes .* not {value}"):
            torchgd.train(path, "y", **{name: value})
    model = torchgd.train(path, "y", seed=np.int64(3), balanced=np.False_, stream=True, cache=tmp_path)
    assert model.training["seed"] == 3

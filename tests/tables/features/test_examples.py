"""What columns are taken for, and the features that they become."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from torchgd.tables.features import text
from torchgd.tables.read.schema import Schema
from torchgd.tables.read.table import Table
from torchgd.tables.train import examples
from torchgd.tables.train.examples import Examples
from torchgd.tables.train.options import Splitting
from torchgd.tables.train.splits import Splitter

N = 60
AMOUNTS = [f"{index * 37 % 101 + 0.5}" for index in range(N)]


def table_of(**columns):
    """As if from a CSV file, whose text may hold numbers."""
    cells = pa.table(columns)
    schema = Schema("file", "delimited", separator=",")
    return Table(schema, dict(zip(columns, cells.columns, strict=True)), np.arange(1, 1 + len(cells)))


def examples_of(y=("a", "b") * (N // 2), kinds=None, spelling="auto", **columns):
    return Examples.of(table_of(y=list(y), **columns), "y", kinds=kinds, spelling=spelling)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", AMOUNTS, "number"),
        ("x", ["unknown", *AMOUNTS[1:]], "number"),
        ("x", ["none"] * 40 + AMOUNTS[40:], "number"),
        ("x", [f"{amount} kg" for amount in AMOUNTS], "number"),
        ("x", [f"{index},000" for index in range(1, N + 1)], "number"),
        ("year", [str(1950 + index) for index in range(N)], "number"),
        ("paid", [str(index * 7) for index in range(N)], "number"),
        ("x", ["0", "1", "2", "3+"] * 15, "category"),
        ("x", ["New York", "San Jose", "Rome"] * 20, "category"),
        ("store_id", ["7", "9", "8"] * 20, "category"),
        ("x", [f"2024-01-{index % 28 + 1:02}" for index in range(N)], "date"),
        ("x", [f"a note about {index}" for index in range(N)], "text"),
        ("x", [f"这是第{index}条很长的消息" for index in range(N)], "text"),
        ("x", [str(N - index) for index in range(N)], "ignore"),
        ("CustomerID", [str(1000 + 7 * index) for index in range(N)], "ignore"),
        ("x", [f"f81d-4fae-{index:04x}" for index in range(N)], "ignore"),
        ("x", [f"{index % 12 + 1}/{index // 3 + 1}/2024" for index in range(N)], "date"),
        ("x", [f"{index * 37 % 30:05}" for index in range(N)], "category"),
        ("x", ["05", *(str(index * 37 + 100) for index in range(1, N))], "number"),
        ("x", ["", "NA"] * 30, "ignore"),
    ],
)
def test_what_a_column_is_taken_for(name, cells, kind):
    assert examples_of(other=AMOUNTS, **{name: cells}).roles[name].kind == kind


def test_the_only_input_is_no_identifier_and_the_user_has_the_last_word():
    assert examples_of(x=list(range(N))).roles["x"].kind == "number"
    assert examples_of(Size=AMOUNTS, kinds={"size": "category"}).roles["Size"].kind == "category"


def test_amounts_among_many_words_stop_with_the_options():
    with pytest.raises(ValueError, match=r"line 1, column 'x' \(and 11 more\): 'about 0' is not a number.*--number"):
        examples_of(x=[f"about {index}" for index in range(12)] + AMOUNTS[12:])


def test_everything_is_learned_from_the_training_rows_alone():
    kinds = {"town": "category", "note": "text"}
    ready = examples_of("abab", kinds, x=["1", "3", "", "1002"], town=["p", "P ", "", "q"], note=["a", "a", "a", "z"])
    model, X = ready.prepare(np.arange(3))
    number, town, words, _ = model.features
    assert (number.mean, number.scale, town.values, words.terms) == (2, pytest.approx(1), ["P", "p", ""], ["a"])
    expected = [[-1, 0, 0, 1, 0, 1], [1, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 1], [1000, 0, 0, 0, 0, 0]]
    np.testing.assert_allclose(X.toarray()[:, :6], expected)


@pytest.mark.parametrize("values", [1e9 + np.arange(N) / 8, np.arange(N) * 1e200, np.arange(N) * 1e-200])
def test_numbers_of_any_size_are_standardised(values):
    ready = examples_of(x=values)
    np.testing.assert_allclose(
        ready.prepare(ready.rows)[1][:, 0], (np.arange(N) - 29.5) / np.arange(N).std(), atol=1e-5
    )


def test_text_features_are_scikit_learns_tf_idf():
    texts = ["the cat sat on the mat", "The dog, the cat", "", " dogs and cafés  and dogs"]
    ready = examples_of("abab", {"text": "text"}, text=texts)
    kinds = [{}, {"analyzer": "char_wb", "ngram_range": (2, 4)}]
    expected = [TfidfVectorizer(sublinear_tf=True, **kind).fit_transform(texts).toarray() for kind in kinds]
    np.testing.assert_allclose(ready.prepare(ready.rows)[1].toarray(), np.hstack(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("y", "spelling", "classes"),
    [
        (["Spam", "spam.", "Spam", "ham", "NA", "ham"], "auto", ["ham", "Spam"]),
        (["1", "1.0", "-1", "+1", "1", "?"], "auto", ["-1", "1"]),
        (["a", "A", "b"] * 2, "auto", ["A", "a", "b"]),
        (["no", "no.", "ｎｏ", "ok", "ok", "no"], "auto", ["no", "ok"]),
        (["a", "A", "b"] * 2, "merge", ["A", "b"]),
        (["EU", "NA", "eu"] * 2, "exact", ["EU", "eu", "NA"]),
        (["1", "2", "3"] * 2, "auto", None),
    ],
)
def test_the_targets_classes(y, spelling, classes):
    assert examples_of(y, spelling=spelling, x=AMOUNTS[:6]).target.classes == classes


def test_rows_without_a_target_are_left_out_and_reported():
    ready = examples_of(["", "dear", *AMOUNTS[2:]], x=AMOUNTS)
    assert ready.rows.tolist() == list(range(2, N))
    assert [note.split(":")[0] for note in ready.table.notes] == ["file, line 2, column 'y'", "file, line 1"]


def test_sizes_past_the_limits_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"60 different values in 60 rows\. The limit"):
        examples_of([f"name{index}" for index in range(N)], x=AMOUNTS)
    monkeypatch.setattr(examples, "MAX_WEIGHTS", 5)
    ready = examples_of("abc" * 20, x=AMOUNTS, z=AMOUNTS)
    with pytest.raises(ValueError, match="2 features for each of 3 classes"):
        ready.prepare(ready.rows)


def test_the_split_is_stratified_and_leaves_every_class_a_training_row():
    ready = examples_of("a" * 49 + "b" * 10 + "c", x=AMOUNTS)
    train, held = Splitter(Splitting(0.2, seed=0), ready, N)(ready)
    assert np.bincount(ready.y[held], minlength=3).tolist() == [10, 2, 0]
    assert sorted([*train, *held]) == list(range(N))
    assert held.tolist() != Splitter(Splitting(0.2, seed=1), ready, N)(ready)[1].tolist()


def test_text_that_several_threads_split_has_the_same_terms(monkeypatch):
    monkeypatch.setattr(text, "THREAD_BYTES", 1)
    monkeypatch.setattr(text, "thread_count", lambda: 3)
    counts = text.Counts(text.Pieces.of(pa.chunked_array([["b a b", None], ["", "c a", "b"]])), "words")
    assert counts.terms.to_pylist() == ["a", "b", "c"]
    assert counts.matrix.toarray().tolist() == [[1, 2, 0], [0, 0, 0], [0, 0, 0], [1, 0, 1], [0, 1, 0]]

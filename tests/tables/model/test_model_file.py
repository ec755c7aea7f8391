"""`torchgd.save` and `torchgd.load`, and the promise that files of every version load for ever."""

import json
import pickle
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import wrap_non_picklable_objects
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

import torchgd
from torchgd import estimators, nn
from torchgd.runtime import storage

# Each folder was written once, by the release that brought its format in. Never write them again: add files instead.
STORED = {
    folder / f"{name}.safetensors": case
    for folder in sorted(Path(__file__).parent.glob("version-*"))
    for name, case in json.loads((folder / "expected.json").read_text(encoding="utf-8")).items()
}
VERSION_1 = Path(__file__).with_name("version-1")

X = np.random.default_rng(0).normal(size=(30, 3))
LABELS = np.array(["猫", "b", "c"])[X.argmax(1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def round_trip(model, path):
    torchgd.save(model, path)
    return torchgd.load(path)


@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_stored_file_scores_as_it_did(file):
    model, case = torchgd.load(file), STORED[file]
    if "file" in case and file.parent == VERSION_1:
        table = model.read(VERSION_1 / case["file"])
        predicted = model.predict(table)
        scores = model.scores(model.matrix(table)) if model.target.classes else predicted
    elif "file" in case:
        data = file.with_name(case["file"])
        predicted = model.predict(data)[:4]
        scores = model.decision_function(data)[:4] if model.target.classes else predicted
        if "probabilities" in case:
            np.testing.assert_allclose(model.predict_proba(data)[:4], case["probabilities"], atol=1e-5)
    elif isinstance(model, torch.nn.Module):
        predicted, scores = model.predict(case["X"]), model(case["X"]).detach()
    else:
        predicted, scores = model.predict(case["X"]), getattr(model, "decision_function", model.predict)(case["X"])
    np.testing.assert_allclose(scores, case["scores"], rtol=1e-4, atol=1e-5)
    assert "classes" not in case or json.dumps(predicted.tolist()) == json.dumps(case["classes"])  # 1 is not True


def pickled_by(version):
    return pickle.loads((Path(__file__).with_name(f"version-{version}") / "objects.pickle").read_bytes())


@pytest.mark.parametrize("version", [1, 2])
def test_estimators_that_a_release_pickled_score_as_they_did_and_train_on(version, path):
    stored = pickled_by(version)
    X, y = stored["X"], stored["y"]
    for model, scores in stored["estimators"].values():
        for copy in (model, round_trip(model, path), pickle.loads(pickle.dumps(model))):
            np.testing.assert_allclose(getattr(copy, "decision_function", copy.predict)(X), scores, atol=1e-9)
        if hasattr(model, "partial_fit"):
            assert model.partial_fit(X, y).n_samples_seen_ == 2 * len(y)
        np.testing.assert_array_equal(model.fit(X, y).predict(X), clone(model).fit(X, y).predict(X))


def test_the_old_modules_do_not_keep_a_function_from_going_to_another_process():
    def describe(run):  # cloudpickle takes along each module whose names it uses, here torchgd.training.history
        return torchgd.__name__, run.model.training, run.history

    run = SimpleNamespace(model=nn.Adaline(1), history=None)
    assert pickle.loads(pickle.dumps(wrap_non_picklable_objects(describe)))(run) == ("torchgd", True, None)
    assert find_spec("torchgd.training.history")


@pytest.mark.parametrize("version", [1, 2])
def test_modules_and_optimizers_that_a_release_pickled_train_on_as_they_did(version, path):
    stored = pickled_by(version)
    X, y = torch.tensor(stored["X"]).float(), torch.tensor(stored["y"] == 0).long()
    for model, optimizer, history, losses in stored["modules"].values():
        assert isinstance(history, torchgd.History) and history.epochs == 1
        assert torchgd.fit(model, optimizer, X, y, epochs=2, batch_size=8, shuffle=False).loss == pytest.approx(losses)
        assert round_trip(model, path).loss(X, y) == model.loss(X, y)
        assert model.objective.takes_classes != isinstance(model, nn.Adaline)


@pytest.mark.parametrize(
    ("make", "X", "y"),
    [
        (lambda: estimators.LinearSVMClassifier(np.inf, class_weight={0: 2, 1: 1}), X, (X[:, 0] > 0).astype(int)),
        (lambda: estimators.LinearSVMClassifierCV(Cs=(0.1, 1)), sparse.csr_matrix(X), LABELS),
        (lambda: estimators.AdalineClassifier(), pd.DataFrame(X, columns=list("abc")), pd.Series(LABELS)),
        (lambda: estimators.LinearRegressor(alpha=0.5), X.astype(np.float32), X[:, 0]),
        (lambda: estimators.LinearRegressor(loss="huber"), X, X[:, 0] + X[:, 1] ** 3),
        (lambda: estimators.LinearRegressorCV([0.1, 1], l1_ratio=1), X, X[:, 0]),
        (lambda: estimators.LogisticRegression(), X, LABELS),
        (lambda: estimators.LogisticRegressionCV([0.1, 1]), X, X[:, 0] > 0),
        (lambda: estimators.KernelSVMClassifier(kernel="poly", degree=2), X, LABELS),
        (lambda: estimators.KernelSVMClassifier(), sparse.csr_matrix(X), X[:, 0] > 0),
    ],
    ids=[
        "svm",
        "cv",
        "adaline",
        "regression",
        "huber",
        "lasso cv",
        "logistic",
        "logistic cv",
        "kernel",
        "sparse kernel",
    ],
)
def test_an_estimator_comes_back_whole(path, make, X, y):
    model = make().fit(X, y)
    loaded = round_trip(model, path)
    assert (type(loaded), loaded.get_params(), loaded.history_) == (type(model), model.get_params(), model.history_)
    assert {name for name in vars(model) if not name.startswith("_")} == {
        name for name in vars(loaded) if not name.startswith("_")
    }
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)


def test_parameters_that_are_code_load_as_their_defaults(path):
    model = estimators.LinearSVMClassifierCV([1], cv=KFold(2), callbacks=[lambda run: None]).fit(X, LABELS)
    loaded = round_trip(model, path)
    assert (loaded.cv, loaded.callbacks, loaded.C_) == (5, (), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Adaline(3, 3, "random", dtype=torch.float64),
        lambda: nn.LinearSVM(3, 3, "random", loss="squared_hinge"),
        lambda: nn.LinearSVM(3, 3, "random", loss="multiclass_hinge"),
        lambda: nn.SoftmaxRegression(3, 3, "random"),
        lambda: nn.KernelSVM(X[:9], 3, "random", kernel="poly", degree=2, coef0=1, C=3),
    ],
)
def test_a_module_comes_back_ready_to_train(path, make):
    model = make()
    loaded = round_trip(model, path)
    assert repr(loaded) == repr(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.loss(X, X.argmax(1)) == model.loss(X, X.argmax(1))
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_what_cannot_be_saved_is_refused(path):
    class Mine(nn.Adaline):
        pass

    with pytest.raises(TypeError, match="not a Mine"):
        torchgd.save(Mine(1), path)
    with pytest.raises(ValueError, match="not fitted"):
        torchgd.save(estimators.LinearRegressor(), path)
    assert not path.exists()


def test_an_edited_dtype_is_refused_in_version_1_too(path):
    path.write_bytes((VERSION_1 / "table-regression.safetensors").read_bytes().replace(b'"F64"', b'"I64"'))
    with pytest.raises(ValueError, match="is damaged"):
        torchgd.load(path)


def test_a_file_can_name_our_classes_alone(path):
    torchgd.save(nn.Adaline(1), path)
    storage.write(path, "model", storage.read(path, "model") | {"class": "Path"})
    with pytest.raises(ValueError, match="knows no model of the kind 'Path'"):
        torchgd.load(path)

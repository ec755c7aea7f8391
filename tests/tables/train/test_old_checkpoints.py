"""Each folder of checkpoints was written once, by the release that brought its format in."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import torchgd
from torchgd.runtime import storage
from torchgd.tables.shards import cache, disk_shuffle
from torchgd.tables.train import fitting

FITS = {
    "regression": ("rows.csv", {"target": "price"}),
    "softmax": ("rows.svm", {"model": "logistic"}),
    "svm": ("rows.svm", {"model": "svm"}),
}


def scores_of(weights, model, file):
    return model.matrix(model.read(file)) @ weights[0].T + weights[1]


@pytest.mark.parametrize("name", FITS)
def test_a_fit_of_version_2_goes_on_from_its_weights(tmp_path, monkeypatch, name):
    shutil.copytree(Path(__file__).with_name("version-2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    starts, prepare = [], fitting.prepare
    monkeypatch.setattr(fitting, "prepare", lambda *arguments: starts.append(arguments[-1]) or prepare(*arguments))
    file, options = FITS[name]
    resumed = torchgd.train(file, checkpoint=f"{name}.checkpoint", resume=True, cache="shards", **options)
    stored = torchgd.load(f"{name}.safetensors")
    if file.endswith(".csv"):  # whose numbers are now scaled by all the rows
        expected = scores_of(stored.fitted.linear, stored, file)
        np.testing.assert_allclose(scores_of(starts[-1], resumed, file), expected, rtol=1e-4)
    else:
        for found, expected in zip(starts[-1], stored.fitted.linear, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4)
    unbroken = torchgd.train(file, stream=True, cache="shards", **options)
    for found, expected in zip(resumed.fitted.linear, unbroken.fitted.linear, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=1e-3)
    with pytest.raises(ValueError, match="seed= is 1 here and 0 there"):
        torchgd.train(file, checkpoint=f"{name}.checkpoint", resume=True, cache="shards", seed=1, **options)


class StoredFit:
    """One in a folder's shops.json, which has its options, and the scores that its weights gave the first rows.

    Each has words or categories that only its held-out rows had. "piles" and "adagrad" had piles of 3,500 bytes.
    """

    def __init__(self, version, name):
        shutil.copytree(Path(__file__).with_name(f"version-{version}"), ".", dirs_exist_ok=True)
        self.checkpoint = f"{name}.checkpoint"
        self.file, self.options, self.scores = json.loads(Path("shops.json").read_text())[name].values()

    def resume(self):
        return torchgd.train(self.file, checkpoint=self.checkpoint, resume=True, cache="shards", **self.options)

    def check(self, starts):
        """The resumed fits must start from weights that give the stored scores, within a share of their spread."""
        model = self.resume()
        # A text's IDF has changed. A gradient solver's first fit was scaled by its own rows, which are no longer known.
        tolerances = [0.1 if "text" in self.options else 0.3 if "solver" in self.options else 1e-3, 1e-3]
        assert len(starts) >= len(self.scores)
        for start, stored, tolerance in zip(starts, self.scores, tolerances, strict=False):
            found = scores_of(start, model, self.file)[: len(stored)]
            is_new = ~start[0].any(0)
            assert is_new.any()
            rows = np.arange(len(stored))
            if "text" in self.options:  # a new word takes a share of its row's length from the others
                rows = rows[(model.matrix(model.read(self.file)) @ is_new)[rows] == 0]
            assert len(rows) > len(stored) / 2
            np.testing.assert_allclose(found[rows], np.array(stored)[rows], atol=tolerance * np.std(stored))
        assert not any("not used" in note for note in model.report["notes"])


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """The weights that each fit's solver began with."""
    from torchgd.solvers.descent import GradientDescent

    monkeypatch.chdir(tmp_path)
    starts, prepare, converge = [], fitting.prepare, GradientDescent.converge

    def noted_prepare(objective, rows, settings, start):
        if settings.method == "auto":
            starts.append(start)
        return prepare(objective, rows, settings, start)

    def noted_converge(descent, *arguments, **options):
        starts.append(descent.weights())
        converge(descent, *arguments, **options)

    monkeypatch.setattr(fitting, "prepare", noted_prepare)
    monkeypatch.setattr(GradientDescent, "converge", noted_converge)
    return starts


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "words"), *((2, name) for name in ("categories", "groups", "time", "copies", "words", "sgd"))],
)
def test_a_fit_that_lacked_the_held_out_features_goes_on_from_its_weights(starts, version, name):
    StoredFit(version, name).check(starts)


def test_a_gradient_solvers_huber_fit_goes_on_from_its_weights_in_units_of_todays_delta(starts):
    """δ was not stored, and these few rows give it only roughly."""
    fit = StoredFit(2, "huber")
    model = fit.resume()
    stored = np.ravel(fit.scores[0])
    found = scores_of(starts[0], model, fit.file)[: len(stored), 0]
    assert np.corrcoef(found, stored)[0, 1] > 0.99
    assert 0.5 < found.std() / stored.std() < 2
    assert abs(found.mean() - stored.mean()) < stored.std()


@pytest.mark.parametrize(("version", "name"), [(1, "piles"), (2, "piles"), (2, "adagrad")])
def test_the_split_of_several_piles_is_made_again(starts, monkeypatch, version, name):
    monkeypatch.setattr(disk_shuffle, "PILE_BYTES", 3500)
    StoredFit(version, name).check(starts)


@pytest.mark.parametrize("version", [1, 2])
def test_the_old_shards_name_the_features_where_the_split_cannot_be_made_again(starts, version):
    fit = StoredFit(version, "piles")
    Path("shards").mkdir()
    shutil.copy("piles.shards", cache.cache_path(Path(fit.file), Path("shards")))
    fit.check(starts)


def test_a_gradient_solver_that_is_stopped_again_at_once_keeps_the_old_weights(starts, monkeypatch):
    from torchgd.matrix.rows import Rows

    def interrupt(*arguments):
        raise KeyboardInterrupt

    unbroken = StoredFit(2, "sgd").resume()
    fit = StoredFit(2, "sgd")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Rows, "objective", interrupt)  # at the end of the first epoch
        fit.resume()
    starts.clear()
    fit.check(starts)
    np.testing.assert_array_equal(fit.resume().fitted.linear[0], unbroken.fitted.linear[0])


def stored_fit(**options):
    """The checkpoint in version-3 is of this fit, stopped after it had saved twice."""
    file = Path(__file__).parents[1] / "model/version-2/indexed.txt"
    return torchgd.train(file, model="logistic", holdout=0, stream=True, **options)


def test_a_fit_of_version_3_goes_on_where_it_stopped(tmp_path):
    copy = shutil.copy(Path(__file__).with_name("version-3") / "streamed.checkpoint", tmp_path)
    before = storage.read(copy, "checkpoint")["watcher"]["history"]["seconds"]
    resumed, unbroken = stored_fit(checkpoint=copy, resume=True, cache=tmp_path), stored_fit(cache=tmp_path)
    after = storage.read(copy, "checkpoint")["watcher"]["history"]["seconds"]
    assert (after[:2], len(after)) == (before, unbroken.report["passes"])
    np.testing.assert_allclose(resumed.estimator.coef_, unbroken.estimator.coef_, atol=1e-6)

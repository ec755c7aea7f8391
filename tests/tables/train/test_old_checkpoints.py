"""Each folder of checkpoints was written once, by the release that brought its format in."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import torchgd
from torchgd.runtime import storage
from torchgd.tables.train import fitting

FITS = {
    "regression": ("rows.csv", {"target": "price"}),
    "softmax": ("rows.svm", {"model": "logistic"}),
    "svm": ("rows.svm", {"model": "svm"}),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_of_version_2_goes_on_from_its_weights(tmp_path, monkeypatch, name):
    shutil.copytree(Path(__file__).with_name("version-2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    starts, prepare = [], fitting.prepare
    monkeypatch.setattr(fitting, "prepare", lambda *arguments: starts.append(arguments[-1]) or prepare(*arguments))
    file, options = FITS[name]
    resumed = torchgd.train(file, checkpoint=f"{name}.checkpoint", resume=True, cache="shards", **options)
    for found, stored in zip(starts[-1], torchgd.load(f"{name}.safetensors").fitted.linear, strict=True):
        np.testing.assert_allclose(found, stored, rtol=1e-4)
    unbroken = torchgd.train(file, stream=True, cache="shards", **options)
    for found, expected in zip(resumed.fitted.linear, unbroken.fitted.linear, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=1e-3)
    with pytest.raises(ValueError, match="seed= is 1 here and 0 there"):
        torchgd.train(file, checkpoint=f"{name}.checkpoint", resume=True, cache="shards", seed=1, **options)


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

import errno
import json
import os

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors import safe_open

from torchgd.runtime import storage


@pytest.fixture
def path(tmp_path):
    storage.write(tmp_path / "file", "model", {"weights": np.arange(100.0).reshape(2, 50), "name": "first"})
    return tmp_path / "file"


def test_a_nest_comes_back_as_it_was(path):
    plain = {"none": None, "C": float("inf"), "betas": (0.9, 1), "state": {0: "a", (1, 2): ["é"]}, "$array": "text"}
    arrays = {
        "fortran": np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
        "empty": np.empty((0, 3), np.int64),
        "scalar": np.array(True),
        "strings": np.array(["猫", "b"]),
        "objects": np.array(["a", 1], object),
    }
    shared = torch.randn(3, 2, dtype=torch.bfloat16)
    storage.write(path, "checkpoint", [plain, arrays, {"a.b": shared, "a": {"b": shared.T}}])
    loaded, loaded_arrays, tensors = storage.read(path, "checkpoint")
    assert loaded == plain
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded_arrays[name], array, strict=True)
    assert torch.equal(tensors["a.b"], shared)
    assert torch.equal(tensors["a"]["b"], shared.T)


def test_any_safetensors_reader_can_open_it(path):
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["content"]) == {"weights": {"$array": "weights"}, "name": "first"}
        assert file.get_tensor("weights")[-1, -1] == 99


def test_code_is_refused_and_the_old_file_stays(path):
    with pytest.raises(TypeError, match=r"hooks\.0 is a function"):
        storage.write(path, "model", {"hooks": [lambda: 0]})
    assert storage.read(path, "model")["name"] == "first"


def test_a_full_disk_leaves_the_old_file_whole_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*file"):
        storage.write(path, "model", {"name": "second"})
    assert storage.read(path, "model")["name"] == "first"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-8],
        lambda data: data[:-1] + b"\x01",
        lambda data: data.replace(b"first", b"frost"),
        lambda data: data.replace(b'"F64"', b'"I64"'),
        lambda data: data.replace(b'"shape":[2,50]', b'"shape":[50,2]'),
        lambda data: data.replace(b'"version":"2"', b'"version":"1"'),
        lambda data: b"a,b\n1,2\n" * 9,
        lambda data: safetensors.numpy.save({"w": np.zeros(1)}),
    ],
    ids=[
        "empty",
        "cut short",
        "a weight",
        "the content",
        "a dtype",
        "a shape",
        "the version",
        "a table",
        "another program's",
    ],
)
def test_damage_is_named(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="is damaged, or is not a torchgd file"):
        storage.read(path, "model")


def test_a_newer_version_and_another_kind_say_so(path):
    with pytest.raises(ValueError, match="holds a model, not a checkpoint"):
        storage.read(path, "checkpoint")
    path.write_bytes(path.read_bytes().replace(b'"version":"2"', b'"version":"7"'))
    with pytest.raises(ValueError, match="format version 7, newer"):
        storage.read(path, "model")

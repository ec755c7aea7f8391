import os
from pathlib import Path

import numpy as np
import pytest
import torch

from torchgd.data import load_mnist
from torchgd.data.mnist import EDITIONS, FILES, SAMPLE

TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS = FILES
SHARED_DATA = os.environ.get("TORCHGD_DATA")

pytestmark = pytest.mark.usefixtures("no_shared_data")


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("spell", [str, lambda name: name.replace("-idx", ".idx")], ids=["dash", "dot"])
@pytest.mark.parametrize(
    ("dataset", "layout"),
    [
        ("mnist", ""),
        ("mnist", "mnist"),
        ("mnist", "MNIST/raw"),
        ("mnist", "raw"),
        ("fashion-mnist", ""),
        ("fashion-mnist", "fashion-mnist"),
        ("fashion-mnist", "FashionMNIST/raw"),
    ],
)
def test_every_layout_gives_the_same_tensors(tmp_path, arrays, write_set, dataset, layout, spell, pack):
    folder = write_set(tmp_path / layout, spell, pack)
    data = load_mnist(dataset, tmp_path)
    assert (data.name, data.image_shape, data.is_sample) == (dataset, (4, 3), False)
    assert data.source.samefile(folder)
    for (X, y), images, labels in ((data.train, TRAIN_IMAGES, TRAIN_LABELS), (data.test, TEST_IMAGES, TEST_LABELS)):
        assert (X.dtype, y.dtype) == (torch.float32, torch.int64)
        np.testing.assert_allclose(X, arrays[images].reshape(-1, 12) / 255, rtol=1e-7)
        np.testing.assert_array_equal(y, arrays[labels])


def test_a_read_only_folder_is_left_as_it_is(tmp_path, write_set, cache):
    folder = write_set(tmp_path / "data")
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    try:
        assert len(load_mnist("mnist", folder, download=True).train[1]) == 12
    finally:
        folder.chmod(0o755)
    assert sorted(folder.iterdir()) == before
    assert not cache.exists()


def test_a_folder_named_like_a_file_is_passed_over(tmp_path, write_set):
    write_set(tmp_path, lambda name: name.replace("-idx", ".idx"), pack=False)
    (tmp_path / TRAIN_IMAGES).mkdir()
    assert len(load_mnist("mnist", tmp_path).train[1]) == 12


def test_the_order_of_places(tmp_path, write_set, cache, monkeypatch):
    monkeypatch.setenv("TORCHGD_DATA", str(tmp_path / "shared"))
    assert load_mnist().source == SAMPLE
    for folder in (cache / "mnist", tmp_path / "shared" / "mnist"):
        write_set(folder)
        assert load_mnist().source == folder
    assert load_mnist("mnist", write_set(tmp_path / "own")).source == tmp_path / "own"


def test_the_sample_stands_in_under_its_own_name():
    data = load_mnist(dtype=torch.float64)
    assert (data.name, data.is_sample) == ("mnist-sample", True)
    assert (data.train[0].shape, data.test[0].shape) == ((10_000, 784), (2_000, 784))
    assert data.train[0].dtype == torch.float64
    assert data.train[1].unique().tolist() == list(range(10))


@pytest.mark.parametrize("name", ["", "absent"])
def test_an_explicit_folder_without_data_is_an_error(tmp_path, write_set, cache, name):
    write_set(cache / "mnist")
    with pytest.raises(FileNotFoundError, match=r"no mnist files in .*--download"):
        load_mnist("mnist", tmp_path / name)


def test_fashion_mnist_never_falls_back_on_digits(write_set, cache):
    write_set(cache / "mnist")
    with pytest.raises(FileNotFoundError, match="no fashion-mnist files"):
        load_mnist("fashion-mnist")


def test_one_data_set_is_not_taken_for_the_other(tmp_path, arrays, write_set):
    arrays[TRAIN_LABELS][:10] = EDITIONS["mnist"].first_labels
    with pytest.raises(ValueError, match="holds mnist, not fashion-mnist"):
        load_mnist("fashion-mnist", write_set(tmp_path))


def test_an_unknown_data_set_is_refused():
    with pytest.raises(ValueError, match="one of mnist, fashion-mnist"):
        load_mnist("cifar")


def test_a_missing_file_is_named(tmp_path, arrays, write_set):
    del arrays[TEST_LABELS]
    with pytest.raises(FileNotFoundError, match=f"lacks {TEST_LABELS}"):
        load_mnist("mnist", write_set(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (TRAIN_IMAGES, lambda arrays: arrays[TRAIN_LABELS], "should hold images.*swapped"),
        (TEST_LABELS, lambda arrays: arrays[TEST_IMAGES], "should hold labels.*swapped"),
        (TRAIN_LABELS, lambda arrays: arrays[TEST_LABELS], "12 images, but .* 5 labels"),
        (TRAIN_IMAGES, lambda arrays: arrays[TRAIN_IMAGES][:0], "holds no images"),
        (TEST_LABELS, lambda arrays: arrays[TEST_LABELS] + 6, "label 10, but the classes are 0 to 9"),
        (TEST_IMAGES, lambda arrays: arrays[TEST_IMAGES][:, :2], r"shape \(4, 3\), but .* \(2, 3\)"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, arrays, write_set, name, change, message):
    arrays[name] = change(arrays)
    with pytest.raises(ValueError, match=message) as raised:
        load_mnist("mnist", write_set(tmp_path))
    assert name in str(raised.value)


def test_swapped_train_and_test_sets_are_refused(tmp_path, arrays, write_set):
    arrays[TRAIN_LABELS][:10] = EDITIONS["mnist"].first_labels
    arrays.update({name: arrays[other] for name, other in zip(FILES, FILES[2:] + FILES[:2], strict=True)})
    with pytest.raises(ValueError, match=r"train and t10k files .* are swapped"):
        load_mnist("mnist", write_set(tmp_path))


@pytest.mark.skipif(not SHARED_DATA, reason="TORCHGD_DATA does not name a folder with MNIST")
def test_full_mnist_has_the_known_counts_and_contains_the_sample():
    data, sample = load_mnist("mnist", Path(SHARED_DATA)), load_mnist()
    assert data.train[1].bincount().tolist() == [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]
    assert tuple(data.train[1][:10].tolist()) == EDITIONS["mnist"].first_labels
    rng = np.random.default_rng(0)
    for whole, part in ((data.train, sample.train), (data.test, sample.test)):
        rows = np.sort(rng.choice(len(whole[1]), len(part[1]), replace=False))
        assert torch.equal(whole[0][rows], part[0])
        assert torch.equal(whole[1][rows], part[1])

import numpy as np
import pytest

from torchgd.report.images import BLUE, CELL, LINE, RED, TILE, confusion_image, weights_image


def centre_of(image, colour):
    """The mean (row, column) of the pixels that have exactly this colour."""
    return np.argwhere((np.asarray(image.convert("RGB")) == colour).all(axis=-1)).mean(axis=0)


def test_weights_keep_their_place_and_sign():
    weights = np.zeros((1, 2, 4))
    weights[0, 0, 3], weights[0, 1, 0] = 5, -5
    image, zoom = weights_image(weights, ["a"]), TILE // 4
    assert (centre_of(image, RED) - centre_of(image, BLUE)).tolist() == [-zoom, 3 * zoom]


def test_zero_weights_are_blank():
    assert np.asarray(weights_image(np.zeros((3, 5, 5)), ["", "", ""]).convert("RGB")).min() == 255


def test_the_true_class_runs_down_the_confusion_matrix():
    image = confusion_image(np.array([[7, 0, 0], [0, 0, 0], [0, 9, 0]]), ["a", "b", "c"])
    np.testing.assert_allclose(centre_of(image, RED) - centre_of(image, BLUE), [2 * CELL, CELL], atol=1)


def test_long_class_names_get_room():
    counts = np.eye(2, dtype=int)
    assert confusion_image(counts, ["a", "a long name"]).width > confusion_image(counts, ["a", "b"]).width + LINE


@pytest.mark.parametrize("classes", [26, 300])
def test_many_classes_give_a_picture_of_bounded_size(classes):
    image = confusion_image(np.eye(classes, dtype=int), [str(index) for index in range(classes)])
    assert max(image.size) <= 1200
    assert image.convert("RGB").getpixel((0, 0)) == tuple(BLUE)

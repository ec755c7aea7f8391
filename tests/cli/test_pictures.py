"""`mnist --out`, and `predict` on pictures."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import torchgd
from torchgd.data import mnist
from torchgd.data.pictures import Framing, prepare, read_picture

TRAIN = "mnist --device cpu --epochs 2 --optimizer sgdm --json --out digits.safetensors"
DIGIT = Framing(28, 28, 20, strokes=True)
with np.load(mnist.SAMPLE) as sample:
    IMAGES, LABELS = sample["test_images"], sample["test_labels"]


def on_a_sheet(image, place=0):
    """Large, off-centre, and dark on light."""
    sheet, side = Image.new("L", (240, 180)), 100 + place % 70
    sheet.paste(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC), (place % 60, place % 10))
    return ImageOps.invert(sheet)


def predictions(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


def test_digits_redrawn_as_large_jpeg_files_lose_at_most_three_points(cli):
    cli(TRAIN, "--model", "logistic").json()
    Path("drawn").mkdir()
    for place, image in enumerate(IMAGES[:200]):
        picture = on_a_sheet(image, place)
        (ImageOps.invert(picture) if place % 2 else picture).convert("RGB").save(f"drawn/{place:03}.jpg", quality=70)
    model = torchgd.load("digits.safetensors")
    clean = (model.estimator.predict(IMAGES[:200].reshape(200, -1) / 255) == LABELS[:200]).mean()
    rows = predictions(cli("predict digits.safetensors drawn"))
    assert np.mean([int(row["prediction"]) for row in rows] == LABELS[:200]) >= clean - 0.03 > 0.8

    files = ["drawn/007.jpg", "drawn/002.jpg"]
    rows = predictions(cli("predict digits.safetensors --probabilities --top 2", *files))
    assert [row["file"] for row in rows] == files
    assert [row["top_1"] for row in rows] == list(map(str, model.predict(files)))
    written = [float(rows[0][f"probability_{digit}"]) for digit in range(10)]
    assert model.predict_proba(Image.open(files[0]))[0] == pytest.approx(written, abs=1e-3)


def test_of_a_grid_the_best_on_held_out_rows_is_saved_whatever_the_test_set_says(cli, monkeypatch):
    read = mnist.read_mnist

    def with_wrong_test_labels(*arguments, **options):
        data = read(*arguments, **options)
        return replace(data, test=(data.test[0], (data.test[1] + 1) % 10))

    monkeypatch.setattr(mnist, "read_mnist", with_wrong_test_labels)
    poor, good = cli(TRAIN, "--model", "svm", "--lr", 1e-5, "--lr", 0.03).json()
    assert poor["test_accuracy"] > good["test_accuracy"] and poor["held_out_accuracy"] < good["held_out_accuracy"]
    assert "out" not in poor and good["out"] == "digits.safetensors"
    saved = torchgd.load("digits.safetensors").estimator.predict(IMAGES.reshape(len(IMAGES), -1) / 255)
    assert (saved == (LABELS + 1) % 10).mean() == pytest.approx(good["test_accuracy"], abs=1e-3)


def test_what_cannot_be_used_is_named(cli, few_digits):
    Path("notes.txt").write_text("mine")
    assert "left alone" in cli("mnist --out notes.txt").err and not Path("runs").exists()
    cli(TRAIN, "--model", "svm").json()
    Image.new("RGB", (50, 40), "white").save("blank.png")
    on_a_sheet(IMAGES[0]).save("digit.png")
    Path("cut.png").write_bytes(Path("digit.png").read_bytes()[:500])
    for words, message in {
        "predict digits.safetensors digit.png blank.png": "blank.png: it is blank",
        "predict digits.safetensors notes.txt": "notes.txt is not a picture",
        "predict digits.safetensors cut.png": "cannot read cut.png",
        "predict digits.safetensors missing.png": "missing.png: No such file",
        "predict digits.safetensors runs": "holds no pictures",
        "predict digits.safetensors digit.png --probabilities": "--model logistic",
        "evaluate digits.safetensors digit.png": "classifies pictures",
    }.items():
        result = cli(words)
        assert (result.status, result.out) == (1, "") and message in result.err


def transparent(picture, shade):
    return Image.merge("LA", [Image.new("L", picture.size, shade), ImageOps.invert(picture)])


def in_uneven_light(picture):
    noise = np.random.default_rng(0).normal(0, 3, picture.size[::-1])
    shades = (60 + 0.7 * np.asarray(picture)) * np.linspace(0.6, 1, picture.width) + noise
    shades[170:172, 220:222] = 0  # a speck
    return Image.fromarray(shades.astype(np.uint8))


FORMS = {
    "light on dark": ImageOps.invert,
    "blue on cream": lambda picture: ImageOps.colorize(picture, "navy", "ivory"),
    "a palette": lambda picture: picture.convert("RGB").quantize(16),
    "16 bits": lambda picture: Image.fromarray(np.asarray(picture).astype(np.uint16) * 257),
    "black on nothing": lambda picture: transparent(picture, 0),
    "white on nothing": lambda picture: transparent(picture, 255),
    "cropped close": lambda picture: picture.crop(ImageOps.invert(picture).getbbox()),
    "huge": lambda picture: picture.resize((1440, 1080), Image.Resampling.BICUBIC),
    "uneven light": in_uneven_light,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_picture_in_any_form_becomes_the_digit_that_mnist_has(form, tmp_path):
    for image in IMAGES[:3]:
        FORMS[form](on_a_sheet(image)).save(tmp_path / "digit.png", compress_level=0)
        assert np.corrcoef(prepare(read_picture(tmp_path / "digit.png"), DIGIT), image.ravel())[0, 1] > 0.8


def test_a_photograph_is_turned_as_the_camera_noted(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: turn a quarter clockwise
    on_a_sheet(IMAGES[0]).rotate(90, expand=True).save(tmp_path / "digit.jpg", exif=exif)
    assert np.corrcoef(prepare(read_picture(tmp_path / "digit.jpg"), DIGIT), IMAGES[0].ravel())[0, 1] > 0.8


def test_a_thin_pen_line_gets_the_width_of_mnists_strokes():
    sheet = Image.new("L", (600, 600), "white")
    ImageDraw.Draw(sheet).ellipse((100, 50, 380, 450), outline="black", width=2)
    assert prepare(sheet, DIGIT).sum() == pytest.approx(IMAGES[LABELS == 0].sum((1, 2)).mean() / 255, rel=0.25)


def test_an_article_of_clothing_fills_the_frame_and_stays_solid():
    photo = Image.new("L", (300, 200), "white")
    photo.paste(90, (20, 10, 110, 190))
    pixels = prepare(photo, Framing(28, 28, 28, strokes=False)).reshape(28, 28)
    assert pixels[:, 7:21] == pytest.approx(1, abs=0.01) and pixels.sum() == pytest.approx(28 * 14, rel=0.01)

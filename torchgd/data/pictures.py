"""A user's picture, prepared as MNIST's were: light ink on black, fitted into a box, and centred."""

import os
import warnings
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from scipy import ndimage

Pixels: TypeAlias = NDArray[np.float32]

WORKING_SIDE = 1024  # a larger picture is first reduced to this
LEAST_CONTRAST = 0.04  # of the whole range of greys, between ink and paper
FAINT = 0.12  # of the ink's strength: anything weaker is the paper's texture or JPEG's noise
SPECK = 0.05  # of the largest mark's ink: a smaller mark is dirt
STROKE = 0.12  # a stroke's width over the digit's size: the median in MNIST's training set


class Framing(NamedTuple):
    """How a data set's subjects sit in its images.

    Attributes:
        box: the pixels that a subject's longer side spans.
        strokes: whether they are handwriting, which is centred by its mass, and not by its outline.
    """

    height: int
    width: int
    box: int
    strokes: bool


def read_picture(path: str | os.PathLike[str]) -> Image.Image:
    """The picture in a file, turned upright if a camera noted how it was held."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(os.fspath(path)) as file,
        ):
            file.draft("L", (WORKING_SIDE, WORKING_SIDE))
            return ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not a picture in a format that Pillow reads, such as PNG or JPEG") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _greys(picture: Image.Image) -> Pixels:
    """From 0 to 1. What is transparent gets the shade of the paper: white or black."""
    if picture.mode.startswith(("I", "F")):  # more than 8 bits, of no fixed range
        greys = np.nan_to_num(np.asarray(picture, np.float32))
        return greys / (np.abs(greys).max() or 1)
    if not picture.has_transparency_data:
        return np.asarray(picture.convert("L")) / np.float32(255)
    greys, opacity = np.moveaxis(np.asarray(picture.convert("RGBA").convert("LA")) / np.float32(255), -1, 0)
    opaque_part_is_light = (greys * opacity).sum() > opacity.sum() / 2
    opaque_part_is_paper = opacity.mean() > 0.75  # and otherwise it is the ink
    paper = 1 if opaque_part_is_light == opaque_part_is_paper else 0
    return greys * opacity + paper * (1 - opacity)


def _resized(pixels: Pixels, longer_side: int) -> Pixels:
    size = [max(1, round(side * longer_side / max(pixels.shape))) for side in pixels.shape[::-1]]
    return np.asarray(Image.fromarray(pixels).resize((size[0], size[1]), Image.Resampling.LANCZOS))


def _backdrop(greys: Pixels) -> Pixels:
    """The plane that fits the shades along the picture's edge, which allows for uneven light."""
    rows, columns = map(np.asarray, np.indices(greys.shape, np.float32))
    edge = np.ones(greys.shape, bool)
    edge[1:-1, 1:-1] = False
    terms = np.c_[np.ones(edge.sum()), rows[edge], columns[edge]]
    shades = greys[edge]
    plane = np.array([np.median(shades), 0, 0])
    for _ in range(3):  # on the half that fits best, since the subject may touch the edge
        errors = np.abs(terms @ plane - shades)
        best_half = errors <= np.median(errors)
        plane = np.linalg.lstsq(terms[best_half], shades[best_half])[0]
    return (plane[0] + plane[1] * rows + plane[2] * columns).astype(np.float32)


def _ink(greys: Pixels, strokes: bool) -> Pixels:
    """How far each pixel stands out from the background, whether the subject is the darker or the lighter."""
    contrast = greys - _backdrop(greys)
    if not strokes:
        return np.abs(contrast)
    # The paper is what remains when every mark narrower than the window is removed, so it follows shadows too.
    window = max(greys.shape) // 2 | 1  # odd
    light, dark = (ndimage.white_tophat(sign * contrast, window) for sign in (1, -1))
    # The wrong one finds only the paper that the strokes enclose, which has no contrast.
    ink = light if (light**2 * contrast).sum() > -(dark**2 * contrast).sum() else dark
    return np.maximum(ink - np.quantile(ink, 0.25), 0)  # the paper's own grain


def _subject(ink: Pixels) -> Pixels:
    """The ink without dirt and noise, from 0 to 1, cropped to its outline."""
    marks, _ = ndimage.label(ink > FAINT * ink.max(), np.ones((3, 3)))
    masses = np.bincount(marks.ravel(), ink.ravel() ** 2)
    masses[0] = 0
    kept = (masses >= SPECK * masses.max())[marks]
    ink = np.minimum(ink * kept / np.quantile(ink[kept], 0.9), 1).astype(np.float32)
    return ink[ndimage.find_objects(kept.astype(np.uint8))[0]]


def _thickened(ink: Pixels) -> Pixels:
    """A pen's line on a large sheet would fade to nothing in 20 pixels, so it gets the width of MNIST's strokes."""
    perimeter = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    stroke_width = 2 * ink.sum() / perimeter
    missing = STROKE * max(ink.shape) - stroke_width
    if missing < 2:
        return ink
    radius = missing / (1 - STROKE) / 2  # the digit grows with its strokes
    distance = ndimage.distance_transform_edt(np.pad(ink < 0.5, round(radius), constant_values=True))
    return (distance <= radius).astype(np.float32)


def prepare(picture: Image.Image, framing: Framing) -> Pixels:
    """The picture as one row of pixels from 0 to 1.

    MNIST's digits were scaled to fit 20 × 20 pixels, and placed in 28 × 28 with their centre of mass in the middle.

    Raises:
        ValueError: the picture is blank.
    """
    greys = _greys(picture)
    if max(greys.shape) > WORKING_SIDE:
        greys = _resized(greys, WORKING_SIDE)
    ink = _ink(greys, framing.strokes)
    if ink.max() < LEAST_CONTRAST:
        raise ValueError("it is blank, or too faint to read")
    subject = _subject(ink)
    if framing.strokes:
        subject = _thickened(subject)
    small = _resized(subject, framing.box).clip(0, 1)
    small /= small.max() or 1

    centre = ndimage.center_of_mass(small) if framing.strokes else np.divide(small.shape, 2)
    top = round(framing.height / 2 - centre[0])
    left = round(framing.width / 2 - centre[1])
    frame = Image.new("F", (framing.width, framing.height))
    frame.paste(Image.fromarray(small), (left, top))
    return np.asarray(frame).ravel()

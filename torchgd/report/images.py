"""Pictures of a classifier. Pillow draws them: TensorBoard loads it anyway, and matplotlib is slow to import."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

WHITE, RED, BLUE = np.array([[255, 255, 255], [178, 24, 43], [33, 102, 172]])
# A picture with a palette is encoded several times as quickly. This one runs from blue through white to red, and then
# from black to white, for text.
SHADES = 223
_levels = np.linspace(-1, 1, SHADES)[:, None]
_heat = WHITE + np.abs(_levels) * (np.where(_levels > 0, RED, BLUE) - WHITE)
PALETTE = np.r_[_heat, np.linspace(0, WHITE, 256 - SHADES)].round().astype(np.uint8).tobytes()
FONT_SIZE = 16
LINE = 22  # pixels for a line of text
TILE = 112  # pixels for the longer side of one class's weights
CELL = 46  # pixels for a cell of the confusion matrix, enough for five digits
MAX_MATRIX = 25 * CELL


def weights_image(weights: NDArray[np.floating], names: Sequence[str]) -> Image.Image:
    """Draw (tiles, height, width) weights with their names: red speaks for the class or unit, blue against it."""
    count, height, width = weights.shape
    zoom = max(1, TILE // max(height, width))
    size = (width * zoom, height * zoom)
    columns = min(count, math.ceil(math.sqrt(2 * count)))
    step_x = size[0] + LINE // 2
    step_y = size[1] + LINE * 3 // 2
    image = Image.new("L", (columns * step_x, math.ceil(count / columns) * step_y), 255)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(FONT_SIZE)
    for index, (tile, name) in enumerate(zip(weights, names, strict=True)):
        row, column = divmod(index, columns)
        x = column * step_x + LINE // 4
        y = row * step_y + LINE
        image.paste(_heat_map(tile / (np.abs(tile).max() or 1), size), (x, y))
        draw.text((x + size[0] / 2, y - LINE / 2), name, SHADES, font, anchor="mm")
    return _coloured(image)


def confusion_image(counts: NDArray[np.integer], names: Sequence[str]) -> Image.Image:
    """Draw a confusion matrix with a row for each true class: blue where right, red where wrong."""
    classes = len(counts)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    # The root makes a few percent of errors visible beside the diagonal.
    shades = np.sqrt(shares) * np.where(np.eye(classes, dtype=bool), -1, 1)
    side = classes * CELL
    if side > MAX_MATRIX:  # no room for names and counts
        return _coloured(_heat_map(shades, (max(MAX_MATRIX, classes),) * 2))

    font = ImageFont.load_default(FONT_SIZE)
    longest = math.ceil(max(map(font.getlength, names)))
    margin = max(longest, LINE) + 3 * LINE // 2
    image = Image.new("RGB", (margin + side, side + margin), "white")
    image.paste(_coloured(_heat_map(shades, (side, side))), (margin, 0))
    draw = ImageDraw.Draw(image)
    for index, name in enumerate(names):
        draw.text((margin - LINE / 4, (index + 0.5) * CELL), name, "black", font, anchor="rm")
        draw.text((margin + (index + 0.5) * CELL, side + LINE / 2), name, "black", font, anchor="mm")
    if longest > CELL:  # the names overlap, so turn them
        draw.rectangle((0, side, *image.size), "white")
        image.paste(image.crop((0, 0, margin, side)).rotate(90, expand=True), (margin, side))
    for title, angle, corner in (("true", 90, (0, 0)), ("predicted", 0, (margin, side + margin - LINE))):
        strip = Image.new("RGB", (side, LINE), "white")
        ImageDraw.Draw(strip).text((side / 2, LINE / 2), title, "black", font, anchor="mm")
        image.paste(strip.rotate(angle, expand=True), corner)

    for row, column in np.argwhere(counts):
        centre = (margin + (column + 0.5) * CELL, (row + 0.5) * CELL)
        colour = "white" if shares[row, column] > 0.4 else "black"
        draw.text(centre, str(counts[row, column]), colour, font, anchor="mm")
    return image


def _heat_map(values: NDArray[np.floating], size: tuple[int, int]) -> Image.Image:
    """Values from −1 (blue) through white to 1 (red) as places in the palette, enlarged without blurring."""
    places = np.rint((values + 1) * (SHADES // 2)).astype(np.uint8)
    return Image.fromarray(places).resize(size, Image.Resampling.NEAREST)


def _coloured(places: Image.Image) -> Image.Image:
    places.putpalette(PALETTE)
    return places

"""Pictures as small files, in TensorBoard, and in a notebook."""

import io
from base64 import b64encode
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.animation import Animation, FuncAnimation, PillowWriter
from matplotlib.figure import Figure
from PIL import Image

from torchgd.report.events import EventLog

FRAMES_PER_SECOND = 4
GIF_COLOURS = 96


def _with_palette(image: Image.Image, colours: int = 256) -> Image.Image:
    return image.convert("RGB").quantize(colours, method=Image.Quantize.MAXCOVERAGE, kmeans=100)


class _GifWriter(PillowWriter):
    """Gives all frames one palette, so that the file holds only what moves."""

    _frames: list[Image.Image]

    def finish(self) -> None:
        palette = _with_palette(self._frames[-1], GIF_COLOURS)
        # Pillow matches colours coarsely, and could take a nearly white one for the background.
        shades = np.reshape(palette.getpalette() or (), (-1, 3))
        palette.putpalette(np.where(shades.min(1, keepdims=True) >= 248, 255, shades).ravel().tolist())
        first, *rest = (
            frame.convert("RGB").quantize(palette=palette, dither=Image.Dither.NONE) for frame in self._frames
        )
        first.save(self.outfile, save_all=True, append_images=rest, duration=1000 // self.fps, loop=0)


def save(picture: Figure | Animation, path: str | Path) -> None:
    """Write a figure as a PNG file with a palette, a fraction of the usual size, or an animation as a GIF file."""
    suffix = ".gif" if isinstance(picture, Animation) else ".png"
    if Path(path).suffix.lower() != suffix:
        raise ValueError(f"This picture is saved as a {suffix} file, and {path} is not one.")
    if isinstance(picture, Animation):
        picture.save(path, writer=_GifWriter(FRAMES_PER_SECOND))
    else:
        plain = io.BytesIO()
        picture.savefig(plain, format="png", pil_kwargs={"compress_level": 0})
        _with_palette(Image.open(plain)).save(path)


class PictureFolder:
    """Where a command's pictures go: into a new TensorBoard run in `logdir`, and as files into `out` or else that run.

    Attributes:
        path: the folder of the files.
        log: the run's.
    """

    def __init__(self, logdir: Path, name: str, out: Path | None) -> None:
        self.log = EventLog(logdir, name)
        path = out or self.log.folder
        if path is None:
            raise OSError("there is no folder for the pictures. Name one with --out or --logdir")
        self.path = path

    def add(self, picture: Figure | Animation, name: Path, tag: str) -> Path:
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        save(picture, file)
        with Image.open(file) as image:
            self.log.image(tag, image, 0, file.read_bytes())
        self.log.flush()
        return file


def data_url(path: Path) -> str:
    """A PNG or GIF file's content, to put into a page."""
    return f"data:image/{path.suffix[1:]};base64,{b64encode(path.read_bytes()).decode()}"


class ShownFigure(Figure):
    """A figure that a notebook shows without `%matplotlib` or pyplot."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


class ShownAnimation(FuncAnimation):
    """An animation that a notebook plays, as a GIF."""

    def _repr_html_(self) -> str:
        with TemporaryDirectory() as folder:
            path = Path(folder, "animation.gif")
            save(self, path)
            return f'<img src="{data_url(path)}" alt="An animation of the descent" style="max-width: 100%">'

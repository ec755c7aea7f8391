"""Pictures as small files, and in TensorBoard."""

import io
from pathlib import Path

from matplotlib.animation import Animation, PillowWriter
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from torchgd.report.figures.animations import FRAMES_PER_SECOND


def _with_palette(image: Image.Image) -> Image.Image:
    return image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=100)


class _GifWriter(PillowWriter):
    """Gives all frames one palette, so that the file holds only what moves."""

    _frames: list[Image.Image]

    def finish(self) -> None:
        palette = _with_palette(self._frames[-1])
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
        picture.savefig(plain := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
        _with_palette(Image.open(plain)).save(path)


def log_file(writer: SummaryWriter, tag: str, path: Path) -> None:
    """Add a PNG or GIF file to a run as it is. TensorBoard plays a GIF, and `add_image` would keep one frame."""
    with Image.open(path) as opened:
        image = Summary.Image(height=opened.height, width=opened.width, encoded_image_string=path.read_bytes())
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), 0)

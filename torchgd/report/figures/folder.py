"""Where a command's pictures go: into files, and into TensorBoard."""

from pathlib import Path

from matplotlib.animation import Animation
from matplotlib.figure import Figure
from PIL import Image

from torchgd.report.events import EventLog
from torchgd.report.figures import files


class PictureFolder:
    """A new TensorBoard run in `logdir`. The files go into `out`, or else into the run's folder.

    Attributes:
        path: the folder of the files.
        run: the run's folder, if it could be made.
    """

    def __init__(self, logdir: Path, name: str, out: Path | None) -> None:
        self._log = EventLog(logdir, name)
        self.run, path = self._log.folder, out or self._log.folder
        if path is None:
            raise OSError("there is no folder for the pictures. Name one with --out or --logdir")
        self.path = path

    def save(self, picture: Figure | Animation, name: Path, tag: str) -> Path:
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        files.save(picture, file)
        with Image.open(file) as image:
            self._log.image(tag, image, 0, file.read_bytes())
        self._log.flush()
        return file

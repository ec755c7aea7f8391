"""`torchgd predict`."""

import shutil
import sys
from contextlib import closing
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from torchgd.cli import file_options

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

HELD_BYTES = 2**24  # of the output in memory; the rest waits in a temporary file
Files = Annotated[
    list[Path], Argument(metavar="FILE...", help="A file as train reads it; for a model from mnist, pictures.")
]
Scores = Annotated[bool, Option("--scores", help="Add each class's score. The largest wins.")]
Probabilities = Annotated[bool, Option("--probabilities", help="Add each class's probability.")]
Top = Annotated[int | None, Option(min=1, metavar="K", help="Add the K best classes, in order.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output. Repeatable.")]


@file_options.grouped(reading=file_options.reading)
def command(
    model_file: file_options.ModelFile,
    files: Files,
    reading: "Reading",
    probabilities: Probabilities = False,
    top: Top = None,
    scores: Scores = False,
    keep: Keep = None,
) -> None:
    """Write a prediction for each row of a file, or for each picture, as CSV on standard output."""
    from torchgd.parallel import read_ahead
    from torchgd.pipeline.evaluation import open_model
    from torchgd.pipeline.notes import Notes
    from torchgd.pipeline.predictions import Wanted, predictions_csv

    model = open_model(model_file, pictures=True)
    if picture_tables := getattr(model, "tables", None):
        parts, keep = picture_tables(files), ["file", *(keep or ())]
    elif len(files) > 1:
        raise ValueError(f"{model_file} predicts from one file at a time. Only a model from mnist takes several")
    else:
        parts = model.read_parts(files[0], reading)
    wanted = Wanted(keep or (), scores, probabilities, top or 0)
    # Nothing is written before the end, so that a fault far down the file leaves no output that looks whole.
    with SpooledTemporaryFile(HELD_BYTES) as output:
        with closing(read_ahead(parts)) as ahead, Notes().on_parts(ahead) as tables:
            for lines in predictions_csv(model, tables, wanted):
                output.write(_harmless(lines) if sys.stdout.isatty() else lines)
        output.seek(0)
        shutil.copyfileobj(output, sys.stdout.buffer)
    sys.stdout.flush()


def _harmless(lines: memoryview) -> bytes:
    """For a terminal, which would obey control characters."""
    from torchgd.report.terminal import printable

    return printable(bytes(lines).decode()).encode()

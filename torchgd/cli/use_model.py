"""`torchgd predict`, `evaluate` and `inspect`, which use a saved model."""

import shutil
import sys
from contextlib import closing
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from torchgd.cli import file_options, options

if TYPE_CHECKING:
    from torchgd.tables.read.schema import Reading

HELD_BYTES = 2**24  # of the output in memory; the rest waits in a temporary file
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from torchgd train.")]
Files = Annotated[
    list[Path], Argument(metavar="FILE...", help="A file as train reads it; for a model from mnist, pictures.")
]
Scores = Annotated[bool, Option("--scores", help="Add each class's score. The largest wins.")]
Probabilities = Annotated[bool, Option("--probabilities", help="Add each class's probability.")]
Top = Annotated[int | None, Option(min=1, metavar="K", help="Add the K best classes, in order.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output. Repeatable.")]


@file_options.grouped(reading=file_options.reading)
def predict(
    model_file: ModelFile,
    files: Files,
    reading: "Reading",
    probabilities: Probabilities = False,
    top: Top = None,
    scores: Scores = False,
    keep: Keep = None,
) -> None:
    """Write a prediction for each row of a file, or for each picture, as CSV on standard output."""
    from torchgd.runtime.parallel import read_ahead
    from torchgd.tables.model.model_file import open_model
    from torchgd.tables.model.predictions import ExtraColumns, predictions_csv
    from torchgd.tables.notes import Notes

    model = open_model(model_file, pictures=True)
    if picture_tables := getattr(model, "tables", None):
        opened = picture_tables(files)
        keep = ["file", *(keep or ())]
    elif len(files) > 1:
        raise ValueError(f"{model_file} predicts from one file at a time. Only a model from mnist takes several")
    else:
        opened = model.open(files[0], reading)
    wanted = ExtraColumns(keep or (), scores, probabilities, top or 0)
    # Nothing is written before the end, so that a fault far down the file leaves no output that looks whole.
    with SpooledTemporaryFile(HELD_BYTES) as output:
        with Notes().on(next(iter(opened))), closing(read_ahead(model.read_parts(opened))) as tables:
            for lines in predictions_csv(model, tables, wanted):
                output.write(_without_control_characters(lines) if sys.stdout.isatty() else lines)
        output.seek(0)
        shutil.copyfileobj(output, sys.stdout.buffer)
    sys.stdout.flush()


def _without_control_characters(lines: memoryview) -> bytes:
    """For a terminal, which would obey control characters."""
    from torchgd.report.terminal import printable

    return printable(bytes(lines).decode()).encode()


@file_options.grouped(reading=file_options.reading)
def evaluate(model_file: ModelFile, file: file_options.File, reading: "Reading", as_json: options.Json = False) -> None:
    """Score a saved model on a file that has the target."""
    from torchgd.report.summary import score_sections
    from torchgd.report.terminal import show
    from torchgd.tables.model.model_file import open_model
    from torchgd.tables.notes import Notes
    from torchgd.tables.train import evaluation

    model = open_model(model_file)
    notes = Notes()
    rows = evaluation.LabelledFile(model, file, reading, notes)
    score = evaluation.score(model, rows)
    record = {"model": model_file.name, "rows_read": rows.rows_read, "rows": score.rows}
    record |= {**evaluation.figures(model, score), "notes": notes.told}
    show(record, score_sections(f"Score on {score.rows:,} rows of {file.name}", record), as_json)


def inspect(model_file: ModelFile, as_json: options.Json = False) -> None:
    """Show a saved model's columns, classes and settings, and every weight in your own units."""
    from torchgd.report.summary import model_sections
    from torchgd.report.terminal import show
    from torchgd.tables.model.inspection import inspect_model
    from torchgd.tables.model.model_file import open_model

    record = inspect_model(open_model(model_file))
    show(record, model_sections(record), as_json)

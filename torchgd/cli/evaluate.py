"""`torchgd evaluate`."""

from typing import TYPE_CHECKING

from torchgd.cli import file_options, options

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading


@file_options.grouped(reading=file_options.reading)
def command(
    model_file: file_options.ModelFile, file: file_options.File, reading: "Reading", as_json: options.Json = False
) -> None:
    """Score a saved model on a file that has the target."""
    from torchgd.pipeline.evaluation import LabelledFile, figures, open_model
    from torchgd.pipeline.notes import Notes
    from torchgd.report.summary import score_sections
    from torchgd.report.terminal import show

    model, notes = open_model(model_file), Notes()
    rows = LabelledFile(model, file, reading, notes)
    score = model.score(rows)
    record = {"model": model_file.name, "rows_read": rows.rows_read, "rows": score.rows, **figures(model, score)}
    record["notes"] = notes.told
    show(record, score_sections(f"Score on {score.rows:,} rows of {file.name}", record), as_json)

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
    from torchgd.cli.trial import open_model, score_file, show
    from torchgd.report.summary import score_sections

    told: list[str] = []
    score, rows = score_file(open_model(model_file), file, reading, told)
    record = {"model": model_file.name, "rows_read": rows, **score.figures(), "notes": told}
    show(record, score_sections(f"Score on {score.rows:,} rows of {file.name}", record), as_json)

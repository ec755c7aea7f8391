"""`torchgd evaluate`."""

from typing import TYPE_CHECKING

from torchgd.cli import file_options, options

if TYPE_CHECKING:
    from torchgd.data.layout import Reading


@file_options.grouped(reading=file_options.reading)
def command(
    model_file: file_options.ModelFile, file: file_options.File, reading: "Reading", as_json: options.Json = False
) -> None:
    """Score a saved model on a file that has the target."""
    from torchgd.cli.trial import labelled, open_model, show, telling
    from torchgd.report.scores import score
    from torchgd.report.summary import score_sections

    model = open_model(model_file)
    with telling(model.read(file, reading), []) as table:
        X, y = labelled(model, table)
    scores = score(y, model.apply("predict", X), y, model.target.classes)
    record = {"model": model_file.name, "rows_read": len(table), **scores, "notes": table.notes}
    show(record, score_sections(f"Score on {len(y):,} rows of {file.name}", record), as_json)

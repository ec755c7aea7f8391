"""`torchgd inspect`."""

from torchgd.cli import file_options, options


def command(model_file: file_options.ModelFile, as_json: options.Json = False) -> None:
    """Show a saved model's columns, classes and settings, and every weight in your own units."""
    from torchgd.pipeline.evaluation import open_model
    from torchgd.pipeline.inspection import inspect_model
    from torchgd.report.summary import model_sections
    from torchgd.report.terminal import show

    record = inspect_model(open_model(model_file))
    show(record, model_sections(record), as_json)
